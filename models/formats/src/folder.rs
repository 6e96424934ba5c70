//! A Hugging Face model folder: the names of its files, and reading them with errors that give the remedy.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use isobit_core::{Error, Hash, Hasher, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::{ConfigMap, DataFile};

/// The architecture and its sizes.
pub const CONFIG: &str = "config.json";
/// The defaults of generation, of which only the stop tokens are read.
pub const GENERATION_CONFIG: &str = "generation_config.json";
/// The whole tokenizer, as the `tokenizers` library saves it.
pub const TOKENIZER: &str = "tokenizer.json";
/// What `transformers` adds to the tokenizer.
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
/// The default chat template.
pub const CHAT_TEMPLATE: &str = "chat_template.jinja";
/// The folder of the other chat templates.
pub const MORE_TEMPLATES: &str = "additional_chat_templates";
/// The template for chats with tools.
pub const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
/// The older home of `bos_token` and the like.
pub const SPECIAL_TOKENS: &str = "special_tokens_map.json";
/// The older home of the added tokens.
pub const ADDED_TOKENS: &str = "added_tokens.json";
/// A BPE vocabulary, where there is no [`TOKENIZER`].
pub const VOCAB: &str = "vocab.json";
/// The merges that go with [`VOCAB`].
pub const MERGES: &str = "merges.txt";
/// A SentencePiece model, which is not read.
pub const SENTENCEPIECE: &str = "tokenizer.model";
/// The mark of a PEFT adapter.
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
/// The tensors of a PEFT adapter.
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
/// The weights, if they are in one file.
pub const WEIGHTS: &str = "model.safetensors";
/// The [index](ShardIndex) of weights that are in several files.
pub const WEIGHTS_INDEX: &str = "model.safetensors.index.json";
/// The [modules](SentenceModule) of a sentence-transformers model.
pub const MODULES: &str = "modules.json";
/// The settings of its transformer, such as the most tokens.
pub const SENTENCE_BERT_CONFIG: &str = "sentence_bert_config.json";
/// Its prompts.
pub const SENTENCE_CONFIG: &str = "config_sentence_transformers.json";
/// The checkpoint in the output folder of a training run.
pub const CHECKPOINT: &str = "checkpoint.isobit";

/// The checkpoint that a path means: itself, or the last one in a run's folder.
pub fn checkpoint_at(path: &Path) -> PathBuf {
    if path.is_dir() { path.join(CHECKPOINT) } else { path.into() }
}

/// The name under which a run keeps the checkpoint of a step.
pub fn kept_checkpoint_name(step: usize) -> String {
    format!("checkpoint-{step}.isobit")
}

/// The step that a path's name gives, if that is the [name of a kept checkpoint](kept_checkpoint_name).
pub fn kept_checkpoint_step(path: &Path) -> Option<usize> {
    let name = path.file_name()?.to_str()?;
    let step = name.strip_prefix("checkpoint-")?.strip_suffix(".isobit")?.parse().ok()?;
    // A sign or leading zeros would parse too.
    (name == kept_checkpoint_name(step)).then_some(step)
}

/// The text files that go with the weights.
#[rustfmt::skip]
pub const DOCUMENTS: [&str; 10] = [
    CONFIG, GENERATION_CONFIG, TOKENIZER, VOCAB, MERGES, TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS,
    CHAT_TEMPLATE, TOOL_TEMPLATE,
];

/// The limit on each of [`DOCUMENTS`]. The largest tokenizers take about 35 MB.
pub const MAX_DOCUMENT_BYTES: u64 = 256 << 20;

/// What [`CONFIG`] holds while the other files are replaced. It is not JSON, so no program loads the folder.
pub const UNFINISHED: &str =
    "Saving this model was cut short, so the folder may hold parts of two models. Save it again.\n";

/// The text of each of [`DOCUMENTS`] that a model has, by name.
pub type Documents = BTreeMap<String, String>;

/// A model's folder, on the disk or in memory.
pub struct Folder {
    root: PathBuf,
    /// If present, these stand for all the files, and the disk is not read.
    in_memory: Option<Documents>,
}

