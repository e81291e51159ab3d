//! The aarch64 kernels: a fold with PMULL, and the CRC instructions alone for CPUs without it.
#![allow(unsafe_code)]

mod fold;
mod line;
pub(crate) mod scalar;

use std::arch::is_aarch64_feature_detected;

use crate::Kernel;
use crate::pass::{Pass, Routines};

static PMULL: Routines = Routines {
    name: Kernel::Pmull.name(),
    update: fold::run::<false, false>,
    update_raw: fold::run::<false, false>,
    copy_in: fold::run::<true, false>,
    copy_in_twice: fold::run::<true, true>,
    copy_out: fold::run::<false, true>,
    gather: Some(fold::walk::<true, false>),
    scatter: Some(fold::walk::<false, true>),
    streaming: None,
    cold: None,
};

static ARM_CRC: Routines = Routines {
    name: Kernel::ArmCrc.name(),
    update: by_words::<false, false>,
    update_raw: by_words::<false, false>,
    copy_in: by_words::<true, false>,
    copy_in_twice: by_words::<true, true>,
    copy_out: by_words::<false, true>,
    gather: None,
    scatter: None,
    streaming: None,
    cold: None,
};

/// Whether [`scalar`] can be used. It takes the first byte of a word to be the lowest.
pub(crate) fn has_crc() -> bool {
    cfg!(target_endian = "little") && is_aarch64_feature_detected!("crc")
}

/// The entry points of an aarch64 kernel, if this CPU can run them.
pub(crate) fn routines(kernel: Kernel) -> Option<&'static Routines> {
    // The compiler knows PMULL only as a part of `aes`.
    let has_pmull = is_aarch64_feature_detected!("pmull") && is_aarch64_feature_detected!("aes");
    match kernel {
        Kernel::Pmull if has_crc() && has_pmull => Some(&PMULL),
        Kernel::ArmCrc if has_crc() => Some(&ARM_CRC),
        _ => None,
    }
}

/// # Safety
/// The CPU has the CRC instructions, and the arguments make a valid [`Pass`].
unsafe fn by_words<const TO_SHARED: bool, const TO_PRIVATE: bool>(
    crc: u32,
    src: *const u8,
    shared: *mut u8,
    private: *mut u8,
    len: usize,
) -> u32 {
    let pass = Pass::<TO_SHARED, TO_PRIVATE> {
        src,
        shared,
        private,
    };
    // SAFETY: the caller's promises are the same.
    !unsafe { scalar::run(!crc, pass, len) }
}
