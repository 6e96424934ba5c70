//! Llama: RMS norm before each block, grouped-query attention with RoPE, and a gated feed-forward block.

use isobit_core::{Error, Result, Value, ensure};
use isobit_formats::ConfigMap;
use isobit_ops::Ops;

use super::Architecture;
use crate::attention::Attention;
use crate::config::{Config, read_eps, read_stops};
use crate::network::Layers;
use crate::rope;

pub(super) static LLAMA: Architecture = Architecture {
    name: "llama",
    class: "LlamaForCausalLM",
    embedding: EMBEDDING,
    has_conv1d: false,
    configure: |settings| {
        let config = configure(settings, &LLAMA, &DEFAULTS)?;
        Ok(Config {
            mlp_bias: settings.get("mlp_bias")?.unwrap_or(false),
            default_stop: Some(2),
            ..config
        })
    },
    hidden: |net, tokens, attention| decoder(net, tokens, attention, project),
    feed_forward,
    logits,
};

pub(super) const EMBEDDING: &str = "model.embed_tokens";

/// The sizes that a config may leave out, and in which Llama's relatives differ.
pub(super) struct Defaults {
    pub(super) vocab_size: usize,
    pub(super) intermediate_size: usize,
    pub(super) max_positions: usize,
    /// If `None`, every head has its own keys and values.
    pub(super) kv_heads: Option<usize>,
    /// If `None`, the heads divide `hidden_size` among them.
    pub(super) head_dim: Option<usize>,
}

const DEFAULTS: Defaults = Defaults {
    vocab_size: 32000,
    intermediate_size: 11008,
    max_positions: 2048,
    kv_heads: None,
    head_dim: None,
};

/// Projects the input of the attention block with this name to queries, keys and values.
pub(super) type Project = fn(&mut Layers<'_>, &str, Value) -> Result<[Value; 3]>;

pub(super) fn decoder(
    net: &mut Layers<'_>,
    tokens: Value,
    attention: &Attention,
    project: Project,
) -> Result<Value> {
    let c = net.config();
    let mut x = net.embed(EMBEDDING, c.vocab_size, tokens)?;
    for layer in 0..c.layers {
        let name = |part: &str| format!("model.layers.{layer}.{part}");

        net.g.set_label(&format!("layer {layer} attention"));
        let h = net.rms_norm(&name("input_layernorm"), x)?;
        let qkv = project(net, &name("self_attn"), h)?;
        let h = attention.apply(net, layer, qkv)?;
        let h = net.linear(&name("self_attn.o_proj"), h, c.hidden_size, c.attention_bias)?;
        x = net.g.add(x, h)?;
        if layer + 1 < c.layers {
            x = feed_forward(net, layer, x)?;
        }
    }
    Ok(x)
}

pub(super) fn feed_forward(net: &mut Layers<'_>, layer: usize, x: Value) -> Result<Value> {
    let c = net.config();
    let name = |part: &str| format!("model.layers.{layer}.{part}");
    net.g.set_label(&format!("layer {layer} feed-forward"));
    let h = net.rms_norm(&name("post_attention_layernorm"), x)?;
    let gate = net.linear(&name("mlp.gate_proj"), h, c.intermediate_size, c.mlp_bias)?;
    let up = net.linear(&name("mlp.up_proj"), h, c.intermediate_size, c.mlp_bias)?;
    let gate = net.g.silu(gate)?;
    let h = net.g.mul(gate, up)?;
    let h = net.linear(&name("mlp.down_proj"), h, c.hidden_size, c.mlp_bias)?;
    net.g.add(x, h)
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
        |part, heads| net.linear(&format!("{name}.{part}_proj"), x, heads * c.head_dim, biased);
    Ok([linear("q", c.heads)?, linear("k", c.kv_heads)?, linear("v", c.kv_heads)?])
}

pub(super) fn logits(net: &mut Layers<'_>, hidden: Value) -> Result<Value> {
    let c = net.config();
    let h = net.rms_norm("model.norm", hidden)?;
    net.linear(if c.tie_embeddings { EMBEDDING } else { "lm_head" }, h, c.vocab_size, false)
}

/// The settings that Llama's relatives share.
pub(super) fn configure(
    settings: &ConfigMap,
    architecture: &'static Architecture,
    defaults: &Defaults,
) -> Result<Config> {
    settings.expect_any("hidden_act", &["silu", "swish"])?;
    settings.expect("rope_interleaved", false.into())?;
    let layers = settings.size("num_hidden_layers", Some(32))?;
    let max_positions = settings.size("max_position_embeddings", Some(defaults.max_positions))?;
    expect_full_attention(settings, layers, max_positions)?;
    let hidden_size = settings.size("hidden_size", Some(4096))?;
    let heads = settings.size("num_attention_heads", Some(32))?;
    let default_kv_heads =
        defaults.kv_heads.filter(|&count| count < heads && !settings.has("num_key_value_heads"));
    let kv_heads = settings.size("num_key_value_heads", default_kv_heads.or(Some(heads)))?;
    ensure!(
        heads.is_multiple_of(kv_heads),
        "{heads} attention heads cannot share {kv_heads} key-value heads"
    );
    let head_dim =
        settings.size("head_dim", Some(defaults.head_dim.unwrap_or(hidden_size / heads)))?;
    Ok(Config {
        architecture,
        vocab_size: settings.size("vocab_size", Some(defaults.vocab_size))?,
        hidden_size,
        intermediate_size: settings.size("intermediate_size", Some(defaults.intermediate_size))?,
        layers,
        heads,
        kv_heads,
        head_dim,
        max_positions,
        eps: read_eps(settings, "rms_norm_eps", 1e-6)?,
        rope: Some(rope::read(settings, head_dim, max_positions)?),
        tie_embeddings: settings.get("tie_word_embeddings")?.unwrap_or(false),
        attention_bias: settings.get("attention_bias")?.unwrap_or(false),
        mlp_bias: false,
        stops: read_stops(settings)?,
        default_stop: None,
        misread: rope::misreading(settings),
    })
}

/// A sliding window changes nothing if no layer has it, or if it is as long as any context.
fn expect_full_attention(settings: &ConfigMap, layers: usize, max_positions: usize) -> Result<()> {
    let window =
        if settings.has("sliding_window") { settings.get("sliding_window")? } else { Some(4096) };
    let window = window.filter(|_| settings.get("use_sliding_window") == Ok(Some(true)));
    let is_harmless = window.is_some_and(|window: usize| window >= max_positions);
    if let Some(kinds) = settings.get::<Vec<&str>>("layer_types")? {
        let is_full =
            |kind: &str| kind == "full_attention" || kind == "sliding_attention" && is_harmless;
        if let Some(kind) = kinds.into_iter().find(|kind| !is_full(kind)) {
            return Err(Error::unsupported(format!(
                "`layer_types` has {kind:?}, but only \"full_attention\" is supported"
            )));
        }
    } else if window.is_some()
        && !is_harmless
        && settings.get("max_window_layers")?.unwrap_or(28) < layers
    {
        settings.expect("use_sliding_window", false.into())?;
    }
    Ok(())
}
