//! Between text and token ids.

use isobit_core::{Error, Result};

use crate::folder::{self, Folder, invalid};

pub(crate) enum Tokenizer {
    /// A token is a byte. Ids past 255 print as their lowest byte.
    Bytes,
    Trained(Box<tokenizers::Tokenizer>),
}

impl Tokenizer {
    pub(crate) fn read(folder: &Folder) -> Result<Self> {
        let mut tokenizer: tokenizers::Tokenizer = folder.json(folder::TOKENIZER)?;
        // Settings left over from training would cut or pad a prompt without a word.
        tokenizer
            .with_padding(None)
            .with_truncation(None)
            .map_err(|error| invalid(&folder.path(folder::TOKENIZER), error))?;
        Ok(Self::Trained(Box::new(tokenizer)))
    }

    /// `framed` adds what the tokenizer puts around a text, such as a start token.
    pub(crate) fn encode(&self, text: &str, framed: bool) -> Result<Vec<u32>> {
        match self {
            Self::Bytes => Ok(text.bytes().map(u32::from).collect()),
            Self::Trained(tokenizer) => {
                Ok(tokenizer.encode_fast(text, framed).map_err(failed)?.get_ids().to_vec())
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
            Self::Trained(tokenizer) => tokenizer.decode(ids, true).map_err(failed),
        }
    }
}

fn failed(error: tokenizers::Error) -> Error {
    Error::invalid(format!("tokenizer: {error}"))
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
    pub(crate) fn after(prompt: &[u32]) -> Self {
        // Enough for a character of four one-byte tokens.
        let window = prompt[prompt.len().saturating_sub(4)..].to_vec();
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
        let mut stream = TextStream::after(prompt);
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
