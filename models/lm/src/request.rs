//! A prompt and its settings, as a line of JSON or a command's flags give them.

use std::collections::BTreeMap;
use std::str::FromStr;

use isobit_core::{Error, Result, ensure};
use isobit_formats::json;
use isobit_ops::Sampling;
use isobit_text::{Chat, Message, Prompt};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;

use crate::{GenerateOptions, Model};

const DEFAULT_MAX_TOKENS: usize = 256;
const MAX_CHOICES: u32 = 128;

/// One JSON value, kept as it was written. The order of keys and the digits of numbers can decide a prompt's tokens.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct RawJson(Box<RawValue>);

impl RawJson {
    /// The JSON text.
    pub fn as_str(&self) -> &str {
        self.0.get()
    }
}

impl FromStr for RawJson {
    type Err = Error;

    fn from_str(json: &str) -> Result<Self> {
        serde_json::from_str(json).map_err(json_error)
    }
}

impl PartialEq for RawJson {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

/// What to generate: a `prompt`, `messages` or `prompt_tokens`, and any settings. In JSON it is a line of `isobit generate --prompts`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Request {
    /// Any value, which the response repeats.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<RawJson>,
    /// What the user says, or with `raw` a text to continue.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt: Option<String>,
    /// A list of messages, as [`Chat::from_messages`] takes it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub messages: Option<RawJson>,
    /// The ids to continue, with nothing added to them.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "wholes")]
    pub prompt_tokens: Option<Vec<u32>>,
    /// See [`Chat::continue_final_message`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub continue_final_message: Option<bool>,
    /// The tools that the model may call, as [`Chat::tools`] takes them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tools: Option<RawJson>,
    /// Variables for the chat template, as [`Chat::chat_template_kwargs`] takes them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chat_template_kwargs: Option<RawJson>,
    /// Whether to continue `prompt` as plain text, without the chat template.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub raw: Option<bool>,
    /// The most tokens to generate. The default is 256.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "whole")]
    pub max_tokens: Option<usize>,
    /// Ids that end the generation, besides the model's own.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "wholes")]
    pub stop_tokens: Option<Vec<u32>>,
    /// Whether to go on past the model's own stop tokens.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ignore_eos: Option<bool>,
    /// Strings that end the generation, and are left out of its text. In JSON, one string will do.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "strings")]
    pub stop: Option<Vec<String>>,
    /// 0 is greedy. The default is 0, or 1 if `top_k`, `top_p`, `min_p`, `n` or `choice` is given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub temperature: Option<f32>,
    /// Draws from this many of the likeliest tokens. 0 keeps all.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "whole")]
    pub top_k: Option<usize>,
    /// Draws from the fewest tokens whose probabilities reach this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_p: Option<f32>,
    /// See [`GenerateOptions::min_p`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_p: Option<f32>,
    /// See [`GenerateOptions::repetition_penalty`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repetition_penalty: Option<f32>,
    /// See [`GenerateOptions::frequency_penalty`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub frequency_penalty: Option<f32>,
    /// See [`GenerateOptions::presence_penalty`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub presence_penalty: Option<f32>,
    /// What to add to the logit of each of these token ids.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "biases")]
    pub logit_bias: Option<BTreeMap<u32, f32>>,
    /// How many of the likeliest tokens to give for each step.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "whole")]
    pub top_logprobs: Option<usize>,
    /// The seed of the draws. The default is 0.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "whole")]
    pub seed: Option<u64>,
    /// Whether to give the log-probabilities of the prompt too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_logprobs: Option<bool>,
    /// See [`GenerateOptions::json_schema`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub json_schema: Option<RawJson>,
    /// How many answers to draw, up to 128. [`Self::choices`] gives the request of each.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "whole")]
    pub n: Option<u32>,
    /// Which of a seed's answers to draw, from 0. It is the [stream](GenerateOptions::stream) of the draws.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "whole")]
    pub choice: Option<u32>,
}

impl Request {
    /// A request with a prompt, and the default settings.
    pub fn new(prompt: impl Into<String>) -> Self {
        Self { prompt: Some(prompt.into()), ..Self::default() }
    }

    /// Reads a JSON object with these fields, or a JSON string that is the prompt. An unknown field is an error.
    pub fn from_json(json: &str) -> Result<Self> {
        match json.trim_start().chars().next() {
            Some('{') => Self::from_object(json),
            Some('"') => serde_json::from_str::<String>(json).map(Self::new).map_err(json_error),
            Some('[') => Err(Error::invalid("is an array; put each prompt on a line of its own")),
            _ => Err(Error::invalid(
                r#"each line must be an object such as {"prompt": "Hello"}, or a quoted string"#,
            )),
        }
    }

