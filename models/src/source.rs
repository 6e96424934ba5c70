//! Finding and reading a model's files.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use isobit_core::float::with_standard_mode;
use isobit_core::{Hash, Result, ensure};

use crate::chat::ChatTemplate;
use crate::config::Config;
use crate::folder::{Documents, Folder};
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
    pub(crate) template: Option<ChatTemplate>,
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
    let (folder, weights): (_, Box<dyn Weights>) = match random {
        Some(name) => (random::folder(name)?, Box::new(random::RandomWeights)),
        None if model.exists() && !model.is_dir() => {
            with_standard_mode(|| crate::gguf::open(model))?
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
    let text = move || {
        let mut text = read_text(&folder)?;
        text.origin.name = name.clone();
        text.origin.revision = revision.clone();
        random.inspect(|_| text.tokenizer = Tokenizer::Bytes);
        Ok(Arc::new(text))
    };
    Ok((network, text))
}

pub(crate) fn read_network(
    folder: &Folder,
    weights: Box<dyn Weights>,
    options: &ModelOptions,
) -> Result<Network> {
    with_standard_mode(|| {
        let config = Config::read(folder)?;
        let context = context(&config, options)?;
        Network::new(config, Parameters::fixed(weights), context)
    })
}

pub(crate) fn read_text(folder: &Folder) -> Result<Text> {
    with_standard_mode(|| {
        let (tokenizer, template) = (Tokenizer::read(folder)?, ChatTemplate::read(folder)?);
        let (documents, origin) =
            (folder.documents()?, Origin { hashes: folder.hashes()?, ..Origin::default() });
        Ok(Text { tokenizer, template, documents, origin })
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