impl Folder {
    /// A folder on the disk.
    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into(), in_memory: None }
    }

    /// Documents that were converted from, or stored in, the file `origin`, which errors name.
    pub fn in_memory(origin: impl Into<PathBuf>, documents: Documents) -> Self {
        Self { root: origin.into(), in_memory: Some(documents) }
    }

    /// The path of one of its files.
    pub fn path(&self, file: &str) -> PathBuf {
        self.root.join(file)
    }

    /// Whether it has a file. A dangling link counts, so that it is reported and not passed over.
    pub fn has(&self, file: &str) -> bool {
        match &self.in_memory {
            Some(documents) => documents.contains_key(file),
            None => self.path(file).symlink_metadata().is_ok(),
        }
    }

    /// Whether the folder is an adapter, with no model's weights beside it.
    pub fn is_adapter(&self) -> bool {
        self.has(ADAPTER_CONFIG) && !self.has(WEIGHTS) && !self.has(WEIGHTS_INDEX)
    }

    /// Whether `transformers` ignores a document, because a newer file has the same information.
    pub fn is_superseded(&self, file: &str) -> Result<bool> {
        Ok(match file {
            SPECIAL_TOKENS | ADDED_TOKENS => {
                self.optional_json::<ConfigMap>(TOKENIZER_CONFIG)?.has("added_tokens_decoder")
            }
            VOCAB | MERGES => self.has(TOKENIZER),
            _ => false,
        })
    }

    /// The documents to keep with a copy of the model.
    pub fn documents(&self) -> Result<Documents> {
        let mut documents = Documents::new();
        for file in DOCUMENTS {
            // These repeat `tokenizer.json`, and are as large.
            let is_repeat = [VOCAB, MERGES].contains(&file) && self.has(TOKENIZER);
            if self.has(file) && !is_repeat {
                documents.insert(file.into(), self.text(file)?);
            }
        }
        Ok(documents)
    }

    /// The hash of each file on the disk, besides the weights, that a model is made from.
    pub fn hashes(&self) -> Result<BTreeMap<String, Hash>> {
        let mut hashes = BTreeMap::new();
        if self.in_memory.is_some() {
            return Ok(hashes);
        }
        let index = (!self.has(WEIGHTS)).then_some(WEIGHTS_INDEX);
        for file in DOCUMENTS.into_iter().chain(index) {
            if self.has(file) && !self.is_superseded(file)? {
                hashes.insert(file.into(), self.hash(file)?);
            }
        }
        Ok(hashes)
    }

    /// The hash of a file on the disk.
    pub fn hash(&self, file: &str) -> Result<Hash> {
        Ok(Hasher::default().bytes(&self.bytes(file)?).finish())
    }

    /// A text file, without a byte-order mark.
    pub fn text(&self, file: &str) -> Result<String> {
        let path = self.path(file);
        if let Some(documents) = &self.in_memory {
            return documents
                .get(file)
                .cloned()
                .ok_or_else(|| Error::not_found(&path, "is missing"));
        }
        crate::text::decode(self.bytes(file)?).map_err(|error| error.in_file(&path))
    }

    /// A JSON file.
    pub fn json<T: DeserializeOwned>(&self, file: &str) -> Result<T> {
        parse(&self.path(file), &self.text(file)?)
    }

    /// A JSON file, or the default if there is none.
    pub fn optional_json<T: DeserializeOwned + Default>(&self, file: &str) -> Result<T> {
        if self.has(file) { self.json(file) } else { Ok(T::default()) }
    }

    fn bytes(&self, file: &str) -> Result<Vec<u8>> {
        let file = DataFile::open(&self.path(file))?;
        if file.len() > MAX_DOCUMENT_BYTES {
            let problem =
                format!("has {} bytes, and the limit is {MAX_DOCUMENT_BYTES}", file.len());
            return Err(Error::bad_file(file.path(), problem));
        }
        let mut bytes = vec![0; file.len() as usize];
        file.read(0, &mut bytes)?;
        Ok(bytes)
    }
}

