//! One message of a chat, in the layout of OpenAI's API and of `transformers`.

use isobit_core::{Error, Result, ensure};
use isobit_formats::json::{Json, Object};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The names that a turn's reasoning goes by. The first is the standard one.
pub(super) const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// The fields that a message may have with any template. Another is an error unless the template mentions it.
#[rustfmt::skip]
pub const KNOWN_FIELDS: [&str; 8] =
    ["role", "content", "tool_calls", "tool_call_id", "name", "reasoning_content", "thinking", "reasoning"];

/// One turn of a chat.
///
/// It deserialises from JSON, where `content` may be a list of text parts, and every other field is kept for the
/// chat template. A field that is null counts as absent.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: `system`, `user`, `assistant`, `tool`, or another role that the template knows.
    pub role: String,
    /// What they say. Text parts are joined here.
    pub content: String,
    content_form: ContentForm,
    /// Every field but `role` and `content`.
    #[doc(hidden)]
    pub fields: Object,
}

/// The form in which a message's `content` was given. Templates may print each form differently.
#[derive(Clone, Debug, PartialEq, Eq)]
enum ContentForm {
    Text,
    Parts(Vec<String>),
    Absent,
}

impl Message {
    /// A message in any role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self {
            role: role.into(),
            content: content.into(),
            content_form: ContentForm::Text,
            fields: Object::default(),
        }
    }

    /// Instructions for the model.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// What the user says.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// What the model said.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }

    /// What a tool returned for the call with this id.
    pub fn tool(tool_call_id: &str, content: impl Into<String>) -> Self {
        Self::new("tool", content).with_field("tool_call_id", tool_call_id.into())
    }

    /// Names the speaker, or the tool that answers.
    #[must_use]
    pub fn name(self, name: &str) -> Self {
        self.with_field("name", name.into())
    }

    /// Sets what the model thought before it answered.
    #[must_use]
    pub fn reasoning_content(self, reasoning: &str) -> Self {
        self.with_field("reasoning_content", reasoning.into())
    }

    /// Sets the calls that the model made to tools, as a JSON list.
    pub fn tool_calls(self, json: &str) -> Result<Self> {
        let calls = Json::parse(json).map_err(|error| error.about("`tool_calls`"))?;
        self.with_field("tool_calls", calls).validated()
    }

    /// Reads a message from a JSON object.
    #[doc(hidden)]
    pub fn read(json: Json) -> Result<Self> {
        let Json::Object(fields) = json else {
            return Err(Error::invalid("a message must be an object with `role` and `content`"));
        };
        let mut fields = fields.without_nulls();
        ensure!(
            fields.get("function_call").is_none() || fields.get("content").is_some(),
            r#"`function_call` is OpenAI's older layout; write it as "tool_calls": [{{"function": …}}]"#
        );
        let Some(role) = fields.take_string("role")? else {
            return Err(Error::invalid("a message needs a `role`"));
        };
        let (content, content_form) = match fields.take("content") {
            Some(Json::String(text)) => (text, ContentForm::Text),
            Some(Json::Array(parts)) => {
                let parts = parts.into_iter().map(read_text_part).collect::<Result<Vec<_>>>()?;
                (parts.concat(), ContentForm::Parts(parts))
            }
            Some(_) => {
                return Err(Error::invalid("`content` must be a string, or a list of text parts"));
            }
            None => (String::new(), ContentForm::Absent),
        };
        let message = Self { role, content, content_form, fields }.validated()?;
        ensure!(
            message.content_form != ContentForm::Absent || !message.is_empty(),
            "a message needs `content` or `tool_calls`"
        );
        Ok(message)
    }

    fn with_field(mut self, name: &str, value: Json) -> Self {
        self.fields.set(name, value);
        self
    }

    fn validated(mut self) -> Result<Self> {
        for name in REASONING_FIELDS {
            if let Some(reasoning) = self.fields.get(name) {
                ensure!(reasoning.as_str().is_some(), "`{name}` must be a string");
            }
        }
        if let Some(calls) = self.fields.get("tool_calls") {
            ensure!(is_list_of_objects(calls), "`tool_calls` must be a list of objects");
            // Clients send an empty list for a turn with no call, and templates would open a call for it.
            if calls.is_blank() {
                self.fields.take("tool_calls");
            }
        }
        Ok(self)
    }

    fn reasoning(&self) -> Option<&Json> {
        REASONING_FIELDS.iter().find_map(|name| self.fields.get(name))
    }

    /// Whether the message has no content, no tool calls and no reasoning.
    pub(super) fn is_empty(&self) -> bool {
        self.content.is_empty()
            && self.fields.get("tool_calls").is_none()
            && self.reasoning().is_none()
    }

    /// The text parts that the content was given as, unless the public `content` has been changed since.
    pub(super) fn parts(&self) -> Option<&[String]> {
        match &self.content_form {
            ContentForm::Parts(parts) if parts.concat() == self.content => Some(parts),
            _ => None,
        }
    }

    /// Adds to the end of its content, in the form in which that was given.
    pub(super) fn append(&mut self, text: &str) {
        self.content += text;
        if let ContentForm::Parts(parts) = &mut self.content_form
            && let Some(last) = parts.last_mut()
        {
            *last += text;
        }
    }

    /// Whether the message was given without `content`, and has been given none since.
    pub(super) fn lacks_content(&self) -> bool {
        self.content_form == ContentForm::Absent && self.content.is_empty()
    }

    /// The content in the form in which it was given.
    pub(super) fn content_as_given(&self) -> Option<Json> {
        match self.parts() {
            Some(parts) => Some(text_parts(parts)),
            None if self.lacks_content() => None,
            None => Some(self.content.as_str().into()),
        }
    }

    fn to_object(&self, content: Option<Json>) -> Object {
        let mut object = Object::of([("role", self.role.as_str().into())]);
        if let Some(content) = content {
            object.0.push(("content".into(), content));
        }
        object.0.extend(self.fields.0.iter().cloned());
        object
    }

    /// The message as a template gets it, with this `content`. As in `transformers`, any reasoning is copied to both of
    /// the fields that templates read it from.
    pub(super) fn for_template(&self, content: Option<Json>) -> Json {
        let mut object = self.to_object(content);
        if let Some(reasoning) = self.reasoning() {
            if object.get("thinking").is_none() {
                object.0.insert(0, ("thinking".into(), reasoning.clone()));
            }
            object.set("reasoning_content", reasoning.clone());
        }
        Json::Object(object)
    }
}

