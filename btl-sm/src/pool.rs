//! The blocks that carry one process's bulk payloads, to whichever peer.

use crate::geometry::POOL_BLOCKS;

/// The blocks, and a private list of the free ones.
#[derive(Debug)]
pub struct Pool<M> {
    pub memory: M,
    free: Vec<u32>,
}

impl<M> Pool<M> {
    pub fn new(memory: M) -> Self {
        let free = (0..POOL_BLOCKS as u32).rev().collect();
        Self { memory, free }
    }

    #[inline]
    pub fn take(&mut self) -> Option<u32> {
        self.free.pop()
    }

    #[inline]
    pub fn give_back(&mut self, block: u32) {
        debug_assert!(!self.free.contains(&block));
        self.free.push(block);
    }

    pub fn free_blocks(&self) -> usize {
        self.free.len()
    }
}
