//! Qwen2: Llama with biases on the queries, keys and values, and nowhere else.

use super::{Architecture, llama};
use crate::config::Config;

pub(super) static QWEN2: Architecture = Architecture {
    name: "qwen2",
    class: "Qwen2ForCausalLM",
    configure: |settings| {
        Ok(Config { attention_bias: false, ..llama::configure(settings, &QWEN2, None, 32768)? })
    },
    hidden: |net, tokens, attention| {
        llama::decoder(net, tokens, attention, |net, name, x| {
            llama::project_with(net, name, x, true)
        })
    },
    logits: llama::logits,
};
