//! A receipt and its JSON.

use std::path::Path;

use isobit_core::{CONTRACT_VERSION, DType, Error, Hash, Hasher, Result, ensure};
use isobit_formats::output::OutputFile;
use isobit_lm::{Completion, ModelFiles, PluginLog, Request};
use isobit_train::{Dataset, Run, Trainer};
use serde::{Deserialize, Serialize};

use crate::escape::printable_error;
use crate::generation::GenerationRecord;
use crate::onnx::OnnxRecord;
use crate::provenance::{ModelRecord, Provenance};
use crate::training::TrainingRecord;
use crate::unique_keys::UniqueKeys;
use crate::{RELEASE, Verdict};

/// The format that is written. Every earlier one is read.
const FORMAT: u32 = 2;
/// A receipt takes about 100 bytes a step.
const MAX_BYTES: u64 = 256 << 20;

/// A record of a generation, a training run or a run of an ONNX model, which anyone with the model's files can verify.
///
/// It shows that the output follows from the model and the input. It is not signed, so it does not show who ran it.
#[derive(Clone, Debug, PartialEq)]
pub struct Receipt {
    format: u32,
    pub(crate) provenance: Provenance,
    bounded_kernels: Vec<String>,
    pub(crate) record: Record,
    /// The name that loads the model.
    model_name: String,
}

/// The part of a receipt that depends on its kind.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Record {
    Generation(Box<GenerationRecord>),
    Training(Box<TrainingRecord>),
    Onnx(OnnxRecord),
}

/// A receipt as it is stored. Exactly one of `generation`, `training` and `onnx` is present.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct ReceiptJson {
    format: u32,
    contract: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    release: Option<String>,
    model: ModelRecord,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    plugins: Option<PluginLog>,
    bounded_kernels: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    generation: Option<GenerationRecord>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    training: Option<TrainingRecord>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    onnx: Option<OnnxRecord>,
}

/// The fields that every format has. Reading only these takes no memory for the rest.
#[derive(Deserialize)]
struct ReceiptVersions {
    format: u64,
    contract: u64,
}

/// A field that format 2 added.
pub(crate) struct AddedField {
    name: &'static str,
    is_present: bool,
    is_required: bool,
}

impl AddedField {
    pub(crate) fn required<T>(name: &'static str, value: &Option<T>) -> Self {
        Self { name, is_present: value.is_some(), is_required: true }
    }

    pub(crate) fn optional<T>(name: &'static str, value: &Option<T>) -> Self {
        Self { name, is_present: value.is_some(), is_required: false }
    }
}

impl Receipt {
    fn new(
        format: u32,
        provenance: Provenance,
        bounded_kernels: Vec<String>,
        record: Record,
    ) -> Self {
        let model_name = provenance.model.to_files().unambiguous_name();
        Self { format, provenance, bounded_kernels, record, model_name }
    }

    /// A receipt in the format that is written.
    pub(crate) fn of_record(
        provenance: Provenance,
        bounded_kernels: Vec<String>,
        record: Record,
    ) -> Self {
        Self::new(FORMAT, provenance, bounded_kernels, record)
    }

    /// The receipt of a request's generation so far, which must have been [hashed](isobit_lm::ResponseOptions::hash).
    ///
    /// It records the request's messages, tools and template variables, and verifying renders them again.
    pub fn of_request(request: &Request, completion: &Completion) -> Result<Self> {
        Self::of_request_as(request, completion, None)
    }

    /// The same receipt, with any `alias` in place of the paths of the model and its adapter.
    #[doc(hidden)]
    pub fn of_request_as(
        request: &Request,
        completion: &Completion,
        alias: Option<&str>,
    ) -> Result<Self> {
        let prompt = request.encode(completion.model())?;
        ensure!(prompt.tokens == completion.prompt(), "the request is not that of the generation");
        let mut files = ModelFiles::of(completion.model())?;
        if let Some(alias) = alias {
            files.hide_paths(alias);
        }
        if request.prompt_tokens.is_some() {
            return Self::of_completion(completion, &files, None, None);
        }
        Self::of_completion(completion, &files, Some(&prompt.text), Some(request))
    }

