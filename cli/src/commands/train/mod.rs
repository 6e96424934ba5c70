//! The `train` command.
//!
//! | Module | Job |
//! |---|---|
//! | `settings` | The flags that define a run, on top of a checkpoint's |
//! | `paths` | The files that it reads and writes |
//! | `progress`, `stats` | The bar and the loss curve, and the `--stats` log |

mod paths;
mod progress;
mod settings;
mod stats;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use isobit::energy::Recording;
use isobit::train::{Checkpoint, Dataset, TrainOptions, Trainer};
use isobit::{Error, ErrorKind, Hash, Result};
use serde_json::json;

use self::progress::Progress;
use self::settings::RunSettings;
use self::stats::StatsLog;
use crate::interrupt::{self, Deferral};
use crate::metering::{MeterArgs, Spent, median};
use crate::options::ModelArgs;
use crate::output;

const CHECKPOINT: &str = "checkpoint.isobit";

/// Fine-tune a model on a text or JSON Lines file
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  isobit train --data notes.txt --steps 10 -o tuned\n  \
isobit train --data notes.txt --steps 20 -o tuned --resume")]
pub(crate) struct Train {
    /// UTF-8 text, or a .jsonl file of `text`, `messages`, `prompt` and `completion`, or `input_ids`
    #[arg(long, value_name = "F")]
    data: PathBuf,
    /// The step to stop after, counting those before a checkpoint
    #[arg(long, value_name = "N")]
    steps: u32,
    /// The folder for the model and the checkpoint
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Go on from a checkpoint, with its model and settings [default: the one in the output folder]
    #[arg(long, value_name = "CHECKPOINT")]
    resume: Option<Option<PathBuf>>,
    /// Replace a model or a checkpoint that the output folder holds
    #[arg(long)]
    overwrite: bool,
    /// Steps between checkpoints; one is always written at the end
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    checkpoint_every: u32,
    /// Sequences that run at once; fewer take less memory, and change no bit [default: 1024 tokens' worth]
    #[arg(long, value_name = "N")]
    group: Option<usize>,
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
    settings: RunSettings,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    meter: MeterArgs,
}

impl Train {
    pub(crate) fn run(self) -> Result<ExitCode> {
        let mut saved = None;
        match self.train(&mut saved) {
            Err(error) if error.kind() == ErrorKind::Diverged => {
                output::note(format_args!(
                    "error: {error}; try a new run with a lower --lr, or with --clip"
                ));
                let advise = |step: &usize| {
                    output::note(format_args!(
                        "`--resume --steps {step}` writes the checkpoint's model to start it from"
                    ))
                };
                saved.inspect(advise);
                Ok(ExitCode::FAILURE)
            }
            result => result,
        }
    }

