//! The normaliser, pre-tokenizer, model and decoder for GGUF's two kinds of vocabulary.

use isobit_core::{Error, Result, ensure};
use isobit_formats::ConfigMap;
use serde_json::{Value, json};

use super::vocabulary::Vocabulary;
use crate::tokenizer::components::{self, METASPACE};

const MERGES_KEY: &str = "tokenizer.ggml.merges";

pub(super) struct Pipeline {
    /// A `tokenizer.json` that still lacks its tokens and its post-processor.
    pub(super) json: Value,
    /// Whether BOS is added when the file does not say.
    pub(super) adds_bos_by_default: bool,
}

/// Byte-level BPE. The file only names its pre-tokenizer, and the names are grouped here as llama.cpp groups them.
pub(super) fn byte_level(metadata: &ConfigMap) -> Result<Pipeline> {
    let Some(name) = metadata.get("tokenizer.ggml.pre")? else {
        return Err(Error::unsupported(
            "it has no `tokenizer.ggml.pre` to say how text is split; convert the model again",
        ));
    };
    let mut normalizer = Value::Null;
    // Llama 3's own tokenizer takes a word whole if the vocabulary has it, and adds BOS.
    let mut is_llama3 = false;
    let pre_tokenizers = match name {
        "gpt-2" | "phi-2" | "gigachat" | "a.x-4.0" | "mellum" | "trillion" => {
            vec![components::gpt2_byte_level()]
        }
        "smollm" | "starcoder" | "refact" | "minerva-7b" => {
            let digits = json!({ "type": "Digits", "individual_digits": true });
            vec![digits, components::gpt2_byte_level()]
        }
        "qwen2" | "deepseek-r1-qwen" => {
            normalizer = json!({ "type": "NFC" });
            components::qwen2_pre_tokenizers()
        }
        "llama-bpe" | "llama3" | "llama-v3" | "falcon3" | "midm-2.0" => {
            is_llama3 = true;
            components::llama3_pre_tokenizers()
        }
        "smaug-bpe" | "dbrx" => components::llama3_pre_tokenizers(),
        other => {
            return Err(Error::unsupported(format!(
                "`tokenizer.ggml.pre` is {other:?}, but only those that split text as gpt-2, smollm, qwen2 or \
                 llama-bpe do are supported"
            )));
        }
    };
    let merges: Vec<&str> = metadata.get(MERGES_KEY)?.unwrap_or_default();
    let json = json!({
        "normalizer": normalizer,
        "pre_tokenizer": components::sequence(pre_tokenizers),
        "decoder": components::gpt2_byte_level(),
        "model": { "type": "BPE", "merges": merges, "ignore_merges": is_llama3 },
    });
    Ok(Pipeline { json, adds_bos_by_default: is_llama3 })
}

/// SentencePiece, as BPE with byte fallback.
pub(super) fn sentencepiece(metadata: &ConfigMap, vocabulary: &Vocabulary<'_>) -> Result<Pipeline> {
    // A file that was converted from `tokenizer.json` has merges, and scores that mean nothing.
    let listed_merges: Vec<&str> = metadata.get(MERGES_KEY)?.unwrap_or_default();
    let merges = if listed_merges.is_empty() {
        json!(merges_by_score(metadata, vocabulary)?)
    } else {
        json!(listed_merges)
    };
    let adds_prefix_space = metadata.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
    let mut normalizers = Vec::new();
    if adds_prefix_space {
        normalizers.push(json!({ "type": "Prepend", "prepend": METASPACE }));
    }
    normalizers.push(components::replace(" ", METASPACE));
    let unknown_id: usize = metadata.get("tokenizer.ggml.unknown_token_id")?.unwrap_or(0);
    let json = json!({
        "normalizer": { "type": "Sequence", "normalizers": normalizers },
        "decoder": components::sentencepiece_decoder(adds_prefix_space),
        "model": {
            "type": "BPE",
            "merges": merges,
            "byte_fallback": true,
            "fuse_unk": true,
            "unk_token": vocabulary.tokens.get(unknown_id),
        },
    });
    Ok(Pipeline { json, adds_bos_by_default: true })
}

/// Every way to make a token from two others, in falling order of that token's score.
///
/// SentencePiece joins the two neighbours whose result scores highest, which is BPE with its merges in this order.
fn merges_by_score<'a>(
    metadata: &ConfigMap,
    vocabulary: &Vocabulary<'a>,
) -> Result<Vec<(&'a str, &'a str)>> {
    /// Longer tokens are never formed by merging, and trying each of their splits would be slow.
    const MAX_TOKEN_BYTES: usize = 256;
    const MAX_MERGES: usize = 2_000_000;

    let Vocabulary { tokens, ids, .. } = vocabulary;
    let scores: Vec<f32> = metadata.require("tokenizer.ggml.scores")?;
    ensure!(
        scores.len() == tokens.len(),
        "it has {} scores for {} tokens",
        scores.len(),
        tokens.len()
    );
    let mut by_score: Vec<usize> = (0..tokens.len())
        .filter(|&id| tokens[id].len() <= MAX_TOKEN_BYTES && ids[tokens[id]] == id)
        .collect();
    by_score.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));

    let mut merges = Vec::new();
    for id in by_score {
        for (offset, _) in tokens[id].char_indices().skip(1) {
            let (left, right) = tokens[id].split_at(offset);
            if ids.contains_key(left) && ids.contains_key(right) {
                merges.push((left, right));
            }
        }
        ensure!(merges.len() <= MAX_MERGES, "its vocabulary implies more than {MAX_MERGES} merges");
    }
    Ok(merges)
}
