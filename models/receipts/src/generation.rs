//! A generation's receipt. It is replayed by prefill, which gives decoding's bits with every token known at once.

use std::ops::ControlFlow;

use isobit_core::{Error, Hash, Hasher, Result, ensure};
use isobit_lm::{Completion, GenerateOptions, Model, ReplayedStep, Stop};
use isobit_ops::Sampling;
use serde::{Deserialize, Serialize};

use crate::Verdict;

const UNFINISHED: &str = "unfinished";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct GenerationRecord {
    prompt: Option<String>,
    prompt_tokens: Vec<u32>,
    settings: Settings,
    input_hash: String,
    tokens: Vec<u32>,
    text: String,
    stop: String,
    steps: Vec<String>,
    hash: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    temperature: f32,
    top_k: usize,
    top_p: f32,
    /// As text, since many readers of JSON round integers past 2^53.
    seed: String,
    stream: u32,
    max_tokens: Option<usize>,
    context: usize,
    ignore_stops: bool,
    stop_tokens: Vec<u32>,
}

impl GenerationRecord {
    pub(crate) fn of(completion: &Completion, prompt: Option<&str>) -> Result<Self> {
        let model = completion.model();
        let options = completion.options();
        let hash = completion
            .hash()
            .ok_or_else(|| Error::invalid("a receipt needs a generation that is hashed"))?;
        if let Some(text) = prompt {
            ensure!(
                model.tokenizer().can_encode_to(text, completion.prompt())?,
                "the text is not that of the generation's prompt"
            );
        }
        let (temperature, top_k, top_p) = options.sampling.settings();
        // A replay stops at these and at those that the model's files declare, and at no others.
        let mut stop_tokens = options.stop_tokens.clone();
        if !options.ignore_stops {
            stop_tokens.extend(
                model.added_stops().into_iter().filter(|id| !options.stop_tokens.contains(id)),
            );
        }
        let settings = Settings {
            temperature,
            top_k,
            top_p,
            seed: options.seed.to_string(),
            stream: options.stream,
            max_tokens: options.max_tokens,
            context: model.context(),
            ignore_stops: options.ignore_stops,
            stop_tokens,
        };
        let record = Self {
            prompt: prompt.map(Into::into),
            prompt_tokens: completion.prompt().to_vec(),
            settings,
            input_hash: String::new(),
            tokens: completion.tokens().to_vec(),
            text: completion.text().into(),
            stop: stop_name(completion.stop()).into(),
            steps: completion.step_hashes().iter().map(Hash::to_string).collect(),
            hash: hash.to_string(),
        };
        Ok(Self { input_hash: record.hash_input(), ..record })
    }

    /// It binds settings that might not change the output, such as the seed of a greedy run.
    fn hash_input(&self) -> String {
        let (s, mut hasher) = (&self.settings, Hasher::default());
        hasher
            .number(self.prompt.is_some().into())
            .text(self.prompt.as_deref().unwrap_or_default());
        hasher.list(self.prompt_tokens.iter().map(|&id| id.into()));
        hasher
            .number(s.temperature.to_bits().into())
            .number(s.top_k as u64)
            .number(s.top_p.to_bits().into());
        hasher
            .text(&s.seed)
            .number(s.stream.into())
            .list(s.max_tokens.iter().map(|&most| most as u64));
        hasher.number(s.context as u64).number(s.ignore_stops.into());
        hasher.list(s.stop_tokens.iter().map(|&id| id.into())).finish().to_string()
    }

    pub(crate) fn context(&self) -> usize {
        (self.prompt_tokens.len() + self.tokens.len().saturating_sub(1))
            .min(self.settings.context)
            .max(1)
    }

