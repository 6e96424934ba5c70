//! The `train` command: flags, signals and printing around a [`Run`].
//!
//! | Module | Job |
//! |---|---|
//! | `hyperparameters` | The flags that define a run |
//! | `progress` | The bar and the loss curve |

mod hyperparameters;
mod progress;

use std::path::PathBuf;
use std::process::ExitCode;

use isobit::energy::Recording;
use isobit::internal::is_one_of_several;
use isobit::models::Receipt;
use isobit::train::{Run, RunOptions, RunSummary};
use isobit::{DType, Error, ErrorKind, Reason, Result};

use self::hyperparameters::HyperparameterArgs;
use self::progress::Progress;
use crate::interrupt::{self, Deferral};
use crate::metering::MeterArgs;
use crate::options::{ModelArgs, saved_dtype};
use crate::{Invocation, output};

const INTERRUPTED: &str =
    "\ninterrupted: saving a checkpoint after this step; interrupt again to stop without one";

/// Fine-tune a model on a text or JSON Lines file
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  isobit train --data notes.txt --steps 10 -o tuned\n  \
isobit train --data notes.txt --steps 20 -o tuned --resume\n  \
isobit train --data chats.jsonl --epochs 2 --lora 16 -o adapter")]
pub(crate) struct Train {
    /// A text, or a .jsonl or .json file of records: texts, chats, prompts with completions, or ids
    #[arg(long, value_name = "F")]
    data: PathBuf,
    /// The step to stop after, counting those before a checkpoint
    #[arg(long, value_name = "N", required_unless_present = "epochs")]
    steps: Option<u32>,
    /// In place of --steps, how many times to take the data
    #[arg(long, value_name = "N", conflicts_with = "steps", allow_hyphen_values = true)]
    epochs: Option<f64>,
    /// Held-out data, whose loss is shown now and then, and at the end
    #[arg(long, value_name = "F")]
    validation: Option<PathBuf>,
    /// Steps between validations [default: those that take 4 times its sequences]
    #[arg(long, value_name = "N", requires = "validation")]
    validate_every: Option<usize>,
    /// The type of the finished model's weights [default: f32, or the resumed run's]
    #[arg(long, value_name = "TYPE", value_parser = saved_dtype())]
    save_dtype: Option<DType>,
    /// The folder for the model and the checkpoint
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Go on from a checkpoint, with its model and settings [default: the one in the output folder]
    #[arg(long, value_name = "CHECKPOINT")]
    resume: Option<Option<PathBuf>>,
    /// Replace a model or a checkpoint that the output folder holds
    #[arg(long)]
    overwrite: bool,
    /// Steps between checkpoints; one is always written at the end [default: 100]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    checkpoint_every: Option<u32>,
    /// Keep each checkpoint as checkpoint-STEP.isobit, so that `isobit verify --from` can replay any stretch
    #[arg(long)]
    keep_checkpoints: bool,
    /// Sequences that run at once; fewer take less memory, and change no bit [default: up to 1024 tokens' worth]
    #[arg(long, value_name = "N")]
    group: Option<usize>,
    /// Recompute activations in the backward pass, which takes less memory and more time, and changes no bit
    #[arg(long)]
    recompute: bool,
    /// Log each step's statistics to a JSON Lines file
    #[arg(long, value_name = "F")]
    stats: Option<PathBuf>,
    /// Write a receipt of the whole run, which `isobit verify` can recompute
    #[arg(long, value_name = "F")]
    receipt: Option<PathBuf>,
    /// Print one JSON object at the end
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    hyperparameters: HyperparameterArgs,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    meter: MeterArgs,
}

impl Train {
    pub(crate) fn run(self, invocation: &Invocation) -> Result<ExitCode> {
        if !is_one_of_several() {
            return self.run_as(self.options(), true);
        }
        let Some(host) = &invocation.host else {
            return Err(Error::unsupported(
                "WORLD_SIZE says that this is one of several workers, which needs the Python package; start it with \
                 `torchrun -m isobit train`, or unset that variable",
            ));
        };
        if std::env::var("RANK").is_ok_and(|rank| rank == "0") {
            output::note("waiting for the other workers to start");
        }
        let workers = (host.connect)()?;
        let rank = workers.rank();
        // Every worker shows its error, since `torchrun` stops the others as soon as one ends.
        self.run_as(self.options().workers(workers), rank == 0)
            .map_err(|error| error.about(format_args!("worker {rank}")))
    }

