//! The architectures, one file each.

mod gpt2;
mod llama;
mod qwen2;
mod qwen3;

use isobit_core::{Error, Result, Value};
use isobit_formats::ConfigMap;

use crate::attention::Attention;
use crate::config::Config;
use crate::network::Layers;

pub(crate) struct Architecture {
    /// The `model_type` of `config.json`, which is also the name in GGUF files.
    pub(crate) name: &'static str,
    /// The class in `transformers`.
    pub(crate) class: &'static str,
    /// The name of the token embedding, without `.weight`.
    pub(crate) embedding: &'static str,
    /// Whether the linear layers in its blocks have weights of `[inputs, outputs]`.
    pub(crate) has_conv1d: bool,
    /// Reads `config.json`, with the defaults of `transformers`.
    pub(crate) configure: fn(&ConfigMap) -> Result<Config>,
    /// From ids to hidden states, through all but the last layer's feed-forward block.
    pub(crate) hidden: fn(&mut Layers<'_>, Value, &Attention) -> Result<Value>,
    /// A layer's feed-forward block, with its residual.
    pub(crate) feed_forward: fn(&mut Layers<'_>, usize, Value) -> Result<Value>,
    /// From the last layer's hidden states to logits.
    pub(crate) logits: fn(&mut Layers<'_>, Value) -> Result<Value>,
}

static ALL: [&Architecture; 4] = [&llama::LLAMA, &qwen2::QWEN2, &qwen3::QWEN3, &gpt2::GPT2];

/// The architecture that `setting` names.
pub(crate) fn named(setting: &str, name: &str) -> Result<&'static Architecture> {
    ALL.into_iter().find(|known| known.name == name).ok_or_else(|| {
        let known = ALL.map(|known| known.name).join(", ");
        let error =
            Error::unsupported(format!("`{setting}` is {name:?}, but only {known} are supported"));
        if crate::encoder::is_encoder(name) {
            error.with_reason(isobit_core::Reason::TextEncoder).with_remedy(
                "it is an encoder, so it can only embed, with `embed` or `serve --embedding-model`",
            )
        } else {
            error
        }
    })
}

/// The group that the training statistics of the parameter with this name are taken in.
pub fn parameter_group(name: &str) -> &'static str {
    let groups: [(&[&str], _); 4] = [
        (&["norm", ".ln_"], "norm"),
        (&["embed", ".wte", ".wpe"], "embedding"),
        (&["attn"], "attention"),
        (&["mlp"], "feed_forward"),
    ];
    let found = groups.into_iter().find(|(words, _)| words.iter().any(|word| name.contains(word)));
    found.map_or("head", |(_, group)| group)
}
