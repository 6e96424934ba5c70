//! A loaded model.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use isobit_core::float::with_standard_mode;
use isobit_core::{Error, Graph, Result, Tensor, ensure};
use isobit_ops::Sampling;
use isobit_runtime::{CompileOptions, Device, Program};

use crate::chat::ChatTemplate;
use crate::config::Config;
use crate::folder::Folder;
use crate::llama::Llama;
use crate::recent::Recent;
use crate::step::{self, Head};
use crate::text::Tokenizer;
use crate::weights::Safetensors;
use crate::{Conversation, Message, ModelOptions, random};

const DEFAULT_CONTEXT: usize = 8192;
const GREEDY: Head = Head::Next(Sampling::greedy());
const CACHED_PROGRAMS: usize = 16;

/// A language model with its weights on a device. Clones are cheap, and threads can share one.
#[derive(Clone)]
pub struct Model(Arc<Loaded>);

struct Loaded {
    llama: Llama,
    tokenizer: Tokenizer,
    template: Option<ChatTemplate>,
    device: Device,
    compile: CompileOptions,
    /// Greedy decoding. Holding it keeps the packed weights on the device.
    decode: Program,
    programs: Mutex<Recent<(usize, Head), Program>>,
}

impl Model {
    /// Loads a folder, a Hugging Face id such as `HuggingFaceTB/SmolLM2-135M-Instruct`, `random:tiny`
    /// or `random:135m`.
    pub fn load(model: impl AsRef<Path>, device: &Device) -> Result<Self> {
        Self::load_with(model, device, &ModelOptions::new())
    }

    /// Loads with options.
    pub fn load_with(
        model: impl AsRef<Path>,
        device: &Device,
        options: &ModelOptions,
    ) -> Result<Self> {
        let model = model.as_ref();
        let (llama, tokenizer, template) = with_standard_mode(|| read(model, options))?;
        let decode = device
            .compile_with(&step::graph(&llama, llama.context, 1, GREEDY)?, &options.compile)?;
        let (device, compile, programs) =
            (device.clone(), options.compile.clone(), Mutex::new(Recent::new(CACHED_PROGRAMS)));
        Ok(Self(Arc::new(Loaded { llama, tokenizer, template, device, compile, decode, programs })))
    }

    /// Starts a sequence with an empty cache of its own.
    pub fn conversation(&self) -> Conversation {
        Conversation::new(self)
    }

    /// The device that holds the weights.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The most tokens in a conversation.
    pub fn context(&self) -> usize {
        self.0.llama.context
    }

    /// The number of token ids.
    pub fn vocabulary(&self) -> usize {
        self.0.llama.config.vocabulary
    }

