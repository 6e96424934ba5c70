//! Finding the bytes of the assistant's replies in a rendered chat.
//!
//! A template may mark replies with `generation` blocks. Otherwise a reply is found by difference: render the messages
//! before it as a prompt for generation, render them again with the reply, and take what was added. The model then
//! learns each reply after the very prompt that generation would give it.
//!
//! That takes time in the square of a chat's length. So for a long chat, each reply is first looked for in an excerpt
//! of a few turns, and the result is used if the excerpts join up to the whole chat.

use std::ops::Range;

use isobit_core::{Error, Result};
use isobit_formats::json::Json;
use isobit_lm::Model;
use isobit_text::{Chat, Ending, Rendered, Renderer, SpecialTokens};

/// Receives a rendered chat, and the byte range of each reply in it that is scored.
pub(super) type DocumentSink<'a> = dyn FnMut(&Rendered, &[Range<usize>]) -> Result<()> + 'a;

/// Up to this many replies, rendering all that comes before each costs little.
const MAX_SHORT_CHAT_REPLIES: usize = 4;

/// Calls `sink` once with the whole chat. If the template rewrites earlier turns, as when it drops their reasoning,
/// each rewrite starts another call. `scored` has an entry for each message.
pub(super) fn find(
    model: &Model,
    chat: &Chat,
    scored: &[bool],
    sink: &mut DocumentSink<'_>,
) -> Result<()> {
    let is_reply = |turn: usize| chat.messages[turn].role == "assistant";
    let renderer = Renderer::new(model.templates()?, model.tokenizer(), chat, Ending::Closed)?;
    let must_be_printed = |turn: usize| scored[turn] || !is_reply(turn);
    renderer.refuse_unprinted_text(&must_be_printed, Ending::Closed)?;

    let finder =
        ReplyFinder { renderer, special_tokens: model.tokenizer().special_tokens(), scored };
    let mut reply_turns: Vec<usize> = (0..scored.len()).filter(|&turn| is_reply(turn)).collect();
    if finder.renderer.has_generation_blocks()? {
        return finder.by_generation_blocks(&reply_turns, sink);
    }
    // A greeting that opens a chat has no prompt, and needs none unless it is scored.
    reply_turns.retain(|&turn| turn > 0 || scored[turn]);
    if reply_turns.len() > MAX_SHORT_CHAT_REPLIES
        && let Some((rendered, replies)) = finder.by_excerpts(&reply_turns)
    {
        return sink(&rendered, &replies);
    }
    finder.by_prefixes(&reply_turns, sink)
}

struct ReplyFinder<'a> {
    renderer: Renderer<'a>,
    special_tokens: &'a SpecialTokens,
    scored: &'a [bool],
}

/// A rendered chat whose last turn is a reply.
struct AnsweredChat {
    rendered: Rendered,
    /// The byte at which the reply starts. It runs to the end of the text.
    reply_start: usize,
}

impl AnsweredChat {
    fn prompt(&self) -> &str {
        &self.rendered.text[..self.reply_start]
    }
}

