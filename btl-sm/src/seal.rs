//! Self-checking words: 32 bits of value under 32 bits of CRC.

use intact_crc::WordCrc;

/// Seals and opens the words of one ring.
#[derive(Clone, Copy, Debug)]
pub struct Key {
    crc: WordCrc,
    seed: u32,
}

impl Key {
    /// The key of the ring between the processes with these tokens.
    pub fn new(writer: u64, reader: u64) -> Self {
        let crc = WordCrc::new();
        let seed = crc.of(0, [writer, reader]);
        Self { crc, seed }
    }

    /// A word that opens only with the same `context`, which is not stored.
    #[inline(always)]
    pub fn seal(self, context: u32, value: u32) -> u64 {
        u64::from(self.check(context, value)) << 32 | u64::from(value)
    }

    #[inline(always)]
    pub fn open(self, context: u32, word: u64) -> Option<u32> {
        let value = word as u32;
        (self.check(context, value) == (word >> 32) as u32).then_some(value)
    }

    #[inline(always)]
    fn check(self, context: u32, value: u32) -> u32 {
        let covered = u64::from(context) << 32 | u64::from(value);
        self.crc.of(self.seed, [covered])
    }
}

#[cfg(test)]
mod tests {
    use super::Key;

    #[test]
    fn a_word_opens_only_undamaged_and_in_its_place() {
        let key = Key::new(1, 2);
        let word = key.seal(7, 99);
        assert_eq!(key.open(7, word), Some(99));
        assert_eq!(key.open(7 + 1024, word), None);
        assert_eq!(Key::new(2, 1).open(7, word), None);
        for first in 0..64 {
            for second in 0..64 {
                assert_eq!(key.open(7, word ^ (1 << first | 1 << second)), None);
            }
        }
    }
}
