//! A loaded model.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;

use isobit_core::{Error, Graph, Result, Tensor, ensure};
use isobit_runtime::{Device, Program};
use isobit_text::{Chat, Message, Prompt, Templates, Tokenizer};
use parking_lot::Mutex;

use crate::decoder::{self, Decoder};
use crate::grammar::Vocabulary;
use crate::load::{Assets, ModelSource};
use crate::network::Network;
use crate::sampler::DrawShape;
use crate::{Activations, Config, ModelOptions, PluginLog, graph_decoder, step};

/// A language model with its weights on a device. Clones are cheap, and threads can share one.
#[derive(Clone)]
pub struct Model {
    shared: Arc<Shared>,
    /// Training on chats adds stop tokens to one handle, so they are not shared.
    stop_tokens: Arc<[u32]>,
}

struct Shared {
    network: Network,
    assets: Arc<Assets>,
    device: Device,
    options: ModelOptions,
    decoder: Box<dyn Decoder>,
    compilations: AtomicU64,
    grammar_vocabulary: OnceLock<Result<Vocabulary>>,
    /// The programs that draw tokens, of which there can be only a few.
    draw_programs: Mutex<BTreeMap<DrawShape, Program>>,
    bounded_kernels: Mutex<BTreeSet<String>>,
    plugins: Mutex<PluginLog>,
}

impl Model {
    /// Loads a folder, a GGUF file, a Hugging Face id such as `HuggingFaceTB/SmolLM2-135M-Instruct` with or without
    /// `@revision`, a GGUF file on the hub as `ID:Q4_K_M`, or a seeded one such as `random:tiny`. A folder wins over an id,
    /// unless that starts with `hf://`. The folder of a LoRA adapter loads with the base model that it names.
    pub fn load(model: impl AsRef<Path>, device: &Device) -> Result<Self> {
        Self::load_with(model, device, &ModelOptions::new())
    }

    /// Loads with options.
    pub fn load_with(
        model: impl AsRef<Path>,
        device: &Device,
        options: &ModelOptions,
    ) -> Result<Self> {
        let default_context = decoder::factory_for(device).default_context();
        let source = ModelSource::open(model.as_ref(), options)?;
        let (network, asset_reader) = source.into_network(options, default_context)?;
        let files_to_hash =
            if options.for_receipts { network.parameters.files() } else { Vec::new() };

        // The files are hashed and the tokenizer is parsed while the device packs the weights.
        thread::scope(|scope| {
            if !files_to_hash.is_empty() {
                // Each file keeps its hash. What fails here is tried again, and reported, when a receipt needs it.
                let hash_all = || files_to_hash.iter().all(|(_, file)| file.hash().is_ok());
                let _ = thread::Builder::new().spawn_scoped(scope, hash_all);
            }
            let reader = thread::Builder::new().spawn_scoped(scope, || asset_reader.read());
            let assets = || match reader {
                Ok(reader) => {
                    reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                }
                Err(_) => asset_reader.read(),
            };
            Self::new(network, assets, device, options)
        })
    }

    /// The graphs of the steps that decode, read a short prompt, and read a full chunk of a long one.
    /// No weight is read.
    #[doc(hidden)]
    pub fn step_graphs(model: impl AsRef<Path>, options: &ModelOptions) -> Result<Vec<Graph>> {
        let source = ModelSource::open(model.as_ref(), options)?;
        let (network, _) = source.into_network(options, graph_decoder::DEFAULT_CONTEXT)?;
        graph_decoder::typical_graphs(&network)
    }

    /// `assets` is called once the weights are on the device.
    pub(crate) fn new(
        network: Network,
        assets: impl FnOnce() -> Result<Arc<Assets>>,
        device: &Device,
        options: &ModelOptions,
    ) -> Result<Self> {
        let decoder = decoder::factory_for(device).load(&network, device, options)?;
        let bounded_kernels = BTreeSet::from_iter(decoder.bounded_kernels());
        let assets = assets()?;
        let stop_tokens = [&network.config.stops[..], &assets.stops].concat();
        let shared = Shared {
            network,
            assets,
            device: device.clone(),
            // Neither a progress bar nor a checkpoint's open file may last as long as the model.
            options: ModelOptions { on_download: None, adapter: None, ..options.clone() },
            decoder,
            compilations: AtomicU64::new(0),
            grammar_vocabulary: OnceLock::new(),
            draw_programs: Mutex::default(),
            bounded_kernels: Mutex::new(bounded_kernels),
            plugins: Mutex::default(),
        };
        let model = Self { shared: Arc::new(shared), stop_tokens: Arc::default() };
        model.note_kernels(model.decode_program());
        Ok(model.with_stop_tokens(&stop_tokens))
    }

    /// The device that holds the weights.
    pub fn device(&self) -> &Device {
        &self.shared.device
    }

    /// The most tokens in a conversation.
    pub fn context(&self) -> usize {
        self.shared.network.context
    }

    /// The arithmetic of the quantised matrices.
    pub fn activations(&self) -> Activations {
        self.network().activations()
    }

    /// Whether the model has a LoRA adapter.
    pub fn has_adapter(&self) -> bool {
        self.network().adapter.is_some()
    }

    /// The number of token ids.
    pub fn vocabulary(&self) -> usize {
        self.config().vocab_size
    }

