//! What the verdict says of a generation that holds.
//!
//! A forger who recomputes the input's hash can still choose the settings, and with them where the answer ends. So the
//! whole input is shown, and any end but the model's own is a caveat.

use isobit_core::Result;
use isobit_lm::{Activations, Completion, Model, Stop};

use super::GenerationRecord;
use crate::escape::{clip, to_json};
use crate::scope::Scope;

/// The most characters that are shown of a field of the request. The prompt, which the context limits, is shown whole.
const MAX_REQUEST_CHARS: usize = 2000;

impl GenerationRecord {
    /// `note` is the chat template's, and `completion` is the replay's.
    pub(crate) fn describe(
        &self,
        completion: &Completion,
        note: Option<String>,
        scope: &mut Scope,
    ) -> Result<()> {
        let model = completion.model();
        self.describe_request(model, note, scope);

        self.describe_prompt(model, scope)?;
        scope.row("settings", to_json(&self.settings));
        scope.field("settings", &self.settings);
        if self.activations() == Activations::Int8 {
            scope.row(
                "activations",
                "int8: the inputs of the quantised matrices were rounded to 8 bits",
            );
        }
        scope.field("activations", self.activations());
        scope.row("answer", to_json(&self.text));
        // The text leaves out special tokens, and only the last token is shown with the ending.
        let before_last = &self.tokens[..self.tokens.len() - 1];
        if model.tokenizer().spell(before_last)? != model.tokenizer().decode(before_last)? {
            scope.row(
                "answer",
                format!(
                    "with its special tokens: {}",
                    to_json(&model.tokenizer().spell(&self.tokens)?)
                ),
            );
        }
        scope.field("text", &self.text);
        scope.field("tokens", &self.tokens);
        self.describe_ending(completion, scope)?;
        scope.steps(1, self.tokens.len(), self.tokens.len());
        if self.settings.adjustments.as_ref().is_some_and(|set| set.changes_logits()) {
            scope.caveat("its biases or penalties changed the logits before each token was chosen");
        }
        if self.settings.json_schema.is_some() {
            scope.caveat("its JSON schema limited the tokens that could be chosen");
        }
        if self.settings.temperature > 0.0 {
            scope.omit("seed", "whether other seeds were tried until the sampler drew this answer");
            if self.settings.stream != 0 {
                scope.caveat(format!(
                    "it was drawn from `stream` {} of its seed, which a request calls `choice`",
                    self.settings.stream
                ));
            }
        }
        Ok(())
    }

    fn describe_prompt(&self, model: &Model, scope: &mut Scope) -> Result<()> {
        let tokenizer = model.tokenizer();
        let ids = &self.prompt_tokens;
        let text = match &self.prompt {
            Some(text) => text.clone(),
            None => tokenizer.spell(ids)?,
        };
        let usual = as_usually_read(model, &text, ids)?;
        let has_usual_tokens = usual.is_some();
        let prompt = usual.unwrap_or(text);
        // A letter of another alphabet can look like one of ours.
        let mut size = format!("{} tokens", ids.len());
        let others = prompt.chars().filter(|c| !c.is_ascii()).count();
        if others > 0 {
            size += &format!(" (of its characters, {others} not ASCII)");
        }
        scope.row("prompt", format!("{size}: {}", to_json(&prompt)));

        if !has_usual_tokens {
            let mut pieces = Vec::new();
            for &id in ids {
                pieces.push(format!("{id} {}", to_json(&tokenizer.spell(&[id])?)));
            }
            scope.row("prompt tokens", pieces.join(", "));
            scope.omit(
                "tokens",
                "that the model read the prompt as you would: a word is split in another way, a start token is \
                 doubled, or what looks like a special token is plain text. Other tokens can give another answer",
            );
            scope.caveat("the prompt's tokens are not the usual ones for its text");
        }
        scope.field("prompt", prompt);
        scope.field("prompt_tokens", ids);
        Ok(())
    }

