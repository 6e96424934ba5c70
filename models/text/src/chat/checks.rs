//! Finding which forms a template expects, and which parts of a chat it would silently drop.
//!
//! Templates declare nothing, so the checks are trial runs. Most put a **sentinel**, a numbered nonsense word, into
//! each piece of text in question, and look for it in the output.

use std::collections::BTreeSet;

use isobit_core::{Error, Result};
use isobit_formats::json::{Json, Object};

use super::message::{
    KNOWN_FIELDS, REASONING_FIELDS, called_functions, string_arguments, text_parts,
};
use super::renderer::{Ending, Renderer};

const SENTINEL_PREFIX: &str = "qzxprobe";

fn sentinel(number: usize) -> String {
    format!("{SENTINEL_PREFIX}{number}x")
}

/// The numbers of the sentinels in a template's output.
fn sentinels_in(output: &str) -> BTreeSet<usize> {
    let after_prefixes = output.split(SENTINEL_PREFIX).skip(1);
    after_prefixes.filter_map(|rest| rest.split_once('x')?.0.parse().ok()).collect()
}

/// A piece of a message's text that has been given a sentinel.
struct MarkedText {
    /// The message's index.
    message: usize,
    /// What an error calls the piece.
    name: &'static str,
}

impl Renderer<'_> {
    /// Runs the template on other messages, with the chat's tools.
    fn trial(&self, messages: &[Json], ending: Ending) -> Result<String> {
        self.trial_with_tools(messages, &self.chat.tools, ending)
    }

    fn trial_with_tools(&self, messages: &[Json], tools: &Json, ending: Ending) -> Result<String> {
        let messages: Vec<&Json> = messages.iter().collect();
        self.run(&messages, tools, ending, &|text, _| text.into())
    }

    /// Refuses a variable, or a message's field beyond the standard ones, whose name is not in the template's source.
    pub(super) fn refuse_unread_names(&self) -> Result<()> {
        let is_unread =
            |name: &str, value: &Json| !value.is_blank() && !self.template.mentions(name);
        for (name, value) in &self.chat.variables.0 {
            if is_unread(name, value) {
                return Err(Error::unsupported(format!(
                    "the chat template does not read `{name}`; take it out of `chat_template_kwargs`"
                )));
            }
        }
        for (number, message) in (1usize..).zip(&self.chat.messages) {
            for (name, value) in &message.fields.0 {
                if !KNOWN_FIELDS.contains(&name.as_str()) && is_unread(name, value) {
                    return Err(Error::unsupported(format!(
                        "message {number} has `{name}`, which the chat template does not read"
                    )));
                }
            }
        }
        Ok(())
    }

    /// Whether the template copes with a `content` that is absent or a list of parts. Most know only strings: given a
    /// list, they fail, drop it, or print it as Python would.
    pub(super) fn accepts_content_as_given(&self, ending: Ending) -> bool {
        let messages = &self.chat.messages;
        if messages.iter().all(|message| message.parts().is_none() && !message.lacks_content()) {
            return true;
        }
        // Each part is replaced by a sentinel. One copy of the chat keeps its forms, and the other has only strings.
        let mut sentinels = (0..).map(sentinel);
        let mut as_given = Vec::new();
        let mut as_strings = Vec::new();
        for message in messages {
            if let Some(parts) = message.parts() {
                let parts: Vec<String> = sentinels.by_ref().take(parts.len()).collect();
                as_given.push(message.for_template(Some(text_parts(&parts))));
                as_strings.push(message.for_template(Some(Json::String(parts.concat()))));
            } else {
                as_given.push(message.for_template(message.content_as_given()));
                as_strings.push(message.for_template(Some(message.content.as_str().into())));
            }
        }
        let Ok(output) = self.trial_with_any_arguments(as_given, ending) else { return false };
        let expected = self.trial_with_any_arguments(as_strings, ending).unwrap_or_default();
        let prints_list = output.contains(&format!("'text': '{SENTINEL_PREFIX}"))
            || output.contains(&format!("\"text\": \"{SENTINEL_PREFIX}"));
        sentinels_in(&output).is_superset(&sentinels_in(&expected)) && !prints_list
    }

    /// A trial before the form of tool arguments is settled. If it fails, it is repeated with objects for strings.
    fn trial_with_any_arguments(&self, mut messages: Vec<Json>, ending: Ending) -> Result<String> {
        if let Ok(output) = self.trial(&messages, ending) {
            return Ok(output);
        }
        for arguments in messages.iter_mut().flat_map(string_arguments) {
            *arguments = Json::Object(Object::default());
        }
        self.trial(&messages, ending)
    }

    /// Whether the template prints a call's `arguments` as they are if they are a string of JSON, as in OpenAI's API.
    /// Most templates expect an object, and would quote such a string again or drop it.
    pub(super) fn accepts_arguments_as_given(&self, ending: Ending) -> bool {
        let marked_arguments = format!(r#"{{"{SENTINEL_PREFIX}": 1}}"#);
        let mut messages = self.messages.clone();
        let mut has_strings = false;
        for arguments in messages.iter_mut().flat_map(string_arguments) {
            *arguments = marked_arguments.as_str().into();
            has_strings = true;
        }
        if !has_strings {
            return true;
        }
        self.trial(&messages, ending).is_ok_and(|output| output.contains(&marked_arguments))
    }

    /// Refuses tools that make no difference to the output.
    pub(super) fn refuse_unprinted_tools(&self, ending: Ending) -> Result<()> {
        if self.chat.tools.is_blank() {
            return Ok(());
        }
        let with_tools = self.trial(&self.messages, ending)?;
        let without_tools = self.trial_with_tools(&self.messages, &Json::Null, ending);
        if without_tools == Ok(with_tools) {
            return Err(Error::unsupported(
                "the chat template does not print `tools`; describe them in a message, or use a model that has tool use",
            ));
        }
        Ok(())
    }

    /// Refuses tool calls that the template drops. Some templates print no call, some only a turn's first, and some
    /// only those of a turn with no text.
    pub(super) fn refuse_unprinted_calls(&self, ending: Ending) -> Result<()> {
        let has_calls = |message: &Json| message.get("tool_calls").is_some();
        let Some(first_caller) = self.messages.iter().position(has_calls) else { return Ok(()) };
        let output = self.trial(&self.messages, ending)?;

        // Each function's name gets a sentinel. `callers` holds the index of its message.
        let mut marked = self.messages.clone();
        let mut callers = Vec::new();
        for (index, message) in marked.iter_mut().enumerate() {
            for function in called_functions(message) {
                if let Some(Json::String(name)) = function.get_mut("name") {
                    name.push_str(&sentinel(callers.len()));
                    callers.push(index);
                }
            }
        }
        let printed = sentinels_in(&self.trial(&marked, ending).unwrap_or_default());

        let dropped = |which: &str, index: usize| {
            Error::unsupported(format!(
                "the chat template does not print {which} `tool_calls` of message {}; write them in its `content`, \
                 or use a model whose template does",
                index + 1
            ))
        };
        if printed.is_empty() {
            // A template may print a call without its name, or refuse a name that it does not know. So the test is
            // whether the calls make any difference.
            let mut without_calls = self.messages.clone();
            for message in &mut without_calls {
                if let Json::Object(fields) = message {
                    fields.take("tool_calls");
                }
            }
            if self.trial(&without_calls, ending) == Ok(output) {
                return Err(dropped("the", first_caller));
            }
        } else if let Some(call) = (0..callers.len()).find(|call| !printed.contains(call)) {
            return Err(dropped("all the", callers[call]));
        }
        Ok(())
    }

    /// Refuses the chat if the template drops the content or the reasoning of a message whose index `matters`.
    ///
    /// Templates drop parts of earlier replies on purpose, so a reply need only be printed while it is the last.
    pub fn refuse_unprinted_text(
        &self,
        matters: &dyn Fn(usize) -> bool,
        ending: Ending,
    ) -> Result<()> {
        let mut messages = self.messages.clone();
        let mut marked = Vec::new();
        for (index, message) in messages.iter_mut().enumerate() {
            if matters(index)
                && let Json::Object(fields) = message
            {
                mark_texts(fields, self.is_reply(index), &mut |name| {
                    marked.push(MarkedText { message: index, name });
                    sentinel(marked.len() - 1)
                });
            }
        }
        if marked.is_empty() {
            return Ok(());
        }
        // If the template fails, the real run will report why.
        let Ok(output) = self.trial(&messages, ending) else { return Ok(()) };

        let mut printed = sentinels_in(&output);
        for (number, text) in marked.iter().enumerate() {
            if !printed.contains(&number)
                && let Some(output) = self.trial_of_prefix(&messages, text.message, ending)
            {
                printed.extend(sentinels_in(&output));
            }
            if !printed.contains(&number) {
                return Err(Error::unsupported(format!(
                    "the chat template does not print the {} of message {}, whose role is `{}`; \
                     take that out, or give it in a form that the template prints",
                    text.name,
                    text.message + 1,
                    self.chat.messages[text.message].role
                )));
            }
        }
        Ok(())
    }

    /// Runs the template on the start of the chat, where it may print the message at `index` that it drops from the
    /// whole.
    fn trial_of_prefix(&self, messages: &[Json], index: usize, ending: Ending) -> Option<String> {
        if self.is_reply(index) {
            return self.trial(&messages[..=index], Ending::Closed).ok();
        }
        if ending == Ending::Open {
            return None;
        }
        // Some templates print a system message only in a prompt, so try the prompt for the last reply.
        let last_reply = (0..messages.len()).rfind(|&index| self.is_reply(index))?;
        self.trial(&messages[..last_reply], Ending::Open).ok()
    }

    fn is_reply(&self, index: usize) -> bool {
        self.chat.messages[index].role == "assistant"
    }
}