    /// The receipt of a generation from ids, which must have been [hashed](isobit_lm::GenerateOptions::hash).
    ///
    /// `prompt` is the text that became its ids: a plain one, or the text of the model's
    /// [prompt](isobit_lm::Model::prompt).
    pub fn of_generation(completion: &Completion, prompt: Option<&str>) -> Result<Self> {
        if let Some(text) = prompt {
            ensure!(
                completion.model().tokenizer().can_encode_to(text, completion.prompt())?,
                "the text is not that of the generation's prompt"
            );
        }
        Self::of_completion(completion, &ModelFiles::of(completion.model())?, prompt, None)
    }

    fn of_completion(
        completion: &Completion,
        files: &ModelFiles,
        prompt: Option<&str>,
        request: Option<&Request>,
    ) -> Result<Self> {
        let model = completion.model();
        let provenance = own_provenance(files, model.plugins());
        let record = GenerationRecord::of(completion, prompt, request, &provenance)?;
        Ok(Self::of_record(provenance, model.bounded_kernels(), Record::Generation(record.into())))
    }

    /// The receipt of a run whose every step took its batch from [`Dataset::batches`], with the default loss. A
    /// [`Run`](isobit_train::Run)'s trainer and data are always such a pair.
    ///
    /// It has the state's hash at each checkpoint that the trainer has saved, and the hashes of the files that saving
    /// its model would now write.
    pub fn of_training(trainer: &Trainer, data: &Dataset) -> Result<Self> {
        Self::of_trainer(trainer, data, DType::F32)
    }

    /// The [receipt](Self::of_training) of a run, with the hashes of the files in the type that it saves.
    pub fn of_run(run: &Run) -> Result<Self> {
        Self::of_trainer(run.trainer(), run.data(), run.save_dtype())
    }

    fn of_trainer(trainer: &Trainer, data: &Dataset, save_dtype: DType) -> Result<Self> {
        let Some(model) = trainer.base_model_files() else {
            return Err(Error::unsupported(
                "the run started from a trainable model, which has no files for a receipt to name",
            ));
        };
        let provenance = own_provenance(model, trainer.audit_trail().plugins);
        let record = TrainingRecord::of(trainer, data, save_dtype, &provenance)?;
        Ok(Self::of_record(provenance, trainer.bounded_kernels(), Record::Training(record.into())))
    }

    /// Reads a receipt's JSON.
    pub fn from_json(text: &str) -> Result<Self> {
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        // A later format may have other fields, so the versions are compared first.
        if let Ok(ReceiptVersions { format, contract }) = serde_json::from_str(text)
            && (!(1..=FORMAT.into()).contains(&format) || contract != u64::from(CONTRACT_VERSION))
        {
            return Err(Error::unsupported(format!(
                "it has format {format} and contract {contract}, but this isobit knows formats 1 to {FORMAT} and \
                 contract {CONTRACT_VERSION}; use a newer one"
            )));
        }
        Self::parse(text).map_err(|error| printable_error(error.about("is not a receipt")))
    }

    fn parse(text: &str) -> Result<Self> {
        let malformed =
            |error: serde_json::Error| Error::invalid(error.to_string()).with_source(error);
        serde_json::from_str::<UniqueKeys>(text).map_err(malformed)?;
        // Serde would also take an array for a struct.
        ensure!(text.trim_start().starts_with('{'), "it is not a JSON object");
        let json: ReceiptJson = serde_json::from_str(text).map_err(malformed)?;
        let record = match (json.generation, json.training, json.onnx) {
            (Some(generation), None, None) => Record::Generation(generation.into()),
            (None, Some(training), None) => Record::Training(training.into()),
            (None, None, Some(onnx)) => Record::Onnx(onnx),
            _ => {
                return Err(Error::invalid("it needs either `generation` or `training` or `onnx`"));
            }
        };
        json.model.check_origin()?;
        let provenance =
            Provenance { release: json.release, model: json.model, plugins: json.plugins };
        let receipt = Self::new(json.format, provenance, json.bounded_kernels, record);
        receipt.check_added_fields()?;
        Ok(receipt)
    }

