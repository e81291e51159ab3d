//! The ways to run a benchmark program.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::time::Duration;

use intact_tests::mpi::{Job, Outcome, c_program};

use crate::runs::Run;
use crate::suites::{Suite, find};

#[derive(Debug)]
pub struct Side {
    pub name: &'static str,
    job: fn(ranks: usize) -> Job,
    /// Compiles a program for this side's Open MPI.
    program: fn(name: &str) -> PathBuf,
    /// What is missing for it to run here.
    missing: fn() -> Option<&'static str>,
    /// Shows that the job ran as its name says.
    confirm: fn(&Outcome),
}

const INTACT: Side = Side {
    name: "intact",
    job: Job::on_intact,
    program: c_program,
    missing: || None,
    confirm: |outcome| _ = outcome.assert_clean(),
};

const OB1: Side = Side {
    name: "ob1",
    job: |ranks| naming_pml(Job::on_ob1(ranks)),
    confirm: |outcome| _ = outcome.assert_says(&["select: component ob1 selected"]),
    ..INTACT
};

/// To compare with another, add a line here.
const SIDES: &[Side] = &[
    INTACT,
    Side {
        name: "intact-no-checksum",
        job: |ranks| Job::on_intact(ranks).env("INTACT_CHECKSUM", "off"),
        confirm: |outcome| _ = outcome.assert_says(&["intact: warning: checksum is off"]),
        ..INTACT
    },
    Side {
        name: "intact-single-copy",
        job: |ranks| Job::on_intact(ranks).env("INTACT_RENDEZVOUS", "get"),
        ..INTACT
    },
    Side {
        name: "intact-corrupted",
        job: |ranks| Job::on_intact(ranks).env("INTACT_FAULTS", "corrupt=0.01"),
        confirm: |outcome| _ = outcome.assert_repaired(1),
        ..INTACT
    },
    Side {
        name: "intact-tcp",
        job: |ranks| Job::on_intact(ranks).env("INTACT_BTL", "self,tcp"),
        confirm: |outcome| _ = outcome.assert_repaired(0),
        ..INTACT
    },
    Side {
        name: "intact-62-sleepers",
        job: |ranks| as_if_not_crowded(Job::on_intact(ranks + 62)),
        confirm: |outcome| assert_eq!(outcome.assert_clean().figure("sleepers"), 62),
        ..INTACT
    },
    Side {
        name: "intact-no-sleepers",
        job: |ranks| as_if_not_crowded(Job::on_intact(ranks)),
        ..INTACT
    },
    OB1,
    Side {
        name: "ob1-no-single-copy",
        job: |ranks| (OB1.job)(ranks).mca("btl_vader_single_copy_mechanism", "none"),
        ..OB1
    },
    Side {
        name: "ob1-tcp",
        job: |ranks| {
            naming_pml(Job::on_stock(ranks))
                .mca("pml", "ob1")
                .mca("btl", "self,tcp")
        },
        ..OB1
    },
    Side {
        name: "ucx",
        job: |ranks| on_ucx(Job::on_stock(ranks)),
        missing: || (!has_ucx()).then_some("this Open MPI was built without UCX"),
        confirm: |outcome| _ = outcome.assert_says(&["select: component ucx selected"]),
        ..INTACT
    },
    Side {
        name: "ucx-1.22",
        job: |ranks| {
            let job = Job::shell(r#"exec "$@""#).arg(conda_dir().join("bin/mpirun"));
            // Only where needed, since it may change how ranks are bound.
            let crowded = (ranks > 2).then_some("--oversubscribe");
            on_ucx(job.args(["-n", &ranks.to_string()]).args(crowded))
        },
        program: conda_program,
        missing: || {
            let is_there = conda_dir().join("bin/mpirun").exists();
            (!is_there).then_some("scripts/bench --install-ucx installs it")
        },
        confirm: |outcome| {
            outcome
                .assert_says(&["select: component ucx selected"])
                .assert_says(&["UCX version 1.22"]);
        },
    },
];

/// Open MPI then says at the start which PML it chose.
fn naming_pml(job: Job) -> Job {
    job.mca("pml_base_verbose", "10")
}

fn on_ucx(job: Job) -> Job {
    naming_pml(job)
        .mca("pml", "ucx")
        .mca("pml_ucx_tls", "any")
        .mca("pml_ucx_devices", "any")
        .mca("pml_ucx_verbose", "1")
        .args(["-x", "UCX_TLS=sm,self"])
}

/// Open MPI would bind and yield differently in the larger job.
fn as_if_not_crowded(job: Job) -> Job {
    job.args(["--bind-to", "none"])
        .mca("mpi_yield_when_idle", "0")
        // On a busy host, `mpirun` can be too slow to note that so many ranks have finalized.
        .mca("orte_allowed_exit_without_sync", "1")
}

fn has_ucx() -> bool {
    let info = Command::new("ompi_info").arg("--parsable").output();
    info.is_ok_and(|info| String::from_utf8_lossy(&info.stdout).contains("mca:pml:ucx:"))
}

fn package_dir() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// Where `scripts/bench --install-ucx` puts it.
fn conda_dir() -> PathBuf {
    let target = env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into());
    package_dir().join("..").join(target).join("conda-ucx")
}

fn conda_program(name: &str) -> PathBuf {
    static BUILT: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
    let mut built = BUILT.lock().expect("a panic ends the benchmark");
    let program = conda_dir().join(name);
    if !built.contains(&program) {
        let status = Command::new(conda_dir().join("bin/mpicc"))
            // The same compiler as for the other sides.
            .env("OMPI_CC", "gcc")
            .current_dir(package_dir().join("mpi/c"))
            .args(["-std=gnu11", "-O2", "-g", "-pthread"])
            .args([&format!("{name}.c"), "check.c", "-o"])
            .arg(&program)
            .status();
        assert!(
            status.is_ok_and(|status| status.success()),
            "conda-forge's mpicc cannot compile {name}.c"
        );
        built.push(program.clone());
    }
    program
}

impl Side {
    pub fn named(name: &str) -> Result<&'static Self, String> {
        find(SIDES, name, |side| side.name)
    }

    /// Why it cannot run here.
    pub fn absence(&self) -> Option<String> {
        (self.missing)().map(|reason| format!("{} is absent: {reason}", self.name))
    }

    /// Runs the suite once, and returns each row's name and result.
    pub fn measure(
        &self,
        suite: &Suite,
        sweep: bool,
        filter: &str,
        milliseconds: u32,
    ) -> Vec<(String, Run)> {
        let per_row = Duration::from_millis(milliseconds.into());
        let mut rows = Vec::new();
        for &set in suite.sets {
            let mut job = (self.job)(suite.ranks);
            let mut sets = set.to_owned();
            if set == "threads" {
                // Threads of one rank share its core otherwise.
                job = job.args(["--bind-to", "none"]);
            } else if sweep {
                sets += "+sweep";
            }
            let outcome = job
                .time_limit(Duration::from_secs(120) + 100 * per_row)
                .arg((self.program)(suite.program))
                .args([&per_row.as_secs_f64().to_string(), &sets, filter])
                .run();
            outcome.assert_passed();
            let before = rows.len();
            rows.extend(outcome.stdout.lines().filter_map(|line| {
                let (name, figures) = line.split_once('\t')?;
                Some((name.to_owned(), Run::parse(figures).expect("two numbers")))
            }));
            if rows.len() > before {
                (self.confirm)(&outcome);
            }
        }
        rows
    }
}
