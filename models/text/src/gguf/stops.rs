//! The tokens that end a generation. A GGUF file names few of them, so a chat model's others are known by their text.

use isobit_core::Result;
use isobit_formats::ConfigMap;

use super::{TEMPLATE_KEY, TOKENS_KEY};

/// The stop tokens that a file declares, and those that the `config.json` of such a chat model lists.
///
/// Receipts take this set for granted, so it must not grow. Any further token belongs in [`turn_ends`].
pub fn stop_tokens(metadata: &ConfigMap) -> Result<Vec<u32>> {
    const CHAT_STOPS: [&str; 5] =
        ["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"];

    let mut stops = Vec::new();
    for role in ["eos", "eot", "eom"] {
        if let Some(id) = metadata.get(&format!("tokenizer.ggml.{role}_token_id"))? {
            stops.push(id);
        }
    }
    if is_chat_model(metadata)? {
        let tokens: Vec<&str> = metadata.require(TOKENS_KEY)?;
        for (id, token) in (0..).zip(&tokens) {
            if CHAT_STOPS.contains(token) && !stops.contains(&id) {
                stops.push(id);
            }
        }
    }
    Ok(stops)
}

/// The tokens besides [`stop_tokens`] at which llama.cpp ends a chat's turn.
pub fn turn_ends(metadata: &ConfigMap) -> Result<Vec<u32>> {
    #[rustfmt::skip]
    const TURN_ENDS: [&str; 12] = [
        "<|end|>", "<|eot|>", "<|return|>", "<|call|>", "<end_of_turn>", "<end_of_utterance>", "<EOT>", "_<EOT>",
        "[EOT]", "[EOS]", "<eos>", "<｜end▁of▁sentence｜>",
    ];

    if !is_chat_model(metadata)? {
        return Ok(Vec::new());
    }
    let tokens: Vec<&str> = metadata.require(TOKENS_KEY)?;
    // In the harmony format, `<|end|>` ends only one of a turn's messages.
    let is_harmony = tokens.contains(&"<|return|>") && tokens.contains(&"<|call|>");
    let mut ends = Vec::new();
    for (id, token) in (0..).zip(tokens) {
        if TURN_ENDS.contains(&token) && !(is_harmony && token == "<|end|>") {
            ends.push(id);
        }
    }
    Ok(ends)
}

fn is_chat_model(metadata: &ConfigMap) -> Result<bool> {
    Ok(metadata.get::<&str>(TEMPLATE_KEY)?.is_some())
}
