//! Llama: RMS norm before each block, grouped-query attention with RoPE, and a gated feed-forward block.

use isobit_core::{Result, Value, ensure};
use isobit_ops::Ops;

use super::Architecture;
use crate::attention::Attention;
use crate::config::{Config, Settings};
use crate::network::Layers;

pub(super) static LLAMA: Architecture = Architecture {
    name: "llama",
    class: "LlamaForCausalLM",
    configure: |settings| {
        let config = configure(settings, &LLAMA, None, 2048)?;
        Ok(Config { mlp_bias: settings.get("mlp_bias")?.unwrap_or(false), ..config })
    },
    hidden: |net, tokens, attention| decoder(net, tokens, attention, project),
    logits,
};

const EMBEDDING: &str = "model.embed_tokens";

/// From a layer's attention's name and its input to queries, keys and values.
pub(super) type Project = fn(&mut Layers<'_>, &str, Value) -> Result<[Value; 3]>;

pub(super) fn decoder(
    net: &mut Layers<'_>,
    tokens: Value,
    attention: &Attention,
    project: Project,
) -> Result<Value> {
    let c = net.config();
    let mut x = net.embed(EMBEDDING, c.vocabulary, tokens)?;
    for layer in 0..c.layers {
        let name = |part: &str| format!("model.layers.{layer}.{part}");

        net.g.set_label(&format!("layer {layer} attention"));
        let h = net.rms_norm(&name("input_layernorm"), x)?;
        let qkv = project(net, &name("self_attn"), h)?;
        let h = attention.apply(net, layer, qkv)?;
        let h = net.linear(&name("self_attn.o_proj"), h, c.width, c.attention_bias)?;
        x = attention.wanted(net, layer, x)?;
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

pub(super) fn project(net: &mut Layers<'_>, name: &str, x: Value) -> Result<[Value; 3]> {
    project_with(net, name, x, net.config().attention_bias)
}

pub(super) fn project_with(
    net: &mut Layers<'_>,
    name: &str,
    x: Value,
    biased: bool,
) -> Result<[Value; 3]> {
    let c = net.config();
    let mut linear =
        |part, heads| net.linear(&format!("{name}.{part}_proj"), x, heads * c.head_size, biased);
    Ok([linear("q", c.heads)?, linear("k", c.kv_heads)?, linear("v", c.kv_heads)?])
}

pub(super) fn logits(net: &mut Layers<'_>, hidden: Value) -> Result<Value> {
    let (c, h) = (net.config(), net.rms_norm("model.norm", hidden)?);
    net.linear(if c.tied { EMBEDDING } else { "lm_head" }, h, c.vocabulary, false)
}

/// The settings that Llama's relatives share. They differ in the defaults of the last two arguments.
pub(super) fn configure(
    settings: &Settings,
    architecture: &'static Architecture,
    head_size: Option<usize>,
    max_positions: usize,
) -> Result<Config> {
    settings.expect("hidden_act", "silu".into())?;
    settings.expect("rope_interleaved", false.into())?;
    settings.expect("use_sliding_window", false.into())?;
    let kinds: Vec<&str> = settings.get("layer_types")?.unwrap_or_default();
    if let Some(kind) = kinds.iter().find(|&&kind| kind != "full_attention") {
        return Err(isobit_core::Error::unsupported(format!(
            "`layer_types` has {kind:?}, but only \"full_attention\" is supported"
        )));
    }
    let (width, heads) =
        (settings.size("hidden_size", None)?, settings.size("num_attention_heads", None)?);
    let kv_heads = settings.size("num_key_value_heads", Some(heads))?;
    ensure!(
        heads.is_multiple_of(kv_heads),
        "{heads} attention heads cannot share {kv_heads} key-value heads"
    );
    let head_size = settings.size("head_dim", Some(head_size.unwrap_or(width / heads)))?;
    Ok(Config {
        architecture,
        vocabulary: settings.size("vocab_size", None)?,
        width,
        feed_forward: settings.size("intermediate_size", None)?,
        layers: settings.size("num_hidden_layers", None)?,
        heads,
        kv_heads,
        head_size,
        max_positions: settings.size("max_position_embeddings", Some(max_positions))?,
        eps: settings.eps("rms_norm_eps", 1e-6)?,
        rope: Some(settings.rope(head_size)?),
        tied: settings.get("tie_word_embeddings")?.unwrap_or(false),
        attention_bias: settings.get("attention_bias")?.unwrap_or(false),
        mlp_bias: false,
        stops: settings.stops()?,
    })
}
