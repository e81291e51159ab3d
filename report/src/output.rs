//! Standard output, or a file that no reader sees half written.

use std::fs::{self, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::Error;
use crate::destination::{Destination, folder_of};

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
        Some(path) => Destination::of(path).and_then(|destination| match destination {
            Destination::Stream(mut stream) => fill(&mut stream),
            Destination::File(path) => replace(&path, fill),
        }),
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
        .tempfile_in(folder_of(path))?;
    if let Ok(old) = fs::metadata(path) {
        draft.as_file().set_permissions(old.permissions())?;
    }
    fill(&mut draft)?;
    draft.persist(path)?;
    Ok(())
}