/// The contents of [`WEIGHTS_INDEX`].
#[derive(Deserialize)]
pub struct ShardIndex {
    /// The file that holds each tensor.
    pub weight_map: BTreeMap<String, String>,
}

impl ShardIndex {
    /// Reads a folder's index. A shard outside the folder is an error.
    pub fn read(folder: &Folder) -> Result<Self> {
        let index: Self = folder.json(WEIGHTS_INDEX)?;
        for file in index.shards() {
            if Path::new(file).file_name().is_none_or(|name| name != file) {
                let problem = format!("`{file}` is outside the folder");
                return Err(Error::bad_file(&folder.path(WEIGHTS_INDEX), problem));
            }
        }
        Ok(index)
    }

    /// The names of the files.
    pub fn shards(&self) -> BTreeSet<&str> {
        self.weight_map.values().map(String::as_str).collect()
    }
}

/// An entry of [`MODULES`].
#[derive(Deserialize)]
pub struct SentenceModule {
    /// Its own folder, which is empty for the model's.
    pub path: String,
    /// Its Python class.
    #[serde(rename = "type")]
    pub class: String,
}

impl SentenceModule {
    /// Reads a folder's modules. One outside the folder is an error.
    pub fn read_all(folder: &Folder) -> Result<Vec<Self>> {
        let modules: Vec<Self> = folder.json(MODULES)?;
        for Self { path, .. } in modules.iter().filter(|module| !module.path.is_empty()) {
            if Path::new(path).file_name().is_none_or(|name| name != path.as_str()) {
                return Err(Error::bad_file(
                    &folder.path(MODULES),
                    format!("{path:?} is outside the folder"),
                ));
            }
        }
        Ok(modules)
    }

    /// The file of its settings, if it has a folder of its own.
    pub fn config_file(&self) -> Option<String> {
        (!self.path.is_empty()).then(|| format!("{}/{CONFIG}", self.path))
    }
}

/// Parses the JSON text of the file at `path`.
pub fn parse<T: DeserializeOwned>(path: &Path, text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(|error| {
        let remedy = if error.is_eof() { "; it is cut off, so download it again" } else { "" };
        Error::bad_file(path, format!("{error}{remedy}")).with_source(error)
    })
}

/// An error unless a path is the folder of a PEFT adapter.
pub fn expect_adapter(path: &Path) -> Result<()> {
    let folder = Folder::at(path);
    let problem = if !path.exists() {
        "there is no such folder; `hf download ID --local-dir DIR` fetches an adapter from the hub"
    } else if !path.is_dir() {
        "is a file; name the folder that holds adapter_config.json"
    } else if !folder.has(ADAPTER_CONFIG) {
        "has no adapter_config.json, so it is no PEFT adapter"
    } else {
        return Ok(());
    };
    Err(Error::not_found(path, problem))
}

/// The error for a file that a model needs and lacks.
pub fn missing(path: &Path) -> Error {
    Error::not_found(path, "is missing; copy or download the whole model folder")
}

pub(crate) fn unreadable(path: &Path, error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::NotFound => missing(path).with_source(error),
        _ => Error::file(path, error),
    }
}

/// An error if a file that begins with `start` is a Git LFS pointer.
pub fn refuse_lfs_pointer(path: &Path, start: &[u8]) -> Result<()> {
    if start.starts_with(b"version https://git-lfs") {
        let problem = "is a Git LFS pointer, not the file itself; run `git lfs pull`";
        return Err(Error::bad_file(path, problem));
    }
    Ok(())
}

/// An error if a file that begins with `start` holds [`UNFINISHED`].
pub(crate) fn refuse_unfinished(path: &Path, start: &[u8]) -> Result<()> {
    if start.starts_with(b"Saving this model was cut short") {
        let problem = "saving this model was cut short, so the folder may hold parts of two";
        return Err(
            Error::bad_file(path, problem).with_remedy("save it again, as `train --resume` does")
        );
    }
    Ok(())
}
