//! Telling the special tokens that a template wrote from those that a message spells.
//!
//! The template runs again with stand-ins for some of the user's characters. Where those come out, the text is the
//! user's, however the template cut, joined or rewrote it.

use std::collections::BTreeSet;
use std::ops::Range;

use isobit_core::Result;

use crate::tokenizer::{SpecialTokens, StandIns};

/// What a template printed.
pub struct Rendered {
    pub text: String,
    /// Where it spells a special token that is not the template's own.
    pub escaped: Vec<usize>,
    /// What its `generation` blocks printed, if they were marked.
    pub generated: Vec<Range<usize>>,
}

/// Rewrites one of the user's strings, given whether it is in an assistant's turn.
pub(super) type Rewrite<'a> = dyn Fn(&str, bool) -> String + 'a;

/// `strings` are all that the user gave, each with whether it is in an assistant's turn.
pub(super) fn render(
    specials: &SpecialTokens,
    stand_ins: &StandIns,
    source: &str,
    strings: &[(&str, bool)],
    run: &dyn Fn(&Rewrite<'_>) -> Result<String>,
) -> Result<Rendered> {
    let revealed = |rewrite: &Rewrite<'_>| Ok(reveal(specials, stand_ins, &run(rewrite)?));
    let plain = revealed(&|text, _| text.into())?;
    let is_unchanged =
        |other: &Result<Rendered>| other.as_ref().is_ok_and(|other| other.text == plain.text);

    // With every bracket hidden, no spelling can come of the user's text, even one that is joined from pieces.
    let widely = |text: &str| {
        let brackets =
            text.char_indices().filter(|&(_, c)| specials.is_bracket(c)).map(|(at, _)| at);
        brackets.chain(specials.find(text).map(|spelling| spelling.start)).collect::<BTreeSet<_>>()
    };
    if strings.iter().all(|(text, _)| widely(text).is_empty()) {
        return Ok(plain);
    }
    let hidden = revealed(&|text, _| stand_ins.hide(text, widely(text)));
    if is_unchanged(&hidden) {
        return hidden;
    }

    // The template looks for tags in the text, such as `</think>`, so those that it spells keep their brackets.
    let known: BTreeSet<&str> = tags(specials, source).map(|tag| &source[tag]).collect();
    let hidden = revealed(&|text, _| {
        let mut offsets = widely(text);
        for tag in tags(specials, text).filter(|tag| known.contains(&text[tag.clone()])) {
            offsets.remove(&tag.start);
            offsets.remove(&text.floor_char_boundary(tag.end - 1));
        }
        offsets.extend(specials.find(text).map(|spelling| spelling.start));
        stand_ins.hide(text, offsets)
    });
    if is_unchanged(&hidden) {
        return hidden;
    }

    // It looks at other brackets too, so only spellings can be hidden. A special token that it looks for in the
    // assistant's turns is the template's own markup, which it takes apart and writes again.
    let hide = |text: &str, is_hidden: &dyn Fn(&str) -> bool| {
        let spellings = specials.find(text).filter(|spelling| is_hidden(&text[spelling.clone()]));
        stand_ins
            .hide(text, spellings.map(|spelling| spelling.start).chain(specials.unfinished(text)))
    };
    let replies = strings.iter().filter(|(_, is_reply)| *is_reply);
    let mut markup: BTreeSet<&str> = replies
        .flat_map(|&(text, _)| specials.find(text).map(|spelling| &text[spelling]))
        .collect();
    markup.retain(|&tried| {
        !is_unchanged(&revealed(&|text, is_reply| {
            hide(text, &|spelling| is_reply && spelling == tried)
        }))
    });
    revealed(&|text, is_reply| hide(text, &|spelling| !(is_reply && markup.contains(spelling))))
}

/// Each word that has a bracket at both ends, and none inside.
fn tags<'a>(specials: &'a SpecialTokens, text: &'a str) -> impl Iterator<Item = Range<usize>> + 'a {
    let brackets = || text.char_indices().filter(|&(_, c)| specials.is_bracket(c));
    let pairs = brackets().zip(brackets().skip(1));
    pairs.filter_map(move |((start, open), (last, close))| {
        let inside = &text[start + open.len_utf8()..last];
        let is_word = !inside.is_empty() && !inside.contains(char::is_whitespace);
        is_word.then_some(start..last + close.len_utf8())
    })
}

fn reveal(specials: &SpecialTokens, stand_ins: &StandIns, output: &str) -> Rendered {
    let [open, close] = stand_ins.brackets;
    let mut text = String::with_capacity(output.len());
    let mut marked = Vec::new();
    let mut generated = Vec::new();
    let mut opened = Vec::new();
    for c in output.chars() {
        if c == open {
            opened.push(text.len());
        } else if c == close {
            let start = opened.pop().filter(|_| opened.is_empty());
            generated.extend(start.map(|start| start..text.len()));
        } else if let Some(meant) = stand_ins.meaning(c) {
            marked.push(text.len());
            text.push(meant);
        } else {
            text.push(c);
        }
    }
    Rendered { escaped: specials.touching(&text, &marked), text, generated }
}
