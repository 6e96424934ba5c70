//! The graph of one step: some tokens through the network, and a head that computes what is wanted from them.

use isobit_core::{DType, Graph, Hash, Hasher, Result, Tensor, TensorType, Value};
use isobit_ops::{Ops, Sampling};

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
    /// For each sequence's last token: `logits`, a `token` drawn with `key` and its own settings, and its `logprobs`.
    Sample(Vec<Sampling>),
    /// For the last tokens of one sequence: `logits`, a `token` drawn with `key`, and the `largest` logit.
    Replay {
        /// How many tokens.
        rows: usize,
        /// How each is drawn.
        sampling: Sampling,
    },
}

impl Head {
    pub(crate) fn greedy() -> Self {
        Self::Sample(vec![Sampling::greedy()])
    }

    /// How many of a sequence's last `tokens` it needs logits for.
    pub fn rows(&self, tokens: usize) -> usize {
        match self {
            Self::None => 0,
            Self::Logits | Self::Score => tokens,
            Self::Sample(_) => 1,
            Self::Replay { rows, .. } => *rows,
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
        if let Self::Sample(samplings) = self { samplings.len() } else { 1 }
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
            Self::Sample(samplings) => {
                let tokens = output_samples(g, logits, samplings)?;
                output_logprobs(g, logits, tokens)
            }
            Self::Replay { sampling, .. } => {
                output_samples(g, logits, &vec![*sampling; rows])?;
                let largest = g.max(logits, -1)?;
                g.output("largest", largest)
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

/// Outputs the logits and a token for each of their rows. Neighbouring rows with equal settings share a node.
fn output_samples(g: &mut Graph, logits: Value, samplings: &[Sampling]) -> Result<Value> {
    let keys = g.input("key", DType::I32, [samplings.len(), 4])?;
    let mut parts = Vec::new();
    let mut start = 0;
    for run in samplings.chunk_by(|a, b| a == b) {
        let end = start + run.len() as i64;
        let run_logits = g.slice(logits, 0, start, end)?;
        let run_keys = g.slice(keys, 0, start, end)?;
        parts.push(g.sample(run_logits, run_keys, run[0])?);
        start = end;
    }
    let tokens = if let [only] = parts[..] { only } else { g.concat(&parts, 0)? };
    g.output("token", tokens)?;
    g.output("logits", logits)?;
    Ok(tokens)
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

/// The input of a head that samples, from the random key of each row.
pub(crate) fn key_input(keys: &[[i32; 4]]) -> Result<(&'static str, Tensor)> {
    Ok(("key", Tensor::new([keys.len(), 4], keys.as_flattened())?))
}

pub(crate) fn i32_vector(values: &[u32]) -> Result<Tensor> {
    Tensor::new([values.len()], bytemuck::cast_slice::<u32, i32>(values))
}

/// The hash that each row of `logits` would have as a tensor of its own.
pub(crate) fn row_hashes(logits: &[f32], vocab_size: usize) -> Result<Vec<Hash>> {
    let row_type = TensorType::new(DType::F32, [vocab_size])?;
    let hash =
        |row| Hasher::default().tensor_type(&row_type).bytes(bytemuck::cast_slice(row)).finish();
    Ok(logits.chunks(vocab_size).map(hash).collect())
}
