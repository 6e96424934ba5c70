//! The files that a user names for output, and keeping them from replacing an input.

use std::path::{Path, PathBuf};

use isobit::models::Receipt;
use isobit::{Error, Result};
use isobit_files::is_stream;

/// The one spelling of a path, which need not exist yet.
fn resolve(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| in_resolved_folder(path))
}

/// The same, without following its last part.
fn in_resolved_folder(path: &Path) -> PathBuf {
    let folder =
        std::path::absolute(path).ok().and_then(|whole| whole.parent()?.canonicalize().ok());
    folder.zip(path.file_name()).map_or(path.into(), |(folder, name)| folder.join(name))
}

pub(crate) fn is_same(a: &Path, b: &Path) -> bool {
    resolve(a) == resolve(b)
}

pub(crate) fn is_model_file(path: &Path) -> bool {
    let endings = [
        "config.json",
        "tokenizer.json",
        "tokens_map.json",
        "chat_template.jinja",
        ".safetensors",
        ".index.json",
    ];
    endings.iter().any(|ending| path.to_string_lossy().ends_with(ending))
}

/// An error if two options name one file, or if one names a model's folder and a later one a file of that model.
pub(crate) fn expect_distinct(options: &[(&str, Option<&Path>)]) -> Result<()> {
    let mut seen = std::collections::HashMap::<PathBuf, &str>::new();
    for &(flag, path) in options {
        let Some(path) = path.filter(|path| !is_stream(path)) else { continue };
        let owner = in_resolved_folder(path).parent().and_then(|folder| seen.get(folder).copied());
        if let Some(other) = owner.filter(|_| is_model_file(path)) {
            return Err(Error::io(
                path,
                format_args!("is part of {other}; give {flag} another file"),
            ));
        }
        if let Some(other) = seen.insert(resolve(path), flag) {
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
pub(crate) struct OutputFile(PathBuf);

impl OutputFile {
    pub(crate) fn new(path: &Path) -> Result<Self> {
        // Writing through a link replaces what it points to, not the link.
        const MAX_LINKS: usize = 40;
        let follow = |link: &PathBuf| {
            Some(link.parent()?.join(link.read_link().ok()?)).filter(|_| !is_stream(link))
        };
        let chain = std::iter::successors(Some(path.into()), follow).take(MAX_LINKS);
        let path = chain.last().unwrap_or_default();
        isobit_files::expect_writable(&path).map(|()| Self(path))
    }

    /// Where a receipt will go. It may replace another receipt, but nothing else, such as the model.
    pub(crate) fn for_receipt(path: &Path) -> Result<Self> {
        let holds_something =
            !is_stream(path) && path.metadata().is_ok_and(|file| file.is_file() && file.len() > 0);
        if holds_something && Receipt::read(path).is_err() {
            return Err(Error::io(
                path,
                "exists and is not a receipt; give --receipt another file",
            ));
        }
        Self::new(path)
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    /// Writes it whole or not at all.
    pub(crate) fn write_text(&self, text: &str) -> Result<()> {
        isobit_files::write(&self.0, |file| file.write_all(text.as_bytes()))
    }
}
