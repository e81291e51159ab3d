//! Choices drawn from a fuzzer's bytes.

/// Past its end it gives zeros, so every input is valid.
pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Up to `len` bytes.
    pub fn bytes(&mut self, len: usize) -> &'a [u8] {
        let (taken, rest) = self.0.split_at(len.min(self.0.len()));
        self.0 = rest;
        taken
    }

    fn array<const N: usize>(&mut self) -> [u8; N] {
        let (mut array, bytes) = ([0; N], self.bytes(N));
        array[..bytes.len()].copy_from_slice(bytes);
        array
    }

    pub fn u8(&mut self) -> u8 {
        u8::from_le_bytes(self.array())
    }

    pub fn u32(&mut self) -> u32 {
        u32::from_le_bytes(self.array())
    }

    pub fn u64(&mut self) -> u64 {
        u64::from_le_bytes(self.array())
    }

    /// A number below `bound`, which is at most 256.
    pub fn below(&mut self, bound: usize) -> usize {
        usize::from(self.u8()) % bound
    }

    pub fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == odds - 1
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// A position in a list of `len` entries, unless it is empty.
    pub fn index(&mut self, len: usize) -> Option<usize> {
        (len > 0).then(|| self.below(len))
    }

    /// `value`, off by a little, by a window, by half a counter's range or by anything.
    pub fn skew(&mut self, value: u64) -> u64 {
        let step = match self.below(8) {
            0..4 => 1 + self.below(3) as u64,
            4 => self.pick(&[64, 255, 256, 257]),
            5 => self.pick(&[1 << 22, 1 << 24, (1 << 31) - 1, 1 << 31]),
            6 => !value,
            _ => self.u64(),
        };
        if self.one_in(3) {
            value.wrapping_sub(step)
        } else {
            value.wrapping_add(step)
        }
    }
}
