//! The checksums that a job can choose between.

use std::fmt;

/// Which checksum covers payloads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    /// CRC-32C, the Castagnoli polynomial of iSCSI.
    Crc32c,
    /// CRC-32, the IEEE polynomial of Ethernet and zlib.
    Crc32,
    /// No checksum: bytes are copied and the CRC is returned unchanged.
    Off,
}

impl Algorithm {
    /// The one with this [`name`](Self::name).
    pub fn named(name: &str) -> Option<Self> {
        [Self::Crc32c, Self::Crc32, Self::Off]
            .into_iter()
            .find(|known| known.name() == name)
    }

    /// The name used in settings and reports.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Crc32c => "crc32c",
            Self::Crc32 => "crc32",
            Self::Off => "off",
        }
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