    fn options(&self, model: &Model) -> Result<GenerateOptions> {
        let s = &self.settings;
        let seed =
            s.seed.parse().map_err(|_| Error::invalid(format!("`{}` is not a seed", s.seed)))?;
        let mut stop_tokens = s.stop_tokens.clone();
        if !s.ignore_stops {
            let declared = model.config().stops.iter();
            stop_tokens.extend(declared.filter(|&&id| (id as usize) < model.vocabulary()));
        }
        let options =
            GenerateOptions::new().hash(true).seed(seed).stream(s.stream).ignore_stops(true);
        let options =
            options.sampling(Sampling::temperature(s.temperature).top_k(s.top_k).top_p(s.top_p));
        Ok(s.max_tokens
            .into_iter()
            .fold(options.stop_tokens(stop_tokens), GenerateOptions::max_tokens))
    }

    pub(crate) fn replay(&self, model: &Model) -> Result<Verdict> {
        let (needed, limit) = (self.context(), model.config().max_positions);
        ensure!(
            needed <= model.context() || needed > limit,
            "the receipt needs a context of {needed} tokens"
        );
        let mut completion = match self
            .options(model)
            .and_then(|options| Completion::new(model, &self.prompt_tokens, &options))
        {
            Ok(completion) => completion,
            Err(error) => return Ok(Verdict::input(None, error)),
        };
        let verdict =
            self.replay_steps(&mut completion)?.unwrap_or_else(|| self.compare_ending(&completion));
        let is_intact = self.hash_input() == self.input_hash;
        if let Some(text) = &self.prompt
            && !model.tokenizer().can_encode_to(text, &self.prompt_tokens)?
        {
            let mut detail = String::from("the prompt's text and its ids do not match");
            if is_intact
                && model.tokenizer().is_changed_by_config()
                && matches!(verdict, Verdict::Holds { .. })
            {
                detail += ", though every step follows from the ids. If the receipt is from the first release, that \
                           misread the tokenizer: it passed over the settings in `tokenizer_config.json`";
            }
            return Ok(Verdict::input(verdict.step(), detail));
        } else if !is_intact {
            return Ok(Verdict::input(
                verdict.step(),
                "the prompt or a setting is not what the receipt was made with",
            ));
        }
        Ok(verdict)
    }

    /// Gives a verdict at the first step that differs.
    fn replay_steps(&self, completion: &mut Completion) -> Result<Option<Verdict>> {
        let check = |completion: &Completion, step: ReplayedStep| {
            let index = completion.tokens().len();
            let detail = if let Some(stop) = completion.stop() {
                format!("the generation had already ended, by {}", stop.name())
            } else if self.steps.get(index) != Some(&step.logits_hash.to_string()) {
                format!("its logits have hash {}", step.logits_hash)
            } else if self.tokens[index] != step.token {
                format!("it gives token {}, not {}", step.token, self.tokens[index])
            } else if !step.is_finite {
                "its logits are not finite".into()
            } else {
                return ControlFlow::Continue(());
            };
            ControlFlow::Break(Verdict::output(Some(index + 1), detail))
        };
        Ok(completion.replay(&self.tokens, self.settings.context, check)?.break_value())
    }

    fn compare_ending(&self, completion: &Completion) -> Verdict {
        let steps = completion.tokens().len();
        if self.tokens.len() != steps || self.steps.len() != steps {
            let (tokens, hashes) = (self.tokens.len(), self.steps.len());
            Verdict::output(
                Some(steps + 1),
                format!("it lists {tokens} tokens and {hashes} steps, of which {steps} could run"),
            )
        } else if self.stop != stop_name(completion.stop()) {
            let detail =
                format!("it ends as `{}`, not `{}`", stop_name(completion.stop()), self.stop);
            Verdict::output(completion.stop().is_none().then_some(steps + 1), detail)
        } else if self.text != completion.text() {
            Verdict::output(None, format!("the text of its tokens is {:?}", completion.text()))
        } else if completion.hash().is_none_or(|hash| hash.to_string() != self.hash) {
            Verdict::output(None, "its `hash` is not that of its steps")
        } else {
            Verdict::Holds { steps, finished: completion.stop().is_some() }
        }
    }
}

/// A replay cannot show why a generation was broken off.
fn stop_name(stop: Option<Stop>) -> &'static str {
    stop.filter(|stop| !matches!(stop, Stop::Cancelled | Stop::Failed))
        .map_or(UNFINISHED, Stop::name)
}
