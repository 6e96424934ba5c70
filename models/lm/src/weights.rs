//! Safetensors files. A tensor is read when a device packs it, and the host keeps no copy.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use isobit_core::{Constant, DType, Error, Result, Tensor, TensorType, ensure};
use safetensors::tensor::Metadata;
use serde::Deserialize;

use crate::data_file::DataFile;
use crate::folder::{self, Folder, invalid};

/// The format's own limit.
const MAX_HEADER: u64 = 100_000_000;

/// Where an architecture gets its tensors.
pub(crate) trait Weights: Send + Sync {
    fn get(&self, name: &str, shape: &[usize]) -> Result<Constant>;

    /// Whether `get` gives the transpose of the matrix with this name.
    fn is_turned(&self, _name: &str) -> bool {
        false
    }

    /// Readies the tensors of a config that ties the head to `embedding`. Gives false if they have a head that
    /// differs, which `transformers` then uses.
    fn tie(&mut self, _embedding: &str) -> Result<bool> {
        Ok(true)
    }

    /// The files that hold them, by the names that receipts use.
    fn files(&self) -> Vec<(String, Arc<DataFile>)> {
        Vec::new()
    }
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

const HEAD: &str = "lm_head.weight";

pub(crate) struct Safetensors {
    layout: Layout,
    /// The name of the embedding, if it is stored only as the head that it is tied to.
    stored_as_head: Option<String>,
}

enum Layout {
    Single(Arc<Shard>),
    /// The index's path, and each tensor's shard.
    Sharded(PathBuf, BTreeMap<String, Arc<Shard>>),
}

impl Safetensors {
    pub(crate) fn single(file: Arc<Shard>) -> Self {
        Self { layout: Layout::Single(file), stored_as_head: None }
    }

    /// A tensor's name in the files, and its file.
    fn find<'a>(&self, name: &'a str) -> Option<(&'a str, &Shard)> {
        let name = if self.stored_as_head.as_deref() == Some(name) { HEAD } else { name };
        // A model that was saved without its head has no prefix on its names.
        let short = name.strip_prefix("model.").or(name.strip_prefix("transformer."));
        [name].into_iter().chain(short).find_map(|name| match &self.layout {
            Layout::Single(shard) => shard.header.info(name).map(|_| (name, &**shard)),
            Layout::Sharded(_, tensors) => Some((name, tensors.get(name)?)),
        })
    }

    pub(crate) fn open(folder: &Folder) -> Result<Self> {
        if !folder.has(folder::WEIGHTS) && folder.has(folder::WEIGHTS_INDEX) {
            let index = Index::read(folder)?;
            let open = |file| Ok((file, Shard::open(&folder.path(file))?));
            let shards =
                index.shards().into_iter().map(open).collect::<Result<BTreeMap<_, _>>>()?;
            let tensors = index
                .weight_map
                .iter()
                .map(|(name, file)| (name.clone(), shards[file.as_str()].clone()));
            let layout = Layout::Sharded(folder.path(folder::WEIGHTS_INDEX), tensors.collect());
            return Ok(Self { layout, stored_as_head: None });
        }
        let pickle = ["pytorch_model.bin", "pytorch_model.bin.index.json"]
            .into_iter()
            .find(|file| folder.has(file));
        match pickle.filter(|_| !folder.has(folder::WEIGHTS)) {
            Some(file) => Err(invalid(&folder.path(file), PICKLE)),
            None => Shard::open(&folder.path(folder::WEIGHTS)).map(Self::single),
        }
    }
}

const PICKLE: &str =
    "the weights are pickled, and loading those can run code; convert them to safetensors";

impl Weights for Safetensors {
    fn files(&self) -> Vec<(String, Arc<DataFile>)> {
        let shards: Vec<&Arc<Shard>> = match &self.layout {
            Layout::Single(shard) => vec![shard],
            Layout::Sharded(_, tensors) => tensors.values().collect(),
        };
        let name =
            |file: &DataFile| file.path().file_name().unwrap_or_default().to_string_lossy().into();
        shards.into_iter().map(|shard| (name(&shard.file), shard.file.clone())).collect()
    }

