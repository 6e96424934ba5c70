//! A loaded model.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use isobit_core::float::with_standard_mode;
use isobit_core::{Error, Graph, Hash, Result, Tensor, ensure};
use isobit_ops::Sampling;
use isobit_runtime::{CompileOptions, Device, Program};

use crate::chat::ChatTemplate;
use crate::config::Config;
use crate::folder::{Documents, Folder};
use crate::network::Network;
use crate::parameters::Parameters;
use crate::recent::Recent;
use crate::sharded::Sharded;
use crate::step::{self, Head};
use crate::text::Tokenizer;
use crate::weights::{Safetensors, Weights};
use crate::{Conversation, Message, ModelOptions, random};

const DEFAULT_CONTEXT: usize = 8192;
const CACHED_PROGRAMS: usize = 16;

/// A language model with its weights on a device. Clones are cheap, and threads can share one.
#[derive(Clone)]
pub struct Model(Arc<Loaded>);

/// What a model's files hold.
pub(crate) struct Parts {
    pub(crate) network: Network,
    pub(crate) text: Arc<Text>,
}

/// All of that but the weights.
pub(crate) struct Text {
    tokenizer: Tokenizer,
    template: Option<ChatTemplate>,
    documents: Documents,
    pub(crate) origin: Origin,
}