    fn from_object(json: &str) -> Result<Self> {
        let mut reader = serde_json::Deserializer::from_str(json);
        let request = serde_path_to_error::deserialize(&mut reader).map_err(|error| {
            let field = error.path().iter().next().map(ToString::to_string);
            let error = error.into_inner();
            let Some(field) = field.filter(|_| error.is_data()) else { return json_error(error) };
            Error::invalid(format!("`{field}`: {}", json::problem_of(&error))).with_source(error)
        })?;
        reader.end().map_err(json_error)?;
        Ok(request)
    }

    /// Takes each setting that is not given from `defaults`. Template variables are merged, name by name.
    pub fn with_defaults(self, defaults: &Self) -> Result<Self> {
        let is_plain = self.raw == Some(true) || self.prompt_tokens.is_some();
        let mut variables = self.chat_template_kwargs;
        if let Some(default_variables) = &defaults.chat_template_kwargs
            && !is_plain
        {
            variables = Some(match &variables {
                Some(own) => {
                    Chat::merge_kwargs(default_variables.as_str(), own.as_str())?.parse()?
                }
                None => default_variables.clone(),
            });
        }
        let default_tools = defaults.tools.as_ref().filter(|_| !is_plain);
        Ok(Self {
            chat_template_kwargs: variables,
            tools: self.tools.or_else(|| default_tools.cloned()),
            raw: self.raw.or(defaults.raw),
            max_tokens: self.max_tokens.or(defaults.max_tokens),
            stop_tokens: self.stop_tokens.or_else(|| defaults.stop_tokens.clone()),
            stop: self.stop.or_else(|| defaults.stop.clone()),
            temperature: self.temperature.or(defaults.temperature),
            top_k: self.top_k.or(defaults.top_k),
            top_p: self.top_p.or(defaults.top_p),
            min_p: self.min_p.or(defaults.min_p),
            repetition_penalty: self.repetition_penalty.or(defaults.repetition_penalty),
            frequency_penalty: self.frequency_penalty.or(defaults.frequency_penalty),
            presence_penalty: self.presence_penalty.or(defaults.presence_penalty),
            top_logprobs: self.top_logprobs.or(defaults.top_logprobs),
            logit_bias: self.logit_bias.or_else(|| defaults.logit_bias.clone()),
            ignore_eos: self.ignore_eos.or(defaults.ignore_eos),
            seed: self.seed.or(defaults.seed),
            prompt_logprobs: self.prompt_logprobs.or(defaults.prompt_logprobs),
            json_schema: self.json_schema.or_else(|| defaults.json_schema.clone()),
            n: self.n.or(defaults.n.filter(|_| self.choice.is_none())),
            choice: self.choice.or(defaults.choice.filter(|_| self.n.is_none())),
            ..self
        })
    }

    /// A request for each of its `n` answers, which differ only in their `choice`.
    pub fn choices(&self) -> Result<Vec<Self>> {
        self.check()?;
        let Some(n) = self.n else { return Ok(vec![self.clone()]) };
        Ok((0..n).map(|choice| Self { n: None, choice: Some(choice), ..self.clone() }).collect())
    }

    /// Finds what is wrong without a model.
    pub fn check(&self) -> Result<()> {
        let given = [self.prompt.is_some(), self.messages.is_some(), self.prompt_tokens.is_some()];
        ensure!(
            given.into_iter().filter(|&is_given| is_given).count() == 1,
            "give either `prompt` or `messages`, or else `prompt_tokens`"
        );
        if let Some(n) = self.n {
            ensure!((1..=MAX_CHOICES).contains(&n), "`n` must be from 1 to {MAX_CHOICES}, not {n}");
            ensure!(self.choice.is_none(), "give either `n` or `choice`");
        }
        if self.continue_final_message == Some(true) {
            ensure!(self.messages.is_some(), "`continue_final_message` needs `messages`");
            ensure!(
                self.json_schema.is_none(),
                "a JSON schema is for a whole answer, so that cannot be prefilled"
            );
        }
        // An empty text may still encode to a start token.
        ensure!(self.prompt.as_deref() != Some(""), "the prompt is empty");
        if let Some(field) = self.template_field() {
            ensure!(
                self.raw != Some(true) && self.prompt_tokens.is_none(),
                "`{field}` needs the chat template, so it cannot be raw"
            );
        }
        self.options().check()
    }

