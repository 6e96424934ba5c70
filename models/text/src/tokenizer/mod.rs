//! Between text and token ids, on top of the `tokenizers` crate.
//!
//! | Module | Job |
//! |---|---|
//! | `files` | Reading the vocabulary: `tokenizer.json`, or `vocab.json` with `merges.txt` |
//! | `config` | What `tokenizer_config.json` and its older companions change |
//! | `components` | The JSON of the pre-tokenizers and decoders that we build ourselves |
//! | `special`, `placeholders` | Finding special tokens in a text, and hiding them |
//! | `pipeline` | Encoding one text, in which some special tokens may be escaped |
//! | `chunks` | Encoding a text of any length in bounded memory |
//! | `token_bytes` | The bytes that one token stands for |
//! | `stream` | Decoding tokens as they are generated |

mod chunks;
pub(crate) mod components;
mod config;
mod files;
mod pipeline;
mod placeholders;
mod special;
mod stream;
mod token_bytes;

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use isobit_core::internal::panic_message;
use isobit_core::{Error, Result, ensure};
use tokenizers::{Encoding, Token};

pub(crate) use self::placeholders::Placeholders;
pub use self::special::SpecialTokens;
pub use self::stream::TextStream;

/// A token's id, and its byte offsets in the text that was encoded.
pub type TokenSpan = (u32, Range<usize>);

/// The ids that a tokenizer puts around a plain text. A chat has none, since its template prints its own.
#[derive(Default)]
pub struct Affixes {
    /// The ids before the text, such as BOS.
    pub prefix: Vec<u32>,
    /// The ids after the text, such as EOS.
    pub suffix: Vec<u32>,
}

/// A model's tokenizer.
#[derive(Default)]
pub struct Tokenizer {
    /// `None` if each token is a byte.
    inner: Option<tokenizers::Tokenizer>,
    affixes: Affixes,
    special_tokens: SpecialTokens,
    /// The text of `bos_token`, `eos_token` and the like, by those names.
    named_tokens: BTreeMap<String, String>,
    is_changed_by_config: bool,
    /// Whether the vocabulary spells bytes as GPT-2's does.
    is_byte_level: bool,
}

impl Tokenizer {
    /// A tokenizer whose tokens are the bytes of UTF-8. An id past 255 decodes as its lowest byte.
    pub fn of_bytes() -> Self {
        Self::default()
    }

    /// `control_tokens` are added tokens to treat as special, besides those that are marked so.
    fn new(inner: tokenizers::Tokenizer, control_tokens: &[String]) -> Result<Self> {
        let affixes = post_processor_affixes(&inner)?;
        let mut special_texts = BTreeMap::new();
        for (&id, token) in inner.get_added_vocabulary().get_added_tokens_decoder() {
            if token.special || control_tokens.contains(&token.content) {
                special_texts.insert(id, token.content.clone());
            }
        }
        let special_tokens = SpecialTokens::new(special_texts)?;
        let is_byte_level = token_bytes::is_byte_level(&inner);
        Ok(Self { inner: Some(inner), affixes, special_tokens, is_byte_level, ..Self::default() })
    }

    #[cfg(test)]
    fn from_json(json: serde_json::Value) -> Self {
        Self::new(files::build(json).unwrap(), &[]).unwrap()
    }

    /// The ids that go around a plain text.
    pub fn affixes(&self) -> &Affixes {
        &self.affixes
    }

    /// The tokens that only a chat template may produce.
    pub fn special_tokens(&self) -> &SpecialTokens {
        &self.special_tokens
    }

    /// The text of `bos_token`, `eos_token` and the like, by those names.
    pub fn named_tokens(&self) -> &BTreeMap<String, String> {
        &self.named_tokens
    }

    /// Whether the folder's config files make it encode differently from `tokenizer.json` alone.
    pub fn is_changed_by_config(&self) -> bool {
        self.is_changed_by_config
    }

    /// The id of `eos_token`.
    pub fn end_token(&self) -> Option<u32> {
        self.inner.as_ref()?.token_to_id(self.named_tokens.get("eos_token")?)
    }

    /// The text of an added token, whether or not it is special.
    pub fn added_token(&self, id: u32) -> Option<&str> {
        let added = self.inner.as_ref()?.get_added_vocabulary().get_added_tokens_decoder();
        Some(&added.get(&id)?.content)
    }

