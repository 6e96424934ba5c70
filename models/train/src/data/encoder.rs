//! Tokenising records into a [`Corpus`].
//!
//! A record is tokenised whole, as the model would meet its text, since a token may straddle the end of a prompt. The
//! loss mask then comes from the tokens' byte offsets: a token is scored if any of its text is.

use std::ops::Range;

use isobit_core::{Error, Result};
use isobit_lm::Model;
use isobit_text::{Affixes, Rendered};

use super::corpus::Corpus;
use super::record::Record;
use super::replies;

/// What encoding one record found. Lengths count the tokens that a document predicts.
#[derive(Default)]
pub(super) struct EncodedRecord {
    /// Whether the record has any token to score.
    pub(super) is_scored: bool,
    /// The length of its longest document that has a prompt, or 0.
    pub(super) longest_prompted: usize,
    /// How the first release misread the record, if it did.
    pub(super) misread: Option<&'static str>,
    /// Whether a reply ends with no token that could stop a generation.
    pub(super) has_unterminated_reply: bool,
}

pub(super) struct Encoder<'a> {
    model: &'a Model,
    corpus: Corpus,
    refuses_long_answers: bool,
    checks_boundaries: bool,
    /// The findings so far on the record that is being added.
    current: EncodedRecord,
}

impl<'a> Encoder<'a> {
    pub(super) fn new(model: &'a Model) -> Self {
        Self {
            model,
            corpus: Corpus::default(),
            refuses_long_answers: false,
            checks_boundaries: false,
            current: EncodedRecord::default(),
        }
    }

    /// Makes it an error for an answer and its prompt not to fit the model's context together.
    pub(super) fn refusing_long_answers(self) -> Self {
        Self { refuses_long_answers: true, ..self }
    }

    /// Also looks for the misreading that takes time to find. See [`Self::check_boundary`].
    pub(super) fn checking_boundaries(self) -> Self {
        Self { checks_boundaries: true, ..self }
    }

