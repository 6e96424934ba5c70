//! Finding out what a template prints, by running it on a chat with marks in it.

use std::collections::BTreeSet;

use isobit_core::{Error, Result};
use isobit_formats::json::{Json, Object};

use super::KNOWN_FIELDS;
use super::message::{REASONING_FIELDS, text_parts};
use super::renderer::{Ending, Renderer, for_template};

/// A word to look for in the output, to learn whether the template prints the text that has it.
const PROBE: &str = "qzxprobe";

fn probe(number: usize) -> String {
    format!("{PROBE}{number}x")
}

fn probes_in(text: &str) -> BTreeSet<usize> {
    text.split(PROBE).skip(1).filter_map(|rest| rest.split_once('x')?.0.parse().ok()).collect()
}

impl Renderer<'_> {
    fn try_with(&self, messages: &[Json], tools: &Json, ending: Ending) -> Result<String> {
        self.run(&messages.iter().collect::<Vec<_>>(), tools, ending, &|text, _| text.into())
    }

    pub(super) fn refuse_unread_names(&self) -> Result<()> {
        let is_unread =
            |(name, value): &&(String, Json)| !value.is_blank() && !self.template.mentions(name);
        if let Some((name, _)) = self.chat.variables.0.iter().find(is_unread) {
            return Err(Error::unsupported(format!(
                "the chat template does not read `{name}`; take it out of `chat_template_kwargs`"
            )));
        }
        for (message, number) in self.chat.messages.iter().zip(1usize..) {
            let mut others =
                message.fields.0.iter().filter(|(name, _)| !KNOWN_FIELDS.contains(&&**name));
            if let Some((name, _)) = others.find(is_unread) {
                return Err(Error::unsupported(format!(
                    "message {number} has `{name}`, which the chat template does not read"
                )));
            }
        }
        Ok(())
    }

    /// Most templates know only strings. Given a list of parts, they fail, drop it or print its brackets.
    pub(super) fn takes_content_as_given(&self, ending: Ending) -> bool {
        let given = &self.chat.messages;
        if given.iter().all(|message| message.parts().is_none() && !message.lacks_content()) {
            return true;
        }
        let mut probes = (0..).map(probe);
        let mut as_given = Vec::new();
        let mut as_text = Vec::new();
        for message in given {
            let parts =
                message.parts().map(|parts| probes.by_ref().take(parts.len()).collect::<Vec<_>>());
            let text =
                parts.as_ref().map_or_else(|| message.content.clone(), |parts| parts.concat());
            as_given.push(for_template(
                message,
                parts.as_deref().map(text_parts).or(message.given_content()),
            ));
            as_text.push(for_template(message, Some(Json::String(text))));
        }
        // Whether arguments may be strings is settled later, so here they take whichever form the template runs with.
        let run = |mut messages: Vec<Json>| {
            self.try_with(&messages, &self.chat.tools, ending).or_else(|_| {
                let arguments = messages.iter_mut().flat_map(string_arguments);
                arguments.for_each(|arguments| *arguments = Json::Object(Object::default()));
                self.try_with(&messages, &self.chat.tools, ending)
            })
        };
        let Ok(as_given) = run(as_given) else { return false };
        let as_text = run(as_text).unwrap_or_default();
        let prints_brackets = [format!("'text': '{PROBE}"), format!("\"text\": \"{PROBE}")];
        probes_in(&as_given).is_superset(&probes_in(&as_text))
            && !prints_brackets.iter().any(|brackets| as_given.contains(brackets))
    }

    pub(super) fn refuse_unprinted_tools(&self, ending: Ending) -> Result<()> {
        if self.chat.tools.is_blank() {
            return Ok(());
        }
        let with = self.try_with(&self.messages, &self.chat.tools, ending)?;
        if self.try_with(&self.messages, &Json::Null, ending) == Ok(with) {
            return Err(Error::unsupported(
                "the chat template does not print `tools`; describe them in a message, or use a model that has tool use",
            ));
        }
        Ok(())
    }

    /// Some templates print no call, and some only a turn's first, or only those of a turn with no text.
    pub(super) fn refuse_unprinted_calls(&self, ending: Ending) -> Result<()> {
        let has_calls = |message: &Json| message.get("tool_calls").is_some();
        let Some(first) = self.messages.iter().position(has_calls) else { return Ok(()) };
        let whole = self.try_with(&self.messages, &self.chat.tools, ending)?;
        let mut renamed = self.messages.clone();
        let mut without = self.messages.clone();
        // The message that each probe is in.
        let mut owners = Vec::new();
        for (place, (renamed, without)) in renamed.iter_mut().zip(&mut without).enumerate() {
            if let Json::Object(fields) = without {
                fields.take("tool_calls");
            }
            for function in functions(renamed) {
                if let Some(Json::String(name)) = function.get_mut("name") {
                    name.push_str(&probe(owners.len()));
                    owners.push(place);
                }
            }
        }
        let printed =
            probes_in(&self.try_with(&renamed, &self.chat.tools, ending).unwrap_or_default());
        let dropped = if printed.is_empty() {
            (self.try_with(&without, &self.chat.tools, ending) == Ok(whole)).then_some(first)
        } else {
            (0..owners.len()).find(|call| !printed.contains(call)).map(|call| owners[call])
        };
        match dropped {
            Some(place) => Err(Error::unsupported(format!(
                "the chat template does not print {}the `tool_calls` of message {}; write them in its `content`, \
                 or use a model whose template does",
                if printed.is_empty() { "" } else { "all " },
                place + 1
            ))),
            None => Ok(()),
        }
    }

    /// OpenAI's API has a call's arguments as a string of JSON. Most templates expect an object, and would quote
    /// such a string again or drop it.
    pub(super) fn takes_arguments_as_given(&self, ending: Ending) -> bool {
        let marked = format!(r#"{{"{PROBE}": 1}}"#);
        let mut probed = self.messages.clone();
        let mut has_strings = false;
        for arguments in probed.iter_mut().flat_map(string_arguments) {
            *arguments = marked.as_str().into();
            has_strings = true;
        }
        !has_strings
            || self
                .try_with(&probed, &self.chat.tools, ending)
                .is_ok_and(|text| text.contains(&marked))
    }

    /// An error if the template drops the text of a message that `matters`, or the reasoning of such a reply.
    ///
    /// Templates drop parts of earlier replies on purpose, so a reply need only be printed while it is the last.
    pub fn refuse_unprinted_text(
        &self,
        matters: &dyn Fn(usize) -> bool,
        ending: Ending,
    ) -> Result<()> {
        // The message that each probe is in, and the name of its text.
        let mut owners: Vec<(usize, &str)> = Vec::new();
        let mut probed = self.messages.clone();
        for (place, message) in probed.iter_mut().enumerate().filter(|(place, _)| matters(*place)) {
            let Json::Object(fields) = message else { continue };
            let mut next = |name| {
                owners.push((place, name));
                probe(owners.len() - 1)
            };
            let is_reply = self.chat.messages[place].role == "assistant";
            if let Some(text) = fields.get_mut("content").and_then(last_text) {
                let end = text.find("</think>").filter(|&end| {
                    is_reply && !text[..end].replace("<think>", "").trim().is_empty()
                });
                if let Some(end) = end {
                    text.insert_str(end, &next("`<think>` block"));
                }
                *text += &next("`content`");
            }
            if is_reply
                && let Some(reasoning) = fields.get_mut("reasoning_content").and_then(last_text)
            {
                let marked = Json::String(format!("{reasoning}{}", next("`reasoning_content`")));
                for name in REASONING_FIELDS {
                    fields.get_mut(name).into_iter().for_each(|field| *field = marked.clone());
                }
            }
        }
        if owners.is_empty() {
            return Ok(());
        }
        let printed = |len: usize, ending| {
            self.try_with(&probed[..len], &self.chat.tools, ending).map(|text| probes_in(&text))
        };
        let Ok(mut found) = printed(probed.len(), ending) else { return Ok(()) };
        for (number, &(place, name)) in owners.iter().enumerate() {
            let role = &self.chat.messages[place].role;
            if !found.contains(&number) {
                // Some templates print a system message only in a prompt.
                let last_reply =
                    self.chat.messages.iter().rposition(|message| message.role == "assistant");
                let shorter = match last_reply {
                    _ if role == "assistant" => printed(place + 1, Ending::Closed),
                    Some(last) if ending != Ending::Open => printed(last, Ending::Open),
                    _ => Ok(BTreeSet::new()),
                };
                found.extend(shorter.unwrap_or_default());
            }
            if !found.contains(&number) {
                return Err(Error::unsupported(format!(
                    "the chat template does not print the {name} of message {}, whose role is `{role}`; \
                     take that out, or give it in a form that the template prints",
                    place + 1
                )));
            }
        }
        Ok(())
    }
}

/// A string that is not blank, or the last such text of a list of parts.
fn last_text(json: &mut Json) -> Option<&mut String> {
    match json {
        Json::String(text) => Some(text).filter(|text| !text.trim().is_empty()),
        Json::Array(parts) => parts.iter_mut().rev().find_map(last_text),
        Json::Object(part) => last_text(part.get_mut("text")?),
        _ => None,
    }
}

/// The part of each of a message's calls that has its name and arguments: its `function`, or the call itself.
fn functions(message: &mut Json) -> impl Iterator<Item = &mut Object> {
    let calls = message.get_mut("tool_calls").and_then(Json::as_list_mut).into_iter().flatten();
    calls.filter_map(|call| {
        let function =
            if call.get("function").is_some() { call.get_mut("function")? } else { call };
        if let Json::Object(function) = function { Some(function) } else { None }
    })
}

/// Those of a message's calls' arguments that are strings.
pub(super) fn string_arguments(message: &mut Json) -> impl Iterator<Item = &mut Json> {
    functions(message)
        .filter_map(|function| function.get_mut("arguments"))
        .filter(|json| json.as_str().is_some())
}
