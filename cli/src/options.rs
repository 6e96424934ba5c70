//! The options that several commands share.

use std::path::{Path, PathBuf};

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use isobit::models::{Activations, Download, Model, ModelOptions};
use isobit::{Attrs, CompileOptions, DType, Device, Error, Result, Tensor};

use crate::device_options::DeviceArgs;
use crate::metering::MeterArgs;
use crate::output;

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub(crate) struct SourceArgs {
    /// A Hugging Face id, ID:Q4_K_M or ID@REVISION, a folder, a GGUF file, or random:tiny, random:135m or random:8b, with an optional :TYPE [default: HuggingFaceTB/SmolLM2-135M-Instruct]
    #[arg(long)]
    model: Option<PathBuf>,
    /// Apply the LoRA adapter in this folder; without --model, to the model that it names
    #[arg(long, value_name = "DIR", value_parser = clap::builder::PathBufValueParser::new().try_map(adapter_folder))]
    lora_adapter: Option<PathBuf>,
    /// The most tokens in a sequence [default: the model's limit, up to 8192, or 1024 on ane]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    /// The arithmetic of quantised matrices: int8 is faster, and gives other results [default: f32]
    #[arg(long, value_name = "TYPE", value_parser = activations())]
    activations: Option<Activations>,
    /// For the ane backend, the most MiB of weights in a shard [default: 900]
    #[arg(long, value_name = "N", value_parser = mebibytes)]
    shard_mb: Option<usize>,
}

pub(crate) fn activations() -> impl TypedValueParser<Value = Activations> {
    PossibleValuesParser::new(["f32", "int8"]).try_map(|name| name.parse::<Activations>())
}

/// Alone, the flag's value is loaded as a model's name, so it must be no other kind of name.
fn adapter_folder(path: PathBuf) -> Result<PathBuf> {
    isobit::internal::files::folder::expect_adapter(&path).map(|()| path)
}

pub(crate) fn saved_dtype() -> impl TypedValueParser<Value = DType> {
    PossibleValuesParser::new(["f32", "bf16"]).try_map(|name| name.parse::<DType>())
}

/// Gives bytes.
fn mebibytes(text: &str) -> Result<usize, &'static str> {
    let size = text.parse().ok().filter(|&size: &f64| size >= 0.0);
    size.map(|size| (size * 1048576.0) as usize).ok_or("give a number, 0 or more")
}

impl SourceArgs {
    /// The name to load. An adapter's folder stands for the model that it names.
    pub(crate) fn model(&self) -> &Path {
        self.given_model().unwrap_or(Path::new(DEFAULT_MODEL))
    }

    pub(crate) fn given_model(&self) -> Option<&Path> {
        self.model.as_deref().or(self.lora_adapter.as_deref())
    }

    /// The adapter, if it goes with another name than its own.
    pub(crate) fn separate_adapter(&self) -> Option<&Path> {
        self.model.as_ref().and(self.lora_adapter.as_deref())
    }

    /// The flags that only a language model can use, and whether each was given.
    pub(crate) fn language_flags(&self) -> Vec<(&'static str, bool)> {
        let mut flags = self.decoder_flags().to_vec();
        flags.push(("--context", self.context.is_some()));
        flags
    }

    /// Those of them that a text encoder does not take either.
    pub(crate) fn decoder_flags(&self) -> [(&'static str, bool); 3] {
        [
            ("--lora-adapter", self.lora_adapter.is_some()),
            ("--activations", self.activations.is_some()),
            ("--shard-mb", self.shard_mb.is_some()),
        ]
    }

    pub(crate) fn load(&self, device: &Device, compile: CompileOptions) -> Result<Model> {
        Model::load_with(self.model(), device, &self.options(compile))
    }

    pub(crate) fn options(&self, compile: CompileOptions) -> ModelOptions {
        let mut options = loading(compile).activations(self.activations.unwrap_or_default());
        if let Some(tokens) = self.context {
            options = options.context(tokens);
        }
        if let Some(folder) = self.separate_adapter() {
            options = options.lora_adapter(folder);
        }
        if let Some(bytes) = self.shard_mb {
            options = options.shard_bytes(bytes);
        }
        options
    }
}

#[derive(Args)]
pub(crate) struct CacheArgs {
    /// The most MiB of KV cache; when it is full, prompts wait [default: a context for each of --batch, up to 4096]
    #[arg(long, value_name = "N", value_parser = mebibytes)]
    cache_mb: Option<usize>,
}

impl CacheArgs {
    pub(crate) fn is_given(&self) -> bool {
        self.cache_mb.is_some()
    }

