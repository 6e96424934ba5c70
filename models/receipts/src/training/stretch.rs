//! The steps of a run that are replayed, and the checkpoint that they start from.
//!
//! A stretch shows that its end state follows from its start state. Stretches that meet at checkpoints therefore check
//! a whole run, since the receipt has one hash for each meeting point.

use std::path::{Path, PathBuf};

use isobit_core::{Error, ensure};
use isobit_formats::folder::{checkpoint_at, kept_checkpoint_step};
use isobit_train::{Checkpoint, TrainOptions, Trainer};

use super::TrainingRecord;
use crate::verdict::{Check, Halt};
use crate::{Cause, VerifyOptions};

pub(super) struct Stretch {
    /// Without one, the stretch starts from the model's own weights.
    start: Option<(PathBuf, Checkpoint)>,
    /// The number of steps before the stretch.
    pub(super) skipped: usize,
    /// The stretch's last step.
    pub(super) last: usize,
}

impl Stretch {
    /// Reads only the checkpoint's header.
    pub(super) fn choose(
        record: &TrainingRecord,
        settings: &TrainOptions,
        options: &VerifyOptions,
    ) -> Check<Self> {
        let last = choose_last(record, options)?;
        let Some(given) = &options.from else { return Ok(Self { start: None, skipped: 0, last }) };
        if record.checkpoints.is_none() {
            let problem =
                "the receipt has format 1, which lists no checkpoints; verify it without --from";
            return Err(Error::unsupported(problem).into());
        }
        let path = checkpoint_at(given);
        let checkpoint = Checkpoint::open(&path)?;
        check_header(record, &checkpoint, &path)?;
        checkpoint
            .expect_same_settings(settings)
            .map_err(|_| foreign(&path, "it has other settings"))?;
        let skipped = checkpoint.losses().len();
        if skipped >= last {
            let problem = format!(
                "is at step {skipped}, and the replay ends at step {last}, so there is nothing to check; give --from \
                 an earlier checkpoint"
            );
            return Err(Error::invalid(problem).about(path.display()).into());
        }
        Ok(Self { start: Some((path, checkpoint)), skipped, last })
    }

    /// Puts a new trainer in the state that the stretch starts from.
    pub(super) fn enter(&self, record: &TrainingRecord, trainer: &mut Trainer) -> Check {
        let Some((path, checkpoint)) = &self.start else { return Ok(()) };
        // The first release kept other files. The replay does not depend on these in any case.
        if !record.may_be_from_first_release()
            && let Some(name) = checkpoint.changed_document(trainer.model())?
        {
            return Err(foreign(path, &format!("its {name} is not the model's")));
        }
        if trainer.skip_to(checkpoint)?.to_string() != checkpoint.state_hash() {
            return Err(foreign(path, "its tensors do not have the hash that the receipt records"));
        }
        Ok(())
    }
}

fn choose_last(record: &TrainingRecord, options: &VerifyOptions) -> isobit_core::Result<usize> {
    let total = record.steps.len();
    let last = options.to.unwrap_or(total);
    ensure!(
        (1..=total).contains(&last),
        "--to must be from 1 to the run's {total} steps, not {last}"
    );
    ensure!(
        options.result.is_none() || last == total,
        "--result needs the replay to reach step {total}, where the run ends; leave out --to"
    );
    Ok(last)
}

fn check_header(record: &TrainingRecord, checkpoint: &Checkpoint, path: &Path) -> Check {
    let step = checkpoint.losses().len();
    // An auditor who trusts the name would take a shorter stretch for the one that they asked for.
    if kept_checkpoint_step(path).is_some_and(|named| named != step) {
        return Err(foreign(path, &format!("it is at step {step}, whatever its name says")));
    }
    let Some(hash) = record.state_hash(step) else {
        return Err(foreign(path, &format!("the receipt has no checkpoint at step {step}")));
    };
    if hash != checkpoint.state_hash() {
        return Err(foreign(path, &format!("the receipt has another state at step {step}")));
    }
    if checkpoint.losses() != &record.losses[..step]
        || checkpoint.step_hashes() != &record.steps[..step]
    {
        return Err(foreign(path, "its earlier steps are not those that the receipt records"));
    }
    Ok(())
}

fn foreign(path: &Path, reason: &str) -> Halt {
    Cause::Checkpoint.halt(format!("{path:?} is not the run's: {reason}"))
}
