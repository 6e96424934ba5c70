//! Messages and chats, in the layout of OpenAI's API and of `transformers`.

use chrono::{NaiveDate, NaiveDateTime, NaiveTime};
use isobit_core::{Error, Result, ensure};
use isobit_formats::json::{Json, Object};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The names that a turn's reasoning goes by. The first is the standard one.
pub(super) const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// The fields that a message may have with any template.
#[rustfmt::skip]
pub const KNOWN_FIELDS: [&str; 8] =
    ["role", "content", "tool_calls", "tool_call_id", "name", "reasoning_content", "thinking", "reasoning"];

/// One turn of a chat.
///
/// It deserialises from JSON, where `content` may be a list of text parts, and every other field is kept for the
/// chat template. A field that is null is absent.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: `system`, `user`, `assistant`, `tool`, or another role that the template knows.
    pub role: String,
    /// What they say. Text parts are joined here.
    pub content: String,
    given: Given,
    #[doc(hidden)]
    pub fields: Object,
}

/// How the content was given.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Given {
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
            given: Given::Text,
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

    /// What a tool gave for the call with this id.
    pub fn tool(tool_call_id: &str, content: impl Into<String>) -> Self {
        Self::new("tool", content).with("tool_call_id", tool_call_id.into())
    }

    /// Names the speaker, or the tool that answers.
    #[must_use]
    pub fn name(self, name: &str) -> Self {
        self.with("name", name.into())
    }

    /// What the model thought before it answered.
    #[must_use]
    pub fn reasoning_content(self, reasoning: &str) -> Self {
        self.with("reasoning_content", reasoning.into())
    }

    /// The tools that the model called, as the JSON of a list.
    pub fn tool_calls(self, json: &str) -> Result<Self> {
        let calls = Json::parse(json).map_err(|error| error.about("`tool_calls`"))?;
        self.with("tool_calls", calls).checked()
    }

    fn with(mut self, name: &str, value: Json) -> Self {
        self.fields.set(name, value);
        self
    }

    fn checked(mut self) -> Result<Self> {
        for name in REASONING_FIELDS {
            ensure!(
                self.fields.get(name).is_none_or(|text| text.as_str().is_some()),
                "`{name}` must be a string"
            );
        }
        if let Some(calls) = self.fields.get("tool_calls") {
            ensure!(is_list_of_objects(calls), "`tool_calls` must be a list of objects");
            // Clients send an empty list for a turn with no call, and templates would open one for it.
            if calls.is_blank() {
                self.fields.take("tool_calls");
            }
        }
        Ok(self)
    }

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
        let role = fields.take_string("role")?;
        let role = role.ok_or_else(|| Error::invalid("a message needs a `role`"))?;
        let (content, given) = match fields.take("content") {
            Some(Json::String(text)) => (text, Given::Text),
            Some(Json::Array(parts)) => {
                let parts = parts.into_iter().map(text_of_part).collect::<Result<Vec<_>>>()?;
                (parts.concat(), Given::Parts(parts))
            }
            Some(_) => {
                return Err(Error::invalid("`content` must be a string, or a list of text parts"));
            }
            None => (String::new(), Given::Absent),
        };
        let message = Self { role, content, given, fields }.checked()?;
        ensure!(
            message.given != Given::Absent || !message.is_empty(),
            "a message needs `content` or `tool_calls`"
        );
        Ok(message)
    }

    /// Each message of a list, with errors that say which.
    pub(crate) fn read_all(list: Vec<Json>) -> Result<Vec<Self>> {
        let read = |(json, number)| {
            Self::read(json).map_err(|error| error.about(format_args!("message {number}")))
        };
        list.into_iter().zip(1usize..).map(read).collect()
    }

    pub(crate) fn reasoning(&self) -> Option<&Json> {
        REASONING_FIELDS.iter().find_map(|name| self.fields.get(name))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.content.is_empty()
            && self.fields.get("tool_calls").is_none()
            && self.reasoning().is_none()
    }

    /// Its text parts, unless `content` has been changed since.
    pub(super) fn parts(&self) -> Option<&[String]> {
        match &self.given {
            Given::Parts(parts) if parts.concat() == self.content => Some(parts),
            _ => None,
        }
    }

    pub(super) fn lacks_content(&self) -> bool {
        self.given == Given::Absent && self.content.is_empty()
    }

    /// Its content as it was given.
    pub(super) fn given_content(&self) -> Option<Json> {
        match self.parts() {
            Some(parts) => Some(text_parts(parts)),
            None if self.lacks_content() => None,
            None => Some(self.content.as_str().into()),
        }
    }

    pub(super) fn to_object(&self, content: Option<Json>) -> Object {
        let mut object = Object::of([("role", self.role.as_str().into())]);
        object.0.extend(content.map(|content| ("content".into(), content)));
        object.0.extend(self.fields.0.iter().cloned());
        object
    }
}

pub(super) fn text_parts(parts: &[String]) -> Json {
    let part =
        |text: &String| Object::of([("type", "text".into()), ("text", text.as_str().into())]);
    Json::Array(parts.iter().map(part).map(Json::Object).collect())
}

