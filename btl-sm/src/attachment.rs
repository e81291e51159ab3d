//! A peer's shared segment, mapped for reading only: every write is its owner's.

use std::fs::File;
use std::{io, ptr};

use intact_mem::Source;
use rustix::fs::SealFlags;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

#[derive(Debug)]
pub struct Attachment {
    start: *mut u8,
    len: usize,
}

// SAFETY: a mapping belongs to the process, not to a thread.
unsafe impl Send for Attachment {}

impl Attachment {
    /// Maps all of `file`, unless that could end in SIGBUS.
    pub fn new(file: &File) -> io::Result<Self> {
        if !rustix::fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("it is not sealed"));
        }
        let len = usize::try_from(file.metadata()?.len()).map_err(io::Error::other)?;
        // SAFETY: the kernel picks an unused address.
        let start = unsafe {
            mm::mmap(
                ptr::null_mut(),
                len,
                ProtFlags::READ,
                MapFlags::SHARED,
                file,
                0,
            )
        }?;
        let attachment = Self {
            start: start.cast(),
            len,
        };
        // SAFETY: the range is the new mapping, and the advice affects only children.
        unsafe { mm::madvise(start, len, Advice::LinuxDontFork) }?;
        Ok(attachment)
    }

    pub fn bytes(&self) -> Source<'_> {
        // SAFETY: the range is mapped while `self` is borrowed, and the file cannot shrink.
        unsafe { Source::from_raw(self.start, self.len) }
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        // SAFETY: `new` mapped this range, and nothing borrows it any more.
        let _ = unsafe { mm::munmap(self.start.cast(), self.len) };
    }
}
