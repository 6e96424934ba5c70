//! Finding and reading a model's files.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use isobit_core::float::with_standard_mode;
use isobit_core::{Hash, Result, ensure};

use crate::chat::Templates;
use crate::config::Config;
use crate::folder::{self, Documents, Folder};
use crate::locate::locate;
use crate::network::Network;
use crate::parameters::Parameters;
use crate::text::Tokenizer;
use crate::weights::{Safetensors, Weights};
use crate::{ModelOptions, random};

const DEFAULT_CONTEXT: usize = 8192;

/// All that a model's files hold but the weights.
pub(crate) struct Text {
    pub(crate) tokenizer: Tokenizer,
    pub(crate) templates: Option<Templates>,
    /// Stop tokens besides those that the configs declare.
    pub(crate) stops: Vec<u32>,
    pub(crate) documents: Documents,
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

/// A model's network, and a function that reads the rest. A tokenizer takes long enough to be worth a thread.
pub(crate) fn open(
    model: &Path,
    options: &ModelOptions,
) -> Result<(Network, impl Fn() -> Result<Arc<Text>> + Sync)> {
    let random = model.to_str().and_then(|name| name.strip_prefix(random::PREFIX));
    let mut name = model.to_string_lossy().into_owned();
    let mut revision = None;
    let mut turn_ends = Vec::new();
    let (folder, weights): (_, Box<dyn Weights>) = match random {
        Some(name) => (random::folder(name)?, Box::new(random::RandomWeights)),
        None if model.exists() && !model.is_dir() => {
            let file = with_standard_mode(|| crate::gguf::open(model))?;
            turn_ends = file.turn_ends;
            (file.folder, file.weights)
        }
        None => {
            let located = locate(model, options)?;
            let folder = located.folder;
            name = located.name;
            revision = located.commit;
            // A model that cannot run is refused for that, before its weights are looked for.
            with_standard_mode(|| Config::read(&folder))?;
            let weights = Safetensors::open(&folder)?;
            (folder, Box::new(weights))
        }
    };
    let network = read_network(&folder, weights, options)?;
    let config = network.config.clone();
    let text = move || {
        let mut text = read_text(&folder, &config)?;
        text.stops.extend(&turn_ends);
        text.origin.name = name.clone();
        text.origin.revision = revision.clone();
        if random.is_some() {
            text.tokenizer = Tokenizer::of_bytes();
        }
        Ok(Arc::new(text))
    };
    Ok((network, text))
}

pub(crate) fn read_network(
    folder: &Folder,
    mut weights: Box<dyn Weights>,
    options: &ModelOptions,
) -> Result<Network> {
    with_standard_mode(|| {
        let mut config = Config::read(folder)?;
        if config.tied && !weights.tie(config.architecture.embedding)? {
            config.tied = false;
            config.misread = Some("used the embedding in place of the stored `lm_head.weight`");
        }
        let context = context(&config, options)?;
        Network::new(config, Parameters::fixed(weights), context)
    })
}

pub(crate) fn read_text(folder: &Folder, config: &Config) -> Result<Text> {
    with_standard_mode(|| {
        let tokenizer = Tokenizer::read(folder)?;
        let templates = Templates::read(folder)?;
        let stops = tokenizer.end_token().or(config.default_stop).into_iter().collect();
        let mut documents = folder.documents()?;
        // A head of its own is trained on its own, so whatever is saved must not say that it is tied.
        if !config.tied && config.misread.is_some() {
            let mut settings: serde_json::Value = folder.json(folder::CONFIG)?;
            settings["tie_word_embeddings"] = false.into();
            documents.insert(folder::CONFIG.into(), settings.to_string());
        }
        let origin = Origin { hashes: folder.hashes()?, ..Origin::default() };
        Ok(Text { tokenizer, templates, stops, documents, origin })
    })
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
