//! The seam between a model and what runs its decoding steps.
//!
//! By default a step is a graph that the device compiles, with the KV cache as its state. A backend that runs whole
//! models in a form of its own [registers](crate::register_decoder) a [`DecoderFactory`] instead.

use std::path::Path;

pub use inventory::submit;
use isobit_core::{Error, Result, Tensor};
use isobit_formats::Transaction;
use isobit_runtime::{Device, Instance, Program};

use crate::graph_decoder::GraphDecoderFactory;
pub use crate::network::Network;
pub use crate::step::Head;
use crate::{Model, ModelOptions, load};

/// Runs a network's decoding steps on one device.
pub trait Decoder: Send + Sync {
    /// The program that computes `head` in a step of `tokens` a sequence. The model caches these.
    fn compile(&self, network: &Network, tokens: usize, head: &Head) -> Result<Program>;

    /// An empty KV cache.
    fn new_cache(&self, model: &Model) -> Result<Box<dyn KvCache>>;

    /// Whether a step can take several sequences.
    fn can_batch(&self) -> bool;

    /// The bounded kernels that it runs besides those of its programs.
    fn bounded_kernels(&self) -> Vec<String> {
        Vec::new()
    }
}

/// The keys and values of any number of sequences, each in a numbered slot.
pub trait KvCache: Send {
    /// Runs a step, and gives the instance that holds the outputs of its head.
    ///
    /// After an error, the caller must not rely on anything in the step's slots.
    fn step(&mut self, model: &Model, step: &DecodeStep<'_>) -> Result<&Instance>;

    /// Frees the working memory of past prefills. The keys and values stay.
    fn release_prefill_memory(&mut self) {}
}

/// The work of one step.
pub struct DecodeStep<'a> {
    /// One or more, which all add the same number of tokens.
    pub sequences: &'a [NewTokens<'a>],
    /// What to compute besides filling the cache.
    pub head: Head,
    /// The name and the value of the head's own input, if it has one.
    pub head_input: Option<(&'static str, Tensor)>,
}

/// The tokens that a step adds to one sequence.
#[derive(Clone, Copy)]
pub struct NewTokens<'a> {
    /// The sequence's slot in the cache.
    pub slot: usize,
    /// The position of the first new token. Whatever the slot holds from there on is dropped.
    pub start: usize,
    /// Their ids.
    pub tokens: &'a [u32],
}

/// Makes the decoders of one backend.
pub trait DecoderFactory: Sync {
    /// Whether models on this device use it.
    fn handles(&self, device: &Device) -> bool;

    /// The most tokens in a sequence, unless the user or the model says otherwise.
    fn default_context(&self) -> usize;

    /// Readies a network to run on a device.
    fn load(
        &self,
        network: &Network,
        device: &Device,
        options: &ModelOptions,
    ) -> Result<Box<dyn Decoder>>;

    /// An error if it cannot run weights that change.
    fn expect_trainable(&self) -> Result<()> {
        Ok(())
    }

    /// The name of the format that [`Self::export`] writes, if it has one.
    fn export_format(&self) -> Option<&'static str> {
        None
    }

    /// Writes a network into an empty folder.
    fn export(&self, _network: &Network, _options: &ModelOptions, _folder: &Path) -> Result<()> {
        Err(Error::unsupported("this decoder has no format to export"))
    }
}

/// An entry that [`register_decoder`](crate::register_decoder) adds.
pub struct Registered(pub &'static dyn DecoderFactory);

inventory::collect!(Registered);

/// Registers a [`DecoderFactory`] in every program that links the calling crate.
#[macro_export]
macro_rules! register_decoder {
    ($factory:expr) => {
        $crate::decoder::submit! { $crate::decoder::Registered(&$factory) }
    };
}

fn registered() -> impl Iterator<Item = &'static dyn DecoderFactory> {
    inventory::iter::<Registered>.into_iter().map(|entry| entry.0)
}

pub(crate) fn factory_for(device: &Device) -> &'static dyn DecoderFactory {
    registered().find(|factory| factory.handles(device)).unwrap_or(&GraphDecoderFactory)
}

impl Model {
    /// Writes a model, named as for [`Self::load`], as Core ML shards in a new folder, which a `Chain` opens.
    ///
    /// This needs the cargo feature of the backend that runs them, but no Mac.
    pub fn export_coreml(
        model: impl AsRef<Path>,
        options: &ModelOptions,
        folder: impl AsRef<Path>,
    ) -> Result<()> {
        export("coreml", model.as_ref(), options, folder.as_ref())
    }
}

fn export(format: &str, model: &Path, options: &ModelOptions, folder: &Path) -> Result<()> {
    let Some(factory) = registered().find(|factory| factory.export_format() == Some(format)) else {
        return Err(Error::unsupported(format!(
            "this build cannot export {format}; turn on the cargo feature of the backend that runs it"
        )));
    };
    let mut transaction = Transaction::default();
    let staging = transaction.only_contents(folder)?;
    let source = load::ModelSource::open(model, options)?;
    let (network, _) = source.into_network(options, factory.default_context())?;
    factory.export(&network, options, &staging)?;
    transaction.commit()
}
