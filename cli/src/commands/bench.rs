use std::process::ExitCode;
use std::time::{Duration, Instant};

use isobit::energy::{Detail, Joules};
use isobit::models::{Batch, Conversation, GenerateOptions, Model};
use isobit::{Device, OpTime, Random, Result};
use serde_json::{Value, json};

use super::bench_op::BenchOp;
use crate::metering::{MeterArgs, Spent, median};
use crate::options::ModelArgs;
use crate::output;

/// Measure prefill and decode speed and energy, or one op
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  isobit bench --model random:135m --backend wgpu --by-op\n  \
isobit bench --backend cuda --op matmul --shape 4096x4096 --shape 4096x4096 --against cublas")]
pub(crate) struct Bench {
    /// Tokens in the prompt; 0 skips it
    #[arg(long, value_name = "N", default_value_t = 512, conflicts_with = "op")]
    prefill: usize,
    /// Tokens decoded one at a time; 0 skips it
    #[arg(long, value_name = "N", default_value_t = 128, conflicts_with = "op")]
    decode: usize,
    /// Tokens already in the cache when each run starts
    #[arg(long, value_name = "N", default_value_t = 0, conflicts_with = "op")]
    depth: usize,
    /// Prompts decoded together; the rate counts the tokens of all
    #[arg(long, value_name = "N", default_value_t = 1, conflicts_with = "op")]
    batch: usize,
    /// Timed runs of each, after one to warm up, or more if the meter needs them; the median is reported
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    repeat: u32,
    /// Meter each for at least this many seconds
    #[arg(long, value_name = "S", default_value = "0", value_parser = seconds)]
    seconds: Duration,
    /// Also show joules by op kind, as --json always does
    #[arg(long, conflicts_with_all = ["op", "no_energy"])]
    by_op: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    op: BenchOp,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    meter: MeterArgs,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let time = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.ok_or("give a number of seconds, 0 or more")
}

/// Prefill or decode.
struct Phase {
    name: &'static str,
    prompts: Vec<Vec<u32>>,
    generated: usize,
    /// The tokens that go through the model in a run.
    counted: usize,
}

/// The caches, which keep their first `depth` tokens from run to run.
struct Caches {
    depth: usize,
    alone: Conversation,
    together: Batch,
}

struct Found {
    tokens_per_second: f64,
    spent: Option<Spent>,
    /// Each op kind with its share of the total.
    ops: Vec<(String, Joules)>,
}

impl Phase {
    /// The rate of one run, sampling and decoding text included.
    fn run(&self, caches: &mut Caches, generated: usize) -> Result<f64> {
        caches.alone.truncate(caches.depth);
        let (start, options) =
            (Instant::now(), GenerateOptions::new().max_tokens(generated).ignore_stops(true));
        if let [prompt] = &self.prompts[..] {
            caches.alone.complete(prompt, &options)?.text()?;
        } else {
            let batch = &mut caches.together;
            let numbers = self.prompts.iter().map(|prompt| batch.add(prompt, &options));
            let numbers = numbers.collect::<Result<Vec<_>>>()?;
            batch.try_for_each(|(_, token)| token.map(drop))?;
            numbers.into_iter().for_each(|number| drop(batch.remove(number)));
        }
        Ok(self.counted as f64 / start.elapsed().as_secs_f64())
    }
}

