//! Runs the PML and the BML under simulated faults, one run for each seed.

use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use intact_tests::sim::simulate;

/// Runs the PML and the BML under simulated faults, in virtual time. A seed always gives the same
/// run.
#[derive(Parser)]
struct Options {
    /// The first seed.
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many seeds to run.
    #[arg(long, default_value_t = 1000)]
    runs: u64,
    /// How many threads share the seeds.
    #[arg(long, default_value = "1")]
    jobs: NonZeroUsize,
    /// Fail if no run reaches some recovery branch.
    #[arg(long)]
    require_all_branches: bool,
    /// Print the settings, and every call, frame and fault, on standard error.
    #[arg(long)]
    trace: bool,
}

fn main() -> ExitCode {
    let options = Options::parse();
    let Some(end) = options.seed.checked_add(options.runs) else {
        eprintln!("simulate: --seed plus --runs must be below 2^64");
        return ExitCode::from(2);
    };
    let start = Instant::now();
    let totals = simulate(options.seed..end, options.jobs.get(), options.trace);
    let seconds = start.elapsed().as_secs_f64();

    println!("{:<20} {:>8}", "recovery branch", "runs");
    for (branch, runs) in &totals.branches {
        println!("{:<20} {runs:>8}", format!("{branch:?}"));
    }
    let unreached = totals.unreached();
    if !unreached.is_empty() {
        println!("never reached: {unreached:?}");
    }
    for failure in &totals.failures {
        println!("{failure}");
    }
    println!(
        "{} runs passed, {} failed, {} messages, {} faults, {seconds:.1} s, {:.0} seeds/s",
        totals.runs,
        totals.failures.len(),
        totals.messages,
        totals.faults,
        totals.runs as f64 / seconds
    );
    let covered = unreached.is_empty() || !options.require_all_branches;
    if totals.failures.is_empty() && covered {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}
