//! Where a model came from, and the hash of each of its files. Receipts and checkpoints store this.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use isobit_core::{Error, Hash, Hasher, Result};
use isobit_formats::folder;
use isobit_formats::output::is_same;
use serde::{Deserialize, Serialize};

use crate::graph_decoder::DEFAULT_CONTEXT;
use crate::load::{Assets, ModelSource};
use crate::network::Network;
use crate::parameters::Parameters;
use crate::{Model, ModelOptions, random};

/// The first release did not read these files, so its receipts do not list them. They cannot change a logit.
const ONCE_UNREAD: [&str; 3] =
    [folder::SPECIAL_TOKENS, folder::ADDED_TOKENS, folder::TOOL_TEMPLATE];

/// Where a model's files were found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OriginKind {
    /// The hub's cache, at a commit.
    Hub,
    /// A folder or a GGUF file, whose name says nothing of what it holds.
    Path,
    /// A `random:` model, which has no files.
    Seeded,
}

impl OriginKind {
    /// The name in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Hub => "hub",
            Self::Path => "path",
            Self::Seeded => "seeded",
        }
    }
}

/// The identity of a model's files. The field names are part of the receipt and checkpoint formats.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelFiles {
    /// The path or the hub id that the model was loaded by.
    pub name: String,
    /// For a hub model, its commit.
    pub revision: Option<String>,
    /// The BLAKE3 hash of each file. A seeded model has none.
    pub files: BTreeMap<String, String>,
    /// The LoRA adapter that was applied to it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adapter: Option<AdapterFiles>,
}

/// The identity of an adapter's files.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AdapterFiles {
    /// The path of its folder.
    pub name: String,
    /// The BLAKE3 hash of each file.
    pub files: BTreeMap<String, String>,
}

impl ModelFiles {
    /// The files of a loaded model. A trainable model has none, which is an error.
    pub fn of(model: &Model) -> Result<Self> {
        Self::new(model.network(), model.assets())
    }

    /// The files of a model without its adapter, which may be trainable.
    pub fn of_base(model: &Model) -> Result<Self> {
        Self::without_adapter(&model.network().parameters, model.assets())
    }

    /// The files of a model that is named as for [`Model::load`]. This needs no device.
    pub fn read(model: &Path, options: &ModelOptions) -> Result<Self> {
        let (network, assets) =
            ModelSource::open(model, options)?.into_network(options, DEFAULT_CONTEXT)?;
        Self::new(&network, &*assets.read()?)
    }

    fn new(network: &Network, assets: &Assets) -> Result<Self> {
        let mut files = Self::without_adapter(&network.parameters, assets)?;
        if let Some(adapter) = &network.adapter {
            let (name, documents) = adapter.origin.as_ref().ok_or_else(no_files)?;
            let hashes = hash_files(documents, &adapter.parameters)?;
            files.adapter = Some(AdapterFiles { name: name.clone(), files: hashes });
        }
        Ok(files)
    }

    fn without_adapter(parameters: &Parameters, assets: &Assets) -> Result<Self> {
        if let Parameters::Trainable { .. } = parameters {
            return Err(no_files());
        }
        let files = hash_files(&assets.document_hashes, parameters)?;
        let origin = assets.origin.clone();
        Ok(Self { name: origin.name, revision: origin.revision, files, adapter: None })
    }

    /// Where the files were found.
    pub fn origin(&self) -> OriginKind {
        if self.revision.is_some() {
            OriginKind::Hub
        } else if self.files.is_empty() && self.name.starts_with(random::PREFIX) {
            OriginKind::Seeded
        } else {
            OriginKind::Path
        }
    }

    /// Puts `alias` in place of the path of the model, or of its adapter, whose base is then `ALIAS-base`.
    pub fn hide_paths(&mut self, alias: &str) {
        if self.origin() == OriginKind::Path {
            self.name = if self.adapter.is_some() { format!("{alias}-base") } else { alias.into() };
        }
        if let Some(adapter) = &mut self.adapter {
            adapter.name = alias.into();
        }
    }

    /// The name that loads a model from the same place, and from no place of another kind.
    pub fn unambiguous_name(&self) -> String {
        match &self.revision {
            Some(commit) => isobit_hub::hub_name(&self.name, commit),
            None if self.origin() == OriginKind::Seeded => self.name.clone(),
            None => isobit_hub::path_name(&self.name),
        }
    }

