//! Where a model's bytes are: its own file or memory, and the files of external data beside it.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use isobit_core::{Error, Hash, Hasher, Result, ensure};
use isobit_formats::DataFile;
use parking_lot::Mutex;

use crate::quote;

/// Bytes that can be read at any time.
#[derive(Clone)]
pub(crate) enum Bytes {
    File(Arc<DataFile>),
    Memory(Arc<[u8]>),
}

impl Bytes {
    /// The range must have been checked against the length.
    pub(super) fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        match self {
            Self::File(file) => file.read(offset, out),
            Self::Memory(bytes) => {
                out.copy_from_slice(&bytes[offset as usize..][..out.len()]);
                Ok(())
            }
        }
    }
}

pub(crate) struct Storage {
    pub(super) main: Bytes,
    /// By their location as the model gives it.
    external: Mutex<BTreeMap<String, Arc<DataFile>>>,
    checksums: Mutex<BTreeMap<PathBuf, String>>,
}

impl Storage {
    pub(crate) fn of_file(file: Arc<DataFile>) -> Self {
        Self { main: Bytes::File(file), external: Mutex::default(), checksums: Mutex::default() }
    }

    pub(crate) fn of_memory(bytes: Arc<[u8]>) -> Self {
        Self { main: Bytes::Memory(bytes), external: Mutex::default(), checksums: Mutex::default() }
    }

    pub(crate) fn path(&self) -> Option<&Path> {
        match &self.main {
            Bytes::File(file) => Some(file.path()),
            Bytes::Memory(_) => None,
        }
    }

    /// Opens a file of external data, which must lie inside the model's folder.
    pub(super) fn external(&self, location: &str) -> Result<Arc<DataFile>> {
        let is_printable = location
            .chars()
            .all(|c| "\\'\"".contains(c) || c.is_alphanumeric() || c.escape_debug().len() == 1);
        ensure!(is_printable, "its external data has the unprintable name {}", quote(location));
        // One file has one key, however its path is spelt.
        let parts = location.split('/').filter(|part| !matches!(*part, "" | "."));
        let key = format!(
            "{}{}",
            if location.starts_with('/') { "/" } else { "" },
            parts.collect::<Vec<_>>().join("/")
        );
        if let Some(file) = self.external.lock().get(&key) {
            return Ok(file.clone());
        }
        let Some(model) = self.path() else {
            return Err(Error::invalid("it has external data, so it must be opened from its file"));
        };
        let outside =
            format!("its external data {} lies outside the model's folder", quote(location));
        let is_plain = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        ensure!(Path::new(location).components().all(is_plain), "{outside}");

        let resolve = |path: &Path| path.canonicalize().map_err(|error| Error::file(path, error));
        let path = model.with_file_name(location);
        let target = resolve(&path)
            .map_err(|error| error.with_remedy("keep a model's external data beside it"))?;
        // The hub's cache links the model and its data to one folder of blobs, so a link may also lead there.
        let is_beside_model = target.parent() == resolve(model)?.parent();
        ensure!(
            is_beside_model || target.starts_with(resolve(&model.with_file_name("."))?),
            "{outside}"
        );
        let file = DataFile::open(&path)?;
        self.external.lock().insert(key, file.clone());
        Ok(file)
    }

    /// Compares the SHA-1 of a whole file of external data with the one that a tensor gives.
    pub(super) fn expect_checksum(&self, file: &DataFile, expected: &str) -> Result<()> {
        const PIECE_BYTES: u64 = 1 << 20;
        let mut checksums = self.checksums.lock();
        if !checksums.contains_key(file.path()) {
            let mut hasher = sha1_smol::Sha1::new();
            for offset in (0..file.len()).step_by(PIECE_BYTES as usize) {
                let mut piece = vec![0; PIECE_BYTES.min(file.len() - offset) as usize];
                file.read(offset, &mut piece)?;
                hasher.update(&piece);
            }
            checksums.insert(file.path().into(), hasher.digest().to_string());
        }
        let path = file.path();
        ensure!(
            checksums[path].eq_ignore_ascii_case(expected),
            "{} does not have its `checksum`",
            path.display()
        );
        Ok(())
    }

    /// The paths of the model's file and of its external data.
    pub(crate) fn paths(&self) -> Vec<PathBuf> {
        let external = self.external.lock();
        self.path()
            .into_iter()
            .chain(external.values().map(|file| file.path()))
            .map(Into::into)
            .collect()
    }

    /// The hash of each file. The model's own is `model.onnx` whatever its name, and the others are `data/LOCATION`.
    pub(crate) fn hashes(&self) -> Result<BTreeMap<String, Hash>> {
        let main = match &self.main {
            Bytes::File(file) => file.hash()?,
            Bytes::Memory(bytes) => Hasher::default().bytes(bytes).finish(),
        };
        let mut hashes = BTreeMap::from([("model.onnx".into(), main)]);
        for (location, file) in self.external.lock().iter() {
            hashes.insert(format!("data/{location}"), file.hash()?);
        }
        Ok(hashes)
    }
}
