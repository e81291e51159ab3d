//! The x86-64 kernels: one generic fold, in a shape for each instruction set.
#![allow(unsafe_code)]

#[cfg(test)]
mod emulated;
mod fold;
pub(crate) mod scalar;
mod vector;

use std::arch::x86_64::{__m128i, __m256i, __m512i};

use self::fold::Shape;
use crate::blocks::{BlockRoutine, Walk};
use crate::pass::{Pass, Routines};
use crate::{Kernel, polynomial};

/// Enough independent folds to hide the latency of a carry-less multiply.
const ACCUMULATORS: usize = 4;
/// Bytes that the `crc32` instruction takes for each 32 that are folded; a multiple of 32. On Zen 3
/// either unit manages 8 bytes a cycle.
const HYBRID_RUN: usize = 32;
const HYBRID_ACCUMULATORS: usize = 4;
/// Bytes that the `crc32` instruction takes for each 16 that are folded; a multiple of 16.
const SSE42_RUN: usize = 32;

/// The 512-bit shape is generic so that tests can run it on CPUs without AVX-512.
type Avx512<V = __m512i> = Shape<V, ACCUMULATORS, 0>;
type Avx2Hybrid = Shape<__m256i, HYBRID_ACCUMULATORS, HYBRID_RUN>;
type Avx2 = Shape<__m256i, ACCUMULATORS, 0>;
type Sse42 = Shape<__m128i, ACCUMULATORS, SSE42_RUN>;

/// Compiles a shape for some CPU features, and yields its routines if this CPU has them all. One
/// list serves both purposes, so the two cannot disagree.
macro_rules! if_detected {
    ($kernel:expr, $shape:ty, [$($feature:tt),+]) => {{
        $(#[target_feature(enable = $feature)])+
        unsafe fn run<
            const TO_SHARED: bool,
            const TO_PRIVATE: bool,
            const STREAM: bool,
            const COLD: bool,
        >(
            crc: u32,
            src: *const u8,
            shared: *mut u8,
            private: *mut u8,
            len: usize,
        ) -> u32 {
            let pass = Pass::<TO_SHARED, TO_PRIVATE> { src, shared, private };
            // SAFETY: a routine's caller vouches for the pass, and the features are enabled here.
            !unsafe { <$shape>::run::<_, _, STREAM, COLD>(!crc, pass, len) }
        }
        $(#[target_feature(enable = $feature)])+
        unsafe fn walk<const TO_SHARED: bool, const TO_PRIVATE: bool, const STREAM: bool>(
            crc: u32,
            walk: &mut Walk,
            shared: *mut u8,
            len: usize,
        ) -> u32 {
            // SAFETY: as above.
            !unsafe { <$shape>::walk::<TO_SHARED, TO_PRIVATE, STREAM>(!crc, walk, shared, len) }
        }
        const fn if_walks(routine: BlockRoutine) -> Option<BlockRoutine> {
            if <$shape>::WALKS { Some(routine) } else { None }
        }
        const CACHED: Routines = Routines {
            name: $kernel.name(),
            update: run::<false, false, false, false>,
            update_raw: run::<false, false, false, false>,
            copy_in: run::<true, false, false, false>,
            copy_in_twice: run::<true, true, false, false>,
            copy_out: run::<false, true, false, false>,
            gather: if_walks(walk::<true, false, false>),
            scatter: if_walks(walk::<false, true, false>),
            streaming: None,
            cold: None,
        };
        const STREAMING: Routines = Routines {
            copy_in: run::<true, false, true, false>,
            copy_in_twice: run::<true, true, true, false>,
            gather: if_walks(walk::<true, false, true>),
            ..CACHED
        };
        static ROUTINES: Routines = Routines {
            streaming: Some(&STREAMING),
            cold: Some(&Routines {
                copy_in: run::<true, false, false, true>,
                copy_out: run::<false, true, false, true>,
                streaming: Some(&Routines {
                    copy_in: run::<true, false, true, true>,
                    ..STREAMING
                }),
                ..CACHED
            }),
            ..CACHED
        };
        ($(is_x86_feature_detected!($feature))&&+).then_some(&ROUTINES)
    }};
}

/// The entry points of an x86 kernel, if this CPU can run them.
pub(crate) fn routines(kernel: Kernel) -> Option<&'static Routines> {
    match kernel {
        Kernel::Avx512 => if_detected!(
            Kernel::Avx512,
            Avx512,
            ["sse4.2", "pclmulqdq", "avx512f", "avx512vl", "vpclmulqdq"]
        ),
        Kernel::Avx2Hybrid => if_detected!(
            Kernel::Avx2Hybrid,
            Avx2Hybrid,
            ["sse4.2", "pclmulqdq", "avx2", "vpclmulqdq"]
        ),
        Kernel::Avx2 => if_detected!(
            Kernel::Avx2,
            Avx2,
            ["sse4.2", "pclmulqdq", "avx2", "vpclmulqdq"]
        ),
        Kernel::Sse42 => if_detected!(Kernel::Sse42, Sse42, ["sse4.2", "pclmulqdq"]),
        Kernel::Portable => None,
    }
}
