//! The `intact` command.

mod cache;
mod component;
mod exports;
mod mpirun_line;
mod open_mpi;
mod param_files;
mod pingpong;
mod report;
mod run;
mod selection;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Message passing that checks every byte with a CRC and resends what was damaged.
#[derive(Parser)]
#[command(name = "intact", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run an MPI program on Intact, under mpirun
    #[command(
        override_usage = "intact run [MPIRUN OPTIONS] PROGRAM [ARGS]...",
        after_help = "Example:\n  intact run -n 4 ./a.out\n\n\
            Settings come from INTACT_<NAME> or `--mca pml_intact_<name> VALUE`. To list them:\n  \
            eval \"$(intact env)\"; ompi_info --param pml intact"
    )]
    Run {
        /// Options for mpirun, then the program and its arguments
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        words: Vec<OsString>,
    },
    /// Print the shell exports that put a plain mpirun or srun on Intact
    #[command(after_help = "Example:\n  eval \"$(intact env)\"; mpirun -n 2 ./a.out")]
    Env,
    /// Measure latency, bandwidth and repairs between two processes, with no MPI
    #[command(after_help = "Examples:\n  intact pingpong\n  \
        INTACT_FAULTS=corrupt=0.01 intact pingpong --json\n  \
        intact pingpong --listen 0.0.0.0:7070    # on host a\n  \
        intact pingpong --connect a:7070         # on host b")]
    Pingpong(pingpong::Options),
    /// Merge the records of any number of jobs, and name the suspect link, interface or host
    Report(report::Options),
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Run { words } => run::exec_mpirun(words).map(|never| match never {}),
        Command::Env => exports::print().map(success),
        Command::Pingpong(options) => pingpong::run(&options).map(success),
        Command::Report(options) => report::run(&options),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("intact: {error:#}");
        ExitCode::FAILURE
    })
}

fn success((): ()) -> ExitCode {
    ExitCode::SUCCESS
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn run_takes_every_word_as_it_is() {
        for line in [
            "-n 2 ./a.out --help -h -- -V",
            "-host a,b --mca btl self ./a.out",
            "--oversubscribe -np 4 a : -n 1 b",
            "./a.out --version",
        ] {
            let cli = Cli::try_parse_from(["intact", "run"].into_iter().chain(line.split(' ')));
            let Command::Run { words } = cli.unwrap().command else {
                panic!("`{line}` was taken for another command");
            };
            assert_eq!(words, line.split(' ').collect::<Vec<_>>());
        }
    }
}
