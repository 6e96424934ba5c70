//! A file of weights. It is kept open, so that replacing it does not change a loaded model, and each read checks that
//! nobody has written into it.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use isobit_core::{Constant, Error, Hash, Hasher, Result, TensorType};
use parking_lot::Mutex;

use crate::file_stamp::FileStamp;
use crate::folder::{refuse_lfs_pointer, refuse_unfinished, unreadable};

/// An open file of a model.
pub struct DataFile {
    path: PathBuf,
    file: File,
    /// The file's stamp when it was last known to hold the bytes that it was opened with.
    stamp: Mutex<FileStamp>,
    len: u64,
    hash: OnceLock<Hash>,
}

impl DataFile {
    /// Opens a regular file. A placeholder for a file, such as a Git LFS pointer, is refused.
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        let failed = |error| unreadable(path, error);
        if !path.metadata().map_err(failed)?.is_file() {
            return Err(Error::bad_file(path, "is not a regular file"));
        }
        let file = open_for_reading(path).map_err(failed)?;
        let stamp = FileStamp::of(&file, path).map_err(failed)?;
        let file = Self {
            path: path.into(),
            len: stamp.len,
            file,
            stamp: Mutex::new(stamp),
            hash: OnceLock::new(),
        };
        let start = file.start()?;
        refuse_lfs_pointer(path, &start)?;
        refuse_unfinished(path, &start)?;
        Ok(Arc::new(file))
    }

    /// The path that it was opened by.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its length in bytes.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> u64 {
        self.len
    }

    /// The first bytes, which are enough to tell the file's format.
    pub(crate) fn start(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.len.min(32) as usize];
        self.read(0, &mut bytes)?;
        Ok(bytes)
    }

    /// An error if the file ends before `end`.
    pub fn expect_len(&self, end: u64) -> Result<()> {
        if end > self.len {
            let problem = format!("is cut off at {} of at least {end} bytes", self.len);
            return Err(
                Error::bad_file(&self.path, problem).with_remedy("download or copy it again")
            );
        }
        Ok(())
    }

    /// Gives bytes that the file held when it was opened, or an error. Threads can read at the same time.
    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        /// A harmless change, such as a rename, costs one more attempt.
        const ATTEMPTS: usize = 4;
        self.expect_len(offset.saturating_add(bytes.len() as u64))?;
        let failed = |error| Error::file(&self.path, error);
        for _ in 0..ATTEMPTS {
            let before = self.stamp.lock().clone();
            let result = read_at(&self.file, offset, bytes);
            // The stamp is taken after the read, so that it shows any write that the read saw.
            let mut known = self.stamp.lock();
            let stamp = FileStamp::of(&self.file, &self.path).map_err(failed)?;
            if stamp == before {
                return result.map_err(failed);
            }
            if stamp != *known && !self.is_intact(&known, &stamp) {
                break;
            }
            *known = stamp;
        }
        Err(Error::io(
            &self.path,
            "the file changed while it was in use; start again, and replace such a file only by renaming another over it",
        ))
    }

    /// Whether a file whose stamp has changed still holds the same bytes. Its hash settles that, if it is known.
    fn is_intact(&self, before: &FileStamp, now: &FileStamp) -> bool {
        let Some(&known) = self.hash.get() else { return now.is_relinked(before) };
        let found = hash_pieces(self.len, |offset, piece| read_at(&self.file, offset, piece));
        now.len == self.len && found.is_ok_and(|found| found == known)
    }

    /// A tensor that is read when a device packs it, so that the host keeps no copy.
    pub(crate) fn constant(self: &Arc<Self>, ty: TensorType, offset: u64) -> Constant {
        let file = self.clone();
        let rows = ty.shape().first().copied().unwrap_or(1);
        let row_bytes = ty.byte_len() / rows.max(1);
        Constant::by_rows(ty, move |rows, bytes| {
            file.read(offset + (rows.start * row_bytes) as u64, bytes)
        })
    }

    /// The BLAKE3 hash of its bytes.
    pub fn hash(&self) -> Result<Hash> {
        if let Some(&hash) = self.hash.get() {
            return Ok(hash);
        }
        let hash = hash_pieces(self.len, |offset, piece| self.read(offset, piece))?;
        Ok(*self.hash.get_or_init(|| hash))
    }
}

#[cfg(not(windows))]
fn open_for_reading(path: &Path) -> io::Result<File> {
    File::open(path)
}

/// Windows has no stamp that a copy cannot preserve, but it can keep writers out.
#[cfg(windows)]
fn open_for_reading(path: &Path) -> io::Result<File> {
    use std::os::windows::fs::OpenOptionsExt;
    const FILE_SHARE_READ: u32 = 1;
    const FILE_SHARE_DELETE: u32 = 4;
    File::options().read(true).share_mode(FILE_SHARE_READ | FILE_SHARE_DELETE).open(path)
}

#[cfg(unix)]
fn read_at(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, bytes, offset)
}

#[cfg(windows)]
fn read_at(file: &File, mut offset: u64, mut bytes: &mut [u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let len = std::os::windows::fs::FileExt::seek_read(file, bytes, offset)?;
        if len == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        offset += len as u64;
        bytes = &mut bytes[len..];
    }
    Ok(())
}

fn hash_pieces<E>(
    len: u64,
    mut read: impl FnMut(u64, &mut [u8]) -> Result<(), E>,
) -> Result<Hash, E> {
    const PIECE: usize = 1 << 18;
    let mut hasher = Hasher::default();
    let mut piece = vec![0; PIECE];
    for offset in (0..len).step_by(PIECE) {
        let piece = &mut piece[..(len - offset).min(PIECE as u64) as usize];
        read(offset, piece)?;
        hasher.bytes(piece);
    }
    Ok(hasher.finish())
}
