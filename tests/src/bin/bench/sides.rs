//! The ways to run the benchmark program. To compare with another, add a line to [`SIDES`].

use std::time::Duration;

use intact_tests::mpi::{Job, c_program};

#[derive(Debug)]
pub struct Side {
    pub name: &'static str,
    job: fn() -> Job,
    /// Whether the job's totals must show that CRC-32C was at work.
    verifies: bool,
}

pub const SUBJECT: &str = "intact";
pub const BASELINE: &str = "ob1";

pub const SIDES: &[Side] = &[
    Side {
        name: SUBJECT,
        job: || Job::on_intact(2),
        verifies: true,
    },
    Side {
        name: BASELINE,
        job: || Job::on_ob1(2),
        verifies: false,
    },
    Side {
        name: "intact-no-checksum",
        job: || Job::on_intact(2).env("INTACT_CHECKSUM", "off"),
        verifies: false,
    },
    Side {
        name: "ob1-no-single-copy",
        job: || Job::on_ob1(2).mca("btl_vader_single_copy_mechanism", "none"),
        verifies: false,
    },
];

impl Side {
    pub fn named(name: &str) -> Result<&'static Self, String> {
        SIDES.iter().find(|side| side.name == name).ok_or_else(|| {
            let names: Vec<_> = SIDES.iter().map(|side| side.name).collect();
            format!("the sides are {}", names.join(", "))
        })
    }

    /// Runs one job, and returns each row's name and microseconds per message.
    pub fn measure(&self, filter: &str, milliseconds: u32) -> Vec<(String, f64)> {
        let per_row = Duration::from_millis(milliseconds.into());
        let outcome = (self.job)()
            .time_limit(Duration::from_secs(120) + 30 * per_row)
            .arg(c_program("bench"))
            .arg(per_row.as_secs_f64().to_string())
            .args((!filter.is_empty()).then_some(filter))
            .run();
        outcome.assert_passed();
        if self.verifies {
            outcome.assert_clean();
        }
        let rows = outcome.stdout.lines().filter_map(|l| l.split_once('\t'));
        rows.map(|(name, time)| {
            (
                name.to_owned(),
                time.parse().expect("a time follows the tab"),
            )
        })
        .collect()
    }
}
