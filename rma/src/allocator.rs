//! Shares out a segment's offsets. Its records are private, so no peer's write can reach them.

use std::ops::Range;

use range_alloc::RangeAllocator;

/// Blocks start on a cache line, so that two never share one.
const UNIT: usize = 64;

/// Best fit, in whole cache lines but for the segment's last.
#[derive(Debug)]
pub struct Allocator {
    units: RangeAllocator<usize>,
    len: usize,
}

impl Allocator {
    /// For a segment of `len` bytes.
    pub fn new(len: usize) -> Self {
        let units = RangeAllocator::new(0..len.div_ceil(UNIT).max(1));
        Self { units, len }
    }

    /// A free range of `len` bytes, if there is one.
    pub fn allocate(&mut self, len: usize) -> Option<Range<usize>> {
        if len == 0 {
            return Some(0..0);
        }
        let units = self.units.allocate_range(len.div_ceil(UNIT)).ok()?;
        let start = units.start * UNIT;
        if len <= self.len - start {
            return Some(start..start + len);
        }
        // It ran into the part of the last line that the segment lacks, and another hole may do.
        let other = self.allocate(len);
        self.units.free_range(units);
        other
    }

    /// Takes back a range that [`Allocator::allocate`] or [`Allocator::reallocate`] gave.
    pub fn free(&mut self, block: &Range<usize>) {
        if !block.is_empty() {
            self.units.free_range(units_of(block));
        }
    }

    /// The free bytes on both sides of `block`, with the block itself.
    fn room_around(&self, block: &Range<usize>) -> Range<usize> {
        let own = units_of(block);
        let mut room = 0..self.len;
        // Neighbours that touch come as one range.
        for used in self.units.allocated_ranges() {
            if used.start < own.start {
                room.start = used.end.min(own.start) * UNIT;
            }
            if used.end > own.end {
                room.end = room.end.min(used.start.max(own.end) * UNIT);
            }
        }
        room
    }

    /// Gives `block` the length `len`, or gives `None` for lack of room. If it must move, `move_to`
    /// is told its new start, which may lie within it. Unless that succeeds, nothing changes.
    pub fn reallocate<E>(
        &mut self,
        block: &Range<usize>,
        len: usize,
        move_to: impl FnOnce(usize) -> Result<(), E>,
    ) -> Result<Option<Range<usize>>, E> {
        if block.is_empty() {
            return Ok(self.allocate(len));
        }
        if len <= (units_of(block).end * UNIT).min(self.len) - block.start {
            let in_place = block.start..block.start + len;
            self.free(&(units_of(&in_place).end * UNIT..block.end));
            return Ok(Some(in_place));
        }
        if let Some(elsewhere) = self.allocate(len) {
            move_to(elsewhere.start).inspect_err(|_| self.free(&elsewhere))?;
            self.free(block);
            return Ok(Some(elsewhere));
        }
        let room = self.room_around(block);
        if room.len() < len {
            return Ok(None);
        }
        // No other hole is large enough, so that is where it will go.
        move_to(room.start)?;
        self.free(block);
        Ok(self.allocate(len))
    }
}

fn units_of(block: &Range<usize>) -> Range<usize> {
    block.start / UNIT..block.end.div_ceil(UNIT)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Whether any line of a segment of `size` starts `len` bytes that none of `blocks` has.
    fn fits(size: usize, blocks: &[Range<usize>], len: usize) -> bool {
        let clear = |start: usize| {
            let apart = |block: &Range<usize>| block.end <= start || start + len <= block.start;
            start + len <= size && blocks.iter().all(|block| block.is_empty() || apart(block))
        };
        len == 0 || (0..size).step_by(UNIT).any(clear)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn blocks_never_overlap_and_fail_only_without_room(
            size in 0..2000usize,
            steps in prop::collection::vec((0..3u8, any::<usize>(), 0..700usize), 0..60),
        ) {
            let mut allocator = Allocator::new(size);
            let mut blocks: Vec<Range<usize>> = Vec::new();
            for (action, which, len) in steps {
                let old = (action > 0 && !blocks.is_empty())
                    .then(|| blocks.swap_remove(which % blocks.len()));
                let new = match (&old, action) {
                    (None, _) => allocator.allocate(len),
                    (Some(old), 1) => {
                        if !old.is_empty() {
                            let refused = allocator.reallocate(old, old.len() + UNIT, |_| Err(()));
                            prop_assert!(matches!(refused, Err(()) | Ok(None)));
                        }
                        let mut start = old.start;
                        let moved = allocator.reallocate(old, len, |to| {
                            start = to;
                            Ok::<(), ()>(())
                        });
                        moved.unwrap().inspect(|new| assert!(old.is_empty() || new.start == start))
                    }
                    (Some(old), _) => {
                        allocator.free(old);
                        continue;
                    }
                };
                prop_assert_eq!(new.is_some(), fits(size, &blocks, len));
                if let Some(new) = &new {
                    prop_assert!(new.len() == len && new.end <= size && new.start % UNIT == 0);
                    let apart = |block: &Range<usize>| block.start.max(new.start) >= block.end.min(new.end);
                    prop_assert!(blocks.iter().all(apart));
                }
                blocks.extend(new.or(old));
            }
            blocks.iter().for_each(|block| allocator.free(block));
            prop_assert_eq!(allocator.allocate(size), Some(0..size));
        }
    }
}
