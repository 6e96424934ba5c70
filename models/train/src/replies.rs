//! Where the assistant's replies lie in a rendered chat.
//!
//! A template may mark them with `generation` blocks. Otherwise a reply is what its turn adds to the very prompt that
//! generation would give it.

use std::ops::Range;

use isobit_core::{Error, Result};
use isobit_formats::json::Json;
use isobit_lm::Model;
use isobit_text::Chat;
use isobit_text::SpecialTokens;
use isobit_text::{Ending, Rendered, Renderer};

/// A rendered chat, and the bytes of each reply that is scored.
pub(crate) type Take<'a> = dyn FnMut(&Rendered, &[Range<usize>]) -> Result<()> + 'a;

/// Up to this many replies, rendering all that comes before each costs little.
const FEW: usize = 4;

/// Gives `take` the chat once, or once for each stretch of turns if the template rewrites earlier ones.
pub(crate) fn find(model: &Model, chat: &Chat, scored: &[bool], take: &mut Take<'_>) -> Result<()> {
    let renderer = Renderer::new(model.templates()?, model.tokenizer(), chat, Ending::Closed)?;
    let matters = |place: usize| scored[place] || chat.messages[place].role != "assistant";
    renderer.refuse_unprinted_text(&matters, Ending::Closed)?;
    let finder = Finder { renderer, specials: model.tokenizer().special_tokens(), scored };
    let turns: Vec<usize> =
        (0..scored.len()).filter(|&turn| chat.messages[turn].role == "assistant").collect();
    if finder.renderer.has_generation_blocks()? {
        return finder.by_blocks(&turns, take);
    }
    // A greeting that opens a chat has no prompt, but need not have one unless it is scored.
    let turns: Vec<usize> = turns.into_iter().filter(|&turn| turn > 0 || scored[turn]).collect();
    match finder.by_neighbours(&turns) {
        Some((whole, replies)) => take(&whole, &replies),
        None => finder.by_prefixes(&turns, take),
    }
}

struct Finder<'a> {
    renderer: Renderer<'a>,
    specials: &'a SpecialTokens,
    scored: &'a [bool],
}

