//! One prompt and its settings, from the command line or from a line of `--prompts`.

use std::path::Path;

use isobit::models::{GenerateOptions, Message, Model};
use isobit::{Error, Result, Sampling};
use serde::Deserialize;

use crate::options::non_empty;

#[derive(clap::Args, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Request {
    /// What to say to the model
    #[arg(required_unless_present = "prompts")]
    prompt: Option<String>,
    #[arg(skip)]
    messages: Option<Vec<Turn>>,
    /// Handed back with the result.
    #[arg(skip)]
    pub(super) id: Option<serde_json::Value>,
    /// Continue the prompt as plain text, without the chat template
    #[arg(long, num_args = 0, default_missing_value = "true")]
    raw: Option<bool>,
    /// Stop after this many tokens [default: 256]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Also stop at these token ids, separated by commas
    #[arg(long, value_name = "IDS", value_delimiter = ',')]
    stop_tokens: Option<Vec<u32>>,
    /// 0 is greedy [default: 0, or 1 with --top-k or --top-p]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Draw from the K likeliest tokens only; 0 keeps all
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Draw from the fewest tokens whose probabilities reach P
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f32>,
    /// The seed of the draws [default: 0]
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
}

#[derive(Clone, Deserialize)]
struct Turn {
    role: String,
    content: String,
}

impl Request {
    /// Each line that is not blank, with its number. What a line leaves out is as in `self`.
    pub(super) fn read_all(&self, path: &Path) -> Result<Vec<(usize, Self)>> {
        let bytes = std::fs::read(path).map_err(|error| Error::io(path, error))?;
        let text = std::str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0'));
        let text = text.ok_or_else(|| Error::io(path, "is not UTF-8 text; save it as UTF-8"))?;
        let text = text.strip_prefix('\u{feff}').unwrap_or(text).replace("\r\n", "\n");
        let lines = (1..).zip(text.split(['\n', '\r'])).filter(|(_, line)| !line.trim().is_empty());
        let parse = |(number, line)| {
            Ok((number, self.with_line(line).map_err(|error| about_line(error, path, number))?))
        };
        let requests = lines.map(parse).collect::<Result<Vec<_>>>()?;
        if requests.is_empty() { Err(Error::io(path, "has no prompts")) } else { Ok(requests) }
    }

    fn with_line(&self, line: &str) -> Result<Self> {
        let own = match line.trim_start().chars().next() {
            Some('"') => {
                serde_json::from_str(line).map(|prompt| Self { prompt, ..Self::default() })
            }
            Some('{') => serde_json::from_str(line),
            _ => {
                return Err(Error::invalid(
                    r#"each line must be an object such as {"prompt": "Hello"}, or a quoted string"#,
                ));
            }
        };
        let own = own.map_err(|error| {
            Error::invalid(error.to_string().replace(" line 1 column", " column"))
        })?;
        let request = Self {
            raw: own.raw.or(self.raw),
            max_tokens: own.max_tokens.or(self.max_tokens),
            stop_tokens: own.stop_tokens.or(self.stop_tokens.clone()),
            temperature: own.temperature.or(self.temperature),
            top_k: own.top_k.or(self.top_k),
            top_p: own.top_p.or(self.top_p),
            seed: own.seed.or(self.seed),
            ..own
        };
        request.check().map(|()| request)
    }

    /// Finds what is wrong without a model.
    pub(super) fn check(&self) -> Result<()> {
        match (&self.prompt, &self.messages) {
            (Some(prompt), None) => drop(non_empty(prompt)?),
            (None, Some(_)) if self.raw != Some(true) => {}
            (None, Some(_)) => {
                return Err(Error::invalid(
                    "`messages` needs the chat template, so it cannot be raw",
                ));
            }
            _ => return Err(Error::invalid("give either `prompt` or `messages`")),
        }
        self.sampling().check()
    }

    fn sampling(&self) -> Sampling {
        let implied = if self.top_k.is_some() || self.top_p.is_some() { 1.0 } else { 0.0 };
        Sampling::temperature(self.temperature.unwrap_or(implied))
            .top_k(self.top_k.unwrap_or(0))
            .top_p(self.top_p.unwrap_or(1.0))
    }

    pub(super) fn options(&self) -> GenerateOptions {
        let options = GenerateOptions::new()
            .max_tokens(self.max_tokens.unwrap_or(256))
            .sampling(self.sampling());
        options
            .seed(self.seed.unwrap_or(0))
            .stop_tokens(self.stop_tokens.clone().unwrap_or_default())
    }

    /// Whether it asks for a chat template that the model does not have, and goes without.
    pub(super) fn lacks_template(&self, model: &Model) -> bool {
        self.raw != Some(true) && self.prompt.is_some() && !model.has_chat_template()
    }

    /// The text that the model sees, and its ids.
    pub(super) fn encode(&self, model: &Model) -> Result<(String, Vec<u32>)> {
        let messages: Vec<Message> = match &self.prompt {
            Some(text) if self.raw == Some(true) || !model.has_chat_template() => {
                return Ok((text.clone(), model.encode(text)?));
            }
            Some(text) => vec![Message::user(text)],
            None => self
                .messages
                .iter()
                .flatten()
                .map(|turn| Message::new(&turn.role, &turn.content))
                .collect(),
        };
        Ok((model.render(&messages)?, model.encode_chat(&messages)?))
    }
}

pub(super) fn about_line(error: Error, path: &Path, number: usize) -> Error {
    error.about(format_args!("{}: line {number}", path.display()))
}
