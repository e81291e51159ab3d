//! What the fold needs from a vector register, at each width.

use std::arch::asm;
use std::arch::x86_64::*;

use super::polynomial::FoldKeys;

/// A register of 128-bit lanes, laid out as its bytes are in memory.
///
/// Every method is unsafe for one reason: the CPU must have SSE4.2, and the logic and carry-less
/// multiply instructions of this width.
pub(super) trait Vector: Copy {
    /// The same value, which the compiler can no longer trace to the memory that it came from. Its
    /// uses then share one load, and agree even if that memory changes. It also keeps the instruction
    /// that gives the value in its place among others so marked.
    unsafe fn detach(self) -> Self;
    /// `state` in the first four bytes, and zeros after.
    unsafe fn from_state(state: u32) -> Self;
    /// Stores to an aligned address, past the cache. A store fence must follow.
    unsafe fn stream(self, to: *mut Self);
    unsafe fn xor(self, other: Self) -> Self;
    /// Moves each lane forward by the keys' distance, and adds it to the lane of `onto` there.
    unsafe fn fold(self, keys: FoldKeys, onto: Self) -> Self;
    /// The CRC state after these bytes, starting from 0.
    unsafe fn into_state(self) -> u32;
}

/// [`Vector::into_state`] for a vector of two halves.
///
/// # Safety
/// As for the methods of `Half`.
#[inline(always)]
pub(super) unsafe fn halves_into_state<Half: Vector>(first: Half, second: Half) -> u32 {
    // SAFETY: the caller vouches for the CPU.
    unsafe {
        first
            .fold(const { FoldKeys::across(size_of::<Half>()) }, second)
            .into_state()
    }
}

#[inline]
#[target_feature(enable = "sse2")]
fn lane_of(keys: FoldKeys) -> __m128i {
    _mm_set_epi64x(keys.high.into(), keys.low.into())
}

impl Vector for __m128i {
    #[inline(always)]
    unsafe fn stream(self, to: *mut Self) {
        // SAFETY: the caller vouches for the CPU and the address.
        unsafe { _mm_stream_si128(to, self) }
    }

    #[inline]
    unsafe fn detach(mut self) -> Self {
        // SAFETY: the assembly is empty.
        unsafe { asm!("/* {} */", inout(xmm_reg) self, options(nomem, nostack, preserves_flags)) };
        self
    }

    #[inline]
    #[target_feature(enable = "sse2")]
    unsafe fn from_state(state: u32) -> Self {
        _mm_cvtsi32_si128(state.cast_signed())
    }

    #[inline]
    #[target_feature(enable = "sse2")]
    unsafe fn xor(self, other: Self) -> Self {
        _mm_xor_si128(self, other)
    }

    #[inline]
    #[target_feature(enable = "pclmulqdq")]
    unsafe fn fold(self, keys: FoldKeys, onto: Self) -> Self {
        let keys = lane_of(keys);
        let low = _mm_clmulepi64_si128::<0x00>(self, keys);
        let high = _mm_clmulepi64_si128::<0x11>(self, keys);
        _mm_xor_si128(_mm_xor_si128(low, onto), high)
    }

    #[inline]
    #[target_feature(enable = "sse4.2")]
    unsafe fn into_state(self) -> u32 {
        let state = _mm_crc32_u64(0, _mm_cvtsi128_si64(self).cast_unsigned());
        _mm_crc32_u64(state, _mm_extract_epi64::<1>(self).cast_unsigned()) as u32
    }
}

impl Vector for __m256i {
    #[inline(always)]
    unsafe fn stream(self, to: *mut Self) {
        // SAFETY: the caller vouches for the CPU and the address.
        unsafe { _mm256_stream_si256(to, self) }
    }

    #[inline]
    #[target_feature(enable = "avx")]
    unsafe fn detach(mut self) -> Self {
        // SAFETY: the assembly is empty.
        unsafe { asm!("/* {} */", inout(ymm_reg) self, options(nomem, nostack, preserves_flags)) };
        self
    }

    #[inline]
    #[target_feature(enable = "avx")]
    unsafe fn from_state(state: u32) -> Self {
        _mm256_zextsi128_si256(_mm_cvtsi32_si128(state.cast_signed()))
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn xor(self, other: Self) -> Self {
        _mm256_xor_si256(self, other)
    }

    #[inline]
    #[target_feature(enable = "avx2,vpclmulqdq")]
    unsafe fn fold(self, keys: FoldKeys, onto: Self) -> Self {
        let keys = _mm256_broadcastsi128_si256(lane_of(keys));
        let low = _mm256_clmulepi64_epi128::<0x00>(self, keys);
        let high = _mm256_clmulepi64_epi128::<0x11>(self, keys);
        _mm256_xor_si256(_mm256_xor_si256(low, onto), high)
    }

    #[inline]
    #[target_feature(enable = "avx2,pclmulqdq")]
    unsafe fn into_state(self) -> u32 {
        // SAFETY: this function's features include those of the halves.
        unsafe {
            halves_into_state(
                _mm256_castsi256_si128(self),
                _mm256_extracti128_si256::<1>(self),
            )
        }
    }
}

impl Vector for __m512i {
    #[inline(always)]
    unsafe fn stream(self, to: *mut Self) {
        // SAFETY: the caller vouches for the CPU and the address.
        unsafe { _mm512_stream_si512(to, self) }
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    unsafe fn detach(mut self) -> Self {
        // SAFETY: the assembly is empty.
        unsafe { asm!("/* {} */", inout(zmm_reg) self, options(nomem, nostack, preserves_flags)) };
        self
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    unsafe fn from_state(state: u32) -> Self {
        _mm512_zextsi128_si512(_mm_cvtsi32_si128(state.cast_signed()))
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    unsafe fn xor(self, other: Self) -> Self {
        _mm512_xor_si512(self, other)
    }

    #[inline]
    #[target_feature(enable = "avx512f,vpclmulqdq")]
    unsafe fn fold(self, keys: FoldKeys, onto: Self) -> Self {
        let keys = _mm512_broadcast_i32x4(lane_of(keys));
        let low = _mm512_clmulepi64_epi128::<0x00>(self, keys);
        let high = _mm512_clmulepi64_epi128::<0x11>(self, keys);
        _mm512_xor_si512(_mm512_xor_si512(low, onto), high)
    }

    #[inline]
    #[target_feature(enable = "avx512f,vpclmulqdq")]
    unsafe fn into_state(self) -> u32 {
        // SAFETY: this function's features include those of the halves.
        unsafe {
            halves_into_state(
                _mm512_castsi512_si256(self),
                _mm512_extracti64x4_epi64::<1>(self),
            )
        }
    }
}
