//! Users' data: contiguous bytes, or a datatype with gaps.

use std::convert::Infallible;

use intact_mem::{Blocks, Sink, Source};

/// Converts between a layout with gaps and packed bytes.
///
/// Calls come in order, because converters keep state and seek badly into an element. So a packed
/// fragment is kept for its resends, and a fragment that comes early waits for its turn.
pub trait Datatype {
    /// Packs the bytes from `offset` on, and returns how many: at least one, or none on failure.
    /// `offset` is 0 or where the last call ended. `out` has 64 bytes or all that are left.
    fn pack(&mut self, offset: u64, out: &mut [u8]) -> usize;

    /// Unpacks verified `bytes`, which start where the last call ended. Returns whether it could.
    fn unpack(&mut self, offset: u64, bytes: &[u8]) -> bool;

    /// The whole buffer, if it is equal blocks at equal distances. The engine may then copy any
    /// fragment by itself, in one pass, so the calls above must cope with any offset.
    fn blocks(&self) -> Option<Blocks> {
        None
    }
}

/// For front ends that have only contiguous data.
impl Datatype for Infallible {
    fn pack(&mut self, _: u64, _: &mut [u8]) -> usize {
        match *self {}
    }

    fn unpack(&mut self, _: u64, _: &[u8]) -> bool {
        match *self {}
    }
}

/// What a send reads. The engine is done with it once the send completes.
#[derive(Debug)]
pub enum SendBuffer<D> {
    /// Plain bytes.
    Contiguous(Source<'static>),
    /// A datatype, and its packed length.
    Gapped(D, u64),
}

impl<D> SendBuffer<D> {
    #[inline]
    pub(crate) fn len(&self) -> u64 {
        match self {
            Self::Contiguous(bytes) => bytes.len() as u64,
            Self::Gapped(_, len) => *len,
        }
    }
}

/// What a receive writes. The engine is done with it once the receive completes.
#[derive(Debug)]
pub enum ReceiveBuffer<D> {
    /// Plain bytes.
    Contiguous(Sink<'static>),
    /// A datatype, and its packed capacity.
    Gapped(D, u64),
}

impl<D> ReceiveBuffer<D> {
    #[inline]
    pub(crate) fn capacity(&self) -> u64 {
        match self {
            Self::Contiguous(bytes) => bytes.len() as u64,
            Self::Gapped(_, capacity) => *capacity,
        }
    }
}
