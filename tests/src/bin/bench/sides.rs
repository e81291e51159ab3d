//! The ways to run the benchmark program, and the comparisons between them.

use std::time::Duration;

use intact_tests::mpi::{Job, Outcome, c_program};

use crate::report::Run;

#[derive(Debug)]
pub struct Side {
    pub name: &'static str,
    job: fn(ranks: usize) -> Job,
    /// Shows that the job ran as its name says.
    confirm: fn(&Outcome),
}

fn clean(outcome: &Outcome) {
    outcome.assert_clean();
}

fn passed(outcome: &Outcome) {
    outcome.assert_passed();
}

/// To compare with another, add a line here.
const SIDES: &[Side] = &[
    Side {
        name: "intact",
        job: Job::on_intact,
        confirm: clean,
    },
    Side {
        name: "intact-no-checksum",
        job: |ranks| Job::on_intact(ranks).env("INTACT_CHECKSUM", "off"),
        confirm: passed,
    },
    Side {
        name: "intact-single-copy",
        job: |ranks| Job::on_intact(ranks).env("INTACT_RENDEZVOUS", "get"),
        confirm: clean,
    },
    Side {
        name: "intact-corrupted",
        job: |ranks| Job::on_intact(ranks).env("INTACT_FAULTS", "corrupt=0.01"),
        confirm: |outcome| _ = outcome.assert_repaired(1),
    },
    Side {
        name: "intact-tcp",
        job: |ranks| Job::on_intact(ranks).env("INTACT_BTL", "self,tcp"),
        confirm: passed,
    },
    Side {
        name: "ob1",
        job: Job::on_ob1,
        confirm: passed,
    },
    Side {
        name: "ob1-no-single-copy",
        job: |ranks| Job::on_ob1(ranks).mca("btl_vader_single_copy_mechanism", "none"),
        confirm: passed,
    },
    Side {
        name: "ob1-tcp",
        job: |ranks| {
            Job::on_stock(ranks)
                .mca("pml", "ob1")
                .mca("btl", "self,tcp")
        },
        confirm: passed,
    },
    Side {
        name: "ucx",
        job: |ranks| {
            (Job::on_stock(ranks).mca("pml", "ucx"))
                .mca("pml_ucx_tls", "any")
                .mca("pml_ucx_devices", "any")
                .args(["-x", "UCX_TLS=sm,self"])
        },
        confirm: passed,
    },
];

/// The first side against the best of the others in each row, and what it should reach.
#[derive(Debug)]
pub struct Suite {
    pub name: &'static str,
    pub sides: &'static [&'static str],
    pub program: &'static str,
    pub ranks: usize,
    /// Only rows whose names contain this.
    pub filter: &'static str,
    /// Whether to add the rows that do not count towards the mean.
    pub more_rows: bool,
    pub mean: Option<f64>,
    pub worst_row: Option<f64>,
    pub worst_matching_row: Option<f64>,
}

const TEN_PERCENT_SLOWER: Option<f64> = Some(1.0 / 1.1);

pub const SUITES: &[Suite] = &[
    Suite {
        name: "stock",
        sides: &["intact", "ob1"],
        program: "bench",
        ranks: 2,
        filter: "",
        more_rows: false,
        mean: Some(1.3),
        worst_row: TEN_PERCENT_SLOWER,
        worst_matching_row: Some(50.0),
    },
    Suite {
        name: "tuned",
        sides: &["intact", "ob1", "ob1-no-single-copy", "ucx"],
        program: "bench",
        ranks: 2,
        filter: "",
        more_rows: true,
        mean: Some(1.15),
        worst_row: TEN_PERCENT_SLOWER,
        worst_matching_row: TEN_PERCENT_SLOWER,
    },
    Suite {
        name: "tcp",
        sides: &["intact-tcp", "ob1-tcp"],
        program: "bench",
        ranks: 2,
        filter: "",
        more_rows: false,
        mean: Some(1.0),
        worst_row: None,
        worst_matching_row: None,
    },
    Suite {
        name: "collectives",
        sides: &["intact", "ob1"],
        program: "bench_collectives",
        ranks: 4,
        filter: "",
        more_rows: false,
        mean: Some(1.0),
        worst_row: None,
        worst_matching_row: None,
    },
    Suite {
        name: "damage",
        sides: &["intact-corrupted", "intact"],
        program: "bench",
        ranks: 2,
        filter: "stream",
        more_rows: false,
        mean: None,
        worst_row: Some(0.85),
        worst_matching_row: None,
    },
];

fn find<T>(all: &'static [T], name: &str, name_of: fn(&T) -> &str) -> Result<&'static T, String> {
    all.iter().find(|one| name_of(one) == name).ok_or_else(|| {
        let names: Vec<_> = all.iter().map(name_of).collect();
        format!("the choices are {}", names.join(", "))
    })
}

impl Suite {
    pub fn named(name: &str) -> Result<&'static Self, String> {
        find(SUITES, name, |suite| suite.name)
    }
}

impl Side {
    pub fn named(name: &str) -> Result<&'static Self, String> {
        find(SIDES, name, |side| side.name)
    }

    /// Runs one job, and returns each row's name and result.
    pub fn measure(&self, suite: &Suite, filter: &str, milliseconds: u32) -> Vec<(String, Run)> {
        let per_row = Duration::from_millis(milliseconds.into());
        let run = |set: &str| {
            let outcome = (self.job)(suite.ranks)
                // Threads of one rank share its core otherwise.
                .args(
                    (set == "threads")
                        .then_some(["--bind-to", "none"])
                        .into_iter()
                        .flatten(),
                )
                .time_limit(Duration::from_secs(120) + 30 * per_row)
                .arg(c_program(suite.program))
                .args([&per_row.as_secs_f64().to_string(), set, filter])
                .run();
            let rows = outcome.stdout.lines().filter_map(|l| l.split_once('\t'));
            let rows: Vec<_> = rows
                .map(|(name, time)| (name.to_owned(), Run::parse(time).expect("two numbers")))
                .collect();
            (if rows.is_empty() {
                passed
            } else {
                self.confirm
            })(&outcome);
            rows
        };
        if suite.more_rows {
            [run("all"), run("threads")].concat()
        } else {
            run("first")
        }
    }
}
