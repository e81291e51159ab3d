//! `intact pingpong`: tests the path between two processes, with no MPI.

mod measure;
mod report;

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, process, thread};

use anyhow::{Context, Result};
use intact::Job;

/// The last resort for a path so bad that one round trip outlasts the measurement's own budget.
const TIME_LIMIT: Duration = Duration::from_secs(18);

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("network").args(["listen", "connect"]))]
pub struct Options {
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
    /// Wait at HOST:PORT for the other process, instead of starting it
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<String>,
    /// Join the process that listens at HOST:PORT
    #[arg(long, value_name = "ADDRESS")]
    connect: Option<String>,
    /// A file with a secret that both sides must have
    #[arg(long, value_name = "PATH", requires = "network")]
    secret_file: Option<PathBuf>,
    /// How long to wait for the other side
    #[arg(
        long,
        value_name = "SECONDS",
        default_value_t = 60,
        requires = "network"
    )]
    timeout: u64,
}

pub fn run(options: &Options) -> Result<()> {
    if options.connect.is_some() {
        // Rank 0 speaks for a job, but this side has an environment of its own.
        intact_runtime::settings::warn_of_misspelt_variables();
    }
    let job = start(options)?;
    thread::spawn(|| {
        thread::sleep(TIME_LIMIT);
        eprintln!(
            "intact: pingpong gave up after {TIME_LIMIT:?}: the path is too slow or too damaged, or the other side is stopped"
        );
        process::exit(1);
    });
    let leads = job.rank() == 0;
    let measured = if leads {
        measure::lead(&job)
    } else {
        measure::echo(&job)
    };
    let finished = job.finish();
    let report = measured?;
    finished?;
    if leads || options.connect.is_some() {
        let text = if options.json {
            serde_json::to_string_pretty(&report)? + "\n"
        } else {
            report.to_string()
        };
        io::stdout()
            .write_all(text.as_bytes())
            .context("cannot print the results")?;
    }
    Ok(())
}

fn start(options: &Options) -> Result<Job> {
    let mut builder = Job::builder(2).timeout(Duration::from_secs(options.timeout));
    if let Some(path) = &options.secret_file {
        let secret = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let secret = secret.trim_ascii();
        anyhow::ensure!(!secret.is_empty(), "{} holds no secret", path.display());
        builder = builder.secret(secret);
    }
    Ok(match (&options.listen, &options.connect) {
        (Some(address), _) => {
            let listener = builder
                .listen(address)
                .with_context(|| format!("--listen {address}"))?;
            eprintln!("intact: listening at {}", listener.local_addr());
            listener.accept()?
        }
        (_, Some(address)) => builder
            .connect(address, 1)
            .with_context(|| format!("--connect {address}"))?,
        (None, None) => builder.launch()?,
    })
}
