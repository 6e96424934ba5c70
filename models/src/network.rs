//! The layers that an architecture is written in. Hidden states are `[sequences × tokens, width]`.

use isobit_core::{Constant, DType, Graph, Result, Value};
use isobit_ops::Ops;

use crate::config::Config;
use crate::llama;
use crate::parameters::Parameters;

/// A model's settings and tensors.
pub(crate) struct Network {
    pub(crate) config: Config,
    pub(crate) context: usize,
    pub(crate) parameters: Parameters,
    /// RoPE's cosines and sines.
    angles: [Constant; 2],
}

/// Where a step's tokens sit in their sequences, which all have the same length. The values are i32.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub(crate) sequences: usize,
    /// Each token's position, `[tokens]`.
    pub(crate) positions: Value,
    /// How many keys each token sees: its position plus one.
    pub(crate) visible: Value,
    /// The tokens that the KV cache holds, and the first token's position. Without it, sequences start here.
    pub(crate) cache: Option<(usize, Value)>,
}

impl Network {
    pub(crate) fn new(config: Config, parameters: Parameters, context: usize) -> Result<Self> {
        let (cos, sin) = config.rope.cos_sin(context)?;
        Ok(Self { config, context, parameters, angles: [cos.into(), sin.into()] })
    }

    /// From ids to hidden states, adding to the KV cache if there is one.
    pub(crate) fn hidden(&self, g: &mut Graph, tokens: Value, span: Span) -> Result<Value> {
        g.set_label("embedding");
        let [cos, sin] = self.angles.each_ref().map(|table| g.constant(table));
        let angles = [g.gather(cos, span.positions)?, g.gather(sin, span.positions)?];
        let hidden =
            llama::hidden(&mut Layers { g, network: self }, tokens, &Attention { span, angles })?;
        g.set_label("head");
        Ok(hidden)
    }

    /// From hidden states to logits.
    pub(crate) fn logits(&self, g: &mut Graph, hidden: Value) -> Result<Value> {
        llama::logits(&mut Layers { g, network: self }, hidden)
    }

    /// From i32 `[sequences, tokens]` to `[sequences, tokens, vocabulary]`, with no cache.
    pub(crate) fn forward(&self, g: &mut Graph, tokens: Value) -> Result<Value> {
        let (ty, context) = (g.ty(tokens)?, self.context);
        let (&[sequences, len], DType::I32) = (ty.shape(), ty.dtype()) else {
            return Err(isobit_core::Error::invalid(format!(
                "the tokens are {ty}, not i32[sequences, tokens]"
            )));
        };
        isobit_core::ensure!(
            len <= context,
            "sequences of {len} tokens do not fit the context of {context}"
        );
        let counts: Vec<i32> = (1..=len as i32).collect();
        let (positions, visible) =
            (g.arange(len)?, g.constant(isobit_core::Tensor::new([len], &counts)?));
        let flat = g.flatten(tokens)?;
        let hidden = self.hidden(g, flat, Span { sequences, positions, visible, cache: None })?;
        let logits = self.logits(g, hidden)?;
        g.reshape(logits, &[sequences, len, self.config.vocabulary])
    }
}

/// A graph, and the layers that add to it. Each takes its tensors' name without `.weight` or `.bias`.
pub(crate) struct Layers<'a> {
    pub(crate) g: &'a mut Graph,
    network: &'a Network,
}

impl<'a> Layers<'a> {
    pub(crate) fn config(&self) -> &'a Config {
        &self.network.config
    }

    fn tensor(&mut self, name: &str, part: &str, shape: &[usize]) -> Result<Value> {
        self.network.parameters.value(self.g, &format!("{name}.{part}"), shape)
    }

    pub(crate) fn embed(&mut self, name: &str, rows: usize, ids: Value) -> Result<Value> {
        let table = self.tensor(name, "weight", &[rows, self.config().width])?;
        self.g.gather(table, ids)
    }

    pub(crate) fn linear(
        &mut self,
        name: &str,
        x: Value,
        outputs: usize,
        biased: bool,
    ) -> Result<Value> {
        let weight = self.tensor(name, "weight", &[outputs, self.g.ty(x)?.row_len()])?;
        let product = self.g.linear(x, weight)?;
        if !biased {
            return Ok(product);
        }
        let bias = self.tensor(name, "bias", &[outputs])?;
        self.g.add(product, bias)
    }

    pub(crate) fn rms_norm(&mut self, name: &str, x: Value) -> Result<Value> {
        let weight = self.tensor(name, "weight", &[self.g.ty(x)?.row_len()])?;
        self.g.rms_norm(x, weight, self.network.config.eps)
    }
}

/// What every layer's attention shares.
pub(crate) struct Attention {
    span: Span,
    angles: [Value; 2],
}

impl Attention {
    /// Causal attention with RoPE. The inputs and the result have a row for each token, with its heads side by side.
    pub(crate) fn apply(
        &self,
        net: &mut Layers<'_>,
        layer: usize,
        [q, k, v]: [Value; 3],
    ) -> Result<Value> {
        let (&Config { heads, kv_heads, head_size, .. }, g) = (net.config(), &mut *net.g);
        let (Span { sequences, positions, visible, cache }, [cos, sin]) = (self.span, self.angles);
        let tokens = g.ty(positions)?.len();
        let mut by_head = |x, heads| {
            let split = g.reshape(x, &[sequences, tokens, heads, head_size])?;
            g.transpose(split, &[0, 2, 1, 3])
        };
        let (q, k, mut values) = (by_head(q, heads)?, by_head(k, kv_heads)?, by_head(v, kv_heads)?);
        let (q, mut keys) = (g.rope(q, cos, sin)?, g.rope(k, cos, sin)?);
        if let Some((capacity, start)) = cache {
            for (name, new) in [("keys", &mut keys), ("values", &mut values)] {
                let shape = [sequences, kv_heads, capacity, head_size];
                let cache = g.state(&format!("layer.{layer}.{name}"), DType::F32, shape)?;
                *new = g.write(cache, *new, start, 2)?;
                g.assign(cache, *new)?;
            }
        }
        let mixed = g.attention(q, keys, values, visible)?;
        let mixed = g.transpose(mixed, &[0, 2, 1, 3])?;
        g.reshape(mixed, &[sequences * tokens, heads * head_size])
    }
}
