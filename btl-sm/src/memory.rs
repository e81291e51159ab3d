//! What rings need of memory, so that tests and model checkers can supply their own.

use std::sync::atomic::Ordering;

use intact_btl::RawHeader;
use intact_mem::{Sink, Source};

/// Bytes that others may change at any time. Offsets are in bytes. One that is out of bounds or
/// misaligned is this process's bug, and panics.
pub trait Memory {
    fn load(&self, at: usize, order: Ordering) -> u64;

    fn store(&self, at: usize, word: u64, order: Ordering);

    fn source(&self, at: usize, len: usize) -> Source<'_>;

    fn sink(&mut self, at: usize, len: usize) -> Sink<'_>;

    /// Starts to take a line from other cores' caches, ahead of a store.
    #[inline(always)]
    fn claim(&self, _at: usize) {}

    /// Starts to fetch a line, ahead of a load.
    #[inline(always)]
    fn fetch(&self, _at: usize) {}

    #[inline(always)]
    fn read_header(&self, at: usize) -> RawHeader {
        std::array::from_fn(|index| self.load(at + 8 * index, Ordering::Relaxed))
    }

    #[inline(always)]
    fn write_header(&self, at: usize, header: RawHeader) {
        for (index, word) in header.into_iter().enumerate() {
            self.store(at + 8 * index, word, Ordering::Relaxed);
        }
    }

    /// Stores `word` unless it is there already, which leaves the line in others' caches.
    fn restore(&self, at: usize, word: u64, order: Ordering) {
        if self.load(at, Ordering::Relaxed) != word {
            self.store(at, word, order);
        }
    }
}
