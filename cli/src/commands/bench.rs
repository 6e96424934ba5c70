use std::process::ExitCode;
use std::time::Duration;

use isobit::Result;
use isobit::internal::ModelBench;
use isobit::internal::files::output::expect_distinct;
use serde_json::json;

use super::bench_op::BenchOp;
use crate::metering::MeterArgs;
use crate::onnx_inputs::OnnxInputArgs;
use crate::options::ModelArgs;
use crate::output;

/// Measure prefill and decode speed and energy, or an ONNX model, or one op
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  isobit bench --model random:135m --backend wgpu --by-op\n  \
isobit bench --model model.onnx --input input_ids=8x128\n  \
isobit bench --backend cuda --op matmul --shape 4096x4096 --shape 4096x4096 --against cublas")]
pub(crate) struct Bench {
    /// Tokens in the prompt; 0 skips it [default: 512]
    #[arg(long, value_name = "N", conflicts_with = "op")]
    prefill: Option<usize>,
    /// Tokens decoded one at a time; 0 skips it [default: 128]
    #[arg(long, value_name = "N", conflicts_with = "op")]
    decode: Option<usize>,
    /// Tokens already in the cache when each run starts [default: 0]
    #[arg(long, value_name = "N", conflicts_with = "op")]
    depth: Option<usize>,
    /// Prompts decoded together; the rate counts the tokens of all [default: 1]
    #[arg(long, value_name = "N", conflicts_with = "op")]
    batch: Option<usize>,
    #[command(flatten)]
    inputs: OnnxInputArgs,
    /// Timed runs of each, after one to warm up, or more if the meter needs them; the median is reported
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    pub(super) repeat: u32,
    /// Meter each for at least this many seconds
    #[arg(long, value_name = "S", default_value = "0", value_parser = seconds)]
    pub(super) seconds: Duration,
    /// Also show joules by op kind, as --json always does
    #[arg(long, conflicts_with_all = ["op", "no_energy"])]
    pub(super) by_op: bool,
    /// Print one JSON object
    #[arg(long)]
    pub(super) json: bool,
    #[command(flatten)]
    op: BenchOp,
    #[command(flatten)]
    pub(super) model: ModelArgs,
    #[command(flatten)]
    pub(super) meter: MeterArgs,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let time = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.ok_or("give a number of seconds, 0 or more")
}

impl Bench {
    pub(crate) fn run(self) -> Result<ExitCode> {
        expect_distinct(&[
            ("--model", Some(self.model.source.model())),
            ("--lora-adapter", self.model.source.separate_adapter()),
            ("--trace", self.meter.trace_path()),
        ])?;
        let mut flags = self.model.source.language_flags();
        flags.extend(
            [
                ("--prefill", self.prefill),
                ("--decode", self.decode),
                ("--depth", self.depth),
                ("--batch", self.batch),
            ]
            .map(|(flag, value)| (flag, value.is_some())),
        );
        let onnx = self.inputs.open(Some(self.model.source.model()), &flags)?;
        if let Some(op) = self.op.graph()? {
            let device = &self.model.device;
            return self.op.run(&op, device, &self.meter, self.repeat, self.seconds, self.json);
        }
        match onnx {
            Some(onnx) => self.run_onnx(&onnx)?,
            None => self.run_model()?,
        }
        Ok(ExitCode::SUCCESS)
    }

    fn run_model(&self) -> Result<()> {
        let model = self.model.load_metered(&self.meter, |options| options)?;
        let device = model.device();
        let prefill = self.prefill.unwrap_or(512);
        let decode = self.decode.unwrap_or(128);
        let depth = self.depth.unwrap_or(0);
        let batch = self.batch.unwrap_or(1);
        let mut bench = ModelBench::new(&model, depth, batch)?;
        let phases = bench.phases(prefill, decode)?;
        let idle = if self.meter.is_on() { Some(device.meter()?.idle()) } else { None };

        let name = self.model.source.model().display().to_string();
        let mut text = format!("{name} on {device}{}", output::activations(model.activations()));
        let mut object = json!({
            "model": name, "device": device.to_string(), "prefill": prefill, "decode": decode,
            "depth": depth, "batch": batch, "activations": model.activations().name(),
            "prefill_tok_s": null, "decode_tok_s": null,
            "energy": idle.as_ref().map(|idle| json!({ "idle": idle, "prefill": null, "decode": null })),
        });
        for phase in &phases {
            let result = bench.measure(phase, self.repeat, self.seconds, self.meter.is_on())?;
            object[format!("{}_tok_s", phase.name)] = result.tokens_per_second.into();
            text += &format!(
                "\n{:<7} {:>5} tokens {:>9.1} tokens/s",
                phase.name, phase.tokens, result.tokens_per_second
            );

            let Some(energy) = result.energy else { continue };
            text += &format!("  {energy}");
            let mut rows = Vec::new();
            if self.json || self.by_op {
                for (op, joules) in bench.split_by_op(phase, energy.energy.total)? {
                    text.extend(
                        joules.per(energy.count).map(|each| format!("\n    {op:<18} {each:8}")),
                    );
                    rows.push(
                        json!({ "op": op, "joules": joules.value(), "source": joules.source() }),
                    );
                }
            }
            object["energy"][phase.name] = json!(energy);
            object["energy"][phase.name]["ops"] = rows.into();
        }
        if let Some(idle) = idle {
            text += &format!("\nidle {idle}, which is part of those");
        }
        if let Some(trace) = self.meter.trace(device)? {
            for phase in &phases {
                bench.run(phase)?;
            }
            self.meter.write_trace(Some(trace.finish()))?;
        }
        output::print_line(if self.json { object.to_string() } else { text })
    }
}
