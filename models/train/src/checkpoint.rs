//! Checkpoints: one safetensors file with all that a trainer needs to go on. `docs/training.md` gives the format.
//!
//! The tensors are the weights, the optimiser's state and the losses. The rest is a JSON header in the file's metadata.
//! The header follows its own hash and holds the tensors' hashes, so damage to any of them is found.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use isobit_core::{CONTRACT_VERSION, Error, Hash, Hasher, Result, Tensor};
use isobit_formats::folder::{DOCUMENTS, Documents, Folder};
use isobit_formats::safetensors::SafetensorsFile;
use isobit_formats::{DataFile, Transaction};
use isobit_lm::{AdapterSource, Lora, Model, ModelFiles, ModelOptions, stage_finite_tensors};
use isobit_ops::optim::Optimizer;
use isobit_runtime::Device;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::trainer::{AuditTrail, History};
use crate::{TrainOptions, Trainer};

/// The format of a run that trains all the weights.
const FORMAT: u32 = 1;
/// The format of a run that trains an adapter. It adds one field.
const ADAPTER_FORMAT: u32 = 2;
/// The entry of the file's metadata that holds the header.
const METADATA_KEY: &str = "isobit.checkpoint";
/// The history takes 69 bytes a step, so a long run passes the 100 MB that other safetensors files keep to.
const MAX_HEADER_BYTES: u64 = 1 << 30;
const LOSSES_TENSOR: &str = "losses";
/// The note that lists the stop tokens which the model's documents do not declare.
const STOP_TOKENS_NOTE: &str = "isobit.stop_tokens";
/// For a config that the first release misread, the note that marks a checkpoint as being from a later release.
const CONFIG_NOTE: &str = "isobit.config";
/// The note that holds the two ends of a policy-gradient loss's clip range.
const CLIP_RANGE_NOTE: &str = "isobit.clip_range";
/// The note that holds the [`AuditTrail`]. The first release wrote none.
const AUDIT_NOTE: &str = "isobit.audit";

/// The fields that the header of every format has.
#[derive(Deserialize)]
struct HeaderVersions {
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
    /// The model's config, tokenizer and chat template.
    documents: Documents,
    history: History,
    /// The trainer's hash, and then the hash of the losses.
    hashes: [String; 2],
    #[serde(default, skip_serializing_if = "Option::is_none")]
    adapter: Option<AdapterHeader>,
}

/// The checkpoint has only the adapter's tensors, so this says what they were trained on.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct AdapterHeader {
    base: ModelFiles,
    /// `None` if the run started from an adapter's files.
    lora: Option<Lora>,
    documents: Documents,
}

impl Header {
    /// The text of the metadata entry: the hash of the JSON, a space, and the JSON.
    fn to_metadata(&self) -> Result<String> {
        let json = serde_json::to_string(self).map_err(json_error)?;
        Ok(format!("{} {json}", hash_text(&json)))
    }

    fn from_metadata(entry: &str, path: &Path) -> Result<Self> {
        let (hash, json) = entry.split_once(' ').unwrap_or_default();
        if hash != hash_text(json).to_string() {
            return Err(damaged(path, "its header does not match its hash"));
        }
        let HeaderVersions { format, contract } =
            serde_json::from_str(json).map_err(|error| damaged(path, error))?;
        if ![FORMAT, ADAPTER_FORMAT].contains(&format) || contract != CONTRACT_VERSION {
            let error = Error::unsupported(format!(
                "it has format {format} and contract {contract}, but this isobit knows formats up to {ADAPTER_FORMAT} and \
                 contract {CONTRACT_VERSION}; use a newer one"
            ));
            return Err(error.in_file(path));
        }
        serde_json::from_str(json).map_err(|error| damaged(path, error))
    }
}

/// A saved run, which resumes on any exact backend. It holds the model too, unless it trains an adapter: then it names
/// the frozen model, with the hashes of its files.
pub struct Checkpoint {
    pub(crate) path: PathBuf,
    file: Arc<SafetensorsFile>,
    header: Header,
    optimizer: Optimizer,
    losses: Vec<f32>,
    /// Where the frozen model is now, if the caller has said.
    base_model: Option<PathBuf>,
}

