//! Private byte buffers, recycled by size class.

use std::ops::{Deref, DerefMut};

const SMALLEST: usize = 64;
/// Each doubling has eight classes, so rounding up wastes at most an eighth.
const STEP_BITS: u32 = 3;

/// A buffer from a [`FragmentPool`], to be given back to it. Its contents start out arbitrary.
#[derive(Debug)]
pub struct Fragment {
    bytes: Box<[u8]>,
    len: usize,
}

impl Fragment {
    /// Keeps only the first `len` bytes.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// The bytes that it takes from its pool.
    #[inline]
    pub fn footprint(&self) -> usize {
        self.bytes.len()
    }
}

impl Deref for Fragment {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

impl DerefMut for Fragment {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[..self.len]
    }
}

/// Lends [`Fragment`]s. What is lent and what is kept for reuse together stay within a limit.
#[derive(Debug)]
pub struct FragmentPool {
    classes: Vec<Vec<Box<[u8]>>>,
    lent: usize,
    idle: usize,
    limit: usize,
}

impl FragmentPool {
    /// An empty pool that may grow to `limit` bytes.
    pub fn new(limit: usize) -> Self {
        Self {
            classes: Vec::new(),
            lent: 0,
            idle: 0,
            limit,
        }
    }

    /// The bytes that are lent out.
    #[inline]
    pub fn lent(&self) -> usize {
        self.lent
    }

    /// Whether a holder of `held` bytes may take `len` more. None may hold over half the pool.
    #[inline]
    pub fn has_room(&self, held: usize, len: usize) -> bool {
        self.lent + len <= self.limit && held + len <= self.limit / 2
    }

    /// Lends `len` bytes. It is for the caller to ask [`FragmentPool::has_room`] first, or to have
    /// another bound.
    #[inline]
    pub fn take(&mut self, len: usize) -> Fragment {
        let (class, size) = class_of(len);
        let bytes = match self.classes.get_mut(class).and_then(Vec::pop) {
            Some(bytes) => {
                self.idle -= size;
                bytes
            }
            None => self.allocate(class, size),
        };
        self.lent += size;
        Fragment { bytes, len }
    }

    #[cold]
    fn allocate(&mut self, class: usize, size: usize) -> Box<[u8]> {
        if self.classes.len() <= class {
            self.classes.resize_with(class + 1, Vec::new);
        }
        for other in &mut self.classes {
            while self.lent + self.idle + size > self.limit {
                let Some(spare) = other.pop() else { break };
                self.idle -= spare.len();
            }
        }
        vec![0; size].into_boxed_slice()
    }

    /// Takes back what [`FragmentPool::take`] lent.
    #[inline]
    pub fn give(&mut self, fragment: Fragment) {
        let (class, size) = class_of(fragment.footprint());
        self.lent -= size;
        if self.lent + self.idle + size <= self.limit {
            self.idle += size;
            self.classes[class].push(fragment.bytes);
        }
    }
}

/// The class that serves `len` bytes, and the size of its buffers.
#[inline]
fn class_of(len: usize) -> (usize, usize) {
    let last = len.max(SMALLEST) - 1;
    let shift = last.ilog2() - STEP_BITS;
    let steps = (last >> shift) + 1;
    let class = ((shift as usize) << STEP_BITS) + steps;
    (class, steps << shift)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_fit_tightly_and_are_distinct() {
        let mut previous = class_of(0);
        for len in 0..200_000 {
            let (class, size) = class_of(len);
            assert!(size >= len && size <= SMALLEST.max(len + len / 8), "{len}");
            assert_eq!(class_of(size), (class, size));
            assert_eq!(class == previous.0, size == previous.1);
            previous = (class, size);
        }
    }

    #[test]
    fn a_returned_buffer_is_reused() {
        let mut pool = FragmentPool::new(1 << 20);
        let first = pool.take(1000);
        let address = first.as_ptr();
        pool.give(first);
        assert_eq!(pool.lent(), 0);
        assert_eq!(pool.take(990).as_ptr(), address);
    }

    #[test]
    fn idle_buffers_make_way_for_another_class() {
        let mut pool = FragmentPool::new(4096);
        let small: Vec<_> = (0..4).map(|_| pool.take(1024)).collect();
        assert!(!pool.has_room(0, 1));
        small.into_iter().for_each(|fragment| pool.give(fragment));
        let _large = pool.take(2048);
        assert_eq!((pool.lent, pool.idle), (2048, 2048));
    }

    #[test]
    fn one_holder_gets_half() {
        let pool = FragmentPool::new(4096);
        assert!(pool.has_room(1024, 1024));
        assert!(!pool.has_room(1025, 1024));
    }
}