impl Serialize for Message {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Json::Object(self.to_object(self.content_as_given())).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Message {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::read(Json::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

/// A `content` that is a list of parts like `{"type": "text", "text": "…"}`.
pub(super) fn text_parts(texts: &[String]) -> Json {
    let part = |text: &String| {
        Json::Object(Object::of([("type", "text".into()), ("text", text.as_str().into())]))
    };
    Json::Array(texts.iter().map(part).collect())
}

fn read_text_part(part: Json) -> Result<String> {
    let malformed =
        || Error::invalid(r#"a part of `content` must be like {"type": "text", "text": "…"}"#);
    let Json::Object(fields) = part else { return Err(malformed()) };
    let mut fields = fields.without_nulls();
    let part_type = fields.take_string("type")?.ok_or_else(malformed)?;
    if part_type != "text" {
        return Err(Error::unsupported(format!(
            "`content` has a part of type `{part_type}`, but only the type `text` is supported"
        )));
    }
    let text = fields.take_string("text")?.ok_or_else(malformed)?;
    if let Some((name, _)) = fields.0.first() {
        return Err(Error::unsupported(format!(
            "a part of `content` has `{name}`, which is not supported"
        )));
    }
    Ok(text)
}

pub(super) fn is_list_of_objects(json: &Json) -> bool {
    matches!(json, Json::Array(items) if items.iter().all(|item| matches!(item, Json::Object(_))))
}

/// The object with the `name` and `arguments` of each of a message's tool calls: its `function`, or the call itself.
pub(super) fn called_functions(message: &mut Json) -> impl Iterator<Item = &mut Object> {
    let calls = message.get_mut("tool_calls").and_then(Json::as_list_mut).into_iter().flatten();
    calls.filter_map(|call| {
        let function =
            if call.get("function").is_some() { call.get_mut("function")? } else { call };
        match function {
            Json::Object(function) => Some(function),
            _ => None,
        }
    })
}

/// The `arguments` of a message's tool calls, where they are strings of JSON and not objects.
pub(super) fn string_arguments(message: &mut Json) -> impl Iterator<Item = &mut Json> {
    called_functions(message)
        .filter_map(|function| function.get_mut("arguments"))
        .filter(|arguments| arguments.as_str().is_some())
}
