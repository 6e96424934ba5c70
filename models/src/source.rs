//! Finding and reading a model's files.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use isobit_core::float::with_standard_mode;
use isobit_core::{Error, Hash, Result, ensure};

use crate::chat::ChatTemplate;
use crate::config::Config;
use crate::folder::{Documents, Folder};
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
    let network = read_network(&folder, weights, options)?;
    let text = move || {
        let mut text = read_text(&folder)?;
        text.origin.name = model.to_string_lossy().into();
        let snapshot = Some(folder.path("")).filter(|_| random.is_none() && !model.exists());
        text.origin.revision =
            snapshot.and_then(|snapshot| Some(snapshot.file_name()?.to_str()?.into()));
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
