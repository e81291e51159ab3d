//! What one rank has sent, checked and repaired.

use intact_crc::Algorithm;
use intact_pml::Recovery;

/// One rank's running totals, from [`Job::counters`](crate::Job::counters).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Bytes of messages sent, without resends.
    pub sent_bytes: u64,
    /// Bytes of messages received whose CRC was right. It stays 0 with `checksum=off`.
    pub verified_bytes: u64,
    /// Frames that arrived here and failed a CRC.
    pub damaged_frames: u64,
    /// Fragments that this rank sent again.
    pub resent_fragments: u64,
    /// Fragments that reached this rank only because they were sent again.
    pub repaired_fragments: u64,
}

impl Counters {
    pub(crate) fn of(engine: &intact_pml::Counters, checksum: Algorithm) -> Self {
        Self {
            sent_bytes: engine.sent_bytes,
            verified_bytes: match checksum {
                Algorithm::Off => 0,
                _ => engine.verified_bytes,
            },
            damaged_frames: engine.damaged(),
            resent_fragments: engine.count(Recovery::Resent),
            repaired_fragments: engine.count(Recovery::Repaired),
        }
    }
}
