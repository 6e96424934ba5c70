//! Private-use characters that temporarily replace the first or last character of a special token's text.
//!
//! With one character replaced, the text no longer matches the token. Each placeholder stands for exactly one
//! character and occurs nowhere else, so it can be found and undone after a template or a normaliser has moved it.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use isobit_core::{Error, Result};

use super::SpecialTokens;

/// Unicode's two supplementary private-use planes.
const PRIVATE_USE: RangeInclusive<char> = '\u{f0000}'..='\u{10fffd}';

#[derive(Clone, Debug, Default)]
pub(crate) struct Placeholders {
    /// In ascending order of both fields, so that either can be searched.
    substitutions: Vec<Substitution>,
    /// Two more unused characters, which mark where a template's `generation` block starts and ends.
    pub(crate) generation_marks: [char; 2],
}

#[derive(Clone, Debug)]
struct Substitution {
    original: char,
    placeholder: char,
}

impl Placeholders {
    /// Chooses a placeholder for each character that starts or ends a special token. None of them occurs in `texts`.
    pub(crate) fn new(special_tokens: &SpecialTokens, texts: &[&str]) -> Result<Self> {
        let chars = texts.iter().filter(|text| !text.is_ascii()).flat_map(|text| text.chars());
        let taken: BTreeSet<char> = chars.filter(|c| PRIVATE_USE.contains(c)).collect();
        let mut unused = PRIVATE_USE.filter(|c| !taken.contains(c));
        let mut next_unused = || {
            unused.next().ok_or_else(|| Error::invalid("the text has every private-use character"))
        };
        let generation_marks = [next_unused()?, next_unused()?];
        let mut substitutions = Vec::new();
        for &original in special_tokens.edge_chars() {
            substitutions.push(Substitution { original, placeholder: next_unused()? });
        }
        Ok(Self { substitutions, generation_marks })
    }

    /// Replaces the character at each of the ascending byte `offsets` with its placeholder, if it has one.
    pub(crate) fn hide(&self, text: &str, offsets: impl IntoIterator<Item = usize>) -> String {
        let mut hidden = String::with_capacity(text.len());
        let mut copied = 0;
        for offset in offsets {
            if offset >= copied
                && let Some(c) = text[offset..].chars().next()
                && let Some(placeholder) = self.placeholder(c)
            {
                hidden.push_str(&text[copied..offset]);
                hidden.push(placeholder);
                copied = offset + c.len_utf8();
            }
        }
        hidden + &text[copied..]
    }

    fn placeholder(&self, c: char) -> Option<char> {
        let index = self.substitutions.binary_search_by_key(&c, |entry| entry.original).ok()?;
        Some(self.substitutions[index].placeholder)
    }

    /// The character that `c` hides, if `c` is a placeholder.
    pub(crate) fn original(&self, c: char) -> Option<char> {
        if !PRIVATE_USE.contains(&c) {
            return None;
        }
        let index = self.substitutions.binary_search_by_key(&c, |entry| entry.placeholder).ok()?;
        Some(self.substitutions[index].original)
    }

    /// The character that `c` hides, or `c` itself if it is no placeholder.
    pub(crate) fn reveal(&self, c: char) -> char {
        self.original(c).unwrap_or(c)
    }
}
