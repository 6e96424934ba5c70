//! Paths that are removed when they are dropped, or when the process is about to be stopped.

use std::fs::{File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use isobit_core::{Error, Result};
use parking_lot::{Mutex, MutexGuard};

const SUFFIX: &str = ".partial";
const RANDOM_LEN: usize = 6;

/// A path, and how to remove it.
type Entry = (PathBuf, fn(&Path));

/// Oldest first. Whoever holds the lock cannot be cut short by [`abandon`].
pub(crate) fn live() -> MutexGuard<'static, Vec<Entry>> {
    static LIVE: Mutex<Vec<Entry>> = Mutex::new(Vec::new());
    LIVE.lock()
}

/// Removes all that is unfinished, for a process that is about to end. Any thread that goes on writing waits for ever.
pub fn abandon() {
    let live = live();
    live.iter().rev().for_each(|(path, remove)| remove(path));
    std::mem::forget(live);
}

fn release(path: &Path) {
    let mut live = live();
    if let Some(place) = live.iter().position(|(known, _)| known == path) {
        live.remove(place).1(path);
    }
}

fn remove_all(path: &Path) {
    // Another thread may still be adding to a folder.
    const ATTEMPTS: usize = 4;
    for _ in (0..ATTEMPTS).take_while(|_| path.exists()) {
        let _ = std::fs::remove_file(path).or_else(|_| std::fs::remove_dir_all(path));
    }
}

/// A file or a folder with a hidden name of its own. Dropping it removes it.
#[derive(Debug)]
pub struct Temporary {
    path: PathBuf,
    /// Locked, which tells it from one that a killed process left. Not every system can open a folder.
    _handle: Option<File>,
}

impl Temporary {
    /// A folder among the system's temporary files.
    pub fn folder() -> Result<Self> {
        let mut live = live();
        let folder =
            tempfile::tempdir().map_err(|error| Error::file(&std::env::temp_dir(), error))?;
        let path = folder.keep();
        live.push((path.clone(), remove_all));
        Ok(Self { path, _handle: None })
    }

    /// What `make` creates in the folder of `target`. Any that a killed process left for that target are removed.
    pub(crate) fn beside<T>(
        target: &Path,
        make: impl Fn(&Path) -> io::Result<T>,
    ) -> io::Result<(Self, T)> {
        let target = std::path::absolute(target)?;
        let folder = target.parent().unwrap_or(&target);
        // A name that is near the system's limit must leave room for the rest.
        let name = target.file_name().unwrap_or_default().to_string_lossy();
        let prefix = format!(".{}.", &name[..name.floor_char_boundary(128)]);

        let mut live = live();
        for entry in folder.read_dir().into_iter().flatten().flatten() {
            let is_ours = entry.file_name().to_str().is_some_and(|name| is_draft(name, &prefix));
            let lock = is_ours.then(|| File::open(entry.path()));
            if matches!(&lock, Some(Ok(file)) if file.try_lock().is_ok()) {
                remove_all(&entry.path());
            }
        }
        let ((made, handle), path) = tempfile::Builder::new()
            .prefix(&prefix)
            .rand_bytes(RANDOM_LEN)
            .suffix(SUFFIX)
            .disable_cleanup(true)
            .make_in(folder, |path| Ok((make(path)?, claim(path)?)))?
            .into_parts();
        live.push((path.to_path_buf(), remove_all));
        Ok((Self { path: path.to_path_buf(), _handle: handle }, made))
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

/// Locks a new draft. If another process swept it first, the error asks for another name.
///
/// Where there are no locks, no draft is ever taken for abandoned. On Windows a lock would bar our own writes.
fn claim(path: &Path) -> io::Result<Option<File>> {
    let handle = File::open(path).ok().filter(|_| cfg!(unix));
    let is_taken =
        matches!(handle.as_ref().map(File::try_lock), Some(Err(TryLockError::WouldBlock)));
    if is_taken || !path.exists() { Err(io::ErrorKind::AlreadyExists.into()) } else { Ok(handle) }
}

fn is_draft(name: &str, prefix: &str) -> bool {
    let random = name.strip_prefix(prefix).and_then(|rest| rest.strip_suffix(SUFFIX));
    cfg!(unix) && random.is_some_and(|random| random.len() == RANDOM_LEN)
}

impl Drop for Temporary {
    fn drop(&mut self) {
        release(&self.path);
    }
}

/// A folder that exists. If it or its parents had to be created, dropping it removes those that are still empty.
#[derive(Debug)]
pub struct NewFolder(Vec<PathBuf>);

impl NewFolder {
    /// Creates whatever is missing of `path`.
    pub fn create(path: &Path) -> Result<Self> {
        let failed = |error| Error::file(path, error);
        let whole = std::path::absolute(path).map_err(failed)?;
        if whole.exists() && !whole.is_dir() {
            return Err(Error::io(path, "is a file; give a folder"));
        }
        let missing = whole.ancestors().take_while(|folder| !folder.exists());
        let new = Self(missing.map(PathBuf::from).collect());
        let remove: fn(&Path) = |folder| _ = std::fs::remove_dir(folder);
        let mut live = live();
        live.extend(new.0.iter().rev().map(|folder| (folder.clone(), remove)));
        let created = std::fs::create_dir_all(&whole);
        drop(live);
        created.map_err(failed).map(|()| new)
    }

    /// Leaves the folders in place, for another process that has begun to use them.
    pub(crate) fn keep(self) {
        live().retain(|(path, _)| !self.0.contains(path));
    }
}

impl Drop for NewFolder {
    fn drop(&mut self) {
        self.0.iter().for_each(|folder| release(folder));
    }
}