    fn check_added_fields(&self) -> Result<()> {
        let mut fields = vec![
            AddedField::required("release", &self.provenance.release),
            AddedField::required("origin", &self.provenance.model.origin),
            AddedField::required("plugins", &self.provenance.plugins),
            AddedField::optional("adapter", &self.provenance.model.adapter),
        ];
        match &self.record {
            Record::Generation(generation) => fields.extend(generation.added_fields()),
            Record::Training(training) => fields.extend(training.added_fields()),
            Record::Onnx(onnx) => fields.push(AddedField::required("onnx", &Some(onnx))),
        }
        for AddedField { name, is_present, is_required } in fields {
            if self.format == 1 {
                ensure!(!is_present, "format 1 has no field `{name}`");
            } else {
                ensure!(is_present || !is_required, "missing field `{name}`");
            }
        }
        Ok(())
    }

    /// The receipt's JSON, indented, with a final newline.
    pub fn to_json(&self) -> String {
        let Provenance { release, model, plugins } = self.provenance.clone();
        let mut json = ReceiptJson {
            format: self.format,
            contract: CONTRACT_VERSION,
            release,
            model,
            plugins,
            bounded_kernels: self.bounded_kernels.clone(),
            generation: None,
            training: None,
            onnx: None,
        };
        match self.record.clone() {
            Record::Generation(generation) => json.generation = Some(*generation),
            Record::Training(training) => json.training = Some(*training),
            Record::Onnx(onnx) => json.onnx = Some(onnx),
        }
        // Strings, numbers and maps with string keys cannot fail.
        serde_json::to_string_pretty(&json).unwrap_or_default() + "\n"
    }

    /// Reads a file.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self::read_and_hash(path.as_ref())?.0)
    }

    /// Also gives the hash of the file's bytes.
    pub(crate) fn read_and_hash(path: &Path) -> Result<(Self, Hash)> {
        let bytes = isobit_formats::read(path, MAX_BYTES, "a receipt")?;
        let hash = Hasher::default().bytes(&bytes).finish();
        let text = isobit_formats::text::decode(bytes).map_err(|error| error.in_file(path))?;
        let receipt = Self::from_json(&text).map_err(|error| error.in_file(path))?;
        Ok((receipt, hash))
    }

    /// Writes a file, whole or not at all. It never replaces a checkpoint or a model's file.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        OutputFile::new(path.as_ref())?.write_text(&self.to_json())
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

    /// The version of the format that the receipt is in.
    pub fn format(&self) -> u32 {
        self.format
    }

    /// The name that loads the model from where the receipt says it was: `hf://owner/name@commit`, a path, or a seeded
    /// model's name. No folder can stand in for a hub model, and no hub model for a path.
    pub fn model(&self) -> &str {
        &self.model_name
    }

    /// For a training run, the path that its data was read from.
    pub fn data(&self) -> Option<&str> {
        match &self.record {
            Record::Generation(_) | Record::Onnx(_) => None,
            Record::Training(training) => Some(training.data_path()),
        }
    }

    /// The context, in tokens, that a language model needs to verify the receipt.
    pub fn context(&self) -> usize {
        match &self.record {
            Record::Generation(generation) => generation.context(),
            Record::Training(training) => training.context(),
            Record::Onnx(_) => 0,
        }
    }

    /// The activations that a model must be loaded with to verify the receipt.
    pub fn activations(&self) -> isobit_lm::Activations {
        match &self.record {
            Record::Generation(generation) => generation.activations(),
            Record::Training(_) | Record::Onnx(_) => isobit_lm::Activations::F32,
        }
    }

    /// If the run used bounded kernels, the verdict that says so. That verdict needs no model.
    pub fn unverifiable(&self) -> Option<Verdict> {
        if self.bounded_kernels.is_empty() {
            return None;
        }
        Some(Verdict::Unverifiable { bounded_kernels: self.bounded_kernels.clone() })
    }

    /// Whether the first release may have read the model or the data for this run.
    pub(crate) fn may_be_from_first_release(&self) -> bool {
        match &self.record {
            Record::Generation(_) => self.format == 1,
            Record::Training(training) => training.may_be_from_first_release(),
            Record::Onnx(_) => false,
        }
    }
}

pub(crate) fn own_provenance(model: &ModelFiles, plugins: PluginLog) -> Provenance {
    Provenance {
        release: Some(RELEASE.into()),
        model: ModelRecord::of(model),
        plugins: Some(plugins),
    }
}
