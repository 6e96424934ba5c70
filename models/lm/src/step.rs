//! The graphs of a step. Names in code font are their inputs and outputs.
//!
//! A step's layers leave each row's hidden state on the device, and a head then takes the rows that need logits. So the
//! number of rows and the number of outputs each have a few programs, and no pair of them needs its own.

use isobit_core::{DType, Graph, Hash, Hasher, Result, Tensor, TensorType, Value};
use isobit_ops::Ops;

use crate::attention::{CacheInputs, PAGE_LEN, StepLayout, pools};
use crate::network::Network;

/// The sizes of a step over a paged cache.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct StepShape {
    pub(crate) rows: usize,
    /// The page tables: one for each row, or one for all.
    pub(crate) tables: usize,
    /// The entries in a table.
    pub(crate) width: usize,
    /// The pages in the pool.
    pub(crate) pages: usize,
}

/// What one of a decoder's programs does.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stage {
    /// The layers, from `tokens`, `positions`, `slots`, `visible` and `tables`.
    Layers(StepShape),
    /// The [head](add_head) for this many of the last step's `rows`.
    Head(usize),
    /// Both, for one row.
    Decode(StepShape),
    /// Copies a page in a pool of this many. `from` has its row for each KV head, and `to` is its new number.
    CopyPage(usize),
}

impl Network {
    pub(crate) fn stage_graph(&self, stage: Stage) -> Result<Graph> {
        let mut g = Graph::new();
        let hidden_shape = [self.config.prefill_chunk(), self.config.hidden_size];
        match stage {
            Stage::Layers(shape) => {
                let hidden = self.paged_hidden(&mut g, shape)?;
                let state = g.state("cache.hidden", DType::F32, hidden_shape)?;
                let start = g.scalar(0);
                let written = g.write(state, hidden, start, 0)?;
                g.assign(state, written)?;
            }
            Stage::Head(rows) => {
                g.set_label("head");
                let state = g.state("cache.hidden", DType::F32, hidden_shape)?;
                let rows = g.input("rows", DType::I32, [rows])?;
                let hidden = g.gather(state, rows)?;
                let logits = self.logits(&mut g, hidden)?;
                add_head(&mut g, logits)?;
            }
            Stage::Decode(shape) => {
                let hidden = self.paged_hidden(&mut g, shape)?;
                let logits = self.logits(&mut g, hidden)?;
                add_head(&mut g, logits)?;
            }
            Stage::CopyPage(pages) => self.copy_page(&mut g, pages)?,
        }
        Ok(g)
    }

    fn paged_hidden(&self, g: &mut Graph, shape: StepShape) -> Result<Value> {
        let mut per_row = |name| g.input(name, DType::I32, [shape.rows]);
        let ids = per_row("tokens")?;
        let positions = per_row("positions")?;
        let slots = per_row("slots")?;
        let visible = per_row("visible")?;
        let tables = g.input("tables", DType::I32, [shape.tables, shape.width])?;
        let cache = CacheInputs::Paged { pages: shape.pages, slots, visible, tables };
        self.hidden(g, ids, StepLayout { sequences: shape.rows, positions, cache })
    }

    fn copy_page(&self, g: &mut Graph, pages: usize) -> Result<()> {
        g.set_label("page copy");
        let config = &self.config;
        let from = g.input("from", DType::I32, [config.kv_heads, 1])?;
        let to = g.input("to", DType::I32, [])?;
        for layer in 0..config.layers {
            for pool in pools(g, config, layer, pages)? {
                let flat =
                    g.reshape(pool, &[config.kv_heads * pages, PAGE_LEN, config.head_dim])?;
                let page = g.gather(flat, from)?;
                let written = g.write(pool, page, to, 1)?;
                g.assign(pool, written)?;
            }
        }
        Ok(())
    }

    /// The graph that gives the `logits` of some `tokens` of one sequence, whose cache has no pages and holds `capacity`.
    /// Its other inputs are `positions`, `visible` and `start`.
    pub fn contiguous_graph(&self, capacity: usize, tokens: usize) -> Result<Graph> {
        let mut g = Graph::new();
        let ids = g.input("tokens", DType::I32, [tokens])?;
        let positions = g.input("positions", DType::I32, [tokens])?;
        let visible = g.input("visible", DType::I32, [tokens])?;
        let start = g.input("start", DType::I32, [])?;
        let cache = CacheInputs::Contiguous { capacity, start, visible };
        let hidden = self.hidden(&mut g, ids, StepLayout { sequences: 1, positions, cache })?;
        let logits = self.logits(&mut g, hidden)?;
        g.output("logits", logits)?;
        Ok(g)
    }

    /// The graph of the head alone, whose input `row` holds one token's logits.
    pub fn head_graph(&self) -> Result<Graph> {
        let mut g = Graph::new();
        let logits = g.input("row", DType::F32, [1, self.config.vocab_size])?;
        add_head(&mut g, logits)?;
        Ok(g)
    }
}

/// For each row: its `logits`, the likeliest `token`, and that token's entry in `logprobs`.
///
/// Training uses `log_prob` too, so they agree to the bit.
fn add_head(g: &mut Graph, logits: Value) -> Result<()> {
    let tokens = g.argmax(logits, -1)?;
    g.output("token", tokens)?;
    g.output("logits", logits)?;
    let logprobs = g.log_prob(logits, tokens)?;
    g.output("logprobs", logprobs)
}

/// The inputs of a [contiguous graph](Network::contiguous_graph) for the first tokens of a sequence.
pub(crate) fn first_inputs(tokens: &[u32]) -> Result<Vec<(String, Tensor)>> {
    let counting = |first: u32| i32_vector(&Vec::from_iter((first..).take(tokens.len())));
    Ok(vec![
        ("tokens".into(), i32_vector(tokens)?),
        ("positions".into(), counting(0)?),
        ("visible".into(), counting(1)?),
        ("start".into(), Tensor::scalar(0)),
    ])
}

pub(crate) fn i32_vector(values: &[u32]) -> Result<Tensor> {
    Tensor::new([values.len()], bytemuck::cast_slice::<u32, i32>(values))
}

/// The hash that a row of logits would have as a tensor of its own.
pub(crate) fn row_hash(logits: &[f32]) -> Result<Hash> {
    let ty = TensorType::new(DType::F32, [logits.len()])?;
    Ok(Hasher::default().tensor_type(&ty).bytes(bytemuck::cast_slice(logits)).finish())
}
