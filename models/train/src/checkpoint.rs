//! One safetensors file with all that a run needs to go on. `docs/training.md` gives the format.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use isobit_core::{CONTRACT_VERSION, Error, Hash, Hasher, Result, Tensor, ensure};
use isobit_formats::DataFile;
use isobit_formats::Transaction;
use isobit_formats::folder::{Documents, Folder};
use isobit_formats::safetensors::SafetensorsFile;
use isobit_lm::ModelFiles;
use isobit_lm::{Model, ModelOptions, stage_finite_tensors};
use isobit_ops::optim::Optimizer;
use isobit_runtime::Device;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{History, TrainOptions, Trainer};

const FORMAT: u32 = 1;
/// The entry of the file's metadata that holds the header.
const KEY: &str = "isobit.checkpoint";
/// The history takes 69 bytes a step, so a long run passes the 100 MB that other safetensors files keep to.
const MAX_HEADER: u64 = 1 << 30;
/// The note that lists the stop tokens which the documents do not declare.
const STOPS: &str = "isobit.stop_tokens";
/// A note that says the config was read rightly, for one that the first release misread.
const REREAD: &str = "isobit.config";
const LOSSES: &str = "losses";
const DAMAGED: &str = "the checkpoint is damaged";

#[derive(Deserialize)]
struct Versions {
    format: u32,
    contract: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Header {
    format: u32,
    contract: u32,
    batch: usize,
    tokens: usize,
    custom_loss: bool,
    optimizer: Value,
    notes: BTreeMap<String, String>,
    documents: Documents,
    history: History,
    /// The trainer's hash, and that of the losses.
    hashes: [String; 2],
}

/// A saved run. It holds the model too, so it needs no other file and resumes on any exact backend.
pub struct Checkpoint {
    path: PathBuf,
    file: Arc<SafetensorsFile>,
    header: Header,
    optimizer: Optimizer,
    losses: Vec<f32>,
}

impl Checkpoint {
    /// Reads a checkpoint's settings. Its tensors are read and checked by [`Trainer::resume`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        path.metadata().map_err(|error| Error::file(path, error))?;
        let file = Arc::new(SafetensorsFile::new(DataFile::open(path)?, Some(MAX_HEADER))?);
        let entry = file
            .metadata(KEY)
            .ok_or_else(|| Error::bad_file(path, "is not an isobit checkpoint"))?;
        let damaged =
            |error: &dyn std::fmt::Display| Error::bad_file(path, format!("{DAMAGED} ({error})"));
        let (digest, text) = entry.split_once(' ').unwrap_or_default();
        if digest != digest_of(text).to_string() {
            return Err(damaged(&"its header does not match its hash"));
        }
        let Versions { format, contract } =
            serde_json::from_str(text).map_err(|error| damaged(&error))?;
        if (format, contract) != (FORMAT, CONTRACT_VERSION) {
            return Err(Error::unsupported(format!(
                "{}: it has format {format} and contract {contract}, but this isobit knows format {FORMAT} and \
                 contract {CONTRACT_VERSION}; use a newer one",
                path.display()
            )));
        }
        let header: Header = serde_json::from_str(text).map_err(|error| damaged(&error))?;
        let optimizer =
            Optimizer::from_json(&header.optimizer.to_string()).map_err(|error| damaged(&error))?;
        let losses = file.tensor(LOSSES)?;
        if losses.hash().to_string() != header.hashes[1] {
            return Err(damaged(&"its losses do not match their hash"));
        }
        Ok(Self { path: path.into(), losses: losses.values()?.to_vec(), file, header, optimizer })
    }

    /// The loss of each step that it has taken.
    pub fn losses(&self) -> &[f32] {
        &self.losses
    }

    /// The run's options. A custom loss is code, so it must be given again.
    pub fn options(&self) -> TrainOptions {
        TrainOptions::new()
            .batch(self.header.batch)
            .tokens(self.header.tokens)
            .optimizer(self.optimizer.clone())
    }

    /// A note that was saved with it.
    pub fn note(&self, name: &str) -> Option<&str> {
        self.header.notes.get(name).map(String::as_str)
    }

    /// An error unless `model`, named as for [`Model::load`], has the files that the run started from. It needs no device.
    #[doc(hidden)]
    pub fn expect_model(&self, model: &Path, options: &ModelOptions) -> Result<()> {
        let given = ModelFiles::read(model, options)?;
        let started_from = self.header.history.model.as_ref();
        if started_from.is_some_and(|files| files.difference(&given).is_none()) {
            return Ok(());
        }
        Err(Error::bad_file(
            &self.path,
            format!(
                "the run started from another model than {} is now; leave out --model to go on with the checkpoint's",
                model.display()
            ),
        ))
    }

