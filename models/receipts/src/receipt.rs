//! A receipt, its JSON, and the checks that both kinds share.

use std::path::Path;

use isobit_core::{CONTRACT_VERSION, Error, Result, ensure};
use isobit_formats::output::OutputFile;
use isobit_lm::{Completion, Model, ModelFiles};
use isobit_train::{Dataset, Trainer};
use serde::{Deserialize, Serialize};

use crate::generation::GenerationRecord;
use crate::training::TrainingRecord;
use crate::unique_keys::UniqueKeys;
use crate::{Cause, Verdict};

const FORMAT: u32 = 1;
/// A receipt takes about 100 bytes a step.
const MAX_BYTES: u64 = 256 << 20;

/// A record of a generation or a training run that anyone with the model's files can verify.
///
/// It shows that the output follows from the model and the input. It is not signed, so it does not show who ran it.
#[derive(Clone, Debug, PartialEq)]
pub struct Receipt {
    json: ReceiptJson,
    /// The model's name, with its commit if it is from the hub.
    pinned_model: String,
}

/// A receipt as it is stored. Exactly one of `generation` and `training` is present.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct ReceiptJson {
    format: u32,
    contract: u32,
    model: ModelFiles,
    bounded_kernels: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    generation: Option<GenerationRecord>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    training: Option<TrainingRecord>,
}

/// The fields that every format has. Reading only these takes no memory for the rest.
#[derive(Deserialize)]
struct ReceiptVersions {
    format: u64,
    contract: u64,
}

impl Receipt {
    fn new(json: ReceiptJson) -> Self {
        let pinned_model = isobit_hub::at_commit(&json.model.name, json.model.revision.as_deref());
        Self { json, pinned_model }
    }

    /// The receipt of a generation so far, which must have been [hashed](isobit_lm::GenerateOptions::hash).
    ///
    /// `prompt` is the text that became its ids: a plain one, or the text of the model's [prompt](Model::prompt).
    pub fn of_generation(completion: &Completion, prompt: Option<&str>) -> Result<Self> {
        let model = completion.model();
        let generation = GenerationRecord::of(completion, prompt)?;
        Ok(Self::new(ReceiptJson {
            format: FORMAT,
            contract: CONTRACT_VERSION,
            model: ModelFiles::of(model)?,
            bounded_kernels: model.bounded_kernels(),
            generation: Some(generation),
            training: None,
        }))
    }

    /// The receipt of a run whose every step took its batch from [`Dataset::batches`], with the default loss. A
    /// [`Run`](isobit_train::Run)'s trainer and data are always such a pair.
    pub fn of_training(trainer: &Trainer, data: &Dataset) -> Result<Self> {
        let Some(model) = trainer.base_model_files() else {
            return Err(Error::unsupported(
                "the run started from a trainable model, which has no files for a receipt to name",
            ));
        };
        Ok(Self::new(ReceiptJson {
            format: FORMAT,
            contract: CONTRACT_VERSION,
            model: model.clone(),
            bounded_kernels: trainer.bounded_kernels(),
            generation: None,
            training: Some(TrainingRecord::of(trainer, data)?),
        }))
    }

    /// Reads a receipt's JSON.
    pub fn from_json(text: &str) -> Result<Self> {
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        // A later format may have other fields, so the versions are compared first.
        if let Ok(ReceiptVersions { format, contract }) = serde_json::from_str(text)
            && (format != u64::from(FORMAT) || contract != u64::from(CONTRACT_VERSION))
        {
            return Err(Error::unsupported(format!(
                "it has format {format} and contract {contract}, but this isobit knows format {FORMAT} and contract \
                 {CONTRACT_VERSION}; use a newer one"
            )));
        }
        let malformed = |error: serde_json::Error| {
            Error::invalid(format!("is not a receipt: {error}")).with_source(error)
        };
        serde_json::from_str::<UniqueKeys>(text).map_err(malformed)?;
        let json: ReceiptJson = serde_json::from_str(text).map_err(malformed)?;
        ensure!(
            json.generation.is_some() != json.training.is_some(),
            "is not a receipt: it needs `generation` or `training`"
        );
        Ok(Self::new(json))
    }

