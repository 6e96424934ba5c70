//! GGUF metadata as `config.json`. A key of the architecture that is not known here is refused.

use isobit_core::{DType, Error, Result};
use isobit_formats::ConfigMap;
use serde_json::{Value, json};

use super::tensors::GgufWeights;
use crate::architecture::Architecture;

/// Each key after the architecture's name, and the setting that it is for Llama's family and for GPT-2.
#[rustfmt::skip]
const SETTINGS: &[[&str; 3]] = &[
    ["context_length", "max_position_embeddings", "n_positions"], ["embedding_length", "hidden_size", "n_embd"],
    ["feed_forward_length", "intermediate_size", "n_inner"], ["block_count", "num_hidden_layers", "n_layer"],
    ["attention.head_count", "num_attention_heads", "n_head"], ["attention.head_count_kv", "num_key_value_heads", ""],
    ["attention.key_length", "head_dim", ""], ["rope.freq_base", "rope_theta", ""],
    ["attention.layer_norm_rms_epsilon", "rms_norm_eps", ""], ["attention.layer_norm_epsilon", "", "layer_norm_epsilon"],
];

/// Keys that are read below, or that change nothing.
#[rustfmt::skip]
const OTHER_KEYS: &[&str] = &[
    "vocab_size", "attention.value_length", "attention.causal", "rope.dimension_count", "rope.scaling.type",
    "rope.scaling.factor", "rope.scaling.original_context_length", "rope.scaling.finetuned", "rope.scale_linear",
    "expert_count", "expert_used_count",
];

pub(super) fn convert(
    metadata: &ConfigMap,
    architecture: &Architecture,
    tensors: &mut GgufWeights,
) -> Result<Value> {
    let key = |name: &str| format!("{}.{name}", architecture.name);
    let is_gpt2 = architecture.name == "gpt2";
    let embedding = tensors
        .find("token_embd.weight")
        .ok_or_else(|| Error::invalid("there is no tensor `token_embd.weight`"))?;
    let mut config = json!({
        "architectures": [architecture.class],
        "model_type": architecture.name,
        "vocab_size": embedding.ty().shape().first(),
        "tie_word_embeddings": tensors.find("output.weight").is_none(),
        "bos_token_id": metadata.get::<u32>("tokenizer.ggml.bos_token_id")?,
        "eos_token_id": isobit_text::gguf::stop_tokens(metadata)?,
    });
    for &[name, llama_setting, gpt2_setting] in SETTINGS {
        let setting = if is_gpt2 { gpt2_setting } else { llama_setting };
        if let Some(value) = metadata.get::<Value>(&key(name))?
            && !setting.is_empty()
        {
            config[setting] = value;
        }
    }
    let hidden_size = metadata.size(&key("embedding_length"), None)?;
    let heads = metadata.size(&key("attention.head_count"), None)?;
    let head_dim = metadata.size(&key("attention.key_length"), Some(hidden_size / heads))?;
    for (name, implemented) in [
        ("attention.value_length", head_dim.into()),
        ("rope.dimension_count", head_dim.into()),
        ("attention.causal", true.into()),
        ("expert_count", 0.into()),
    ] {
        metadata.expect(&key(name), implemented)?;
    }
    let is_known =
        |name: &&str| OTHER_KEYS.contains(name) || SETTINGS.iter().any(|row| row[0] == *name);
    if let Some(name) =
        metadata.names().filter_map(|name| name.strip_prefix(&key(""))).find(|name| !is_known(name))
    {
        return Err(Error::unsupported(format!("`{}` is not supported", key(name))));
    }
    if !is_gpt2 {
        config["head_dim"] = head_dim.into();
        config["attention_bias"] = tensors.find("blk.0.attn_q.bias").is_some().into();
        config["mlp_bias"] = tensors.find("blk.0.ffn_up.bias").is_some().into();
        config["rope_scaling"] = rope_scaling(metadata, &key, tensors)?;
        tensors.interleaved_head_dim = (architecture.name == "llama").then_some(head_dim);
    }
    Ok(config)
}

fn rope_scaling(
    metadata: &ConfigMap,
    key: &dyn Fn(&str) -> String,
    tensors: &GgufWeights,
) -> Result<Value> {
    let factor = metadata
        .get::<f32>(&key("rope.scaling.factor"))?
        .or(metadata.get(&key("rope.scale_linear"))?);
    let linear = match metadata.get(&key("rope.scaling.type"))? {
        Some("none") => None,
        None | Some("linear") => factor.filter(|&factor| factor != 0.0),
        Some(other) => {
            return Err(Error::unsupported(format!("RoPE type `{other}` is not supported")));
        }
    };
    if tensors.find("rope_factors_long.weight").is_some() {
        return Err(Error::unsupported("RoPE type `longrope` is not supported"));
    }
    // The converter turns Llama 3's scaling into a divisor for each frequency, and this is how a config says that.
    let Some(divisors) = tensors.find("rope_freqs.weight") else {
        return Ok(
            linear.map_or(Value::Null, |factor| json!({ "rope_type": "linear", "factor": factor }))
        );
    };
    isobit_core::ensure!(
        divisors.ty().len() <= 1 << 15,
        "`rope_freqs.weight` is {}",
        divisors.ty()
    );
    let divisors = divisors.load()?.to_dtype(DType::F32)?;
    let divisors: Vec<f32> =
        divisors.values::<f32>()?.iter().map(|divisor| divisor * linear.unwrap_or(1.0)).collect();
    Ok(json!({
        "rope_type": "longrope", "short_factor": divisors, "long_factor": divisors, "factor": 1.0, "attention_factor": 1.0,
        "original_max_position_embeddings": metadata.get::<u64>(&key("context_length"))?,
    }))
}