    /// An error that names a setting which would make this another run.
    fn expect_same_run(&self, options: &TrainOptions) -> Result<()> {
        let describe = |batch, tokens, custom_loss, optimizer: &Optimizer| -> Result<_> {
            let mut settings: BTreeMap<String, Value> = parse(&optimizer.to_json()?)?;
            let own = [
                ("batch", Value::from(batch)),
                ("tokens", Value::from(tokens)),
                ("custom_loss", Value::Bool(custom_loss)),
            ];
            settings.extend(own.map(|(name, value)| (name.into(), value)));
            Ok(settings)
        };
        let saved = describe(
            self.header.batch,
            self.header.tokens,
            self.header.custom_loss,
            &self.optimizer,
        )?;
        let given =
            describe(options.batch, options.tokens, options.loss.is_some(), &options.optimizer)?;
        for ((name, saved), given) in saved.iter().zip(given.values()) {
            let show =
                |value: &Value| if value.is_null() { "none".into() } else { value.to_string() };
            ensure!(
                saved == given,
                "the run has `{name}` {}, so it cannot resume with {}",
                show(saved),
                show(given)
            );
        }
        Ok(())
    }
}

impl Trainer {
    /// Writes a checkpoint, with notes such as where the data stands. If this is stopped at any moment, the file at
    /// `path` is as it was. Gives the trainer's [hash](Self::hash).
    pub fn save_checkpoint(&self, path: impl AsRef<Path>, notes: &[(&str, &str)]) -> Result<Hash> {
        let mut transaction = Transaction::default();
        let hash = self.draft_checkpoint(&mut transaction, path.as_ref(), notes)?;
        transaction.commit().map(|()| hash)
    }

    /// Writes a checkpoint that takes its place together with the other `drafts`.
    #[doc(hidden)]
    pub fn draft_checkpoint(
        &self,
        transaction: &mut Transaction,
        path: &Path,
        notes: &[(&str, &str)],
    ) -> Result<Hash> {
        let (revision, state, hash) = (self.model().revision(), self.state(), self.hash()?);
        let losses = Tensor::new([self.losses.len()], &self.losses)?;
        let mut notes: BTreeMap<String, String> =
            notes.iter().map(|&(name, note)| (name.into(), note.into())).collect();
        let stops = self.model().added_stops();
        if !stops.is_empty() {
            notes.insert(STOPS.into(), Value::from(stops).to_string());
        }
        if self.model().config().misread.is_some() {
            notes.insert(REREAD.into(), "as in transformers".into());
        }
        let header = Header {
            format: FORMAT,
            contract: CONTRACT_VERSION,
            batch: self.options.batch,
            tokens: self.options.tokens,
            custom_loss: self.options.loss.is_some(),
            optimizer: parse(&self.options.optimizer.to_json()?)?,
            notes,
            documents: self.model().documents().clone(),
            history: self.history.clone(),
            hashes: [hash, losses.hash()].map(|hash| hash.to_string()),
        };
        let text =
            serde_json::to_string(&header).map_err(|error| Error::invalid(error.to_string()))?;
        let ty = |name: String| state.ty(&name).map(|ty| (name, ty));
        let mut tensors = self.tensors.iter().cloned().map(ty).collect::<Result<Vec<_>>>()?;
        tensors.push((LOSSES.into(), losses.ty().clone()));
        stage_finite_tensors(
            transaction,
            path,
            (KEY, format!("{} {text}", digest_of(&text))),
            &tensors,
            |name| {
                let tensor = if name == LOSSES { losses.clone() } else { state.get(name)? };
                self.model().expect_revision(revision).map(|()| tensor)
            },
        )?;
        Ok(hash)
    }

    /// Goes on from a checkpoint, with the bits of a run that never stopped.
    ///
    /// `options` starts from [`Checkpoint::options`]. Only the group size and statistics may differ.
    pub fn resume(
        checkpoint: &Checkpoint,
        device: &Device,
        model: &ModelOptions,
        options: &TrainOptions,
    ) -> Result<Self> {
        let Checkpoint { path, file, header, .. } = checkpoint;
        options.check()?;
        checkpoint.expect_same_run(options).map_err(|error| error.about(path.display()))?;
        let folder = Folder::in_memory(path, header.documents.clone());
        let model = Model::load_trainable(folder, file.clone(), device, model)?;
        if let Some(how) = model.config().misread.filter(|_| checkpoint.note(REREAD).is_none()) {
            return Err(Error::bad_file(
                path,
                format!(
                    "is from the first release, which misread the model: it {how}; start the run again"
                ),
            ));
        }
        let stops: Vec<u32> = parse(checkpoint.note(STOPS).unwrap_or("[]"))?;
        let mut trainer = Self::new(&model.with_stop_tokens(&stops), options)?;
        let weights = model.parameter_names();
        for name in trainer.tensors.iter().filter(|name| !weights.contains(name)) {
            trainer.state().set(name, &file.tensor(name)?)?;
        }
        if trainer.hash()?.to_string() != header.hashes[0] {
            return Err(Error::bad_file(
                path,
                format!("{DAMAGED} (its tensors do not match their hash)"),
            ));
        }
        trainer.history = header.history.clone();
        trainer.losses.clone_from(&checkpoint.losses);
        Ok(trainer)
    }
}

fn digest_of(text: &str) -> Hash {
    Hasher::default().bytes(text.as_bytes()).finish()
}

fn parse<T: serde::de::DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(|error| Error::invalid(error.to_string()))
}

impl std::fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Checkpoint({} after {} steps)", self.path.display(), self.losses.len())
    }
}
