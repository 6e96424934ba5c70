//! The files of a model folder, with errors that name the file and the remedy.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use isobit_core::{Error, Hash, Hasher, Result};
use serde::de::DeserializeOwned;

use crate::data_file::DataFile;

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const GENERATION_CONFIG: &str = "generation_config.json";
pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(crate) const CHAT_TEMPLATE: &str = "chat_template.jinja";
pub(crate) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(crate) const ADDED_TOKENS: &str = "added_tokens.json";
pub(crate) const VOCAB: &str = "vocab.json";
pub(crate) const MERGES: &str = "merges.txt";
pub(crate) const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
pub(crate) const ADAPTER_CONFIG: &str = "adapter_config.json";
pub(crate) const WEIGHTS: &str = "model.safetensors";
pub(crate) const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

/// The files that go with the weights.
#[rustfmt::skip]
pub(crate) const DOCUMENTS: [&str; 10] = [
    CONFIG, GENERATION_CONFIG, TOKENIZER, VOCAB, MERGES, TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS,
    CHAT_TEMPLATE, TOOL_TEMPLATE,
];

/// The largest tokenizers take about 35 MB.
pub(crate) const MAX_DOCUMENT_BYTES: u64 = 256 << 20;

/// The text of each of [`DOCUMENTS`] that a model has.
pub(crate) type Documents = BTreeMap<String, String>;

pub(crate) struct Folder {
    root: PathBuf,
    /// Files that are in memory, and stand for all on the disk.
    held: Option<Documents>,
}

impl Folder {
    pub(crate) fn at(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into(), held: None }
    }

    /// Documents that errors say are from `origin`.
    pub(crate) fn held(origin: impl Into<PathBuf>, documents: Documents) -> Self {
        Self { root: origin.into(), held: Some(documents) }
    }

    pub(crate) fn documents(&self) -> Result<Documents> {
        // These repeat `tokenizer.json`, and are as large.
        let is_repeat = |file| [VOCAB, MERGES].contains(&file) && self.has(TOKENIZER);
        let present = DOCUMENTS.into_iter().filter(|&file| self.has(file) && !is_repeat(file));
        present.map(|file| Ok((file.into(), self.text(file)?))).collect()
    }

    pub(crate) fn path(&self, file: &str) -> PathBuf {
        self.root.join(file)
    }

    /// A link whose target is gone counts, so that it is reported and not passed over.
    pub(crate) fn has(&self, file: &str) -> bool {
        self.held.as_ref().map_or_else(
            || self.path(file).symlink_metadata().is_ok(),
            |held| held.contains_key(file),
        )
    }

    fn bytes(&self, file: &str) -> Result<Vec<u8>> {
        let file = DataFile::open(&self.path(file))?;
        if file.len() > MAX_DOCUMENT_BYTES {
            return Err(invalid(
                file.path(),
                format!("has {} bytes, and the limit is {MAX_DOCUMENT_BYTES}", file.len()),
            ));
        }
        let mut bytes = vec![0; file.len() as usize];
        file.read(0, &mut bytes).map(|()| bytes)
    }

    /// The hash of each file on the disk, besides the weights, that a model is made from.
    pub(crate) fn hashes(&self) -> Result<BTreeMap<String, Hash>> {
        let index = Some(WEIGHTS_INDEX).filter(|_| !self.has(WEIGHTS));
        let is_read = crate::text::files_read(self)?;
        let present = DOCUMENTS
            .into_iter()
            .chain(index)
            .filter(|file| self.held.is_none() && is_read(file) && self.has(file));
        present
            .map(|file| Ok((file.into(), Hasher::default().bytes(&self.bytes(file)?).finish())))
            .collect()
    }

    /// A text file, without a byte-order mark.
    pub(crate) fn text(&self, file: &str) -> Result<String> {
        let path = self.path(file);
        if let Some(held) = &self.held {
            return held.get(file).cloned().ok_or_else(|| Error::io(&path, "is missing"));
        }
        crate::input::decode(self.bytes(file)?).map_err(|error| error.in_file(&path))
    }

    pub(crate) fn json<T: DeserializeOwned>(&self, file: &str) -> Result<T> {
        parse(&self.path(file), &self.text(file)?)
    }

    pub(crate) fn optional_json<T: DeserializeOwned + Default>(&self, file: &str) -> Result<T> {
        if self.has(file) { self.json(file) } else { Ok(T::default()) }
    }
}

pub(crate) fn parse<T: DeserializeOwned>(path: &Path, text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(|error| {
        let remedy = if error.is_eof() { "; it is cut off, so download it again" } else { "" };
        invalid(path, format!("{error}{remedy}"))
    })
}

pub(crate) fn invalid(path: &Path, problem: impl std::fmt::Display) -> Error {
    Error::invalid(format!("{}: {problem}", path.display()))
}

pub(crate) fn unreadable(path: &Path, error: std::io::Error) -> Error {
    match error.kind() {
        std::io::ErrorKind::NotFound => missing(path).with_source(error),
        _ => Error::file(path, error),
    }
}

pub(crate) fn missing(path: &Path) -> Error {
    Error::not_found(path, "is missing; copy or download the whole model folder")
}

pub(crate) fn refuse_lfs_stub(path: &Path, start: &[u8]) -> Result<()> {
    if start.starts_with(b"version https://git-lfs") {
        return Err(invalid(path, "is a Git LFS pointer, not the file itself; run `git lfs pull`"));
    }
    Ok(())
}