    fn describe_request(&self, model: &Model, note: Option<String>, scope: &mut Scope) {
        scope.field("request", &self.request);
        let Some(request) = &self.request else {
            let source =
                if self.prompt.is_some() { "text and ids" } else { "ids, which are decoded above" };
            let detail = format!(
                "which messages, tools or template the prompt was made from: the receipt has only its {source}"
            );
            scope.omit("request", detail);
            return;
        };
        for (name, text) in request.texts() {
            let Some(text) = text else { continue };
            let text = clip(text, MAX_REQUEST_CHARS);
            // The other fields are JSON already.
            let json = if name == "prompt" { to_json(&text) } else { text.into() };
            scope.row("request", format!("{name}: {json}"));
        }
        if request.raw {
            scope.row("request", "raw: true");
        }
        if request.continue_final_message {
            scope.row("request", "continue_final_message: true");
            scope.caveat("the answer goes on from a start that the request gave it");
        }
        let Some(note) = note else { return };
        // Without a template, the note only says so.
        if model.has_chat_template() {
            scope.omit("request", format!("the model did not read all of it: {note}"));
            scope.caveat("the chat template left out a message of the request");
        } else {
            scope.row("request", note);
        }
    }

    fn describe_ending(&self, completion: &Completion, scope: &mut Scope) -> Result<()> {
        let model = completion.model();
        let own_stops = model.stop_tokens();
        let last_index = self.tokens.len() - 1;
        let last = self.tokens[last_index];
        let last_token = format!("token {last} {}", to_json(&model.tokenizer().spell(&[last])?));
        let ends_with_own_stop =
            own_stops.contains(&last) && completion.stop() != Some(Stop::StopString);
        let reason = match completion.stop() {
            _ if ends_with_own_stop => format!("the model ended the answer, with {last_token}"),
            Some(Stop::StopToken) => {
                format!("the answer was cut short at {last_token}, which `stop_tokens` adds")
            }
            Some(Stop::StopString) => {
                "the answer was cut short at one of its `stop_strings`".into()
            }
            Some(Stop::SchemaComplete) => "the answer ends where its schema does".into(),
            Some(Stop::MaxTokens) => "the answer was cut short by `max_tokens`".into(),
            Some(Stop::ContextFull) => "the answer was cut short by its `context`".into(),
            _ => "it is unfinished: the model would have gone on".into(),
        };
        scope.row("stop", format!("{}: {reason}", self.stop));
        scope.field("stop", &self.stop);
        if !ends_with_own_stop && completion.stop() != Some(Stop::SchemaComplete) {
            scope.caveat(reason);
        }

        let earlier_end = self.tokens[..last_index].iter().position(|id| own_stops.contains(id));
        if let Some(index) = earlier_end {
            scope.caveat(format!(
                "the answer goes on past the model's own end, at step {}",
                index + 1
            ));
        }
        scope.field("ended_by_model", ends_with_own_stop && earlier_end.is_none());
        Ok(())
    }
}

/// If `ids` are what the tokenizer makes of `text`, that text with any start and end tokens which the tokenizer added.
///
/// Many other lists of ids spell the same text, and a forger could try them until the answer suits.
fn as_usually_read(model: &Model, text: &str, ids: &[u32]) -> Result<Option<String>> {
    let tokenizer = model.tokenizer();
    let bare = tokenizer.encode(text)?;
    if ids == bare {
        return Ok(Some(text.into()));
    }
    if bare.is_empty() || ids != model.encode(text)? {
        return Ok(None);
    }
    let Some(start) = ids.windows(bare.len()).position(|window| window == bare) else {
        return Ok(None);
    };
    let prefix = &ids[..start];
    let suffix = &ids[start + bare.len()..];
    // A chat's text spells its own start token, and should not be given another.
    if prefix.last() == bare.first() {
        return Ok(None);
    }
    Ok(Some(format!("{}{text}{}", tokenizer.spell(prefix)?, tokenizer.spell(suffix)?)))
}