    pub(crate) fn apply(&self, options: ModelOptions) -> ModelOptions {
        match self.cache_mb {
            Some(bytes) => options.cache_bytes(bytes as u64),
            None => options,
        }
    }
}

/// Options that show a download's progress.
pub fn loading(compile: CompileOptions) -> ModelOptions {
    let bar = progress_bar("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}");
    ModelOptions::new().compile(compile).on_download(move |download| show(&bar, download))
}

#[derive(Args)]
pub(crate) struct ModelArgs {
    #[command(flatten)]
    pub(crate) source: SourceArgs,
    #[command(flatten)]
    pub(crate) device: DeviceArgs,
}

impl ModelArgs {
    pub(crate) fn load(&self) -> Result<Model> {
        self.load_on(&self.device.open()?, |options| options)
    }

    /// The meter finds its period while the model loads.
    pub(crate) fn load_metered(
        &self,
        meter: &MeterArgs,
        adjust: impl FnOnce(ModelOptions) -> ModelOptions,
    ) -> Result<Model> {
        self.load_on(&meter.prepare(self.device.open()?)?, adjust)
    }

    pub(crate) fn load_on(
        &self,
        device: &Device,
        adjust: impl FnOnce(ModelOptions) -> ModelOptions,
    ) -> Result<Model> {
        let options = adjust(self.source.options(self.device.compile()));
        let model = Model::load_with(self.source.model(), device, &options)?;
        note_bounded(&model.bounded_kernels());
        Ok(model)
    }
}

pub(crate) fn note_bounded(kernels: &[String]) {
    let bounded = kernels.join(", ");
    if !bounded.is_empty() {
        output::note(format_args!(
            "note: results are not exact, since these bounded kernels run: {bounded}"
        ));
    }
}

/// Reads a NumPy file, with a note if float64 values were rounded.
pub(crate) fn read_npy(path: &Path) -> Result<Tensor> {
    let (tensor, rounded) = isobit::formats::npy::read_rounding(path)?;
    if rounded > 0 {
        let (path, len) = (path.display(), tensor.ty().len());
        output::note(format_args!(
            "note: {path}: {rounded} of {len} float64 values were rounded to f32"
        ));
    }
    Ok(tensor)
}

/// An op's attributes.
#[derive(Args)]
pub(crate) struct AttrArgs {
    /// An attribute of the op, such as axis=0; repeat for more
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

impl AttrArgs {
    pub(crate) fn attrs(&self) -> Result<Attrs> {
        self.set.iter().try_fold(Attrs::new(), |attrs, setting| {
            let wrong = || Error::invalid(format!("--set takes KEY=VALUE, not `{setting}`"));
            setting
                .split_once('=')
                .map(|(key, value)| attrs.with(key.trim(), value))
                .ok_or_else(wrong)
        })
    }
}

/// A bar on stderr, which shows only on a terminal and is gone once dropped.
pub(crate) fn progress_bar(template: &str) -> ProgressBar {
    let style =
        ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear)
}

fn show(bar: &ProgressBar, download: &Download<'_>) {
    if bar.message() != download.file {
        if bar.is_hidden() {
            output::note(format_args!("downloading {}", download.file));
        }
        bar.reset();
        bar.set_message(download.file.to_string());
    }
    bar.set_length(download.total.unwrap_or(download.done));
    bar.set_position(download.done);
}

/// A prompt as plain text or as ids.
#[derive(Args)]
pub(crate) struct TokenArgs {
    /// Plain text, tokenised without the chat template
    #[arg(conflicts_with = "tokens")]
    text: Option<String>,
    /// Token ids, separated by commas
    #[arg(long, value_name = "IDS", allow_hyphen_values = true)]
    tokens: Option<String>,
}

impl TokenArgs {
    pub(crate) fn is_given(&self) -> bool {
        self.text.is_some() || self.tokens.is_some()
    }

    pub(crate) fn ids(&self, model: &Model) -> Result<Vec<u32>> {
        let Some(list) = &self.tokens else {
            return model.encode(non_empty(self.text.as_deref().unwrap_or_default())?);
        };
        let wrong = |id: &str| {
            Error::invalid(format!("`{id}` is not a token id from 0 to {}", model.vocabulary() - 1))
        };
        let ids = list
            .split(|c: char| ",[]".contains(c) || c.is_whitespace())
            .filter(|id| !id.is_empty());
        ids.map(|id| id.parse().map_err(|_| wrong(id))).collect()
    }
}

/// An empty text may still encode to a start token, so it is refused before that.
fn non_empty(prompt: &str) -> Result<&str> {
    if prompt.is_empty() { Err(Error::invalid("the prompt is empty")) } else { Ok(prompt) }
}