impl Bench {
    pub(crate) fn run(self) -> Result<ExitCode> {
        isobit::internal::files::output::expect_distinct(&[
            ("--model", Some(&self.model.source.model)),
            ("--trace", self.meter.trace_path()),
        ])?;
        if self.op.run(&self.model.device, &self.meter, self.repeat, self.seconds, self.json)? {
            return Ok(ExitCode::SUCCESS);
        }
        let model = self.model.load_metered(&self.meter, false)?;
        let (depth, together) = (self.depth, model.batch(self.batch)?);
        let (device, phases) = (model.device(), self.phases(&model)?);
        let mut caches = Caches { depth, alone: model.conversation(), together };
        let idle =
            self.meter.is_on().then(|| device.meter().map(|meter| meter.idle())).transpose()?;
        let found = phases.iter().map(|phase| self.measure(device, &mut caches, phase));
        let found = found.collect::<Result<Vec<_>>>()?;
        if let Some(trace) = self.meter.trace(device)? {
            phases
                .iter()
                .try_for_each(|phase| phase.run(&mut caches, phase.generated).map(drop))?;
            self.meter.write_trace(Some(trace.finish()))?;
        }

        let name = self.model.source.model.display().to_string();
        let mut text = format!("{name} on {device}");
        let mut object = json!({
            "model": name, "device": device.to_string(), "prefill": self.prefill, "decode": self.decode,
            "depth": self.depth, "batch": self.batch,
            "prefill_tok_s": null, "decode_tok_s": null,
            "energy": idle.as_ref().map(|idle| json!({ "idle": idle, "prefill": null, "decode": null })),
        });
        for (phase, found) in phases.iter().zip(&found) {
            object[format!("{}_tok_s", phase.name)] = found.tokens_per_second.into();
            found.json().into_iter().for_each(|energy| object["energy"][phase.name] = energy);
            text += &format!("\n{:<7} {:>5} tokens {found}", phase.name, phase.counted);
        }
        text.extend(idle.map(|idle| format!("\nidle {idle}, which is part of those")));
        output::print_line(if self.json { object.to_string() } else { text })?;
        Ok(ExitCode::SUCCESS)
    }

    fn phases(&self, model: &Model) -> Result<Vec<Phase>> {
        let (longest, context) =
            (self.depth.saturating_add(self.prefill.max(self.decode)), model.context());
        if longest > context {
            return Err(isobit::Error::invalid(format!(
                "{longest} tokens do not fit the context of {context}"
            )));
        }
        let prompt = |stream: usize, new: usize| -> Vec<u32> {
            let mut random = Random::new(0, stream as _);
            (0..self.depth + new).map(|_| random.below(model.vocabulary()) as u32).collect()
        };
        let phases = [
            Phase {
                name: "prefill",
                prompts: vec![prompt(0, self.prefill)],
                generated: 1,
                counted: self.prefill,
            },
            Phase {
                name: "decode",
                prompts: (0..self.batch).map(|stream| prompt(stream, 1)).collect(),
                generated: self.decode,
                counted: self.batch * self.decode,
            },
        ];
        Ok(phases.into_iter().filter(|phase| phase.counted > 0).collect())
    }

    fn measure(&self, device: &Device, caches: &mut Caches, phase: &Phase) -> Result<Found> {
        let needed =
            self.meter.is_on().then(|| device.meter().map(|meter| meter.shortest_window()));
        let at_least = self.seconds.max(needed.transpose()?.unwrap_or_default());
        // The first token fills the caches, and the second is an ordinary step.
        phase.run(caches, phase.generated.min(2))?;
        let (recording, start, mut rates) =
            (self.meter.record(device)?, Instant::now(), Vec::new());
        while rates.len() < self.repeat as usize || start.elapsed() < at_least {
            rates.push(phase.run(caches, phase.generated)?);
        }
        let spent = Spent::of(recording, rates.len() * phase.counted, "token");

        // Timing each launch slows a GPU, so that run gives only the proportions.
        let mut ops = Vec::new();
        if let Some(spent) = spent.as_ref().filter(|_| self.json || self.by_op) {
            let recording = device.record(Detail::Ops)?;
            phase.run(caches, phase.generated)?;
            let profile = recording.finish();
            let fraction = |op: &OpTime| match profile.energy.total.value() {
                0.0 => op.time.div_duration_f64(profile.energy.time),
                total => op.joules.value() / total,
            };
            ops.extend(
                profile
                    .ops
                    .iter()
                    .map(|op| (op.op.clone(), spent.energy.total.share(fraction(op)))),
            );
        }
        Ok(Found { tokens_per_second: median(&mut rates), spent, ops })
    }
}

impl Found {
    fn json(&self) -> Option<Value> {
        let row = |(op, joules): &(String, Joules)| json!({ "op": op, "joules": joules.value(), "source": joules.source() });
        let mut object = self.spent.as_ref()?.json();
        object["ops"] = self.ops.iter().map(row).collect();
        Some(object)
    }
}

impl std::fmt::Display for Found {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:>9.1} tokens/s", self.tokens_per_second)?;
        let Some(spent) = &self.spent else { return Ok(()) };
        write!(f, "  {spent}")?;
        let each = self.ops.iter().filter_map(|(op, joules)| Some((op, joules.per(spent.count)?)));
        each.into_iter().try_for_each(|(op, joules)| write!(f, "\n    {op:<18} {joules:8}"))
    }
}
