//! Language models on the `ane` backend: the layers and the head run as a chain of Core ML shards, a token at a time,
//! and the host samples from their logits.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use isobit_backend_ane::{Chain, ChainInput, DecodeGraph};
use isobit_core::{Cost, Error, OpKind, Result, Tensor, ensure};
use isobit_formats::Temporary;
use isobit_lm::decoder::{DecodeStep, Decoder, DecoderFactory, Head, KvCache, Network, NewTokens};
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
        Ok(Box::new(CoreMlDecoder {
            prototype: Arc::new(Mutex::new(Chain::open(folder.path(), device.options())?)),
            host: Device::open("cpu").or_else(|_| Device::open("reference"))?,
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
    let graph = network.step_graph(1, &Head::Logits)?;
    Ok(DecodeGraph { layers: network.layer_nodes(&graph), context: network.context(), graph })
}

fn shard_bytes(options: &ModelOptions) -> usize {
    options.shard_bytes.unwrap_or(DecodeGraph::SHARD_BYTES)
}

struct CoreMlDecoder {
    /// A chain that never runs. Each sequence gets a [fresh](Chain::fresh) one on the same shards.
    prototype: Arc<Mutex<Chain>>,
    /// The device that samples.
    host: Device,
    kernels: Vec<String>,
    token_cost: Cost,
}

impl Decoder for CoreMlDecoder {
    fn compile(&self, network: &Network, tokens: usize, head: &Head) -> Result<Program> {
        self.host.compile(&head.graph_from_logits(tokens, network.config().vocab_size)?)
    }

    fn new_cache(&self, _: &Model) -> Result<Box<dyn KvCache>> {
        Ok(Box::new(CoreMlCache {
            prototype: self.prototype.clone(),
            token_cost: self.token_cost,
            chains: BTreeMap::new(),
            sampler: None,
        }))
    }

    fn can_batch(&self) -> bool {
        false
    }

    fn bounded_kernels(&self) -> Vec<String> {
        self.kernels.clone()
    }
}

struct CoreMlCache {
    prototype: Arc<Mutex<Chain>>,
    token_cost: Cost,
    /// The chain that holds each slot's keys and values.
    chains: BTreeMap<usize, Chain>,
    /// The host's instance for the last step's head.
    sampler: Option<Sampler>,
}

struct Sampler {
    rows: usize,
    head: Head,
    instance: Instance,
}

impl CoreMlCache {
    /// Runs a sequence's new tokens, and gives the logits of the last `rows` of them.
    fn logits(&mut self, model: &Model, new: NewTokens<'_>, rows: usize) -> Result<Tensor> {
        // The chain is put back only on success, since one overflow spoils its cache for good.
        let mut chain = match self.chains.remove(&new.slot) {
            Some(chain) => chain,
            None => self.prototype.lock().fresh()?,
        };
        chain.truncate(new.start);
        let mut logits = Vec::new();
        for (index, &token) in new.tokens.iter().enumerate() {
            let input = ChainInput::Token(token);
            let needs_logits = index + rows >= new.tokens.len();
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
                    new.start + index
                )));
            }
            logits.extend(step.logits);
        }
        self.chains.insert(new.slot, chain);
        Tensor::new([rows, model.vocabulary()], &logits)
    }
}

impl KvCache for CoreMlCache {
    fn step(&mut self, model: &Model, step: &DecodeStep<'_>) -> Result<&Instance> {
        let &[new] = step.sequences else {
            return Err(Error::unsupported("Core ML's shards take one sequence at a time"));
        };
        let rows = step.head.rows(new.tokens.len());
        let logits = self.logits(model, new, rows)?;
        let sampler = match self.sampler.take() {
            Some(sampler) if sampler.rows == rows && sampler.head == step.head => sampler,
            _ => Sampler {
                rows,
                head: step.head.clone(),
                instance: model.program(rows, &step.head)?.instance()?,
            },
        };
        let instance = &mut self.sampler.insert(sampler).instance;
        instance.set("rows", &logits)?;
        if let Some((name, tensor)) = &step.head_input {
            instance.set(name, tensor)?;
        }
        instance.step()?;
        Ok(instance)
    }
}
