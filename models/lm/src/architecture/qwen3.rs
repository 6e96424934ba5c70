//! Qwen3: Llama with an RMS norm on each head's query and key, before RoPE.

use isobit_core::{Result, Value};
use isobit_ops::Ops;

use super::{Architecture, llama, qwen2};
use crate::network::Layers;

const DEFAULTS: llama::Defaults = llama::Defaults { head_dim: Some(128), ..qwen2::DEFAULTS };

pub(super) static QWEN3: Architecture = Architecture {
    name: "qwen3",
    class: "Qwen3ForCausalLM",
    embedding: llama::EMBEDDING,
    has_conv1d: false,
    configure: |settings| llama::configure(settings, &QWEN3, &DEFAULTS),
    hidden: |net, tokens, attention| llama::decoder(net, tokens, attention, project),
    feed_forward: llama::feed_forward,
    logits: llama::logits,
};

fn project(net: &mut Layers<'_>, name: &str, x: Value) -> Result<[Value; 3]> {
    let [q, k, v] = llama::project(net, name, x)?;
    let head_dim = net.config().head_dim;
    let mut normalise = |part, x| {
        let heads = net.g.reshape(x, &[net.g.ty(x)?.len() / head_dim, head_dim])?;
        net.rms_norm(&format!("{name}.{part}_norm"), heads)
    };
    Ok([normalise("q", q)?, normalise("k", k)?, v])
}
