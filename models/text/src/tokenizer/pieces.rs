//! Tokenising a text of any length, a piece at a time.
//!
//! The `tokenizers` crate takes over 100 bytes of memory for each byte of a text. No place is safe to cut for every
//! tokenizer, so pieces overlap. Each is wrong only near its cut ends, and they are joined where both give the same
//! tokens. Where they do not agree, as inside one very long word, the piece grows until they do.

use std::ops::Range;

use isobit_core::{Result, ensure};

use super::Span;

const PIECE: usize = 32 << 10;
const MAX_PIECE: usize = 4 << 20;
/// The overlap is three stretches of this many bytes. The outer two may be wrong, and the middle one must agree.
const STRETCH: usize = 512;

type Encode<'a> = dyn Fn(Range<usize>) -> Result<Vec<Span>> + 'a;

struct Piece {
    bytes: Range<usize>,
    tokens: Vec<Span>,
}

impl Piece {
    fn new(text: &str, start: usize, len: usize, encode: &Encode<'_>) -> Result<Self> {
        let start = text.floor_char_boundary(start);
        let bytes = start..text.floor_char_boundary(start + len);
        let mut tokens = encode(bytes.clone())?;
        for (_, span) in &mut tokens {
            *span = span.start + start..span.end + start;
        }
        Ok(Self { bytes, tokens })
    }

    /// The tokens that start within a range of the text.
    fn within(&self, range: Range<usize>) -> &[Span] {
        let place = |at| self.tokens.partition_point(|(_, span)| span.start < at);
        self.tokens.get(place(range.start)..place(range.end)).unwrap_or_default()
    }

    /// The next piece and the offset from which its tokens count, if the two agree somewhere after `done`.
    fn next(&self, text: &str, done: usize, encode: &Encode<'_>) -> Result<Option<(Self, usize)>> {
        // How white space is split depends on what ends it, however far away that is.
        let starts = (done + 2 * STRETCH..=self.bytes.end - 2 * STRETCH).rev().step_by(STRETCH);
        let is_blank = |range: &Range<usize>| {
            text.as_bytes()[range.clone()].iter().all(u8::is_ascii_whitespace)
        };
        let Some(middle) =
            starts.map(|start| start..start + STRETCH).find(|range| !is_blank(range))
        else {
            return Ok(None);
        };
        let shared = self.within(middle.clone());
        // Starting at a token keeps a repeating text, such as a run of digits, in step.
        let before = self.within(middle.start - STRETCH..middle.start);
        let Some((_, first)) = before.first().filter(|_| !shared.is_empty()) else {
            return Ok(None);
        };
        let next = Self::new(text, first.start, PIECE, encode)?;
        Ok((next.within(middle.clone()) == shared).then_some((next, middle.start)))
    }
}

/// Gives `take` the tokens that `encode` would give for the whole text. `encode` counts offsets from its range's start.
pub(super) fn each_token(
    text: &str,
    take: &mut dyn FnMut(Span),
    encode: &Encode<'_>,
) -> Result<()> {
    let mut piece = Piece::new(text, 0, PIECE, encode)?;
    let mut done = 0;
    while piece.bytes.end < text.len() {
        if let Some((next, joint)) = piece.next(text, done, encode)? {
            piece.within(done..joint).iter().cloned().for_each(&mut *take);
            piece = next;
            done = joint;
        } else {
            let len = piece.bytes.len().next_power_of_two() * 2;
            ensure!(
                len <= MAX_PIECE,
                "from byte {done}, the text is one word or blank for more than the limit of {} MiB",
                MAX_PIECE >> 20
            );
            piece = Piece::new(text, piece.bytes.start, len, encode)?;
        }
    }
    piece.within(done..usize::MAX).iter().cloned().for_each(take);
    Ok(())
}

#[cfg(test)]
mod tests {
    use isobit_ops::host::Random;
    use serde_json::{Value, json};

    use crate::tokenizer::{Tokenizer, byte_level, split_words};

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
    fn pieces_give_the_tokens_of_the_whole_text() {
        let words = json!({ "type": "Sequence", "pretokenizers": [split_words("{1,3}"), byte_level(false)] });
        let marks = json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false });
        let mut random = Random::new(3, 0);
        for (splitter, alphabet) in [(words, "a1ĠĊÃ©"), (marks, "a1▁\né")] {
            let tokenizer =
                Tokenizer::from_json(&json!({ "model": bpe(alphabet), "pre_tokenizer": splitter }));
            let mut text = String::new();
            while text.len() < 150_000 {
                let run = if random.below(4000) == 0 { 9001 } else { 1 + random.below(3) };
                text += &["a", "1", " ", "\n", "é"][random.below(5)].repeat(run);
            }
            text += &format!("a{:2047}", "").repeat(40);
            let whole = tokenizer.trained.as_ref().unwrap().encode_fast(&*text, false).unwrap();
            assert!(tokenizer.encode(&text).unwrap() == whole.get_ids(), "{alphabet}");
        }
    }
}
