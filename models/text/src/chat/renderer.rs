//! A chat in the form that its template expects, ready to be rendered whole or in part.

use isobit_core::Result;
use isobit_formats::json::Json;
use minijinja::Value;

use super::injection::{Escaper, InputString, Origin, Rendered, Rewrite};
use super::message::string_arguments;
use super::template::{Template, Templates};
use super::{Chat, jinja, python};
use crate::tokenizer::{Placeholders, Tokenizer};

/// How a rendered chat ends.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    /// With the start of the assistant's next turn: `add_generation_prompt` is true.
    Open,
    /// With the last message.
    Closed,
    /// As `Closed`, and what the `generation` blocks print is recorded in [`Rendered::generated`].
    Marked,
}

/// Renders one chat, or any selection of its messages, with the template that suits it.
pub struct Renderer<'a> {
    pub(super) template: &'a Template,
    tokenizer: &'a Tokenizer,
    pub(super) chat: &'a Chat,
    pub(super) messages: Vec<Json>,
    placeholders: Placeholders,
}

impl<'a> Renderer<'a> {
    /// Chooses the template, and converts content and tool arguments to the forms that it prints. It is an error if the
    /// template would drop the chat's tools, a tool call, a variable or a field.
    ///
    /// `ending` is how the whole chat will be rendered.
    pub fn new(
        templates: &'a Templates,
        tokenizer: &'a Tokenizer,
        chat: &'a Chat,
        ending: Ending,
    ) -> Result<Self> {
        let template = templates.choose(chat.tools != Json::Null)?;
        let messages =
            chat.messages.iter().map(|message| message.for_template(message.content_as_given()));
        let mut renderer = Self {
            template,
            tokenizer,
            chat,
            messages: messages.collect(),
            placeholders: Placeholders::default(),
        };

        renderer.refuse_unread_names()?;
        renderer.choose_placeholders()?;
        if !renderer.accepts_content_as_given(ending) {
            renderer.convert_content_to_strings();
        }
        if !renderer.accepts_arguments_as_given(ending) {
            renderer.convert_arguments_to_objects()?;
            // Parsing undoes JSON's escapes, which may bring new private-use characters.
            renderer.choose_placeholders()?;
        }
        renderer.refuse_unprinted_tools(ending)?;
        renderer.refuse_unprinted_calls(ending)?;
        Ok(renderer)
    }

    /// The chat's messages, as the template gets them.
    pub fn messages(&self) -> &[Json] {
        &self.messages
    }

    /// Whether the template marks the assistant's replies with `{% generation %}`.
    pub fn has_generation_blocks(&self) -> Result<bool> {
        self.template.has_generation_blocks()
    }

    /// Renders some of the [messages](Self::messages), with the chat's tools and variables.
    pub fn render(&self, messages: Vec<&Json>, ending: Ending) -> Result<Rendered> {
        let escaper = Escaper {
            special_tokens: self.tokenizer.special_tokens(),
            placeholders: &self.placeholders,
            template_source: &self.template.source,
            inputs: &self.input_strings(&messages),
            run_template: &|rewrite| self.run(&messages, &self.chat.tools, ending, rewrite),
        };
        escaper.render()
    }

    /// Runs the template once, with every string of the input passed through `rewrite`.
    pub(super) fn run(
        &self,
        messages: &[&Json],
        tools: &Json,
        ending: Ending,
        rewrite: &Rewrite<'_>,
    ) -> Result<String> {
        let to_value = |json: &Json, origin| python::to_value(json, &|text| rewrite(text, origin));
        let messages = messages.iter().map(|message| to_value(message, origin_of(message)));
        let mut variables = vec![
            ("messages", messages.collect()),
            ("tools", to_value(tools, Origin::Other)),
            ("documents", Value::from(())),
            ("add_generation_prompt", Value::from(ending == Ending::Open)),
        ];
        for (name, text) in self.tokenizer.named_tokens() {
            variables.push((name, Value::from(text.as_str())));
        }
        for (name, json) in &self.chat.variables.0 {
            variables.push((name, to_value(json, Origin::Other)));
        }
        let context = jinja::RenderContext {
            now: self.chat.now,
            placeholders: self.placeholders.clone(),
            marks_generation: ending == Ending::Marked,
        };
        variables.push((jinja::CONTEXT_VARIABLE, Value::from_object(context)));
        self.template.run(Value::from_pairs(variables))
    }

    fn convert_content_to_strings(&mut self) {
        for (json, message) in self.messages.iter_mut().zip(&self.chat.messages) {
            *json = message.for_template(Some(message.content.as_str().into()));
        }
    }

    fn convert_arguments_to_objects(&mut self) -> Result<()> {
        for arguments in self.messages.iter_mut().flat_map(string_arguments) {
            let text = arguments.as_str().filter(|text| !text.is_empty()).unwrap_or("{}");
            *arguments =
                Json::parse(text).map_err(|error| error.about("the `arguments` of a tool call"))?;
        }
        Ok(())
    }

    /// Chooses placeholders that occur neither in the chat nor in the template.
    fn choose_placeholders(&mut self) -> Result<()> {
        let messages: Vec<&Json> = self.messages.iter().collect();
        let mut texts: Vec<&str> =
            self.input_strings(&messages).iter().map(|input| input.text).collect();
        texts.push(&self.template.source);
        self.placeholders = Placeholders::new(self.tokenizer.special_tokens(), &texts)?;
        Ok(())
    }

    /// Every string in these messages and in the chat's variables and tools.
    fn input_strings<'b>(&'b self, messages: &[&'b Json]) -> Vec<InputString<'b>> {
        let mut strings = Vec::new();
        let mut add = |json: &'b Json, origin| {
            json.each_string(&mut |text| strings.push(InputString { text, origin }));
        };
        for message in messages {
            add(message, origin_of(message));
        }
        for (_, value) in &self.chat.variables.0 {
            add(value, Origin::Other);
        }
        add(&self.chat.tools, Origin::Other);
        strings
    }
}

fn origin_of(message: &Json) -> Origin {
    match message.get("role").and_then(Json::as_str) {
        Some("assistant") => Origin::Assistant,
        _ => Origin::Other,
    }
}
