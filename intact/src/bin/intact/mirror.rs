//! `intact mirror`: publishes a file, and fetches verified copies of it.

mod follow;
mod output;

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use intact::Settings;
use intact::mirror::{Builder, Client};
use intact_runtime::say;
use rustix::process::{Resource, getrlimit, setrlimit};

use follow::Follower;
use output::Output;

const PINGS: usize = 5;
const BAR: &str = "{wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Publish a file, and follow changes to it
    #[command(
        after_help = "Examples:\n  intact mirror serve data.bin --listen 7070\n  \
        intact mirror serve data.bin --listen 0.0.0.0:7070 --token-file token"
    )]
    Serve {
        /// The file to publish
        file: PathBuf,
        /// HOST:PORT, or a PORT on loopback. With port 0 the system picks one
        #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:0")]
        listen: String,
        /// Refuse clients beyond this many at once [default: 1024]
        #[arg(long, value_name = "N")]
        max_clients: Option<std::num::NonZeroUsize>,
        #[command(flatten)]
        token: Token,
    },
    /// Fetch the published bytes, and replace OUT with them once all are verified
    #[command(
        after_help = "Example:\n  intact mirror sync host:7070 part.bin --offset 4k --size 1m"
    )]
    Sync {
        /// The server's HOST:PORT, or its PORT on loopback
        address: String,
        /// The file to write, or - for standard output
        out: PathBuf,
        /// Start at this byte, such as 4096 or 4k
        #[arg(long, value_name = "N", default_value = "0", value_parser = byte_count)]
        offset: usize,
        /// Fetch this many bytes [default: all to the end]
        #[arg(long, value_name = "N", value_parser = byte_count)]
        size: Option<usize>,
        #[command(flatten)]
        token: Token,
    },
    /// Measure the round trip to a server
    Ping {
        /// The server's HOST:PORT, or its PORT on loopback
        address: String,
        #[command(flatten)]
        token: Token,
    },
}

#[derive(clap::Args)]
pub struct Token {
    /// A file with a token that the server and its clients must share
    #[arg(long, value_name = "PATH")]
    token_file: Option<PathBuf>,
}

impl Token {
    fn builder(&self) -> Result<Builder> {
        let Some(path) = &self.token_file else {
            return Ok(Builder::new());
        };
        let text = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let token = text.trim_ascii();
        ensure!(!token.is_empty(), "{} holds no token", path.display());
        Ok(Builder::new().token(token))
    }
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Serve {
            file,
            listen,
            max_clients,
            token,
        } => {
            let mut builder = token.builder()?;
            if let Some(clients) = max_clients {
                builder = builder.max_clients(clients.get());
            }
            serve(builder, &file, &listen)
        }
        Command::Sync {
            address,
            out,
            offset,
            size,
            token,
        } => {
            let output = Output::prepare(&out)?;
            let mut client = token.builder()?.connect(with_host(&address))?;
            sync(&mut client, output, offset, size)
        }
        Command::Ping { address, token } => ping(token.builder()?, &with_host(&address)),
    }
}

fn serve(builder: Builder, file: &Path, listen: &str) -> Result<()> {
    // Each client takes several descriptors.
    let mut descriptors = getrlimit(Resource::Nofile);
    descriptors.current = descriptors.maximum;
    _ = setrlimit(Resource::Nofile, descriptors);

    let (follower, bytes) = Follower::start(file)?;
    let server = builder.bind(with_host(listen), &bytes)?;
    drop(bytes);
    say(format_args!("listening at {}", server.local_addr()));
    follower.run(server)
}

fn sync(client: &mut Client, mut output: Output, offset: usize, size: Option<usize>) -> Result<()> {
    // It draws only on a terminal, and clears itself when dropped.
    let bar = ProgressBar::no_length().with_style(ProgressStyle::with_template(BAR)?);
    client.stream(offset, size, |piece, len| {
        output.write(piece)?;
        bar.set_length(len as u64);
        bar.inc(piece.len() as u64);
        anyhow::Ok(())
    })?;
    output.commit()
}

fn ping(builder: Builder, address: &str) -> Result<()> {
    let mut settings = Settings::from_env()?;
    settings.set("summary", "off")?;
    let mut client = builder.settings(settings).connect(address)?;
    let mut times = (0..PINGS)
        .map(|_| client.ping())
        .collect::<Result<Vec<_>, _>>()?;
    times.sort();
    let [least, median, most] = [0, PINGS / 2, PINGS - 1].map(|at| times[at].as_secs_f64() * 1e6);
    writeln!(
        io::stdout(),
        "{address}: round trip {median:.1} µs (median of {PINGS}, from {least:.1} to {most:.1})"
    )
    .context("cannot print the result")
}

/// A port alone means loopback.
fn with_host(address: &str) -> String {
    match address.strip_prefix(':').unwrap_or(address).parse::<u16>() {
        Ok(port) => format!("127.0.0.1:{port}"),
        Err(_) => address.to_owned(),
    }
}

/// Units are binary, as in the settings.
fn byte_count(text: &str) -> Result<usize, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit: Option<usize> = match &text[number.len()..] {
        "" | "b" => Some(1),
        "k" | "kb" | "kib" => Some(1 << 10),
        "m" | "mb" | "mib" => Some(1 << 20),
        "g" | "gb" | "gib" => Some(1 << 30),
        _ => None,
    };
    (unit.and_then(|unit| unit.checked_mul(number.trim_end().parse().ok()?)))
        .ok_or("it must be a whole number of bytes, or of k, m or g")
}
