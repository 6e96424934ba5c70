//! The graph of one step: some tokens through the network, and a head that computes what is wanted from them.

use isobit_core::{DType, Graph, Hash, Hasher, Result, Tensor, TensorType, Value};
use isobit_ops::Ops;

use crate::attention::{CacheInputs, StepLayout};
use crate::decoder::NewTokens;
use crate::network::Network;

/// What a step computes besides filling the KV cache. Names in code font are the graph's inputs and outputs.
#[derive(Clone, PartialEq)]
pub enum Head {
    /// Nothing.
    None,
    /// `logits` for every token.
    Logits,
    /// `logprobs`: for every token, the log-probability of the one in `targets`.
    Score,
    /// For the last tokens of each sequence: `logits`, the likeliest `token`, and its `logprobs`.
    Greedy {
        /// How many sequences.
        sequences: usize,
        /// How many tokens of each.
        rows: usize,
    },
}

impl Head {
    pub(crate) fn greedy() -> Self {
        Self::Greedy { sequences: 1, rows: 1 }
    }

    /// How many of a sequence's last `tokens` it needs logits for.
    pub fn rows(&self, tokens: usize) -> usize {
        match self {
            Self::None => 0,
            Self::Logits | Self::Score => tokens,
            Self::Greedy { rows, .. } => *rows,
        }
    }

    /// The graph of the head alone, for one sequence. Its input `rows` holds the logits that [`Self::rows`] counts.
    pub fn graph_from_logits(&self, tokens: usize, vocab_size: usize) -> Result<Graph> {
        let mut g = Graph::new();
        let logits = g.input("rows", DType::F32, [self.rows(tokens), vocab_size])?;
        self.add_outputs(&mut g, logits)?;
        Ok(g)
    }

    fn sequences(&self) -> usize {
        if let Self::Greedy { sequences, .. } = self { *sequences } else { 1 }
    }

    fn add_outputs(&self, g: &mut Graph, logits: Value) -> Result<()> {
        let rows = g.ty(logits)?.shape()[0];
        match self {
            Self::None => Ok(()),
            Self::Logits => g.output("logits", logits),
            Self::Score => {
                let targets = g.input("targets", DType::I32, [rows])?;
                output_logprobs(g, logits, targets)
            }
            Self::Greedy { .. } => {
                let tokens = g.argmax(logits, -1)?;
                g.output("token", tokens)?;
                g.output("logits", logits)?;
                output_logprobs(g, logits, tokens)
            }
        }
    }
}

impl Network {
    /// The graph of a step that adds `tokens` to each sequence, in caches as long as the context.
    pub fn step_graph(&self, tokens: usize, head: &Head) -> Result<Graph> {
        self.step_graph_with_capacity(self.context, tokens, head)
    }

    pub(crate) fn step_graph_with_capacity(
        &self,
        capacity: usize,
        tokens: usize,
        head: &Head,
    ) -> Result<Graph> {
        let mut g = Graph::new();
        let sequences = head.sequences();
        let ids = g.input("tokens", DType::I32, [sequences * tokens])?;
        let positions = g.input("positions", DType::I32, [sequences * tokens])?;
        let mut caches = Vec::new();
        for sequence in 0..sequences {
            let visible = g.input(&input_name("visible", sequence), DType::I32, [tokens])?;
            let start = g.input(&input_name("start", sequence), DType::I32, [])?;
            caches.push(CacheInputs { capacity, start, visible });
        }
        let layout = StepLayout { sequences, output_tokens: head.rows(tokens), positions, caches };
        let hidden = self.hidden(&mut g, ids, layout)?;
        if *head != Head::None {
            let logits = self.logits(&mut g, hidden)?;
            head.add_outputs(&mut g, logits)?;
        }
        Ok(g)
    }
}

/// The name of an input that each sequence has.
fn input_name(name: &str, sequence: usize) -> String {
    if sequence == 0 { name.into() } else { format!("{name}.{sequence}") }
}

/// Sampling, scoring and training all use `log_prob`, so they agree to the bit.
fn output_logprobs(g: &mut Graph, logits: Value, tokens: Value) -> Result<()> {
    let logprobs = g.log_prob(logits, tokens)?;
    g.output("logprobs", logprobs)
}

/// The inputs that every step's graph has.
pub(crate) fn inputs(sequences: &[NewTokens<'_>]) -> Result<Vec<(String, Tensor)>> {
    let mut tokens = Vec::new();
    let mut positions = Vec::new();
    for sequence in sequences {
        tokens.extend(sequence.tokens);
        positions.extend((sequence.start as u32..).take(sequence.tokens.len()));
    }
    let mut inputs = vec![
        ("tokens".into(), i32_vector(&tokens)?),
        ("positions".into(), i32_vector(&positions)?),
    ];
    for (index, sequence) in sequences.iter().enumerate() {
        let visible: Vec<u32> = (sequence.start as u32 + 1..).take(sequence.tokens.len()).collect();
        inputs.push((input_name("visible", index), i32_vector(&visible)?));
        inputs.push((input_name("start", index), Tensor::scalar(sequence.start as i32)));
    }
    Ok(inputs)
}

pub(crate) fn i32_vector(values: &[u32]) -> Result<Tensor> {
    Tensor::new([values.len()], bytemuck::cast_slice::<u32, i32>(values))
}

/// The hash that a row of logits would have as a tensor of its own.
pub(crate) fn row_hash(logits: &[f32]) -> Result<Hash> {
    let ty = TensorType::new(DType::F32, [logits.len()])?;
    Ok(Hasher::default().tensor_type(&ty).bytes(bytemuck::cast_slice(logits)).finish())
}
