//! Records as tokens: each is tokenised whole, and what is scored is found by offsets.

use std::ops::Range;

use isobit_core::Result;
use isobit_lm::Model;
use isobit_text::Affixes;

use crate::record::Record;
use crate::replies;

/// All the tokens of a file, at four bytes each.
#[derive(Debug, Default)]
pub(crate) struct Corpus {
    pub(crate) tokens: Vec<u32>,
    /// The runs of tokens that are scored, in order.
    scored: Vec<Range<usize>>,
    /// The stretches of tokens that belong together. A record gives one, or several if its template rewrites turns.
    pub(crate) documents: Vec<Range<usize>>,
    /// Tokens that end the assistant's turns, at which the model does not yet stop.
    pub(crate) turn_ends: Vec<u32>,
}

impl Corpus {
    fn push(&mut self, token: u32, is_scored: bool) {
        let at = self.tokens.len();
        self.tokens.push(token);
        match self.scored.last_mut() {
            Some(run) if is_scored && run.end == at => run.end += 1,
            _ if is_scored => self.scored.push(at..at + 1),
            _ => {}
        }
    }

    fn truncate(&mut self, len: usize) {
        self.tokens.truncate(len);
        self.scored.truncate(self.scored.partition_point(|run| run.start < len));
        if let Some(run) = self.scored.last_mut() {
            run.end = run.end.min(len);
        }
    }

    /// Whether each of these tokens is scored.
    pub(crate) fn mask(&self, tokens: Range<usize>) -> impl Iterator<Item = bool> {
        let mut runs = &self.scored[self.scored.partition_point(|run| run.end <= tokens.start)..];
        tokens.map(move |at| {
            if runs.first().is_some_and(|run| run.end <= at) {
                runs = &runs[1..];
            }
            runs.first().is_some_and(|run| run.contains(&at))
        })
    }
}

/// What adding a record found.
#[derive(Default)]
pub(crate) struct Added {
    /// The most tokens that one of its documents predicts, of those that are an answer to a prompt.
    pub(crate) prompted: usize,
    /// How the first release misread it, if it did.
    pub(crate) misread: Option<&'static str>,
    /// Whether a reply ends with nothing that could stop a generation.
    pub(crate) never_stops: bool,
}

pub(crate) struct Builder<'a> {
    model: &'a Model,
    pub(crate) corpus: Corpus,
    /// A document with a prompt that predicts more tokens is an error.
    longest_prompted: Option<usize>,
    /// Whether to look for the misreadings that take time to find.
    checks_seams: bool,
    added: Added,
}

impl<'a> Builder<'a> {
    pub(crate) fn new(
        model: &'a Model,
        longest_prompted: Option<usize>,
        checks_seams: bool,
    ) -> Self {
        Self {
            model,
            corpus: Corpus::default(),
            longest_prompted,
            checks_seams,
            added: Added::default(),
        }
    }

    /// A whole file as one text, with no end token.
    pub(crate) fn add_text(&mut self, text: &str) -> Result<()> {
        self.push_plain(text, 0)?;
        self.close(0, false)
    }

    pub(crate) fn add(&mut self, record: &Record) -> Result<Added> {
        let start = self.corpus.tokens.len();
        match record {
            Record::Text(text) if text.is_empty() => {}
            Record::Text(text) => {
                self.push_plain(text, 0)?;
                self.push_end(start);
                self.close(start, false)?;
            }
            Record::Completion { prompt, completion } => {
                let text = format!("{prompt}{completion}");
                self.push_plain(&text, prompt.len())?;
                self.check_seam(&text, prompt.len())?;
                self.push_end(start);
                self.close(start, true)?;
            }
            Record::Ids(ids) => {
                ids.iter().for_each(|&(id, is_scored)| self.corpus.push(id, is_scored));
                self.close(start, ids.iter().skip(1).any(|&(_, is_scored)| !is_scored))?;
            }
            Record::Chat(_, scored) if !scored.contains(&true) => {}
            Record::Chat(chat, scored) => {
                replies::find(self.model, chat, scored, &mut |whole, replies| {
                    self.push_chat(&whole.text, &whole.escaped, replies)
                })?
            }
        }
        Ok(std::mem::take(&mut self.added))
    }

    /// A text between the tokenizer's affixes, of which every token that reaches past byte `from` is scored.
    fn push_plain(&mut self, text: &str, from: usize) -> Result<()> {
        let tokenizer = self.model.tokenizer();
        let Affixes { prefix: before, suffix: after } = tokenizer.affixes();
        before.iter().for_each(|&id| self.corpus.push(id, from == 0));
        tokenizer.for_each_token(text, &mut |(id, span)| {
            self.corpus.push(id, from == 0 || span.end > from)
        })?;
        after.iter().for_each(|&id| self.corpus.push(id, true));
        if from > 0 && !after.is_empty() {
            self.added.misread = Some("put an end token after the prompt");
        }
        Ok(())
    }