    /// The settings of the generation.
    pub fn options(&self) -> GenerateOptions {
        GenerateOptions { json_schema: self.json_schema.clone(), ..GenerateOptions::new() }
            .stream(self.choice.unwrap_or(0))
            .prompt_logprobs(self.prompt_logprobs == Some(true))
            .max_tokens(self.max_tokens.unwrap_or(DEFAULT_MAX_TOKENS))
            .ignore_stops(self.ignore_eos == Some(true))
            .sampling(self.sampling())
            .seed(self.seed.unwrap_or(0))
            .stop_tokens(self.stop_tokens.clone().unwrap_or_default())
            .stop_strings(self.stop.iter().flatten())
            .min_p(self.min_p.unwrap_or(0.0))
            .repetition_penalty(self.repetition_penalty.unwrap_or(1.0))
            .frequency_penalty(self.frequency_penalty.unwrap_or(0.0))
            .presence_penalty(self.presence_penalty.unwrap_or(0.0))
            .logit_bias(self.logit_bias.clone().unwrap_or_default())
            .top_logprobs(self.top_logprobs.unwrap_or(0))
    }

    /// The text that a model sees, and its ids. A model with no chat template continues `prompt` as plain text.
    pub fn encode(&self, model: &Model) -> Result<Prompt> {
        self.check()?;
        if let Some(tokens) = &self.prompt_tokens {
            model.check_ids(tokens)?;
            return Ok(Prompt::new(model.tokenizer().spell(tokens)?, tokens.clone(), None));
        }
        if !model.has_chat_template()
            && let Some(field) = self.template_field()
        {
            return Err(Error::unsupported(format!(
                "the model has no chat template for `{field}`; give it plain text"
            )));
        }
        let text = self.prompt.as_deref().unwrap_or_default();
        if self.raw == Some(true) {
            return Ok(Prompt::new(text.into(), model.encode(text)?, None));
        }
        if !model.has_chat_template() {
            let note = "the model has no chat template, so the prompt is continued as plain text";
            return Ok(Prompt::new(text.into(), model.encode(text)?, Some(note.into())));
        }
        let mut chat = match &self.messages {
            Some(messages) => Chat::from_messages(messages.as_str())?,
            None => Chat::new([Message::user(text)]),
        };
        if let Some(tools) = &self.tools {
            chat = chat.tools(tools.as_str())?;
        }
        if let Some(variables) = &self.chat_template_kwargs {
            chat = chat.chat_template_kwargs(variables.as_str())?;
        }
        model.prompt(&chat.continue_final_message(self.continue_final_message == Some(true)))
    }

    /// The name of a field that is given, and that only a chat template can use.
    fn template_field(&self) -> Option<&'static str> {
        let fields = [
            ("messages", &self.messages),
            ("tools", &self.tools),
            ("chat_template_kwargs", &self.chat_template_kwargs),
        ];
        fields.into_iter().find(|(_, value)| value.is_some()).map(|(name, _)| name)
    }

    fn sampling(&self) -> Sampling {
        let narrows = self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some();
        let draws_several = self.n.is_some() || self.choice.is_some();
        let default_temperature = if narrows || draws_several { 1.0 } else { 0.0 };
        Sampling::temperature(self.temperature.unwrap_or(default_temperature))
            .top_k(self.top_k.unwrap_or(0))
            .top_p(self.top_p.unwrap_or(1.0))
    }
}

/// A request is usually one line of a file, whose own number the caller gives, so "line 1" would mislead.
fn json_error(error: serde_json::Error) -> Error {
    let message = match error.line() {
        1 => format!("{} at column {}", json::problem_of(&error), error.column()),
        _ => error.to_string(),
    };
    Error::invalid(message).with_source(error)
}

/// pandas writes a column of counts as floats if any is missing. Past 2^53 a float may have lost digits.
fn to_whole<T: TryFrom<u64>, E: serde::de::Error>(number: serde_json::Number) -> Result<T, E> {
    let is_exact = |float: &f64| float.fract() == 0.0 && (0.0..(1u64 << 53) as f64).contains(float);
    let whole = number.as_u64().or(number.as_f64().filter(is_exact).map(|float| float as u64));
    let fitted = whole.and_then(|whole| whole.try_into().ok());
    fitted.ok_or_else(|| E::custom(format!("{number} is not a whole number in range, from 0 up")))
}

fn whole<'de, D: Deserializer<'de>, T: TryFrom<u64>>(from: D) -> Result<Option<T>, D::Error> {
    Option::deserialize(from)?.map(to_whole).transpose()
}

fn wholes<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Vec<u32>>, D::Error> {
    let numbers = Option::<Vec<_>>::deserialize(from)?;
    numbers.map(|numbers| numbers.into_iter().map(to_whole).collect()).transpose()
}

fn biases<'de, D: Deserializer<'de>>(from: D) -> Result<Option<BTreeMap<u32, f32>>, D::Error> {
    Ok(Option::deserialize(from)?.map(|json::UniqueMap(biases)| biases))
}

fn strings<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Vec<String>>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "`stop` must be a string or a list of strings")]
    enum Strings {
        One(String),
        Several(Vec<String>),
    }
    Ok(Option::deserialize(from)?.map(|strings| match strings {
        Strings::One(string) => vec![string],
        Strings::Several(strings) => strings,
    }))
}
