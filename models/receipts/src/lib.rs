//! Receipts: what a run computed from which files, in a form that any exact backend can recompute.
//! `docs/receipts.md` gives the format.
//!
//! | Module | Job |
//! |---|---|
//! | `generation`, `training` | Each kind's fields, and its replay |
//! | `verdict` | What a replay found |
//! | `unique` | Refusing keys that are given twice |

mod generation;
mod training;
mod unique;
mod verdict;

use std::path::Path;

use isobit_core::{CONTRACT_VERSION, Error, Result, ensure};
use isobit_formats::output::OutputFile;
use isobit_lm::{Completion, Model, ModelFiles};
use isobit_train::{Dataset, Trainer};
use serde::{Deserialize, Serialize};
pub use verdict::{Cause, Verdict};

use self::generation::GenerationRecord;
use self::training::TrainingRecord;

const FORMAT: u32 = 1;
/// A receipt takes about 100 bytes a step.
const MAX_BYTES: u64 = 256 << 20;

/// A record of a generation or a training run that anyone with the model's files can verify.
///
/// It shows that the output follows from the model and the input. It is not signed, so it does not show who ran it.
#[derive(Clone, Debug, PartialEq)]
pub struct Receipt(
    Fields,
    /// The name that loads its model again.
    String,
);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields {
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
struct Versions {
    format: u64,
    contract: u64,
}

impl Receipt {
    fn new(fields: Fields) -> Self {
        let model = isobit_hub::at_commit(&fields.model.name, fields.model.revision.as_deref());
        Self(fields, model)
    }

    fn fields(model: ModelFiles, bounded_kernels: Vec<String>) -> Fields {
        Fields {
            format: FORMAT,
            contract: CONTRACT_VERSION,
            model,
            bounded_kernels,
            generation: None,
            training: None,
        }
    }

    /// The receipt of a generation so far, which must have been [hashed](isobit_lm::GenerateOptions::hash).
    ///
    /// `prompt` is the text that became its ids: a plain one, or that of the model's [prompt](Model::prompt).
    pub fn of_generation(completion: &Completion, prompt: Option<&str>) -> Result<Self> {
        let model = completion.model();
        let generation = Some(GenerationRecord::of(completion, prompt)?);
        Ok(Self::new(Fields {
            generation,
            ..Self::fields(ModelFiles::of(model)?, model.bounded_kernels())
        }))
    }

    /// The receipt of a run whose every step took its batch from [`Dataset::batches`], with the default loss.
    pub fn of_training(trainer: &Trainer, data: &Dataset) -> Result<Self> {
        let (history, no_files) = (
            &trainer.history,
            "the run started from a trainable model, which has no files for a receipt to name",
        );
        let model = history.model.clone().ok_or_else(|| Error::unsupported(no_files))?;
        let training = Some(TrainingRecord::of(trainer, data)?);
        Ok(Self::new(Fields {
            training,
            ..Self::fields(model, history.bounded_kernels.iter().cloned().collect())
        }))
    }

    /// Reads a receipt's JSON.
    pub fn from_json(text: &str) -> Result<Self> {
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        let malformed = |error| Error::invalid(format!("is not a receipt: {error}"));
        if let Ok(Versions { format, contract }) = serde_json::from_str(text)
            && (format, contract) != (FORMAT.into(), CONTRACT_VERSION.into())
        {
            return Err(Error::unsupported(format!(
                "it has format {format} and contract {contract}, but this isobit knows format {FORMAT} and contract \
                 {CONTRACT_VERSION}; use a newer one"
            )));
        }
        serde_json::from_str::<unique::UniqueKeys>(text).map_err(malformed)?;
        let fields: Fields = serde_json::from_str(text).map_err(malformed)?;
        ensure!(
            fields.generation.is_some() != fields.training.is_some(),
            "is not a receipt: it needs `generation` or `training`"
        );
        Ok(Self::new(fields))
    }

    /// Its JSON.
    pub fn to_json(&self) -> String {
        // Strings, numbers and maps with string keys cannot fail.
        serde_json::to_string_pretty(&self.0).unwrap_or_default() + "\n"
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

    /// Checks where a command is to write a receipt. It may replace another receipt, but nothing else.
    #[doc(hidden)]
    pub fn output_file(path: &Path) -> Result<OutputFile> {
        let file = OutputFile::new(path)?;
        let holds_something = !isobit_formats::is_stream(path)
            && path.metadata().is_ok_and(|file| file.is_file() && file.len() > 0);
        if holds_something && Self::read(path).is_err() {
            return Err(Error::io(
                path,
                "exists and is not a receipt; give --receipt another file",
            ));
        }
        Ok(file)
    }

    /// What the model was loaded as: a path, or for a hub model `owner/name@commit`, which loads the commit that
    /// it recorded. Any copy of the same files will do.
    pub fn model(&self) -> &str {
        &self.1
    }

    /// The same without the commit.
    #[doc(hidden)]
    pub fn model_name(&self) -> &str {
        &self.0.model.name
    }

    /// For a training run, the path that its data was read from.
    pub fn data(&self) -> Option<&str> {
        self.0.training.as_ref().map(TrainingRecord::data)
    }

    /// The context that verifying it needs.
    pub fn context(&self) -> usize {
        let Fields { generation, training, .. } = &self.0;
        generation
            .iter()
            .map(GenerationRecord::context)
            .chain(training.iter().map(TrainingRecord::context))
            .sum()
    }

    /// The verdict, if it is from a bounded run and so has one without any model.
    pub fn unverifiable(&self) -> Option<Verdict> {
        let bounded_kernels = self.0.bounded_kernels.clone();
        (!bounded_kernels.is_empty()).then_some(Verdict::Unverifiable { bounded_kernels })
    }

    /// Recomputes it. A training run reads `data`, or without that the path that the receipt names.
    pub fn verify(&self, model: &Model, data: Option<&Path>) -> Result<Verdict> {
        if let Some(verdict) = self.unverifiable() {
            return Ok(verdict);
        }
        let other_files = self.0.model.difference(&ModelFiles::of(model)?);
        let replayed = match (&self.0.generation, &self.0.training) {
            (Some(generation), _) => generation.replay(model),
            (_, Some(training)) => training.replay(model, data),
            _ => Err(Error::invalid("the receipt is empty")),
        };
        let bounded = model.bounded_kernels();
        ensure!(
            bounded.is_empty(),
            "verifying needs exact kernels, but these ran: {}",
            bounded.join(", ")
        );
        // Another model explains every other difference, and any failure to replay.
        match other_files {
            Some(detail) => Ok(Verdict::Differs {
                cause: Cause::Model,
                step: replayed.ok().and_then(|verdict| verdict.step()),
                detail,
            }),
            None => Ok(replayed?.after_misreading(model.config().misread)),
        }
    }
}
