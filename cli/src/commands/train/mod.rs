//! The `train` command.
//!
//! | Module | Job |
//! |---|---|
//! | `settings` | The flags that define a run, on top of a checkpoint's |
//! | `paths` | The files that it reads and writes |
//! | `saver`, `schedule` | Writing checkpoints, and when |
//! | `overwrite` | Keeping a run that is being replaced apart from the new one |
//! | `stats`, `logged` | The `--stats` log, and what an existing one holds |
//! | `progress` | The bar and the loss curve |

mod logged;
mod overwrite;
mod paths;
mod progress;
mod saver;
mod schedule;
mod settings;
mod stats;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use isobit::energy::Recording;
use isobit::internal::files::output::OutputFile;
use isobit::train::{Checkpoint, Dataset, TrainOptions, Trainer};
use isobit::{Error, ErrorKind, Hash, Result};
use serde_json::json;

use self::overwrite::Overwrite;
use self::progress::Progress;
use self::saver::Saver;
use self::schedule::Schedule;
use self::settings::RunSettings;
use self::stats::{Replace, StatsLog};
use crate::interrupt::{self, Deferral};
use crate::metering::{MeterArgs, Spent, median};
use crate::options::{IsModelGiven, ModelArgs};
use crate::output;

/// Fine-tune a model on a text or JSON Lines file
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  isobit train --data notes.txt --steps 10 -o tuned\n  \
isobit train --data notes.txt --steps 20 -o tuned --resume")]
pub(crate) struct Train {
    /// A text, or a .jsonl or .json file of records: texts, chats, prompts with completions, or ids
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
    /// Steps between checkpoints; one is always written at the end [default: 100]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    checkpoint_every: Option<u32>,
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
    is_model_given: IsModelGiven,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    meter: MeterArgs,
}

impl Train {
    pub(crate) fn run(self) -> Result<ExitCode> {
        // What the folder holds can change until it is ours, so nothing is read or checked before this.
        let _lock = self.claim_output()?;
        self.check_paths()?;
        let replaces = self.finds_another_run();
        let overwrite = replaces.then(|| Overwrite::begin(&self.output)).transpose()?;

        let checkpoint = self.checkpoint()?;
        let mut options = self
            .settings
            .options(checkpoint.as_ref(), self.steps)?
            .statistics(self.stats.is_some());
        if let Some(group) = self.group {
            options = options.group(group);
        }
        options.check()?;
        let seed = self.settings.seed(checkpoint.as_ref())?;
        if let Some(checkpoint) = &checkpoint
            && self.is_model_given.0
        {
            let source = &self.model.source;
            checkpoint.expect_model(&source.model, &source.options(self.model.device.compile()))?;
        }

        let (mut trainer, mut data) = self.start(checkpoint.as_ref(), &options)?;
        if let Some(seed) = seed {
            data = data.shuffled(seed);
        }
        self.meter.prepare(trainer.model().device().clone())?;
        let data_hash = data.hash().to_string();
        let order = settings::order(seed);
        let mut saver = Saver {
            folder: &self.output,
            notes: &[("data", &data_hash), ("order", &order)],
            log: self.open_log(trainer.losses(), replaces)?,
            saved: checkpoint.map(|checkpoint| checkpoint.losses().len()),
        };
        if let Some(overwrite) = overwrite {
            overwrite.confirm();
            output::note(
                "note: the earlier run stays until this one's first checkpoint, and Ctrl-C before then keeps it",
            );
        } else {
            overwrite::call_off(&self.output)?;
        }

        match self.train(&mut trainer, &data, options.get_batch(), &mut saver, replaces) {
            Err(error) if error.kind() == ErrorKind::Diverged => {
                if let Some(log) = &saver.log {
                    log.keep();
                }
                output::note(format_args!(
                    "error: {error}; try a new run with a lower --lr, or with --clip"
                ));
                if let Some(step) = saver.saved {
                    output::note(format_args!(
                        "`--resume --steps {step}` writes the checkpoint's model to start it from"
                    ));
                }
                Ok(ExitCode::FAILURE)
            }
            result => result.map(|()| ExitCode::SUCCESS),
        }
    }

