//! Safetensors files. A tensor is read when a device packs it, and the host keeps no copy.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use isobit_core::{Constant, DType, Error, Result, Tensor, TensorType, ensure};
use safetensors::tensor::Metadata;
use serde::Deserialize;

use crate::folder::{self, Folder, invalid, refuse_lfs_stub, unreadable};

/// The format's own limit.
const MAX_HEADER: u64 = 100_000_000;

/// Where an architecture gets its tensors.
pub(crate) trait Weights: Send + Sync {
    fn get(&self, name: &str, shape: &[usize]) -> Result<Constant>;
}

#[derive(Deserialize)]
pub(crate) struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Index {
    pub(crate) fn read(folder: &Folder) -> Result<Self> {
        let index: Self = folder.json(folder::WEIGHTS_INDEX)?;
        let is_plain_name =
            |file: &&str| Path::new(file).file_name().is_some_and(|name| name == *file);
        let outside = index.shards().into_iter().find(|file| !is_plain_name(file));
        match outside {
            Some(file) => Err(invalid(
                &folder.path(folder::WEIGHTS_INDEX),
                format!("`{file}` is outside the folder"),
            )),
            None => Ok(index),
        }
    }

    pub(crate) fn shards(&self) -> BTreeSet<&str> {
        self.weight_map.values().map(String::as_str).collect()
    }
}

pub(crate) enum Safetensors {
    Single(Arc<Shard>),
    /// The index's path, and each tensor's shard.
    Sharded(PathBuf, BTreeMap<String, Arc<Shard>>),
}

impl Safetensors {
    pub(crate) fn open(folder: &Folder) -> Result<Self> {
        if !folder.has(folder::WEIGHTS) && folder.has(folder::WEIGHTS_INDEX) {
            let index = Index::read(folder)?;
            let open = |file| Ok((file, Shard::open(folder.path(file))?));
            let shards =
                index.shards().into_iter().map(open).collect::<Result<BTreeMap<_, _>>>()?;
            let tensors = index
                .weight_map
                .iter()
                .map(|(name, file)| (name.clone(), shards[file.as_str()].clone()));
            return Ok(Self::Sharded(folder.path(folder::WEIGHTS_INDEX), tensors.collect()));
        }
        let pickle = ["pytorch_model.bin", "pytorch_model.bin.index.json"]
            .into_iter()
            .find(|file| folder.has(file));
        match pickle.filter(|_| !folder.has(folder::WEIGHTS)) {
            Some(file) => Err(invalid(&folder.path(file), PICKLE)),
            None => Shard::open(folder.path(folder::WEIGHTS)).map(Self::Single),
        }
    }
}

const PICKLE: &str =
    "the weights are pickled, and loading those can run code; convert them to safetensors";

impl Weights for Safetensors {
    fn get(&self, name: &str, shape: &[usize]) -> Result<Constant> {
        let shard = match self {
            Self::Single(shard) => shard,
            Self::Sharded(index, tensors) => tensors
                .get(name)
                .ok_or_else(|| invalid(index, format!("there is no tensor `{name}`")))?,
        };
        let checked = shard.constant(name).and_then(|constant| {
            let (dtype, found) = (constant.ty().dtype(), constant.ty().shape());
            ensure!(
                found == shape,
                "`{name}` has shape {found:?}, but {} implies {shape:?}",
                folder::CONFIG
            );
            if dtype == DType::I32 { Err(unsupported(name, "I32")) } else { Ok(constant) }
        });
        checked.map_err(|error| error.about(shard.path.display()))
    }
}

pub(crate) struct Shard {
    path: PathBuf,
    /// Kept open, so that replacing the file does not change a loaded model.
    file: Mutex<File>,
    header: Metadata,
    data_start: u64,
}

impl Shard {
    pub(crate) fn open(path: PathBuf) -> Result<Arc<Self>> {
        let failed = |error| unreadable(&path, &error);
        let mut file = File::open(&path).map_err(failed)?;
        let size = file.metadata().map_err(failed)?.len();
        let cut_off = |needed: u64| {
            invalid(
                &path,
                format!("is cut off at {size} of at least {needed} bytes; download it again"),
            )
        };

        let mut start = Vec::new();
        file.by_ref().take(32).read_to_end(&mut start).map_err(failed)?;
        refuse_lfs_stub(&path, &start)?;
        let header_len = u64::from_le_bytes(*start.first_chunk().ok_or_else(|| cut_off(8))?);
        if header_len > MAX_HEADER {
            let is_pickle = start.starts_with(b"PK") || start[0] == 0x80;
            return Err(invalid(
                &path,
                if is_pickle { PICKLE } else { "is not a safetensors file; download it again" },
            ));
        }
        let data_start = 8 + header_len;
        if size < data_start {
            return Err(cut_off(data_start));
        }

        let mut header = vec![0; header_len as usize];
        file.seek(SeekFrom::Start(8)).and_then(|_| file.read_exact(&mut header)).map_err(failed)?;
        let header: Metadata = serde_json::from_slice(&header).map_err(|error| {
            invalid(&path, format!("the header is damaged ({error}); download it again"))
        })?;
        let needed = data_start.saturating_add(header.data_len() as u64);
        if size < needed {
            return Err(cut_off(needed));
        }
        Ok(Arc::new(Self { path, file: Mutex::new(file), header, data_start }))
    }

    pub(crate) fn metadata(&self, key: &str) -> Option<&str> {
        Some(self.header.metadata().as_ref()?.get(key)?)
    }

    pub(crate) fn tensor(self: &Arc<Self>, name: &str) -> Result<Tensor> {
        self.constant(name).map_err(|error| error.about(self.path.display()))?.load()
    }

    fn constant(self: &Arc<Self>, name: &str) -> Result<Constant> {
        let info = self
            .header
            .info(name)
            .ok_or_else(|| Error::invalid(format!("there is no tensor `{name}`")))?;
        let dtype = match info.dtype {
            safetensors::Dtype::F32 => DType::F32,
            safetensors::Dtype::F16 => DType::F16,
            safetensors::Dtype::BF16 => DType::BF16,
            safetensors::Dtype::I32 => DType::I32,
            other => return Err(unsupported(name, other)),
        };
        let (shard, ty, offset) = (
            self.clone(),
            TensorType::new(dtype, &info.shape[..])?,
            self.data_start + info.data_offsets.0 as u64,
        );
        Ok(Constant::lazy(ty.clone(), move || {
            Tensor::filled_by(ty.clone(), |bytes| {
                let mut file = shard.file.lock().unwrap_or_else(PoisonError::into_inner);
                let read = file.seek(SeekFrom::Start(offset)).and_then(|_| file.read_exact(bytes));
                read.map_err(|error| Error::io(&shard.path, error))
            })
        }))
    }
}

fn unsupported(name: &str, dtype: impl std::fmt::Display) -> Error {
    Error::unsupported(format!("`{name}` is {dtype}; F32, F16 and BF16 are supported"))
}
