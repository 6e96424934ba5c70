//! Qwen2: Llama with biases on the queries, keys and values, and nowhere else.

use super::{Architecture, llama};
use crate::config::Config;

pub(super) const DEFAULTS: llama::Defaults = llama::Defaults {
    vocab_size: 151_936,
    intermediate_size: 22016,
    max_positions: 32768,
    kv_heads: Some(32),
    head_dim: None,
};

pub(super) static QWEN2: Architecture = Architecture {
    name: "qwen2",
    class: "Qwen2ForCausalLM",
    embedding: llama::EMBEDDING,
    has_conv1d: false,
    configure: |settings| {
        Ok(Config { attention_bias: false, ..llama::configure(settings, &QWEN2, &DEFAULTS)? })
    },
    hidden: |net, tokens, attention| {
        llama::decoder(net, tokens, attention, |net, name, x| {
            llama::project_with(net, name, x, true)
        })
    },
    feed_forward: llama::feed_forward,
    logits: llama::logits,
};
