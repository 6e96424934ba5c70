//! Text for tokens as they are generated.

use isobit_core::Result;

use super::Tokenizer;

/// Text for tokens as they come. A character that spans tokens is held back until it is whole.
#[derive(Clone)]
pub struct TextStream {
    /// Tokens whose text is out, then those held back. The first are context: some tokenizers drop a
    /// space at the start of a text.
    window: Vec<u32>,
    shown: usize,
}

impl TextStream {
    pub fn after(tokenizer: &Tokenizer, prompt: &[u32]) -> Self {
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
    pub fn push(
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
        let tokenizer = Tokenizer::from_json(&file);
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
