//! A model on the `ane` backend: its layers and head run as a chain of Core ML shards, a token at a time, and the host
//! samples from their logits.

use std::path::Path;

use isobit_backend_ane::{Chain, ChainInput, Decoder};
use isobit_core::{Cost, Error, OpKind, Result, Tensor, ensure};
use isobit_formats::{Drafts, Temporary};
use isobit_runtime::{CompileOptions, Device};
use parking_lot::Mutex;

use crate::network::Network;
use crate::step::{self, Head};
use crate::{Model, ModelOptions};

/// Each step reads and rewrites the whole cache, so its length is paid for at every token.
const DEFAULT_CONTEXT: usize = 1024;

pub(crate) struct Sharded {
    /// It is only ever asked for fresh ones.
    chain: Mutex<Chain>,
    /// Where sampling runs.
    pub(crate) host: Device,
    pub(crate) kernels: Vec<String>,
    device: Device,
    vocabulary: usize,
    cost: Cost,
}

/// One sequence's caches.
pub(crate) struct Sequence(Chain);

fn decoder(network: &Network) -> Result<Decoder> {
    let graph = step::graph(network, network.context, 1, &Head::Logits)?;
    let start = |label: &str| {
        graph.nodes().iter().take_while(|node| !node.label().starts_with(label)).count()
    };
    let layers = (0..network.config.layers).map(|layer| start(&format!("layer {layer} ")));
    let starts: Vec<usize> = layers.chain([start("head")]).collect();
    Ok(Decoder {
        layers: starts.windows(2).map(|pair| pair[0]..pair[1]).collect(),
        context: network.context,
        graph,
    })
}

fn with_short_context(options: &ModelOptions) -> ModelOptions {
    ModelOptions {
        context_up_to: options.context_up_to.or(Some(DEFAULT_CONTEXT)),
        ..options.clone()
    }
}

impl Sharded {
    /// Loading options as they apply on a device.
    pub(crate) fn options(device: &Device, options: &ModelOptions) -> ModelOptions {
        if device.backend() == isobit_backend_ane::NAME {
            with_short_context(options)
        } else {
            options.clone()
        }
    }

    /// `None` for any other backend.
    pub(crate) fn new(
        network: &Network,
        device: &Device,
        compile: &CompileOptions,
        shard_bytes: Option<usize>,
    ) -> Result<Option<Self>> {
        if device.backend() != isobit_backend_ane::NAME {
            return Ok(None);
        }
        ensure!(
            compile.allows_bounded(),
            "ane computes in fp16, so its kernels are bounded, which was not allowed; it needs --allow-bounded, and can verify nothing"
        );
        let (decoder, folder) = (decoder(network)?, Temporary::folder()?);
        let kernels = decoder.kernels()?;
        decoder.write(folder.path(), shard_bytes.unwrap_or(Decoder::SHARD_BYTES))?;
        let calls = decoder
            .graph
            .nodes()
            .iter()
            .map(|node| node.call())
            .filter(|call| call.op().kind() != OpKind::View);
        Ok(Some(Self {
            chain: Mutex::new(Chain::open(folder.path(), device.options())?),
            host: Device::open("cpu").or_else(|_| Device::open("reference"))?,
            kernels,
            device: device.clone(),
            vocabulary: network.config.vocabulary,
            cost: calls.map(|call| call.op().cost(call)).sum::<Result<_>>()?,
        }))
    }

    /// Runs `tokens` from position `start`, and gives the logits of the last `rows` of them.
    pub(crate) fn feed(
        &self,
        sequence: &mut Option<Sequence>,
        tokens: &[u32],
        start: usize,
        rows: usize,
    ) -> Result<Tensor> {
        let fresh = || self.chain.lock().fresh().map(Sequence);
        // After an error the conversation starts again, and so does its cache.
        let own = sequence.take().map_or_else(fresh, Ok)?;
        let (Sequence(mut chain), mut logits) = (own, Vec::new());
        chain.truncate(start);
        for (place, &token) in tokens.iter().enumerate() {
            let input = ChainInput::Token(token);
            let step = if place + rows < tokens.len() {
                chain.step_layers(input, chain.layers())?
            } else {
                chain.step(input)?
            };
            if !step.hidden.iter().chain(&step.logits).all(|value| value.is_finite()) {
                return Err(Error::unsupported(format!(
                    "the model overflows fp16 at position {}; use an exact backend",
                    start + place
                )));
            }
            self.device.note_step(step.time, self.cost);
            logits.extend(step.logits);
        }
        *sequence = Some(Sequence(chain));
        Tensor::new([rows, self.vocabulary], &logits)
    }
}

impl Model {
    /// Writes a model, named as for [`Self::load`], as Core ML shards in a new folder, which a `Chain` opens. It needs no Mac.
    pub fn export_coreml(
        model: impl AsRef<Path>,
        options: &ModelOptions,
        folder: impl AsRef<Path>,
    ) -> Result<()> {
        let (folder, mut drafts) = (folder.as_ref(), Drafts::default());
        let draft = drafts.contents(folder)?;
        if folder.read_dir().map_or(true, |entries| entries.count() > 1) {
            return Err(Error::io(folder, "is in the way; give a folder that is new or empty"));
        }
        let (network, _) = crate::source::open(model.as_ref(), &with_short_context(options))?;
        decoder(&network)?.write(&draft, options.shard_bytes.unwrap_or(Decoder::SHARD_BYTES))?;
        drafts.commit()
    }
}