    fn tie(&mut self, embedding: &str) -> Result<bool> {
        let embedding = format!("{embedding}.weight");
        match (self.find(&embedding), self.find(HEAD)) {
            (Some(embedding), Some(head)) => return are_equal(embedding, head),
            (None, Some(_)) => self.stored_as_head = Some(embedding),
            (_, None) => {}
        }
        Ok(true)
    }

    fn get(&self, name: &str, shape: &[usize]) -> Result<Constant> {
        let Some((name, shard)) = self.find(name) else {
            let path = match &self.layout {
                Layout::Single(shard) => shard.file.path(),
                Layout::Sharded(index, _) => index,
            };
            return Err(invalid(path, format!("there is no tensor `{name}`")));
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
        checked.map_err(|error| error.in_file(shard.file.path()))
    }
}

/// Whether two tensors have the same values, in whatever types. They are large, so it reads a piece at a time.
fn are_equal(a: (&str, &Shard), b: (&str, &Shard)) -> Result<bool> {
    const PIECE: usize = 1 << 18;
    let locate = |(name, shard): (&str, &Shard)| {
        shard.locate(name).map_err(|error| error.in_file(shard.file.path()))
    };
    let places = [locate(a)?, locate(b)?];
    if places[0].0.shape() != places[1].0.shape() {
        return Ok(false);
    }
    let len = places[0].0.len();
    for start in (0..len).step_by(PIECE) {
        let piece = |shard: &Shard, (ty, offset): &(TensorType, u64)| {
            let part = TensorType::new(ty.dtype(), [PIECE.min(len - start)])?;
            shard.file.constant(part, offset + (start * ty.dtype().size()) as u64).load()
        };
        let [a, b] = [piece(a.1, &places[0])?, piece(b.1, &places[1])?];
        if a != b && a.to_dtype(DType::F32)? != b.to_dtype(DType::F32)? {
            return Ok(false);
        }
    }
    Ok(true)
}

pub(crate) struct Shard {
    file: Arc<DataFile>,
    header: Metadata,
    data_start: u64,
}

impl Shard {
    pub(crate) fn open(path: &Path) -> Result<Arc<Self>> {
        Self::open_with_limit(path, MAX_HEADER)
    }

    pub(crate) fn open_with_limit(path: &Path, max_header: u64) -> Result<Arc<Self>> {
        let (file, mut len) = (DataFile::open(path)?, [0; 8]);
        file.read(0, &mut len)?;
        let header_len = u64::from_le_bytes(len);
        if header_len > max_header {
            let is_pickle = len.starts_with(b"PK") || len[0] == 0x80;
            return Err(invalid(
                path,
                if is_pickle {
                    PICKLE
                } else {
                    "is not a safetensors file; download or copy it again"
                },
            ));
        }
        let data_start = 8 + header_len;
        file.expect(data_start)?;
        let mut header = vec![0; header_len as usize];
        file.read(8, &mut header)?;
        let header: Metadata = serde_json::from_slice(&header).map_err(|error| {
            invalid(path, format!("the header is damaged ({error}); download or copy it again"))
        })?;
        file.expect(data_start.saturating_add(header.data_len() as u64))?;
        Ok(Arc::new(Self { file, header, data_start }))
    }

    pub(crate) fn metadata(&self, key: &str) -> Option<&str> {
        Some(self.header.metadata().as_ref()?.get(key)?)
    }

    pub(crate) fn tensor(&self, name: &str) -> Result<Tensor> {
        self.constant(name).map_err(|error| error.in_file(self.file.path()))?.load()
    }

    fn constant(&self, name: &str) -> Result<Constant> {
        let (ty, offset) = self.locate(name)?;
        Ok(self.file.constant(ty, offset))
    }

    /// A tensor's type, and its offset in the file.
    fn locate(&self, name: &str) -> Result<(TensorType, u64)> {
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
        Ok((TensorType::new(dtype, &info.shape[..])?, self.data_start + info.data_offsets.0 as u64))
    }
}

fn unsupported(name: &str, dtype: impl std::fmt::Display) -> Error {
    Error::unsupported(format!("`{name}` is {dtype}; F32, F16 and BF16 are supported"))
}
