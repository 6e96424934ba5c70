//! A chat made ready for its template, or refused if the template would drop part of it.

use std::collections::BTreeSet;

use isobit_core::{Error, Result};
use minijinja::Value;

use super::literal::{self, Rendered, Rewrite};
use super::message::text_parts;
use super::template::Template;
use super::{Chat, KNOWN_FIELDS, Message, jinja, python};
use crate::Model;
use crate::json::{Json, Object};
use crate::text::{StandIns, Tokenizer};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ending {
    /// With the start of the assistant's next turn.
    Open,
    /// With the last message.
    Closed,
    /// The same, noting what the `generation` blocks print.
    Marked,
}

pub(crate) struct Renderer<'a> {
    template: &'a Template,
    tokenizer: &'a Tokenizer,
    chat: &'a Chat,
    /// The messages as the template gets them.
    messages: Vec<Json>,
    stand_ins: StandIns,
}

/// A word to look for in the output, to learn whether the template prints what it replaces.
const PROBE: &str = "qzxprobe";

fn probe(number: usize) -> String {
    format!("{PROBE}{number}x")
}

fn probes_in(text: &str) -> BTreeSet<usize> {
    text.split(PROBE).skip(1).filter_map(|rest| rest.split_once('x')?.0.parse().ok()).collect()
}

/// Fills the fields that templates read a turn's reasoning from, as `transformers` does.
fn for_template(message: &Message, content: Option<Json>) -> Json {
    let mut object = message.to_object(content);
    if let Some(reasoning) = message.reasoning() {
        if object.get("thinking").is_none() {
            object.0.insert(0, ("thinking".into(), reasoning.clone()));
        }
        object.set("reasoning_content", reasoning.clone());
    }
    Json::Object(object)
}

impl<'a> Renderer<'a> {
    /// `ending` is how the whole chat will be rendered.
    pub(crate) fn new(model: &'a Model, chat: &'a Chat, ending: Ending) -> Result<Self> {
        let template = model.templates()?.choose(chat.tools != Json::Null)?;
        let tokenizer = model.tokenizer();
        let messages =
            chat.messages.iter().map(|message| for_template(message, message.given_content()));
        let mut renderer = Self {
            template,
            tokenizer,
            chat,
            messages: messages.collect(),
            stand_ins: StandIns::default(),
        };

        let strings = renderer.strings(&renderer.messages.iter().collect::<Vec<_>>());
        let texts: Vec<&str> =
            strings.iter().map(|(text, _)| *text).chain([&*template.source]).collect();
        renderer.stand_ins = tokenizer.specials.stand_ins(&texts)?;
        renderer.refuse_unread_names()?;
        if !renderer.takes_content_as_given(ending) {
            let as_text =
                |message: &Message| for_template(message, Some(message.content.as_str().into()));
            renderer.messages = chat.messages.iter().map(as_text).collect();
        }
        renderer.refuse_unprinted_tools(ending)?;
        renderer.refuse_unprinted_calls(ending)?;
        Ok(renderer)
    }

    pub(crate) fn messages(&self) -> &[Json] {
        &self.messages
    }

    pub(crate) fn has_generation_blocks(&self) -> Result<bool> {
        self.template.has_generation_blocks()
    }

    /// Renders some of its [messages](Self::messages).
    pub(crate) fn render(&self, messages: Vec<&Json>, ending: Ending) -> Result<Rendered> {
        literal::render(
            &self.tokenizer.specials,
            &self.stand_ins,
            &self.strings(&messages),
            &|rewrite| self.run(&messages, &self.chat.tools, ending, rewrite),
        )
    }

    fn strings<'b>(&'b self, messages: &[&'b Json]) -> Vec<(&'b str, bool)> {
        let variables = self.chat.variables.0.iter().map(|(_, value)| value);
        let others = variables.chain([&self.chat.tools]).map(|json| (json, false));
        let mut strings = Vec::new();
        for (json, is_reply) in
            messages.iter().map(|&message| (message, is_reply(message))).chain(others)
        {
            json.each_string(&mut |text| strings.push((text, is_reply)));
        }
        strings
    }

    fn run(
        &self,
        messages: &[&Json],
        tools: &Json,
        ending: Ending,
        rewrite: &Rewrite<'_>,
    ) -> Result<String> {
        let value = |json: &Json, is_reply| python::value(json, &|text| rewrite(text, is_reply));
        let setting = jinja::Setting {
            now: self.chat.now,
            stand_ins: self.stand_ins.clone(),
            marks_generation: ending == Ending::Marked,
        };
        let mut variables = vec![
            (
                "messages",
                messages.iter().map(|message| value(message, is_reply(message))).collect(),
            ),
            ("tools", value(tools, false)),
            ("documents", Value::from(())),
            ("add_generation_prompt", Value::from(ending == Ending::Open)),
        ];
        variables.extend(
            self.tokenizer.named.iter().map(|(name, token)| (&**name, Value::from(&**token))),
        );
        variables
            .extend(self.chat.variables.0.iter().map(|(name, json)| (&**name, value(json, false))));
        variables.push((jinja::SETTING, Value::from_object(setting)));
        self.template.run(Value::from_pairs(variables))
    }

    fn try_with(&self, messages: &[Json], tools: &Json, ending: Ending) -> Result<String> {
        self.run(&messages.iter().collect::<Vec<_>>(), tools, ending, &|text, _| text.into())
    }

    fn refuse_unread_names(&self) -> Result<()> {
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
    fn takes_content_as_given(&self, ending: Ending) -> bool {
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
        let Ok(as_given) = self.try_with(&as_given, &self.chat.tools, ending) else { return false };
        let as_text = self.try_with(&as_text, &self.chat.tools, ending).unwrap_or_default();
        let prints_brackets = [format!("'text': '{PROBE}"), format!("\"text\": \"{PROBE}")];
        probes_in(&as_given).is_superset(&probes_in(&as_text))
            && !prints_brackets.iter().any(|brackets| as_given.contains(brackets))
    }

    fn refuse_unprinted_tools(&self, ending: Ending) -> Result<()> {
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
    fn refuse_unprinted_calls(&self, ending: Ending) -> Result<()> {
        let has_calls = |message: &Json| message.get("tool_calls").is_some();
        let Some(first) = self.messages.iter().position(has_calls) else { return Ok(()) };
        let whole = self.try_with(&self.messages, &self.chat.tools, ending)?;
        let mut renamed = self.messages.clone();
        let mut without = self.messages.clone();
        // The message that each probe is in.
        let mut owners = Vec::new();
        for (place, (renamed, without)) in renamed.iter_mut().zip(&mut without).enumerate() {
            let (Json::Object(renamed), Json::Object(without)) = (renamed, without) else {
                continue;
            };
            without.take("tool_calls");
            let Some(Json::Array(calls)) = renamed.get_mut("tool_calls") else { continue };
            for name in calls.iter_mut().filter_map(name_of_call) {
                name.push_str(&probe(owners.len()));
                owners.push(place);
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
}

fn is_reply(message: &Json) -> bool {
    message.get("role").and_then(Json::as_str) == Some("assistant")
}

/// A call has its name and arguments under `function`, or at its top.
fn name_of_call(call: &mut Json) -> Option<&mut String> {
    let Json::Object(call) = call else { return None };
    let function: &mut Object = if call.get("function").is_some() {
        let Json::Object(function) = call.get_mut("function")? else { return None };
        function
    } else {
        call
    };
    if let Json::String(name) = function.get_mut("name")? { Some(name) } else { None }
}
