//! Seeded Llamas whose tokens are bytes. They need no download, and their hashes are committed.

use isobit_core::{Constant, DType, Error, Hasher, Result, Tensor, TensorType, float};
use isobit_ops::host::Random;
use serde_json::json;

use crate::folder::{self, Folder};
use crate::weights::Weights;

pub(crate) const PREFIX: &str = "random:";

/// The files of a folder with the same model, which is what saving it writes.
pub(crate) fn folder(name: &str) -> Result<Folder> {
    let (vocabulary, width, feed_forward, layers, heads, kv_heads, head_size, tied) = match name {
        "tiny" => (256, 160, 224, 2, 4, 2, 32, false),
        "135m" => (49152, 576, 1536, 30, 9, 3, 64, true),
        _ => {
            return Err(Error::invalid(format!(
                "there is no model `{PREFIX}{name}`; use {PREFIX}tiny or {PREFIX}135m"
            )));
        }
    };
    let config = json!({
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_act": "silu",
        "vocab_size": vocabulary, "hidden_size": width, "intermediate_size": feed_forward,
        "num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads,
        "head_dim": head_size, "tie_word_embeddings": tied, "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5, "rope_theta": 1e5, "bos_token_id": null, "eos_token_id": null,
    });
    let documents = [
        (folder::CONFIG, config.to_string()),
        (folder::TOKENIZER, byte_tokenizer().to_string()),
        (
            folder::TOKENIZER_CONFIG,
            json!({ "tokenizer_class": "PreTrainedTokenizerFast" }).to_string(),
        ),
        (folder::CHAT_TEMPLATE, r#"{{ messages | map(attribute="content") | join("\n") }}"#.into()),
    ];
    Ok(Folder::held(
        format!("{PREFIX}{name}"),
        documents.map(|(file, text)| (file.into(), text)).into(),
    ))
}

/// Byte-level BPE with no merges. It spells each byte that does not print as a character from U+0100 on.
fn byte_tokenizer() -> serde_json::Value {
    let mut stand_ins = '\u{100}'..;
    let mut spell = |byte: u8| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae.. => char::from(byte),
        _ => stand_ins.next().unwrap_or_default(),
    };
    let vocabulary: serde_json::Map<_, _> =
        (0..=255).map(|byte| (spell(byte).into(), byte.into())).collect();
    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false });
    json!({
        "version": "1.0", "added_tokens": [], "pre_tokenizer": bytes, "decoder": bytes,
        "model": { "type": "BPE", "vocab": vocabulary, "merges": [] },
    })
}

/// Uniform bf16 weights, seeded by their names: matrices that keep a unit variance, and gains near 1.
pub(crate) struct RandomWeights;

impl Weights for RandomWeights {
    fn get(&self, name: &str, shape: &[usize]) -> Result<Constant> {
        let ty = TensorType::new(DType::BF16, shape)?;
        let digest = Hasher::default().bytes(name.as_bytes()).finish();
        let seed = u64::from_le_bytes(digest.as_bytes().as_chunks().0[0]);
        Ok(Constant::lazy(ty.clone(), move || {
            let (centre, reach) = if ty.rank() == 1 {
                (1.0, 0.25)
            } else {
                (0.0, (3.0 / ty.row_len() as f32).sqrt())
            };
            let mut random = Random::new(seed, 0);
            Tensor::filled_by(ty.clone(), |bytes| {
                for element in bytes.as_chunks_mut().0 {
                    *element = float::narrow_bf16(random.uniform() * reach + centre).to_le_bytes();
                }
                Ok(())
            })
        }))
    }
}
