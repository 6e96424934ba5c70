//! The graph that embeds some texts, which are padded at their ends to one length. Padding changes no bit: attention does
//! not see it, and in a sum it is trailing zeros.

use std::collections::HashMap;

use isobit_core::{Constant, DType, Graph, Result, Tensor, Value};
use isobit_ops::{Ops, expression};
use parking_lot::Mutex;

use super::config::{EncoderConfig, Family};
use super::modules::{Modules, Pooling};
use crate::weights::{SafetensorsWeights, Weights};

/// MPNet's classes of distance between a query and a key.
pub(super) const RELATIVE_BUCKETS: usize = 32;
/// The least norm that a vector is divided by, as in PyTorch's `normalize`.
const MIN_NORM: f32 = 1e-12;

pub(super) struct Encoder {
    pub(super) config: EncoderConfig,
    pub(super) modules: Modules,
    weights: SafetensorsWeights,
    /// Every graph holds clones of these, so that its program shares them on the device.
    constants: Mutex<HashMap<String, Constant>>,
}

/// The sizes and the inputs that every layer shares.
struct Batch {
    texts: usize,
    tokens: usize,
    /// Each text's tokens, i32 `[texts, 1]`.
    lengths: Value,
}

impl Encoder {
    pub(super) fn new(
        config: EncoderConfig,
        modules: Modules,
        weights: SafetensorsWeights,
    ) -> Self {
        Self { config, modules, weights, constants: Mutex::default() }
    }

    /// The elements of a text's vector.
    pub(super) fn size(&self) -> usize {
        let pooled = self.config.hidden_size * self.modules.poolings.len();
        pooled.min(self.modules.kept_size.unwrap_or(pooled))
    }

    /// Its inputs are `tokens` and `positions`, both `[texts × tokens]`, and `lengths`. Its output is `[texts, size]`.
    pub(super) fn graph(&self, texts: usize, tokens: usize) -> Result<Graph> {
        let c = &self.config;
        let mut graph = Graph::new();
        let g = &mut graph;
        let ids = g.input("tokens", DType::I32, [texts * tokens])?;
        let positions = g.input("positions", DType::I32, [texts * tokens])?;
        let batch = Batch { texts, tokens, lengths: g.input("lengths", DType::I32, [texts, 1])? };

        g.set_label("embedding");
        let mut x = self.embed(g, "word", c.vocab_size, ids)?;
        if let Some(types) = c.token_types {
            let first = g.scalar(0);
            let first_type = self.embed(g, "token_type", types, first)?;
            x = g.add(x, first_type)?;
        }
        let positions = self.embed(g, "position", c.positions, positions)?;
        x = g.add(x, positions)?;
        x = self.layer_norm(g, "embeddings.LayerNorm", x)?;
        let mask =
            if c.family == Family::MpNet { Some(self.relative_bias(g, &batch)?) } else { None };

        for layer in 0..c.layers {
            let names = c.family.layer_names(layer);
            g.set_label(&format!("layer {layer} attention"));
            let h = self.attend(g, &names.qkv, x, &batch, mask)?;
            let h = self.linear(g, &names.attention_output, h, c.hidden_size)?;
            x = g.add(h, x)?;
            x = self.layer_norm(g, &names.attention_norm, x)?;

            g.set_label(&format!("layer {layer} feed-forward"));
            let h = self.linear(g, &names.up, x, c.intermediate_size)?;
            let h = if c.has_tanh_gelu { g.gelu_tanh(h)? } else { g.gelu(h)? };
            let h = self.linear(g, &names.down, h, c.hidden_size)?;
            x = g.add(h, x)?;
            x = self.layer_norm(g, &names.output_norm, x)?;
        }

        g.set_label("pooling");
        let x = g.reshape(x, &[texts, tokens, c.hidden_size])?;
        let pooled: Result<Vec<Value>> =
            self.modules.poolings.iter().map(|&pooling| pool(g, pooling, x, &batch)).collect();
        let mut vectors = g.concat(&pooled?, 1)?;
        if self.modules.normalises {
            let norms = expression!(g, maximum(sqrt(sum(mul(vectors, vectors))), [MIN_NORM]));
            let norms = g.reshape(norms, &[texts, 1])?;
            vectors = g.div(vectors, norms)?;
        }
        let vectors = g.slice(vectors, 1, 0, self.size() as i64)?;
        g.output("vectors", vectors)?;
        Ok(graph)
    }

    fn tensor(&self, g: &mut Graph, name: &str, shape: &[usize]) -> Result<Value> {
        let mut constants = self.constants.lock();
        if !constants.contains_key(name) {
            // The first BERT checkpoints have TensorFlow's names in their norms.
            let older = name
                .replace("LayerNorm.weight", "LayerNorm.gamma")
                .replace("LayerNorm.bias", "LayerNorm.beta");
            let prefix = self.config.family.prefix();
            let spellings = [format!("{prefix}{name}"), format!("{prefix}{older}"), older];
            let other =
                spellings.iter().find(|other| !self.weights.has(name) && self.weights.has(other));
            constants
                .insert(name.into(), self.weights.get(other.map_or(name, String::as_str), shape)?);
        }
        Ok(g.constant(&constants[name]))
    }

    fn embed(&self, g: &mut Graph, kind: &str, rows: usize, ids: Value) -> Result<Value> {
        let name = format!("embeddings.{kind}_embeddings.weight");
        let table = self.tensor(g, &name, &[rows, self.config.hidden_size])?;
        g.gather(table, ids)
    }

