//! The graph of one step: some tokens through the model, and what is wanted from them.

use isobit_core::{DType, Graph, Result, Tensor, Value};
use isobit_ops::{Ops, Sampling};
use isobit_runtime::Instance;

use crate::network::{Network, Span};

/// What a step gives besides filling the cache.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Head {
    None,
    /// `logits` for every token.
    Logits,
    /// `logprobs`: for every token, the log-probability of the one in `targets`.
    Score,
    /// For the last token: `logits`, a `token` drawn with `key`, and its `logprobs`.
    Next(Sampling),
}

pub(crate) fn graph(
    network: &Network,
    capacity: usize,
    tokens: usize,
    head: Head,
) -> Result<Graph> {
    let mut g = Graph::new();
    let mut per_token = |name| g.input(name, DType::I32, [tokens]);
    let (ids, positions, visible) =
        (per_token("tokens")?, per_token("positions")?, per_token("visible")?);
    let span = Span {
        sequences: 1,
        positions,
        visible,
        cache: Some((capacity, g.input("start", DType::I32, [])?)),
    };
    let hidden = network.hidden(&mut g, ids, span)?;
    match head {
        Head::None => {}
        Head::Logits => {
            let logits = network.logits(&mut g, hidden)?;
            g.output("logits", logits)?;
        }
        Head::Score => {
            let (logits, targets) =
                (network.logits(&mut g, hidden)?, g.input("targets", DType::I32, [tokens])?);
            output_logprobs(&mut g, logits, targets)?;
        }
        Head::Next(sampling) => {
            let last = g.slice(hidden, 0, tokens as i64 - 1, tokens as i64)?;
            let (logits, key) =
                (network.logits(&mut g, last)?, g.input("key", DType::I32, [1, 4])?);
            let token = g.sample(logits, key, sampling)?;
            output_logprobs(&mut g, logits, token)?;
            let row = g.reshape(logits, &[network.config.vocabulary])?;
            g.output("token", token)?;
            g.output("logits", row)?;
        }
    }
    Ok(g)
}

/// Sampling, scoring and training all use this op, so they agree to the bit.
fn output_logprobs(g: &mut Graph, logits: Value, tokens: Value) -> Result<()> {
    let chosen = g.log_prob(logits, tokens)?;
    g.output("logprobs", chosen)
}

/// The inputs that every step has, for `tokens` from position `start`.
pub(crate) fn inputs(tokens: &[u32], start: usize) -> Result<[(&'static str, Tensor); 4]> {
    let from = |first: usize| {
        Tensor::new([tokens.len()], &(first as i32..).take(tokens.len()).collect::<Vec<_>>())
    };
    let start_tensor = Tensor::scalar(start as i32);
    Ok([
        ("tokens", ids(tokens)?),
        ("positions", from(start)?),
        ("visible", from(start + 1)?),
        ("start", start_tensor),
    ])
}

pub(crate) fn ids(tokens: &[u32]) -> Result<Tensor> {
    Tensor::new([tokens.len()], &tokens.iter().map(|&token| token as i32).collect::<Vec<_>>())
}

/// The only element of an output.
pub(crate) fn single<T: isobit_core::Element + Default>(
    instance: &Instance,
    output: &str,
) -> Result<T> {
    let mut value = [T::default()];
    instance.get_values(output, &mut value).map(|()| value[0])
}
