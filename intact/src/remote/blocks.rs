//! A segment's allocator.

use std::ops::Range;
use std::sync::{MutexGuard, PoisonError};

use intact_rma::Allocator;

use super::{Segment, WriteGuard};
use crate::{Error, ErrorKind, Result};

/// A part of a segment that its allocator gives to nobody else until it is [freed](Segment::free).
#[derive(Debug, PartialEq, Eq)]
#[must_use = "a block that is dropped stays allocated"]
pub struct Block {
    /// Its segment's secret.
    segment: u64,
    range: Range<usize>,
}

impl Block {
    /// Its offsets in the segment, for guards and for peers. They start at a multiple of 64.
    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }
}

impl Segment<'_> {
    /// Sets aside `len` bytes, or fails with [`ErrorKind::Limit`]. They hold what they held.
    ///
    /// The same calls on segments of the same length give the same offsets, so ranks can keep a
    /// symmetric heap. Blocks only share out offsets: the key opens the whole segment.
    pub fn allocate(&self, len: usize) -> Result<Block> {
        let range = self
            .allocator()
            .allocate(len)
            .ok_or_else(|| self.no_room(len))?;
        let segment = self.key.0.secret;
        Ok(Block { segment, range })
    }

    /// Gives `block` the length `len`, and keeps its bytes up to that. One that grows may move, so
    /// it waits and fails as [`write`](Self::write) does. After an error it is as it was.
    pub fn reallocate(&self, block: &mut Block, len: usize) -> Result<()> {
        self.check_is_ours(block)?;
        let old = block.range();
        let moved = (self.allocator()).reallocate(&old, len, |to| self.move_bytes(old.clone(), to));
        block.range = moved?.ok_or_else(|| self.no_room(len))?;
        Ok(())
    }

    /// Gives a block back. It fails only for another segment's.
    pub fn free(&self, block: Block) -> Result<()> {
        self.check_is_ours(&block)?;
        self.allocator().free(&block.range);
        Ok(())
    }

    fn move_bytes(&self, from: Range<usize>, to: usize) -> Result<()> {
        let len = from.len();
        if to.abs_diff(from.start) >= len {
            let bytes = self.write(from)?;
            WriteGuard::zeroed(self, to..to + len)?.copy_from_slice(&bytes);
        } else {
            let first = to.min(from.start);
            let mut both = self.write(first..to.max(from.start) + len)?;
            both.copy_within(from.start - first..from.end - first, to - first);
        }
        Ok(())
    }

    fn allocator(&self) -> MutexGuard<'_, Allocator> {
        self.allocator
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    fn check_is_ours(&self, block: &Block) -> Result<()> {
        (block.segment == self.key.0.secret)
            .then_some(())
            .ok_or_else(|| Error::new(ErrorKind::InvalidInput, "the block is another segment's"))
    }

    fn no_room(&self, len: usize) -> Error {
        let size = self.len();
        let text = format!("the segment of {size} bytes has no free range of {len}");
        Error::new(ErrorKind::Limit, text)
    }
}
