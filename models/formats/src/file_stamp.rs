//! What the system records of an open file, which shows whether it has been written to.

use std::fs::{File, Metadata};
use std::io;
use std::path::Path;
use std::time::SystemTime;

#[derive(Clone, PartialEq)]
pub(crate) struct FileStamp {
    pub(crate) len: u64,
    modified: Option<SystemTime>,
    inode: Option<Inode>,
}

/// What only Unix records.
#[derive(Clone, PartialEq)]
#[cfg_attr(not(unix), allow(dead_code))]
struct Inode {
    /// The ctime, in seconds and nanoseconds. Every write moves it, and `cp -p` cannot put it back.
    changed: (i64, i64),
    links: u64,
    /// Whether the path that the file was opened by still leads to it.
    is_at_path: bool,
}

impl FileStamp {
    pub(crate) fn of(file: &File, path: &Path) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self {
            len: metadata.len(),
            modified: metadata.modified().ok(),
            inode: Inode::of(&metadata, path),
        })
    }

    /// Whether renaming, linking or deleting the file explains all that differs from `before`. Those move the ctime too.
    pub(crate) fn is_relinked(&self, before: &Self) -> bool {
        let (Some(now), Some(then)) = (&self.inode, &before.inode) else { return false };
        let has_other_names =
            now.links == 0 || now.links != then.links || now.is_at_path != then.is_at_path;
        has_other_names && self.len == before.len && self.modified == before.modified
    }
}

impl Inode {
    #[cfg(unix)]
    fn of(opened: &Metadata, path: &Path) -> Option<Self> {
        use std::os::unix::fs::MetadataExt;
        let is_same = |named: Metadata| named.dev() == opened.dev() && named.ino() == opened.ino();
        Some(Self {
            changed: (opened.ctime(), opened.ctime_nsec()),
            links: opened.nlink(),
            is_at_path: path.metadata().is_ok_and(is_same),
        })
    }

    #[cfg(not(unix))]
    fn of(_: &Metadata, _: &Path) -> Option<Self> {
        None
    }
}