    /// The tokens that end a generation: those of the model's configs, and its tokenizer's end token.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.stop_tokens
    }

    /// Whether the model has a chat template. Base models do not.
    pub fn has_chat_template(&self) -> bool {
        self.shared.assets.templates.is_some()
    }

    /// The ids of a plain text, with the start token if the tokenizer adds one. A special token that the text
    /// spells becomes that token.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.tokenizer().encode_with_affixes(text)
    }

    /// The text of ids, without special tokens.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.check_ids(tokens)?;
        self.tokenizer().decode(tokens)
    }

    /// The prompt that the chat template makes of a chat.
    pub fn prompt(&self, chat: &Chat) -> Result<Prompt> {
        self.templates()?.prompt(self.tokenizer(), chat)
    }

    /// The text of the [prompt](Self::prompt) for messages alone.
    pub fn render(&self, messages: &[Message]) -> Result<String> {
        self.templates()?.render(self.tokenizer(), &Chat::new(messages))
    }

    /// The ids of the [prompt](Self::prompt) for messages alone.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        Ok(self.prompt(&Chat::new(messages))?.tokens)
    }

    /// The graph that takes `tokens` from an empty cache to their logits, with its inputs.
    pub fn logits_graph(&self, tokens: &[u32]) -> Result<(Graph, Vec<(String, Tensor)>)> {
        self.check_prompt(tokens)?;
        let graph = self.network().contiguous_graph(tokens.len(), tokens.len())?;
        Ok((graph, step::first_inputs(tokens)?))
    }

    /// The program that decodes one token greedily. Its plan shows the kernels in use. On a backend that runs the
    /// layers in a form of its own, the program only picks the token.
    pub fn decode_program(&self) -> &Program {
        self.decoder().decode_program()
    }

    /// The bounded kernels in any program that the model has compiled so far. With none, its results are the
    /// reference's.
    pub fn bounded_kernels(&self) -> Vec<String> {
        self.shared.bounded_kernels.lock().iter().cloned().collect()
    }

    pub(crate) fn assets(&self) -> &Arc<Assets> {
        &self.shared.assets
    }

    pub(crate) fn options(&self) -> &ModelOptions {
        &self.shared.options
    }

    pub(crate) fn decoder(&self) -> &dyn Decoder {
        &*self.shared.decoder
    }

    pub(crate) fn draw_program(&self, shape: DrawShape) -> Result<Program> {
        let mut programs = self.shared.draw_programs.lock();
        if let Some(program) = programs.get(&shape) {
            return Ok(program.clone());
        }
        let program = self.compile(&shape.graph(self.vocabulary())?)?;
        programs.insert(shape, program.clone());
        Ok(program)
    }

    pub(crate) fn grammar_vocabulary(&self) -> Result<&Vocabulary> {
        let vocabulary = self.shared.grammar_vocabulary.get_or_init(|| Vocabulary::new(self));
        vocabulary.as_ref().map_err(Error::clone)
    }

    fn note_kernels(&self, program: &Program) {
        self.shared.bounded_kernels.lock().extend(program.plan().bounded_kernels());
        self.shared.plugins.lock().add(self.device(), program.plan());
    }
}

#[doc(hidden)]
impl Model {
    pub fn network(&self) -> &Network {
        &self.shared.network
    }

    pub fn config(&self) -> &Config {
        &self.shared.network.config
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.shared.assets.tokenizer
    }

    /// The device's plug-ins, with their kernels in any program that the model has compiled so far.
    pub fn plugins(&self) -> PluginLog {
        self.shared.plugins.lock().clone()
    }

    pub fn templates(&self) -> Result<&Templates> {
        self.shared.assets.templates.as_ref().ok_or_else(|| {
            Error::unsupported(
                "the model has no chat template; give it plain text, or put a chat_template.jinja in its folder, which for a hub \
                 model `hf download ID --local-dir DIR` makes",
            )
        })
    }

    /// The same model with more stop tokens. Ids outside the vocabulary are left out.
    #[must_use]
    pub fn with_stop_tokens(&self, more: &[u32]) -> Self {
        let mut seen = BTreeSet::new();
        let all = self.stop_tokens.iter().chain(more).copied();
        let stop_tokens =
            all.filter(|&id| (id as usize) < self.vocabulary() && seen.insert(id)).collect();
        Self { shared: self.shared.clone(), stop_tokens }
    }

    /// Compiles a graph that holds the model, with the model's own options.
    pub fn compile(&self, graph: &Graph) -> Result<Program> {
        let program = self.device().compile_with(graph, &self.shared.options.compile)?;
        self.note_kernels(&program);
        self.shared.compilations.fetch_add(1, Ordering::Relaxed);
        Ok(program)
    }

    /// How many programs have been compiled since the model was loaded.
    pub fn compilations(&self) -> u64 {
        self.shared.compilations.load(Ordering::Relaxed)
    }

    /// The program that reads a full chunk of a prompt.
    pub fn prefill_program(&self) -> Result<Program> {
        self.decoder().prefill_program(self)
    }

    /// An error if a prompt is empty, does not fit the context, or has an id outside the vocabulary.
    pub fn check_prompt(&self, tokens: &[u32]) -> Result<()> {
        let len = tokens.len();
        let context = self.context();
        ensure!(len > 0, "the prompt is empty");
        if len > context {
            let can_raise = len <= self.config().max_positions;
            let remedy = if can_raise { "shorten it or raise the context" } else { "shorten it" };
            let message =
                format!("the prompt has {len} tokens, but the context holds {context}; {remedy}");
            return Err(Error::context_too_long(len, context, message));
        }
        self.check_ids(tokens)
    }

    /// An error if a token is outside the vocabulary.
    pub fn check_ids(&self, tokens: &[u32]) -> Result<()> {
        if let Some(&id) = tokens.iter().find(|&&id| id as usize >= self.vocabulary()) {
            let message = format!("token id {id} is out of range 0 to {}", self.vocabulary() - 1);
            return Err(Error::index_out_of_range(id.into(), message));
        }
        Ok(())
    }
}

impl std::fmt::Debug for Model {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Model({} layers on {})", self.config().layers, self.device())
    }
}
