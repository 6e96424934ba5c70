//! Text embeddings, from the BERT family's encoders in sentence-transformers' folders.
//!
//! | Module | Job |
//! |---|---|
//! | `config` | The encoder's settings, and its tensors' names |
//! | `modules` | Prompts, pooling and normalising, as the folder asks for them |
//! | `graph` | The graph of a batch of texts |

mod config;
mod graph;
mod modules;

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use isobit_core::float::with_standard_mode;
use isobit_core::{DType, Error, Result, Tensor, TensorType, ensure};
use isobit_formats::folder::Folder;
use isobit_hub::ModelKind;
use isobit_runtime::{CompileOptions, Device, Instance, Program};
use isobit_text::Tokenizer;
use parking_lot::Mutex;

use self::config::EncoderConfig;
pub(crate) use self::config::is_encoder;
use self::graph::Encoder;
use self::modules::Modules;
use crate::lru::Lru;
use crate::weights::SafetensorsWeights;
use crate::{Activations, ModelOptions, step};

/// The most tokens in a step, with their padding, unless one text has more.
const STEP_TOKENS: usize = 768;
/// Texts are padded to a multiple of this, so that fewer shapes are compiled.
const LENGTH_STEP: usize = 4;
const CACHED_PROGRAMS: usize = 64;

/// How texts become tokens.
#[derive(Clone, Debug, Default)]
pub struct EmbedOptions {
    truncate: bool,
    prompt_name: Option<String>,
}

impl EmbedOptions {
    /// The defaults: the model's default prompt if it has one, and an error for a text that is too long.
    pub fn new() -> Self {
        Self::default()
    }

    /// Cuts the end off a text that has more than [`Embedder::max_tokens`].
    #[must_use]
    pub fn truncate(self, truncate: bool) -> Self {
        Self { truncate, ..self }
    }

    /// Puts the model's prompt of this name, such as `query`, before each text.
    #[must_use]
    pub fn prompt_name(self, name: impl Into<String>) -> Self {
        Self { prompt_name: Some(name.into()), ..self }
    }
}

/// A text as an encoder reads it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct EncodedText {
    /// Its ids, with any prompt and the tokenizer's start and end tokens.
    pub tokens: Vec<u32>,
    /// How many tokens were cut off its end.
    pub truncated_tokens: usize,
}

impl AsRef<[u32]> for EncodedText {
    fn as_ref(&self) -> &[u32] {
        &self.tokens
    }
}

/// A text encoder with its weights on a device. Clones are cheap, and threads can share one.
///
/// A text's vector has the same bits alone and among any others.
#[derive(Clone)]
pub struct Embedder(Arc<Shared>);

struct Shared {
    encoder: Encoder,
    tokenizer: Tokenizer,
    max_tokens: usize,
    device: Device,
    compile: CompileOptions,
    /// By texts and tokens. There is always one, which keeps the packed weights on the device.
    programs: Mutex<Lru<[usize; 2], Program>>,
    /// The instance that ran last, unless a thread is using it.
    idle: Mutex<Option<([usize; 2], Instance)>>,
    bounded_kernels: Mutex<BTreeSet<String>>,
}

fn check_config(folder: &Folder) -> Result<ModelKind> {
    EncoderConfig::read(folder).map(|_| ModelKind::Encoder)
}

impl Embedder {
    /// Loads a folder, or a Hugging Face id such as `sentence-transformers/all-MiniLM-L6-v2`.
    pub fn load(model: impl AsRef<Path>, device: &Device) -> Result<Self> {
        Self::load_with(model, device, &ModelOptions::new())
    }