impl Checkpoint {
    /// Reads the settings of a checkpoint, or of the last one in a run's folder. Its tensors are read and checked by
    /// [`Trainer::resume`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let given = path.as_ref();
        let path = isobit_formats::folder::checkpoint_at(given);
        // Naming the file itself says which run is meant, but naming its folder does not.
        if path != given {
            crate::run::expect_no_overwrite_pending(given, &path)?;
        }
        Self::open_file(&path)
    }

    fn open_file(path: &Path) -> Result<Self> {
        path.metadata().map_err(|error| Error::file(path, error))?;
        let file = Arc::new(SafetensorsFile::new(DataFile::open(path)?, Some(MAX_HEADER_BYTES))?);
        let Some(entry) = file.metadata(METADATA_KEY) else {
            return Err(Error::bad_file(path, "is not an isobit checkpoint"));
        };
        let header = Header::from_metadata(entry, path)?;
        let optimizer = Optimizer::from_json(&header.optimizer.to_string())
            .map_err(|error| damaged(path, error))?;
        let losses = file.tensor(LOSSES_TENSOR)?;
        let [_, losses_hash] = &header.hashes;
        if losses.hash().to_string() != *losses_hash {
            return Err(damaged(path, "its losses do not match their hash"));
        }
        let losses = losses.values()?.to_vec();
        Ok(Self { path: path.into(), file, header, optimizer, losses, base_model: None })
    }

    /// Says where the model that the run started from is now. Resuming checks that it has the same files, and an
    /// adapter's run loads it.
    #[must_use]
    pub fn base_model(self, name: impl Into<PathBuf>) -> Self {
        Self { base_model: Some(name.into()), ..self }
    }

    /// The loss of each step that the run has taken.
    pub fn losses(&self) -> &[f32] {
        &self.losses
    }

    /// The run's options. A loss of your own is code, so it must be given again.
    pub fn options(&self) -> TrainOptions {
        let options = TrainOptions::new()
            .batch(self.header.batch)
            .tokens(self.header.tokens)
            .optimizer(self.optimizer.clone());
        let lora = self.header.adapter.as_ref().and_then(|adapter| adapter.lora.clone());
        let options = TrainOptions { lora, ..options };
        let clipped = || {
            let (low, high) = self.note(CLIP_RANGE_NOTE)?.split_once(' ')?;
            options.clone().clipped_policy_gradient(low.parse().ok()?, high.parse().ok()?).ok()
        };
        clipped().unwrap_or(options)
    }

    /// A note that was given to [`Trainer::save_checkpoint`].
    pub fn note(&self, name: &str) -> Option<&str> {
        self.header.notes.get(name).map(String::as_str)
    }

    /// The hash of each step that the run has taken.
    #[doc(hidden)]
    pub fn step_hashes(&self) -> &[String] {
        &self.header.history.steps
    }

    /// The hash that the header gives for the weights and the optimiser's state.
    #[doc(hidden)]
    pub fn state_hash(&self) -> &str {
        let [state_hash, _] = &self.header.hashes;
        state_hash
    }

    /// The first file of a model's config, tokenizer and templates that the checkpoint has another copy of.
    #[doc(hidden)]
    pub fn changed_document(&self, model: &Model) -> Result<Option<&'static str>> {
        let folder = Folder::in_memory(&self.path, model.documents().clone());
        for name in DOCUMENTS {
            // Whether a model has a file that nothing reads depends on what downloaded it.
            if self.header.documents.get(name) != model.documents().get(name)
                && !folder.is_superseded(name)?
            {
                return Ok(Some(name));
            }
        }
        Ok(None)
    }

    fn audit_trail(&self) -> Result<AuditTrail> {
        if let Some(note) = self.note(AUDIT_NOTE) {
            return serde_json::from_str(note).map_err(|error| damaged(&self.path, error));
        }
        Ok(AuditTrail { began_in_first_release: true, ..AuditTrail::default() })
    }

    /// An error unless any model and adapter that the caller has named are those that the run started from. This needs
    /// no device. The frozen model of an adapter's run is compared when it is loaded.
    pub(crate) fn expect_named_model(&self, options: &ModelOptions) -> Result<()> {
        let original = self.header.history.model.as_ref();
        let model = match (&self.base_model, options.adapter_folder()) {
            (None, None) => return Ok(()),
            (Some(model), None)
                if self.header.adapter.is_some() && !Folder::at(model).is_adapter() =>
            {
                return Ok(());
            }
            (Some(model), _) => model.clone(),
            (None, Some(_)) => {
                original.map(ModelFiles::unambiguous_name).unwrap_or_default().into()
            }
        };
        let given = ModelFiles::read(&model, options)?;
        if original.is_some_and(|original| original.difference(&given, true).is_none()) {
            return Ok(());
        }
        let error = mismatch(match &given.adapter {
            Some(adapter) => format!(
                "the run did not start from the adapter that {} is now; leave it out to go on with the checkpoint's",
                adapter.name
            ),
            None => format!(
                "the run started from another model than {} is now; leave out --model to go on with the checkpoint's",
                model.display()
            ),
        });
        Err(error.about(self.path.display()))
    }

    /// An error that names the first setting of `options` which would make this another run.
    #[doc(hidden)]
    pub fn expect_same_settings(&self, options: &TrainOptions) -> Result<()> {
        let saved = settings_by_name(&self.options(), self.header.custom_loss)?;
        let given = settings_by_name(options, options.has_custom_loss())?;
        let show = |value: &Value| if value.is_null() { "none".into() } else { value.to_string() };
        for ((name, saved), given) in saved.iter().zip(given.values()) {
            if saved != given {
                return Err(mismatch(format!(
                    "the run has `{name}` {}, so it cannot resume with {}",
                    show(saved),
                    show(given)
                )));
            }
        }
        Ok(())
    }

    /// Loads the frozen model, with the checkpoint's adapter.
    fn load_adapted(
        &self,
        adapter: &AdapterHeader,
        device: &Device,
        options: &ModelOptions,
    ) -> Result<Model> {
        const REMEDY: &str = "--model says where the run's frozen model is";
        let given = self.base_model.clone().filter(|name| !Folder::at(name).is_adapter());
        let name = given.unwrap_or_else(|| adapter.base.locate(&self.path, options));
        let source = AdapterSource::stored(adapter.documents.clone(), self.file.clone())?;
        let options = options.clone().stored_adapter(Some(source)).for_receipts(true);
        let model =
            Model::load_with(&name, device, &options).map_err(|error| error.with_remedy(REMEDY))?;
        if adapter.base.base_difference(&ModelFiles::of_base(&model)?, false).is_some() {
            let problem =
                format!("the run started from another model than {} is now", name.display());
            return Err(mismatch(problem).with_remedy(REMEDY).about(self.path.display()));
        }
        model.trainable()
    }

    /// Loads the checkpoint's weights as a trainable model.
    pub(crate) fn load_model(&self, device: &Device, options: &ModelOptions) -> Result<Model> {
        let model = match &self.header.adapter {
            Some(adapter) => self.load_adapted(adapter, device, options)?,
            None => {
                let folder = Folder::in_memory(&self.path, self.header.documents.clone());
                Model::load_trainable(folder, self.file.clone(), device, options)?
            }
        };
        if let Some(how) = model.config().misread
            && self.note(CONFIG_NOTE).is_none()
        {
            let problem = format!("is from the first release, which misread the model: it {how}");
            return Err(Error::bad_file(&self.path, problem).with_remedy("start the run again"));
        }
        let stop_tokens: Vec<u32> = parse_json(self.note(STOP_TOKENS_NOTE).unwrap_or("[]"))?;
        Ok(model.with_stop_tokens(&stop_tokens))
    }
}

