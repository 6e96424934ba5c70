//! The Llama architecture.

use isobit_core::{Constant, DType, Graph, Result, Value};
use isobit_ops::Ops;

use crate::config::Config;
use crate::weights::Weights;

pub(crate) struct Llama {
    pub(crate) config: Config,
    pub(crate) context: usize,
    embedding: Constant,
    layers: Vec<Layer>,
    norm: Constant,
    head: Constant,
    cos: Constant,
    sin: Constant,
}

struct Layer {
    attention_norm: Constant,
    q: Linear,
    k: Linear,
    v: Linear,
    out: Linear,
    mlp_norm: Constant,
    gate: Linear,
    up: Linear,
    down: Linear,
}

struct Linear {
    weight: Constant,
    bias: Option<Constant>,
}

/// Where a run of tokens sits in its sequence. The values are i32.
pub(crate) struct Span {
    /// The tokens that the cache holds.
    pub(crate) capacity: usize,
    /// The first token's position.
    pub(crate) start: Value,
    /// Each token's position.
    pub(crate) positions: Value,
    /// How many keys each token sees: its position plus one.
    pub(crate) visible: Value,
}

impl Llama {
    pub(crate) fn new(config: Config, weights: &dyn Weights, context: usize) -> Result<Self> {
        let Config { width, feed_forward, vocabulary, .. } = config;
        // Vectors are small, so they are widened once and not at every step.
        let vector = |name: &str, len| {
            Ok(Constant::from(weights.get(name, &[len])?.load()?.to_dtype(DType::F32)?))
        };
        let layer = |index| {
            let norm = |name| vector(&format!("model.layers.{index}.{name}.weight"), width);
            let linear = |name, outputs, inputs, biased: bool| -> Result<_> {
                let name = format!("model.layers.{index}.{name}_proj");
                let weight = weights.get(&format!("{name}.weight"), &[outputs, inputs])?;
                Ok(Linear {
                    weight,
                    bias: biased.then(|| vector(&format!("{name}.bias"), outputs)).transpose()?,
                })
            };
            let (q_width, kv_width) =
                (config.heads * config.head_size, config.kv_heads * config.head_size);
            Ok(Layer {
                attention_norm: norm("input_layernorm")?,
                q: linear("self_attn.q", q_width, width, config.attention_bias)?,
                k: linear("self_attn.k", kv_width, width, config.attention_bias)?,
                v: linear("self_attn.v", kv_width, width, config.attention_bias)?,
                out: linear("self_attn.o", width, q_width, config.attention_bias)?,
                mlp_norm: norm("post_attention_layernorm")?,
                gate: linear("mlp.gate", feed_forward, width, config.mlp_bias)?,
                up: linear("mlp.up", feed_forward, width, config.mlp_bias)?,
                down: linear("mlp.down", width, feed_forward, config.mlp_bias)?,
            })
        };
        let embedding = weights.get("model.embed_tokens.weight", &[vocabulary, width])?;
        let layers = (0..config.layers).map(layer).collect::<Result<_>>()?;
        let norm = vector("model.norm.weight", width)?;
        let head = if config.tied {
            embedding.clone()
        } else {
            weights.get("lm_head.weight", &[vocabulary, width])?
        };
        let (cos, sin) = config.rope.cos_sin(context)?;
        Ok(Self {
            config,
            context,
            embedding,
            layers,
            norm,
            head,
            cos: cos.into(),
            sin: sin.into(),
        })
    }

    /// From `[tokens]` ids to `[tokens, width]` hidden states, adding to the KV cache.
    pub(crate) fn hidden(&self, g: &mut Graph, tokens: Value, span: &Span) -> Result<Value> {
        g.set_label("embedding");
        let [embedding, cos, sin] =
            [&self.embedding, &self.cos, &self.sin].map(|table| g.constant(table));
        let angles = [g.gather(cos, span.positions)?, g.gather(sin, span.positions)?];
        let mut x = g.gather(embedding, tokens)?;
        for (index, layer) in self.layers.iter().enumerate() {
            g.set_label(&format!("layer {index} attention"));
            let normed = self.normalise(g, x, &layer.attention_norm)?;
            let attended = self.attend(g, normed, index, span, angles)?;
            x = g.add(x, attended)?;

            g.set_label(&format!("layer {index} feed-forward"));
            let normed = self.normalise(g, x, &layer.mlp_norm)?;
            let (gate, up) = (layer.gate.apply(g, normed)?, layer.up.apply(g, normed)?);
            let gate = g.silu(gate)?;
            let gated = g.mul(gate, up)?;
            let fed = layer.down.apply(g, gated)?;
            x = g.add(x, fed)?;
        }
        g.set_label("head");
        Ok(x)
    }

    /// From hidden states to logits.
    pub(crate) fn logits(&self, g: &mut Graph, hidden: Value) -> Result<Value> {
        let (normed, head) = (self.normalise(g, hidden, &self.norm)?, g.constant(&self.head));
        g.linear(normed, head)
    }

    fn attend(
        &self,
        g: &mut Graph,
        x: Value,
        index: usize,
        span: &Span,
        [cos, sin]: [Value; 2],
    ) -> Result<Value> {
        let (layer, tokens) = (&self.layers[index], g.ty(x)?.shape()[0]);
        let Config { heads, kv_heads, head_size, .. } = self.config;
        let mut project = |linear: &Linear, heads| {
            let projected = linear.apply(g, x)?;
            let split = g.reshape(projected, &[tokens, heads, head_size])?;
            g.transpose(split, &[1, 0, 2])
        };
        let (q, k, v) =
            (project(&layer.q, heads)?, project(&layer.k, kv_heads)?, project(&layer.v, kv_heads)?);
        let (q, k) = (g.rope(q, cos, sin)?, g.rope(k, cos, sin)?);

        let mut remember = |name, new| {
            let cache = g.state(
                &format!("layer.{index}.{name}"),
                DType::F32,
                [kv_heads, span.capacity, head_size],
            )?;
            let all = g.write(cache, new, span.start, 1)?;
            g.assign(cache, all).map(|()| all)
        };
        let (keys, values) = (remember("keys", k)?, remember("values", v)?);

        let mixed = g.attention(q, keys, values, span.visible)?;
        let mixed = g.transpose(mixed, &[1, 0, 2])?;
        let joined = g.reshape(mixed, &[tokens, heads * head_size])?;
        layer.out.apply(g, joined)
    }

    fn normalise(&self, g: &mut Graph, x: Value, weight: &Constant) -> Result<Value> {
        let weight = g.constant(weight);
        g.rms_norm(x, weight, self.config.eps)
    }
}

impl Linear {
    fn apply(&self, g: &mut Graph, x: Value) -> Result<Value> {
        let weight = g.constant(&self.weight);
        let product = g.linear(x, weight)?;
        let Some(bias) = &self.bias else { return Ok(product) };
        let bias = g.constant(bias);
        g.add(product, bias)
    }
}
