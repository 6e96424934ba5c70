//! All that a chat template is given: messages, tools and variables.

use chrono::{NaiveDate, NaiveDateTime, NaiveTime};
use isobit_core::{Error, Result, ensure};
use isobit_formats::json::{Json, Object};

use super::message::{Message, is_list_of_objects};

/// Llama 3's templates print this date when they have no clock.
const DEFAULT_NOW: NaiveDateTime =
    NaiveDate::from_ymd_opt(2024, 7, 26).unwrap().and_time(NaiveTime::MIN);
const MAX_VARIABLES: usize = 1024;

/// Messages, with the tools that the model may call and any variables for its chat template.
///
/// Tools and variables are given as JSON text, since a template prints keys in the order in which they were written.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Chat {
    /// The turns so far.
    pub messages: Vec<Message>,
    /// A list that is not empty, or null.
    pub(super) tools: Json,
    pub(super) variables: Object,
    /// The time that `strftime_now` formats.
    pub(super) now: NaiveDateTime,
    pub(super) continues_final_message: bool,
}

impl Chat {
    /// A chat with no tools and no variables.
    pub fn new(messages: impl Into<Vec<Message>>) -> Self {
        Self {
            messages: messages.into(),
            tools: Json::Null,
            variables: Object::default(),
            now: DEFAULT_NOW,
            continues_final_message: false,
        }
    }

    /// Reads a chat from a JSON list of messages.
    pub fn from_messages(json: &str) -> Result<Self> {
        let Json::Array(items) = Json::parse(json)? else {
            return Err(Error::invalid("`messages` must be a list"));
        };
        let mut messages = Vec::new();
        for (number, item) in (1usize..).zip(items) {
            let message = Message::read(item);
            messages.push(message.map_err(|error| error.about(format_args!("message {number}")))?);
        }
        Ok(Self::new(messages))
    }

    /// Sets the tools that the model may call: a list of their JSON schemas.
    pub fn tools(self, json: &str) -> Result<Self> {
        self.with_tools(Json::parse(json).map_err(about_tools)?)
    }

    /// Adds an object of variables for the template, such as `{"enable_thinking": false}`.
    ///
    /// The variable `now` sets the time that `strftime_now` formats, as in `"2025-01-31"` or `"2025-01-31T09:30:00"`.
    /// The default is 26 July 2024, so that a prompt does not depend on the day.
    pub fn chat_template_kwargs(self, json: &str) -> Result<Self> {
        self.with_variables(Json::parse(json).map_err(about_kwargs)?)
    }

    /// Ends the prompt inside the last message, which is the assistant's, so that the model goes on from that prefilled answer.
    #[must_use]
    pub fn continue_final_message(self, continues: bool) -> Self {
        Self { continues_final_message: continues, ..self }
    }

    /// The JSON of the template variables in `base`, with those in `overrides` replacing or joining them.
    #[doc(hidden)]
    pub fn merge_kwargs(base: &str, overrides: &str) -> Result<String> {
        let mut merged = read_variables(Json::parse(base).map_err(about_kwargs)?)?;
        let overrides = read_variables(Json::parse(overrides).map_err(about_kwargs)?)?;
        for (name, value) in overrides.0 {
            // A null `now` is an empty cell of a table, and overrides nothing.
            if name == "now" && value == Json::Null {
                continue;
            }
            ensure!(
                merged.0.len() <= MAX_VARIABLES,
                "there are more than {MAX_VARIABLES} template variables"
            );
            merged.set(&name, value);
        }
        serde_json::to_string(&Json::Object(merged))
            .map_err(|error| about_kwargs(Error::invalid(error.to_string()).with_source(error)))
    }

    /// [`tools`](Self::tools), for JSON that is already parsed.
    #[doc(hidden)]
    pub fn with_tools(mut self, tools: Json) -> Result<Self> {
        let tools = parse_if_string(tools).map_err(about_tools)?;
        ensure!(
            tools == Json::Null || is_list_of_objects(&tools),
            "`tools` must be a list of objects"
        );
        // Given an empty list, some templates would announce that there are tools.
        self.tools = if tools.is_blank() { Json::Null } else { tools };
        Ok(self)
    }

    /// [`chat_template_kwargs`](Self::chat_template_kwargs), for JSON that is already parsed.
    #[doc(hidden)]
    pub fn with_variables(mut self, variables: Json) -> Result<Self> {
        for (name, value) in read_variables(variables)?.0 {
            match name.as_str() {
                "messages" | "tools" | "add_generation_prompt" => {
                    return Err(about_kwargs(Error::invalid(format!(
                        "`{name}` cannot be set here"
                    ))));
                }
                "now" if value == Json::Null => {}
                "now" => self.now = read_time(&value).map_err(about_kwargs)?,
                _ => {
                    ensure!(
                        self.variables.0.len() < MAX_VARIABLES,
                        "`chat_template_kwargs` has over {MAX_VARIABLES} variables"
                    );
                    self.variables.set(&name, value);
                }
            }
        }
        Ok(self)
    }
}

fn about_tools(error: Error) -> Error {
    error.about("`tools`")
}

fn about_kwargs(error: Error) -> Error {
    error.about("`chat_template_kwargs`")
}

/// Datasets keep JSON of no fixed shape inside a string, which is empty if there is none.
fn parse_if_string(json: Json) -> Result<Json> {
    match json {
        Json::String(text) if text.is_empty() => Ok(Json::Null),
        Json::String(text) => Json::parse(&text),
        other => Ok(other),
    }
}

fn read_variables(json: Json) -> Result<Object> {
    match parse_if_string(json).map_err(about_kwargs)? {
        Json::Object(variables) => Ok(variables),
        Json::Null => Ok(Object::default()),
        _ => Err(Error::invalid("`chat_template_kwargs` must be an object")),
    }
}

fn read_time(json: &Json) -> Result<NaiveDateTime> {
    let text = json.as_str().unwrap_or_default();
    if let Ok(date) = text.parse::<NaiveDate>() {
        return Ok(date.and_time(NaiveTime::MIN));
    }
    text.parse()
        .map_err(|_| Error::invalid(r#"`now` must be like "2025-01-31" or "2025-01-31T09:30:00""#))
}
