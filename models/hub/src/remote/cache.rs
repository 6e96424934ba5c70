//! One model's part of the cache, laid out as `huggingface_hub` lays it out.
//!
//! | Path | Holds |
//! |---|---|
//! | `refs/REVISION` | The commit of a branch or tag |
//! | `blobs/ETAG` | A file's bytes |
//! | `snapshots/COMMIT/FILE` | A link to a blob |
//! | `.no_exist/COMMIT/FILE` | Nothing. It records that the commit has no such file |
//! | `trees/COMMIT.json` | The commit's list of files, which only `huggingface_hub` writes |
//! | `.isobit/not_served/COMMIT/FILE` | Nothing. It records a 404 that could not be confirmed |

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use isobit_core::{Error, Result};
use isobit_formats::folder::Folder;
use isobit_formats::read_up_to;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::files::Presence;

const MAX_REFERENCE_BYTES: u64 = 1 << 10;
/// A list of files takes a few hundred bytes for each.
pub(super) const MAX_LISTING_BYTES: u64 = 64 << 20;
const NO_EXIST: &str = ".no_exist";
const NOT_SERVED: &str = ".isobit/not_served";

pub(super) struct Repository {
    root: PathBuf,
    locks: PathBuf,
}

impl Repository {
    pub(super) fn new(cache: &Path, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self { root: cache.join(&name), locks: cache.join(".locks").join(&name) }
    }

    pub(super) fn reference(&self, revision: &str) -> PathBuf {
        self.root.join("refs").join(revision)
    }

    /// The commit that a revision stands for, if that is known without the hub.
    pub(super) fn commit(&self, revision: &str) -> Result<Option<String>> {
        if is_hash(revision) {
            return Ok(Some(revision.into()));
        }
        let path = self.reference(revision);
        if !path.exists() || path.is_dir() {
            return Ok(None);
        }
        let bytes = read_regular(&path, MAX_REFERENCE_BYTES)
            .map_err(|error| Error::io(&path, format!("{error}; delete it")))?;
        // A reference that was left empty or garbled is replaced, like one that is missing.
        let text = String::from_utf8_lossy(&bytes);
        let commit = text.trim();
        Ok(is_commit_name(commit).then(|| commit.into()))
    }

    /// A read-only cache may hold the whole commit, so failing to record it is no error.
    pub(super) fn record(&self, revision: &str, commit: &str) {
        let path = self.reference(revision);
        if create_parent(&path).is_ok() {
            let _ = isobit_formats::write(&path, |file| file.write_all(commit.as_bytes()));
        }
    }

    /// The commit that `revision` was found to stand for.
    pub(super) fn snapshot(&self, revision: &str, commit: String) -> Snapshot<'_> {
        let reference = self.reference(revision);
        Snapshot {
            repository: self,
            folder: Folder::at(self.root.join("snapshots").join(&commit)),
            reference: reference.is_file().then_some(reference),
            tree: Tree::read(&self.root.join("trees").join(format!("{commit}.json"))),
            commit,
        }
    }
}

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
            Presence::Here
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

    pub(super) fn was_not_served(&self, file: &str) -> bool {
        self.marker(NOT_SERVED, file).is_file()
    }

    pub(super) fn mark_absent(&self, file: &str) {
        touch(&self.marker(NO_EXIST, file));
    }

    /// Other programs trust `.no_exist` for ever, so a doubtful 404 is kept apart from it.
    pub(super) fn mark_not_served(&self, file: &str) {
        touch(&self.marker(NOT_SERVED, file));
    }

    /// Withdraws a doubtful 404, so that a failed download of the file is not taken for absence.
    pub(super) fn mark_served(&self, file: &str) {
        let _ = std::fs::remove_file(self.marker(NOT_SERVED, file));
    }

    fn marker(&self, kind: &str, file: &str) -> PathBuf {
        self.repository.root.join(kind).join(&self.commit).join(file)
    }

    pub(super) fn blob(&self, name: &str) -> PathBuf {
        self.repository.root.join("blobs").join(name)
    }

    /// Waits until no other process is writing a blob. The lock lasts while the file is open.
    pub(super) fn lock(&self, blob: &str) -> Result<File> {
        let path = self.repository.locks.join(format!("{blob}.lock"));
        let unwritable =
            |error| Error::io(&path, format!("{error}; set HF_HUB_CACHE to a writable folder"));
        create_parent(&path).map_err(unwritable)?;
        let lock = File::create(&path).map_err(unwritable)?;
        lock.lock().map_err(unwritable)?;
        Ok(lock)
    }

    /// Makes a file of the snapshot stand for a blob.
    pub(super) fn link(&self, file: &str, blob: &str) -> Result<()> {
        let path = self.folder.path(file);
        let on_disk = |error| Error::file(&path, error);
        if path.exists() {
            return Ok(());
        }
        create_parent(&path).map_err(on_disk)?;
        if path.is_symlink() {
            std::fs::remove_file(&path).map_err(on_disk)?;
        }
        #[cfg(unix)]
        let linked = {
            let up = "../".repeat(2 + file.matches('/').count());
            std::os::unix::fs::symlink(format!("{up}blobs/{blob}"), &path)
        };
        #[cfg(not(unix))]
        let linked = std::fs::hard_link(self.blob(blob), &path);
        // Some file systems have no links.
        linked.or_else(|_| std::fs::rename(self.blob(blob), &path)).map_err(on_disk)
    }
}

/// A marker only saves a request, so a cache that cannot be written does without it.
fn touch(path: &Path) {
    let _ = create_parent(path).and_then(|()| File::create_new(path));
}

/// Whether `text` is a SHA-1 or a SHA-256, as the hub spells them.
pub(super) fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|c| matches!(c, b'0'..=b'9' | b'a'..=b'f'))
}

/// A mirror's commits need not be hashes, but each becomes the name of a folder.
pub(super) fn is_commit_name(text: &str) -> bool {
    (1..=128).contains(&text.len())
        && text.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-' || c == b'_')
}

pub(super) fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), std::fs::create_dir_all)
}

/// Opening a pipe would wait for a writer, so only a regular file is read.
fn read_regular(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("is not a regular file"));
    }
    read_up_to(File::open(path)?, limit)
}
