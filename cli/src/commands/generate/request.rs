//! One prompt and its settings, from the command line or from a line of `--prompts`.

use isobit::models::{Chat, GenerateOptions, Message, Model};
use isobit::{Error, Result, Sampling};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::options::non_empty;
use crate::output;

#[derive(clap::Args, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Request {
    /// What to say to the model, or - to read that from standard input
    #[arg(required_unless_present = "prompts")]
    pub(super) prompt: Option<String>,
    #[arg(skip)]
    messages: Option<Box<RawValue>>,
    #[arg(skip)]
    tools: Option<Box<RawValue>>,
    /// Variables for the chat template, such as '{"enable_thinking": false}'; `now` sets its date
    #[arg(long, value_name = "JSON", value_parser = raw_json)]
    chat_template_kwargs: Option<Box<RawValue>>,
    /// The command's variables, where a line has some of its own too.
    #[arg(skip)]
    #[serde(skip)]
    shared_kwargs: Option<Box<RawValue>>,
    /// It is read apart from the rest, so that a bad line's error has it too.
    #[arg(skip)]
    #[serde(rename = "id")]
    _id: serde::de::IgnoredAny,
    /// Continue the prompt as plain text, without the chat template
    #[arg(long, num_args = 0, default_missing_value = "true")]
    raw: Option<bool>,
    /// Stop after this many tokens [default: 256]
    #[arg(long, value_name = "N")]
    #[serde(deserialize_with = "whole")]
    max_tokens: Option<usize>,
    /// Also stop at these token ids, separated by commas
    #[arg(long, value_name = "IDS", value_delimiter = ',')]
    #[serde(deserialize_with = "wholes")]
    stop_tokens: Option<Vec<u32>>,
    /// 0 is greedy [default: 0, or 1 with --top-k or --top-p]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Draw from the K likeliest tokens only; 0 keeps all
    #[arg(long, value_name = "K")]
    #[serde(deserialize_with = "whole")]
    top_k: Option<usize>,
    /// Draw from the fewest tokens whose probabilities reach P
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f32>,
    /// The seed of the draws [default: 0]
    #[arg(long, value_name = "S")]
    #[serde(deserialize_with = "whole")]
    seed: Option<u64>,
}

fn raw_json(text: &str) -> serde_json::Result<Box<RawValue>> {
    serde_json::from_str(text)
}

/// pandas writes a column of counts as floats if any is missing. Past 2^53 a float may have lost digits.
fn to_whole<T: TryFrom<u64>, E: serde::de::Error>(number: serde_json::Number) -> Result<T, E> {
    let is_exact = |float: &f64| float.fract() == 0.0 && (0.0..(1u64 << 53) as f64).contains(float);
    let whole = number.as_u64().or(number.as_f64().filter(is_exact).map(|float| float as u64));
    let fitted = whole.and_then(|whole| whole.try_into().ok());
    fitted.ok_or_else(|| E::custom(format!("{number} is not a whole number in range")))
}

fn whole<'de, D: Deserializer<'de>, T: TryFrom<u64>>(from: D) -> Result<Option<T>, D::Error> {
    Option::deserialize(from)?.map(to_whole).transpose()
}

fn wholes<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Vec<u32>>, D::Error> {
    let numbers = Option::<Vec<_>>::deserialize(from)?;
    numbers.map(|numbers| numbers.into_iter().map(to_whole).collect()).transpose()
}

impl Request {
    /// What a line of `--prompts` asks for. What it leaves out is as in `self`.
    pub(super) fn with_line(&self, line: &str) -> Result<Self> {
        let own = match line.trim_start().chars().next() {
            Some('"') => {
                serde_json::from_str(line).map(|prompt| Self { prompt, ..Self::default() })
            }
            Some('{') => serde_json::from_str(line),
            Some('[') => {
                return Err(Error::invalid("is an array; put each prompt on a line of its own"));
            }
            _ => {
                return Err(Error::invalid(
                    r#"each line must be an object such as {"prompt": "Hello"}, or a quoted string"#,
                ));
            }
        };
        let own = own.map_err(|error| {
            Error::invalid(error.to_string().replace(" line 1 column", " column"))
        })?;
        let raw = own.raw.or(self.raw);
        let request = Self {
            raw,
            shared_kwargs: self.chat_template_kwargs.clone().filter(|_| own.raw != Some(true)),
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
            (None, Some(_)) => {}
            _ => return Err(Error::invalid("give either `prompt` or `messages`")),
        }
        if let Some(field) = self.template_field().filter(|_| self.raw == Some(true)) {
            return Err(Error::invalid(format!(
                "`{field}` needs the chat template, so it cannot be raw"
            )));
        }
        self.sampling().check()
    }

    /// A field that only a chat template can use.
    fn template_field(&self) -> Option<&'static str> {
        let fields = [
            ("messages", &self.messages),
            ("tools", &self.tools),
            ("chat_template_kwargs", &self.chat_template_kwargs),
            ("chat_template_kwargs", &self.shared_kwargs),
        ];
        fields.into_iter().find(|(_, value)| value.is_some()).map(|(name, _)| name)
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

    /// The text that the model sees, and its ids.
    pub(super) fn encode(&self, model: &Model) -> Result<(String, Vec<u32>)> {
        let is_raw = self.raw == Some(true);
        if !model.has_chat_template()
            && let Some(field) = self.template_field()
        {
            return Err(Error::unsupported(format!(
                "the model has no chat template for `{field}`; give it plain text"
            )));
        }
        let mut chat = match (&self.prompt, &self.messages) {
            (Some(text), _) if is_raw || !model.has_chat_template() => {
                static NOTED: std::sync::Once = std::sync::Once::new();
                if !is_raw {
                    NOTED.call_once(|| {
                        output::note("note: the model has no chat template, so the prompt is continued as plain text");
                    });
                }
                return Ok((text.clone(), model.encode(text)?));
            }
            (_, Some(messages)) => Chat::from_messages(messages.get())?,
            (text, None) => Chat::new([Message::user(text.clone().unwrap_or_default())]),
        };
        if let Some(tools) = &self.tools {
            chat = chat.tools(tools.get())?;
        }
        for variables in self.shared_kwargs.iter().chain(&self.chat_template_kwargs) {
            chat = chat.chat_template_kwargs(variables.get())?;
        }
        let prompt = model.prompt(&chat)?;
        if let Some(note) = prompt.note {
            output::note(format_args!("note: {note}"));
        }
        Ok((prompt.text, prompt.tokens))
    }
}
