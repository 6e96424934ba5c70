//! Pre-tokenizers and decoders in the format of `tokenizer.json`, for vocabularies that come without that file.
//!
//! A GGUF model's receipt hashes the `tokenizer.json` that is made from these, so their JSON must not change.

use serde_json::{Value, json};

/// The character that SentencePiece writes for a space.
pub(crate) const METASPACE: &str = "▁";

/// GPT-2's pre-tokenizer and decoder: its regex splits the text into words, and each byte becomes a printable
/// character.
pub(crate) fn gpt2_byte_level() -> Value {
    byte_level(true)
}

/// Qwen2's pre-tokenizers, which make a word of each digit.
pub(crate) fn qwen2_pre_tokenizers() -> Vec<Value> {
    vec![split_words(""), byte_level(false)]
}

/// Llama 3's pre-tokenizers, which make a word of up to three digits.
pub(crate) fn llama3_pre_tokenizers() -> Vec<Value> {
    vec![split_words("{1,3}"), byte_level(false)]
}

/// A pre-tokenizer that runs several in turn.
pub(crate) fn sequence(pre_tokenizers: Vec<Value>) -> Value {
    json!({ "type": "Sequence", "pretokenizers": pre_tokenizers })
}

/// A normaliser or decoder that replaces one string with another.
pub(crate) fn replace(from: &str, to: &str) -> Value {
    json!({ "type": "Replace", "pattern": { "String": from }, "content": to })
}

/// SentencePiece's decoder. If encoding adds a space before the text, decoding takes it off.
pub(crate) fn sentencepiece_decoder(adds_prefix_space: bool) -> Value {
    json!({ "type": "Sequence", "decoders": [
        replace(METASPACE, " "),
        { "type": "ByteFallback" },
        { "type": "Fuse" },
        { "type": "Strip", "content": " ", "start": usize::from(adds_prefix_space), "stop": 0 },
    ] })
}

fn byte_level(use_regex: bool) -> Value {
    json!({
        "type": "ByteLevel",
        "add_prefix_space": false,
        "trim_offsets": false,
        "use_regex": use_regex,
    })
}

/// The regex that Qwen2 and Llama 3 share. They differ only in the quantifier that follows a digit.
fn split_words(digit_quantifier: &str) -> Value {
    let alternatives = [
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
        r"[^\r\n\p{L}\p{N}]?\p{L}+",
        &format!(r"\p{{N}}{digit_quantifier}"),
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ];
    json!({
        "type": "Split",
        "pattern": { "Regex": alternatives.join("|") },
        "behavior": "Isolated",
        "invert": false,
    })
}
