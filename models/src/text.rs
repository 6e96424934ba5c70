//! Between text and token ids.

use std::panic::{AssertUnwindSafe, catch_unwind};

use isobit_core::internal::panic_message;
use isobit_core::{Error, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::folder::{self, Folder, invalid};

pub(crate) enum Tokenizer {
    /// A token is a byte. Ids past 255 print as their lowest byte.
    Bytes,
    Trained(Box<tokenizers::Tokenizer>),
}

impl Tokenizer {
    pub(crate) fn read(folder: &Folder) -> Result<Self> {
        let path = folder.path(folder::TOKENIZER);
        folder
            .json::<Outline>(folder::TOKENIZER)?
            .check()
            .map_err(|error| error.about(path.display()))?;
        let parsed = guarded(|| Ok(folder.json(folder::TOKENIZER)))
            .map_err(|error| error.about(path.display()))?;
        let mut tokenizer: tokenizers::Tokenizer = parsed?;
        // Settings left over from training would cut or pad a prompt without a word.
        tokenizer
            .with_padding(None)
            .with_truncation(None)
            .map_err(|error| invalid(&path, error))?;
        Ok(Self::Trained(Box::new(tokenizer)))
    }

    /// `framed` adds what the tokenizer puts around a text, such as a start token.
    pub(crate) fn encode(&self, text: &str, framed: bool) -> Result<Vec<u32>> {
        match self {
            Self::Bytes => Ok(text.bytes().map(u32::from).collect()),
            Self::Trained(tokenizer) => {
                Ok(guarded(|| tokenizer.encode_fast(text, framed))?.get_ids().to_vec())
            }
        }
    }

    /// Special tokens give no text, and bytes that are not UTF-8 give U+FFFD.
    pub(crate) fn decode(&self, ids: &[u32]) -> Result<String> {
        match self {
            Self::Bytes => {
                Ok(String::from_utf8_lossy(&ids.iter().map(|&id| id as u8).collect::<Vec<_>>())
                    .into())
            }
            Self::Trained(tokenizer) => guarded(|| tokenizer.decode(ids, true)),
        }
    }
}

/// The `tokenizers` crate panics on some damaged settings.
fn guarded<T>(call: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
    let result = catch_unwind(AssertUnwindSafe(call))
        .unwrap_or_else(|panic| Err(panic_message(&*panic).into()));
    result.map_err(|error| Error::invalid(format!("tokenizer: {error}")))
}

/// The part of `tokenizer.json` whose damage is the likeliest to cause such a panic.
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
    fn check(&self) -> Result<()> {
        let Vocabulary { vocab, merges } = &self.model;
        let longest = vocab
            .as_object()
            .into_iter()
            .flatten()
            .map(|(token, _)| token.len())
            .max()
            .unwrap_or(0);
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

/// Text for tokens as they come. A character that spans tokens is held back until it is whole.
#[derive(Clone)]
pub(crate) struct TextStream {
    /// Tokens whose text is out, then those held back. The first are context: some tokenizers drop a
    /// space at the start of a text.
    window: Vec<u32>,
    shown: usize,
}

impl TextStream {
    pub(crate) fn after(tokenizer: &Tokenizer, prompt: &[u32]) -> Self {
        // A character takes up to four tokens. Starting inside one would spoil, for some tokenizers, every byte
        // token that follows.
        let last = |tokens: usize| &prompt[prompt.len().saturating_sub(tokens)..];
        let starts_whole = |window: &&[u32]| {
            tokenizer
                .decode(window)
                .is_ok_and(|text| !text.starts_with(char::REPLACEMENT_CHARACTER))
        };
        let window = (4..8).map(last).find(starts_whole).unwrap_or(last(4)).to_vec();
        Self { shown: window.len(), window }
    }

    /// The text that is ready after `token`. With `last`, nothing is held back.
    pub(crate) fn push(
        &mut self,
        tokenizer: &Tokenizer,
        token: Option<u32>,
        last: bool,
    ) -> Result<String> {
        self.window.extend(token);
        let (before, now) =
            (tokenizer.decode(&self.window[..self.shown])?, tokenizer.decode(&self.window)?);
        if !last && (now == before || now.ends_with(char::REPLACEMENT_CHARACTER)) {
            return Ok(String::new());
        }
        let text = match now.strip_prefix(&before) {
            Some(text) => text.into(),
            None => tokenizer.decode(&self.window[self.shown..])?,
        };
        self.window.drain(..self.shown);
        self.shown = self.window.len();
        Ok(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stream(prompt: &[u32], bytes: &[u8]) -> Vec<String> {
        let mut stream = TextStream::after(&Tokenizer::Bytes, prompt);
        let push = |(i, &byte): (usize, &u8)| {
            stream.push(&Tokenizer::Bytes, Some(byte.into()), i + 1 == bytes.len())
        };
        bytes.iter().enumerate().map(push).collect::<Result<_>>().unwrap()
    }

    #[test]
    fn a_character_that_spans_tokens_comes_out_whole() {
        assert_eq!(stream(&[65], "é🙂!".as_bytes()), ["", "é", "", "", "", "🙂", "!"]);
    }

    #[test]
    fn a_prompt_that_ends_in_byte_tokens_does_not_spoil_those_that_follow() {
        let vocab: serde_json::Map<_, _> =
            (0..256).map(|byte| (format!("<0x{byte:02X}>"), byte.into())).collect();
        let model = serde_json::json!({ "type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true });
        let file = serde_json::json!({ "model": model, "decoder": { "type": "ByteFallback" } });
        let tokenizer =
            Tokenizer::Trained(Box::new(serde_json::from_str(&file.to_string()).unwrap()));
        for prompt in ["🙂\n", "鑫鑫"] {
            let mut stream =
                TextStream::after(&tokenizer, &tokenizer.encode(prompt, false).unwrap());
            assert_eq!(stream.push(&tokenizer, Some(10), false).unwrap(), "\n");
        }
    }

    #[test]
    fn the_pieces_of_any_bytes_join_to_their_lossy_text() {
        let mut random = isobit_ops::host::Random::new(1, 0);
        for _ in 0..200 {
            let bytes: Vec<u8> =
                (0..20).map(|_| [b'a', 0xc3, 0xa9, 0xf0, 0x9f, 0xff][random.below(6)]).collect();
            assert_eq!(
                stream(&[65], &bytes).concat(),
                String::from_utf8_lossy(&bytes),
                "{bytes:x?}"
            );
        }
    }
}