    /// `saved` follows the step of the last checkpoint.
    fn train(&self, saved: &mut Option<usize>) -> Result<ExitCode> {
        let (checkpoint, steps) = (self.checkpoint()?, self.steps as usize);
        let options = self
            .settings
            .options(checkpoint.as_ref(), self.steps)?
            .statistics(self.stats.is_some());
        let options = self.group.into_iter().fold(options, TrainOptions::group);
        options.check()?;
        let seed = self.settings.seed(checkpoint.as_ref())?;
        self.check_paths()?;

        let (mut trainer, data) = self.start(checkpoint.as_ref(), &options)?;
        let data = seed.into_iter().fold(data, Dataset::shuffled);
        let (data_hash, order) = (data.hash().to_string(), settings::order(seed));
        let (path, notes) =
            (self.output.join(CHECKPOINT), [("data", &*data_hash), ("order", &*order)]);
        let done = trainer.losses().len();
        let _lock = self.claim_output()?;
        let draft =
            self.receipt.as_deref().map(crate::paths::OutputFile::for_receipt).transpose()?;
        let device = self.meter.prepare(trainer.model().device().clone())?;
        let mut log = self
            .stats
            .as_deref()
            .map(|path| StatsLog::open(path, trainer.losses(), self.overwrite))
            .transpose()?;
        *saved = checkpoint.is_some().then_some(done);

        let (mut progress, mut seconds, mut is_idle) =
            (Progress::new(done, steps), Vec::new(), false);

        let (trace, recording) = (self.meter.trace(&device)?, self.meter.record(&device)?);
        // Whoever stops a run that overwrites may want the old checkpoint, so an interruption never replaces that.
        let defer = || {
            Deferral::new(
                "\ninterrupted: saving a checkpoint after this step; interrupt again to stop without one",
            )
        };
        let mut deferral = (!self.overwrite).then(defer);
        for batch in data.batches(options.get_batch(), done).take(steps - done) {
            let (start, report) = (Instant::now(), trainer.step(&batch)?);
            seconds.push(start.elapsed().as_secs_f64());
            if report.rate == 0.0 && !std::mem::replace(&mut is_idle, true) {
                output::note(format_args!(
                    "note: the learning rate is 0 from step {}, so the weights no longer change",
                    report.step
                ));
            }
            progress.show(trainer.losses());
            log.as_mut().map(|log| log.write(&report)).transpose()?;
            if deferral.as_ref().is_some_and(Deferral::is_waiting) {
                break;
            } else if report.step.is_multiple_of(self.checkpoint_every as usize)
                && report.step < steps
            {
                trainer.save_checkpoint(&path, &notes)?;
                *saved = Some(report.step);
                deferral.get_or_insert_with(defer);
            }
        }

        let (spent, trace) =
            (Spent::of(recording, seconds.len(), "step"), trace.map(Recording::finish));
        drop(progress);
        let hash = trainer.save_checkpoint(&path, &notes)?;
        if let Some(signal) = deferral.and_then(Deferral::take) {
            let step = trainer.losses().len();
            output::note(format_args!(
                "saved step {step} in {}; go on with --resume",
                path.display()
            ));
            interrupt::stop(signal);
        }
        trainer.model().save(&self.output)?;
        if let Some(draft) = draft {
            let receipt = isobit::models::Receipt::of_training(&trainer, &data)?;
            receipt.write(draft.path())?;
        }
        self.summarise(&trainer, hash, (!seconds.is_empty()).then(|| median(&mut seconds)), spent)?;
        self.meter.write_trace(trace).map(|()| ExitCode::SUCCESS)
    }

    fn start(
        &self,
        checkpoint: Option<&Checkpoint>,
        options: &TrainOptions,
    ) -> Result<(Trainer, Dataset)> {
        let (source, device) = (&self.model.source, self.model.device.open()?);
        let (trainer, data) = if let Some(checkpoint) = checkpoint {
            let trainer = Trainer::resume(
                checkpoint,
                &device,
                &source.options(self.model.device.compile()),
                options,
            )?;
            let data = Dataset::read(&self.data, trainer.model(), options.get_tokens())?;
            if checkpoint.note("data") != Some(&data.hash().to_string()) {
                return Err(Error::io(
                    &self.data,
                    "is not the data of the run that the checkpoint is from",
                ));
            }
            output::note(format_args!("resuming after step {}", trainer.losses().len()));
            (trainer, data)
        } else {
            let model = source.load(&device, self.model.device.compile())?;
            let data = Dataset::read(&self.data, &model, options.get_tokens())?;
            (Trainer::new(&model, options)?, data)
        };
        crate::options::note_bounded(&trainer.program().plan().bounded_kernels());
        let (longest, tokens) = (data.longest_record(), options.get_tokens());
        if longest > tokens {
            output::note(format_args!(
                "note: records longer than --seq {tokens} are cut, so an answer may not see its prompt; --seq {longest} fits them all"
            ));
        }
        let (count, batch) = (data.sequences().len(), options.get_batch());
        output::note(format_args!("{device}: training on {count} sequences, {batch} a step"));
        Ok((trainer, data))
    }

    fn summarise(
        &self,
        trainer: &Trainer,
        hash: Hash,
        seconds: Option<f64>,
        spent: Option<Spent>,
    ) -> Result<()> {
        let losses = trainer.losses();
        if self.json {
            output::print_line(json!({
                "losses": losses,
                "hash": hash.to_string(),
                "seconds_per_step": seconds,
                "energy": spent.as_ref().map(Spent::json),
                "bounded_kernels": trainer.program().plan().bounded_kernels(),
            }))?;
        } else {
            let speed =
                seconds.map_or(String::new(), |seconds| format!(", at {seconds:.3} s a step"));
            let energy = spent.map_or(String::new(), |spent| format!("\nenergy: {spent}"));
            let (curve, folder) = (progress::curve(losses), self.output.display());
            output::print_line(format_args!(
                "{curve}wrote {folder} after step {}{speed}{energy}\nhash {hash}",
                losses.len()
            ))?;
        }
        Ok(())
    }
}
