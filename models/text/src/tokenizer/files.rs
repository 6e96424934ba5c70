//! Reading a folder's vocabulary: `tokenizer.json`, or `vocab.json` with `merges.txt`.

use isobit_core::{Error, Result, ensure};
use isobit_formats::folder::{self, Folder};
use serde_json::{Value, json};
use tokenizers::ModelWrapper;

use super::config::TokenizerClass;
use super::{catch_panic, components};

const SENTENCEPIECE_MODEL: &str = "tokenizer.model";

pub(super) fn read(folder: &Folder, class: TokenizerClass) -> Result<tokenizers::Tokenizer> {
    let (file, json) = if folder.has(folder::TOKENIZER) {
        (folder::TOKENIZER, folder.json(folder::TOKENIZER)?)
    } else if folder.has(folder::VOCAB) {
        (folder::VOCAB, join_vocab_and_merges(folder, class)?)
    } else if folder.has(SENTENCEPIECE_MODEL) {
        return Err(Error::unsupported(format!(
            "{}: SentencePiece's own format is not read; write {} with transformers' \
             `AutoTokenizer.from_pretrained(folder).save_pretrained(folder)`",
            folder.path(SENTENCEPIECE_MODEL).display(),
            folder::TOKENIZER
        )));
    } else {
        return Err(folder::missing(&folder.path(folder::TOKENIZER)));
    };
    build(json).map_err(|error| error.in_file(&folder.path(file)))
}

/// The `tokenizer.json` that the class in `transformers` would make of the two files.
fn join_vocab_and_merges(folder: &Folder, class: TokenizerClass) -> Result<Value> {
    let (normalizer, pre_tokenizers) = match class {
        TokenizerClass::Gpt2 => (Value::Null, vec![components::gpt2_byte_level()]),
        TokenizerClass::Qwen2 => (json!({ "type": "NFC" }), components::qwen2_pre_tokenizers()),
        TokenizerClass::Llama | TokenizerClass::Other => {
            return Err(Error::unsupported(format!(
                "{}: it needs a `tokenizer_class` of GPT2Tokenizer or Qwen2Tokenizer to say how text is split; \
                 otherwise the folder needs {}",
                folder.path(folder::VOCAB).display(),
                folder::TOKENIZER
            )));
        }
    };
    let vocab: Value = folder.json(folder::VOCAB)?;
    let merges = folder.text(folder::MERGES)?;
    let merges: Vec<&str> =
        merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version")).collect();
    Ok(json!({
        "normalizer": normalizer,
        "pre_tokenizer": components::sequence(pre_tokenizers),
        "decoder": components::gpt2_byte_level(),
        "model": { "type": "BPE", "vocab": vocab, "merges": merges },
    }))
}

/// Builds a tokenizer from the contents of `tokenizer.json`.
pub(super) fn build(json: Value) -> Result<tokenizers::Tokenizer> {
    check_merge_lengths(&json["model"])?;
    let parsed = catch_panic(|| Ok(serde_json::from_value(json)))?;
    let mut tokenizer: tokenizers::Tokenizer =
        parsed.map_err(|error| Error::invalid(error.to_string()).with_source(error))?;

    // Padding, truncation and BPE dropout are left over from training, and would silently change a prompt.
    tokenizer.with_padding(None);
    tokenizer.with_truncation(None).map_err(|error| Error::invalid(error.to_string()))?;
    if let ModelWrapper::BPE(bpe) = tokenizer.get_model()
        && bpe.dropout.is_some()
    {
        let mut bpe = bpe.clone();
        bpe.dropout = None;
        tokenizer.with_model(bpe);
    }
    Ok(tokenizer)
}

/// Refuses a merge whose result is longer than every token.
///
/// The BPE builder of `tokenizers` 0.23 joins each merge in a buffer of the longest token's size, and panics if the
/// merge does not fit. Catching that panic is not enough, since its message would still be printed.
fn check_merge_lengths(model: &Value) -> Result<()> {
    let Some(merges) = model["merges"].as_array() else { return Ok(()) };
    let tokens = model["vocab"].as_object().into_iter().flat_map(|vocab| vocab.keys());
    let longest = tokens.map(String::len).max().unwrap_or(0);
    let len = |text: &Value| text.as_str().map_or(0, str::len);
    for merge in merges {
        // A merge is a pair of strings, or in older files one string with a space between the two.
        let merged_len = if merge.is_array() {
            len(&merge[0]) + len(&merge[1])
        } else {
            len(merge).saturating_sub(1)
        };
        ensure!(merged_len <= longest, "the merge {merge} gives no token");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_merge_longer_than_every_token_is_refused_before_it_can_panic() {
        for merge in [json!("ab ab"), json!(["ab", "ab"])] {
            let model = json!({ "type": "BPE", "vocab": { "ab": 0 }, "merges": [merge] });
            let error = build(json!({ "model": model })).unwrap_err();
            assert_eq!(error.to_string(), format!("the merge {merge} gives no token"));
        }
    }

    #[test]
    fn json_of_the_wrong_shape_is_an_error() {
        for json in [json!(null), json!([]), json!({}), json!({ "model": { "merges": 1 } })] {
            assert!(build(json).is_err());
        }
    }
}
