//! What a transport carries: a fixed header and a payload, neither of which it interprets.

use intact_crc::Checksum;
use intact_mem::{Sink, Source};

use crate::RailId;

/// A header as the PML sealed it. On a wire, each word is little-endian.
pub type RawHeader = [u64; 5];

/// The size of a header.
pub const HEADER_BYTES: usize = size_of::<RawHeader>();

/// No transport carries a larger payload.
pub const MAX_PAYLOAD: usize = 1 << 20;

/// A frame as it arrived. Nothing in it is verified.
#[derive(Debug)]
pub struct Frame<'a> {
    /// The rail that it came on.
    pub rail: RailId,
    /// A private copy of the header.
    pub header: RawHeader,
    /// The payload, still in the transport's memory.
    pub payload: Payload<'a>,
}

/// A payload that can be read once, so that the bytes checked are the bytes delivered.
#[derive(Debug)]
pub struct Payload<'a> {
    bytes: Source<'a>,
}

impl Payload<'_> {
    /// Its length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Whether it has no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Copies as much as fits to `sink`, and returns the CRC of the whole payload.
    #[inline(always)]
    pub fn land(self, checksum: &Checksum, sink: Sink<'_>) -> u32 {
        self.bytes.copy_out(checksum, sink)
    }
}

impl<'a> From<Source<'a>> for Payload<'a> {
    #[inline]
    fn from(bytes: Source<'a>) -> Self {
        Self { bytes }
    }
}

/// What the receiver of a frame wants next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// More frames.
    Continue,
    /// An end to this poll. No frame is lost, and no link is starved by it.
    Stop,
}
