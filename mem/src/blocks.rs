//! A user's buffer that is equal blocks at equal distances.

use intact_crc::{Checksum, Walk};

use crate::{Sink, Source};

/// A range of the bytes in such blocks, counted as if there were no gaps.
#[derive(Clone, Copy, Debug)]
pub struct Blocks {
    first: *mut u8,
    block: usize,
    stride: isize,
    from: usize,
    len: usize,
}

// SAFETY: `from_raw` asks for validity on any thread.
unsafe impl Send for Blocks {}

impl Blocks {
    /// `len` bytes in blocks of `block`, which start `stride` bytes apart from `first` on.
    ///
    /// # Safety
    /// While this or a part of it is in use, the blocks meet the demands of [`Source::from_raw`],
    /// and those of [`Sink::from_raw`] if anything is scattered to them. `block` is not 0.
    pub unsafe fn from_raw(first: *mut u8, block: usize, stride: isize, len: usize) -> Self {
        Self {
            first,
            block,
            stride,
            from: 0,
            len,
        }
    }

    /// How many bytes there are.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Whether `checksum` is fast on them.
    pub fn suit(self, checksum: &Checksum) -> bool {
        checksum.suits_blocks_of(self.block)
    }

    /// Up to `len` bytes from `offset` on, as far as there are any.
    pub fn part(self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        Self {
            from: self.from + offset,
            len: len.min(self.len - offset),
            ..self
        }
    }

    fn walk(self) -> Walk {
        let (index, within) = (self.from / self.block, self.from % self.block);
        let start = (self.first).wrapping_offset((index as isize).wrapping_mul(self.stride));
        Walk {
            at: start.wrapping_add(within),
            left: self.block - within,
            block: self.block,
            gap: self.stride.wrapping_sub_unsigned(self.block),
        }
    }

    /// Like [`Source::copy_in`].
    pub fn gather(self, checksum: &Checksum, mut sink: Sink<'_>) -> u32 {
        assert!(self.len == sink.len());
        // SAFETY: both are valid for `len` bytes, and a sink overlaps nothing else.
        unsafe { (sink.suit(checksum)).gather(0, self.walk(), sink.as_mut_ptr(), self.len) }
    }

    /// Like [`Source::copy_out`].
    pub fn scatter(self, checksum: &Checksum, source: Source<'_>) -> u32 {
        let fits = self.len.min(source.len());
        // SAFETY: both are valid for `fits` bytes, and the blocks overlap no source.
        let crc = unsafe { checksum.scatter(0, source.as_ptr(), self.walk(), fits) };
        source.part(fits, usize::MAX).checksum(checksum, crc)
    }
}
