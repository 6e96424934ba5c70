//! Causal attention over a step's sequences, with RoPE and KV caches.

use isobit_core::{Constant, DType, Graph, Result, Value};
use isobit_ops::Ops;

use crate::config::Config;
use crate::network::Layers;

/// Where a step's tokens sit in their sequences, which all add the same number. The values are i32.
pub(crate) struct Span {
    pub(crate) sequences: usize,
    /// How many of each sequence's last tokens need a hidden state. The others only fill the caches.
    pub(crate) wanted: usize,
    /// Each token's position, `[sequences × tokens]`.
    pub(crate) positions: Value,
    /// One for each sequence, or none if they all start in this step.
    pub(crate) caches: Vec<Cache>,
}

pub(crate) struct Cache {
    /// The tokens that it holds.
    pub(crate) capacity: usize,
    /// The first new token's position.
    pub(crate) start: Value,
    /// How many keys each new token sees: its position plus one.
    pub(crate) visible: Value,
}

const CACHE: &str = "cache.";

/// The name of a state when the cache of sequence `i` of a step is in slot `slots[i]`.
pub(crate) fn in_slots(name: &str, slots: &[usize]) -> String {
    let moved = || {
        let (sequence, rest) = name.strip_prefix(CACHE)?.split_once('.')?;
        Some(format!("{CACHE}{}.{rest}", slots.get(sequence.parse::<usize>().ok()?)?))
    };
    moved().unwrap_or_else(|| name.into())
}

/// What every layer's attention shares.
pub(crate) struct Attention {
    span: Span,
    tokens: usize,
    /// RoPE's cosines and sines at the span's positions.
    angles: Option<[Value; 2]>,
}

impl Attention {
    pub(crate) fn new(g: &mut Graph, span: Span, tables: Option<&[Constant; 2]>) -> Result<Self> {
        let tokens = g.ty(span.positions)?.len() / span.sequences;
        let mut rows = |table: &Constant| {
            let (half, table) = (table.ty().row_len(), g.constant(table));
            let rows = g.gather(table, span.positions)?;
            g.reshape(rows, &[span.sequences, 1, tokens, half])
        };
        let angles = tables
            .map(|[cos, sin]| Ok::<_, isobit_core::Error>([rows(cos)?, rows(sin)?]))
            .transpose()?;
        Ok(Self { span, tokens, angles })
    }

    pub(crate) fn positions(&self) -> Value {
        self.span.positions
    }

    /// The rows of `x` that matter after this layer's attention: all of them, except in the last layer.
    pub(crate) fn wanted(&self, net: &mut Layers<'_>, layer: usize, x: Value) -> Result<Value> {
        let (Span { sequences, wanted, .. }, tokens) = (&self.span, self.tokens);
        if layer + 1 < net.config().layers || *wanted == tokens {
            return Ok(x);
        }
        let width = net.g.ty(x)?.row_len();
        let split = net.g.reshape(x, &[*sequences, tokens, width])?;
        let last = net.g.slice(split, 1, (tokens - wanted) as i64, tokens as i64)?;
        net.g.reshape(last, &[sequences * wanted, width])
    }

    /// The inputs and the [wanted](Self::wanted) rows of the result go token by token, and within a token head by head.
    pub(crate) fn apply(
        &self,
        net: &mut Layers<'_>,
        layer: usize,
        [q, k, v]: [Value; 3],
    ) -> Result<Value> {
        let (&Config { heads, kv_heads, head_size, .. }, g) = (net.config(), &mut *net.g);
        let (sequences, tokens) = (self.span.sequences, self.tokens);
        let mut by_head = |x, heads| {
            let split = g.reshape(x, &[sequences, tokens, heads, head_size])?;
            g.transpose(split, &[0, 2, 1, 3])
        };
        let (mut q, mut k, v) = (by_head(q, heads)?, by_head(k, kv_heads)?, by_head(v, kv_heads)?);
        if let Some([cos, sin]) = self.angles {
            (q, k) = (g.rope(q, cos, sin)?, g.rope(k, cos, sin)?);
        }
        // Each stage is taken for all the sequences in a row, so that a device can run those launches side by side.
        let caches = &self.span.caches;
        let own = |i: usize| [q, k, v].map(|x| g.slice(x, 0, i as i64, i as i64 + 1));
        let (own, mut operands): (Vec<_>, _) = ((0..caches.len()).map(own).collect(), Vec::new());
        for (i, (cache, [q, k, v])) in caches.iter().zip(own).enumerate() {
            let mut remember = |name, new| {
                let shape = [1, kv_heads, cache.capacity, head_size];
                let held = g.state(&format!("{CACHE}{i}.{layer}.{name}"), DType::F32, shape)?;
                let all = g.write(held, new, cache.start, 2)?;
                g.assign(held, all).map(|()| all)
            };
            operands.push([q?, remember("keys", k?)?, remember("values", v?)?, cache.visible]);
        }
        let parts = operands.into_iter().map(|[q, k, v, visible]| g.attention(q, k, v, visible));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let mixed = match parts[..] {
            [] => g.causal_attention(q, k, v)?,
            [only] => only,
            _ => g.concat(&parts, 0)?,
        };
        let mixed = g.transpose(mixed, &[0, 2, 1, 3])?;
        let mixed = g.reshape(mixed, &[sequences * tokens, heads * head_size])?;
        self.wanted(net, layer, mixed)
    }
}
