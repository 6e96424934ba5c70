//! Language models on the `ane` backend: the layers and the head run as a chain of Core ML shards, a token at a time,
//! and the host samples from their logits.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use isobit_backend_ane::{Chain, ChainInput, DecodeGraph};
use isobit_core::{Cost, Error, OpKind, Result, ensure};
use isobit_formats::Temporary;
use isobit_lm::decoder::{Decoder, DecoderFactory, KvCache, Limits, Network, NewTokens, OnHead};
use isobit_lm::{Model, ModelOptions, register_decoder};
use isobit_runtime::{Device, Instance, Program};
use parking_lot::Mutex;

struct CoreMlFactory;

register_decoder!(CoreMlFactory);

impl DecoderFactory for CoreMlFactory {
    fn handles(&self, device: &Device) -> bool {
        device.backend() == isobit_backend_ane::NAME
    }

    /// Each step reads and rewrites the whole cache, so its length is paid for at every token.
    fn default_context(&self) -> usize {
        1024
    }

    fn load(
        &self,
        network: &Network,
        device: &Device,
        options: &ModelOptions,
    ) -> Result<Box<dyn Decoder>> {
        ensure!(
            options.compile.allows_bounded(),
            "ane computes in fp16, so its kernels are bounded, which was not allowed; it needs --allow-bounded, and can verify nothing"
        );
        let decode = decode_graph(network)?;
        let kernels = decode.kernels()?;
        let folder = Temporary::folder()?;
        decode.write(folder.path(), shard_bytes(options))?;
        let calls = decode.graph.nodes().iter().map(|node| node.call());
        let computed = calls.filter(|call| call.op().kind() != OpKind::View);
        let host = Device::open("cpu").or_else(|_| Device::open("reference"))?;
        Ok(Box::new(CoreMlDecoder {
            prototype: Arc::new(Mutex::new(Chain::open(folder.path(), device.options())?)),
            head: host.compile(&network.head_graph()?)?,
            context: network.context(),
            kernels,
            token_cost: computed.map(|call| call.op().cost(call)).sum::<Result<_>>()?,
        }))
    }

    fn expect_trainable(&self) -> Result<()> {
        Err(Error::invalid("ane needs constant weights, so it cannot train"))
    }

    fn export_format(&self) -> Option<&'static str> {
        Some("coreml")
    }

    fn export(&self, network: &Network, options: &ModelOptions, folder: &Path) -> Result<()> {
        decode_graph(network)?.write(folder, shard_bytes(options))
    }
}

fn decode_graph(network: &Network) -> Result<DecodeGraph> {
    ensure!(
        network.activations() == isobit_lm::Activations::F32,
        "Core ML computes in fp16, so it has no int8 activations; use f32 activations or another backend"
    );
    let graph = network.contiguous_graph(network.context(), 1)?;
    Ok(DecodeGraph { layers: network.layer_nodes(&graph), context: network.context(), graph })
}

fn shard_bytes(options: &ModelOptions) -> usize {
    options.shard_bytes.unwrap_or(DecodeGraph::SHARD_BYTES)
}

struct CoreMlDecoder {
    /// A chain that never runs. Each sequence gets a [fresh](Chain::fresh) one on the same shards.
    prototype: Arc<Mutex<Chain>>,
    /// It runs on the host.
    head: Program,
    context: usize,
    kernels: Vec<String>,
    token_cost: Cost,
}

impl Decoder for CoreMlDecoder {
    fn decode_program(&self) -> &Program {
        &self.head
    }

    /// A page is the whole cache of one chain. A step's rows run one by one, so their number only bounds a cancellation's delay.
    fn limits(&self) -> Limits {
        Limits { page_len: self.context, rows: 128, sequences: 1, can_copy_pages: false }
    }

    fn new_cache(&self, _: &Model, _: usize) -> Result<Box<dyn KvCache>> {
        Ok(Box::new(CoreMlCache {
            prototype: self.prototype.clone(),
            token_cost: self.token_cost,
            chains: BTreeMap::new(),
            head: self.head.instance()?,
        }))
    }

    fn bounded_kernels(&self) -> Vec<String> {
        self.kernels.clone()
    }
}

struct CoreMlCache {
    prototype: Arc<Mutex<Chain>>,
    token_cost: Cost,
    /// The chain of each page.
    chains: BTreeMap<u32, Chain>,
    head: Instance,
}

impl KvCache for CoreMlCache {
    fn step(
        &mut self,
        model: &Model,
        sequences: &[NewTokens<'_>],
        on_head: &mut OnHead<'_>,
    ) -> Result<()> {
        let &[NewTokens { pages: &[page], start, tokens, outputs }] = sequences else {
            return Err(Error::unsupported("Core ML's shards take one sequence at a time"));
        };
        // The chain is put back only on success, since one overflow spoils its cache for good.
        let mut chain = match self.chains.remove(&page) {
            Some(chain) => chain,
            None => self.prototype.lock().fresh()?,
        };
        chain.truncate(start);
        for (index, &token) in tokens.iter().enumerate() {
            let input = ChainInput::Token(token);
            let needs_logits = index + outputs >= tokens.len();
            let step = model.device().record_work(self.token_cost, || {
                if needs_logits {
                    chain.step(input)
                } else {
                    chain.step_layers(input, chain.layers())
                }
            })?;
            if !step.hidden.iter().chain(&step.logits).all(|value| value.is_finite()) {
                return Err(Error::unsupported(format!(
                    "the model overflows fp16 at position {}; use an exact backend",
                    start + index
                )));
            }
            if needs_logits {
                self.head.set_values("row", &step.logits)?;
                self.head.step()?;
                on_head(&self.head, 1)?;
            }
        }
        self.chains.insert(page, chain);
        Ok(())
    }
}
