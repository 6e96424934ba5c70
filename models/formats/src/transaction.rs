//! Writing under other names, and then renaming all together.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use isobit_core::{Error, Result};

use crate::temporary::live;
use crate::{NewFolder, Temporary};

/// Changes that take effect at [`Self::commit`]. Dropping them before that leaves everything as it was.
#[derive(Debug, Default)]
pub struct Drafts {
    changes: Vec<Change>,
    drafts: Vec<Temporary>,
    /// Dropped last, when the drafts in them have gone.
    folders: Vec<NewFolder>,
}

#[derive(Debug)]
enum Change {
    Move { from: PathBuf, to: PathBuf },
    Remove(PathBuf),
}

/// Whether a path is a device, a pipe, or a link to our own stdout or stderr, such as `/dev/stdout`.
pub fn is_stream(path: &Path) -> bool {
    path.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir())
        || standard_stream(path).is_some()
}

/// The shell may have pointed one at a file, which is then written from where the stream stands.
#[cfg(unix)]
fn standard_stream(path: &Path) -> Option<File> {
    use std::os::fd::AsFd;
    use std::os::unix::fs::MetadataExt;
    let identity = |found: std::fs::Metadata| (found.dev(), found.ino());
    let wanted = path.metadata().ok().filter(|_| path.is_symlink()).map(identity)?;
    let streams =
        [io::stdout().as_fd().try_clone_to_owned(), io::stderr().as_fd().try_clone_to_owned()];
    let mut streams = streams.into_iter().flatten().map(File::from);
    streams.find(|stream| stream.metadata().is_ok_and(|own| identity(own) == wanted))
}

#[cfg(not(unix))]
fn standard_stream(_: &Path) -> Option<File> {
    None
}

/// Finds a bad path before the work is done, and leaves nothing behind.
pub fn expect_writable(path: &Path) -> Result<()> {
    if is_stream(path) { Ok(()) } else { draft_for(path).map(drop) }
}

/// Writes one file, as [`Drafts::file`] does.
pub fn write(path: &Path, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let mut drafts = Drafts::default();
    drafts.file(path, fill)?;
    drafts.commit()
}

fn draft_for(path: &Path) -> Result<(Temporary, File)> {
    if path.is_dir() {
        return Err(Error::io(path, "is a folder; give a file name"));
    }
    Temporary::beside(path, |path| File::create_new(path)).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => Error::io(path, "its folder does not exist"),
        _ => Error::file(path, error),
    })
}

impl Drafts {
    /// A file that `fill` writes. An [`Error`] of its own, wrapped by [`io::Error::other`], comes back as it was.
    ///
    /// A link is replaced, not followed. A [stream](is_stream) cannot be replaced, so it is written at once.
    pub fn file(
        &mut self,
        path: &Path,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<()> {
        let failed = |error: io::Error| error.downcast().unwrap_or_else(|io| Error::file(path, io));
        let fill = |file: &File| {
            let mut writer = BufWriter::new(file);
            fill(&mut writer).and_then(|()| writer.flush())
        };
        if is_stream(path) {
            let stream = standard_stream(path).map_or_else(|| File::create(path), Ok);
            return stream.and_then(|file| fill(&file)).map_err(failed);
        }
        let (draft, file) = draft_for(path)?;
        // A private file stays private. Some file systems have no permissions to keep.
        let _ = path.metadata().and_then(|old| file.set_permissions(old.permissions()));
        fill(&file).and_then(|()| file.sync_all()).map_err(failed)?;
        self.rename(draft.path(), path);
        self.drafts.push(draft);
        Ok(())
    }

    /// Creates a folder, if it is missing, for files to go in.
    pub fn folder(&mut self, path: &Path) -> Result<()> {
        self.folders.insert(0, NewFolder::create(path)?);
        Ok(())
    }

    /// An empty folder to fill. All that it holds will go into `folder`, beside what is there.
    pub fn contents(&mut self, folder: &Path) -> Result<PathBuf> {
        self.folder(folder)?;
        let made = Temporary::beside(&folder.join("isobit"), |path| std::fs::create_dir(path));
        let (draft, ()) = made.map_err(|error| Error::file(folder, error))?;
        let path = draft.path().into();
        self.rename(draft.path(), folder);
        self.drafts.push(draft);
        Ok(path)
    }

    /// A file to move, which is whole already.
    pub fn rename(&mut self, from: &Path, to: &Path) {
        self.changes.push(Change::Move { from: from.into(), to: to.into() });
    }

    /// A file to remove, if it exists.
    pub fn remove(&mut self, path: &Path) {
        self.changes.push(Change::Remove(path.into()));
    }

    /// Makes the changes in the order given, so a kill leaves only the first few made. [`abandon`](crate::abandon)
    /// waits for all of them.
    pub fn commit(self) -> Result<()> {
        let _whole = live();
        self.changes.iter().try_for_each(|change| match change {
            Change::Move { from, to } => merge(from, to),
            Change::Remove(path) => remove(path),
        })
    }
}

/// Removes a file, if it exists.
pub fn remove(path: &Path) -> Result<()> {
    match std::fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(Error::file(path, error)),
        _ => Ok(()),
    }
}