impl ReplyFinder<'_> {
    fn messages(&self, turns: Range<usize>) -> Vec<&Json> {
        self.renderer.messages()[turns].iter().collect()
    }

    /// Takes the replies from the template's `generation` blocks.
    fn by_generation_blocks(
        &self,
        reply_turns: &[usize],
        sink: &mut DocumentSink<'_>,
    ) -> Result<()> {
        let rendered = self.renderer.render(self.messages(0..self.scored.len()), Ending::Marked)?;
        let mut replies = rendered.generated.clone();
        if reply_turns.iter().any(|&turn| !self.scored[turn]) {
            if replies.len() != reply_turns.len() {
                return Err(Error::unsupported(
                    "the chat template's `generation` blocks are not one for each reply, so all replies must be scored",
                ));
            }
            let mut is_scored = reply_turns.iter().map(|&turn| self.scored[turn]);
            replies.retain(|_| is_scored.next() == Some(true));
        }
        sink(&rendered, &replies)
    }

    /// Finds each reply by rendering all that comes before it.
    fn by_prefixes(&self, reply_turns: &[usize], sink: &mut DocumentSink<'_>) -> Result<()> {
        let mut document: Option<Rendered> = None;
        let mut replies = Vec::new();
        for &turn in reply_turns {
            if !self.scored[turn] && replies.is_empty() {
                continue;
            }
            let answered = self.answer(self.messages(0..turn), turn)?;
            if let Some(earlier) = &document
                && !answered.prompt().starts_with(&earlier.text)
            {
                // The template has rewritten an earlier turn, so the replies so far are not in the new text.
                sink(earlier, &replies)?;
                replies.clear();
            }
            if self.scored[turn] {
                replies.push(answered.reply_start..answered.rendered.text.len());
            }
            document = Some(answered.rendered);
        }
        match document {
            Some(document) => sink(&document, &replies),
            None => Ok(()),
        }
    }

    /// Finds each reply in an excerpt: the chat's opening, the previous reply, and the turns since that reply.
    ///
    /// Gives `None` unless the text that each excerpt adds after its previous reply joins up to the whole chat.
    fn by_excerpts(&self, reply_turns: &[usize]) -> Option<(Rendered, Vec<Range<usize>>)> {
        let first_turn = *reply_turns.first()?;
        let last_turn = *reply_turns.last()?;
        let whole = self.renderer.render(self.messages(0..last_turn + 1), Ending::Closed).ok()?;
        let after_opening = |turns| [self.messages(0..first_turn), self.messages(turns)].concat();

        let mut replies = Vec::new();
        let mut matched_len = 0;
        let mut previous_turn = first_turn;
        for &turn in reply_turns {
            // The start of the excerpt, which the excerpts before it have accounted for.
            let mut overlap = String::new();
            if turn > previous_turn {
                let messages = after_opening(previous_turn..previous_turn + 1);
                overlap = self.renderer.render(messages, Ending::Closed).ok()?.text;
            }
            let excerpt = self.answer(after_opening(previous_turn..turn), turn).ok()?;
            let added_prompt = excerpt.prompt().strip_prefix(&overlap)?;
            let added = &excerpt.rendered.text[overlap.len()..];
            if !whole.text[matched_len..].starts_with(added) {
                return None;
            }
            if self.scored[turn] {
                replies.push(matched_len + added_prompt.len()..matched_len + added.len());
            }
            matched_len += added.len();
            previous_turn = turn;
        }
        if matched_len != whole.text.len() {
            return None;
        }
        Some((whole, replies))
    }

    /// Renders `history` followed by the reply of this turn, and finds where that reply starts.
    fn answer(&self, history: Vec<&Json>, turn: usize) -> Result<AnsweredChat> {
        let render_with =
            |reply: &Json| self.renderer.render([&history[..], &[reply]].concat(), Ending::Closed);
        let reply = &self.renderer.messages()[turn];
        let rendered = render_with(reply)?;
        let prompt = match self.renderer.render(history.clone(), Ending::Open) {
            Ok(prompt) => prompt,
            Err(_) if history.is_empty() => {
                return Err(Error::unsupported(
                    "the chat opens with a reply, for which the chat template has no prompt; give it `\"weight\": 0`",
                ));
            }
            Err(error) => return Err(error),
        };
        let mut reply_start = common_prefix_len(&prompt.text, &rendered.text);
        if reply_start == prompt.text.len() {
            return Ok(AnsweredChat { rendered, reply_start });
        }

        // A prompt may open something, such as `<think>`, that a finished turn does not have. The reply then starts
        // where the two texts diverge. Its content might match the prompt by chance, which an empty reply shows.
        let mut empty_reply = reply.clone();
        if let Json::Object(fields) = &mut empty_reply {
            fields.set("content", "".into());
        }
        if let Ok(without_content) = render_with(&empty_reply) {
            reply_start = reply_start.min(common_prefix_len(&without_content.text, &rendered.text));
        }
        let closed_history = self.renderer.render(history.clone(), Ending::Closed)?;
        if reply_start >= common_prefix_len(&closed_history.text, &prompt.text) {
            return Ok(AnsweredChat { rendered, reply_start });
        }

        // The texts diverge within the history, so the reply is moved onto the prompt that generation would give.
        match self.find_after_header(&prompt.text, &rendered.text, reply_start) {
            Some(reply_start) => Ok(splice(prompt, &rendered, reply_start)),
            None => Err(Error::unsupported(format!(
                "the chat template prints what comes before message {} differently once it is answered; use `prompt` \
                 and `completion` strings",
                turn + 1
            ))),
        }
    }

    /// Where the reply starts in a text that diverges from its own prompt at byte `divergence`.
    ///
    /// The assistant's header is taken to be the prompt from its last special token on. The reply follows that header,
    /// which must occur just once after the divergence.
    fn find_after_header(&self, prompt: &str, text: &str, divergence: usize) -> Option<usize> {
        let header = &prompt[self.special_tokens.find(prompt).last()?.start..];
        let mut matches = text[divergence..].match_indices(header);
        let (offset, _) = matches.next()?;
        let reply_start = divergence + offset + header.len();
        if matches.next().is_some() || reply_start >= text.len() {
            return None;
        }
        Some(reply_start)
    }
}

/// `prompt`, followed by `answered` from byte `reply_start` on.
fn splice(prompt: Rendered, answered: &Rendered, reply_start: usize) -> AnsweredChat {
    let prompt_len = prompt.text.len();
    let mut escaped = prompt.escaped;
    for &offset in &answered.escaped {
        if offset >= reply_start {
            escaped.push(offset - reply_start + prompt_len);
        }
    }
    let text = prompt.text + &answered.text[reply_start..];
    let rendered = Rendered { text, escaped, generated: Vec::new() };
    AnsweredChat { rendered, reply_start: prompt_len }
}

/// The length in bytes of the whole characters that two texts start with in common.
fn common_prefix_len(a: &str, b: &str) -> usize {
    let equal_bytes = a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count();
    a.floor_char_boundary(equal_bytes)
}
