//! Encoding a text of any length in bounded memory, a chunk at a time.
//!
//! The `tokenizers` crate takes over 100 bytes of memory for each byte of a text. No cut is safe for every tokenizer,
//! but a cut changes only the tokens near it. So consecutive chunks overlap by three windows:
//!
//! ```text
//! this chunk   ... ----------|----------|----------|
//! next chunk      |----------|----------|---------- ...
//!                   may be     must       may be
//!                   wrong      agree      wrong
//! ```
//!
//! If both chunks have the same tokens in the middle window, the output passes from one to the other at its start. If
//! they differ, as inside one very long word, this chunk is doubled until they agree.

use std::ops::Range;

use isobit_core::{Result, ensure};

use super::TokenSpan;

const CHUNK_BYTES: usize = 32 << 10;
const MAX_CHUNK_BYTES: usize = 4 << 20;
const WINDOW_BYTES: usize = 512;

/// Encodes a range of the text. The tokens' offsets count from the start of that range.
type EncodeRange<'a> = dyn Fn(Range<usize>) -> Result<Vec<TokenSpan>> + 'a;

/// Passes to `emit` the tokens that `encode` would give for the whole text.
pub(super) fn for_each_token(
    text: &str,
    emit: &mut dyn FnMut(TokenSpan),
    encode: &EncodeRange<'_>,
) -> Result<()> {
    let mut chunk = Chunk::new(text, 0, CHUNK_BYTES, encode)?;
    let mut emitted_to = 0;
    while chunk.bytes.end < text.len() {
        if let Some((next, seam)) = chunk.successor(text, emitted_to, encode)? {
            for token in chunk.tokens_starting_in(emitted_to..seam) {
                emit(token.clone());
            }
            chunk = next;
            emitted_to = seam;
        } else {
            let len = chunk.bytes.len().next_power_of_two() * 2;
            ensure!(
                len <= MAX_CHUNK_BYTES,
                "from byte {emitted_to}, the text is one word or blank for more than the limit of {} MiB",
                MAX_CHUNK_BYTES >> 20
            );
            chunk = Chunk::new(text, chunk.bytes.start, len, encode)?;
        }
    }
    for token in chunk.tokens_starting_in(emitted_to..usize::MAX) {
        emit(token.clone());
    }
    Ok(())
}

/// A range of the text and its tokens. All offsets count from the start of the whole text.
struct Chunk {
    bytes: Range<usize>,
    tokens: Vec<TokenSpan>,
}

impl Chunk {
    fn new(text: &str, start: usize, len: usize, encode: &EncodeRange<'_>) -> Result<Self> {
        let start = text.floor_char_boundary(start);
        let bytes = start..text.floor_char_boundary(start + len);
        let mut tokens = encode(bytes.clone())?;
        for (_, offsets) in &mut tokens {
            *offsets = offsets.start + start..offsets.end + start;
        }
        Ok(Self { bytes, tokens })
    }

    fn tokens_starting_in(&self, bytes: Range<usize>) -> &[TokenSpan] {
        let first_from = |offset| self.tokens.partition_point(|(_, token)| token.start < offset);
        self.tokens.get(first_from(bytes.start)..first_from(bytes.end)).unwrap_or_default()
    }

    /// The next chunk and the offset at which it takes over, if the two agree on a window after `emitted_to`.
    fn successor(
        &self,
        text: &str,
        emitted_to: usize,
        encode: &EncodeRange<'_>,
    ) -> Result<Option<(Self, usize)>> {
        let Some(middle) = self.middle_window(text, emitted_to) else { return Ok(None) };
        let expected = self.tokens_starting_in(middle.clone());
        if expected.is_empty() {
            return Ok(None);
        }
        // The next chunk starts at a token, so that a repeating text, such as a run of digits, is split in phase.
        let lead_in = self.tokens_starting_in(middle.start - WINDOW_BYTES..middle.start);
        let Some((_, first)) = lead_in.first() else { return Ok(None) };
        let next = Self::new(text, first.start, CHUNK_BYTES, encode)?;
        if next.tokens_starting_in(middle.clone()) != expected {
            return Ok(None);
        }
        Ok(Some((next, middle.start)))
    }

    /// The last window that has another after it and is not blank. Agreement on white space proves nothing, since how a
    /// run of it is split depends on what ends the run, however far away that is.
    fn middle_window(&self, text: &str, emitted_to: usize) -> Option<Range<usize>> {
        let earliest = emitted_to + 2 * WINDOW_BYTES;
        let latest = self.bytes.end - 2 * WINDOW_BYTES;
        (earliest..=latest)
            .rev()
            .step_by(WINDOW_BYTES)
            .map(|start| start..start + WINDOW_BYTES)
            .find(|window| !text.as_bytes()[window.clone()].iter().all(u8::is_ascii_whitespace))
    }
}

#[cfg(test)]
mod tests {
    use isobit_ops::host::Random;
    use serde_json::{Value, json};

    use crate::tokenizer::{Tokenizer, components};

    /// BPE over an alphabet, with every merge of two letters and of two such pairs.
    fn bpe(alphabet: &str) -> Value {
        let mut tokens: Vec<String> = alphabet.chars().map(String::from).collect();
        let mut merges = Vec::new();
        for level in [0..tokens.len(), tokens.len()..tokens.len() * (tokens.len() + 1)] {
            for left in level.clone() {
                for right in level.clone() {
                    merges.push([tokens[left].clone(), tokens[right].clone()]);
                    tokens.push(tokens[left].clone() + &tokens[right]);
                }
            }
        }
        let vocab: serde_json::Map<_, _> = tokens.into_iter().zip((0..).map(Value::from)).collect();
        json!({ "type": "BPE", "vocab": vocab, "merges": merges })
    }

    #[test]
    fn chunks_give_the_tokens_of_the_whole_text() {
        let byte_level = components::sequence(components::llama3_pre_tokenizers());
        let metaspace = json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false });
        let mut random = Random::new(3, 0);
        for (pre_tokenizer, alphabet) in [(byte_level, "a1ĠĊÃ©"), (metaspace, "a1▁\né")] {
            let tokenizer = Tokenizer::from_json(
                json!({ "model": bpe(alphabet), "pre_tokenizer": pre_tokenizer }),
            );
            let mut text = String::new();
            while text.len() < 150_000 {
                let run = if random.below(4000) == 0 { 9001 } else { 1 + random.below(3) };
                text += &["a", "1", " ", "\n", "é"][random.below(5)].repeat(run);
            }
            text += &format!("a{:2047}", "").repeat(40);
            let whole = tokenizer.inner.as_ref().unwrap().encode_fast(&*text, false).unwrap();
            assert!(tokenizer.encode(&text).unwrap() == whole.get_ids(), "{alphabet}");
        }
    }
}