    /// Ends the document that began at `start` with the end token, unless it has one.
    fn push_end(&mut self, start: usize) {
        let Some(end) = self.model.end_token() else { return };
        let len = self.corpus.tokens.len();
        let has_end = self.corpus.tokens[start..].last() == Some(&end)
            && self.corpus.mask(len - 1..len).eq([true]);
        if !has_end {
            self.corpus.push(end, true);
        }
        if self.model.config().stops.first() != Some(&end) {
            self.added.misread = Some("did not end a record with the tokenizer's `eos_token`");
        }
    }

    fn push_chat(&mut self, text: &str, escaped: &[usize], replies: &[Range<usize>]) -> Result<()> {
        let start = self.corpus.tokens.len();
        let spans = self.model.tokenizer().encode_chat(text, escaped)?;
        let mut rest = replies;
        for (id, span) in &spans {
            while rest.first().is_some_and(|reply| reply.end <= span.start) {
                rest = &rest[1..];
            }
            self.corpus.push(*id, rest.first().is_some_and(|reply| span.end > reply.start));
        }
        for reply in replies {
            let first = spans.partition_point(|(_, span)| span.end <= reply.start);
            let end = spans.partition_point(|(_, span)| span.start < reply.end).max(first);
            let is_visible = |(_, span): &&(u32, Range<usize>)| {
                text.get(span.clone()).is_none_or(|text| !text.trim().is_empty())
            };
            let ids: Vec<u32> =
                spans[first..end].iter().filter(is_visible).map(|(id, _)| *id).collect();
            self.note_turn_end(&ids);
            self.check_seam(text, reply.start)?;
            self.check_seam(text, reply.end)?;
        }
        if !escaped.is_empty() {
            self.added.misread = Some("took text in a message for a special token");
        }
        self.close(start, true)
    }

    /// `reply` has no white space. A base model's stop tokens may not include the one that its template ends with.
    fn note_turn_end(&mut self, reply: &[u32]) {
        let is_stop =
            |id: &u32| self.model.stop_tokens().contains(id) || self.corpus.turn_ends.contains(id);
        if reply.iter().any(is_stop) {
            return;
        }
        // A closing tag such as `</think>` or `</tool_call>` may end a reply, but a turn can go on after it.
        let tokenizer = self.model.tokenizer();
        let is_templates = |tag: &str| {
            !tag.starts_with("</") && self.model.templates().is_ok_and(|all| all.contain(tag))
        };
        let is_end = |&&id: &&u32| {
            tokenizer.special_tokens().contains(id)
                || tokenizer.added_token(id).is_some_and(is_templates)
        };
        match reply.last().filter(is_end) {
            Some(&end) => self.corpus.turn_ends.push(end),
            None => self.added.never_stops = true,
        }
    }

    /// Notes if the text on either side of an offset has other tokens alone than it has together.
    fn check_seam(&mut self, text: &str, at: usize) -> Result<()> {
        const REACH: usize = 24;
        let start = text.floor_char_boundary(at.saturating_sub(REACH));
        let end = text.floor_char_boundary(at + REACH);
        if self.checks_seams && self.added.misread.is_none() && start < at && at < end {
            let encode = |range: Range<usize>| self.model.tokenizer().encode(&text[range]);
            if [encode(start..at)?, encode(at..end)?].concat() != encode(start..end)? {
                self.added.misread = Some("tokenised a prompt and its answer apart");
            }
        }
        Ok(())
    }

    /// Keeps the tokens from `start` on as a document.
    fn close(&mut self, start: usize, has_prompt: bool) -> Result<()> {
        let end = self.corpus.tokens.len();
        self.model.check_ids(&self.corpus.tokens[start..])?;
        if end < start + 2 || !self.corpus.mask(start + 1..end).any(|is_scored| is_scored) {
            self.corpus.truncate(start);
            return Ok(());
        }
        self.corpus.documents.push(start..end);
        if has_prompt {
            let predicted = end - start - 1;
            self.added.prompted = self.added.prompted.max(predicted);
            if let Some(context) = self.longest_prompted {
                let can_raise = predicted <= self.model.config().max_positions;
                isobit_core::ensure!(
                    predicted <= context,
                    "needs a context of {predicted} tokens for its answer to see its prompt, but the context holds \
                     {context}; shorten it{}",
                    if can_raise { " or raise the context" } else { "" }
                );
            }
        }
        Ok(())
    }
}
