//! Finding and reading a model's files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use isobit_core::float::with_standard_mode;
use isobit_core::{Error, Hash, Result, ensure};
use isobit_formats::folder::{self, Documents, Folder};
use isobit_formats::json::sorted;
use isobit_hub::ModelKind;
use isobit_text::{Templates, Tokenizer};

use crate::adapter::{Adapter, AdapterSource};
use crate::config::Config;
use crate::network::Network;
use crate::options::AdapterChoice;
use crate::parameters::Parameters;
use crate::provenance::{places_of, weights_hash};
use crate::weights::{SafetensorsWeights, Weights};
use crate::{ModelOptions, gguf, random};

/// A model's files, found but not yet read.
pub(crate) struct ModelSource {
    pub(crate) folder: Folder,
    pub(crate) weights: Box<dyn Weights>,
    pub(crate) origin: Origin,
    /// Stop tokens that the folder's configs do not declare.
    pub(crate) extra_stops: Vec<u32>,
    /// Whether each token is a byte, whatever the folder's tokenizer says.
    pub(crate) has_byte_tokens: bool,
    pub(crate) adapter: Option<AdapterSource>,
}

#[derive(Clone, Default)]
pub(crate) struct Origin {
    /// The path or the hub id that the model was loaded by.
    pub(crate) name: String,
    /// For a hub model, its commit.
    pub(crate) revision: Option<String>,
}

/// What is left of a [`ModelSource`] once its weights have gone into a network.
pub(crate) struct AssetReader {
    folder: Folder,
    /// The model's documents with an adapter's in their place.
    overlay: Option<Folder>,
    config: Config,
    origin: Origin,
    extra_stops: Vec<u32>,
    has_byte_tokens: bool,
}

/// All that a model's files hold besides the weights.
pub(crate) struct Assets {
    pub(crate) tokenizer: Tokenizer,
    pub(crate) templates: Option<Templates>,
    /// Stop tokens besides those that the configs declare.
    pub(crate) stops: Vec<u32>,
    pub(crate) documents: Documents,
    /// The hash of each file that was read, other than the weights.
    pub(crate) document_hashes: BTreeMap<String, Hash>,
    pub(crate) origin: Origin,
}

impl ModelSource {
    pub(crate) fn new(folder: Folder, weights: impl Weights + 'static) -> Self {
        Self {
            folder,
            weights: Box::new(weights),
            origin: Origin::default(),
            extra_stops: Vec::new(),
            has_byte_tokens: false,
            adapter: None,
        }
    }

    /// Finds a model and any adapter. The name of an adapter's folder means that adapter, on the model that it names.
    pub(crate) fn open(model: &Path, options: &ModelOptions) -> Result<Self> {
        if !isobit_hub::is_hub_name(model) && Folder::at(model).is_adapter() {
            ensure!(
                options.adapter.is_none(),
                "{} is an adapter itself; give --model its base model",
                model.display()
            );
            let adapter = AdapterSource::open(model)?;
            let base = Self::open_named_base(&adapter, model, options);
            let base = base.map_err(|error| {
                let subject = format_args!("the base model of {}", model.display());
                error
                    .about(subject)
                    .with_remedy("give --model the base, and --lora-adapter the adapter")
            })?;
            return Ok(Self { adapter: Some(adapter), ..base });
        }
        let adapter = match &options.adapter {
            Some(AdapterChoice::Folder(folder)) => Some(AdapterSource::open(folder)?),
            Some(AdapterChoice::Stored(source)) => Some(source.clone()),
            None => None,
        };
        Ok(Self { adapter, ..Self::open_base(model, options)? })
    }

    /// The model that an adapter in `folder` names. A path is trusted only if it has the weights that the adapter records.
    fn open_named_base(
        adapter: &AdapterSource,
        folder: &Path,
        options: &ModelOptions,
    ) -> Result<Self> {
        let name = PathBuf::from(adapter.base_name()?);
        let Some(expected) = adapter.base_hash() else { return Self::open_base(&name, options) };
        let mut error = Error::not_found(&name, "there is no such folder or file");
        for place in places_of(&name, folder) {
            error = match Self::open_base(&place, options) {
                Ok(base) if base.weights_hash()? == expected => return Ok(base),
                Ok(_) => {
                    Error::bad_file(&place, "has other weights than the adapter was trained on")
                }
                Err(error) => error,
            };
        }
        Err(error)
    }

