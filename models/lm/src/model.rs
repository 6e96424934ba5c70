//! A loaded model.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use isobit_core::{Error, Graph, Result, Tensor, ensure};
use isobit_ops::Sampling;
use isobit_runtime::{CompileOptions, Device, Program};
use parking_lot::Mutex;

use crate::chat::Templates;
use crate::conversation::PREFILL_CHUNK;
use crate::network::Network;
use crate::parameters::Parameters;
use crate::recent::Recent;
use crate::sharded::Sharded;
use crate::source::{self, Text};
use crate::step::{self, Head};
use crate::text::Tokenizer;
use crate::{Conversation, ModelOptions};

const CACHED_PROGRAMS: usize = 16;

/// A language model with its weights on a device. Clones are cheap, and threads can share one.
#[derive(Clone)]
pub struct Model {
    loaded: Arc<Loaded>,
    stops: Arc<[u32]>,
}

struct Loaded {
    network: Network,
    text: Arc<Text>,
    device: Device,
    compile: CompileOptions,
    sharded: Option<Sharded>,
    /// Greedy decoding. Holding it keeps the packed weights on the device.
    decode: Program,
    programs: Mutex<Recent<(usize, Head), Program>>,
    bounded: Mutex<BTreeSet<String>>,
}

impl Model {
    /// Loads a folder, a GGUF file, a Hugging Face id such as `HuggingFaceTB/SmolLM2-135M-Instruct` with or without
    /// `@revision`, `random:tiny` or `random:135m`.
    pub fn load(model: impl AsRef<Path>, device: &Device) -> Result<Self> {
        Self::load_with(model, device, &ModelOptions::new())
    }

    /// Loads with options.
    pub fn load_with(
        model: impl AsRef<Path>,
        device: &Device,
        options: &ModelOptions,
    ) -> Result<Self> {
        let reading = Sharded::options(device, options);
        let (network, text) = source::open(model.as_ref(), &reading)?;
        let files = match &network.parameters {
            Parameters::Fixed(weights, _) if options.for_receipts => weights.files(),
            _ => Vec::new(),
        };
        std::thread::scope(|scope| {
            // Each file keeps its hash. What fails here is tried again, and reported, when a receipt needs it.
            let hash = || files.iter().try_for_each(|(_, file)| file.hash().map(drop));
            let _thread =
                (!files.is_empty()).then(|| std::thread::Builder::new().spawn_scoped(scope, hash));
            let reader = std::thread::Builder::new().spawn_scoped(scope, &text);
            let text = || match reader {
                Ok(reader) => {
                    reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                }
                Err(_) => text(),
            };
            Self::new(network, text, device, &options.compile, options.shard_bytes)
        })
    }

    /// `text` is asked for once the weights are on the device.
    pub(crate) fn new(
        network: Network,
        text: impl FnOnce() -> Result<Arc<Text>>,
        device: &Device,
        compile: &CompileOptions,
        shard_bytes: Option<usize>,
    ) -> Result<Self> {
        let sharded = Sharded::new(&network, device, compile, shard_bytes)?;
        let decode = match &sharded {
            Some(sharded) => sharded.host.compile(&step::from_logits(
                network.config.vocabulary,
                1,
                &greedy(),
            )?)?,
            None => device
                .compile_with(&step::graph(&network, network.context, 1, &greedy())?, compile)?,
        };
        let (device, compile) = (device.clone(), compile.clone());
        let in_shards = sharded.iter().flat_map(|sharded| sharded.kernels.clone());
        let bounded = Mutex::new(in_shards.chain(decode.plan().bounded_kernels()).collect());
        let programs = Mutex::new(Recent::new(CACHED_PROGRAMS));
        let text = text()?;
        let stops = [&network.config.stops[..], &text.stops].concat();
        let loaded =
            Arc::new(Loaded { network, text, device, compile, sharded, decode, programs, bounded });
        Ok(Self { loaded, stops: Arc::default() }.stopping_at(&stops))
    }

    /// The same model with more stop tokens. Those that it could never give are left out.
    pub(crate) fn stopping_at(&self, more: &[u32]) -> Self {
        let mut seen = BTreeSet::new();
        let all = self.stops.iter().chain(more).copied();
        let stops =
            all.filter(|&id| (id as usize) < self.vocabulary() && seen.insert(id)).collect();
        Self { loaded: self.loaded.clone(), stops }
    }

