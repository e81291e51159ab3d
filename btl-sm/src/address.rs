//! How to find a process's segment through `/proc`, and to tell that it has ended.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use intact_btl::Card;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

/// The transport's name, on cards and in the `btl` setting.
pub const NAME: &str = "sm";

/// A file's device and inode.
type FileId = (u64, u64);

/// Where a segment is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    boot_id: String,
    host_name: Vec<u8>,
    /// `None` on a kernel that has only one.
    net_namespace: Option<FileId>,
    pid_namespace: FileId,
    /// Root could attach to another user's segment, but not be attached to.
    user: u32,
    pub pid: u32,
    /// Tells the process from a later one with its ID.
    start_time: u64,
    pub fd: u32,
    segment: FileId,
}

impl Address {
    /// The address of this process's `segment`.
    pub fn of(segment: &File) -> io::Result<Self> {
        let pid = std::process::id();
        let address = Self {
            boot_id: fs::read_to_string("/proc/sys/kernel/random/boot_id")?,
            host_name: fs::read("/proc/sys/kernel/hostname")?,
            net_namespace: fs::metadata("/proc/self/ns/net").ok().as_ref().map(file_id),
            pid_namespace: file_id(&fs::metadata("/proc/self/ns/pid")?),
            user: rustix::process::geteuid().as_raw(),
            pid,
            start_time: start_time(pid)?.unwrap_or(0),
            fd: segment.as_raw_fd().cast_unsigned(),
            segment: file_id(&segment.metadata()?),
        };
        // This fails if `/proc` shows another PID namespace.
        address.open()?;
        Ok(address)
    }

    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("a vector takes any address")
    }

    /// The address on `card`, if it has one.
    pub fn on(card: &Card) -> Option<postcard::Result<Self>> {
        card.address(NAME).map(postcard::from_bytes)
    }

    /// Whether the two processes see each other in `/proc`, and count as one host. Namespaces with
    /// their own names or networks do not.
    pub fn is_near(&self, other: &Self) -> bool {
        self.boot_id == other.boot_id
            && self.host_name == other.host_name
            && self.net_namespace == other.net_namespace
            && self.pid_namespace == other.pid_namespace
            && self.user == other.user
    }

    pub fn names(&self, file: &File) -> io::Result<bool> {
        Ok(file_id(&file.metadata()?) == self.segment)
    }

    pub fn open(&self) -> io::Result<File> {
        let file = open_descriptor(self.pid, self.fd)?;
        if !self.names(&file)? {
            return Err(Errno::NOENT.into());
        }
        Ok(file)
    }

    /// Succeeds only if the process ID is still the segment's owner's. `SRCH` means that it is not.
    pub fn confirm(&self) -> Result<(), Errno> {
        match fs::metadata(descriptor_path(self.pid, self.fd)) {
            Ok(metadata) if file_id(&metadata) == self.segment => Ok(()),
            Err(error) if !is_missing(&error) => {
                Err(Errno::from_io_error(&error).unwrap_or(Errno::IO))
            }
            _ => Err(Errno::SRCH),
        }
    }

    /// Whether the process has ended or dropped its transport. When in doubt, it has not.
    pub fn is_gone(&self) -> bool {
        match fs::metadata(descriptor_path(self.pid, self.fd)) {
            Ok(metadata) => file_id(&metadata) != self.segment,
            Err(error) if is_missing(&error) => true,
            // Only root may look at a zombie's descriptors, or at another user's.
            Err(_) => match start_time(self.pid) {
                Ok(started) => started != Some(self.start_time),
                Err(error) => is_missing(&error),
            },
        }
    }
}

/// Opens another process's descriptor, unless the number has passed to a pipe or a device.
pub fn open_descriptor(pid: u32, fd: u32) -> io::Result<File> {
    let path = descriptor_path(pid, fd);
    if !fs::metadata(&path)?.is_file() {
        return Err(Errno::NOENT.into());
    }
    let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    Ok(rustix::fs::open(path.as_ref(), flags, Mode::empty())?.into())
}

/// The inode behind another process's descriptor.
pub fn inode_of(pid: u32, fd: u32) -> Option<u64> {
    Some(fs::metadata(descriptor_path(pid, fd)).ok()?.ino())
}

/// On the stack, since peers are looked at twenty times a second.
struct DescriptorPath {
    bytes: [u8; 32],
    len: usize,
}

impl AsRef<Path> for DescriptorPath {
    fn as_ref(&self) -> &Path {
        OsStr::from_bytes(&self.bytes[..self.len]).as_ref()
    }
}

fn descriptor_path(pid: u32, fd: u32) -> DescriptorPath {
    let mut text = io::Cursor::new([0; 32]);
    write!(text, "/proc/{pid}/fd/{fd}").expect("two numbers of ten digits fit");
    DescriptorPath {
        len: text.position() as usize,
        bytes: text.into_inner(),
    }
}

fn file_id(metadata: &Metadata) -> FileId {
    (metadata.dev(), metadata.ino())
}

fn is_missing(error: &io::Error) -> bool {
    matches!(
        Errno::from_io_error(error),
        Some(Errno::NOENT | Errno::SRCH)
    )
}

/// When the process started, or `None` for a zombie.
fn start_time(pid: u32) -> io::Result<Option<u64>> {
    let stat = fs::read(format!("/proc/{pid}/stat"))?;
    // The command's name comes before these fields, and may hold any byte.
    let after_name = stat.rsplit(|&byte| byte == b')').next().unwrap_or_default();
    let after_name = String::from_utf8_lossy(after_name);
    let mut fields = after_name.split_ascii_whitespace();
    if matches!(fields.next(), Some("Z" | "X")) {
        return Ok(None);
    }
    let started = fields.nth(18).and_then(|field| field.parse().ok());
    started.map(Some).ok_or(io::ErrorKind::InvalidData.into())
}

#[cfg(test)]
mod tests {
    use crate::segment::Segment;

    #[test]
    fn another_host_name_network_or_user_is_not_near() {
        let [own, mut renamed, mut rewired, mut other_user] =
            [(); 4].map(|()| Segment::new().unwrap().address);
        assert!(own.is_near(&renamed) && own.is_near(&rewired));
        renamed.host_name.push(b'2');
        rewired.net_namespace = Some((0, 0));
        other_user.user += 1;
        assert!(!own.is_near(&other_user));
        assert!(!own.is_near(&renamed) && !own.is_near(&rewired));
    }
}