    /// The name that loads the model that `file` recorded. A relative path may have been given from another folder.
    pub fn locate(&self, file: &Path, options: &ModelOptions) -> PathBuf {
        let name = PathBuf::from(self.unambiguous_name());
        let mut places =
            if self.origin() == OriginKind::Path { places_of(&name, file) } else { Vec::new() };
        if places.len() > 1 {
            let options = options.clone().stored_adapter(None);
            places.retain(|place| {
                Self::read(place, &options)
                    .is_ok_and(|found| self.base_difference(&found, false).is_none())
            });
        }
        places.into_iter().next().unwrap_or(name)
    }

    /// Whether both have one name and one commit.
    pub fn is_from_same_place(&self, other: &Self) -> bool {
        self.name == other.name && self.revision == other.revision
    }

    /// The files of `found` that this does not list.
    pub fn unlisted<'a>(&self, found: &'a Self) -> Vec<&'a str> {
        found
            .files
            .keys()
            .map(String::as_str)
            .filter(|&file| !self.files.contains_key(file))
            .collect()
    }

    /// A sentence on how `found` differs from these recorded files, if it does. A model with files may have any name.
    /// If the first release may have made the record, the model may also have files which that release did not read.
    pub fn difference(&self, found: &Self, may_be_from_first_release: bool) -> Option<String> {
        self.base_difference(found, may_be_from_first_release)
            .or_else(|| self.adapter_difference(found))
    }

    fn adapter_difference(&self, found: &Self) -> Option<String> {
        match (&self.adapter, &found.adapter) {
            (None, None) => None,
            (None, Some(_)) => Some("the model has an adapter, and the receipt's did not".into()),
            (Some(_), None) => {
                Some("the receipt's model had an adapter, and this one has none; --lora-adapter gives it one".into())
            }
            (Some(recorded), Some(found)) => {
                let mut names = recorded.files.keys().chain(found.files.keys());
                let name = names.find(|&name| recorded.files.get(name) != found.files.get(name))?;
                Some(format!("the adapter differs from the receipt's in {name:?}"))
            }
        }
    }

    /// [`Self::difference`], whatever their adapters.
    pub fn base_difference(&self, found: &Self, may_be_from_first_release: bool) -> Option<String> {
        if self.files.is_empty() != found.files.is_empty() {
            return Some(
                "of the model and the receipt's, one is seeded and the other has files".into(),
            );
        }
        if self.files.is_empty() && !self.is_from_same_place(found) {
            return Some(format!(
                "the model is {:?}, not the receipt's {:?}",
                found.name, self.name
            ));
        }
        let is_gguf = |model: &Self| model.files.contains_key("model.gguf");
        if is_gguf(self) != is_gguf(found) {
            return Some(
                "of the model and the receipt's, one is a GGUF file and the other a folder".into(),
            );
        }
        for (file, recorded) in &self.files {
            match found.files.get(file) {
                None => return Some(format!("the model has no {file:?}")),
                Some(hash) if hash != recorded => {
                    return Some(format!(
                        "the model's {file} has hash {hash}, not the receipt's {recorded:?}"
                    ));
                }
                Some(_) => {}
            }
        }
        let is_excused = |file: &&str| may_be_from_first_release && ONCE_UNREAD.contains(file);
        let file = self.unlisted(found).into_iter().find(|file| !is_excused(file))?;
        Some(format!("the model has a {file}, which the receipt's did not"))
    }
}

/// What exists at a path, from the working folder and then from each folder above `file`, which recorded that path.
pub(crate) fn places_of(path: &Path, file: &Path) -> Vec<PathBuf> {
    let file = std::path::absolute(file).unwrap_or_default();
    let mut places: Vec<PathBuf> = Vec::new();
    for place in
        [path.into()].into_iter().chain(file.ancestors().skip(1).map(|folder| folder.join(path)))
    {
        if place.exists() && !places.iter().any(|known| is_same(known, &place)) {
            places.push(place);
        }
    }
    places
}

/// One hash for the weights among a model's `files`.
pub(crate) fn weights_hash(files: &BTreeMap<String, String>) -> String {
    let mut hasher = Hasher::default();
    for (name, hash) in files {
        if !folder::DOCUMENTS.contains(&name.as_str()) && name != folder::WEIGHTS_INDEX {
            hasher.text(hash);
        }
    }
    hasher.finish().to_string()
}

fn no_files() -> Error {
    Error::unsupported(
        "a trainable model has no files for a receipt to name; save it and load that",
    )
}

fn hash_files(
    documents: &BTreeMap<String, Hash>,
    parameters: &Parameters,
) -> Result<BTreeMap<String, String>> {
    let mut files = BTreeMap::new();
    for (name, hash) in documents {
        files.insert(name.clone(), hash.to_string());
    }
    for (name, file) in parameters.files() {
        files.insert(name, file.hash()?.to_string());
    }
    Ok(files)
}
