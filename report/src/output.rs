//! Standard output, or a file that no reader sees half written.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::Error;

pub fn write(
    file: Option<&Path>,
    render: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<(), Error> {
    let fill = |sink: &mut dyn Write| {
        let mut buffered = BufWriter::new(sink);
        render(&mut buffered)?;
        buffered.flush()
    };
    let written = match file {
        None => fill(&mut io::stdout().lock()),
        // Renaming would replace the link, pipe or device itself, such as /dev/stdout.
        Some(path) if fs::symlink_metadata(path).is_ok_and(|old| !old.is_file()) => {
            File::create(path).and_then(|mut file| fill(&mut file))
        }
        Some(path) => replace(path, fill),
    };
    match written {
        // Whoever closed the pipe has read enough, and the verdict stands.
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => Err(Error::Write {
            target: file.map_or("standard output".into(), |path| format!("{path:?}")),
            cause,
        }),
        _ => Ok(()),
    }
}

fn replace(path: &Path, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let mut draft = tempfile::Builder::new()
        // As for any new file, the umask decides: node_exporter reads as another user.
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(path.parent().unwrap_or(Path::new(".")))?;
    if let Ok(old) = fs::metadata(path) {
        draft.as_file().set_permissions(old.permissions())?;
    }
    fill(&mut draft)?;
    draft.persist(path)?;
    Ok(())
}
