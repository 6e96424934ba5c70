//! An adapter's files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use isobit_core::{DType, Error, Hash, Result};
use isobit_formats::DataFile;
use isobit_formats::folder::{self, Documents, Folder};
use isobit_formats::safetensors::{PICKLE_REFUSAL, SafetensorsFile};

use super::config::AdapterConfig;
use super::{AdapterWeights, BASE_METADATA, LinearLayers, LowRank, PEFT_PREFIX, matrices};

/// An adapter that has been found, and not yet matched with a model.
#[derive(Clone)]
pub struct AdapterSource {
    path: PathBuf,
    /// `adapter_config.json`, and any files that replace the base model's.
    pub(super) documents: Documents,
    pub(super) config: Arc<AdapterConfig>,
    file: Arc<SafetensorsFile>,
    /// `None` in a checkpoint, whose tensors have no prefix and lie among others.
    pub(super) origin: Option<(String, BTreeMap<String, Hash>)>,
}

impl AdapterSource {
    /// Opens a folder that PEFT or [`Model::save`](crate::Model::save) wrote.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        folder::expect_adapter(path)?;
        let folder = Folder::at(path);
        let mut documents = folder.documents()?;
        let mut hashes = folder.hashes()?;
        // Some trainers leave the base model's config here, which PEFT does not read.
        documents.remove(folder::CONFIG);
        hashes.retain(|name, _| documents.contains_key(name));
        documents.insert(folder::ADAPTER_CONFIG.into(), folder.text(folder::ADAPTER_CONFIG)?);
        hashes.insert(folder::ADAPTER_CONFIG.into(), folder.hash(folder::ADAPTER_CONFIG)?);

        if !folder.has(folder::ADAPTER_WEIGHTS) && folder.has("adapter_model.bin") {
            return Err(Error::bad_file(&folder.path("adapter_model.bin"), PICKLE_REFUSAL));
        }
        let file =
            SafetensorsFile::new(DataFile::open(&folder.path(folder::ADAPTER_WEIGHTS))?, None)?;
        let origin = Some((path.to_string_lossy().into(), hashes));
        let config = read_config(path, &documents)?;
        Ok(Self { path: path.into(), documents, config, file: Arc::new(file), origin })
    }

    /// The adapter in a checkpoint.
    pub fn stored(documents: Documents, file: Arc<SafetensorsFile>) -> Result<Self> {
        let path = PathBuf::from(file.data_file().path());
        let config = read_config(&path, &documents)?;
        Ok(Self { path, documents, config, file, origin: None })
    }

    pub(super) fn config_path(&self) -> PathBuf {
        self.path.join(folder::ADAPTER_CONFIG)
    }

    /// The name of the model that the adapter says it is for.
    pub(crate) fn base_name(&self) -> Result<String> {
        self.config
            .base
            .clone()
            .ok_or_else(|| Error::bad_file(&self.path, "the adapter does not name its base model"))
    }

    /// The hash of the weights that the adapter was trained on, if isobit saved it from a model at a path.
    pub(crate) fn base_hash(&self) -> Option<&str> {
        self.file.metadata(BASE_METADATA)
    }

    pub(crate) fn has_tokenizer(&self) -> bool {
        [folder::TOKENIZER, folder::VOCAB].iter().any(|&name| self.documents.contains_key(name))
    }

    /// The base model's documents with the adapter's own in their place, if it has any. An adapter is often trained with
    /// another chat template or end token, and trainers save those beside it.
    pub(crate) fn overlay(&self, base: &Folder) -> Result<Option<Folder>> {
        let mut own = self.documents.clone();
        own.remove(folder::ADAPTER_CONFIG);
        if own.is_empty() {
            return Ok(None);
        }
        let mut documents = base.documents()?;
        let mut replaced = Vec::new();
        if self.has_tokenizer() {
            replaced.extend([folder::TOKENIZER, folder::VOCAB, folder::MERGES]);
        }
        if own.contains_key(folder::TOKENIZER_CONFIG) {
            replaced.extend([folder::SPECIAL_TOKENS, folder::ADDED_TOKENS]);
            replaced.extend([folder::CHAT_TEMPLATE, folder::TOOL_TEMPLATE]);
        }
        documents.retain(|name, _| !replaced.contains(&name.as_str()));
        documents.extend(own);
        Ok(Some(Folder::in_memory(&self.path, documents)))
    }

    pub(super) fn weights(
        &self,
        layers: &BTreeMap<String, LowRank>,
        linears: &LinearLayers,
    ) -> Result<AdapterWeights> {
        let path = self.file.data_file().path();
        let prefix = if self.origin.is_some() { PEFT_PREFIX } else { "" };
        let mut unused = BTreeSet::from_iter(self.file.names());
        let mut weights =
            AdapterWeights { file: Some(self.file.data_file().clone()), ..Default::default() };
        for (layer, &LowRank { rank, .. }) in layers {
            for (name, shape) in matrices(layer, rank, linears) {
                let stored = format!("{prefix}{name}");
                if !unused.remove(&stored) {
                    let problem =
                        format!("there is no tensor `{stored}`; is the adapter for another model?");
                    return Err(Error::bad_file(path, problem));
                }
                let constant = self.file.constant(&stored)?;
                let ty = constant.ty();
                if ty.shape() != shape || ty.dtype().widened() != DType::F32 {
                    let problem = format!(
                        "`{stored}` is {ty}, but this model and rank {rank} need floats of {shape:?}; is the adapter \
                         for another model?"
                    );
                    return Err(Error::bad_file(path, problem));
                }
                weights.constants.insert(name, constant);
            }
        }
        if let Some(name) = unused.first().filter(|_| self.origin.is_some()) {
            let problem = format!(
                "`{name}` is no part of a linear layer that `target_modules` names in this model's blocks; for an \
                 adapter that also changes the embedding or the head, use PEFT's `merge_and_unload`"
            );
            return Err(Error::unsupported(problem).in_file(path));
        }
        Ok(weights)
    }
}

fn read_config(path: &Path, documents: &Documents) -> Result<Arc<AdapterConfig>> {
    let folder = Folder::in_memory(path, documents.clone());
    AdapterConfig::parse(&folder.json(folder::ADAPTER_CONFIG)?)
        .map(Arc::new)
        .map_err(|error| error.in_file(&folder.path(folder::ADAPTER_CONFIG)))
}
