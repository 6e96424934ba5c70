//! The special tokens, and private-use characters that stand in for theirs.
//!
//! Swapping one character of a spelling for a stand-in keeps it from being taken for the token, and lets it be
//! found again after a template or a normaliser has moved it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use aho_corasick::AhoCorasick;
use isobit_core::{Error, Result};

const PRIVATE_USE: std::ops::RangeInclusive<char> = '\u{f0000}'..='\u{10fffd}';

#[derive(Default)]
pub struct SpecialTokens {
    spellings: BTreeMap<u32, String>,
    searcher: Option<AhoCorasick>,
    /// The first and the last character of each.
    edges: BTreeSet<char>,
}

impl SpecialTokens {
    pub(super) fn new(spellings: BTreeMap<u32, String>) -> Result<Self> {
        let searcher = AhoCorasick::new(spellings.values())
            .map_err(|error| Error::invalid(format!("the special tokens: {error}")))?;
        let edges = spellings.values().flat_map(|text| [text.chars().next(), text.chars().last()]);
        let edges = edges.flatten().collect();
        Ok(Self { spellings, searcher: Some(searcher), edges })
    }

    pub fn contains(&self, id: u32) -> bool {
        self.spellings.contains_key(&id)
    }

    /// Whether this is punctuation that starts or ends a special token.
    pub(crate) fn is_bracket(&self, c: char) -> bool {
        !c.is_alphanumeric() && !c.is_whitespace() && self.edges.contains(&c)
    }

    /// Every spelling in a text, those that overlap included.
    fn overlapping(&self, text: &str) -> Vec<Range<usize>> {
        let found = self.searcher.iter().flat_map(|searcher| searcher.find_overlapping_iter(text));
        let mut found: Vec<Range<usize>> = found.map(|spelling| spelling.range()).collect();
        found.sort_by_key(|spelling| (spelling.start, std::cmp::Reverse(spelling.end)));
        found
    }

    /// The spellings that a tokenizer would take: from the left, the longest each time.
    pub fn find(&self, text: &str) -> impl Iterator<Item = Range<usize>> + use<> {
        let mut end = 0;
        self.overlapping(text).into_iter().filter(move |spelling| {
            let is_next = spelling.start >= end;
            if is_next {
                end = spelling.end;
            }
            is_next
        })
    }

    /// Where a text ends with the start of a spelling, which the text after it could finish.
    pub(crate) fn unfinished(&self, text: &str) -> Option<usize> {
        let text = text.trim_end();
        let longest = self.spellings.values().map(String::len).max()?;
        let last = text.char_indices().rev().take_while(|(at, _)| text.len() - at < longest);
        let is_start = |rest: &str| {
            self.spellings.values().any(|spelling| spelling != rest && spelling.starts_with(rest))
        };
        last.filter(|&(_, c)| self.is_bracket(c))
            .map(|(at, _)| at)
            .find(|&at| is_start(&text[at..]))
    }

    /// The starts of the spellings that cover any of the ascending offsets in `marked`, and of any within those.
    pub(crate) fn touching(&self, text: &str, marked: &[usize]) -> Vec<usize> {
        let mut starts = Vec::new();
        let mut end = 0;
        for spelling in if marked.is_empty() { Vec::new() } else { self.overlapping(text) } {
            let next = marked.get(marked.partition_point(|&at| at < spelling.start));
            if spelling.end <= end || next.is_some_and(|&at| at < spelling.end) {
                starts.push(spelling.start);
                end = end.max(spelling.end);
            }
        }
        starts.dedup();
        starts
    }

    /// Stand-ins that none of `texts` has.
    pub(crate) fn stand_ins(&self, texts: &[&str]) -> Result<StandIns> {
        let chars = texts.iter().filter(|text| !text.is_ascii()).flat_map(|text| text.chars());
        let taken: BTreeSet<char> = chars.filter(|c| PRIVATE_USE.contains(c)).collect();
        let mut free = PRIVATE_USE.filter(|c| !taken.contains(c));
        let mut next = || {
            free.next().ok_or_else(|| Error::invalid("the text has every private-use character"))
        };
        let brackets = [next()?, next()?];
        let pairs = self.edges.iter().map(|&edge| Ok((edge, next()?)));
        Ok(StandIns { pairs: pairs.collect::<Result<_>>()?, brackets })
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct StandIns {
    /// Each character that can be hidden, and its stand-in. Both ascend.
    pairs: Vec<(char, char)>,
    /// Two more characters, for marking where something starts and ends.
    pub(crate) brackets: [char; 2],
}

impl StandIns {
    /// Swaps the characters at these ascending offsets, which are all at an edge of a special token.
    pub(crate) fn hide(&self, text: &str, offsets: impl IntoIterator<Item = usize>) -> String {
        let mut hidden = String::with_capacity(text.len());
        let mut done = 0;
        for at in offsets {
            let Some(c) = text[at..].chars().next().filter(|_| at >= done) else { continue };
            if let Ok(place) = self.pairs.binary_search_by_key(&c, |pair| pair.0) {
                hidden.push_str(&text[done..at]);
                hidden.push(self.pairs[place].1);
                done = at + c.len_utf8();
            }
        }
        hidden + &text[done..]
    }

    /// The character that this one stands for, if it is a stand-in.
    pub(crate) fn meaning(&self, c: char) -> Option<char> {
        if !PRIVATE_USE.contains(&c) {
            return None;
        }
        let place = self.pairs.binary_search_by_key(&c, |pair| pair.1).ok()?;
        Some(self.pairs[place].0)
    }
}
