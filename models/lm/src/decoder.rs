//! The seam between a model and what runs its decoding steps.
//!
//! By default a step is a graph that the device compiles, with the KV cache as its state. A backend that runs whole
//! models in a form of its own [registers](crate::register_decoder) a [`DecoderFactory`] instead.

use std::path::Path;

pub use inventory::submit;
use isobit_core::{Error, Result};
use isobit_formats::Transaction;
use isobit_runtime::{Device, Instance, Program};

use crate::graph_decoder::GraphDecoderFactory;
pub use crate::network::Network;
use crate::{Model, ModelOptions, load};

/// Runs a network's decoding steps on one device.
pub trait Decoder: Send + Sync {
    /// The program that decodes one token. Holding it keeps the packed weights on the device.
    fn decode_program(&self) -> &Program;

    /// The program that reads the most rows of a prompt, if there is one.
    fn prefill_program(&self, _model: &Model) -> Result<Program> {
        Ok(self.decode_program().clone())
    }

    /// What a step and a cache can do.
    fn limits(&self) -> Limits;

    /// An empty KV cache of this many pages.
    fn new_cache(&self, model: &Model, pages: usize) -> Result<Box<dyn KvCache>>;

    /// The bounded kernels that it runs besides those of its programs.
    fn bounded_kernels(&self) -> Vec<String> {
        Vec::new()
    }
}

/// What a decoder's steps and caches can do.
#[derive(Clone, Copy)]
pub struct Limits {
    /// The tokens in a page.
    pub page_len: usize,
    /// The most tokens in a step.
    pub rows: usize,
    /// The most sequences in a step.
    pub sequences: usize,
    /// Whether [`KvCache::copy_page`] works.
    pub can_copy_pages: bool,
}

/// Takes the outputs of a head, and how many of its rows count. They are `token`, `logprobs` and `logits`.
pub type OnHead<'a> = dyn FnMut(&Instance, usize) -> Result<()> + 'a;

/// The keys and values of any number of sequences, in numbered pages.
pub trait KvCache: Send {
    /// Runs a step, and passes its outputs to `on_head` in order, a few rows at a time.
    ///
    /// After an error, the caller must not rely on the pages that the step would write.
    fn step(
        &mut self,
        model: &Model,
        sequences: &[NewTokens<'_>],
        on_head: &mut OnHead<'_>,
    ) -> Result<()>;

    /// Gives one page the contents of another.
    fn copy_page(&mut self, _model: &Model, _from: u32, _to: u32) -> Result<()> {
        Err(Error::unsupported("this cache cannot copy a page"))
    }

    /// Readies every program that a step could need, and keeps them.
    fn warm_up(&mut self, _model: &Model) -> Result<()> {
        Ok(())
    }
}

/// The tokens that a step adds to one sequence.
#[derive(Clone, Copy)]
pub struct NewTokens<'a> {
    /// The sequence's pages, in order.
    pub pages: &'a [u32],
    /// The position of the first new token. Whatever its page holds from there on is dropped.
    pub start: usize,
    /// Their ids.
    pub tokens: &'a [u32],
    /// How many of the last ones need logits.
    pub outputs: usize,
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