    /// The receipt's JSON, indented, with a final newline.
    pub fn to_json(&self) -> String {
        // Strings, numbers and maps with string keys cannot fail.
        serde_json::to_string_pretty(&self.json).unwrap_or_default() + "\n"
    }

    /// Reads a file.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let bytes = isobit_formats::read(path, MAX_BYTES, "a receipt")?;
        let text = isobit_formats::text::decode(bytes).map_err(|error| error.in_file(path))?;
        Self::from_json(&text).map_err(|error| error.in_file(path))
    }

    /// Writes a file, whole or not at all.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        isobit_formats::write(path.as_ref(), |file| file.write_all(self.to_json().as_bytes()))
    }

    /// Checks a path before the work whose receipt is to go there. It must be writable, and a file that is there
    /// already must be empty or another receipt.
    pub fn check_path(path: &Path) -> Result<()> {
        Self::output_file(path)?;
        Ok(())
    }

    /// Does [`Self::check_path`], and gives the file at the end of any links.
    #[doc(hidden)]
    pub fn output_file(path: &Path) -> Result<OutputFile> {
        let file = OutputFile::new(path)?;
        let holds_something = !isobit_formats::is_stream(path)
            && path.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.len() > 0);
        if holds_something && Self::read(path).is_err() {
            return Err(Error::io(
                path,
                "exists and is not a receipt; give --receipt another file",
            ));
        }
        Ok(file)
    }

    /// What the model was loaded as: a path, or for a hub model `owner/name@commit`, which loads the commit that
    /// the receipt recorded. Any copy of the same files will do.
    pub fn model(&self) -> &str {
        &self.pinned_model
    }

    /// The model's path or hub id, without any commit.
    pub(crate) fn unpinned_model(&self) -> &str {
        &self.json.model.name
    }

    /// For a training run, the path that its data was read from.
    pub fn data(&self) -> Option<&str> {
        self.json.training.as_ref().map(TrainingRecord::data_path)
    }

    /// The context, in tokens, that a model needs to verify the receipt.
    pub fn context(&self) -> usize {
        match (&self.json.generation, &self.json.training) {
            (Some(generation), _) => generation.context(),
            (_, Some(training)) => training.context(),
            (None, None) => 0,
        }
    }

    /// If the run used bounded kernels, the verdict that says so. That verdict needs no model.
    pub fn unverifiable(&self) -> Option<Verdict> {
        if self.json.bounded_kernels.is_empty() {
            return None;
        }
        Some(Verdict::Unverifiable { bounded_kernels: self.json.bounded_kernels.clone() })
    }

    /// Recomputes the run with a loaded model. A training run reads `data`, or without that the path that the receipt
    /// names. [`Self::verify_file`] also finds and loads the model.
    pub fn verify(&self, model: &Model, data: Option<&Path>) -> Result<Verdict> {
        if let Some(verdict) = self.unverifiable() {
            return Ok(verdict);
        }
        let model_difference = self.json.model.difference(&ModelFiles::of(model)?);
        let replayed = match (&self.json.generation, &self.json.training) {
            (Some(generation), _) => generation.replay(model),
            (_, Some(training)) => training.replay(model, data),
            (None, None) => Err(Error::invalid("the receipt is empty")),
        };
        let bounded_kernels = model.bounded_kernels();
        ensure!(
            bounded_kernels.is_empty(),
            "verifying needs exact kernels, but these ran: {}",
            bounded_kernels.join(", ")
        );
        // Another model explains every other difference, and any failure to replay.
        if let Some(detail) = model_difference {
            let step = replayed.ok().and_then(|verdict| verdict.step());
            return Ok(Verdict::Differs { cause: Cause::Model, step, detail });
        }
        Ok(replayed?.with_misreading(model.config().misread))
    }
}
