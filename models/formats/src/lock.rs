//! Keeping a second process out of a folder.

use std::fs::{File, TryLockError};
use std::path::Path;

use isobit_core::{Error, Result};

use crate::Temporary;

/// A folder that no other process can lock until this is dropped, or this process ends.
#[derive(Debug)]
pub struct FolderLock {
    /// This is dropped first, so that an unused folder goes while it is still locked.
    _created: Vec<Temporary>,
    /// Not every system can open a folder, or lock one.
    _handle: Option<File>,
}

impl FolderLock {
    /// Locks a folder. A missing folder is created, and is removed again if it stays empty.
    pub fn take(path: &Path) -> Result<Self> {
        let created = Temporary::missing_folders(path)?;
        let handle = File::open(path).ok();
        let is_taken = match &handle {
            Some(folder) => {
                matches!(folder.try_lock(), Err(TryLockError::WouldBlock)) || !is_at(folder, path)
            }
            None => false,
        };
        if is_taken {
            // The other process is using the folders by now.
            created.into_iter().for_each(Temporary::keep);
            return Err(Error::in_use(
                path,
                "another run is writing here; wait for it, or choose another folder",
            ));
        }
        Ok(Self { _created: created, _handle: handle })
    }
}

/// The lock's last holder may have removed the folder after we opened it.
#[cfg(unix)]
fn is_at(folder: &File, path: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    match (folder.metadata(), path.metadata()) {
        (Ok(opened), Ok(named)) => opened.dev() == named.dev() && opened.ino() == named.ino(),
        _ => false,
    }
}

#[cfg(not(unix))]
fn is_at(_: &File, _: &Path) -> bool {
    true
}