/// Ends a message's content with a sentinel, and in a reply also the reasoning, whether that is a `<think>` block or a
/// field. `new_sentinel` is told what the marked text is called.
fn mark_texts(
    fields: &mut Object,
    is_reply: bool,
    new_sentinel: &mut dyn FnMut(&'static str) -> String,
) {
    if let Some(content) = fields.get_mut("content").and_then(last_text) {
        if is_reply
            && let Some(end) = content.find("</think>")
            && !content[..end].replace("<think>", "").trim().is_empty()
        {
            content.insert_str(end, &new_sentinel("`<think>` block"));
        }
        content.push_str(&new_sentinel("`content`"));
    }
    if is_reply && let Some(reasoning) = fields.get_mut("reasoning_content").and_then(last_text) {
        let marked = format!("{reasoning}{}", new_sentinel("`reasoning_content`"));
        for name in REASONING_FIELDS {
            if let Some(field) = fields.get_mut(name) {
                *field = marked.as_str().into();
            }
        }
    }
}

/// A string that is not blank, or the last such text in a list of parts.
fn last_text(json: &mut Json) -> Option<&mut String> {
    match json {
        Json::String(text) if !text.trim().is_empty() => Some(text),
        Json::Array(parts) => parts.iter_mut().rev().find_map(last_text),
        Json::Object(part) => last_text(part.get_mut("text")?),
        _ => None,
    }
}
