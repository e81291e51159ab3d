//! Turns timings into medians, ratios and verdicts.

use std::{fmt, fs};

use serde::Serialize;

use crate::sides::Suite;

/// How the names of the rows in the geometric mean begin.
const ROWS_IN_MEAN: [&str; 5] = [
    "ping-pong",
    "stream",
    "message rate",
    "strided",
    "collective",
];

/// One row in one job.
#[derive(Clone, Copy, Serialize)]
pub struct Run {
    /// Per message.
    microseconds: f64,
    /// What a bare cache line took from one rank's core to the other's.
    distance_nanoseconds: f64,
}

impl Run {
    pub fn parse(text: &str) -> Option<Self> {
        let (time, distance) = text.split_once('\t')?;
        Some(Self {
            microseconds: time.parse().ok()?,
            distance_nanoseconds: distance.parse().ok()?,
        })
    }

    fn is_comparable(self, other: Self) -> bool {
        let (a, b) = (self.distance_nanoseconds, other.distance_nanoseconds);
        a <= 1.5 * b && b <= 1.5 * a
    }
}

/// One row's runs, by side and then by round.
pub struct Timings {
    pub row: String,
    pub by_side: Vec<Vec<Run>>,
}

/// How many times as fast the first side was as another. Each ratio compares runs of one round,
/// because the machine itself changes speed from round to round. A hypervisor also moves cores
/// between chiplets, which changes every figure severalfold, so a round counts only if the cores were
/// as far apart in both runs, unless there is no such round.
#[derive(Serialize)]
struct Speedup {
    over: &'static str,
    comparable_rounds: usize,
    median: f64,
    lowest: f64,
    highest: f64,
}

#[derive(Serialize)]
struct Row {
    name: String,
    median_microseconds: Vec<f64>,
    speedups: Vec<Speedup>,
    runs_by_round: Vec<Vec<Run>>,
}

#[derive(Serialize)]
struct Target {
    name: &'static str,
    wanted: f64,
    measured: f64,
    met: bool,
}

/// Displays as Markdown.
#[derive(Serialize)]
pub struct Report {
    cpu: String,
    rounds: u32,
    sides: Vec<&'static str>,
    rows: Vec<Row>,
    /// Of the speed-ups over each side but the first, in [`ROWS_IN_MEAN`].
    geometric_means: Vec<Option<f64>>,
    targets: Vec<Target>,
}

impl Row {
    fn new(timings: Timings, sides: &[&'static str]) -> Self {
        let by_side = timings.by_side;
        let speedup = |(runs, &over): (&Vec<Run>, _)| {
            let pairs = || runs.iter().zip(&by_side[0]);
            let comparable_rounds = pairs().filter(|(a, b)| a.is_comparable(**b)).count();
            let ratios: Vec<_> = pairs()
                .filter(|(a, b)| comparable_rounds == 0 || a.is_comparable(**b))
                .map(|(a, b)| a.microseconds / b.microseconds)
                .collect();
            Speedup {
                over,
                comparable_rounds,
                median: median(&ratios),
                lowest: ratios.iter().copied().fold(f64::INFINITY, f64::min),
                highest: ratios.iter().copied().fold(0.0, f64::max),
            }
        };
        Self {
            name: timings.row,
            median_microseconds: by_side
                .iter()
                .map(|runs| median(&runs.iter().map(|run| run.microseconds).collect::<Vec<_>>()))
                .collect(),
            speedups: by_side.iter().zip(sides).skip(1).map(speedup).collect(),
            runs_by_round: by_side,
        }
    }

    /// These rows have their own target, and would swamp the mean.
    fn is_matching(&self) -> bool {
        self.name.starts_with("matching")
    }

    fn is_in_mean(&self) -> bool {
        ROWS_IN_MEAN
            .iter()
            .any(|start| self.name.starts_with(start))
    }

    /// The speed-up over the fastest of the other sides.
    fn over_best(&self) -> f64 {
        let medians = self.speedups.iter().map(|speedup| speedup.median);
        medians.fold(f64::INFINITY, f64::min)
    }
}

impl Report {
    pub fn new(
        sides: Vec<&'static str>,
        rounds: u32,
        timings: Vec<Timings>,
        suite: Option<&Suite>,
    ) -> Self {
        let rows: Vec<_> = timings.into_iter().map(|t| Row::new(t, &sides)).collect();
        let in_mean = || rows.iter().filter(|row| row.is_in_mean());
        let geometric_means: Vec<_> = (0..sides.len() - 1)
            .map(|other| geometric_mean(in_mean().map(|row| row.speedups[other].median).collect()))
            .collect();

        let mut targets = Vec::new();
        if let Some(suite) = suite {
            let mean = geometric_mean(in_mean().map(Row::over_best).collect());
            let worst = |matching| {
                let rows = rows.iter().filter(|row| row.is_matching() == matching);
                rows.map(Row::over_best).reduce(f64::min)
            };
            for (name, wanted, measured) in [
                ("Geometric mean", suite.mean, mean),
                ("Worst row", suite.worst_row, worst(false)),
                ("Worst matching row", suite.worst_matching_row, worst(true)),
            ] {
                targets.extend(wanted.zip(measured).map(|(wanted, measured)| Target {
                    name,
                    wanted,
                    measured,
                    met: measured >= wanted,
                }));
            }
        }
        Self {
            cpu: cpu_model().unwrap_or_else(|| "unknown CPU".into()),
            rounds,
            sides,
            rows,
            geometric_means,
            targets,
        }
    }

