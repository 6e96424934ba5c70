//! The defence against special-token injection: telling the special tokens that a template printed from those that came
//! from the text of a message, a tool or a variable.
//!
//! This is taint tracking. The template runs again with placeholders for some characters of its input. Wherever a
//! placeholder comes out, that character came from the input, however the template cut, joined or rewrote it, and a
//! special token that covers it is escaped.
//!
//! Hiding characters may change what a template does, as when it splits a reply at `</think>`. So there are three
//! attempts, which hide less and less. The first whose output, with the placeholders undone, is that of the plain run
//! wins:
//!
//! 1. Every delimiter, such as `<`, is hidden. No special token can then come from the input, not even one that the
//!    template joins from several strings.
//! 2. The same, except in tags such as `</think>` that the template's source also has.
//! 3. Only whole special tokens are hidden, and the start of one at the end of a string. This attempt is always taken.

use std::collections::BTreeSet;
use std::ops::Range;

use isobit_core::Result;

use crate::tokenizer::{Placeholders, SpecialTokens};

/// What a template printed.
pub struct Rendered {
    /// The output.
    pub text: String,
    /// The ascending byte offsets of the special tokens in `text` that came from the input, and not from the template.
    pub escaped: Vec<usize>,
    /// The bytes that the template's `generation` blocks printed, if the chat was rendered with
    /// [`Ending::Marked`](super::Ending::Marked).
    pub generated: Vec<Range<usize>>,
}

/// Where a string of the template's input is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    /// In one of the assistant's messages.
    Assistant,
    /// In another message, a tool or a variable.
    Other,
}

pub(super) struct InputString<'a> {
    pub(super) text: &'a str,
    pub(super) origin: Origin,
}

/// Gives the text that the template is to see for a string of its input.
pub(super) type Rewrite<'a> = dyn Fn(&str, Origin) -> String + 'a;

/// Renders one input, and finds the special tokens to escape.
pub(super) struct Escaper<'a> {
    pub(super) special_tokens: &'a SpecialTokens,
    pub(super) placeholders: &'a Placeholders,
    pub(super) template_source: &'a str,
    pub(super) inputs: &'a [InputString<'a>],
    pub(super) run_template: &'a dyn Fn(&Rewrite<'_>) -> Result<String>,
}

impl Escaper<'_> {
    pub(super) fn render(&self) -> Result<Rendered> {
        let plain = self.run(&|text, _| text.into())?;
        if self.inputs.iter().all(|input| self.delimiters_and_tokens(input.text).is_empty()) {
            return Ok(plain);
        }
        if let Some(rendered) = self.hiding_all_delimiters(&plain) {
            return Ok(rendered);
        }
        if let Some(rendered) = self.hiding_delimiters_outside_known_tags(&plain) {
            return Ok(rendered);
        }
        self.hiding_only_special_tokens(&plain)
    }

    fn hiding_all_delimiters(&self, plain: &Rendered) -> Option<Rendered> {
        self.run_if_unchanged(plain, &|text, _| {
            self.placeholders.hide(text, self.delimiters_and_tokens(text))
        })
    }

    fn hiding_delimiters_outside_known_tags(&self, plain: &Rendered) -> Option<Rendered> {
        let source = self.template_source;
        let known_tags: BTreeSet<&str> =
            self.tags(source).into_iter().map(|tag| &source[tag]).collect();
        self.run_if_unchanged(plain, &|text, _| {
            let mut offsets = self.delimiters_and_tokens(text);
            for tag in self.tags(text) {
                if known_tags.contains(&text[tag.clone()]) {
                    offsets.remove(&tag.start);
                    offsets.remove(&text.floor_char_boundary(tag.end - 1));
                }
            }
            // A known tag that is itself a special token stays hidden.
            offsets.extend(self.special_tokens.find(text).map(|token| token.start));
            self.placeholders.hide(text, offsets)
        })
    }

    /// If hiding a special token in the assistant's messages changes the output, the template parses that token and
    /// prints it again. Such a token is the template's own markup, and is left visible in those messages.
    fn hiding_only_special_tokens(&self, plain: &Rendered) -> Result<Rendered> {
        let mut markup = BTreeSet::new();
        for input in self.inputs.iter().filter(|input| input.origin == Origin::Assistant) {
            markup.extend(self.special_tokens.find(input.text).map(|token| &input.text[token]));
        }
        markup.retain(|&candidate| {
            let hide_candidate = |text: &str, origin| {
                self.hide_tokens(text, |token| origin == Origin::Assistant && token == candidate)
            };
            self.run_if_unchanged(plain, &hide_candidate).is_none()
        });
        self.run(&|text, origin| {
            self.hide_tokens(text, |token| origin != Origin::Assistant || !markup.contains(token))
        })
    }

    /// Hides the special tokens in `text` that `should_hide` picks, and any start of one with which `text` ends.
    fn hide_tokens(&self, text: &str, should_hide: impl Fn(&str) -> bool) -> String {
        let tokens =
            self.special_tokens.find(text).filter(|token| should_hide(&text[token.clone()]));
        let trailing_prefix = self.special_tokens.find_trailing_prefix(text);
        self.placeholders.hide(text, tokens.map(|token| token.start).chain(trailing_prefix))
    }

    /// The offset of every delimiter in `text`, and of every special token, since one may start with a letter.
    fn delimiters_and_tokens(&self, text: &str) -> BTreeSet<usize> {
        let delimiters = self.delimiters(text).map(|(offset, _)| offset);
        let tokens = self.special_tokens.find(text).map(|token| token.start);
        delimiters.chain(tokens).collect()
    }

    fn delimiters(&self, text: &str) -> impl Iterator<Item = (usize, char)> {
        text.char_indices().filter(|&(_, c)| self.special_tokens.is_delimiter(c))
    }

    /// Each word in `text` that has a delimiter at both ends, and none inside.
    fn tags(&self, text: &str) -> Vec<Range<usize>> {
        let mut tags = Vec::new();
        let neighbours = self.delimiters(text).zip(self.delimiters(text).skip(1));
        for ((first, open), (last, close)) in neighbours {
            let name = &text[first + open.len_utf8()..last];
            if !name.is_empty() && !name.contains(char::is_whitespace) {
                tags.push(first..last + close.len_utf8());
            }
        }
        tags
    }

    /// The result of a run, if it succeeds and prints the same text as `plain`.
    fn run_if_unchanged(&self, plain: &Rendered, rewrite: &Rewrite<'_>) -> Option<Rendered> {
        self.run(rewrite).ok().filter(|rendered| rendered.text == plain.text)
    }

    /// Runs the template, and turns the placeholders and generation marks in its output into offsets.
    fn run(&self, rewrite: &Rewrite<'_>) -> Result<Rendered> {
        let output = (self.run_template)(rewrite)?;
        let [block_start, block_end] = self.placeholders.generation_marks;
        let mut text = String::with_capacity(output.len());
        let mut tainted = Vec::new();
        let mut generated = Vec::new();
        let mut open_blocks = Vec::new();
        for c in output.chars() {
            if c == block_start {
                open_blocks.push(text.len());
            } else if c == block_end {
                // Of nested blocks, only the outermost is recorded.
                if let Some(start) = open_blocks.pop()
                    && open_blocks.is_empty()
                {
                    generated.push(start..text.len());
                }
            } else if let Some(original) = self.placeholders.original(c) {
                tainted.push(text.len());
                text.push(original);
            } else {
                text.push(c);
            }
        }
        let escaped = self.special_tokens.covering(&text, &tainted);
        Ok(Rendered { text, escaped, generated })
    }
}
