//! CRC-32C of a few words that are already in registers.
#![allow(unsafe_code)]

/// CRC-32C of little-endian words, for frame headers and self-checking words in shared memory.
/// These stay checked whichever [`crate::Algorithm`] covers payloads.
#[derive(Clone, Copy, Debug)]
pub struct WordCrc {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    has_instruction: bool,
}

impl WordCrc {
    /// Looks for a CRC instruction on this CPU.
    pub fn new() -> Self {
        Self {
            #[cfg(target_arch = "x86_64")]
            has_instruction: is_x86_feature_detected!("sse4.2"),
            #[cfg(target_arch = "aarch64")]
            has_instruction: crate::arm::has_crc(),
        }
    }

    /// Equals [`crate::crc32c`] of `seed` and the words' little-endian bytes.
    #[inline(always)]
    pub fn of<const N: usize>(self, seed: u32, words: [u64; N]) -> u32 {
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        if self.has_instruction {
            let mut state = u64::from(!seed);
            for word in words {
                // SAFETY: `new` found the instruction.
                state = unsafe { crate::native::scalar::crc32_u64(state, word) };
            }
            return !(state as u32);
        }
        words.into_iter().fold(seed, by_library)
    }
}

impl Default for WordCrc {
    fn default() -> Self {
        Self::new()
    }
}

/// Takes one word at a time, so that callers need not keep the array in memory for its sake.
#[cfg_attr(any(target_arch = "x86_64", target_arch = "aarch64"), cold)]
fn by_library(crc: u32, word: u64) -> u32 {
    crc32c::crc32c_append(crc, &word.to_le_bytes())
}

#[cfg(all(test, any(target_arch = "x86_64", target_arch = "aarch64")))]
mod tests {
    use super::WordCrc;

    #[test]
    fn a_cpu_without_the_instruction_gets_the_same_crc() {
        let words = [1, u64::MAX, 0x0123_4567_89ab_cdef];
        let expected = crate::crc32c(7, words.map(u64::to_le_bytes).as_flattened());
        assert_eq!(
            WordCrc {
                has_instruction: false
            }
            .of(7, words),
            expected
        );
    }
}
