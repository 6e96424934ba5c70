//! Incremental decoding of tokens as they are generated.
//!
//! A token cannot be decoded alone: it may be part of a character, and some decoders drop a space at the start of a
//! text. So the stream decodes a short window of tokens with and without the newest, and gives the difference.

use isobit_core::Result;

use super::Tokenizer;

/// With byte tokens, one character takes up to this many.
const MAX_TOKENS_PER_CHAR: usize = 4;

/// Decodes tokens as they come. A character that spans several tokens is held back until it is whole.
#[derive(Clone)]
pub struct TextStream {
    /// The tokens whose text was given last, as context, and then the tokens that are held back.
    window: Vec<u32>,
    /// How many tokens of the window are context.
    context_len: usize,
}

impl TextStream {
    /// A stream for the tokens that follow `prompt`.
    pub fn after(tokenizer: &Tokenizer, prompt: &[u32]) -> Self {
        // The context must not start inside a character, or a byte-fallback decoder would give U+FFFD for every byte
        // token that follows.
        let tail = |len: usize| &prompt[prompt.len().saturating_sub(len)..];
        let starts_at_char = |tokens: &[u32]| {
            tokenizer
                .decode(tokens)
                .is_ok_and(|text| !text.starts_with(char::REPLACEMENT_CHARACTER))
        };
        let context = (MAX_TOKENS_PER_CHAR..2 * MAX_TOKENS_PER_CHAR)
            .map(tail)
            .find(|tokens| starts_at_char(tokens))
            .unwrap_or(tail(MAX_TOKENS_PER_CHAR));
        Self { window: context.to_vec(), context_len: context.len() }
    }

    /// Adds `token`, if there is one, and returns the text that is now ready. With `is_last`, nothing is held back.
    pub fn push(
        &mut self,
        tokenizer: &Tokenizer,
        token: Option<u32>,
        is_last: bool,
    ) -> Result<String> {
        self.window.extend(token);
        let context = tokenizer.decode(&self.window[..self.context_len])?;
        let whole = tokenizer.decode(&self.window)?;
        let is_incomplete = whole == context || whole.ends_with(char::REPLACEMENT_CHARACTER);
        if is_incomplete && !is_last {
            return Ok(String::new());
        }
        let text = match whole.strip_prefix(&context) {
            Some(text) => text.into(),
            None => tokenizer.decode(&self.window[self.context_len..])?,
        };
        self.window.drain(..self.context_len);
        self.context_len = self.window.len();
        Ok(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stream(prompt: &[u32], bytes: &[u8]) -> Vec<String> {
        let tokenizer = Tokenizer::of_bytes();
        let mut stream = TextStream::after(&tokenizer, prompt);
        let push = |(i, &byte): (usize, &u8)| {
            stream.push(&tokenizer, Some(byte.into()), i + 1 == bytes.len())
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
        let tokenizer = Tokenizer::from_json(file);
        for prompt in ["🙂\n", "鑫鑫"] {
            let mut stream = TextStream::after(&tokenizer, &tokenizer.encode(prompt).unwrap());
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