    /// Starts a sequence with an empty cache of its own.
    pub fn conversation(&self) -> Conversation {
        Conversation::new(self)
    }

    /// The device that holds the weights.
    pub fn device(&self) -> &Device {
        &self.loaded.device
    }

    /// The most tokens in a conversation.
    pub fn context(&self) -> usize {
        self.loaded.network.context
    }

    /// The number of token ids.
    pub fn vocabulary(&self) -> usize {
        self.loaded.network.config.vocabulary
    }

    /// The tokens that end a generation: those of the model's configs, and its tokenizer's end token.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.stops
    }

    /// Whether the model has a chat template. Base models do not.
    pub fn has_chat_template(&self) -> bool {
        self.loaded.text.templates.is_some()
    }

    /// The ids of a plain text, with the start token if the tokenizer adds one. A special token that it
    /// spells becomes that token.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.loaded.text.tokenizer.encode_framed(text)
    }

    /// The text of ids, without special tokens.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.check_ids(tokens)?;
        self.loaded.text.tokenizer.decode(tokens)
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
    pub fn logits_graph(&self, tokens: &[u32]) -> Result<(Graph, Vec<(String, Tensor)>)> {
        self.check_prompt(tokens)?;
        Ok((
            step::graph(&self.loaded.network, tokens.len(), tokens.len(), &Head::Logits)?,
            step::inputs(&[(tokens, 0)])?,
        ))
    }

    /// The program that decodes one token greedily. Its plan shows the kernels in use. On `ane` it is only the
    /// sampling, which the host does.
    pub fn decode_program(&self) -> &Program {
        &self.loaded.decode
    }

    /// The program that reads a full chunk of a prompt, and draws the next token greedily.
    #[doc(hidden)]
    pub fn prefill_program(&self) -> Result<Program> {
        self.program(PREFILL_CHUNK.min(self.context()), &greedy())
    }

    /// The bounded kernels in any program that it has compiled so far. With none, its results are the reference's.
    pub fn bounded_kernels(&self) -> Vec<String> {
        self.loaded.bounded.lock().iter().cloned().collect()
    }

    pub(crate) fn network(&self) -> &Network {
        &self.loaded.network
    }

    pub(crate) fn sharded(&self) -> Option<&Sharded> {
        self.loaded.sharded.as_ref()
    }

    pub(crate) fn text(&self) -> &Arc<Text> {
        &self.loaded.text
    }

    pub(crate) fn templates(&self) -> Result<&Templates> {
        let missing = || {
            Error::unsupported(
                "the model has no chat template; give it plain text, or put a chat_template.jinja in its folder",
            )
        };
        self.loaded.text.templates.as_ref().ok_or_else(missing)
    }

    pub(crate) fn compile_options(&self) -> &CompileOptions {
        &self.loaded.compile
    }

    pub(crate) fn compile(&self, graph: &Graph) -> Result<Program> {
        let program = self.loaded.device.compile_with(graph, &self.loaded.compile)?;
        self.loaded.bounded.lock().extend(program.plan().bounded_kernels());
        Ok(program)
    }

    pub(crate) fn tokenizer(&self) -> &Tokenizer {
        &self.loaded.text.tokenizer
    }

    pub(crate) fn program(&self, tokens: usize, head: &Head) -> Result<Program> {
        if (tokens, head) == (1, &greedy()) {
            return Ok(self.loaded.decode.clone());
        }
        let compile = || match self.sharded() {
            Some(sharded) => {
                sharded.host.compile(&step::from_logits(self.vocabulary(), tokens, head)?)
            }
            None => self.compile(&step::graph(&self.loaded.network, self.context(), tokens, head)?),
        };
        self.loaded.programs.lock().get_or((tokens, head.clone()), compile).cloned()
    }

    pub(crate) fn check_prompt(&self, tokens: &[u32]) -> Result<()> {
        let (len, context, limit) =
            (tokens.len(), self.context(), self.loaded.network.config.max_positions);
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

fn greedy() -> Head {
    Head::Next(vec![Sampling::greedy()])
}

impl std::fmt::Debug for Model {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Model({} layers on {})", self.loaded.network.config.layers, self.loaded.device)
    }
}
