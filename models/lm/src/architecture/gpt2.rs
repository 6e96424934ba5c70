//! GPT-2: learned positions, layer norm before each block, and GELU.

use isobit_core::{Result, Value, ensure};
use isobit_formats::ConfigMap;
use isobit_ops::Ops;

use super::Architecture;
use crate::attention::Attention;
use crate::config::{Config, read_eps, read_stops};
use crate::network::Layers;

pub(super) static GPT2: Architecture = Architecture {
    name: "gpt2",
    class: "GPT2LMHeadModel",
    embedding: EMBEDDING,
    has_conv1d: true,
    configure,
    hidden,
    feed_forward,
    logits,
};

const EMBEDDING: &str = "transformer.wte";

fn hidden(net: &mut Layers<'_>, tokens: Value, attention: &Attention) -> Result<Value> {
    let c = net.config();
    let embeddings = net.embed(EMBEDDING, c.vocab_size, tokens)?;
    let positions = net.embed("transformer.wpe", c.max_positions, attention.positions())?;
    let mut x = net.g.add(embeddings, positions)?;
    for layer in 0..c.layers {
        let name = |part: &str| format!("transformer.h.{layer}.{part}");

        net.g.set_label(&format!("layer {layer} attention"));
        let h = net.layer_norm(&name("ln_1"), x)?;
        let h = net.conv1d(&name("attn.c_attn"), h, 3 * c.hidden_size)?;
        let width = c.hidden_size as i64;
        let [q, k, v] = [0, 1, 2].map(|part| net.g.slice(h, 1, part * width, (part + 1) * width));
        let h = attention.apply(net, layer, [q?, k?, v?])?;
        let h = net.conv1d(&name("attn.c_proj"), h, c.hidden_size)?;
        x = net.g.add(x, h)?;
        if layer + 1 < c.layers {
            x = feed_forward(net, layer, x)?;
        }
    }
    Ok(x)
}

fn feed_forward(net: &mut Layers<'_>, layer: usize, x: Value) -> Result<Value> {
    let c = net.config();
    let name = |part: &str| format!("transformer.h.{layer}.{part}");
    net.g.set_label(&format!("layer {layer} feed-forward"));
    let h = net.layer_norm(&name("ln_2"), x)?;
    let h = net.conv1d(&name("mlp.c_fc"), h, c.intermediate_size)?;
    let h = net.g.gelu_tanh(h)?;
    let h = net.conv1d(&name("mlp.c_proj"), h, c.hidden_size)?;
    net.g.add(x, h)
}

fn logits(net: &mut Layers<'_>, hidden: Value) -> Result<Value> {
    let c = net.config();
    let h = net.layer_norm("transformer.ln_f", hidden)?;
    net.linear(if c.tie_embeddings { EMBEDDING } else { "lm_head" }, h, c.vocab_size, false)
}

fn configure(settings: &ConfigMap) -> Result<Config> {
    let tanh_gelu =
        ["gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"];
    settings.expect_any("activation_function", &tanh_gelu)?;
    settings.expect("scale_attn_weights", true.into())?;
    settings.expect("scale_attn_by_inverse_layer_idx", false.into())?;
    settings.expect("add_cross_attention", false.into())?;
    // Each size also goes by the name that other models use, which wins.
    let size =
        |name, alias, default| settings.size(alias, Some(settings.size(name, Some(default))?));
    let hidden_size = size("n_embd", "hidden_size", 768)?;
    let heads = size("n_head", "num_attention_heads", 12)?;
    let layers = size("n_layer", "num_hidden_layers", 12)?;
    let is_aliased = heads != settings.size("n_head", Some(12))?
        || layers != settings.size("n_layer", Some(12))?;
    ensure!(
        hidden_size.is_multiple_of(heads),
        "a width of {hidden_size} does not split into {heads} heads"
    );
    Ok(Config {
        architecture: &GPT2,
        vocab_size: settings.size("vocab_size", Some(50257))?,
        hidden_size,
        intermediate_size: settings.size("n_inner", Some(4 * hidden_size))?,
        layers,
        heads,
        kv_heads: heads,
        head_dim: hidden_size / heads,
        max_positions: size("n_positions", "max_position_embeddings", 1024)?,
        eps: read_eps(settings, "layer_norm_epsilon", 1e-5)?,
        rope: None,
        tie_embeddings: settings.get("tie_word_embeddings")?.unwrap_or(true),
        attention_bias: true,
        mlp_bias: true,
        stops: read_stops(settings)?,
        default_stop: Some(50256),
        misread: is_aliased.then_some("passed over `num_attention_heads` and `num_hidden_layers`"),
    })
}
