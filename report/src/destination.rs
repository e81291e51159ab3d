//! What it means to write to a path that a user gave.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

/// Where output goes.
#[derive(Debug)]
pub enum Destination {
    /// A device, a pipe or a descriptor that the caller passed, which takes the bytes as they come.
    Stream(File),
    /// A regular file to replace or make. Symbolic links to it stay.
    File(PathBuf),
}

impl Destination {
    /// `-` is standard output.
    pub fn of(name: &Path) -> io::Result<Self> {
        let stdout = || {
            Ok(Self::Stream(
                io::stdout().as_fd().try_clone_to_owned()?.into(),
            ))
        };
        if name == Path::new("-") {
            return stdout();
        }
        let is_special = match fs::metadata(name) {
            Ok(found) => !found.is_file(),
            Err(error) if error.kind() == io::ErrorKind::NotFound => false,
            // A loop of links ends here.
            Err(error) => return Err(error),
        };
        let append = |path: &Path| File::options().append(true).open(path).map(Self::Stream);
        let descriptors = fs::canonicalize("/proc/self/fd").ok();
        let mut target = name.to_owned();
        while let Ok(next) = fs::read_link(&target) {
            let folder = folder_of(&target);
            // The file behind `/dev/stdout` is the caller's, and may hold other output.
            if descriptors.is_some() && fs::canonicalize(folder).ok() == descriptors {
                return if target.ends_with("1") {
                    stdout()
                } else {
                    append(&target)
                };
            }
            target = folder.join(next);
        }
        if is_special {
            append(name)
        } else {
            Ok(Self::File(target))
        }
    }
}

/// The folder that holds `path`.
pub fn folder_of(path: &Path) -> &Path {
    (path.parent().filter(|parent| *parent != Path::new(""))).unwrap_or(Path::new("."))
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn a_link_leads_to_its_file_and_a_descriptor_keeps_its_contents() {
        let folder = tempfile::tempdir().unwrap();
        let (log, link) = (folder.path().join("log"), folder.path().join("link"));
        fs::write(&log, "old ").unwrap();
        std::os::unix::fs::symlink("log", &link).unwrap();
        assert!(matches!(Destination::of(&link), Ok(Destination::File(path)) if path == log));

        let passed = File::options().append(true).open(&log).unwrap();
        let name = format!("/dev/fd/{}", passed.as_raw_fd());
        let Ok(Destination::Stream(mut stream)) = Destination::of(name.as_ref()) else {
            panic!("{name} would be replaced");
        };
        stream.write_all(b"new").unwrap();
        assert_eq!(fs::read(&log).unwrap(), b"old new");
    }
}
