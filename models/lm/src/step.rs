//! The graph of one step: some tokens through the model, and what is wanted from them.

use isobit_core::{DType, Graph, Result, Tensor, Value};
use isobit_ops::{Ops, Sampling};
use isobit_runtime::Instance;

use crate::attention::{Cache, Span};
use crate::network::Network;

/// What a step gives besides filling the caches.
#[derive(Clone, PartialEq)]
pub(crate) enum Head {
    None,
    /// `logits` for every token.
    Logits,
    /// `logprobs`: for every token, the log-probability of the one in `targets`.
    Score,
    /// For each sequence's last token: `logits`, a `token` drawn with `key` and its own settings, and its `logprobs`.
    Next(Vec<Sampling>),
    /// For this many of one sequence's last tokens: `logits`, a `token` drawn with `key`, and the `largest` logit.
    Replay(usize, Sampling),
}

impl Head {
    /// How many of a sequence's last `tokens` it needs logits for.
    pub(crate) fn rows(&self, tokens: usize) -> usize {
        match self {
            Self::None => 0,
            Self::Logits | Self::Score => tokens,
            Self::Next(_) => 1,
            Self::Replay(rows, _) => *rows,
        }
    }

    fn sequences(&self) -> usize {
        if let Self::Next(each) = self { each.len() } else { 1 }
    }
}

/// The name of an input that each sequence has.
fn own(name: &str, sequence: usize) -> String {
    if sequence == 0 { name.into() } else { format!("{name}.{sequence}") }
}

/// A step that adds `tokens` to each sequence.
pub(crate) fn graph(
    network: &Network,
    capacity: usize,
    tokens: usize,
    head: &Head,
) -> Result<Graph> {
    let (mut g, sequences) = (Graph::new(), head.sequences());
    let rows = sequences * tokens;
    let (ids, positions) =
        (g.input("tokens", DType::I32, [rows])?, g.input("positions", DType::I32, [rows])?);
    let cache = |i| {
        let (visible, start) = (
            g.input(&own("visible", i), DType::I32, [tokens])?,
            g.input(&own("start", i), DType::I32, [])?,
        );
        Ok(Cache { capacity, start, visible })
    };
    let caches = (0..sequences).map(cache).collect::<Result<_>>()?;
    let wanted = head.rows(tokens);
    let hidden = network.hidden(&mut g, ids, Span { sequences, wanted, positions, caches })?;
    add_head(g, hidden, head, &|g, hidden| network.logits(g, hidden))
}

/// The head alone, for one sequence whose input `rows` holds the logits of its last `tokens`.
pub(crate) fn from_logits(vocabulary: usize, tokens: usize, head: &Head) -> Result<Graph> {
    let mut g = Graph::new();
    let rows = g.input("rows", DType::F32, [tokens, vocabulary])?;
    add_head(g, rows, head, &|_, rows| Ok(rows))
}

/// `hidden` has the [rows](Head::rows) that the head needs.
fn add_head(
    mut g: Graph,
    hidden: Value,
    head: &Head,
    logits: &dyn Fn(&mut Graph, Value) -> Result<Value>,
) -> Result<Graph> {
    let rows = g.ty(hidden)?.shape()[0];
    match head {
        Head::None => {}
        Head::Logits => {
            let logits = logits(&mut g, hidden)?;
            g.output("logits", logits)?;
        }
        Head::Score => {
            let (logits, targets) =
                (logits(&mut g, hidden)?, g.input("targets", DType::I32, [rows])?);
            output_logprobs(&mut g, logits, targets)?;
        }
        Head::Next(each) => {
            let logits = logits(&mut g, hidden)?;
            let token = output_draws(&mut g, logits, each)?;
            output_logprobs(&mut g, logits, token)?;
        }
        Head::Replay(_, sampling) => {
            let logits = logits(&mut g, hidden)?;
            output_draws(&mut g, logits, &vec![*sampling; rows])?;
            let largest = g.max(logits, -1)?;
            g.output("largest", largest)?;
        }
    }
    Ok(g)
}

/// Outputs the logits, and a token for each of their rows.
fn output_draws(g: &mut Graph, logits: Value, each: &[Sampling]) -> Result<Value> {
    let (key, mut start, mut parts) = (g.input("key", DType::I32, [each.len(), 4])?, 0, Vec::new());
    for alike in each.chunk_by(|a, b| a == b) {
        let end = start + alike.len() as i64;
        let (logits, key) = (g.slice(logits, 0, start, end)?, g.slice(key, 0, start, end)?);
        parts.push(g.sample(logits, key, alike[0])?);
        start = end;
    }
    let token = if let [only] = parts[..] { only } else { g.concat(&parts, 0)? };
    g.output("token", token)?;
    g.output("logits", logits).map(|()| token)
}

/// Sampling, scoring and training all use this op, so they agree to the bit.
fn output_logprobs(g: &mut Graph, logits: Value, tokens: Value) -> Result<()> {
    let chosen = g.log_prob(logits, tokens)?;
    g.output("logprobs", chosen)
}

/// The inputs that every step has, from each sequence's new tokens and the position of its first.
pub(crate) fn inputs(sequences: &[(&[u32], usize)]) -> Result<Vec<(String, Tensor)>> {
    let tokens: Vec<u32> = sequences.iter().flat_map(|&(tokens, _)| tokens).copied().collect();
    let positions: Vec<u32> =
        sequences.iter().flat_map(|&(tokens, start)| (start as u32..).take(tokens.len())).collect();
    let mut inputs = vec![("tokens".into(), ids(&tokens)?), ("positions".into(), ids(&positions)?)];
    for (i, &(tokens, start)) in sequences.iter().enumerate() {
        let visible: Vec<u32> = (start as u32 + 1..).take(tokens.len()).collect();
        inputs.extend([
            (own("visible", i), ids(&visible)?),
            (own("start", i), Tensor::scalar(start as i32)),
        ]);
    }
    Ok(inputs)
}

pub(crate) fn ids(tokens: &[u32]) -> Result<Tensor> {
    Tensor::new([tokens.len()], &tokens.iter().map(|&token| token as i32).collect::<Vec<_>>())
}

/// The hash of each row of some logits.
pub(crate) fn logit_hashes(logits: &[f32], vocabulary: usize) -> Result<Vec<isobit_core::Hash>> {
    let row = isobit_core::TensorType::new(DType::F32, [vocabulary])?;
    let hash = |values| {
        isobit_core::Hasher::default()
            .tensor_type(&row)
            .bytes(bytemuck::cast_slice(values))
            .finish()
    };
    Ok(logits.chunks(vocabulary).map(hash).collect())
}

/// The only element of an output.
pub(crate) fn single<T: isobit_core::Element + Default>(
    instance: &Instance,
    output: &str,
) -> Result<T> {
    let mut value = [T::default()];
    instance.get_values(output, &mut value).map(|()| value[0])
}
