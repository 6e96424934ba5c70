//! Encoding one text, in which some special tokens may be escaped.
//!
//! The stages are those of `tokenizers::Tokenizer::encode`: split at added tokens, normalise, pre-tokenise, and run the
//! model. The post-processor is left out, since it would trim the offsets, and its affixes are added elsewhere.
//!
//! Escaping needs a hand between the stages. A placeholder hides each escaped token from the search for added tokens,
//! and is swapped back before pre-tokenising, so that the model sees the text as it was written.

use isobit_core::Result;
use tokenizers::{Model, ModelWrapper, OffsetType, PreTokenizer, Token};

use super::{Placeholders, SpecialTokens, TokenSpan, catch_panic};

/// `escaped` holds the ascending byte offsets of the special tokens that are to stay text.
pub(super) fn encode(
    tokenizer: &tokenizers::Tokenizer,
    special_tokens: &SpecialTokens,
    text: &str,
    escaped: &[usize],
) -> Result<Vec<TokenSpan>> {
    let has_escapes = !escaped.is_empty();
    let placeholders = if has_escapes {
        Placeholders::new(special_tokens, &[text])?
    } else {
        Placeholders::default()
    };
    let hidden = placeholders.hide(text, escaped.iter().copied());

    let encoding = catch_panic(|| {
        let added = tokenizer.get_added_vocabulary();
        let mut words = added.extract_and_normalize(tokenizer.get_normalizer(), &hidden);
        if has_escapes {
            words.normalize(|part| {
                part.map(|c| placeholders.reveal(c));
                Ok(())
            })?;
        }
        if let Some(pre_tokenizer) = tokenizer.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut words)?;
        }
        let model = tokenizer.get_model();
        words.tokenize(|word| {
            let tokens = model.tokenize(word.get())?;
            if has_escapes {
                split_special_tokens(model, special_tokens, word.get(), tokens)
            } else {
                Ok(tokens)
            }
        })?;
        words.into_encoding(None, 0, OffsetType::Byte)
    })?;

    let offsets = OffsetMap::new(&hidden, &placeholders);
    let tokens = encoding.get_ids().iter().zip(encoding.get_offsets());
    let spans =
        tokens.map(|(&id, &(start, end))| (id, offsets.original(start)..offsets.original(end)));
    Ok(spans.collect())
}

/// Replaces each special token among a word's `tokens` with the tokens of its single characters.
///
/// Hiding a special token is not enough, because a model may also reach it from its characters: by merges, or as a
/// whole word of the vocabulary.
fn split_special_tokens(
    model: &ModelWrapper,
    special_tokens: &SpecialTokens,
    word: &str,
    tokens: Vec<Token>,
) -> tokenizers::Result<Vec<Token>> {
    let mut ordinary = Vec::new();
    for token in tokens {
        let (start, end) = token.offsets;
        // The unknown token is special too, but stands for text other than its own.
        if !special_tokens.contains(token.id) || word.get(start..end) != Some(&token.value) {
            ordinary.push(token);
            continue;
        }
        for (offset, c) in token.value.char_indices() {
            let offsets = (start + offset, start + offset + c.len_utf8());
            for part in model.tokenize(&c.to_string())? {
                ordinary.push(Token { offsets, ..part });
            }
        }
    }
    Ok(ordinary)
}

/// Maps offsets in a text with placeholders back to the original. A placeholder takes four bytes, which is usually more
/// than the character that it hides.
struct OffsetMap(Vec<Shift>);

struct Shift {
    /// The offset at which a placeholder ends.
    from: usize,
    /// The bytes that this placeholder and all before it have added.
    extra_bytes: usize,
}

impl OffsetMap {
    fn new(hidden: &str, placeholders: &Placeholders) -> Self {
        let mut shifts = vec![Shift { from: 0, extra_bytes: 0 }];
        let mut extra_bytes = 0;
        for (offset, c) in hidden.char_indices() {
            if let Some(original) = placeholders.original(c) {
                extra_bytes += c.len_utf8() - original.len_utf8();
                shifts.push(Shift { from: offset + c.len_utf8(), extra_bytes });
            }
        }
        Self(shifts)
    }

    fn original(&self, offset: usize) -> usize {
        let last_before = self.0.partition_point(|shift| shift.from <= offset) - 1;
        offset - self.0[last_before].extra_bytes
    }
}
