//! A tokenizer's special tokens, and where their text occurs in a string.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use aho_corasick::AhoCorasick;
use isobit_core::{Error, Result};

/// The tokens that give a chat its structure, such as `<|im_end|>`. The text of a message must not become one.
#[derive(Default)]
pub struct SpecialTokens {
    /// Each token's text, by its id.
    texts: BTreeMap<u32, String>,
    searcher: Option<AhoCorasick>,
    /// The first and the last character of each token.
    edge_chars: BTreeSet<char>,
}

impl SpecialTokens {
    pub(super) fn new(texts: BTreeMap<u32, String>) -> Result<Self> {
        let searcher = AhoCorasick::new(texts.values()).map_err(|error| {
            Error::invalid(format!("the special tokens: {error}")).with_source(error)
        })?;
        let mut edge_chars = BTreeSet::new();
        for text in texts.values() {
            edge_chars.extend(text.chars().next());
            edge_chars.extend(text.chars().last());
        }
        Ok(Self { texts, searcher: Some(searcher), edge_chars })
    }

    /// Whether `id` is a special token.
    pub fn contains(&self, id: u32) -> bool {
        self.texts.contains_key(&id)
    }

    pub(super) fn edge_chars(&self) -> &BTreeSet<char> {
        &self.edge_chars
    }

    /// Whether `c` is punctuation that starts or ends a special token, as `<` and `>` do.
    pub(crate) fn is_delimiter(&self, c: char) -> bool {
        !c.is_alphanumeric() && !c.is_whitespace() && self.edge_chars.contains(&c)
    }

    /// The byte ranges of the special tokens in a text, matched as a tokenizer matches them: leftmost, then longest.
    pub fn find(&self, text: &str) -> impl Iterator<Item = Range<usize>> + use<> {
        let mut matched_to = 0;
        self.find_overlapping(text).into_iter().filter(move |occurrence| {
            let is_next = occurrence.start >= matched_to;
            if is_next {
                matched_to = occurrence.end;
            }
            is_next
        })
    }

    /// Every occurrence of a special token, in order of start, and the longest first.
    fn find_overlapping(&self, text: &str) -> Vec<Range<usize>> {
        let Some(searcher) = &self.searcher else { return Vec::new() };
        let mut occurrences: Vec<_> =
            searcher.find_overlapping_iter(text).map(|found| found.range()).collect();
        occurrences.sort_by_key(|occurrence| (occurrence.start, Reverse(occurrence.end)));
        occurrences
    }

    /// The offset from which the end of a text is the first part of a special token, which the text that follows could
    /// complete. Trailing white space is ignored, since a template may trim it.
    pub(crate) fn find_trailing_prefix(&self, text: &str) -> Option<usize> {
        let text = text.trim_end();
        let longest = self.texts.values().map(String::len).max()?;
        let is_prefix =
            |tail: &str| self.texts.values().any(|token| token != tail && token.starts_with(tail));
        text.char_indices()
            .rev()
            .take_while(|(offset, _)| text.len() - offset < longest)
            .find(|&(offset, c)| self.is_delimiter(c) && is_prefix(&text[offset..]))
            .map(|(offset, _)| offset)
    }

    /// The start of each occurrence that covers one of the ascending byte `offsets`, and of each occurrence inside such
    /// a one. Escaping only the outer token would let the tokenizer match the inner.
    pub(crate) fn covering(&self, text: &str, offsets: &[usize]) -> Vec<usize> {
        if offsets.is_empty() {
            return Vec::new();
        }
        let mut starts = Vec::new();
        let mut covered_to = 0;
        for occurrence in self.find_overlapping(text) {
            let next = offsets.partition_point(|&offset| offset < occurrence.start);
            let covers_offset = offsets.get(next).is_some_and(|&offset| offset < occurrence.end);
            let is_nested = occurrence.end <= covered_to;
            if covers_offset || is_nested {
                starts.push(occurrence.start);
                covered_to = covered_to.max(occurrence.end);
            }
        }
        starts.dedup();
        starts
    }
}