    /// The ids of a text, without affixes. The text of a special token becomes that token.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_escaped(text, &[])
    }

    /// The ids of a text, between the tokenizer's [affixes](Self::affixes).
    pub fn encode_with_affixes(&self, text: &str) -> Result<Vec<u32>> {
        let Affixes { prefix, suffix } = &self.affixes;
        Ok([&prefix[..], &self.encode(text)?, suffix].concat())
    }

    /// Passes each token of [`encode`](Self::encode) to `emit`, in order, in memory that does not grow with the text.
    pub fn for_each_token(&self, text: &str, emit: &mut dyn FnMut(TokenSpan)) -> Result<()> {
        self.for_each_token_escaped(text, &[], emit)
    }

    /// The tokens of a rendered chat. A special token that starts at one of the ascending byte offsets in `escaped`
    /// is encoded as ordinary text.
    ///
    /// It is an error if the normaliser makes a special token out of other characters, such as full-width brackets,
    /// since escaping cannot see that coming.
    pub fn encode_chat(&self, text: &str, escaped: &[usize]) -> Result<Vec<TokenSpan>> {
        let mut tokens = Vec::new();
        self.for_each_token_escaped(text, escaped, &mut |token| tokens.push(token))?;
        let Some(inner) = &self.inner else { return Ok(tokens) };

        let added = inner.get_added_vocabulary().get_added_tokens_decoder();
        for (id, offsets) in tokens.iter().filter(|(id, _)| self.special_tokens.contains(*id)) {
            let Some(token) = added.get(id) else { continue };
            let Some(source) = text.get(offsets.clone()) else { continue };
            let is_unknown = self.named_tokens.get("unk_token") == Some(&token.content);
            ensure!(
                !token.normalized || is_unknown || source.contains(&token.content),
                "the tokenizer would normalise `{source}` into the special token `{}`; spell it otherwise",
                token.content
            );
        }
        Ok(tokens)
    }

    /// Whether `ids` is an encoding of `text`: as a plain prompt, with or without affixes, or as a rendered chat in
    /// which some special tokens were escaped.
    pub fn can_encode_to(&self, text: &str, ids: &[u32]) -> Result<bool> {
        if self.encode(text)? == ids || self.encode_with_affixes(text)? == ids {
            return Ok(true);
        }
        // The ids show which occurrences of special tokens were escaped: those whose text is decoded from a run of
        // ordinary tokens. Each run is followed by a special token that was not escaped.
        let special_tokens = &self.special_tokens;
        let mut is_escaped = Vec::new();
        for ordinary in ids.split(|&id| special_tokens.contains(id)) {
            let count = special_tokens.find(&self.decode(ordinary)?).count();
            is_escaped.extend(std::iter::repeat_n(true, count));
            is_escaped.push(false);
        }
        let mut starts = Vec::new();
        for (occurrence, is_escaped) in special_tokens.find(text).zip(is_escaped) {
            if is_escaped {
                starts.push(occurrence.start);
            }
        }
        let escaped = special_tokens.covering(text, &starts);
        Ok(self.encode_escaped(text, &escaped)? == ids)
    }

    /// The text of some ids. Special tokens give no text, and bytes that are not UTF-8 give U+FFFD.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        let Some(inner) = &self.inner else {
            let bytes: Vec<u8> = ids.iter().map(|&id| id as u8).collect();
            return Ok(String::from_utf8_lossy(&bytes).into());
        };
        catch_panic(|| inner.decode(ids, true))
    }

    /// The text of ids, with special tokens spelt out.
    pub fn spell(&self, ids: &[u32]) -> Result<String> {
        match &self.inner {
            Some(inner) => catch_panic(|| inner.decode(ids, false)),
            None => self.decode(ids),
        }
    }

    fn encode_escaped(&self, text: &str, escaped: &[usize]) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        self.for_each_token_escaped(text, escaped, &mut |(id, _)| ids.push(id))?;
        Ok(ids)
    }

    fn for_each_token_escaped(
        &self,
        text: &str,
        escaped: &[usize],
        emit: &mut dyn FnMut(TokenSpan),
    ) -> Result<()> {
        let Some(inner) = &self.inner else {
            for (offset, byte) in text.bytes().enumerate() {
                emit((byte.into(), offset..offset + 1));
            }
            return Ok(());
        };
        chunks::for_each_token(text, emit, &|chunk| {
            let first = escaped.partition_point(|&offset| offset < chunk.start);
            let inside = escaped[first..].iter().take_while(|&&offset| offset < chunk.end);
            let relative: Vec<usize> = inside.map(|offset| offset - chunk.start).collect();
            pipeline::encode(inner, &self.special_tokens, &text[chunk], &relative)
        })
    }
}

/// Finds what a post-processor adds, by running it on a text of one token whose id no vocabulary has.
fn post_processor_affixes(tokenizer: &tokenizers::Tokenizer) -> Result<Affixes> {
    const TEXT_ID: u32 = u32::MAX;
    let text = Encoding::from_tokens(vec![Token::new(TEXT_ID, "x".into(), (0, 1))], 0);
    let processed = catch_panic(|| tokenizer.post_process(text, None, true))?;
    let mut sides = processed.get_ids().split(|&id| id == TEXT_ID);
    let prefix = sides.next().unwrap_or_default().to_vec();
    let suffix = sides.next().unwrap_or_default().to_vec();
    Ok(Affixes { prefix, suffix })
}

/// Calls into the `tokenizers` crate, which panics on some damaged files, and makes any failure an [`Error`].
fn catch_panic<T>(call: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
    let result = catch_unwind(AssertUnwindSafe(call))
        .unwrap_or_else(|panic| Err(panic_message(&*panic).into()));
    result.map_err(|error| Error::invalid(format!("tokenizer: {error}")))
}