fn text_of_part(part: Json) -> Result<String> {
    let wrong =
        || Error::invalid(r#"a part of `content` must be like {"type": "text", "text": "…"}"#);
    let Json::Object(fields) = part else { return Err(wrong()) };
    let mut fields = fields.without_nulls();
    let kind = fields.take_string("type")?.ok_or_else(wrong)?;
    if kind != "text" {
        return Err(Error::unsupported(format!(
            "`content` has a part of type `{kind}`, but only the type `text` is supported"
        )));
    }
    let text = fields.take_string("text")?.ok_or_else(wrong)?;
    match fields.0.first() {
        Some((name, _)) => Err(Error::unsupported(format!(
            "a part of `content` has `{name}`, which is not supported"
        ))),
        None => Ok(text),
    }
}

fn is_list_of_objects(json: &Json) -> bool {
    matches!(json, Json::Array(items) if items.iter().all(|item| matches!(item, Json::Object(_))))
}

impl Serialize for Message {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Json::Object(self.to_object(self.given_content())).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Message {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::read(Json::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

/// Messages, with the tools that the model may call and any variables for its chat template.
///
/// Those are given as the text of JSON, since a template prints their keys in the order in which they were written.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Chat {
    /// The turns so far.
    pub messages: Vec<Message>,
    /// A list that is not empty, or null.
    pub(super) tools: Json,
    pub(super) variables: Object,
    pub(super) now: NaiveDateTime,
}

/// Llama 3's templates print this date when they have no clock.
const DEFAULT_NOW: NaiveDateTime =
    NaiveDate::from_ymd_opt(2024, 7, 26).unwrap().and_time(NaiveTime::MIN);

impl Chat {
    /// A chat with no tools and no variables.
    pub fn new(messages: impl Into<Vec<Message>>) -> Self {
        Self {
            messages: messages.into(),
            tools: Json::Null,
            variables: Object::default(),
            now: DEFAULT_NOW,
        }
    }

    /// Reads a list of messages.
    pub fn from_messages(json: &str) -> Result<Self> {
        match Json::parse(json)? {
            Json::Array(list) => Ok(Self::new(Message::read_all(list)?)),
            _ => Err(Error::invalid("`messages` must be a list")),
        }
    }

    /// Sets the tools that the model may call: a list of their JSON schemas.
    pub fn tools(self, json: &str) -> Result<Self> {
        self.with_tools(Json::parse(json).map_err(|error| error.about("`tools`"))?)
    }

    /// Adds an object of variables for the template, such as `{"enable_thinking": false}`.
    ///
    /// `now` is what `strftime_now` reads, as in `"2025-01-31"` or `"2025-01-31T09:30:00"`. Without it that is
    /// 26 July 2024, so that a prompt does not depend on the day.
    pub fn chat_template_kwargs(self, json: &str) -> Result<Self> {
        self.with_variables(
            Json::parse(json).map_err(|error| error.about("`chat_template_kwargs`"))?,
        )
    }

    /// The JSON of the template variables in `base`, with those in `overrides` replacing or joining them.
    #[doc(hidden)]
    pub fn merge_kwargs(base: &str, overrides: &str) -> Result<String> {
        let about = |error: Error| error.about("`chat_template_kwargs`");
        let mut merged = variables_of(Json::parse(base).map_err(about)?)?;
        for (name, value) in variables_of(Json::parse(overrides).map_err(about)?)?.0 {
            // A null `now` stands for none, as in a table's empty cell.
            if name != "now" || value != Json::Null {
                ensure!(
                    merged.0.len() <= MAX_VARIABLES,
                    "there are more than {MAX_VARIABLES} template variables"
                );
                merged.set(&name, value);
            }
        }
        serde_json::to_string(&Json::Object(merged))
            .map_err(|error| about(Error::invalid(error.to_string())))
    }

    #[doc(hidden)]
    pub fn with_tools(self, tools: Json) -> Result<Self> {
        let tools = unquoted(tools).map_err(|error| error.about("`tools`"))?;
        ensure!(
            tools == Json::Null || is_list_of_objects(&tools),
            "`tools` must be a list of objects"
        );
        // Some templates would announce an empty list.
        Ok(Self { tools: if tools.is_blank() { Json::Null } else { tools }, ..self })
    }

    #[doc(hidden)]
    pub fn with_variables(mut self, variables: Json) -> Result<Self> {
        let about = |error: Error| error.about("`chat_template_kwargs`");
        for (name, value) in variables_of(variables)?.0 {
            match name.as_str() {
                "messages" | "tools" | "add_generation_prompt" => {
                    return Err(about(Error::invalid(format!("`{name}` cannot be set here"))));
                }
                "now" if value == Json::Null => {}
                "now" => self.now = time(&value).map_err(about)?,
                _ => {
                    ensure!(
                        self.variables.0.len() < MAX_VARIABLES,
                        "`chat_template_kwargs` has over 1024 variables"
                    );
                    self.variables.set(&name, value);
                }
            }
        }
        Ok(self)
    }
}

/// Datasets keep JSON of no fixed shape in a string.
fn unquoted(json: Json) -> Result<Json> {
    match json {
        Json::String(text) if text.is_empty() => Ok(Json::Null),
        Json::String(text) => Json::parse(&text),
        other => Ok(other),
    }
}

fn time(value: &Json) -> Result<NaiveDateTime> {
    let text = value.as_str().unwrap_or_default();
    let midnight = text.parse::<NaiveDate>().map(|date| date.and_time(NaiveTime::MIN));
    midnight
        .or_else(|_| text.parse())
        .map_err(|_| Error::invalid(r#"`now` must be like "2025-01-31" or "2025-01-31T09:30:00""#))
}

const MAX_VARIABLES: usize = 1024;

fn variables_of(json: Json) -> Result<Object> {
    match unquoted(json).map_err(|error| error.about("`chat_template_kwargs`"))? {
        Json::Object(variables) => Ok(variables),
        Json::Null => Ok(Object::default()),
        _ => Err(Error::invalid("`chat_template_kwargs` must be an object")),
    }
}