/// The error for resuming with something that would make it another run.
pub(crate) fn mismatch(message: String) -> Error {
    Error::invalid(message).with_reason(isobit_core::Reason::CheckpointMismatch)
}

impl std::fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Checkpoint({} after {} steps)", self.path.display(), self.losses.len())
    }
}

impl Trainer {
    /// Writes a checkpoint, with notes such as where the data stands. If this is stopped at any moment, the file at
    /// `path` is as it was. Gives the trainer's [hash](Self::hash), which the run's receipt will list.
    ///
    /// Only another checkpoint or an empty file is ever replaced.
    pub fn save_checkpoint(&self, path: impl AsRef<Path>, notes: &[(&str, &str)]) -> Result<Hash> {
        isobit_formats::output::expect_checkpoint_place(path.as_ref())?;
        let mut transaction = Transaction::default();
        let hash = self.stage_checkpoint(&mut transaction, path.as_ref(), notes, true)?;
        transaction.commit()?;
        Ok(hash)
    }

    /// Stages a checkpoint, which takes its place together with the transaction's other changes.
    pub(crate) fn stage_checkpoint(
        &self,
        transaction: &mut Transaction,
        path: &Path,
        notes: &[(&str, &str)],
        is_kept: bool,
    ) -> Result<Hash> {
        // Another thread could change the weights between hashing and writing them.
        let revision = self.model().revision();
        let hash = self.hash()?;
        let losses = Tensor::new([self.losses.len()], &self.losses)?;
        let options = self.options();
        if is_kept {
            self.audit_trail.lock().add_checkpoint(self.losses.len(), hash.to_string());
        }
        let mut notes = with_model_notes(notes, self.model());
        let trail = serde_json::to_string(&self.audit_trail()).map_err(json_error)?;
        notes.insert(AUDIT_NOTE.into(), trail);
        notes.extend(clip_range_text(options).map(|text| (CLIP_RANGE_NOTE.into(), text)));
        let mut adapter = None;
        if let Some(documents) = self.model().adapter_documents() {
            // The history's name for the model does not depend on the folder that the run was resumed from.
            let base = match &self.history.model {
                Some(original) => ModelFiles { adapter: None, ..original.clone() },
                None => ModelFiles::of_base(self.model())?,
            };
            adapter = Some(AdapterHeader {
                base,
                lora: options.lora.clone(),
                documents: documents.clone(),
            });
        }
        let header = Header {
            format: if adapter.is_some() { ADAPTER_FORMAT } else { FORMAT },
            adapter,
            contract: CONTRACT_VERSION,
            batch: options.batch,
            tokens: options.tokens,
            custom_loss: options.has_custom_loss(),
            optimizer: parse_json(&options.optimizer.to_json()?)?,
            notes,
            documents: self.model().documents().clone(),
            history: self.history.clone(),
            hashes: [hash.to_string(), losses.hash().to_string()],
        };
        let metadata = (METADATA_KEY, header.to_metadata()?);

        let state = self.state();
        let mut tensors = Vec::new();
        for name in &self.programs.state_names {
            tensors.push((name.clone(), state.ty(name)?));
        }
        tensors.push((LOSSES_TENSOR.into(), losses.ty().clone()));
        stage_finite_tensors(transaction, path, &[metadata], &tensors, |name| {
            let tensor = if name == LOSSES_TENSOR { losses.clone() } else { state.get(name)? };
            self.model().expect_revision(revision)?;
            Ok(tensor)
        })?;
        Ok(hash)
    }

