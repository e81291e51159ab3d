//! A segment's memory, from the system or from the program.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::{io, mem, ptr, slice};

use intact_btl::Exposure;
use rustix::fs::{FallocateFlags, MemfdFlags, Mode, SealFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

use crate::{Error, Result};

/// On x86-64, and on aarch64 with pages of 4 KiB.
const HUGE_PAGE: usize = 2 << 20;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Hints {
    pub huge_pages: bool,
    pub prefault: bool,
}

/// Address space, which is unmapped when this is dropped.
struct Mapping {
    start: *mut u8,
    len: usize,
}

enum Owner {
    /// Never touched, since that would invalidate pointers into it.
    Program(Vec<u8>),
    System {
        _mapping: Mapping,
        /// Peers open it through its descriptor.
        _file: Option<File>,
    },
}

/// Initialised bytes at a fixed address. Who may use them is for its holders to agree.
pub(crate) struct Backing {
    start: *mut u8,
    len: usize,
    exposure: Exposure,
    owner: Owner,
}

// SAFETY: it owns its memory, which belongs to no thread.
unsafe impl Send for Backing {}
// SAFETY: through `&self` the bytes are reached only by raw pointer.
unsafe impl Sync for Backing {}

impl Backing {
    pub(super) fn own(mut bytes: Vec<u8>) -> Self {
        Self {
            start: bytes.as_mut_ptr(),
            len: bytes.len(),
            exposure: Exposure::Plain,
            owner: Owner::Program(bytes),
        }
    }

    pub(super) fn private(len: usize, hints: Hints) -> Result<Self> {
        Self::map(len, hints, None)
            .map_err(|error| Error::system(format_args!("map a segment of {len} bytes"), error))
    }

    pub(super) fn shared(len: usize, hints: Hints) -> Result<Self> {
        (sealed_file(len).and_then(|file| Self::map(len, hints, Some(file)))).map_err(|error| {
            Error::system(format_args!("make a shared segment of {len} bytes"), error)
        })
    }

    pub(super) fn pinned(self) -> Self {
        Self {
            exposure: Exposure::Pinned,
            ..self
        }
    }

    fn map(len: usize, hints: Hints, file: Option<File>) -> io::Result<Self> {
        let alignment = if hints.huge_pages {
            HUGE_PAGE
        } else {
            page_size()
        };
        let room = (len.checked_add(alignment)).filter(|&room| isize::try_from(room).is_ok());
        let mapping = Mapping::new(room.ok_or(Errno::NOMEM)?)?;
        let start = mapping
            .start
            .map_addr(|start| start.next_multiple_of(alignment));
        let mut exposure = Exposure::Plain;
        if let Some(file) = file.as_ref().filter(|_| len > 0) {
            let flags = MapFlags::SHARED | MapFlags::FIXED;
            // SAFETY: it replaces a part of the mapping just made, which nothing has used.
            unsafe { mm::mmap(start.cast(), len, READ_WRITE, flags, file, 0) }?;
            exposure = Exposure::Shared {
                descriptor: file.as_raw_fd().cast_unsigned(),
                inode: file.metadata()?.ino(),
            };
        }
        let owner = Owner::System {
            _mapping: mapping,
            _file: file,
        };
        Ok(Self {
            start,
            len,
            exposure,
            owner,
        })
    }

    /// They are hints, so a kernel that lacks or refuses them is no error.
    pub(super) fn advise(&self, hints: Hints) {
        let end = self.start.addr() + self.len;
        let first_page = self
            .start
            .map_addr(|start| start.next_multiple_of(page_size()));
        let len = (end - end % page_size()).saturating_sub(first_page.addr());
        for (wanted, advice) in [
            (hints.huge_pages, Advice::LinuxHugepage),
            (hints.prefault, Advice::LinuxPopulateWrite),
        ] {
            if wanted && len > 0 {
                // SAFETY: the pages are ours, and neither advice changes a byte.
                _ = unsafe { mm::madvise(first_page.cast(), len, advice) };
            }
        }
    }

    pub fn start(&self) -> *mut u8 {
        self.start
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn exposure(&self) -> Exposure {
        self.exposure
    }

    /// The bytes of `range`, which is in bounds.
    pub fn part(&self, range: &Range<usize>) -> *mut [u8] {
        assert!(range.start <= range.end && range.end <= self.len);
        ptr::slice_from_raw_parts_mut(self.start.wrapping_add(range.start), range.len())
    }

    /// The program's own vector, or else a copy.
    pub fn into_vec(mut self) -> Vec<u8> {
        match &mut self.owner {
            Owner::Program(bytes) => mem::take(bytes),
            // SAFETY: the bytes are initialised, and whoever shared them has let go of `self`.
            Owner::System { .. } => unsafe { slice::from_raw_parts(self.start, self.len) }.to_vec(),
        }
    }
}

/// Its pages are reserved and it cannot shrink, so that touching it never raises SIGBUS.
fn sealed_file(len: usize) -> io::Result<File> {
    // Growing past the limit would raise SIGXFSZ.
    if (getrlimit(Resource::Fsize).current).is_some_and(|limit| limit < len as u64) {
        return Err(io::Error::other(
            "that is over the limit on file size (`ulimit -f`)",
        ));
    }
    // The kernel would reserve page after page until it had to kill a process.
    let system = rustix::system::sysinfo();
    if len as u64 / u64::from(system.mem_unit.max(1)) > (system.totalram + system.totalswap) as _ {
        return Err(Errno::NOMEM.into());
    }
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = rustix::fs::memfd_create("intact-segment", flags)?;
    rustix::fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
    if len > 0 {
        retry_on_intr(|| rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, len as u64))?;
    }
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file.into())
}

impl Mapping {
    fn new(len: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks an unused address.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, MapFlags::PRIVATE) }?;
        Ok(Self {
            start: start.cast(),
            len,
        })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: `new` mapped this range, and its backing is gone.
        _ = unsafe { mm::munmap(self.start.cast(), self.len) };
    }
}
