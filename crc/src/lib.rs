//! Internal to Intact, with no stable API: checksum kernels.
#![allow(
    unsafe_code,
    clippy::missing_safety_doc,
    clippy::undocumented_unsafe_blocks,
    missing_docs
)]
use std::ptr::copy_nonoverlapping;
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    Crc32c,
    Crc32,
    Off,
}
impl Algorithm {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Crc32c => "crc32c",
            Self::Crc32 => "crc32",
            Self::Off => "off",
        }
    }
}
impl std::fmt::Display for Algorithm {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.name())
    }
}
#[derive(Clone, Copy, Debug)]
pub struct Checksum {
    algorithm: Algorithm,
}
impl Checksum {
    pub fn new(algorithm: Algorithm) -> Self {
        Self { algorithm }
    }
    pub fn algorithm(&self) -> Algorithm {
        self.algorithm
    }
    pub fn kernel_name(&self) -> &'static str {
        "portable"
    }
    pub fn update(&self, crc: u32, bytes: &[u8]) -> u32 {
        match self.algorithm {
            Algorithm::Crc32c => crc32c(crc, bytes),
            Algorithm::Crc32 => {
                let mut h = crc32fast::Hasher::new_with_initial(crc);
                h.update(bytes);
                h.finalize()
            }
            Algorithm::Off => crc,
        }
    }
    pub unsafe fn update_raw(&self, mut crc: u32, bytes: *const u8, len: usize) -> u32 {
        let mut block = [0; 1024];
        for at in (0..len).step_by(1024) {
            crc = unsafe {
                self.copy_out(crc, bytes.add(at), block.as_mut_ptr(), (len - at).min(1024))
            };
        }
        crc
    }
    pub unsafe fn copy_in(
        &self,
        crc: u32,
        private_src: *const u8,
        shared_dst: *mut u8,
        len: usize,
    ) -> u32 {
        if len == 0 {
            return crc;
        }
        unsafe {
            copy_nonoverlapping(private_src, shared_dst, len);
            self.update(crc, std::slice::from_raw_parts(private_src, len))
        }
    }
    pub unsafe fn copy_in_twice(
        &self,
        crc: u32,
        private_src: *const u8,
        shared_dst: *mut u8,
        private_dst: *mut u8,
        len: usize,
    ) -> u32 {
        unsafe {
            copy_nonoverlapping(private_src, private_dst, len);
            self.copy_in(crc, private_dst, shared_dst, len)
        }
    }
    pub unsafe fn copy_out(
        &self,
        crc: u32,
        shared_src: *const u8,
        private_dst: *mut u8,
        len: usize,
    ) -> u32 {
        if len == 0 {
            return crc;
        }
        unsafe {
            copy_nonoverlapping(shared_src, private_dst, len);
            self.update(crc, std::slice::from_raw_parts(private_dst, len))
        }
    }
}
#[derive(Clone, Copy, Debug, Default)]
pub struct WordCrc {
    _private: (),
}
impl WordCrc {
    pub fn new() -> Self {
        Self::default()
    }
    pub fn of<const N: usize>(self, seed: u32, words: [u64; N]) -> u32 {
        words
            .iter()
            .fold(seed, |crc, word| crc32c(crc, &word.to_le_bytes()))
    }
}
pub fn crc32c(crc: u32, bytes: &[u8]) -> u32 {
    ::crc32c::crc32c_append(crc, bytes)
}
