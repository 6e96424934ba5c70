//! One model's part of the cache, laid out as `huggingface_hub` lays it out.
//!
//! | Path | Holds |
//! |---|---|
//! | `refs/REVISION` | The commit of a branch or tag |
//! | `blobs/ETAG` | A file's bytes |
//! | `snapshots/COMMIT/FILE` | A link to a blob |
//! | `.no_exist/COMMIT/FILE` | An empty marker: the commit has no such file |
//! | `trees/COMMIT.json` | The commit's list of files, which only `huggingface_hub` writes |
//! | `.isobit/not_served/COMMIT/FILE` | An empty marker for a 404 that could not be confirmed |
//! | `.isobit/gguf_files/COMMIT` | The names of all the commit's GGUF files, as a JSON list |

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use isobit_core::{Error, Result};
use isobit_formats::folder::Folder;
use isobit_formats::read_up_to;
use serde::Deserialize;
use serde::de::IgnoredAny;

const MAX_REFERENCE_BYTES: u64 = 1 << 10;
/// A list of files takes a few hundred bytes for each.
pub(super) const MAX_LISTING_BYTES: u64 = 64 << 20;
const NO_EXIST: &str = ".no_exist";
const NOT_SERVED: &str = ".isobit/not_served";
const GGUF_FILES: &str = ".isobit/gguf_files";

/// What is known of one file of a commit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Presence {
    /// The file is in the snapshot.
    Cached,
    /// The commit has no such file.
    Absent,
    /// The file is not in the snapshot, and the commit has it or may have it.
    Unknown,
}

/// One model's folder in the cache.
pub(super) struct Repository {
    root: PathBuf,
    locks: PathBuf,
}

impl Repository {
    pub(super) fn new(cache: &Path, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self { root: cache.join(&name), locks: cache.join(".locks").join(&name) }
    }

    /// The file that holds the commit of a branch or tag.
    pub(super) fn reference_path(&self, revision: &str) -> PathBuf {
        self.root.join("refs").join(revision)
    }

    /// The commit that a revision stands for, if that is known without the hub.
    pub(super) fn cached_commit(&self, revision: &str) -> Result<Option<String>> {
        if is_hash(revision) {
            return Ok(Some(revision.into()));
        }
        let path = self.reference_path(revision);
        if !path.exists() || path.is_dir() {
            return Ok(None);
        }
        let bytes = read_regular(&path, MAX_REFERENCE_BYTES)
            .map_err(|error| Error::file(&path, error).with_remedy("delete it"))?;
        // A reference that was left empty or garbled is replaced, like one that is missing.
        let text = String::from_utf8_lossy(&bytes);
        let commit = text.trim();
        Ok(if is_commit_name(commit) { Some(commit.into()) } else { None })
    }

    /// Records the commit that a revision stands for. A read-only cache may hold the whole commit, so a failure to
    /// write is no error.
    pub(super) fn write_reference(&self, revision: &str, commit: &str) {
        let path = self.reference_path(revision);
        if create_parent(&path).is_ok() {
            let _ = isobit_formats::write(&path, |file| file.write_all(commit.as_bytes()));
        }
    }

    /// The snapshot of `commit`, which `revision` was found to stand for.
    pub(super) fn snapshot(&self, revision: &str, commit: String) -> Snapshot<'_> {
        let reference = self.reference_path(revision);
        Snapshot {
            repository: self,
            folder: Folder::at(self.root.join("snapshots").join(&commit)),
            reference: reference.is_file().then_some(reference),
            tree: Tree::read(&self.root.join("trees").join(format!("{commit}.json"))),
            commit,
        }
    }
}

/// A commit's list of files, as `huggingface_hub` caches it.
#[derive(Deserialize)]
struct Tree {
    format_version: u32,
    files: BTreeMap<String, IgnoredAny>,
}

impl Tree {
    /// A list that is damaged or of another format only means that less is known.
    fn read(path: &Path) -> Option<Self> {
        let bytes = read_regular(path, MAX_LISTING_BYTES).ok()?;
        let tree: Self = serde_json::from_slice(&bytes).ok()?;
        (tree.format_version == 1).then_some(tree)
    }
}

/// The cached files of one commit, and what is known of those that are not cached.
pub(super) struct Snapshot<'a> {
    repository: &'a Repository,
    pub(super) commit: String,
    pub(super) folder: Folder,
    /// The file in `refs` that led to this commit, if one did.
    pub(super) reference: Option<PathBuf>,
    tree: Option<Tree>,
}

