//! Where a model came from, and the hash of each of its files. Receipts and checkpoints store this.

use std::collections::BTreeMap;
use std::path::Path;

use isobit_core::{Error, Result};
use isobit_formats::folder;
use serde::{Deserialize, Serialize};

use crate::graph_decoder::DEFAULT_CONTEXT;
use crate::load::{Assets, ModelSource};
use crate::parameters::Parameters;
use crate::{Model, ModelOptions};

/// The first release did not read these files, so its receipts do not list them. They cannot change a logit.
const ONCE_UNREAD: [&str; 3] =
    [folder::SPECIAL_TOKENS, folder::ADDED_TOKENS, folder::TOOL_TEMPLATE];

/// The identity of a model's files. The field names are part of the receipt and checkpoint formats.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelFiles {
    /// The path or the hub id that the model was loaded by.
    pub name: String,
    /// For a hub model, its commit.
    pub revision: Option<String>,
    /// The BLAKE3 hash of each file. A seeded model has none.
    files: BTreeMap<String, String>,
}

impl ModelFiles {
    /// The files of a loaded model. A trainable model has none, which is an error.
    pub fn of(model: &Model) -> Result<Self> {
        Self::new(&model.network().parameters, model.assets())
    }

    /// The files of a model that is named as for [`Model::load`]. This needs no device.
    pub fn read(model: &Path, options: &ModelOptions) -> Result<Self> {
        let (network, assets) =
            ModelSource::open(model, options)?.into_network(options, DEFAULT_CONTEXT)?;
        Self::new(&network.parameters, &*assets.read()?)
    }

    fn new(parameters: &Parameters, assets: &Assets) -> Result<Self> {
        if let Parameters::Trainable { .. } = parameters {
            return Err(Error::unsupported(
                "a trainable model has no files for a receipt to name; save it and load that",
            ));
        }
        let mut files = BTreeMap::new();
        for (name, hash) in &assets.document_hashes {
            files.insert(name.clone(), hash.to_string());
        }
        for (name, file) in parameters.files() {
            files.insert(name, file.hash()?.to_string());
        }
        let origin = assets.origin.clone();
        Ok(Self { name: origin.name, revision: origin.revision, files })
    }

    /// A sentence on how `found` differs from these recorded files, if it does. A model with files may have any name.
    pub fn difference(&self, found: &Self) -> Option<String> {
        if self.files.is_empty() || found.files.is_empty() {
            return (self != found)
                .then(|| format!("the model is {}, not the receipt's {}", found.name, self.name));
        }
        let is_gguf = |model: &Self| model.files.contains_key("model.gguf");
        if is_gguf(self) != is_gguf(found) {
            return Some(
                "of the model and the receipt's, one is a GGUF file and the other a folder".into(),
            );
        }
        for (file, recorded) in &self.files {
            match found.files.get(file) {
                None => return Some(format!("the model has no {file}")),
                Some(hash) if hash != recorded => {
                    return Some(format!(
                        "the model's {file} has hash {hash}, not the receipt's {recorded}"
                    ));
                }
                Some(_) => {}
            }
        }
        let is_new = |file: &&String| {
            !self.files.contains_key(*file) && !ONCE_UNREAD.contains(&file.as_str())
        };
        let file = found.files.keys().find(is_new)?;
        Some(format!("the model has a {file}, which the receipt's did not"))
    }
}