    /// Loads with options. A context takes the place of the folder's limit on a text's tokens.
    pub fn load_with(
        model: impl AsRef<Path>,
        device: &Device,
        options: &ModelOptions,
    ) -> Result<Self> {
        let model = model.as_ref();
        ensure!(options.activations == Activations::F32, "an encoder has no int8 activations");
        ensure!(options.shard_bytes.is_none(), "an encoder is not cut into shards");
        ensure!(
            !model.to_string_lossy().starts_with(crate::random::PREFIX),
            "{} is a language model, not an encoder",
            model.display()
        );
        let not_a_folder = || {
            Error::unsupported("an encoder is a folder of safetensors, not one file").in_file(model)
        };
        if model.is_file() {
            return Err(not_a_folder());
        }
        let located = isobit_hub::locate(model, check_config, options.on_download.as_deref())?;
        if located.gguf.is_some() {
            return Err(not_a_folder());
        }
        let folder = &located.folder;
        if folder.has(isobit_formats::folder::ADAPTER_CONFIG) {
            return Err(Error::unsupported("it has an adapter; merge that into the model first")
                .in_file(model));
        }
        let shared = with_standard_mode(|| -> Result<Shared> {
            let config = EncoderConfig::read(folder)?;
            let modules = Modules::read(folder)?;
            let tokenizer = Tokenizer::read_for_encoder(folder, modules.lowercases)?;
            let most = config.max_tokens();
            let own = modules.max_tokens.unwrap_or(most).min(most);
            let max_tokens =
                options.context.unwrap_or(own.min(options.context_up_to.unwrap_or(own)));
            let least = tokenizer.affixes().prefix.len() + tokenizer.affixes().suffix.len() + 1;
            ensure!(
                (least..=most).contains(&max_tokens),
                "the context must be from {least} to the model's {most} tokens, not {max_tokens}"
            );
            Ok(Shared {
                encoder: Encoder::new(config, modules, SafetensorsWeights::open(folder)?),
                tokenizer,
                max_tokens,
                device: device.clone(),
                compile: options.compile.clone(),
                programs: Mutex::new(Lru::new(CACHED_PROGRAMS)),
                idle: Mutex::default(),
                bounded_kernels: Mutex::default(),
            })
        })?;
        let embedder = Self(Arc::new(shared));
        embedder.program([1, LENGTH_STEP])?;
        Ok(embedder)
    }

    /// The device that holds the weights.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The elements of each vector.
    pub fn size(&self) -> usize {
        self.0.encoder.size()
    }

    /// The most tokens in a text, with its prompt and its start and end tokens.
    pub fn max_tokens(&self) -> usize {
        self.0.max_tokens
    }

    /// The bounded kernels in any program that it has compiled so far. With none, its results are the reference's.
    pub fn bounded_kernels(&self) -> Vec<String> {
        self.0.bounded_kernels.lock().iter().cloned().collect()
    }

    /// The f32 vectors of some texts, `[texts, size]`. An error counts texts from 1.
    pub fn embed(&self, texts: &[impl AsRef<str>], options: &EmbedOptions) -> Result<Tensor> {
        self.embed_tokens(&self.encode_all(texts, options)?)
    }

    /// [`Self::encode`] for each of some texts. An error counts them from 1.
    pub fn encode_all(
        &self,
        texts: &[impl AsRef<str>],
        options: &EmbedOptions,
    ) -> Result<Vec<EncodedText>> {
        self.prompt(options)?;
        let encode = |(number, text): (usize, _)| {
            self.encode(AsRef::as_ref(text), options)
                .map_err(|error| error.about(format_args!("text {number}")))
        };
        (1..).zip(texts).map(encode).collect()
    }

    /// A text's tokens. As in sentence-transformers, a special token that the text spells becomes that token.
    pub fn encode(&self, text: &str, options: &EmbedOptions) -> Result<EncodedText> {
        let affixes = self.0.tokenizer.affixes();
        let max_tokens = self.max_tokens();
        let room = max_tokens - affixes.suffix.len();
        let mut tokens = affixes.prefix.clone();
        let mut truncated = 0;
        self.0.tokenizer.for_each_token(
            &format!("{}{text}", self.prompt(options)?),
            &mut |(id, _)| {
                if tokens.len() < room { tokens.push(id) } else { truncated += 1 }
            },
        )?;
        if truncated > 0 && !options.truncate {
            let len = max_tokens + truncated;
            let message = format!(
                "it has {len} tokens, but the model reads {max_tokens}; split it, or cut it with --truncate or the option `truncate`"
            );
            return Err(Error::context_too_long(len, max_tokens, message));
        }
        tokens.extend(&affixes.suffix);
        ensure!(!tokens.is_empty(), "it has no tokens");
        Ok(EncodedText { tokens, truncated_tokens: truncated })
    }

