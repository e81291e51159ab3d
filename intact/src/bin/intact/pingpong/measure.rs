//! The two sides of the ping-pong. Rank 1 sends back what it received, so comparing at rank 0
//! checks both directions.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use intact::Job;

use super::report::{Report, Row};

const LARGEST: usize = 16 << 20;
const TIME_PER_SIZE: Duration = Duration::from_millis(200);
/// Sizes that would take the run past this are skipped.
const TIME_BUDGET: Duration = Duration::from_secs(10);
/// Round trips are timed in batches, so that reading the clock does not count. A batch stays
/// within the cache, and grows only while it is quick.
const BATCH_BYTES: usize = 64 << 10;
const BATCH_ROUNDS: usize = 256;
const QUICK_BATCH: Duration = Duration::from_millis(1);

const DATA: u32 = 0;
const REPAIRS: u32 = 1;
const REPORT: u32 = 2;

/// Rank 0's side.
pub fn lead(job: &Job) -> Result<Report> {
    let started = Instant::now();
    let mut leader = Leader {
        job,
        random: fastrand::Rng::with_seed(0),
        sent: vec![0; LARGEST],
        echoed: vec![0; LARGEST],
    };
    let mut report = Report::new(job.checksum());
    let mut repairs_before = 0;
    let sizes = (0..=LARGEST.ilog2()).step_by(2).map(|power| 1 << power);
    for bytes in [0].into_iter().chain(sizes) {
        if started.elapsed() + forecast(&report, bytes) > TIME_BUDGET {
            report.skipped_bytes.push(bytes);
            continue;
        }
        let (round_trips, time) = leader.measure(bytes)?;
        let repairs = leader.repairs()?;
        let repaired = repairs.saturating_sub(repairs_before);
        report
            .sizes
            .push(Row::new(bytes, round_trips, time, repaired));
        repairs_before = repairs;
    }
    job.send_synchronous(1, REPORT, &serde_json::to_vec(&report)?)?;
    Ok(report)
}

/// The time of a warm-up and one round trip, at the bandwidth of the size before.
fn forecast(report: &Report, bytes: usize) -> Duration {
    report.sizes.last().map_or(Duration::ZERO, |last| {
        let one_way = last.latency_seconds * (bytes / last.bytes.max(1)) as f64;
        Duration::from_secs_f64(4.0 * one_way)
    })
}

struct Leader<'job> {
    job: &'job Job,
    random: fastrand::Rng,
    sent: Vec<u8>,
    echoed: Vec<u8>,
}

impl Leader<'_> {
    /// How many round trips were timed, and how long they took.
    fn measure(&mut self, bytes: usize) -> Result<(u64, Duration)> {
        let started = Instant::now();
        // The first touches the buffers' pages.
        self.batch(bytes, 1)?;
        let most = (BATCH_BYTES / bytes.max(1)).clamp(1, BATCH_ROUNDS);
        let (mut rounds, mut round_trips, mut time) = (1, 0, Duration::ZERO);
        while round_trips == 0 || started.elapsed() < TIME_PER_SIZE {
            let took = self.batch(bytes, rounds)?;
            round_trips += rounds as u64;
            time += took;
            rounds = if took < QUICK_BATCH {
                most.min(rounds * 2)
            } else {
                rounds.div_ceil(2)
            };
        }
        Ok((round_trips, time))
    }

    /// Times round trips, each with fresh bytes and a place of its own, then checks them all.
    fn batch(&mut self, bytes: usize, rounds: usize) -> Result<Duration> {
        let sent = &mut self.sent[..bytes * rounds];
        let echoed = &mut self.echoed[..bytes * rounds];
        self.random.fill(sent);
        let mut echoed_bytes = 0;
        let started = Instant::now();
        for round in 0..rounds {
            let place = round * bytes..(round + 1) * bytes;
            self.job.send(1, DATA, &sent[place.clone()])?;
            echoed_bytes += self.job.receive(1, DATA, &mut echoed[place])?.len;
        }
        let took = started.elapsed();
        ensure!(
            echoed_bytes == sent.len() && echoed == sent,
            "wrong data: a message of {bytes} bytes came back changed, with checksum {}",
            self.job.checksum()
        );
        Ok(took)
    }

    /// Both ranks' repairs so far.
    fn repairs(&self) -> Result<u64> {
        let mut theirs = [0; 8];
        self.job.send(1, REPAIRS, &[])?;
        self.job.receive(1, REPAIRS, &mut theirs)?;
        Ok(u64::from_le_bytes(theirs).saturating_add(self.job.counters().repaired_fragments))
    }
}

/// Rank 1's side.
pub fn echo(job: &Job) -> Result<Report> {
    let mut buffer = vec![0; LARGEST];
    loop {
        let status = job.receive(0, None, &mut buffer)?;
        let message = &buffer[..status.len];
        match status.tag {
            DATA => job.send(0, DATA, message)?,
            REPAIRS => job.send(0, REPAIRS, &job.counters().repaired_fragments.to_le_bytes())?,
            REPORT => {
                return serde_json::from_slice(message).context("cannot read rank 0's results");
            }
            tag => bail!("rank 0 is not running pingpong: it sent tag {tag}"),
        }
    }
}
