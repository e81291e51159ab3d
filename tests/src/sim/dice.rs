//! The one source of chance in a run.

use std::ops::RangeInclusive;
use std::time::Duration;

pub(super) struct Dice(fastrand::Rng);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed))
    }

    pub fn word(&mut self) -> u64 {
        self.0.u64(..)
    }

    pub fn within(&mut self, range: RangeInclusive<usize>) -> usize {
        self.0.u64(*range.start() as u64..=*range.end() as u64) as usize
    }

    pub fn below(&mut self, end: usize) -> usize {
        self.within(0..=end - 1)
    }

    pub fn percent(&mut self, chance: usize) -> bool {
        chance > 0 && self.below(100) < chance
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    /// Each order of magnitude in `range` is about as likely as any other.
    pub fn scale(&mut self, range: RangeInclusive<usize>) -> usize {
        let (least, most) = range.into_inner();
        let bits = self.within(least.max(1).ilog2() as usize..=most.max(1).ilog2() as usize);
        self.within(least.max(1 << bits)..=most.min((2 << bits) - 1))
    }

    pub fn micros(&mut self, range: RangeInclusive<usize>) -> Duration {
        Duration::from_micros(self.scale(range) as u64)
    }
}
