//! Causal attention over a step's sequences, with RoPE and KV caches.

use isobit_core::{Constant, DType, Graph, Result, Value};
use isobit_ops::Ops;

use crate::config::Config;
use crate::network::Layers;

/// Where a step's tokens sit in their sequences, which all add the same number of tokens.
pub(crate) struct StepLayout {
    pub(crate) sequences: usize,
    /// How many of each sequence's last tokens need a final hidden state. The others only fill the caches.
    pub(crate) output_tokens: usize,
    /// Each token's position, i32 `[sequences × tokens]`.
    pub(crate) positions: Value,
    /// One for each sequence, or none in a forward pass without a cache.
    pub(crate) caches: Vec<CacheInputs>,
}

/// The i32 inputs that address one sequence's KV cache.
pub(crate) struct CacheInputs {
    /// The most tokens that the cache holds.
    pub(crate) capacity: usize,
    /// The first new token's position.
    pub(crate) start: Value,
    /// How many keys each new token attends to: its position plus one.
    pub(crate) visible: Value,
}

/// A cache's state is named `cache.SEQUENCE.LAYER.keys` or `.values`.
const CACHE_PREFIX: &str = "cache.";

/// Renames a step's state so that its sequence `i` uses the cache in slot `slots[i]`. Other names stay.
pub(crate) fn cache_name_in_slots(name: &str, slots: &[usize]) -> String {
    if let Some((sequence, rest)) =
        name.strip_prefix(CACHE_PREFIX).and_then(|rest| rest.split_once('.'))
        && let Ok(sequence) = sequence.parse::<usize>()
        && let Some(slot) = slots.get(sequence)
    {
        return format!("{CACHE_PREFIX}{slot}.{rest}");
    }
    name.into()
}

/// What every layer's attention shares.
pub(crate) struct Attention {
    layout: StepLayout,
    /// The new tokens of each sequence.
    tokens: usize,
    /// RoPE's cosines and sines at the step's positions.
    rope: Option<[Value; 2]>,
}

impl Attention {
    pub(crate) fn new(
        g: &mut Graph,
        layout: StepLayout,
        rope_tables: Option<&[Constant; 2]>,
    ) -> Result<Self> {
        let tokens = g.ty(layout.positions)?.len() / layout.sequences;
        let mut at_positions = |table: &Constant| {
            let half_dim = table.ty().row_len();
            let table = g.constant(table);
            let rows = g.gather(table, layout.positions)?;
            g.reshape(rows, &[layout.sequences, 1, tokens, half_dim])
        };
        let rope = match rope_tables {
            Some([cos, sin]) => Some([at_positions(cos)?, at_positions(sin)?]),
            None => None,
        };
        Ok(Self { layout, tokens, rope })
    }

    pub(crate) fn positions(&self) -> Value {
        self.layout.positions
    }

    /// The rows of `x` that matter after this layer's attention: all of them, except in the last layer.
    pub(crate) fn output_rows(
        &self,
        net: &mut Layers<'_>,
        layer: usize,
        x: Value,
    ) -> Result<Value> {
        let StepLayout { sequences, output_tokens, .. } = self.layout;
        if layer + 1 < net.config().layers || output_tokens == self.tokens {
            return Ok(x);
        }
        let width = net.g.ty(x)?.row_len();
        let by_sequence = net.g.reshape(x, &[sequences, self.tokens, width])?;
        let last = net.g.slice(
            by_sequence,
            1,
            (self.tokens - output_tokens) as i64,
            self.tokens as i64,
        )?;
        net.g.reshape(last, &[sequences * output_tokens, width])
    }

    /// Attends with queries, keys and values of `[sequences × tokens, heads × head_dim]`, and gives the
    /// [output rows](Self::output_rows) in the same layout.
    pub(crate) fn apply(
        &self,
        net: &mut Layers<'_>,
        layer: usize,
        [q, k, v]: [Value; 3],
    ) -> Result<Value> {
        let config = net.config();
        let g = &mut *net.g;
        let sequences = self.layout.sequences;
        let mut split_heads = |x, heads| {
            let split = g.reshape(x, &[sequences, self.tokens, heads, config.head_dim])?;
            g.transpose(split, &[0, 2, 1, 3])
        };
        let mut q = split_heads(q, config.heads)?;
        let mut k = split_heads(k, config.kv_heads)?;
        let v = split_heads(v, config.kv_heads)?;
        if let Some([cos, sin]) = self.rope {
            q = g.rope(q, cos, sin)?;
            k = g.rope(k, cos, sin)?;
        }
        let output = if self.layout.caches.is_empty() {
            g.causal_attention(q, k, v)?
        } else {
            self.attend_with_caches(g, config, layer, [q, k, v])?
        };
        let output = g.transpose(output, &[0, 2, 1, 3])?;
        let output =
            g.reshape(output, &[sequences * self.tokens, config.heads * config.head_dim])?;
        self.output_rows(net, layer, output)
    }

    /// Each stage is added for all the sequences before the next, so that a device can run its launches side by side.
    fn attend_with_caches(
        &self,
        g: &mut Graph,
        config: &Config,
        layer: usize,
        [q, k, v]: [Value; 3],
    ) -> Result<Value> {
        let caches = &self.layout.caches;
        let mut operands = Vec::new();
        for sequence in 0..caches.len() as i64 {
            let mut slice = |x| g.slice(x, 0, sequence, sequence + 1);
            operands.push([slice(q)?, slice(k)?, slice(v)?]);
        }
        for (sequence, (cache, [_, k, v])) in caches.iter().zip(&mut operands).enumerate() {
            let shape = [1, config.kv_heads, cache.capacity, config.head_dim];
            for (name, operand) in [("keys", k), ("values", v)] {
                let state = g.state(
                    &format!("{CACHE_PREFIX}{sequence}.{layer}.{name}"),
                    DType::F32,
                    shape,
                )?;
                *operand = g.write(state, *operand, cache.start, 2)?;
                g.assign(state, *operand)?;
            }
        }
        let mut outputs = Vec::new();
        for (cache, [q, k, v]) in caches.iter().zip(operands) {
            outputs.push(g.attention(q, k, v, cache.visible)?);
        }
        if let [only] = outputs[..] { Ok(only) } else { g.concat(&outputs, 0) }
    }
}