    /// False too if no target was measured.
    pub fn met_targets(&self) -> bool {
        !self.targets.is_empty() && self.targets.iter().all(|target| target.met)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sides = &self.sides;
        writeln!(f, "{}. Medians of {} rounds.", self.cpu, self.rounds)?;
        let runs = self.rows.iter().flat_map(|row| row.runs_by_round.concat());
        let mut distances: Vec<_> = runs.map(|run| run.distance_nanoseconds).collect();
        distances.sort_by(f64::total_cmp);
        let [low, middle, high] = [1, 5, 9].map(|tenths| distances[distances.len() * tenths / 10]);
        writeln!(
            f,
            "A cache line crossed in {middle} ns ({low}–{high}, first to ninth decile)."
        )?;
        writeln!(f, "Times are per message, one way.\n")?;
        write!(f, "| Row |")?;
        for side in sides {
            write!(f, " {side}, µs |")?;
        }
        for side in &sides[1..] {
            write!(f, " Speed-up over {side} (range) |")?;
        }
        writeln!(f, "\n|---|{}", "---:|".repeat(2 * sides.len() - 1))?;

        for row in &self.rows {
            write!(f, "| {} |", row.name)?;
            for &time in &row.median_microseconds {
                write!(f, " {} |", three_digits(time))?;
            }
            for speedup in &row.speedups {
                let [median, lowest, highest] =
                    [speedup.median, speedup.lowest, speedup.highest].map(three_digits);
                write!(f, " {median} ({lowest}–{highest}) |")?;
            }
            writeln!(f)?;
        }
        let blanks = " |".repeat(sides.len());
        write!(f, "| Geometric mean |{blanks}")?;
        for mean in &self.geometric_means {
            write!(f, " {} |", mean.map(three_digits).unwrap_or_default())?;
        }
        writeln!(f, "\n")?;

        for target in &self.targets {
            writeln!(
                f,
                "- {}: {:.2} times as fast as the best other side, against a target of {:.2}: {}",
                target.name,
                target.measured,
                target.wanted,
                if target.met { "met" } else { "MISSED" }
            )?;
        }
        Ok(())
    }
}

fn three_digits(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 4.0) as usize;
    format!("{value:.decimals$}")
}

fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    f64::midpoint(sorted[(sorted.len() - 1) / 2], sorted[sorted.len() / 2])
}

fn geometric_mean(values: Vec<f64>) -> Option<f64> {
    let logarithms: f64 = values.iter().map(|value| value.ln()).sum();
    (!values.is_empty()).then(|| (logarithms / values.len() as f64).exp())
}

fn cpu_model() -> Option<String> {
    let info = fs::read_to_string("/proc/cpuinfo").ok()?;
    let line = info.lines().find(|line| line.starts_with("model name"))?;
    Some(line.split_once(':')?.1.trim().to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn runs(times: &[f64]) -> Vec<Run> {
        let run = |time| Run::parse(&format!("{time}\t50")).unwrap();
        times.iter().map(run).collect()
    }

    /// Intact takes 1 µs in every row.
    fn against_ob1(rows: &[(&str, f64)]) -> Report {
        let timings = rows.iter().map(|&(row, ob1)| Timings {
            row: row.into(),
            by_side: vec![runs(&[1.0]), runs(&[ob1])],
        });
        Report::new(
            vec!["intact", "ob1"],
            1,
            timings.collect(),
            Suite::named("stock").ok(),
        )
    }

    #[test]
    fn each_target_can_be_missed_alone() {
        assert!(
            against_ob1(&[("stream a", 0.95), ("stream b", 2.0), ("matching", 60.0)]).met_targets()
        );
        assert!(
            !against_ob1(&[("stream a", 1.0), ("stream b", 1.5), ("matching", 60.0)]).met_targets()
        );
        assert!(
            !against_ob1(&[("stream a", 0.85), ("stream b", 9.0), ("matching", 60.0)])
                .met_targets()
        );
        assert!(
            !against_ob1(&[("stream a", 2.0), ("stream b", 2.0), ("matching", 40.0)]).met_targets()
        );
    }

    #[test]
    fn ratios_pair_runs_of_the_same_round_and_distance() {
        let moved = Run::parse("9\t200").unwrap();
        let timings = Timings {
            row: "a".into(),
            by_side: vec![
                runs(&[1.0, 4.0, 2.0, 1.0]),
                [runs(&[3.0, 8.0, 2.0]), vec![moved]].concat(),
            ],
        };
        let speedup = &Row::new(timings, &["intact", "ob1"]).speedups[0];
        let figures = [speedup.lowest, speedup.median, speedup.highest];
        assert_eq!(figures, [1.0, 2.0, 3.0]);
    }
}
