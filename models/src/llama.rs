//! The Llama architecture.

use isobit_core::{Result, Value};
use isobit_ops::Ops;

use crate::network::{Attention, Layers};

const EMBEDDING: &str = "model.embed_tokens";

pub(crate) fn hidden(net: &mut Layers<'_>, tokens: Value, attention: &Attention) -> Result<Value> {
    let c = net.config();
    let mut x = net.embed(EMBEDDING, c.vocabulary, tokens)?;
    for layer in 0..c.layers {
        let name = |part: &str| format!("model.layers.{layer}.{part}");

        net.g.set_label(&format!("layer {layer} attention"));
        let h = net.rms_norm(&name("input_layernorm"), x)?;
        let q =
            net.linear(&name("self_attn.q_proj"), h, c.heads * c.head_size, c.attention_bias)?;
        let k =
            net.linear(&name("self_attn.k_proj"), h, c.kv_heads * c.head_size, c.attention_bias)?;
        let v =
            net.linear(&name("self_attn.v_proj"), h, c.kv_heads * c.head_size, c.attention_bias)?;
        let h = attention.apply(net, layer, [q, k, v])?;
        let h = net.linear(&name("self_attn.o_proj"), h, c.width, c.attention_bias)?;
        x = net.g.add(x, h)?;

        net.g.set_label(&format!("layer {layer} feed-forward"));
        let h = net.rms_norm(&name("post_attention_layernorm"), x)?;
        let gate = net.linear(&name("mlp.gate_proj"), h, c.feed_forward, c.mlp_bias)?;
        let up = net.linear(&name("mlp.up_proj"), h, c.feed_forward, c.mlp_bias)?;
        let gate = net.g.silu(gate)?;
        let h = net.g.mul(gate, up)?;
        let h = net.linear(&name("mlp.down_proj"), h, c.width, c.mlp_bias)?;
        x = net.g.add(x, h)?;
    }
    Ok(x)
}

pub(crate) fn logits(net: &mut Layers<'_>, hidden: Value) -> Result<Value> {
    let (c, h) = (net.config(), net.rms_norm("model.norm", hidden)?);
    net.linear(if c.tied { EMBEDDING } else { "lm_head" }, h, c.vocabulary, false)
}

/// The group that a tensor's statistics are taken in.
pub(crate) fn group(name: &str) -> &'static str {
    let groups = [
        ("norm", "norm"),
        ("embed", "embedding"),
        ("self_attn", "attention"),
        ("mlp", "feed_forward"),
    ];
    groups.into_iter().find(|(word, _)| name.contains(word)).map_or("head", |(_, group)| group)
}