    /// [`Self::embed`] for ids.
    pub fn embed_tokens(&self, texts: &[impl AsRef<[u32]>]) -> Result<Tensor> {
        let texts: Vec<&[u32]> = texts.iter().map(AsRef::as_ref).collect();
        for (number, tokens) in (1..).zip(&texts) {
            self.check_tokens(tokens)
                .map_err(|error| error.about(format_args!("text {number}")))?;
        }
        // Neighbours in this order need little padding.
        let mut order: Vec<usize> = (0..texts.len()).collect();
        order.sort_by_key(|&number| Reverse(texts[number].len()));
        let size = self.size();
        Tensor::filled_by(TensorType::new(DType::F32, [texts.len(), size])?, |bytes| {
            let vectors: &mut [f32] = bytemuck::cast_slice_mut(bytes);
            let mut rest = &order[..];
            while let Some(&longest) = rest.first() {
                let tokens = texts[longest].len().next_multiple_of(LENGTH_STEP);
                let fitting = rest.iter().take((STEP_TOKENS / tokens).max(1));
                let count = fitting
                    .take_while(|&&number| 2 * (texts[number].len() + LENGTH_STEP) > tokens)
                    .count();
                let (numbers, later) = rest.split_at(count);
                let step = self
                    .step(&Vec::from_iter(numbers.iter().map(|&number| texts[number])), tokens)?;
                for (&number, vector) in numbers.iter().zip(step.values::<f32>()?.chunks(size)) {
                    ensure!(
                        vector.iter().all(|value| value.is_finite()),
                        "the vector of text {} is not finite; the weights may be damaged",
                        number + 1
                    );
                    vectors[number * size..][..size].copy_from_slice(vector);
                }
                rest = later;
            }
            Ok(())
        })
    }

    /// The text that goes before each of the user's.
    #[doc(hidden)]
    pub fn prompt(&self, options: &EmbedOptions) -> Result<&str> {
        let modules = &self.0.encoder.modules;
        let Some(name) = options.prompt_name.as_ref().or(modules.default_prompt.as_ref()) else {
            return Ok("");
        };
        let Some(prompt) = modules.prompts.get(name) else {
            let known: Vec<&String> = modules.prompts.keys().collect();
            return Err(Error::invalid(format!(
                "the model has no prompt named {name:?}; it has {known:?}"
            )));
        };
        if !prompt.is_empty() && !modules.pools_prompt {
            return Err(Error::unsupported(
                "the model's pooling has `include_prompt` false, which is not supported",
            ));
        }
        Ok(prompt)
    }

    fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        let len = tokens.len();
        let max_tokens = self.max_tokens();
        ensure!(len > 0, "it has no tokens");
        if len > max_tokens {
            let message = format!("it has {len} tokens, but the model reads {max_tokens}");
            return Err(Error::context_too_long(len, max_tokens, message));
        }
        let vocab_size = self.0.encoder.config.vocab_size;
        match tokens.iter().find(|&&id| id as usize >= vocab_size) {
            Some(&id) => Err(Error::index_out_of_range(
                id.into(),
                format!("token id {id} is out of range 0 to {}", vocab_size - 1),
            )),
            None => Ok(()),
        }
    }

    /// Embeds texts that are padded to `tokens`.
    fn step(&self, texts: &[&[u32]], tokens: usize) -> Result<Tensor> {
        let mut ids = vec![0; texts.len() * tokens];
        let mut positions = ids.clone();
        for (number, text) in texts.iter().enumerate() {
            ids[number * tokens..][..text.len()].copy_from_slice(text);
            positions[number * tokens..][..text.len()]
                .copy_from_slice(&self.0.encoder.config.positions_of(text));
        }
        let lengths: Vec<i32> = texts.iter().map(|text| text.len() as i32).collect();

        let shape = [texts.len(), tokens];
        let idle = self.0.idle.lock().take().filter(|(idle_shape, _)| *idle_shape == shape);
        let mut instance = match idle {
            Some((_, instance)) => instance,
            None => self.program(shape)?.instance()?,
        };
        instance.set("tokens", &step::i32_vector(&ids)?)?;
        instance.set("positions", &step::i32_vector(&positions)?)?;
        instance.set_values("lengths", &lengths)?;
        instance.step()?;
        let vectors = instance.get("vectors");
        *self.0.idle.lock() = Some((shape, instance));
        vectors
    }

    fn program(&self, shape: [usize; 2]) -> Result<Program> {
        let mut programs = self.0.programs.lock();
        let program = programs.get_or_insert(shape, |&[texts, tokens]| {
            let program = self
                .0
                .device
                .compile_with(&self.0.encoder.graph(texts, tokens)?, &self.0.compile)?;
            self.0.bounded_kernels.lock().extend(program.plan().bounded_kernels());
            Ok(program)
        })?;
        Ok(program.clone())
    }
}

impl std::fmt::Debug for Embedder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Embedder({} layers on {})", self.0.encoder.config.layers, self.device())
    }
}