    /// The tokens that end a generation.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.0.llama.config.stops
    }

    /// Whether the model has a chat template. Base models do not.
    pub fn has_chat_template(&self) -> bool {
        self.0.template.is_some()
    }

    /// The ids of a plain text, with the start token if the tokenizer adds one.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.0.tokenizer.encode(text, true)
    }

    /// The prompt that the chat template makes of messages, ending where the model's reply begins.
    pub fn render(&self, messages: &[Message]) -> Result<String> {
        ensure!(messages.iter().any(|message| !message.content.is_empty()), "the prompt is empty");
        let template = self.0.template.as_ref();
        template
            .ok_or_else(|| {
                Error::unsupported("the model has no chat template; give it plain text")
            })?
            .render(messages)
    }

    /// The ids of the [rendered](Self::render) messages.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        self.0.tokenizer.encode(&self.render(messages)?, false)
    }

    /// The text of ids, without special tokens.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.check_ids(tokens)?;
        self.0.tokenizer.decode(tokens)
    }

    /// The log-probability of each token after the first, given those before it. These are the bits
    /// that [`Token::logprob`](crate::Token::logprob) has.
    pub fn score(&self, tokens: &[u32]) -> Result<Vec<f32>> {
        self.conversation().score(tokens)
    }

    /// The logits after each token, `[tokens, vocabulary]`, computed `chunk` tokens at a step.
    /// The chunk size changes no bit.
    pub fn logits(&self, tokens: &[u32], chunk: usize) -> Result<Tensor> {
        self.conversation().logits(tokens, chunk)
    }

    /// The graph that takes `tokens` from an empty cache to their logits, with its inputs.
    pub fn logits_graph(&self, tokens: &[u32]) -> Result<(Graph, Vec<(&'static str, Tensor)>)> {
        self.check_prompt(tokens)?;
        Ok((
            step::graph(&self.0.llama, tokens.len(), tokens.len(), Head::Logits)?,
            step::inputs(tokens, 0)?.into(),
        ))
    }

    /// The program that decodes one token greedily. Its plan shows the kernels in use.
    pub fn decode_program(&self) -> &Program {
        &self.0.decode
    }

    pub(crate) fn tokenizer(&self) -> &Tokenizer {
        &self.0.tokenizer
    }

    pub(crate) fn program(&self, tokens: usize, head: Head) -> Result<Program> {
        if (tokens, head) == (1, GREEDY) {
            return Ok(self.0.decode.clone());
        }
        let compile = || {
            self.0.device.compile_with(
                &step::graph(&self.0.llama, self.context(), tokens, head)?,
                &self.0.compile,
            )
        };
        self.0
            .programs
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .get_or((tokens, head), compile)
            .cloned()
    }

    pub(crate) fn check_prompt(&self, tokens: &[u32]) -> Result<()> {
        let (len, context, limit) =
            (tokens.len(), self.context(), self.0.llama.config.max_positions);
        ensure!(len > 0, "the prompt is empty");
        let remedy = if len <= limit { "shorten it or raise the context" } else { "shorten it" };
        ensure!(
            len <= context,
            "the prompt has {len} tokens, but the context holds {context}; {remedy}"
        );
        self.check_ids(tokens)
    }

    pub(crate) fn check_ids(&self, tokens: &[u32]) -> Result<()> {
        match tokens.iter().find(|&&token| token as usize >= self.vocabulary()) {
            Some(token) => Err(Error::invalid(format!(
                "token id {token} is out of range 0 to {}",
                self.vocabulary() - 1
            ))),
            None => Ok(()),
        }
    }
}

fn read(model: &Path, options: &ModelOptions) -> Result<(Llama, Tokenizer, Option<ChatTemplate>)> {
    if let Some(name) = model.to_str().and_then(|name| name.strip_prefix(random::PREFIX)) {
        let config = random::config(name)?;
        let context = context(&config, options)?;
        return Ok((
            Llama::new(config, &random::RandomWeights, context)?,
            Tokenizer::Bytes,
            Some(ChatTemplate::plain()),
        ));
    }
    let folder = locate(model, options)?;
    let config = Config::read(&folder)?;
    let context = context(&config, options)?;
    let llama = Llama::new(config, &Safetensors::open(&folder)?, context)?;
    Ok((llama, Tokenizer::read(&folder)?, ChatTemplate::read(&folder)?))
}

fn context(config: &Config, options: &ModelOptions) -> Result<usize> {
    let limit = config.max_positions;
    let context = options.context.unwrap_or(limit.min(DEFAULT_CONTEXT));
    ensure!(
        (1..=limit).contains(&context),
        "the context must be from 1 to the model's {limit} tokens, not {context}"
    );
    Ok(context)
}

fn locate(model: &Path, options: &ModelOptions) -> Result<Folder> {
    if model.is_dir() {
        return Ok(Folder(model.into()));
    }
    ensure!(
        !model.exists(),
        "{} is a file; give the folder that holds config.json and the safetensors",
        model.display()
    );
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    let id = model.to_str().filter(|id| {
        id.split_once('/').is_some_and(|(owner, name)| is_part(owner) && is_part(name))
    });
    let id = id.ok_or_else(|| {
        Error::io(model, "there is no such folder, and it is not a Hugging Face id like owner/name")
    })?;
    #[cfg(feature = "hub")]
    return crate::hub::fetch(id, options.on_download.as_deref());
    #[cfg(not(feature = "hub"))]
    {
        let _ = &options.on_download;
        Err(Error::unsupported(format!(
            "{id}: there is no such folder, and downloading needs the `hub` feature"
        )))
    }
}

impl std::fmt::Debug for Model {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Model({} layers on {})", self.0.llama.config.layers, self.0.device)
    }
}
