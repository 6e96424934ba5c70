//! A file of weights. It is kept open, so that replacing it does not change a loaded model, and each read checks that
//! nobody has written into it.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use isobit_core::{Constant, Error, Hash, Hasher, Result, Tensor, TensorType};
use parking_lot::Mutex;

use crate::file_stamp::FileStamp;
use crate::folder::{refuse_lfs_pointer, refuse_unfinished, unreadable};

/// An open file of a model.
pub struct DataFile {
    path: PathBuf,
    /// The file, and its stamp when it was last known to hold the bytes that it was opened with.
    file: Mutex<(File, FileStamp)>,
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
            file: Mutex::new((file, stamp)),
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

    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    /// The first bytes, which are enough to tell the file's format.
    pub(crate) fn start(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.len.min(32) as usize];
        self.read(0, &mut bytes)?;
        Ok(bytes)
    }

    /// An error if the file ends before `end`.
    pub(crate) fn expect_len(&self, end: u64) -> Result<()> {
        if end > self.len {
            let problem = format!("is cut off at {} of at least {end} bytes", self.len);
            return Err(
                Error::bad_file(&self.path, problem).with_remedy("download or copy it again")
            );
        }
        Ok(())
    }

    /// Gives bytes that the file held when it was opened, or an error.
    pub(crate) fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        /// A harmless change, such as a rename, costs one more attempt.
        const ATTEMPTS: usize = 4;
        self.expect_len(offset.saturating_add(bytes.len() as u64))?;
        let failed = |error| Error::file(&self.path, error);
        let (file, known) = &mut *self.file.lock();
        for _ in 0..ATTEMPTS {
            let result = read_at(file, offset, bytes);
            // The stamp is taken after the read, so that it shows any write that the read saw.
            let stamp = FileStamp::of(file, &self.path).map_err(failed)?;
            if stamp == *known {
                return result.map_err(failed);
            }
            if !self.is_intact(file, known, &stamp) {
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
    fn is_intact(&self, file: &mut File, before: &FileStamp, now: &FileStamp) -> bool {
        let Some(&known) = self.hash.get() else { return now.is_relinked(before) };
        let found = hash_pieces(self.len, |offset, piece| read_at(file, offset, piece));
        now.len == self.len && found.is_ok_and(|found| found == known)
    }

    /// A tensor that is read when a device packs it, so that the host keeps no copy.
    pub(crate) fn constant(self: &Arc<Self>, ty: TensorType, offset: u64) -> Constant {
        let file = self.clone();
        Constant::lazy(ty.clone(), move || {
            Tensor::filled_by(ty.clone(), |bytes| file.read(offset, bytes))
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

fn read_at(file: &mut File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    file.seek(SeekFrom::Start(offset))?;
    file.read_exact(bytes)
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