    /// Goes on from a checkpoint, with the bits of a run that never stopped.
    ///
    /// `options` starts from [`Checkpoint::options`]. Only the group size, recomputation, the workers and statistics may
    /// differ.
    pub fn resume(
        checkpoint: &Checkpoint,
        device: &Device,
        model: &ModelOptions,
        options: &TrainOptions,
    ) -> Result<Self> {
        let build = || {
            options.check()?;
            checkpoint
                .expect_same_settings(options)
                .map_err(|error| error.about(checkpoint.path.display()))?;
            checkpoint.expect_named_model(model)?;
            Self::restore(checkpoint, &checkpoint.load_model(device, model)?, options)
        };
        Self::join(build(), options)
    }

    /// A trainer of the checkpoint's own `model`, which has not yet met any other workers.
    pub(crate) fn restore(
        checkpoint: &Checkpoint,
        model: &Model,
        options: &TrainOptions,
    ) -> Result<Self> {
        let Checkpoint { path, file, header, .. } = checkpoint;
        let mut trainer = Self::build(model, &TrainOptions { lora: None, ..options.clone() })?;
        trainer.set_lora(options);

        // The model came with its weights, which leaves the optimiser's state.
        let weights = model.parameter_names();
        for name in &trainer.programs.state_names {
            if !weights.contains(name) {
                trainer.state().set(name, &file.tensor(name)?)?;
            }
        }
        if trainer.hash()?.to_string() != checkpoint.state_hash() {
            return Err(damaged(path, "its tensors do not match their hash"));
        }
        trainer.history = header.history.clone();
        // The adapter and the receipt that are written next must lead to where the frozen model is now.
        if let Some(original) = trainer.history.model.as_mut()
            && header.adapter.is_some()
            && checkpoint.base_model.as_ref().is_some_and(|name| !Folder::at(name).is_adapter())
        {
            *original =
                ModelFiles { adapter: original.adapter.take(), ..ModelFiles::of_base(model)? };
        }
        trainer.audit_trail = checkpoint.audit_trail()?.into();
        trainer.losses.clone_from(&checkpoint.losses);
        Ok(trainer)
    }