fn merge(from: &Path, to: &Path) -> Result<()> {
    let failed = |error| Error::file(to, error);
    if !(from.is_dir() && to.is_dir()) {
        return std::fs::rename(from, to).map_err(failed);
    }
    let names = from.read_dir().and_then(|all| all.map(|entry| Ok(entry?.file_name())).collect());
    let mut names: Vec<_> = names.map_err(failed)?;
    // A manifest or a list of launches moves last, so even after a kill, all that it names is there.
    names.sort_by_key(|name| {
        Path::new(name).extension().is_some_and(|kind| kind == "json" || kind == "txt")
    });
    names.iter().try_for_each(|name| merge(&from.join(name), &to.join(name)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(folder: &Path) -> Vec<String> {
        let names = folder.read_dir().unwrap().map(|entry| entry.unwrap().file_name());
        let mut names: Vec<_> = names.map(|name| name.into_string().unwrap()).collect();
        names.sort();
        names
    }

    #[test]
    fn a_failure_in_the_last_file_leaves_all_as_they_were() -> Result<()> {
        let folder = tempfile::tempdir().unwrap();
        let [old, stale, new] = ["old", "stale", "a/b"].map(|name| folder.path().join(name));
        [&old, &stale].into_iter().try_for_each(|path| write(path, |to| to.write_all(b"kept")))?;

        let (mut drafts, own) = (Drafts::default(), Error::unsupported("its own"));
        drafts.file(&old, |to| to.write_all(b"changed"))?;
        drafts.remove(&stale);
        std::fs::write(drafts.contents(&new)?.join("inner"), "new").unwrap();
        let failed = drafts.file(&new.join("last"), |_| Err(io::Error::other(own.clone())));
        assert_eq!(failed, Err(own));
        drop(drafts);
        assert_eq!(names(folder.path()), ["old", "stale"]);
        assert_eq!(std::fs::read(old).unwrap(), b"kept");
        Ok(())
    }

    #[test]
    fn contents_join_what_a_folder_holds() -> Result<()> {
        let folder = tempfile::tempdir().unwrap();
        for file in ["first", "second"] {
            let mut drafts = Drafts::default();
            let inner = drafts.contents(folder.path())?.join("inner");
            std::fs::create_dir(&inner)
                .and_then(|()| std::fs::write(inner.join(file), ""))
                .unwrap();
            drafts.commit()?;
        }
        assert_eq!(names(folder.path()), ["inner"]);
        assert_eq!(names(&folder.path().join("inner")), ["first", "second"]);
        Ok(())
    }

    #[test]
    fn the_longest_name_can_be_written() -> Result<()> {
        let (folder, name) = (tempfile::tempdir().unwrap(), "語".repeat(85));
        write(&folder.path().join(&name), |_| Ok(()))?;
        assert_eq!(names(folder.path()), [name]);
        Ok(())
    }

    #[test]
    #[cfg(unix)]
    fn a_dead_draft_is_swept_but_a_live_one_is_not_and_permissions_stay() -> Result<()> {
        use std::os::unix::fs::PermissionsExt;
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("x");
        for name in ["x", ".x.abc123.partial", ".x.mine.partial"] {
            std::fs::write(folder.path().join(name), "").unwrap();
        }
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();

        let mut slow = Drafts::default();
        slow.file(&path, |to| to.write_all(b"slow"))?;
        write(&path, |to| to.write_all(b"quick"))?;
        slow.commit()?;
        assert_eq!(std::fs::read(&path).unwrap(), b"slow");
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(names(folder.path()), [".x.mine.partial", "x"]);
        Ok(())
    }
}
