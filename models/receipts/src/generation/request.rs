//! The request that a generation's prompt was made from.

use isobit_core::{Hasher, Result};
use isobit_lm::{RawJson, Request};
use serde::{Deserialize, Serialize};

use super::write_optional_text;

/// The fields of a [`Request`] other than its settings.
///
/// Those that are JSON are stored as strings. The order of their keys and the digits of their numbers decide the
/// prompt's tokens, and a program that reads a receipt and writes it again may change either.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RequestRecord {
    id: Option<String>,
    prompt: Option<String>,
    messages: Option<String>,
    tools: Option<String>,
    chat_template_kwargs: Option<String>,
    pub(super) raw: bool,
    /// Absent unless it is true.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) continue_final_message: bool,
}

impl RequestRecord {
    pub(super) fn of(request: &Request) -> Self {
        let text = |json: &Option<RawJson>| json.as_ref().map(|json| json.as_str().into());
        Self {
            id: text(&request.id),
            prompt: request.prompt.clone(),
            messages: text(&request.messages),
            tools: text(&request.tools),
            chat_template_kwargs: text(&request.chat_template_kwargs),
            raw: request.raw == Some(true),
            continue_final_message: request.continue_final_message == Some(true),
        }
    }

    pub(super) fn to_request(&self) -> Result<Request> {
        let json = |text: &Option<String>| text.as_deref().map(str::parse::<RawJson>).transpose();
        let mut request = Request::default();
        request.id = json(&self.id)?;
        request.prompt = self.prompt.clone();
        request.messages = json(&self.messages)?;
        request.tools = json(&self.tools)?;
        request.chat_template_kwargs = json(&self.chat_template_kwargs)?;
        request.raw = Some(self.raw);
        request.continue_final_message = Some(self.continue_final_message);
        Ok(request)
    }

    /// The texts with their names, in the order in which they are hashed.
    pub(super) fn texts(&self) -> [(&'static str, Option<&str>); 5] {
        [
            ("id", self.id.as_deref()),
            ("prompt", self.prompt.as_deref()),
            ("messages", self.messages.as_deref()),
            ("tools", self.tools.as_deref()),
            ("chat_template_kwargs", self.chat_template_kwargs.as_deref()),
        ]
    }

    pub(super) fn write_to(&self, hasher: &mut Hasher) {
        for (_, text) in self.texts() {
            write_optional_text(hasher, text);
        }
        hasher.number(self.raw.into());
        if self.continue_final_message {
            hasher.text("continue_final_message");
        }
    }
}