impl Finder<'_> {
    fn messages(&self, range: Range<usize>) -> Vec<&Json> {
        self.renderer.messages()[range].iter().collect()
    }

    fn by_blocks(&self, turns: &[usize], take: &mut Take<'_>) -> Result<()> {
        let whole = self.renderer.render(self.messages(0..self.scored.len()), Ending::Marked)?;
        let mut replies = whole.generated.clone();
        if turns.iter().any(|&turn| !self.scored[turn]) {
            if replies.len() != turns.len() {
                return Err(Error::unsupported(
                    "the chat template's `generation` blocks are not one for each reply, so all replies must be scored",
                ));
            }
            let mut is_scored = turns.iter().map(|&turn| self.scored[turn]);
            replies.retain(|_| is_scored.next() == Some(true));
        }
        take(&whole, &replies)
    }

    /// Renders all that comes before each reply, which takes time in the square of the chat's length.
    fn by_prefixes(&self, turns: &[usize], take: &mut Take<'_>) -> Result<()> {
        let mut so_far: Option<Rendered> = None;
        let mut replies = Vec::new();
        for &turn in turns {
            if !self.scored[turn] && replies.is_empty() {
                continue;
            }
            let (whole, start) = self.reply(self.messages(0..turn), turn)?;
            if let Some(earlier) =
                so_far.filter(|earlier| !whole.text[..start].starts_with(&earlier.text))
            {
                take(&earlier, &std::mem::take(&mut replies))?;
            }
            if self.scored[turn] {
                replies.push(start..whole.text.len());
            }
            so_far = Some(whole);
        }
        so_far.map_or(Ok(()), |whole| take(&whole, &replies))
    }

    /// Finds each reply of a long chat from only the chat's opening and the turns since the last reply. Gives nothing
    /// unless what they add joins up to the whole chat.
    fn by_neighbours(&self, turns: &[usize]) -> Option<(Rendered, Vec<Range<usize>>)> {
        if turns.len() <= FEW {
            return None;
        }
        let whole = self
            .renderer
            .render(self.messages(0..turns[turns.len() - 1] + 1), Ending::Closed)
            .ok()?;
        let opening = self.messages(0..turns[0]);
        let mut replies = Vec::new();
        let mut done = 0;
        let mut last = turns[0];
        for &turn in turns {
            let mut known = String::new();
            if turn > last {
                let earlier = [&opening[..], &self.messages(last..last + 1)].concat();
                known = self.renderer.render(earlier, Ending::Closed).ok()?.text;
            }
            let (near, start) =
                self.reply([&opening[..], &self.messages(last..turn)].concat(), turn).ok()?;
            let lead = near.text[..start].strip_prefix(&known)?;
            let added = &near.text[known.len()..];
            if !whole.text[done..].starts_with(added) {
                return None;
            }
            if self.scored[turn] {
                replies.push(done + lead.len()..done + added.len());
            }
            done += added.len();
            last = turn;
        }
        (done == whole.text.len()).then_some((whole, replies))
    }

    /// The chat of `before` and one more turn, and where that turn's reply starts.
    fn reply(&self, before: Vec<&Json>, turn: usize) -> Result<(Rendered, usize)> {
        let with =
            |last: &Json| self.renderer.render([&before[..], &[last]].concat(), Ending::Closed);
        let message = &self.renderer.messages()[turn];
        let mut whole = with(message)?;
        let prompt = match self.renderer.render(before.clone(), Ending::Open) {
            Err(_) if before.is_empty() => {
                return Err(Error::unsupported(
                    "the chat opens with a reply, for which the chat template has no prompt; give it `\"weight\": 0`",
                ));
            }
            prompt => prompt?,
        };
        let mut start = shared_len(&prompt.text, &whole.text);
        if start < prompt.text.len() {
            // A prompt may open something, such as `<think>`, that a finished turn does not have. The reply then
            // starts where the two part, though not inside content that happens to start alike.
            let mut emptied = message.clone();
            if let Json::Object(fields) = &mut emptied {
                fields.set("content", "".into());
            }
            if let Ok(emptied) = with(&emptied) {
                start = start.min(shared_len(&emptied.text, &whole.text));
            }
            let history = self.renderer.render(before.clone(), Ending::Closed)?.text;
            if start < shared_len(&history, &prompt.text) {
                let reply = self.after_header(&prompt.text, &whole.text, start).ok_or_else(|| {
                    Error::unsupported(format!(
                        "the chat template prints what comes before message {} differently once it is answered; \
                         use `prompt` and `completion` strings",
                        turn + 1
                    ))
                })?;
                start = prompt.text.len();
                let escaped =
                    whole.escaped.iter().filter(|&&at| at >= reply).map(|at| at - reply + start);
                whole = Rendered {
                    escaped: prompt.escaped.into_iter().chain(escaped).collect(),
                    text: prompt.text + &whole.text[reply..],
                    generated: Vec::new(),
                };
            }
        }
        Ok((whole, start))
    }

    /// Where the reply starts in a chat that parts from its own prompt early, at `parting`. It follows what the prompt
    /// ends with from its last special token on, if the rest of the chat has that just once.
    fn after_header(&self, prompt: &str, whole: &str, parting: usize) -> Option<usize> {
        let header = &prompt[self.specials.find(prompt).last()?.start..];
        let mut found = whole[parting..].match_indices(header);
        let (at, _) = found.next()?;
        let start = parting + at + header.len();
        (found.next().is_none() && start < whole.len()).then_some(start)
    }
}

/// The length of the start that two texts share.
fn shared_len(a: &str, b: &str) -> usize {
    a.floor_char_boundary(a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count())
}