    fn open_log(&self, losses: &[f32], replaces: bool) -> Result<Option<StatsLog>> {
        let Some(path) = &self.stats else { return Ok(None) };
        let replace = if replaces {
            Replace::AtCheckpoint
        } else if self.overwrite {
            Replace::Now
        } else {
            Replace::Never
        };
        StatsLog::open(path, losses, replace).map(Some)
    }

    /// Takes the steps and writes the results. `replaces` says that the folder holds another run's checkpoint.
    fn train(
        &self,
        trainer: &mut Trainer,
        data: &Dataset,
        batch_size: usize,
        saver: &mut Saver<'_>,
        replaces: bool,
    ) -> Result<()> {
        let done = trainer.losses().len();
        let steps = self.steps as usize;
        let schedule = Schedule::new(self.checkpoint_every, trainer)?;
        let mut progress = Progress::new(trainer.losses(), steps);
        let mut seconds = Vec::new();
        let mut is_idle = false;

        let trace = self.meter.trace(trainer.model().device())?;
        let recording = self.meter.record(trainer.model().device())?;
        // Whoever stops a run that overwrites may want the old checkpoint, so an interruption never replaces that.
        let defer = || {
            Deferral::new(
                "\ninterrupted: saving a checkpoint after this step; interrupt again to stop without one",
            )
        };
        let mut deferral = (!replaces).then(defer);
        for batch in data.batches(batch_size, done).take(steps - done) {
            let start = Instant::now();
            let report = trainer.step(&batch)?;
            seconds.push(start.elapsed().as_secs_f64());
            if report.rate == 0.0 && !std::mem::replace(&mut is_idle, true) {
                output::note(format_args!(
                    "note: the learning rate is 0 from step {}, so the weights no longer change",
                    report.step
                ));
            }
            progress.show(report.loss);
            if let Some(log) = &mut saver.log {
                log.write(&report)?;
            }
            if deferral.as_ref().is_some_and(Deferral::is_waiting) {
                break;
            }
            if report.step < steps && schedule.is_due(report.step, saver.saved.unwrap_or(0)) {
                saver.save(trainer)?;
                deferral.get_or_insert_with(defer);
            }
        }

        let spent = Spent::of(recording, seconds.len(), "step");
        let trace = trace.map(Recording::finish);
        drop(progress);
        let hash = saver.save(trainer)?;
        if let Some(signal) = deferral.and_then(Deferral::take) {
            let step = trainer.losses().len();
            output::note(format_args!(
                "saved step {step} in {}; go on with --resume",
                saver.path().display()
            ));
            interrupt::stop(signal);
        }
        trainer.model().save(&self.output)?;
        if let Some(path) = &self.receipt {
            let receipt = isobit::models::Receipt::of_training(trainer, data)?;
            receipt.write(OutputFile::new(path)?.path())?;
        }
        self.summarise(trainer, hash, (!seconds.is_empty()).then(|| median(&mut seconds)), spent)?;
        self.meter.write_trace(trace)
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
            let data = Dataset::read_again(&self.data, trainer.model(), options.get_tokens())?;
            if checkpoint.note("data") != Some(&data.hash().to_string()) {
                return Err(Error::invalid(
                    data.mismatch("of the run that the checkpoint is from"),
                ));
            }
            show_notes(&data);
            output::note(format_args!("resuming after step {}", trainer.losses().len()));
            (trainer, data)
        } else {
            // The checkpoint needs the files' hashes. Taking them now also shows exactly whether a file changes later.
            let loading = source.options(self.model.device.compile()).for_receipts(true);
            let model = isobit::models::Model::load_with(&source.model, &device, &loading)?;
            let data = match self.settings.seq {
                Some(tokens) => Dataset::read(&self.data, &model, tokens)?,
                None => Dataset::read_whole(&self.data, &model)?,
            };
            show_notes(&data);
            (Trainer::new(&model, &options.clone().tokens(data.sequence_tokens()))?, data)
        };
        crate::options::note_bounded(&trainer.program().plan().bounded_kernels());
        output::note(format_args!(
            "{device}: training on {} sequences of up to {} tokens, {} a step",
            data.sequence_count(),
            data.sequence_tokens(),
            options.get_batch()
        ));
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

fn show_notes(data: &Dataset) {
    data.notes().iter().for_each(|note| output::note(format_args!("note: {note}")));
}