    fn weights_hash(&self) -> Result<String> {
        let mut files = BTreeMap::new();
        for (name, file) in self.weights.files() {
            files.insert(name, file.hash()?.to_string());
        }
        Ok(weights_hash(&files))
    }

    /// Finds what a name means: a seeded model, a GGUF file, a folder or a hub id.
    fn open_base(model: &Path, options: &ModelOptions) -> Result<Self> {
        if let Some(size) = model.to_str().and_then(|name| name.strip_prefix(random::PREFIX)) {
            return random::source(size);
        }
        if !isobit_hub::is_hub_name(model) && model.exists() && !model.is_dir() {
            let origin = Origin { name: model.to_string_lossy().into(), revision: None };
            return Ok(Self { origin, ..with_standard_mode(|| gguf::source(model))? });
        }
        let located = isobit_hub::locate(model, check_config, options.on_download.as_deref())?;
        let origin = Origin { name: located.name, revision: located.commit };
        if let Some(file) = &located.gguf {
            return Ok(Self { origin, ..with_standard_mode(|| gguf::source(file))? });
        }
        // A model that cannot run is refused for that, before its weights are looked for.
        check_config(&located.folder)?;
        let weights = SafetensorsWeights::open(&located.folder)?;
        Ok(Self { origin, ..Self::new(located.folder, weights) })
    }

    /// Reads the config. The assets are left for later, since a tokenizer takes long enough to be worth a thread.
    pub(crate) fn into_network(
        self,
        options: &ModelOptions,
        default_context: usize,
    ) -> Result<(Network, AssetReader)> {
        let Self { folder, mut weights, origin, extra_stops, mut has_byte_tokens, adapter } = self;
        with_standard_mode(|| {
            let mut overlay = None;
            if let Some(adapter) = &adapter {
                overlay = adapter.overlay(&folder)?;
                has_byte_tokens &= !adapter.has_tokenizer();
            }
            let mut config = Config::read(overlay.as_ref().unwrap_or(&folder))?;
            if config.tie_embeddings && !weights.tie(config.architecture.embedding)? {
                config.tie_embeddings = false;
                config.misread = Some("used the embedding in place of the stored `lm_head.weight`");
            }
            let context = choose_context(&config, options, default_context)?;
            let mut network = Network::new(config.clone(), Parameters::frozen(weights), context)?
                .with_activations(options.activations)?;
            if let Some(source) = &adapter {
                network = network.with_adapter(Adapter::read(source, &network)?);
            }
            let reader =
                AssetReader { folder, overlay, config, origin, extra_stops, has_byte_tokens };
            Ok((network, reader))
        })
    }
}

impl AssetReader {
    pub(crate) fn read(&self) -> Result<Arc<Assets>> {
        let config = &self.config;
        let folder = self.overlay.as_ref().unwrap_or(&self.folder);
        with_standard_mode(|| {
            let tokenizer =
                if self.has_byte_tokens { Tokenizer::of_bytes() } else { Tokenizer::read(folder)? };
            let templates = Templates::read(folder)?;
            let mut stops = Vec::from_iter(tokenizer.end_token().or(config.default_stop));
            stops.extend(&self.extra_stops);
            let mut documents = folder.documents()?;
            // A separate head is trained separately, so whatever is saved must not say that it is tied.
            if !config.tie_embeddings && config.misread.is_some() {
                let mut settings: serde_json::Value = folder.json(folder::CONFIG)?;
                settings["tie_word_embeddings"] = false.into();
                documents.insert(folder::CONFIG.into(), sorted(settings).to_string());
            }
            let document_hashes = self.folder.hashes()?;
            let origin = self.origin.clone();
            Ok(Arc::new(Assets { tokenizer, templates, stops, documents, document_hashes, origin }))
        })
    }
}

fn check_config(folder: &Folder) -> Result<ModelKind> {
    with_standard_mode(|| Config::read(folder))?;
    Ok(ModelKind::Decoder)
}

fn choose_context(config: &Config, options: &ModelOptions, default: usize) -> Result<usize> {
    let limit = config.max_positions;
    let context = options.context.unwrap_or(limit.min(options.context_up_to.unwrap_or(default)));
    ensure!(
        (1..=limit).contains(&context),
        "the context must be from 1 to the model's {limit} tokens, not {context}"
    );
    Ok(context)
}
