//! The results, as a table and as JSON.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Scripts rely on the fields' names and meanings. Adding a field keeps the version.
const SCHEMA_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Report {
    version: u32,
    checksum: String,
    pub sizes: Vec<Row>,
    /// Sizes that there was no time for.
    pub skipped_bytes: Vec<usize>,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    pub bytes: usize,
    round_trips: u64,
    /// Half the mean round trip.
    pub latency_seconds: f64,
    bytes_per_second: f64,
    /// Summed over both ranks.
    repaired_fragments: u64,
}

impl Report {
    pub fn new(checksum: &str) -> Self {
        Self {
            version: SCHEMA_VERSION,
            checksum: checksum.to_owned(),
            sizes: Vec::new(),
            skipped_bytes: Vec::new(),
        }
    }
}

impl Row {
    pub fn new(bytes: usize, round_trips: u64, time: Duration, repaired_fragments: u64) -> Self {
        let latency_seconds = time.as_secs_f64() / round_trips as f64 / 2.0;
        Self {
            bytes,
            round_trips,
            latency_seconds,
            bytes_per_second: bytes as f64 / latency_seconds,
            repaired_fragments,
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "    size  latency (us)  bandwidth (MB/s)  repairs")?;
        for row in &self.sizes {
            writeln!(
                f,
                "{:>8}  {:>12.2}  {:>16.1}  {:>7}",
                size(row.bytes),
                row.latency_seconds * 1e6,
                row.bytes_per_second / 1e6,
                row.repaired_fragments
            )?;
        }
        for &bytes in &self.skipped_bytes {
            writeln!(f, "{:>8}  skipped: too slow on this path", size(bytes))?;
        }
        let checksum = self.checksum.escape_debug();
        writeln!(
            f,
            "Every message came back right, with checksum {checksum}."
        )
    }
}

fn size(bytes: usize) -> String {
    match bytes {
        0..0x400 => format!("{bytes} B"),
        0x400..0x10_0000 => format!("{} KiB", bytes >> 10),
        _ => format!("{} MiB", bytes >> 20),
    }
}
