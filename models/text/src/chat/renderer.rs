//! A chat made ready for its template, or refused if the template would drop part of it.

use isobit_core::Result;
use isobit_formats::json::Json;
use minijinja::Value;

use super::literal::{self, Rendered, Rewrite};
use super::probes::string_arguments;
use super::template::{Template, Templates};
use super::{Chat, Message, jinja, python};
use crate::tokenizer::{StandIns, Tokenizer};

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    /// With the start of the assistant's next turn.
    Open,
    /// With the last message.
    Closed,
    /// The same, noting what the `generation` blocks print.
    Marked,
}

pub struct Renderer<'a> {
    pub(super) template: &'a Template,
    tokenizer: &'a Tokenizer,
    pub(super) chat: &'a Chat,
    /// The messages as the template gets them.
    pub(super) messages: Vec<Json>,
    stand_ins: StandIns,
}

/// Fills the fields that templates read a turn's reasoning from, as `transformers` does.
pub(super) fn for_template(message: &Message, content: Option<Json>) -> Json {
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
    pub fn new(
        templates: &'a Templates,
        tokenizer: &'a Tokenizer,
        chat: &'a Chat,
        ending: Ending,
    ) -> Result<Self> {
        let template = templates.choose(chat.tools != Json::Null)?;
        let messages =
            chat.messages.iter().map(|message| for_template(message, message.given_content()));
        let mut renderer = Self {
            template,
            tokenizer,
            chat,
            messages: messages.collect(),
            stand_ins: StandIns::default(),
        };

        renderer.refuse_unread_names()?;
        renderer.choose_stand_ins()?;
        if !renderer.takes_content_as_given(ending) {
            let as_text =
                |message: &Message| for_template(message, Some(message.content.as_str().into()));
            renderer.messages = chat.messages.iter().map(as_text).collect();
        }
        if !renderer.takes_arguments_as_given(ending) {
            for arguments in renderer.messages.iter_mut().flat_map(string_arguments) {
                let text = arguments.as_str().filter(|text| !text.is_empty()).unwrap_or("{}");
                *arguments = Json::parse(text)
                    .map_err(|error| error.about("the `arguments` of a tool call"))?;
            }
            renderer.choose_stand_ins()?;
        }
        renderer.refuse_unprinted_tools(ending)?;
        renderer.refuse_unprinted_calls(ending)?;
        Ok(renderer)
    }

    fn choose_stand_ins(&mut self) -> Result<()> {
        let strings = self.strings(&self.messages.iter().collect::<Vec<_>>());
        let texts: Vec<&str> =
            strings.iter().map(|(text, _)| *text).chain([&*self.template.source]).collect();
        self.stand_ins = self.tokenizer.specials.stand_ins(&texts)?;
        Ok(())
    }

    pub fn messages(&self) -> &[Json] {
        &self.messages
    }

    pub fn has_generation_blocks(&self) -> Result<bool> {
        self.template.has_generation_blocks()
    }

    /// Renders some of its [messages](Self::messages).
    pub fn render(&self, messages: Vec<&Json>, ending: Ending) -> Result<Rendered> {
        literal::render(
            &self.tokenizer.specials,
            &self.stand_ins,
            &self.template.source,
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

    pub(super) fn run(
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
}

fn is_reply(message: &Json) -> bool {
    message.get("role").and_then(Json::as_str) == Some("assistant")
}