    pub(super) fn model(&self) -> &'a Model {
        self.model
    }

    pub(super) fn into_corpus(self) -> Corpus {
        self.corpus
    }

    /// Adds a whole file as one document, with no end token.
    pub(super) fn add_text(&mut self, text: &str) -> Result<()> {
        self.push_text(text, 0)?;
        self.end_document(0, false)
    }

    pub(super) fn add_record(&mut self, record: &Record) -> Result<EncodedRecord> {
        let start = self.corpus.tokens.len();
        match record {
            Record::Text(text) if text.is_empty() => {}
            Record::Text(text) => {
                self.push_text(text, 0)?;
                self.push_end_token(start);
                self.end_document(start, false)?;
            }
            Record::Completion { prompt, completion } => {
                let text = format!("{prompt}{completion}");
                self.push_text(&text, prompt.len())?;
                self.check_boundary(&text, prompt.len())?;
                self.push_end_token(start);
                self.end_document(start, true)?;
            }
            Record::Pretokenized(tokens) => {
                for token in tokens {
                    self.corpus.push(token.id, token.is_scored);
                }
                let has_prompt = tokens.iter().skip(1).any(|token| !token.is_scored);
                self.end_document(start, has_prompt)?;
            }
            Record::Chat { scored, .. } if !scored.contains(&true) => {}
            Record::Chat { chat, scored } => {
                replies::find(self.model, chat, scored, &mut |rendered, replies| {
                    self.add_chat(rendered, replies)
                })?;
            }
        }
        Ok(std::mem::take(&mut self.current))
    }

    /// Pushes a text between the tokenizer's start and end tokens. Its first `prompt_len` bytes are not scored.
    fn push_text(&mut self, text: &str, prompt_len: usize) -> Result<()> {
        let tokenizer = self.model.tokenizer();
        let Affixes { prefix, suffix } = tokenizer.affixes();
        let has_prompt = prompt_len > 0;
        for &id in prefix {
            self.corpus.push(id, !has_prompt);
        }
        tokenizer.for_each_token(text, &mut |(id, bytes)| {
            self.corpus.push(id, !has_prompt || bytes.end > prompt_len);
        })?;
        for &id in suffix {
            self.corpus.push(id, true);
        }
        if has_prompt && !suffix.is_empty() {
            self.current.misread = Some("put an end token after the prompt");
        }
        Ok(())
    }

    /// Pushes the model's end token, unless the document that began at `start` already ends with a scored one.
    fn push_end_token(&mut self, start: usize) {
        let Some(end_token) = self.model.end_token() else { return };
        let len = self.corpus.tokens.len();
        let is_ended = self.corpus.tokens[start..].last() == Some(&end_token)
            && self.corpus.any_scored(len - 1..len);
        if !is_ended {
            self.corpus.push(end_token, true);
        }
        if self.model.config().stops.first() != Some(&end_token) {
            self.current.misread = Some("did not end a record with the tokenizer's `eos_token`");
        }
    }

    /// Adds a rendered chat as one document. `replies` are the sorted byte ranges that are scored.
    fn add_chat(&mut self, rendered: &Rendered, replies: &[Range<usize>]) -> Result<()> {
        let start = self.corpus.tokens.len();
        let text = &rendered.text;
        let tokens = self.model.tokenizer().encode_chat(text, &rendered.escaped)?;
        let mut ahead = replies;
        for (id, bytes) in &tokens {
            while ahead.first().is_some_and(|reply| reply.end <= bytes.start) {
                ahead = &ahead[1..];
            }
            self.corpus.push(*id, ahead.first().is_some_and(|reply| bytes.end > reply.start));
        }

        for reply in replies {
            let first = tokens.partition_point(|(_, bytes)| bytes.end <= reply.start);
            let end = tokens.partition_point(|(_, bytes)| bytes.start < reply.end).max(first);
            let mut visible_ids = Vec::new();
            for (id, bytes) in &tokens[first..end] {
                // A token's bytes may be only part of a character.
                if text.get(bytes.clone()).is_none_or(|piece| !piece.trim().is_empty()) {
                    visible_ids.push(*id);
                }
            }
            self.find_turn_end(&visible_ids);
            self.check_boundary(text, reply.start)?;
            self.check_boundary(text, reply.end)?;
        }
        if !rendered.escaped.is_empty() {
            self.current.misread = Some("took text in a message for a special token");
        }
        self.end_document(start, true)
    }

    /// Records the token that ends a reply, given the reply's ids without white space.
    ///
    /// A base model's stop tokens may not include the one that its template ends turns with, and the tuned model must
    /// stop there.
    fn find_turn_end(&mut self, reply: &[u32]) {
        let is_stop =
            |id: &u32| self.model.stop_tokens().contains(id) || self.corpus.turn_ends.contains(id);
        if reply.iter().any(is_stop) {
            return;
        }
        match reply.last() {
            Some(&last) if self.can_end_turn(last) => self.corpus.turn_ends.push(last),
            _ => self.current.has_unterminated_reply = true,
        }
    }

    /// Whether a token is special, or is an added token that the chat template prints.
    fn can_end_turn(&self, id: u32) -> bool {
        let tokenizer = self.model.tokenizer();
        if tokenizer.special_tokens().contains(id) {
            return true;
        }
        let Some(tag) = tokenizer.added_token(id) else { return false };
        // A closing tag such as `</think>` or `</tool_call>` may end a reply, but a turn can go on after it.
        !tag.starts_with("</")
            && self.model.templates().is_ok_and(|templates| templates.contain(tag))
    }

    /// The first release tokenised a prompt and its answer apart. This notes a misreading if splitting the text at byte
    /// `boundary` changes the tokens near it.
    fn check_boundary(&mut self, text: &str, boundary: usize) -> Result<()> {
        const BYTES_EACH_SIDE: usize = 24;
        if !self.checks_boundaries || self.current.misread.is_some() {
            return Ok(());
        }
        let start = text.floor_char_boundary(boundary.saturating_sub(BYTES_EACH_SIDE));
        let end = text.floor_char_boundary(boundary + BYTES_EACH_SIDE);
        if start < boundary && boundary < end {
            let encode = |bytes: Range<usize>| self.model.tokenizer().encode(&text[bytes]);
            let apart = [encode(start..boundary)?, encode(boundary..end)?].concat();
            if apart != encode(start..end)? {
                self.current.misread = Some("tokenised a prompt and its answer apart");
            }
        }
        Ok(())
    }

    /// Makes the tokens from `start` on a document, or drops them if none after the first is scored.
    fn end_document(&mut self, start: usize, has_prompt: bool) -> Result<()> {
        let end = self.corpus.tokens.len();
        self.model.check_ids(&self.corpus.tokens[start..])?;
        if end < start + 2 || !self.corpus.any_scored(start + 1..end) {
            self.corpus.truncate(start);
            return Ok(());
        }
        self.corpus.documents.push(start..end);
        let predicted = end - start - 1;
        self.current.is_scored = true;
        if has_prompt {
            self.current.longest_prompted = self.current.longest_prompted.max(predicted);
            if self.refuses_long_answers {
                self.expect_in_context(predicted)?;
            }
        }
        Ok(())
    }

    fn expect_in_context(&self, tokens: usize) -> Result<()> {
        let context = self.model.context();
        if tokens <= context {
            return Ok(());
        }
        let can_raise = tokens <= self.model.config().max_positions;
        let remedy = if can_raise { "shorten it or raise the context" } else { "shorten it" };
        let problem = format!(
            "needs a context of {tokens} tokens for its answer to see its prompt, but the context holds {context}"
        );
        Err(Error::context_too_long(tokens, context, problem).with_remedy(remedy))
    }
}
