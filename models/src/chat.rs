//! Messages, and the model's template that turns them into a prompt.

use std::collections::BTreeMap;

use isobit_core::{Error, Result};
use minijinja::{Environment, ErrorKind};
use serde::Serialize;
use serde_json::Value;

use crate::folder::{self, Folder};

/// One turn of a chat.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: `system`, `user`, `assistant`, or another role that the template knows.
    pub role: String,
    /// What they say.
    pub content: String,
}

impl Message {
    /// A message in any role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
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
}

/// Instructions that a template may run, so that a broken one cannot hang.
const FUEL: u64 = 10_000_000;

pub(crate) struct ChatTemplate {
    source: String,
    /// `bos_token` and the like.
    tokens: BTreeMap<String, String>,
}

impl ChatTemplate {
    pub(crate) fn read(folder: &Folder) -> Result<Option<Self>> {
        let config: BTreeMap<String, Value> = folder.optional_json(folder::TOKENIZER_CONFIG)?;
        let source = match config.get("chat_template") {
            _ if folder.has(folder::CHAT_TEMPLATE) => Some(folder.text(folder::CHAT_TEMPLATE)?),
            Some(Value::Array(named)) => named
                .iter()
                .find(|entry| entry["name"] == "default")
                .and_then(|entry| entry["template"].as_str())
                .map(Into::into),
            inline => inline.and_then(Value::as_str).map(Into::into),
        };
        let token = |(name, value): (&String, &Value)| {
            Some((name.clone(), value.as_str().or(value["content"].as_str())?.into()))
        };
        let tokens =
            config.iter().filter(|(name, _)| name.ends_with("_token")).filter_map(token).collect();
        // Jinja reads every kind of line ending as "\n".
        Ok(source.map(|source| Self { source: source.replace("\r\n", "\n"), tokens }))
    }

    /// Renders as `transformers` does, except that there is no clock: a prompt must not depend on the day.
    pub(crate) fn render(
        &self,
        messages: &[Message],
        add_generation_prompt: bool,
    ) -> Result<String> {
        let mut jinja = Environment::new();
        jinja.set_trim_blocks(true);
        jinja.set_lstrip_blocks(true);
        jinja.set_fuel(Some(FUEL));
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", |message: String| {
            Err::<(), _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });
        let tokens = minijinja::Value::from_serialize(&self.tokens);
        let context =
            minijinja::context! { messages, add_generation_prompt, tools => (), ..tokens };
        jinja
            .render_str(&self.source, context)
            .map_err(|error| Error::invalid(format!("chat template: {error}")))
    }
}
