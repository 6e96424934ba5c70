//! The files that a user names for output, and keeping them from replacing an input.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use isobit_core::{Error, Result};

use crate::folder::MORE_TEMPLATES;
use crate::is_stream;
pub use crate::protected::{expect_checkpoint_place, expect_replaceable, is_model_file, name_of};

/// A path, and then the target of each symbolic link from it. The last need not exist.
pub fn link_chain(path: &Path) -> impl Iterator<Item = PathBuf> {
    const MAX_LINKS: usize = 40;
    let follow = |link: &PathBuf| {
        Some(link.parent()?.join(link.read_link().ok()?)).filter(|_| !is_stream(link))
    };
    std::iter::successors(Some(path.into()), follow).take(MAX_LINKS)
}

/// The canonical form of a path, which need not exist yet.
fn resolve(path: &Path) -> PathBuf {
    path.canonicalize()
        .unwrap_or_else(|_| in_resolved_folder(&link_chain(path).last().unwrap_or_default()))
}

/// The canonical form of a path's folder, followed by its own name, which may be a link.
pub(crate) fn in_resolved_folder(path: &Path) -> PathBuf {
    let folder =
        std::path::absolute(path).ok().and_then(|whole| whole.parent()?.canonicalize().ok());
    folder.zip(path.file_name()).map_or(path.into(), |(folder, name)| folder.join(name))
}

/// Whether two paths lead to one file, which need not exist yet.
pub fn is_same(a: &Path, b: &Path) -> bool {
    resolve(a) == resolve(b)
}

/// The files of any model in a folder.
pub fn model_files_in(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let listings = [folder.read_dir(), folder.join(MORE_TEMPLATES).read_dir()];
    let entries = listings.into_iter().flatten().flatten().flatten();
    entries.map(|entry| entry.path()).filter(|path| is_model_file(path))
}

/// An error if a folder holds any of a model's files, which only `--overwrite` may replace.
pub fn expect_no_model(folder: &Path) -> Result<()> {
    match model_files_in(folder).next() {
        Some(path) => Err(Error::already_exists(
            &path,
            "is in the way; choose another folder, or use --overwrite",
        )),
        None => Ok(()),
    }
}

/// An error if two options name one file, or if one names a model's folder and a later one a file of that model.
pub fn expect_distinct(options: &[(&str, Option<&Path>)]) -> Result<()> {
    let mut seen = HashMap::<PathBuf, &str>::new();
    // A model's files may be links to files of any name, as they are in the hub's cache.
    let mut parts = HashMap::<PathBuf, &str>::new();
    for &(flag, path) in options {
        let Some(path) = path.filter(|path| !is_stream(path)) else { continue };
        let resolved = resolve(path);
        if let Some(other) = parts.get(&resolved) {
            return Err(Error::io(
                path,
                format_args!("is part of {other}; give {flag} another file"),
            ));
        }
        parts.extend(model_files_in(path).map(|part| (resolve(&part), flag)));
        if let Some(other) = seen.insert(resolved, flag) {
            let users = if other == flag {
                "for two outputs".into()
            } else {
                format!("to both {other} and {flag}")
            };
            return Err(Error::io(path, format_args!("is given {users}; use two files")));
        }
    }
    Ok(())
}

/// A file that the user named. Naming it early finds a bad path before the work is done.
#[derive(Debug)]
pub struct OutputFile(PathBuf);

impl OutputFile {
    /// An error if the path cannot be written, or leads to a checkpoint or to a model's file.
    pub fn new(path: &Path) -> Result<Self> {
        // Writing through a link replaces what it points to, not the link.
        let mut target = PathBuf::new();
        for link in link_chain(path) {
            expect_replaceable(&link)?;
            target = link;
        }
        crate::expect_writable(&target)?;
        Ok(Self(target))
    }

    /// The path that is written, at the end of any links.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Adds a `.npy` file with a tensor to a transaction.
    #[cfg(feature = "npy")]
    pub fn stage_npy(
        &self,
        transaction: &mut crate::Transaction,
        tensor: &isobit_core::Tensor,
    ) -> Result<()> {
        expect_replaceable(&self.0)?;
        crate::npy::stage(transaction, &self.0, tensor)
    }

    /// Writes a tensor as `.npy`, whole or not at all.
    #[cfg(feature = "npy")]
    pub fn write_npy(&self, tensor: &isobit_core::Tensor) -> Result<()> {
        expect_replaceable(&self.0)?;
        crate::npy::write(&self.0, tensor)
    }

    /// Writes a text, whole or not at all.
    pub fn write_text(&self, text: &str) -> Result<()> {
        // A checkpoint may have been put there while the work went on.
        expect_replaceable(&self.0)?;
        crate::write(&self.0, |file| file.write_all(text.as_bytes()))
    }
}
