//! Finds the site's Open MPI.

use std::env;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};

const INSTALL_ADVICE: &str = "Install Open MPI 4.1 (Debian, Ubuntu: `apt install openmpi-bin \
                              libopenmpi-dev gcc`), or load its module";

/// An Open MPI that a component can be built for.
pub struct OpenMpi {
    pub mpicc: PathBuf,
    /// Differs between any two builds of Open MPI, since a component fits only one.
    pub fingerprint: u64,
}

impl OpenMpi {
    pub fn find() -> Result<Self> {
        // The compiler beside mpirun belongs to it, whatever else is in PATH.
        let beside_mpirun = find_in_path("mpirun").map(|mpirun| mpirun.with_file_name("mpicc"));
        let mpicc = beside_mpirun
            .filter(|mpicc| is_executable(mpicc))
            .or_else(|| find_in_path("mpicc"))
            .with_context(|| format!("mpicc is not in PATH. {INSTALL_ADVICE}"))?;

        let include_folders = ask_wrapper(&mpicc, "--showme:incdirs")?;
        let library_folders = ask_wrapper(&mpicc, "--showme:libdirs")?;
        let config = find_in(
            &include_folders,
            &["opal_config.h", "openmpi/opal_config.h"],
        );
        let pml = find_in(
            &include_folders,
            &["ompi/mca/pml/pml.h", "openmpi/ompi/mca/pml/pml.h"],
        );
        let (Some(config), Some(_)) = (config, pml) else {
            bail!(
                "the Open MPI of {} lacks its internal headers (ompi/mca/pml/pml.h). Install them \
                 (Debian, Ubuntu: `apt install libopenmpi-dev`), or configure Open MPI with \
                 --with-devel-headers",
                mpicc.display()
            );
        };

        let mut hasher = DefaultHasher::new();
        (&include_folders, &library_folders).hash(&mut hasher);
        fs::read(&config)
            .with_context(|| format!("cannot read {}", config.display()))?
            .hash(&mut hasher);
        // A patched rebuild may keep the configuration and change the library.
        find_in(&library_folders, &["libmpi.so"])
            .and_then(|library| fs::metadata(library).ok())
            .map(|library| (library.len(), library.mtime()))
            .hash(&mut hasher);
        Ok(Self {
            mpicc,
            fingerprint: hasher.finish(),
        })
    }

    /// Where the site keeps its parameter file, if `ompi_info` can tell. Slow.
    pub fn ask_config_folder(&self) -> Option<String> {
        let output = Command::new(self.mpicc.with_file_name("ompi_info"))
            .args(["--path", "sysconfdir", "--parsable"])
            .output()
            .ok()?;
        String::from_utf8_lossy(&output.stdout)
            .lines()
            .find_map(|line| line.strip_prefix("path:sysconfdir:").map(str::to_owned))
    }
}

pub fn find_mpirun() -> Result<PathBuf> {
    find_in_path("mpirun").with_context(|| format!("mpirun is not in PATH. {INSTALL_ADVICE}"))
}

fn find_in_path(program: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?)
        .filter_map(|folder| std::path::absolute(folder.join(program)).ok())
        .find(|path| is_executable(path))
}

fn is_executable(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

fn find_in(folders: &str, names: &[&str]) -> Option<PathBuf> {
    folders
        .split_whitespace()
        .flat_map(|folder| names.iter().map(move |name| Path::new(folder).join(name)))
        .find(|path| path.is_file())
}

fn ask_wrapper(mpicc: &Path, question: &str) -> Result<String> {
    let output = Command::new(mpicc)
        .arg(question)
        .output()
        .with_context(|| format!("cannot run {}", mpicc.display()))?;
    if !output.status.success() {
        bail!(
            "{} is not a working Open MPI compiler: it rejects {question}. {INSTALL_ADVICE}\n{}",
            mpicc.display(),
            String::from_utf8_lossy(&output.stderr).trim_end()
        );
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
