//! Compiled packages, kept by the hash of their files.

use std::path::{Path, PathBuf};

use isobit_core::{Error, Result};

use crate::mil::{files, hash_package};

/// The compiled form of a package, under `cache`. If that is not there, `compile` makes a folder, which is moved in.
pub(super) fn compiled(
    package: &Path,
    cache: &Path,
    compile: impl FnOnce() -> Result<PathBuf>,
) -> Result<PathBuf> {
    let kept = cache.join(format!("{}.mlmodelc", hash_package(package)?));
    if !kept.is_dir() {
        let made = compile()?;
        let moved = move_in(&made, cache, &kept);
        // The compiler's folder has been moved already, unless it was on another volume or another process was quicker.
        let _ = std::fs::remove_dir_all(made);
        moved
            .or_else(|error| if kept.is_dir() { Ok(()) } else { Err(Error::file(cache, error)) })?;
    }
    Ok(kept)
}

/// The folder appears whole or not at all.
fn move_in(made: &Path, cache: &Path, kept: &Path) -> std::io::Result<()> {
    std::fs::create_dir_all(cache)?;
    std::fs::rename(made, kept).or_else(|_| {
        let copy = tempfile::tempdir_in(cache)?;
        let mut names = Vec::new();
        files(made, Path::new(""), &mut names)?;
        for name in names {
            std::fs::create_dir_all(copy.path().join(name.parent().unwrap_or(Path::new(""))))?;
            std::fs::copy(made.join(&name), copy.path().join(&name))?;
        }
        std::fs::rename(copy.path(), kept)
    })
}

#[test]
fn a_package_is_compiled_again_only_when_its_files_change() {
    let root = tempfile::tempdir().unwrap();
    let [package, cache, made] =
        ["a.mlpackage", "cache", "made"].map(|name| root.path().join(name));
    std::fs::create_dir_all(package.join("Data")).unwrap();
    let mut compilations = 0;
    for weights in ["one", "one", "two", "one"] {
        std::fs::write(package.join("Data/weights"), weights).unwrap();
        let compile = || {
            compilations += 1;
            std::fs::create_dir(&made)
                .and_then(|()| std::fs::write(made.join("code"), weights))
                .unwrap();
            Ok(made.clone())
        };
        assert_eq!(
            std::fs::read_to_string(compiled(&package, &cache, compile).unwrap().join("code"))
                .unwrap(),
            weights
        );
    }
    assert_eq!((compilations, made.exists()), (2, false));
}
