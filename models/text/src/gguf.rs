//! GGUF's vocabulary and chat template as a Hugging Face tokenizer's files.

use std::collections::HashMap;

use isobit_core::{Error, Result, ensure};
use isobit_formats::ConfigMap;
use isobit_formats::folder::{self, Documents};
use serde_json::{Map, Value, json};

use crate::tokenizer::{byte_level as bytes, split_words as words};

const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;

pub fn convert(metadata: &ConfigMap) -> Result<Documents> {
    let tokens: Vec<&str> = metadata.require("tokenizer.ggml.tokens")?;
    let kinds: Vec<i32> = metadata.get("tokenizer.ggml.token_type")?.unwrap_or_default();
    let special = |name: &str| -> Result<Option<(usize, &str)>> {
        let id = metadata.get::<usize>(&format!("tokenizer.ggml.{name}_token_id"))?;
        Ok(id.and_then(|id| Some((id, *tokens.get(id)?))))
    };
    // Of tokens that are spelt alike, the first is the one that text becomes.
    let ids: HashMap<&str, usize> =
        tokens.iter().copied().enumerate().rev().map(|(id, token)| (token, id)).collect();
    let (mut tokenizer, starts_by_default) = match metadata.require("tokenizer.ggml.model")? {
        "gpt2" => byte_level(metadata)?,
        "llama" => (sentence_piece(metadata, &tokens, &ids)?, true),
        other => {
            return Err(Error::unsupported(format!(
                "`tokenizer.ggml.model` is {other:?}, but only gpt2 and llama are supported"
            )));
        }
    };
    tokenizer["version"] = "1.0".into();
    tokenizer["model"]["vocab"] =
        ids.iter().map(|(&token, &id)| (token.into(), id.into())).collect::<Map<_, _>>().into();
    let added = tokens
        .iter()
        .zip(&kinds)
        .enumerate()
        .filter(|(_, (_, kind))| [UNKNOWN, CONTROL, USER_DEFINED].contains(kind));
    let added = added.map(|(id, (token, &kind))| {
        json!({
            "id": id, "content": token, "special": kind != USER_DEFINED,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    tokenizer["added_tokens"] = added.collect();

    let adds = |name: &str, default| {
        Ok::<_, Error>(
            metadata.get(&format!("tokenizer.ggml.add_{name}_token"))?.unwrap_or(default),
        )
    };
    let (adds_first, adds_last) = (adds("bos", starts_by_default)?, adds("eos", false)?);
    tokenizer["post_processor"] =
        framing([special("bos")?.filter(|_| adds_first), special("eos")?.filter(|_| adds_last)]);

    let mut config = json!({ "tokenizer_class": "PreTrainedTokenizerFast" });
    for (stored, name) in [("bos", "bos"), ("eos", "eos"), ("unknown", "unk"), ("padding", "pad")] {
        // Naming a token makes it special, which an ordinary one such as `!` does not become by padding.
        let is_named = |&(id, _): &(usize, &str)| {
            ["bos", "eos"].contains(&name)
                || kinds.get(id).is_some_and(|kind| [UNKNOWN, CONTROL].contains(kind))
        };
        if let Some((_, token)) = special(stored)?.filter(is_named) {
            config[format!("{name}_token")] = token.into();
        }
    }
    let mut files = vec![
        (folder::TOKENIZER, tokenizer.to_string()),
        (folder::TOKENIZER_CONFIG, config.to_string()),
    ];
    for (key, file) in [("", folder::CHAT_TEMPLATE), (".tool_use", folder::TOOL_TEMPLATE)] {
        files.extend(
            metadata.get(&format!("tokenizer.chat_template{key}"))?.map(|text| (file, text)),
        );
    }
    Ok(files.into_iter().map(|(file, text)| (file.into(), text)).collect())
}

/// Puts a token before a text, or after it.
fn framing(ends: [Option<(usize, &str)>; 2]) -> Value {
    let piece = |end: Option<(usize, &str)>| {
        end.map(|(_, token)| json!({ "SpecialToken": { "id": token, "type_id": 0 } }))
    };
    let text = |id| Some(json!({ "Sequence": { "id": id, "type_id": 0 } }));
    let around =
        |id| [piece(ends[0]), text(id), piece(ends[1])].into_iter().flatten().collect::<Vec<_>>();
    let define = |(id, token): (usize, &str)| {
        (token.into(), json!({ "id": token, "ids": [id], "tokens": [token] }))
    };
    let tokens: Map<_, _> = ends.into_iter().flatten().map(define).collect();
    let pair = [around("A"), around("B")].concat();
    json!({ "type": "TemplateProcessing", "single": around("A"), "pair": pair, "special_tokens": tokens })
}

/// Gives the tokenizer, and whether it adds a start token when the file does not say.
fn byte_level(metadata: &ConfigMap) -> Result<(Value, bool)> {
    let unnamed = || {
        Error::unsupported(
            "it has no `tokenizer.ggml.pre` to say how text is split; convert the model again",
        )
    };
    let name = metadata.get("tokenizer.ggml.pre")?.ok_or_else(unnamed)?;
    // These groups are llama.cpp's. Llama 3's own also takes whole words from the vocabulary, and adds a start token.
    let is_llama3 = ["llama-bpe", "llama3", "llama-v3", "falcon3", "midm-2.0"].contains(&name);
    let (steps, normalizer) = match name {
        "gpt-2" | "phi-2" | "gigachat" | "a.x-4.0" | "mellum" | "trillion" => {
            (vec![bytes(true)], Value::Null)
        }
        "smollm" | "starcoder" | "refact" | "minerva-7b" => {
            (vec![json!({ "type": "Digits", "individual_digits": true }), bytes(true)], Value::Null)
        }
        "qwen2" | "deepseek-r1-qwen" => (vec![words(""), bytes(false)], json!({ "type": "NFC" })),
        _ if is_llama3 || ["smaug-bpe", "dbrx"].contains(&name) => {
            (vec![words("{1,3}"), bytes(false)], Value::Null)
        }
        other => {
            return Err(Error::unsupported(format!(
                "`tokenizer.ggml.pre` is {other:?}, but only those that split text as gpt-2, smollm, qwen2 or llama-bpe do are supported"
            )));
        }
    };
    let merges: Vec<&str> = metadata.get("tokenizer.ggml.merges")?.unwrap_or_default();
    let tokenizer = json!({
        "normalizer": normalizer,
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": steps },
        "decoder": bytes(true),
        "model": { "type": "BPE", "merges": merges, "ignore_merges": is_llama3 },
    });
    Ok((tokenizer, is_llama3))
}

/// SentencePiece joins the neighbours whose result scores highest, which is BPE with merges in that order.
fn merges_by_score(
    metadata: &ConfigMap,
    tokens: &[&str],
    ids: &HashMap<&str, usize>,
) -> Result<Value> {
    /// Longer pieces are never formed by merging, and trying each of their cuts would be slow.
    const LONGEST: usize = 256;
    const MOST: usize = 2_000_000;
    let scores: Vec<f32> = metadata.require("tokenizer.ggml.scores")?;
    ensure!(
        scores.len() == tokens.len(),
        "it has {} scores for {} tokens",
        scores.len(),
        tokens.len()
    );
    let mut order: Vec<usize> = (0..tokens.len())
        .filter(|&id| tokens[id].len() <= LONGEST && ids[tokens[id]] == id)
        .collect();
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let mut merges = Vec::new();
    for token in order.into_iter().map(|id| tokens[id]) {
        let cuts = token.char_indices().skip(1).map(|(at, _)| token.split_at(at));
        merges
            .extend(cuts.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right)));
        ensure!(merges.len() <= MOST, "its vocabulary implies more than {MOST} merges");
    }
    Ok(json!(merges))
}

fn sentence_piece(
    metadata: &ConfigMap,
    tokens: &[&str],
    ids: &HashMap<&str, usize>,
) -> Result<Value> {
    // A file that was converted from `tokenizer.json` has merges, and scores that mean nothing.
    let listed =
        metadata.get::<Vec<&str>>("tokenizer.ggml.merges")?.filter(|merges| !merges.is_empty());
    let merges = listed
        .map_or_else(|| merges_by_score(metadata, tokens, ids), |merges| Ok(json!(merges)))?;
    let has_prefix = metadata.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
    let replace =
        |from, to| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
    let prefix = has_prefix.then(|| json!({ "type": "Prepend", "prepend": "▁" }));
    let normalizers: Vec<_> = prefix.into_iter().chain([replace(" ", "▁")]).collect();
    let unknown = metadata.get("tokenizer.ggml.unknown_token_id")?.unwrap_or(0usize);
    Ok(json!({
        "normalizer": { "type": "Sequence", "normalizers": normalizers },
        "decoder": { "type": "Sequence", "decoders": [
            replace("▁", " "), { "type": "ByteFallback" }, { "type": "Fuse" },
            { "type": "Strip", "content": " ", "start": usize::from(has_prefix), "stop": 0 },
        ] },
        "model": { "type": "BPE", "merges": merges, "byte_fallback": true, "fuse_unk": true, "unk_token": tokens.get(unknown) },
    }))
}

/// The tokens besides [`stop_tokens`] at which llama.cpp ends a chat's turn.
pub fn turn_ends(metadata: &ConfigMap) -> Result<Vec<u32>> {
    #[rustfmt::skip]
    const ENDS: [&str; 12] = [
        "<|end|>", "<|eot|>", "<|return|>", "<|call|>", "<end_of_turn>", "<end_of_utterance>", "<EOT>", "_<EOT>",
        "[EOT]", "[EOS]", "<eos>", "<｜end▁of▁sentence｜>",
    ];
    if metadata.get::<&str>("tokenizer.chat_template")?.is_none() {
        return Ok(Vec::new());
    }
    let tokens: Vec<&str> = metadata.require("tokenizer.ggml.tokens")?;
    // In the harmony format, `<|end|>` ends only one of a turn's messages.
    let is_harmony = tokens.contains(&"<|return|>") && tokens.contains(&"<|call|>");
    let is_end = |token: &str| ENDS.contains(&token) && !(is_harmony && token == "<|end|>");
    Ok(tokens.iter().zip(0..).filter(|(token, _)| is_end(token)).map(|(_, id)| id).collect())
}

/// The stop tokens that a file declares. It names one end of a text, but a chat model's folder lists more.
///
/// Receipts take these for granted, so any other belongs in [`turn_ends`].
pub fn stop_tokens(metadata: &ConfigMap) -> Result<Vec<u32>> {
    const ENDS: [&str; 5] =
        ["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"];
    let named =
        ["eos", "eot", "eom"].map(|kind| metadata.get(&format!("tokenizer.ggml.{kind}_token_id")));
    let mut stops =
        named.into_iter().filter_map(Result::transpose).collect::<Result<Vec<u32>>>()?;
    if metadata.get::<&str>("tokenizer.chat_template")?.is_some() {
        for (token, id) in metadata.require::<Vec<&str>>("tokenizer.ggml.tokens")?.iter().zip(0..) {
            stops.extend((ENDS.contains(token) && !stops.contains(&id)).then_some(id));
        }
    }
    Ok(stops)
}
