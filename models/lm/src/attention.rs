//! Causal attention over a step's sequences, with RoPE and a KV cache.

use isobit_core::{Constant, DType, Graph, Result, Value};
use isobit_ops::Ops;

use crate::config::Config;
use crate::network::Layers;

/// The tokens in a page of the KV cache. It is one chunk of rule 3 (dot product), which kernels then never split.
pub(crate) const PAGE_LEN: usize = isobit_ops::DOT_CHUNK;

/// Where a step's tokens sit in their sequences.
pub(crate) struct StepLayout {
    /// They all have the same number of tokens. With a paged cache, each row counts as one.
    pub(crate) sequences: usize,
    /// Each token's position, i32 `[sequences × tokens]`.
    pub(crate) positions: Value,
    pub(crate) cache: CacheInputs,
}

/// The i32 inputs that address the KV cache. `visible` is how many keys each token attends to.
#[derive(Clone, Copy)]
pub(crate) enum CacheInputs {
    None,
    /// One sequence of up to `capacity` tokens, whose new ones start at `start`.
    Contiguous {
        capacity: usize,
        start: Value,
        visible: Value,
    },
    /// A pool of `pages`, addressed as `paged_write` and `paged_attention` do.
    Paged {
        pages: usize,
        slots: Value,
        visible: Value,
        tables: Value,
    },
}

/// The state that holds a layer's keys and values in pages.
pub(crate) fn pools(
    g: &mut Graph,
    config: &Config,
    layer: usize,
    pages: usize,
) -> Result<[Value; 2]> {
    let shape = [config.kv_heads, pages, PAGE_LEN, config.head_dim];
    let mut pool = |name| g.state(&format!("cache.{layer}.{name}"), DType::F32, shape);
    Ok([pool("keys")?, pool("values")?])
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

    /// Attends with queries, keys and values of `[sequences × tokens, heads × head_dim]`, and gives the same layout.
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
        let output = self.attend(g, config, layer, [q, k, v])?;
        let output = g.transpose(output, &[0, 2, 1, 3])?;
        g.reshape(output, &[sequences * self.tokens, config.heads * config.head_dim])
    }

    /// Each operand is `[sequences, heads, tokens, head_dim]`.
    fn attend(
        &self,
        g: &mut Graph,
        config: &Config,
        layer: usize,
        [q, k, v]: [Value; 3],
    ) -> Result<Value> {
        let mut cached = [k, v];
        match self.layout.cache {
            CacheInputs::None => g.causal_attention(q, k, v),
            CacheInputs::Contiguous { capacity, start, visible } => {
                let shape = [1, config.kv_heads, capacity, config.head_dim];
                for (name, operand) in ["keys", "values"].into_iter().zip(&mut cached) {
                    let state = g.state(&format!("cache.0.{layer}.{name}"), DType::F32, shape)?;
                    *operand = g.write(state, *operand, start, 2)?;
                    g.assign(state, *operand)?;
                }
                g.attention(q, cached[0], cached[1], visible)
            }
            CacheInputs::Paged { pages, slots, visible, tables } => {
                let rows = self.layout.sequences;
                for (pool, operand) in pools(g, config, layer, pages)?.into_iter().zip(&mut cached)
                {
                    let new = g.reshape(*operand, &[rows, config.kv_heads, config.head_dim])?;
                    *operand = g.paged_write(pool, new, slots)?;
                    g.assign(pool, *operand)?;
                }
                let q = g.reshape(q, &[rows, config.heads, config.head_dim])?;
                let output = g.paged_attention(q, cached[0], cached[1], visible, tables)?;
                g.reshape(output, &[rows, config.heads, 1, config.head_dim])
            }
        }
    }
}
