//! Between text and token ids.
//!
//! | Module | Job |
//! |---|---|
//! | `files`, `settings` | A folder's tokenizer: its vocabulary, and what the other files add to it |
//! | `special` | The tokens that a message cannot spell, and marks that stand for their characters |
//! | `pieces` | Tokenising a text of any length, a piece at a time |
//! | `stream` | Text for tokens as they are generated |

mod files;
mod pieces;
mod settings;
mod special;
mod stream;

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use isobit_core::internal::panic_message;
use isobit_core::{Error, Result, ensure};
use tokenizers::{Encoding, Model, OffsetType, PreTokenizer, Token};

pub(crate) use self::files::{byte_level, split_words};
pub use self::special::SpecialTokens;
pub(crate) use self::special::StandIns;
pub use self::stream::TextStream;

/// A token's id, and the bytes of the text that it stands for.
pub(crate) type Span = (u32, Range<usize>);

#[derive(Default)]
pub struct Affixes {
    pub prefix: Vec<u32>,
    pub suffix: Vec<u32>,
}

#[derive(Default)]
pub struct Tokenizer {
    /// Without one, a token is a byte, and ids past 255 print as their lowest byte.
    trained: Option<tokenizers::Tokenizer>,
    /// The ids that go before a plain text, such as a start token, and those that go after it.
    affixes: Affixes,
    pub(crate) specials: SpecialTokens,
    /// `bos_token` and the like.
    pub(crate) named: BTreeMap<String, String>,
    /// Whether the folder's other files make it differ from `tokenizer.json` alone.
    is_amended: bool,
}

impl Tokenizer {
    pub fn of_bytes() -> Self {
        Self::default()
    }

    /// `controls` are added tokens to treat as special, besides those that are marked so.
    fn new(trained: tokenizers::Tokenizer, controls: &[String]) -> Result<Self> {
        const TEXT: u32 = u32::MAX;
        let text = Encoding::from_tokens(vec![Token::new(TEXT, "x".into(), (0, 1))], 0);
        let framed = guarded(|| trained.post_process(text, None, true))?;
        let mut sides = framed.get_ids().split(|&id| id == TEXT).map(<[u32]>::to_vec);
        let affixes = Affixes {
            prefix: sides.next().unwrap_or_default(),
            suffix: sides.next().unwrap_or_default(),
        };
        let added = trained.get_added_vocabulary().get_added_tokens_decoder().iter();
        let specials = added
            .filter(|(_, token)| token.special || controls.contains(&token.content))
            .map(|(&id, token)| (id, token.content.clone()));
        let specials = SpecialTokens::new(specials.collect())?;
        Ok(Self { trained: Some(trained), affixes, specials, ..Self::default() })
    }

    #[cfg(test)]
    pub fn from_json(file: &serde_json::Value) -> Self {
        Self::new(serde_json::from_str(&file.to_string()).unwrap(), &[]).unwrap()
    }

    pub fn affixes(&self) -> &Affixes {
        &self.affixes
    }

    pub fn special_tokens(&self) -> &SpecialTokens {
        &self.specials
    }

    pub fn is_changed_by_config(&self) -> bool {
        self.is_amended
    }

    pub fn for_each_token(&self, text: &str, take: &mut dyn FnMut(Span)) -> Result<()> {
        self.each_token(text, &[], take)
    }

    /// The id of `eos_token`.
    pub fn end_token(&self) -> Option<u32> {
        self.trained.as_ref()?.token_to_id(self.named.get("eos_token")?)
    }

    /// How an added token is spelt, whether or not it is special.
    pub fn added_token(&self, id: u32) -> Option<&str> {
        let added = self.trained.as_ref()?.get_added_vocabulary().get_added_tokens_decoder();
        Some(&added.get(&id)?.content)
    }

    /// The ids of a text in its [affixes](Self::affixes).
    pub fn encode_with_affixes(&self, text: &str) -> Result<Vec<u32>> {
        Ok([&self.affixes.prefix[..], &self.encode(text)?, &self.affixes.suffix].concat())
    }

