//! A generation's part of a receipt.
//!
//! It is replayed by teacher forcing: the recorded tokens are prefilled, which gives decoding's bits for many steps at
//! once. Each step's logits must have the recorded hash, and the sampler must draw the recorded token from them.

use std::ops::ControlFlow;

use isobit_core::{Error, Hash, Hasher, Result, ensure};
use isobit_lm::{Completion, GenerateOptions, Model, ReplayedStep, Stop};
use isobit_ops::Sampling;
use serde::{Deserialize, Serialize};

use crate::{Verdict, parse_seed};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct GenerationRecord {
    prompt: Option<String>,
    prompt_tokens: Vec<u32>,
    settings: GenerationSettings,
    input_hash: String,
    tokens: Vec<u32>,
    text: String,
    stop: String,
    /// The hash of each step's logits.
    steps: Vec<String>,
    hash: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct GenerationSettings {
    temperature: f32,
    top_k: usize,
    top_p: f32,
    seed: String,
    stream: u32,
    max_tokens: Option<usize>,
    context: usize,
    ignore_stops: bool,
    /// A replay stops at these, at those that the model's configs declare unless `ignore_stops`, and at no others.
    stop_tokens: Vec<u32>,
}

impl GenerationSettings {
    fn of(model: &Model, options: &GenerateOptions) -> Self {
        let (temperature, top_k, top_p) = options.sampling.settings();
        let mut stop_tokens = options.stop_tokens.clone();
        if !options.ignore_stops {
            let undeclared = model.added_stops().into_iter();
            stop_tokens.extend(undeclared.filter(|id| !options.stop_tokens.contains(id)));
        }
        Self {
            temperature,
            top_k,
            top_p,
            seed: options.seed.to_string(),
            stream: options.stream,
            max_tokens: options.max_tokens,
            context: model.context(),
            ignore_stops: options.ignore_stops,
            stop_tokens,
        }
    }

    /// The options of a replay. They list every stop token, so that none which `model` has gained since then counts.
    fn to_options(&self, model: &Model) -> Result<GenerateOptions> {
        let mut stop_tokens = self.stop_tokens.clone();
        if !self.ignore_stops {
            let declared = model.config().stops.iter();
            stop_tokens.extend(declared.filter(|&&id| (id as usize) < model.vocabulary()));
        }
        let mut options = GenerateOptions::new()
            .hash(true)
            .sampling(Sampling::temperature(self.temperature).top_k(self.top_k).top_p(self.top_p))
            .seed(parse_seed(&self.seed)?)
            .stream(self.stream)
            .ignore_stops(true)
            .stop_tokens(stop_tokens);
        if let Some(max_tokens) = self.max_tokens {
            options = options.max_tokens(max_tokens);
        }
        Ok(options)
    }

    fn write_to(&self, hasher: &mut Hasher) {
        hasher.number(self.temperature.to_bits().into());
        hasher.number(self.top_k as u64);
        hasher.number(self.top_p.to_bits().into());
        hasher.text(&self.seed);
        hasher.number(self.stream.into());
        hasher.list(self.max_tokens.iter().map(|&tokens| tokens as u64));
        hasher.number(self.context as u64);
        hasher.number(self.ignore_stops.into());
        hasher.list(self.stop_tokens.iter().map(|&id| id.into()));
    }
}

impl GenerationRecord {
    pub(crate) fn of(completion: &Completion, prompt: Option<&str>) -> Result<Self> {
        let model = completion.model();
        let Some(hash) = completion.hash() else {
            return Err(Error::invalid("a receipt needs a generation that is hashed"));
        };
        if let Some(text) = prompt {
            ensure!(
                model.tokenizer().can_encode_to(text, completion.prompt())?,
                "the text is not that of the generation's prompt"
            );
        }
        let mut record = Self {
            prompt: prompt.map(Into::into),
            prompt_tokens: completion.prompt().to_vec(),
            settings: GenerationSettings::of(model, completion.options()),
            input_hash: String::new(),
            tokens: completion.tokens().to_vec(),
            text: completion.text().into(),
            stop: stop_name(completion.stop()).into(),
            steps: completion.step_hashes().iter().map(Hash::to_string).collect(),
            hash: hash.to_string(),
        };
        record.input_hash = record.hash_input();
        Ok(record)
    }

    /// This hash binds even the settings that do not change the output, such as the seed of a greedy run.
    fn hash_input(&self) -> String {
        let mut hasher = Hasher::default();
        hasher.number(self.prompt.is_some().into());
        hasher.text(self.prompt.as_deref().unwrap_or_default());
        hasher.list(self.prompt_tokens.iter().map(|&id| id.into()));
        self.settings.write_to(&mut hasher);
        hasher.finish().to_string()
    }

    /// The context that a replay needs. The last generated token is never an input.
    pub(crate) fn context(&self) -> usize {
        let inputs = self.prompt_tokens.len() + self.tokens.len().saturating_sub(1);
        inputs.min(self.settings.context).max(1)
    }

    pub(crate) fn replay(&self, model: &Model) -> Result<Verdict> {
        // Past the model's own limit no context would do, so that is the receipt's fault and gets a verdict.
        let needed = self.context();
        if needed > model.context() && needed <= model.config().max_positions {
            let message = format!("the receipt needs a context of {needed} tokens");
            return Err(Error::context_too_long(needed, model.context(), message));
        }
        let mut completion = match self.start_completion(model) {
            Ok(completion) => completion,
            Err(error) => return Ok(Verdict::input_differs(None, error)),
        };
        let verdict = match self.replay_steps(&mut completion)? {
            ControlFlow::Break(verdict) => verdict,
            ControlFlow::Continue(()) => self.compare_ending(&completion),
        };
        self.check_input(model, verdict)
    }

    fn start_completion(&self, model: &Model) -> Result<Completion> {
        Completion::new(model, &self.prompt_tokens, &self.settings.to_options(model)?)
    }

    /// Breaks with a verdict at the first step that differs.
    fn replay_steps(&self, completion: &mut Completion) -> Result<ControlFlow<Verdict>> {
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
            ControlFlow::Break(Verdict::output_differs(Some(index + 1), detail))
        };
        completion.replay(&self.tokens, self.settings.context, check)
    }

    /// Compares the rest of the output, once every step that could run has matched.
    fn compare_ending(&self, completion: &Completion) -> Verdict {
        let steps = completion.tokens().len();
        if self.tokens.len() != steps || self.steps.len() != steps {
            let detail = format!(
                "it lists {} tokens and {} steps, of which {steps} could run",
                self.tokens.len(),
                self.steps.len()
            );
            return Verdict::output_differs(Some(steps + 1), detail);
        }
        let finished = completion.stop().is_some();
        let stop = stop_name(completion.stop());
        if self.stop != stop {
            // If the model would have gone on, the next step is the one that differs.
            let step = if finished { None } else { Some(steps + 1) };
            let detail = format!("it ends as `{stop}`, not `{}`", self.stop);
            return Verdict::output_differs(step, detail);
        }
        if self.text != completion.text() {
            let detail = format!("the text of its tokens is {:?}", completion.text());
            return Verdict::output_differs(None, detail);
        }
        if completion.hash().is_none_or(|hash| hash.to_string() != self.hash) {
            return Verdict::output_differs(None, "its `hash` is not that of its steps");
        }
        Verdict::Holds { steps, finished }
    }

    /// A changed input explains any difference in the output, so it overrides the replay's verdict, but for the step.
    fn check_input(&self, model: &Model, replayed: Verdict) -> Result<Verdict> {
        let is_input_intact = self.hash_input() == self.input_hash;
        let tokenizer = model.tokenizer();
        if let Some(text) = &self.prompt
            && !tokenizer.can_encode_to(text, &self.prompt_tokens)?
        {
            let mut detail = String::from("the prompt's text and its ids do not match");
            if is_input_intact && tokenizer.is_changed_by_config() && replayed.holds() {
                detail += ", though every step follows from the ids. If the receipt is from the first release, that \
                           misread the tokenizer: it passed over the settings in `tokenizer_config.json`";
            }
            return Ok(Verdict::input_differs(replayed.step(), detail));
        }
        if !is_input_intact {
            let detail = "the prompt or a setting is not what the receipt was made with";
            return Ok(Verdict::input_differs(replayed.step(), detail));
        }
        Ok(replayed)
    }
}

/// The stored name of an ending. A replay cannot show why a generation was broken off, so those share one name.
fn stop_name(stop: Option<Stop>) -> &'static str {
    match stop {
        None | Some(Stop::Cancelled | Stop::Failed) => "unfinished",
        Some(stop) => stop.name(),
    }
}
