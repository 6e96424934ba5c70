//! A file of weights. It is kept open, so that replacing it does not change a loaded model.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use isobit_core::{Constant, Error, Hash, Hasher, Result, Tensor, TensorType};

use crate::folder::{invalid, refuse_lfs_stub, unreadable};

pub(crate) struct DataFile {
    path: PathBuf,
    file: Mutex<File>,
    len: u64,
    hash: OnceLock<Hash>,
}

impl DataFile {
    pub(crate) fn open(path: &Path) -> Result<Arc<Self>> {
        let len = path.metadata().map_err(|error| unreadable(path, &error))?;
        if !len.is_file() {
            return Err(invalid(path, "is not a regular file"));
        }
        let file = Mutex::new(File::open(path).map_err(|error| unreadable(path, &error))?);
        let file = Self { path: path.into(), file, len: len.len(), hash: OnceLock::new() };
        refuse_lfs_stub(path, &file.start()?)?;
        Ok(Arc::new(file))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    /// Enough bytes to tell what kind of file it is.
    pub(crate) fn start(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.len.min(32) as usize];
        self.read(0, &mut bytes).map(|()| bytes)
    }

    /// An error if the file ends before `end`.
    pub(crate) fn expect(&self, end: u64) -> Result<()> {
        let cut_off = || {
            invalid(
                &self.path,
                format!(
                    "is cut off at {} of at least {end} bytes; download or copy it again",
                    self.len
                ),
            )
        };
        (end <= self.len).then_some(()).ok_or_else(cut_off)
    }

    pub(crate) fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.expect(offset.saturating_add(bytes.len() as u64))?;
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(offset))
            .and_then(|_| file.read_exact(bytes))
            .map_err(|error| Error::io(&self.path, error))
    }

    /// A tensor that is read when a device packs it, so that the host keeps no copy.
    pub(crate) fn constant(self: &Arc<Self>, ty: TensorType, offset: u64) -> Constant {
        let file = self.clone();
        Constant::lazy(ty.clone(), move || {
            Tensor::filled_by(ty.clone(), |bytes| file.read(offset, bytes))
        })
    }

    /// The BLAKE3 hash of its bytes.
    pub(crate) fn hash(&self) -> Result<Hash> {
        const PIECE: usize = 1 << 18;
        if let Some(&hash) = self.hash.get() {
            return Ok(hash);
        }
        let (mut hasher, mut piece) = (Hasher::default(), vec![0; PIECE]);
        for offset in (0..self.len).step_by(PIECE) {
            let piece = &mut piece[..(self.len - offset).min(PIECE as u64) as usize];
            self.read(offset, piece)?;
            hasher.bytes(piece);
        }
        Ok(*self.hash.get_or_init(|| hasher.finish()))
    }
}
