//! Compile-time arithmetic modulo the CRC-32C polynomial.
//!
//! Polynomials are bit-reflected, as the CRC is: bit 31 is the coefficient of x⁰.

/// The Castagnoli polynomial, less its x³² term.
const POLYNOMIAL: u32 = 0x1edc_6f41_u32.reverse_bits();

const fn x_to_the(exponent: usize) -> u32 {
    let mut power = 1 << 31;
    let mut step = 0;
    while step < exponent {
        power = (power >> 1) ^ ((power & 1) * POLYNOMIAL);
        step += 1;
    }
    power
}

/// The multipliers that move a 128-bit lane later in the message without changing the CRC.
#[derive(Clone, Copy)]
pub(crate) struct FoldKeys {
    /// For the lane's first 8 bytes.
    pub low: u32,
    /// For its last 8.
    pub high: u32,
}

impl FoldKeys {
    /// Keys for a distance of at least 16 bytes.
    pub const fn across(bytes: usize) -> Self {
        // A key fills half of a reflected 64-bit operand, which scales it by x³², and the product
        // of two reflected operands gains one more x.
        let exponent = 8 * bytes - 33;
        Self {
            low: x_to_the(exponent + 64),
            high: x_to_the(exponent),
        }
    }

    /// Keys for 1 to `N` strides.
    pub const fn across_multiples<const N: usize>(stride: usize) -> [Self; N] {
        let mut table = [Self { low: 0, high: 0 }; N];
        let mut index = 0;
        while index < N {
            table[index] = Self::across((index + 1) * stride);
            index += 1;
        }
        table
    }
}