    /// Only the first worker prints and writes.
    fn run_as(&self, options: RunOptions, is_first: bool) -> Result<ExitCode> {
        let mut run = Run::open_with(&options, || self.model.device.open())?;
        if run.keeps_earlier_run() {
            output::note(
                "note: the earlier run stays until this one's first checkpoint, and Ctrl-C before then keeps it",
            );
        }
        match self.train(&mut run, is_first) {
            Ok(()) => Ok(ExitCode::SUCCESS),
            Err(error) if error.kind() == ErrorKind::Diverged => {
                let error = error.with_remedy("try a new run with a lower --lr, or with --clip");
                output::note(format_args!("error: {error}"));
                if let Some(step) = run.saved_step() {
                    output::note(format_args!(
                        "`--resume --steps {step}` writes the checkpoint's model to start it from"
                    ));
                }
                Ok(ExitCode::FAILURE)
            }
            Err(error) if is_one_of_several() && error.reason() == Some(&Reason::WrongResults) => {
                output::note(format_args!("error: {error}"));
                Ok(ExitCode::FAILURE)
            }
            Err(error) => Err(error),
        }
    }

    fn options(&self) -> RunOptions {
        let source = &self.model.source;
        let mut options =
            RunOptions::new(&self.data, &self.output, self.steps.unwrap_or(0) as usize)
                .recompute(self.recompute)
                .model_options(source.options(self.model.device.compile()))
                .overwrite(self.overwrite)
                .keep_checkpoints(self.keep_checkpoints)
                .energy(self.meter.is_on())
                .on_message(|message| output::note(message));
        options = match source.given_model() {
            Some(name) => options.model(name),
            None => options.default_model(source.model()),
        };
        if let Some(dtype) = self.save_dtype {
            options = options.save_dtype(dtype);
        }
        if let Some(epochs) = self.epochs {
            options = options.epochs(epochs);
        }
        if let Some(path) = &self.validation {
            options = options.validation(path);
        }
        if let Some(steps) = self.validate_every {
            options = options.validate_every(steps);
        }
        options = match &self.resume {
            Some(Some(checkpoint)) => options.resume_from(checkpoint),
            Some(None) => options.resume(),
            None => options,
        };
        if let Some(steps) = self.checkpoint_every {
            options = options.checkpoint_every(steps as usize);
        }
        if let Some(sequences) = self.group {
            options = options.group(sequences);
        }
        if let Some(path) = &self.stats {
            options = options.stats(path);
        }
        if let Some(path) = &self.receipt {
            options = options.reserve_receipt(path, Receipt::check_path);
        }
        if let Some(path) = self.meter.trace_path() {
            options = options.reserve_trace(path);
        }
        self.hyperparameters.apply(options)
    }

    /// Takes the steps and writes the results. After a signal it saves a checkpoint, and ends the process.
    fn train(&self, run: &mut Run, is_first: bool) -> Result<()> {
        let mut progress = is_first.then(|| Progress::new(run.trainer().losses(), run.last_step()));
        let trace = if is_first { self.meter.trace(run.trainer().model().device())? } else { None };
        let mut deferral = defer_signals(run);
        let mut is_stopping = false;
        while !is_stopping && let Some(report) = run.step()? {
            if deferral.is_none() {
                deferral = defer_signals(run);
            }
            if let Some(progress) = &mut progress {
                progress.show(report.loss, run.validation_losses().last());
            }
            is_stopping = run.agree_to_stop(deferral.as_ref().is_some_and(Deferral::is_waiting))?;
        }
        let trace = trace.map(Recording::finish);
        drop(progress);

        run.save_checkpoint()?;
        let signal = deferral.and_then(Deferral::take);
        if run.agree_to_stop(signal.is_some())? {
            if is_first {
                output::note(format_args!(
                    "saved step {} in {}; go on with --resume",
                    run.steps_taken(),
                    run.checkpoint_path().display()
                ));
            }
            interrupt::stop(signal.unwrap_or(interrupt::SIGTERM));
        }
        let summary = run.finish()?;
        if !is_first {
            return Ok(());
        }
        if let Some(path) = &self.receipt {
            let receipt = Receipt::of_run(run)?;
            receipt.write(path)?;
            if summary.losses.is_empty() {
                output::note("note: the receipt has no steps, so it will not hold");
            }
        }
        output::print_line(if self.json { summary.to_json() } else { self.describe(&summary) })?;
        self.meter.write_trace(trace)
    }

    fn describe(&self, summary: &RunSummary) -> String {
        let mut text = progress::curve(&summary.losses, &summary.validation);
        text += &format!("wrote {} after step {}", self.output.display(), summary.losses.len());
        if let Some(seconds) = summary.seconds_per_step {
            text += &format!(", at {seconds:.3} s a step");
        }
        if let Some(energy) = &summary.energy {
            let whose = if summary.workers.is_some() { " of the first worker" } else { "" };
            text += &format!("\nenergy{whose}: {energy}");
        }
        text + &format!("\nhash {}", summary.hash)
    }
}

/// Holds back a signal so that a checkpoint can be saved first, unless that checkpoint would replace an earlier run's.
/// Whoever stops a run that overwrites may want the earlier one.
fn defer_signals(run: &Run) -> Option<Deferral> {
    if run.keeps_earlier_run() { None } else { Some(Deferral::new(INTERRUPTED)) }
}
