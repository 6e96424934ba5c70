use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use isobit::ane::{Chain as Shards, ChainInput, ChainStep};
use isobit::internal::files::output::{OutputFile, expect_distinct};
use isobit::{DeviceOptions, Error, Result, Tensor};
use serde_json::{Value, json};

use crate::options::read_npy;
use crate::output;

/// Run a folder of Core ML shards from `export coreml`, and time each step
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  isobit chain shards --tokens 1,2,3 --placement\n  isobit chain shards --tokens 1,2,3 --layers 4 -o hidden.npy"
)]
pub(crate) struct Chain {
    /// The folder of shards
    folder: PathBuf,
    /// Token ids, one for each step
    #[arg(long, value_name = "IDS", value_delimiter = ',', required_unless_present = "hidden")]
    tokens: Vec<u32>,
    /// Instead, the first layer's inputs: f32 of shape steps × width
    #[arg(long, value_name = "F.npy", conflicts_with = "tokens")]
    hidden: Option<PathBuf>,
    /// Run only the first N layers, which must be where a shard ends
    #[arg(long, value_name = "N")]
    layers: Option<usize>,
    /// Write each step's logits, or with --layers its hidden state
    #[arg(short, long, value_name = "F.npy")]
    output: Option<PathBuf>,
    /// Also show where each kind of operation is expected to run
    #[arg(long)]
    placement: bool,
    /// Compute with coremltools in this Python, and not with Core ML
    #[arg(long, value_name = "PYTHON")]
    evaluator: Option<String>,
    /// What Core ML may use; cpu tells a bad package from one that the Neural Engine refuses [default: ane]
    #[arg(long, value_parser = ["ane", "cpu"], conflicts_with = "evaluator")]
    units: Option<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Chain {
    pub(crate) fn run(self) -> Result<ExitCode> {
        expect_distinct(&[
            ("--hidden", self.hidden.as_deref()),
            ("--output", self.output.as_deref()),
        ])?;
        let file = self.output.as_deref().map(OutputFile::new).transpose()?;
        let hidden = self.hidden.as_deref().map(read_npy).transpose()?;
        let mut options = DeviceOptions::new();
        if let Some(python) = &self.evaluator {
            options = options.with("evaluator", python);
        }
        if let Some(units) = &self.units {
            options = options.with("units", units);
        }
        let mut chain = Shards::open(&self.folder, &options)?;
        let inputs: Vec<_> = match &hidden {
            Some(rows) if rows.ty().is_empty() => {
                return Err(Error::invalid("--hidden has no rows"));
            }
            Some(rows) => rows.values()?.chunks(chain.width()).map(ChainInput::Hidden).collect(),
            None => self.tokens.iter().copied().map(ChainInput::Token).collect(),
        };
        let step = |input| match self.layers {
            Some(layers) => chain.step_layers(input, layers),
            None => chain.step(input),
        };
        let steps = inputs.into_iter().map(step).collect::<Result<Vec<_>>>()?;
        if let Some(file) = file {
            let values: Vec<f32> = steps
                .iter()
                .flat_map(|step| if self.layers.is_some() { &step.hidden } else { &step.logits })
                .copied()
                .collect();
            file.write_npy(&Tensor::new([steps.len(), values.len() / steps.len()], &values)?)?;
        }

        let mut placed = BTreeMap::<_, BTreeMap<_, usize>>::new();
        for placement in
            self.placement.then(|| chain.placements()).transpose()?.into_iter().flatten()
        {
            *placed.entry(placement.operation).or_default().entry(placement.device).or_default() +=
                1;
        }
        let device = chain.info().description();
        let describe = |step: &ChainStep| {
            json!({ "seconds": step.time.as_secs_f64(), "submissions": step.submissions, "copied_outputs": step.copied_outputs,
                "top_token": step.top_token(), "peak": step.peak, "finite": step.is_finite() })
        };
        output::print_line(if self.json {
            json!({ "device": device, "steps": steps.iter().map(describe).collect::<Value>(), "placement": placed }).to_string()
        } else {
            table(device, &steps, &placed)
        })?;
        Ok(ExitCode::from(u8::from(!steps.iter().all(ChainStep::is_finite))))
    }
}

fn table(
    device: &str,
    steps: &[ChainStep],
    placed: &BTreeMap<String, BTreeMap<String, usize>>,
) -> String {
    let mut text = device.to_string();
    for (position, step) in steps.iter().enumerate() {
        text += &format!(
            "\n{position:>4} {:>9.1?}  {} submissions, {} outputs copied",
            step.time, step.submissions, step.copied_outputs
        );
        text.extend(step.top_token().map(|token| format!(", top token {token}")));
        text.extend(step.peak.map(|peak| format!(", largest value {peak}")));
        text.extend((!step.is_finite()).then_some(", OVERFLOWED"));
    }
    for (operation, devices) in placed {
        let counts: Vec<_> =
            devices.iter().map(|(device, count)| format!("{count} on the {device}")).collect();
        text += &format!("\n{operation:<22} {}", counts.join(", "));
    }
    text
}
