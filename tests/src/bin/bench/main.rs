//! Runs one MPI program, `tests/mpi/c/bench.c`, on Intact and on stock Open MPI in turns.

mod report;
mod sides;

use std::process::ExitCode;

use clap::{Parser, value_parser};

use report::{Report, Timings};
use sides::{Side, Suite};

/// Compares Intact with stock Open MPI, interleaving the two.
#[derive(Parser)]
struct Options {
    /// What to compare: stock (ob1's defaults), tuned (the best of ob1, ob1 without single copy, and
    /// UCX, on more rows), tcp, collectives (on 4 ranks), or
    /// damage (Intact with and without 1% of frames corrupted).
    #[arg(long, default_value = "stock", value_parser = Suite::named)]
    suite: &'static Suite,

    /// How many times to run each side.
    #[arg(long, default_value_t = 21, value_parser = value_parser!(u32).range(1..))]
    rounds: u32,

    /// Run only the rows whose names contain this text.
    #[arg(long, value_name = "FILTER")]
    rows: Option<String>,

    /// Other sides than the suite's, with no targets. The first is compared with the rest.
    #[arg(long, value_delimiter = ',', value_parser = Side::named)]
    sides: Vec<&'static Side>,

    /// How long to time each row in each run.
    #[arg(long, default_value_t = 50, value_parser = value_parser!(u32).range(1..))]
    milliseconds: u32,

    /// Print JSON, with every round's times, in place of Markdown.
    #[arg(long)]
    json: bool,

    /// Fail unless Intact meets the suite's targets on the rows that ran.
    #[arg(long)]
    check: bool,
}

fn measure(options: &Options, sides: &[&Side]) -> Vec<Timings> {
    let filter = options.rows.as_deref().unwrap_or(options.suite.filter);
    let mut timings: Vec<Timings> = Vec::new();
    for round in 0..options.rounds as usize {
        eprintln!("round {} of {}", round + 1, options.rounds);
        // The order rotates, so that no side always runs first.
        for side in (0..sides.len()).map(|turn| (round + turn) % sides.len()) {
            let rows = sides[side].measure(options.suite, filter, options.milliseconds);
            if rows.is_empty() {
                return Vec::new();
            }
            for (index, (row, run)) in rows.into_iter().enumerate() {
                if index == timings.len() {
                    let by_side = vec![Vec::new(); sides.len()];
                    timings.push(Timings { row, by_side });
                }
                timings[index].by_side[side].push(run);
            }
        }
    }
    timings
}

fn main() -> ExitCode {
    let options = Options::parse();
    let judged = options.sides.is_empty().then_some(options.suite);
    let sides = judged.map_or(options.sides.clone(), |suite| {
        let side = |name: &&str| Side::named(name).expect("suites name known sides");
        suite.sides.iter().map(side).collect()
    });
    let timings = measure(&options, &sides);
    if timings.is_empty() {
        eprintln!("bench: --rows matches no row; try ping-pong, stream, rate, strided or matching");
        return ExitCode::FAILURE;
    }

    let sides = sides.iter().map(|side| side.name).collect();
    let report = Report::new(sides, options.rounds, timings, judged);
    if options.json {
        let json = serde_json::to_string_pretty(&report).expect("a report is plain data");
        println!("{json}");
    } else {
        print!("{report}");
    }
    if options.check && !report.met_targets() {
        eprintln!("bench: a target was missed, or none was measured");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
