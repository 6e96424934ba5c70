//! Where a network's tensors come from, and the safetensors files of a folder as one such place.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use isobit_core::{Constant, DType, Error, Result};
use isobit_formats::DataFile;
use isobit_formats::folder::{self, Folder, ShardIndex};
use isobit_formats::safetensors::{PICKLE_REFUSAL, SafetensorsFile};

const LM_HEAD: &str = "lm_head.weight";

/// A model's tensors, by their Hugging Face names.
pub(crate) trait Weights: Send + Sync {
    /// A tensor, which must have this shape. It is read only when a device packs it.
    fn get(&self, name: &str, shape: &[usize]) -> Result<Constant>;

    /// Whether `get` gives the transpose of the matrix with this name.
    fn is_transposed(&self, _name: &str) -> bool {
        false
    }

    /// Readies the tensors of a config that ties the head to `embedding`. Gives false if they have a head that
    /// differs, which `transformers` then uses.
    fn tie(&mut self, _embedding: &str) -> Result<bool> {
        Ok(true)
    }

    /// The files that hold the tensors, by the names that receipts use.
    fn files(&self) -> Vec<(String, Arc<DataFile>)> {
        Vec::new()
    }
}

pub(crate) struct SafetensorsWeights {
    /// The file that holds each tensor.
    tensors: BTreeMap<String, Arc<SafetensorsFile>>,
    /// The only file, or the index of several.
    path: PathBuf,
    /// The name of the embedding, if it is stored only as the head that it is tied to.
    stored_as_head: Option<String>,
}

/// A tensor's name in its file, and that file.
type Stored<'a> = (&'a str, &'a SafetensorsFile);

impl SafetensorsWeights {
    pub(crate) fn single(file: Arc<SafetensorsFile>) -> Self {
        let tensors = file.names().into_iter().map(|name| (name, file.clone())).collect();
        Self { tensors, path: file.data_file().path().into(), stored_as_head: None }
    }

    pub(crate) fn open(folder: &Folder) -> Result<Self> {
        if !folder.has(folder::WEIGHTS) {
            if folder.has(folder::WEIGHTS_INDEX) {
                return Self::open_shards(folder);
            }
            for pickle in ["pytorch_model.bin", "pytorch_model.bin.index.json"] {
                if folder.has(pickle) {
                    return Err(Error::bad_file(&folder.path(pickle), PICKLE_REFUSAL));
                }
            }
        }
        Ok(Self::single(open_file(&folder.path(folder::WEIGHTS))?))
    }

    fn open_shards(folder: &Folder) -> Result<Self> {
        let index = ShardIndex::read(folder)?;
        let mut shards = BTreeMap::new();
        for shard in index.shards() {
            shards.insert(shard, open_file(&folder.path(shard))?);
        }
        let tensors = index
            .weight_map
            .iter()
            .map(|(name, shard)| (name.clone(), shards[shard.as_str()].clone()));
        let path = folder.path(folder::WEIGHTS_INDEX);
        Ok(Self { tensors: tensors.collect(), path, stored_as_head: None })
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    fn find<'a>(&'a self, name: &'a str) -> Option<Stored<'a>> {
        let name = if self.stored_as_head.as_deref() == Some(name) { LM_HEAD } else { name };
        // A model that was saved without its head has no prefix on its names.
        let unprefixed = name.strip_prefix("model.").or(name.strip_prefix("transformer."));
        [name]
            .into_iter()
            .chain(unprefixed)
            .find_map(|name| Some((name, &**self.tensors.get(name)?)))
    }
}

impl Weights for SafetensorsWeights {
    fn get(&self, name: &str, shape: &[usize]) -> Result<Constant> {
        let Some((name, file)) = self.find(name) else {
            return Err(Error::bad_file(&self.path, format!("there is no tensor `{name}`")));
        };
        let path = file.data_file().path();
        let constant = file.constant(name)?;
        let found = constant.ty().shape();
        if found != shape {
            let problem =
                format!("`{name}` has shape {found:?}, but {} implies {shape:?}", folder::CONFIG);
            return Err(Error::bad_file(path, problem));
        }
        let dtype = constant.ty().dtype();
        if dtype.widened() != DType::F32 {
            let dtype = dtype.name().to_uppercase();
            let problem = format!("`{name}` is {dtype}; F32, F16 and BF16 are supported");
            return Err(Error::unsupported(problem).in_file(path));
        }
        Ok(constant)
    }

    fn tie(&mut self, embedding: &str) -> Result<bool> {
        let embedding = format!("{embedding}.weight");
        match (self.find(&embedding), self.find(LM_HEAD)) {
            (Some(embedding), Some(head)) => return are_equal(embedding, head),
            (None, Some(_)) => self.stored_as_head = Some(embedding),
            (_, None) => {}
        }
        Ok(true)
    }

    fn files(&self) -> Vec<(String, Arc<DataFile>)> {
        let mut files = BTreeMap::new();
        for file in self.tensors.values().map(|file| file.data_file()) {
            let name = file.path().file_name().unwrap_or_default();
            files.insert(name.to_string_lossy().into_owned(), file.clone());
        }
        files.into_iter().collect()
    }
}

fn open_file(path: &Path) -> Result<Arc<SafetensorsFile>> {
    Ok(Arc::new(SafetensorsFile::new(DataFile::open(path)?, None)?))
}

/// Whether two tensors have the same values, in whatever types. They are large, so they are read a chunk at a time.
fn are_equal((a_name, a_file): Stored<'_>, (b_name, b_file): Stored<'_>) -> Result<bool> {
    const CHUNK: usize = 1 << 18;
    let ty = a_file.constant(a_name)?.ty().clone();
    if ty.shape() != b_file.constant(b_name)?.ty().shape() {
        return Ok(false);
    }
    for start in (0..ty.len()).step_by(CHUNK) {
        let len = CHUNK.min(ty.len() - start);
        let a = a_file.elements(a_name, start, len)?;
        let b = b_file.elements(b_name, start, len)?;
        if a != b && a.to_dtype(DType::F32)? != b.to_dtype(DType::F32)? {
            return Ok(false);
        }
    }
    Ok(true)
}
