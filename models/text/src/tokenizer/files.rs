//! A folder's vocabulary: `tokenizer.json`, or `vocab.json` with `merges.txt`.

use isobit_core::{Error, Result, ensure};
use isobit_formats::folder::{self, Folder};
use serde::Deserialize;
use serde_json::{Value, json};

use super::guarded;
use super::settings::Class;

/// The step of a byte-level tokenizer that spells bytes as letters. With `splits`, it first finds words as GPT-2 does.
pub(crate) fn byte_level(splits: bool) -> Value {
    json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": splits })
}

/// The step that finds words as Qwen2 and Llama 3 do. `digits` says how many make a word: one, if it is empty.
pub(crate) fn split_words(digits: &str) -> Value {
    let pattern = format!(
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    );
    json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false })
}

pub(super) fn read(folder: &Folder, class: Class) -> Result<tokenizers::Tokenizer> {
    let (file, text) = if folder.has(folder::TOKENIZER) {
        (folder::TOKENIZER, folder.text(folder::TOKENIZER)?)
    } else if folder.has(folder::VOCAB) {
        (folder::VOCAB, join_vocab_and_merges(folder, class)?.to_string())
    } else if folder.has("tokenizer.model") {
        return Err(Error::unsupported(format!(
            "{}: SentencePiece's own format is not read; write {} with transformers' \
             `AutoTokenizer.from_pretrained(folder).save_pretrained(folder)`",
            folder.path("tokenizer.model").display(),
            folder::TOKENIZER
        )));
    } else {
        return Err(folder::missing(&folder.path(folder::TOKENIZER)));
    };
    let path = folder.path(file);
    let about = |error: Error| error.in_file(&path);
    let outline: Outline = folder::parse(&path, &text)?;
    outline.check().map_err(about)?;
    let mut tokenizer: tokenizers::Tokenizer =
        guarded(|| Ok(folder::parse(&path, &text))).map_err(about)??;

    // Settings left over from training would cut, pad or randomise a prompt without a word.
    tokenizer
        .with_padding(None)
        .with_truncation(None)
        .map_err(|error| Error::bad_file(&path, error))?;
    if let tokenizers::ModelWrapper::BPE(bpe) = tokenizer.get_model()
        && bpe.dropout.is_some()
    {
        let mut bpe = bpe.clone();
        bpe.dropout = None;
        tokenizer.with_model(bpe);
    }
    Ok(tokenizer)
}

/// The `tokenizer.json` that the class would make of the two files.
fn join_vocab_and_merges(folder: &Folder, class: Class) -> Result<Value> {
    let (normalizer, steps) = match class {
        Class::Gpt2 => (Value::Null, vec![byte_level(true)]),
        Class::Qwen2 => (json!({ "type": "NFC" }), vec![split_words(""), byte_level(false)]),
        Class::Llama | Class::Other => {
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
    let merges = merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version"));
    Ok(json!({
        "normalizer": normalizer,
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": steps },
        "decoder": byte_level(true),
        "model": { "type": "BPE", "vocab": vocab, "merges": merges.collect::<Vec<_>>() },
    }))
}

/// The part of `tokenizer.json` whose damage is the likeliest to make the `tokenizers` crate panic.
#[derive(Deserialize)]
struct Outline {
    model: Vocabulary,
}

#[derive(Deserialize)]
struct Vocabulary {
    #[serde(default)]
    vocab: Value,
    #[serde(default)]
    merges: Vec<Value>,
}

impl Outline {
    fn check(self) -> Result<()> {
        let Vocabulary { vocab, merges } = &self.model;
        let tokens = vocab.as_object().into_iter().flatten();
        let longest = tokens.map(|(token, _)| token.len()).max().unwrap_or(0);
        let len = |part: &Value| part.as_str().map_or(0, str::len);
        for merge in merges {
            let joined = if merge.is_array() {
                len(&merge[0]) + len(&merge[1])
            } else {
                len(merge).saturating_sub(1)
            };
            ensure!(joined <= longest, "the merge {merge} gives no token");
        }
        Ok(())
    }
}