    /// The ids of a text in which every special token that is spelt is meant.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, &[])
    }

    /// A special token that is spelt at one of the ascending offsets in `escaped` stays text.
    fn encode_with(&self, text: &str, escaped: &[usize]) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        self.each_token(text, escaped, &mut |(id, _)| ids.push(id))?;
        Ok(ids)
    }

    /// The tokens of a rendered chat. A special one that a normaliser made of other letters is an error.
    pub fn encode_chat(&self, text: &str, escaped: &[usize]) -> Result<Vec<Span>> {
        let mut spans = Vec::new();
        self.each_token(text, escaped, &mut |span| spans.push(span))?;
        let Some(trained) = &self.trained else { return Ok(spans) };
        let added = trained.get_added_vocabulary().get_added_tokens_decoder();
        for (id, span) in spans.iter().filter(|(id, _)| self.specials.contains(*id)) {
            let Some((token, source)) = added.get(id).zip(text.get(span.clone())) else { continue };
            let is_unknown = self.named.get("unk_token") == Some(&token.content);
            ensure!(
                !token.normalized || is_unknown || source.contains(&token.content),
                "the tokenizer would normalise `{source}` into the special token `{}`; spell it otherwise",
                token.content
            );
        }
        Ok(spans)
    }

    /// Gives each token to `take`, in order, in memory that does not grow with the text.
    fn each_token(&self, text: &str, escaped: &[usize], take: &mut dyn FnMut(Span)) -> Result<()> {
        let Some(trained) = &self.trained else {
            text.bytes().enumerate().for_each(|(at, byte)| take((byte.into(), at..at + 1)));
            return Ok(());
        };
        pieces::each_token(text, take, &|piece| {
            let first = escaped.partition_point(|&at| at < piece.start);
            let within = escaped[first..].iter().take_while(|&&at| at < piece.end);
            let within: Vec<usize> = within.map(|at| at - piece.start).collect();
            self.spans(trained, &text[piece], &within)
        })
    }

    /// The stages of `tokenizers::Tokenizer::encode`, but for the post-processor, which would trim the offsets.
    fn spans(
        &self,
        trained: &tokenizers::Tokenizer,
        text: &str,
        escaped: &[usize],
    ) -> Result<Vec<Span>> {
        // A special token is hidden from the search for added tokens by a stand-in for its first character.
        let mut stand_ins = StandIns::default();
        if !escaped.is_empty() {
            stand_ins = self.specials.stand_ins(&[text])?;
        }
        let hidden = stand_ins.hide(text, escaped.iter().copied());
        let encoding = guarded(|| {
            let added = trained.get_added_vocabulary();
            let mut words = added.extract_and_normalize(trained.get_normalizer(), &hidden);
            if !escaped.is_empty() {
                words.normalize(|part| {
                    part.map(|c| stand_ins.meaning(c).unwrap_or(c));
                    Ok(())
                })?;
            }
            if let Some(splitter) = trained.get_pre_tokenizer() {
                splitter.pre_tokenize(&mut words)?;
            }
            words.tokenize(|word| {
                let tokens = trained.get_model().tokenize(word.get())?;
                if escaped.is_empty() {
                    Ok(tokens)
                } else {
                    self.respell(trained, word.get(), tokens)
                }
            })?;
            words.into_encoding(None, 0, OffsetType::Byte)
        })?;
        // A stand-in has more bytes than what it stands for.
        let mut growth = vec![(0, 0)];
        for (at, c) in hidden.char_indices() {
            if let Some(meant) = stand_ins.meaning(c) {
                let grown = growth[growth.len() - 1].1 + c.len_utf8() - meant.len_utf8();
                growth.push((at + c.len_utf8(), grown));
            }
        }
        let original = |at: usize| at - growth[growth.partition_point(|&(end, _)| end <= at) - 1].1;
        let spans = encoding.get_ids().iter().zip(encoding.get_offsets());
        Ok(spans.map(|(&id, &(start, end))| (id, original(start)..original(end))).collect())
    }

    /// A vocabulary may reach a special token from its letters, by merges or as a whole word. This undoes that.
    fn respell(
        &self,
        trained: &tokenizers::Tokenizer,
        word: &str,
        tokens: Vec<Token>,
    ) -> tokenizers::Result<Vec<Token>> {
        let mut plain = Vec::new();
        for token in tokens {
            let (start, end) = token.offsets;
            if !self.specials.contains(token.id) || word.get(start..end) != Some(&token.value) {
                plain.push(token);
                continue;
            }
            for (at, c) in token.value.char_indices() {
                let offsets = (start + at, start + at + c.len_utf8());
                let parts = trained.get_model().tokenize(&c.to_string())?;
                plain.extend(parts.into_iter().map(|part| Token { offsets, ..part }));
            }
        }
        Ok(plain)
    }

    /// Whether a text becomes these ids: as a plain prompt, or as a chat whose messages may spell special tokens.
    pub fn can_encode_to(&self, text: &str, ids: &[u32]) -> Result<bool> {
        if self.encode(text)? == ids || self.encode_with_affixes(text)? == ids {
            return Ok(true);
        }
        // The ids say which of the special tokens that the text spells were meant, in the order of the text.
        let mut are_meant = Vec::new();
        for run in ids.split(|&id| self.specials.contains(id)) {
            are_meant.extend(self.specials.find(&self.decode(run)?).map(|_| false));
            are_meant.push(true);
        }
        let spellings = self.specials.find(text).zip(are_meant);
        let escaped =
            spellings.filter(|(_, is_meant)| !is_meant).map(|(spelling, _)| spelling.start);
        Ok(self.encode_with(text, &self.specials.touching(text, &escaped.collect::<Vec<_>>()))?
            == ids)
    }

    /// Special tokens give no text, and bytes that are not UTF-8 give U+FFFD.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        let Some(trained) = &self.trained else {
            let bytes: Vec<u8> = ids.iter().map(|&id| id as u8).collect();
            return Ok(String::from_utf8_lossy(&bytes).into());
        };
        guarded(|| trained.decode(ids, true))
    }
}

/// The `tokenizers` crate panics on some damaged settings.
fn guarded<T>(call: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
    let result = catch_unwind(AssertUnwindSafe(call))
        .unwrap_or_else(|panic| Err(panic_message(&*panic).into()));
    result.map_err(|error| Error::invalid(format!("tokenizer: {error}")))
}