#[derive(Clone, Default)]
pub(crate) struct Origin {
    /// What it was loaded as.
    pub(crate) name: String,
    /// For a hub model, its commit.
    pub(crate) revision: Option<String>,
    /// Those of its files other than the weights.
    pub(crate) hashes: BTreeMap<String, Hash>,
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
    /// Loads a folder, a GGUF file, a Hugging Face id such as `HuggingFaceTB/SmolLM2-135M-Instruct`, `random:tiny`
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
        let parts = read(model.as_ref(), &Sharded::options(device, options))?;
        let files = match &parts.network.parameters {
            Parameters::Fixed(weights, _) if options.for_receipts => weights.files(),
            _ => Vec::new(),
        };
        std::thread::scope(|scope| {
            // Each file keeps its hash. What fails here is tried again, and reported, when a receipt needs it.
            let hash = || files.iter().try_for_each(|(_, file)| file.hash().map(drop));
            let _thread =
                (!files.is_empty()).then(|| std::thread::Builder::new().spawn_scoped(scope, hash));
            Self::new(parts, device, &options.compile, options.shard_bytes)
        })
    }

    pub(crate) fn new(
        Parts { network, text }: Parts,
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
        Ok(Self(Arc::new(Loaded {
            network,
            text,
            device,
            compile,
            sharded,
            decode,
            programs,
            bounded,
        })))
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
        self.0.network.context
    }

    /// The number of token ids.
    pub fn vocabulary(&self) -> usize {
        self.0.network.config.vocabulary
    }

    /// The tokens that end a generation.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.0.network.config.stops
    }

    /// Whether the model has a chat template. Base models do not.
    pub fn has_chat_template(&self) -> bool {
        self.0.text.template.is_some()
    }

    /// The ids of a plain text, with the start token if the tokenizer adds one.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.0.text.tokenizer.encode(text, true)
    }

    /// The prompt that the chat template makes of messages, ending where the model's reply begins.
    pub fn render(&self, messages: &[Message]) -> Result<String> {
        ensure!(messages.iter().any(|message| !message.content.is_empty()), "the prompt is empty");
        self.template()?.render(messages, true)
    }

    /// The ids of the [rendered](Self::render) messages.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        self.0.text.tokenizer.encode(&self.render(messages)?, false)
    }

    /// The text of ids, without special tokens.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.check_ids(tokens)?;
        self.0.text.tokenizer.decode(tokens)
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
            step::graph(&self.0.network, tokens.len(), tokens.len(), &Head::Logits)?,
            step::inputs(&[(tokens, 0)])?,
        ))
    }

    /// The program that decodes one token greedily. Its plan shows the kernels in use. On `ane` it is only the
    /// sampling, which the host does.
    pub fn decode_program(&self) -> &Program {
        &self.0.decode
    }

    /// The bounded kernels in any program that it has compiled so far. With none, its results are the reference's.
    pub fn bounded_kernels(&self) -> Vec<String> {
        self.0.bounded.lock().unwrap_or_else(PoisonError::into_inner).iter().cloned().collect()
    }

    pub(crate) fn network(&self) -> &Network {
        &self.0.network
    }

    pub(crate) fn sharded(&self) -> Option<&Sharded> {
        self.0.sharded.as_ref()
    }

    pub(crate) fn text(&self) -> &Arc<Text> {
        &self.0.text
    }

    pub(crate) fn documents(&self) -> &Documents {
        &self.0.text.documents
    }

    pub(crate) fn template(&self) -> Result<&ChatTemplate> {
        let missing = || Error::unsupported("the model has no chat template; give it plain text");
        self.0.text.template.as_ref().ok_or_else(missing)
    }

    pub(crate) fn compile_options(&self) -> &CompileOptions {
        &self.0.compile
    }

    pub(crate) fn compile(&self, graph: &Graph) -> Result<Program> {
        let program = self.0.device.compile_with(graph, &self.0.compile)?;
        self.0
            .bounded
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .extend(program.plan().bounded_kernels());
        Ok(program)
    }

    pub(crate) fn tokenizer(&self) -> &Tokenizer {
        &self.0.text.tokenizer
    }

    pub(crate) fn program(&self, tokens: usize, head: &Head) -> Result<Program> {
        if (tokens, head) == (1, &greedy()) {
            return Ok(self.0.decode.clone());
        }
        let compile = || match self.sharded() {
            Some(sharded) => {
                sharded.host.compile(&step::from_logits(self.vocabulary(), tokens, head)?)
            }
            None => self.compile(&step::graph(&self.0.network, self.context(), tokens, head)?),
        };
        self.0
            .programs
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .get_or((tokens, head.clone()), compile)
            .cloned()
    }

    pub(crate) fn check_prompt(&self, tokens: &[u32]) -> Result<()> {
        let (len, context, limit) =
            (tokens.len(), self.context(), self.0.network.config.max_positions);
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

pub(crate) fn read(model: &Path, options: &ModelOptions) -> Result<Parts> {
    let random = model.to_str().and_then(|name| name.strip_prefix(random::PREFIX));
    let (folder, weights): (_, Box<dyn Weights>) = match random {
        Some(name) => (random::folder(name)?, Box::new(random::RandomWeights)),
        None if model.exists() && !model.is_dir() => {
            with_standard_mode(|| crate::gguf::open(model))?
        }
        None => {
            let folder = locate(model, options)?;
            // A model that cannot run is refused for that, before its weights are looked for.
            with_standard_mode(|| Config::read(&folder))?;
            let weights = Safetensors::open(&folder)?;
            (folder, Box::new(weights))
        }
    };
    let mut parts = read_parts(&folder, weights, options)?;
    if let Some(text) = Arc::get_mut(&mut parts.text) {
        text.origin.name = model.to_string_lossy().into();
        let snapshot = Some(folder.path("")).filter(|_| random.is_none() && !model.exists());
        text.origin.revision =
            snapshot.and_then(|snapshot| Some(snapshot.file_name()?.to_str()?.into()));
        random.inspect(|_| text.tokenizer = Tokenizer::Bytes);
    }
    Ok(parts)
}

pub(crate) fn read_parts(
    folder: &Folder,
    weights: Box<dyn Weights>,
    options: &ModelOptions,
) -> Result<Parts> {
    with_standard_mode(|| {
        let config = Config::read(folder)?;
        let context = context(&config, options)?;
        let network = Network::new(config, Parameters::fixed(weights), context)?;
        let (tokenizer, template) = (Tokenizer::read(folder)?, ChatTemplate::read(folder)?);
        let (documents, origin) =
            (folder.documents()?, Origin { hashes: folder.hashes()?, ..Origin::default() });
        Ok(Parts { network, text: Arc::new(Text { tokenizer, template, documents, origin }) })
    })
}

fn greedy() -> Head {
    Head::Next(vec![Sampling::greedy()])
}

fn context(config: &Config, options: &ModelOptions) -> Result<usize> {
    let limit = config.max_positions;
    let context =
        options.context.unwrap_or(limit.min(options.context_up_to.unwrap_or(DEFAULT_CONTEXT)));
    ensure!(
        (1..=limit).contains(&context),
        "the context must be from 1 to the model's {limit} tokens, not {context}"
    );
    Ok(context)
}

fn is_gguf(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"))
}

fn locate(model: &Path, options: &ModelOptions) -> Result<Folder> {
    if model.is_dir() {
        let (folder, mut entries) =
            (Folder::at(model), model.read_dir().into_iter().flatten().flatten());
        let gguf = entries
            .find(|entry| is_gguf(&entry.path()))
            .filter(|_| !folder.has(crate::folder::CONFIG));
        let advise = |entry: std::fs::DirEntry| {
            Err(Error::io(
                model,
                format!("holds GGUF files; name one, such as {}", entry.path().display()),
            ))
        };
        return gguf.map_or(Ok(folder), advise);
    } else if is_gguf(model) {
        return Err(Error::io(model, "there is no such file"));
    }
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    let id = model.to_str().filter(|id| {
        id.split_once('/').is_some_and(|(owner, name)| is_part(owner) && is_part(name))
    });
    let id = id.ok_or_else(|| {
        Error::io(
            model,
            "there is no such folder or file, and it is not a Hugging Face id like owner/name",
        )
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
        write!(f, "Model({} layers on {})", self.0.network.config.layers, self.0.device)
    }
}
