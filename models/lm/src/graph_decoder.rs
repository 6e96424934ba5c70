//! The default decoder: each step is one graph, and the KV cache is state on the device.

use isobit_core::Result;
use isobit_runtime::{CompileOptions, Device, Instance, Program, State};

use crate::attention::cache_name_in_slots;
use crate::decoder::{DecodeStep, Decoder, DecoderFactory, KvCache};
use crate::lru::Lru;
use crate::network::Network;
use crate::step::{self, Head};
use crate::{Model, ModelOptions};

pub(crate) const DEFAULT_CONTEXT: usize = 8192;
/// Enough for a prefill chunk, and for decoding alone and in a batch.
const CACHED_INSTANCES: usize = 3;

pub(crate) struct GraphDecoderFactory;

impl DecoderFactory for GraphDecoderFactory {
    fn handles(&self, _: &Device) -> bool {
        true
    }

    fn default_context(&self) -> usize {
        DEFAULT_CONTEXT
    }

    fn load(
        &self,
        _: &Network,
        device: &Device,
        options: &ModelOptions,
    ) -> Result<Box<dyn Decoder>> {
        Ok(Box::new(GraphDecoder { device: device.clone(), options: options.compile.clone() }))
    }
}

struct GraphDecoder {
    device: Device,
    options: CompileOptions,
}

impl Decoder for GraphDecoder {
    fn compile(&self, network: &Network, tokens: usize, head: &Head) -> Result<Program> {
        self.device.compile_with(&network.step_graph(tokens, head)?, &self.options)
    }

    fn new_cache(&self, model: &Model) -> Result<Box<dyn KvCache>> {
        Ok(Box::new(StateCache {
            state: model.new_state()?,
            instances: Lru::new(CACHED_INSTANCES),
        }))
    }

    fn can_batch(&self) -> bool {
        true
    }
}

struct StateCache {
    state: State,
    instances: Lru<InstanceKey, Instance>,
}

/// What decides a step's program, and the state that the program is bound to.
#[derive(Clone, PartialEq)]
struct InstanceKey {
    tokens: usize,
    head: Head,
    slots: Vec<usize>,
}

impl InstanceKey {
    /// Prefill and batched decoding take most of the memory, so only one instance of each is kept.
    fn displaces(&self, other: &Self) -> bool {
        let both_prefill = self.tokens > 1 && other.tokens > 1;
        let both_batched = self.slots.len() > 1 && other.slots.len() > 1;
        (both_prefill || both_batched) && self != other
    }
}

impl KvCache for StateCache {
    fn step(&mut self, model: &Model, step: &DecodeStep<'_>) -> Result<&Instance> {
        let key = InstanceKey {
            tokens: step.sequences[0].tokens.len(),
            head: step.head.clone(),
            slots: step.sequences.iter().map(|sequence| sequence.slot).collect(),
        };
        self.instances.retain(|other| !key.displaces(other));
        let instance = self.instances.get_or_insert(key, |key| {
            let program = model.program(key.tokens, &key.head)?;
            program.bind_renamed(&self.state, |name| cache_name_in_slots(name, &key.slots))
        })?;
        for (name, tensor) in step::inputs(step.sequences)? {
            instance.set(&name, &tensor)?;
        }
        if let Some((name, tensor)) = &step.head_input {
            instance.set(name, tensor)?;
        }
        instance.step()?;
        Ok(instance)
    }

    fn release_prefill_memory(&mut self) {
        self.instances.retain(|key| key.tokens == 1);
    }
}
