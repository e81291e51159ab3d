//! Folders that are built once and then shared, even when many processes start together.

use std::env;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub fn root() -> Result<PathBuf> {
    root_from(env::var_os("XDG_CACHE_HOME"), env::home_dir())
        .context("there is no folder for the component: set XDG_CACHE_HOME or HOME to a full path")
}

/// The XDG specification says to ignore a relative path.
fn root_from(xdg_cache: Option<OsString>, home: Option<PathBuf>) -> Option<PathBuf> {
    [
        xdg_cache.map(PathBuf::from),
        home.map(|home| home.join(".cache")),
    ]
    .into_iter()
    .flatten()
    .find(|cache| cache.is_absolute())
    .map(|cache| cache.join("intact"))
}

/// Returns `root/key`, which holds `products`. It appears whole or not at all, and no lock is
/// taken, since home folders on clusters often cannot lock.
pub fn get_or_build(
    root: &Path,
    key: &str,
    products: &[&str],
    build: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let entry = root.join(key);
    let is_missing = |product: &str| !entry.join(product).is_file();
    if !products.iter().any(|product| is_missing(product)) {
        return Ok(entry);
    }
    let unwritable = || {
        format!(
            "cannot write to {} (XDG_CACHE_HOME chooses another place)",
            root.display()
        )
    };
    fs::create_dir_all(root).with_context(unwritable)?;
    let draft = tempfile::Builder::new()
        .prefix(".building-")
        .tempdir_in(root);
    let draft = draft.with_context(unwritable)?;
    build(draft.path())?;

    // Renaming fails if another process won the race, or if a cleaner took only some products.
    if fs::rename(draft.path(), &entry).is_err() {
        for product in products.iter().filter(|product| is_missing(product)) {
            fs::rename(draft.path().join(product), entry.join(product)).with_context(unwritable)?;
        }
    }
    Ok(entry)
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::thread;

    use super::*;

    fn build(folder: &Path) -> Result<()> {
        fs::write(folder.join("extra"), "")?;
        Ok(fs::write(folder.join("product"), "whole")?)
    }

    #[test]
    fn only_an_absolute_xdg_folder_beats_home() {
        let root = |xdg: &str| root_from(Some(xdg.into()), Some("/home/u".into())).unwrap();
        assert_eq!(root("/scratch"), Path::new("/scratch/intact"));
        assert_eq!(root("scratch"), Path::new("/home/u/.cache/intact"));
        assert_eq!(root(""), Path::new("/home/u/.cache/intact"));
        assert_eq!(root_from(None, None), None);
    }

    #[test]
    fn racing_builders_leave_one_whole_entry() {
        let root = tempfile::tempdir().unwrap();
        let all_building = Barrier::new(8);
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    let entry = get_or_build(root.path(), "key", &["product"], |folder| {
                        all_building.wait();
                        build(folder)
                    });
                    assert_eq!(fs::read(entry.unwrap().join("product")).unwrap(), b"whole");
                });
            }
        });
        assert_eq!(fs::read_dir(root.path()).unwrap().count(), 1);
        get_or_build(root.path(), "key", &["product"], |_| panic!("built again")).unwrap();
    }

    #[test]
    fn a_failed_build_leaves_nothing() {
        let root = tempfile::tempdir().unwrap();
        let failed = get_or_build(root.path(), "key", &["product"], |folder| {
            build(folder)?;
            anyhow::bail!("the linker failed")
        });
        assert_eq!(failed.unwrap_err().to_string(), "the linker failed");
        assert_eq!(fs::read_dir(root.path()).unwrap().count(), 0);
    }

    #[test]
    fn a_deleted_product_is_built_again() {
        let root = tempfile::tempdir().unwrap();
        let product = get_or_build(root.path(), "key", &["product"], build)
            .unwrap()
            .join("product");
        fs::remove_file(&product).unwrap();
        get_or_build(root.path(), "key", &["product"], build).unwrap();
        assert!(product.is_file());
    }
}