    /// Takes a checkpoint's tensors and its past steps, and gives the tensors' hash.
    ///
    /// Unlike [`Self::resume`], this keeps the trainer's own config, tokenizer and settings. The state's hash does not
    /// cover a checkpoint's copies of those, so an audit must not trust them.
    #[doc(hidden)]
    pub fn skip_to(&mut self, checkpoint: &Checkpoint) -> Result<Hash> {
        let mut hashes = Vec::new();
        for name in &self.programs.state_names {
            let tensor = checkpoint.file.tensor(name)?;
            hashes.push(tensor.hash());
            self.state().set(name, &tensor).map_err(|error| error.in_file(&checkpoint.path))?;
        }
        self.history.steps = checkpoint.step_hashes().into();
        self.losses.clone_from(&checkpoint.losses);
        Ok(Hash::of_all(hashes))
    }
}

/// The caller's notes, and those that [`Checkpoint::load_model`] reads.
fn with_model_notes(given: &[(&str, &str)], model: &Model) -> BTreeMap<String, String> {
    let mut notes = BTreeMap::new();
    for &(name, note) in given {
        notes.insert(name.into(), note.into());
    }
    let stop_tokens = model.added_stops();
    if !stop_tokens.is_empty() {
        notes.insert(STOP_TOKENS_NOTE.into(), Value::from(stop_tokens).to_string());
    }
    if model.config().misread.is_some() {
        notes.insert(CONFIG_NOTE.into(), "as in transformers".into());
    }
    notes
}

/// Every setting that a resumed run must keep. The names are the same for any options.
pub(crate) fn settings_by_name(
    options: &TrainOptions,
    custom_loss: bool,
) -> Result<BTreeMap<String, Value>> {
    let mut settings: BTreeMap<String, Value> = parse_json(&options.optimizer.to_json()?)?;
    settings.insert("batch".into(), options.batch.into());
    settings.insert("tokens".into(), options.tokens.into());
    let lora = serde_json::to_value(&options.lora).map_err(json_error)?;
    for (name, field) in [
        ("lora", "rank"),
        ("lora_alpha", "alpha"),
        ("lora_seed", "seed"),
        ("lora_targets", "targets"),
    ] {
        settings.insert(name.into(), lora[field].clone());
    }
    if settings["lora_targets"].as_array().is_some_and(Vec::is_empty) {
        settings.insert("lora_targets".into(), "all-linear".into());
    }
    settings.insert("clip_range".into(), clip_range_text(options).into());
    settings.insert("custom_loss".into(), custom_loss.into());
    Ok(settings)
}

fn clip_range_text(options: &TrainOptions) -> Option<String> {
    options.clip_range.map(|[low, high]| format!("{low} {high}"))
}

fn damaged(path: &Path, problem: impl Display) -> Error {
    Error::bad_file(path, format!("the checkpoint is damaged ({problem})"))
}

fn hash_text(text: &str) -> Hash {
    Hasher::default().bytes(text.as_bytes()).finish()
}

fn parse_json<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(json_error)
}

fn json_error(error: serde_json::Error) -> Error {
    Error::invalid(error.to_string()).with_source(error)
}
