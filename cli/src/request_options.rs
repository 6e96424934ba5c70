//! The settings of a generation, which `generate` and `chat` share.

use std::collections::BTreeMap;

use isobit::internal::files::json::UniqueMap;
use isobit::models::{RawJson, Request};
use serde_json::{Value, json};

#[derive(clap::Args)]
pub(crate) struct RequestArgs {
    /// A system message, which goes before the user's
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// Variables for the chat template, such as '{"enable_thinking": false}'; `now` sets its date
    #[arg(long, value_name = "JSON")]
    chat_template_kwargs: Option<RawJson>,
    /// Stop before this text, such as $'\n' in bash, or --stop=--- with hyphens; repeat for more
    #[arg(long, value_name = "TEXT")]
    stop: Option<Vec<String>>,
    /// Stop after this many tokens [default: 256]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Also stop at these token ids, separated by commas
    #[arg(long, value_name = "IDS", value_delimiter = ',')]
    stop_tokens: Option<Vec<u32>>,
    /// 0 is greedy [default: 0, or 1 with --top-k, --top-p, --min-p, -n or --choice]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Draw from the K likeliest tokens only; 0 keeps all
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Draw from the fewest tokens whose probabilities reach P
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f32>,
    /// Drop tokens whose probability is below this share of the largest
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    min_p: Option<f32>,
    /// Make each token of the prompt and the answer less likely again, by a factor such as 1.1
    #[arg(long, value_name = "R", allow_negative_numbers = true)]
    repetition_penalty: Option<f32>,
    /// Subtract this from a token's logit for each time that the answer has it; -2 to 2
    #[arg(long, value_name = "F", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
    /// Subtract this from the logit of each token that the answer has; -2 to 2
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// Add from -100 to 100 to the logits of token ids, such as '{"504": -100}'
    #[arg(long, value_name = "JSON", value_parser = biases)]
    logit_bias: Option<BTreeMap<u32, f32>>,
    /// Also give the N likeliest tokens at each step
    #[arg(long, value_name = "N")]
    top_logprobs: Option<usize>,
    /// Also give the log-probabilities of the prompt
    #[arg(long)]
    prompt_logprobs: bool,
    /// Hold the answer to this JSON Schema, such as "$(cat schema.json)"
    #[arg(long, value_name = "JSON", value_parser = schema)]
    json_schema: Option<RawJson>,
    /// Go on past the model's own stop tokens
    #[arg(long)]
    ignore_eos: bool,
    /// Draw this one of the seed's answers, as a server's `n` numbers them [default: 0]
    #[arg(long, value_name = "I")]
    choice: Option<u32>,
    /// The seed of the draws [default: 0]
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
}

impl RequestArgs {
    /// A request with these settings, and no prompt yet.
    pub(crate) fn request(&self) -> Request {
        let mut request = Request::default();
        request.chat_template_kwargs = self.chat_template_kwargs.clone();
        request.max_tokens = self.max_tokens;
        request.stop_tokens = self.stop_tokens.clone();
        request.stop = self.stop.clone();
        request.temperature = self.temperature;
        request.top_k = self.top_k;
        request.top_p = self.top_p;
        request.min_p = self.min_p;
        request.repetition_penalty = self.repetition_penalty;
        request.frequency_penalty = self.frequency_penalty;
        request.presence_penalty = self.presence_penalty;
        request.top_logprobs = self.top_logprobs;
        request.logit_bias = self.logit_bias.clone();
        request.prompt_logprobs = Some(self.prompt_logprobs);
        request.json_schema = self.json_schema.clone();
        request.ignore_eos = Some(self.ignore_eos);
        request.choice = self.choice;
        request.seed = self.seed;
        request
    }

    /// An error if a flag asks for what plain text cannot show.
    pub(crate) fn check_output(&self, is_json: bool) -> isobit::Result<()> {
        let flags = [
            ("--top-logprobs", self.top_logprobs.is_some()),
            ("--prompt-logprobs", self.prompt_logprobs),
        ];
        match flags.into_iter().find(|&(_, is_given)| is_given && !is_json) {
            Some((flag, _)) => Err(isobit::Error::invalid(format!("{flag} needs --json"))),
            None => Ok(()),
        }
    }

    /// The system message, if there is one.
    pub(crate) fn first_messages(&self) -> Vec<Value> {
        self.system.iter().map(|text| message("system", text)).collect()
    }
}

fn schema(json: &str) -> Result<RawJson, String> {
    json.parse()
        .map_err(|error| format!(r#"{error}; give the JSON itself, or a file's as "$(cat FILE)""#))
}

fn biases(json: &str) -> Result<BTreeMap<u32, f32>, String> {
    let UniqueMap(biases) = serde_json::from_str(json).map_err(|error| {
        format!(r#"{error}; give token ids and numbers, such as '{{"504": -100}}'"#)
    })?;
    Ok(biases)
}

pub(crate) fn message(role: &str, content: &str) -> Value {
    json!({ "role": role, "content": content })
}
