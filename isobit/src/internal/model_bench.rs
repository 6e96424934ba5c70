//! The speed and the energy of a model's prefill and decode, on seeded prompts.

use std::time::{Duration, Instant};

use isobit_energy::median;

use crate::energy::{Detail, Joules, MeanEnergy};
use crate::models::{Batch, Conversation, GenerateOptions, Model};
use crate::{Error, Random, Result};

/// Prefill or decode.
#[derive(Clone, Debug)]
pub struct Phase {
    pub name: &'static str,
    /// The tokens that go through the model in a run.
    pub tokens: usize,
    prompts: Vec<Vec<u32>>,
    /// The tokens that each prompt generates.
    generated: usize,
}

#[derive(Clone, Debug)]
pub struct PhaseResult {
    /// The median over the runs, with sampling and detokenising included.
    pub tokens_per_second: f64,
    pub energy: Option<MeanEnergy>,
}

/// KV caches that keep their first `depth` tokens from run to run.
#[derive(Debug)]
pub struct ModelBench {
    model: Model,
    depth: usize,
    width: usize,
    conversation: Conversation,
    batch: Batch,
}

impl ModelBench {
    /// Each run starts with `depth` tokens in the cache, and decodes `width` prompts together.
    pub fn new(model: &Model, depth: usize, width: usize) -> Result<Self> {
        let batch = model.batch(width)?;
        Ok(Self { model: model.clone(), depth, width, conversation: model.conversation(), batch })
    }

    /// The phases that prefill and decode this many tokens. One of 0 tokens is left out.
    pub fn phases(&self, prefill: usize, decode: usize) -> Result<Vec<Phase>> {
        let longest = self.depth.saturating_add(prefill.max(decode));
        let context = self.model.context();
        if longest > context {
            let message = format!("{longest} tokens do not fit the context of {context}");
            return Err(Error::context_too_long(longest, context, message));
        }
        let prompt = |stream: usize, new_tokens: usize| -> Vec<u32> {
            let mut random = Random::new(0, stream as u32);
            (0..self.depth + new_tokens)
                .map(|_| random.below(self.model.vocabulary()) as u32)
                .collect()
        };
        let phases = [
            Phase {
                name: "prefill",
                tokens: prefill,
                prompts: vec![prompt(0, prefill)],
                generated: 1,
            },
            Phase {
                name: "decode",
                tokens: self.width * decode,
                prompts: (0..self.width).map(|stream| prompt(stream, 1)).collect(),
                generated: decode,
            },
        ];
        Ok(phases.into_iter().filter(|phase| phase.tokens > 0).collect())
    }

    /// Times at least `runs` runs, for at least `min_time`, or longer if the meter needs that.
    pub fn measure(
        &mut self,
        phase: &Phase,
        runs: u32,
        min_time: Duration,
        meters_energy: bool,
    ) -> Result<PhaseResult> {
        let device = self.model.device().clone();
        let min_time =
            if meters_energy { min_time.max(device.meter()?.shortest_window()) } else { min_time };
        // The warm-up's first token fills the caches, and its second is an ordinary step.
        self.generate(&phase.prompts, phase.generated.min(2))?;

        let recording = meters_energy.then(|| device.record(Detail::Totals)).transpose()?;
        let start = Instant::now();
        let mut rates = Vec::new();
        while rates.len() < runs.max(1) as usize || start.elapsed() < min_time {
            let run_start = Instant::now();
            self.run(phase)?;
            rates.push(phase.tokens as f64 / run_start.elapsed().as_secs_f64());
        }
        let tokens = rates.len() * phase.tokens;
        let energy = recording
            .and_then(|recording| MeanEnergy::new(recording.finish().energy, tokens, "token"));
        Ok(PhaseResult { tokens_per_second: median(&mut rates).unwrap_or_default(), energy })
    }

    /// Splits `total` among op kinds. Timing each launch slows a GPU, so the run that this takes gives only proportions.
    pub fn split_by_op(&mut self, phase: &Phase, total: Joules) -> Result<Vec<(String, Joules)>> {
        let recording = self.model.device().record(Detail::Ops)?;
        self.run(phase)?;
        let profile = recording.finish();
        let mut shares = Vec::new();
        for op in profile.ops {
            let fraction = match profile.energy.total.value() {
                0.0 => op.time.div_duration_f64(profile.energy.time),
                joules => op.joules.value() / joules,
            };
            shares.push((op.op, total.share(fraction)));
        }
        Ok(shares)
    }

    /// Runs a phase once.
    pub fn run(&mut self, phase: &Phase) -> Result<()> {
        self.generate(&phase.prompts, phase.generated)
    }

    fn generate(&mut self, prompts: &[Vec<u32>], tokens: usize) -> Result<()> {
        let options = GenerateOptions::new().max_tokens(tokens).ignore_stops(true);
        if let [prompt] = prompts {
            self.conversation.truncate(self.depth);
            self.conversation.complete(prompt, &options)?.text()?;
            return Ok(());
        }
        let mut numbers = Vec::new();
        for prompt in prompts {
            numbers.push(self.batch.add(prompt, &options)?);
        }
        for (_, token) in &mut self.batch {
            token?;
        }
        for number in numbers {
            self.batch.remove(number);
        }
        Ok(())
    }
}