impl Snapshot<'_> {
    pub(super) fn presence(&self, file: &str) -> Presence {
        if self.folder.path(file).exists() {
            Presence::Cached
        } else if self.is_known_to_exist(file) {
            Presence::Unknown
        } else if self.tree.is_some() || self.marker(NO_EXIST, file).is_file() {
            Presence::Absent
        } else {
            Presence::Unknown
        }
    }

    /// A link whose blob is gone still shows that the commit has the file.
    pub(super) fn is_known_to_exist(&self, file: &str) -> bool {
        let is_listed = self.tree.as_ref().is_some_and(|tree| tree.files.contains_key(file));
        is_listed || self.folder.has(file)
    }

    /// Whether a server gave a 404 for the file that could not be confirmed.
    pub(super) fn was_not_served(&self, file: &str) -> bool {
        self.marker(NOT_SERVED, file).is_file()
    }

    pub(super) fn mark_absent(&self, file: &str) {
        touch(&self.marker(NO_EXIST, file));
    }

    /// Other programs trust `.no_exist` for ever, so an unconfirmed 404 is kept apart from it.
    pub(super) fn mark_not_served(&self, file: &str) {
        touch(&self.marker(NOT_SERVED, file));
    }

    /// Withdraws an unconfirmed 404, so that a failed download of the file is not taken for absence.
    pub(super) fn clear_not_served(&self, file: &str) {
        let _ = std::fs::remove_file(self.marker(NOT_SERVED, file));
    }

    /// A list of the commit's files that has all its GGUF files, if the cache has one.
    pub(super) fn gguf_listing(&self) -> Option<BTreeSet<String>> {
        if let Some(tree) = &self.tree {
            return Some(tree.files.keys().cloned().collect());
        }
        serde_json::from_slice(&read_regular(&self.gguf_listing_path(), MAX_LISTING_BYTES).ok()?)
            .ok()
    }

    /// The list only saves a request, so a cache that cannot be written does without it.
    pub(super) fn write_gguf_listing(&self, files: &BTreeSet<String>) {
        let path = self.gguf_listing_path();
        if create_parent(&path).is_ok() {
            let _ = isobit_formats::write(&path, |file| Ok(serde_json::to_writer(file, files)?));
        }
    }

    fn gguf_listing_path(&self) -> PathBuf {
        self.repository.root.join(GGUF_FILES).join(&self.commit)
    }

    fn marker(&self, kind: &str, file: &str) -> PathBuf {
        self.repository.root.join(kind).join(&self.commit).join(file)
    }

    pub(super) fn blob_path(&self, name: &str) -> PathBuf {
        self.repository.root.join("blobs").join(name)
    }

    /// Waits until no other process is writing a blob. The lock lasts while the file is open.
    pub(super) fn lock_blob(&self, blob: &str) -> Result<File> {
        let path = self.repository.locks.join(format!("{blob}.lock"));
        let unwritable =
            |error| Error::file(&path, error).with_remedy("set HF_HUB_CACHE to a writable folder");
        create_parent(&path).map_err(unwritable)?;
        let lock = File::create(&path).map_err(unwritable)?;
        lock.lock().map_err(unwritable)?;
        Ok(lock)
    }

    /// Adds a file to the snapshot, as a link to a blob.
    pub(super) fn link(&self, file: &str, blob: &str) -> Result<()> {
        let path = self.folder.path(file);
        let file_error = |error| Error::file(&path, error);
        if path.exists() {
            return Ok(());
        }
        create_parent(&path).map_err(file_error)?;
        // The path does not exist, so a link that is there has lost its blob.
        if path.is_symlink() {
            std::fs::remove_file(&path).map_err(file_error)?;
        }
        #[cfg(unix)]
        let linked = {
            let to_root = "../".repeat(2 + file.matches('/').count());
            std::os::unix::fs::symlink(format!("{to_root}blobs/{blob}"), &path)
        };
        #[cfg(not(unix))]
        let linked = std::fs::hard_link(self.blob_path(blob), &path);
        if linked.is_err() {
            // Some file systems have no links.
            std::fs::rename(self.blob_path(blob), &path).map_err(file_error)?;
        }
        Ok(())
    }
}

/// A marker only saves a request, so a cache that cannot be written does without it.
fn touch(path: &Path) {
    if create_parent(path).is_ok() {
        let _ = File::create_new(path);
    }
}

/// Whether `text` is a SHA-1 or a SHA-256, in lower-case hexadecimal.
pub(super) fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|c| matches!(c, b'0'..=b'9' | b'a'..=b'f'))
}

/// A mirror's commits need not be hashes, but each becomes the name of a folder.
pub(super) fn is_commit_name(text: &str) -> bool {
    (1..=128).contains(&text.len())
        && text.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-' || c == b'_')
}

pub(super) fn create_parent(path: &Path) -> io::Result<()> {
    match path.parent() {
        Some(parent) => std::fs::create_dir_all(parent),
        None => Ok(()),
    }
}

/// Opening a pipe would wait for a writer, so only a regular file is read.
fn read_regular(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("is not a regular file"));
    }
    read_up_to(File::open(path)?, limit)
}