    fn linear(&self, g: &mut Graph, name: &str, x: Value, outputs: usize) -> Result<Value> {
        let inputs = g.ty(x)?.row_len();
        let weight = self.tensor(g, &format!("{name}.weight"), &[outputs, inputs])?;
        let bias = self.tensor(g, &format!("{name}.bias"), &[outputs])?;
        let product = g.linear(x, weight)?;
        g.add(product, bias)
    }

    fn layer_norm(&self, g: &mut Graph, name: &str, x: Value) -> Result<Value> {
        let row = [self.config.hidden_size];
        let weight = self.tensor(g, &format!("{name}.weight"), &row)?;
        let bias = self.tensor(g, &format!("{name}.bias"), &row)?;
        g.layer_norm(x, weight, bias, self.config.eps)
    }

    fn attend(
        &self,
        g: &mut Graph,
        names: &[String; 3],
        x: Value,
        batch: &Batch,
        mask: Option<Value>,
    ) -> Result<Value> {
        let &EncoderConfig { hidden_size, heads, .. } = &self.config;
        let mut project = |name: &str| {
            let projected = self.linear(g, name, x, hidden_size)?;
            let split =
                g.reshape(projected, &[batch.texts, batch.tokens, heads, hidden_size / heads])?;
            g.transpose(split, &[0, 2, 1, 3])
        };
        let [q, k, v] = [project(&names[0])?, project(&names[1])?, project(&names[2])?];
        let mixed = match mask {
            Some(mask) => g.masked_attention(q, k, v, mask)?,
            None => g.attention(q, k, v, batch.lengths)?,
        };
        let mixed = g.transpose(mixed, &[0, 2, 1, 3])?;
        g.reshape(mixed, &[batch.texts * batch.tokens, hidden_size])
    }

    /// MPNet's bias for each head, query and key, with -∞ for the padding.
    fn relative_bias(&self, g: &mut Graph, batch: &Batch) -> Result<Value> {
        let tokens = batch.tokens;
        let table = self.tensor(
            g,
            "encoder.relative_attention_bias.weight",
            &[RELATIVE_BUCKETS, self.config.heads],
        )?;
        let table = g.transpose(table, &[1, 0])?;
        let buckets: Vec<i32> = (0..tokens * tokens)
            .map(|pair| relative_bucket(pair / tokens, pair % tokens))
            .collect();
        let buckets = g.constant(Tensor::new([tokens, tokens], &buckets)?);
        let bias = g.take(table, buckets, 1)?;
        let is_real = real_tokens(g, batch, &[batch.texts, 1, 1, tokens])?;
        Ok(expression!(g, select(is_real, bias, [f32::NEG_INFINITY])))
    }
}

/// Distances below 8 have a bucket each. From there, each doubling of the distance's square has one, up to 128.
fn relative_bucket(query: usize, key: usize) -> i32 {
    let side = RELATIVE_BUCKETS as u32 / 2;
    let distance = query.abs_diff(key) as u64;
    let bucket = if distance < 8 {
        distance as u32
    } else {
        (8 + (distance * distance / 64).ilog2()).min(side - 1)
    };
    (bucket + if key > query { side } else { 0 }) as i32
}

/// Whether each token is not padding, in a shape with `texts × tokens` elements.
fn real_tokens(g: &mut Graph, batch: &Batch, shape: &[usize]) -> Result<Value> {
    let places = g.arange(batch.tokens)?;
    let is_real = g.less(places, batch.lengths)?;
    g.reshape(is_real, shape)
}

/// From `[texts, tokens, hidden_size]` to `[texts, hidden_size]`.
fn pool(g: &mut Graph, pooling: Pooling, x: Value, batch: &Batch) -> Result<Value> {
    let &Batch { texts, tokens, lengths } = batch;
    let is_real = real_tokens(g, batch, &[texts, tokens, 1])?;
    let count = g.cast(lengths, DType::F32)?;
    let sum = |g: &mut Graph, x: Value| {
        let kept = expression!(g, select(is_real, x, 0.0));
        g.sum(kept, 1)
    };
    let token_at = |g: &mut Graph, places: Value| {
        let hidden_size = g.ty(x)?.row_len();
        let rows = g.reshape(x, &[texts * tokens, hidden_size])?;
        let numbers = g.arange(texts)?;
        let places = g.flatten(places)?;
        Ok(expression!(g, gather(rows, add(mul(numbers, [tokens as i32]), places))))
    };
    match pooling {
        Pooling::First => {
            let first = g.scalar(0);
            token_at(g, first)
        }
        Pooling::Last => {
            let last = expression!(g, sub(lengths, 1));
            token_at(g, last)
        }
        Pooling::Max => {
            let kept = expression!(g, select(is_real, x, [f32::NEG_INFINITY]));
            g.max(kept, 1)
        }
        Pooling::Mean => {
            let total = sum(g, x)?;
            g.div(total, count)
        }
        Pooling::MeanOverSqrt => {
            let total = sum(g, x)?;
            Ok(expression!(g, div(total, sqrt(count))))
        }
        Pooling::WeightedMean => {
            let weights: Vec<f32> = (1..=tokens).map(|place| place as f32).collect();
            let weights = g.constant(Tensor::new([tokens, 1], &weights)?);
            let weighted = g.mul(x, weights)?;
            let total = sum(g, weighted)?;
            Ok(expression!(g, div(total, mul(mul(count, add(count, 1.0)), 0.5))))
        }
    }
}
