//! The loss on held-out data. It changes no bit of the run.

use isobit_core::float::with_standard_mode;
use isobit_core::{Hash, Result, ensure};
use serde::{Deserialize, Deserializer, Serialize};

use super::{RunMessage, RunOptions};
use crate::{Checkpoint, Dataset, Trainer};

/// The checkpoint's note that holds the [`ValidationHistory`].
pub(super) const VALIDATION_NOTE: &str = "isobit.validation";
/// By default, training takes this many times the held-out sequences between two validations. A forward pass costs a
/// third to a half of a step, so they then take about a tenth of the time.
const TRAINING_RATIO: usize = 4;

/// The mean loss of the held-out data's scored tokens, after a step.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ValidationLoss {
    /// The step's number, from 1.
    pub step: usize,
    /// The loss. In JSON, one that is not finite is null.
    #[serde(deserialize_with = "null_as_nan")]
    pub loss: f32,
}

fn null_as_nan<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f32, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or(f32::NAN))
}

/// A run's validation losses, with the hash of the data that they are of.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct ValidationHistory {
    data: String,
    pub(super) losses: Vec<ValidationLoss>,
}

impl ValidationHistory {
    /// The checkpoint's losses, unless they are of other data than the run now has.
    pub(super) fn resume(
        options: &RunOptions,
        checkpoint: Option<&Checkpoint>,
        validation: Option<&Validation>,
    ) -> Self {
        let note = checkpoint.and_then(|checkpoint| checkpoint.note(VALIDATION_NOTE));
        let saved: Self = note.and_then(|note| serde_json::from_str(note).ok()).unwrap_or_default();
        let note = match validation {
            Some(validation) if validation.hash.to_string() == saved.data => return saved,
            Some(_) => "the earlier validation losses are of other data, so they are left out",
            None => "this run has had validation so far; give --validation to go on with it",
        };
        if !saved.losses.is_empty() {
            options.send(RunMessage::Note(note.into()));
        }
        match validation {
            Some(validation) => Self { data: validation.hash.to_string(), losses: Vec::new() },
            None => saved,
        }
    }

    pub(super) fn to_note(&self) -> Option<String> {
        serde_json::to_string(self).ok().filter(|_| !self.losses.is_empty())
    }
}

pub(super) struct Validation {
    data: Dataset,
    pub(super) hash: Hash,
    /// The steps between two validations.
    pub(super) interval: usize,
}

impl Validation {
    pub(super) fn open(options: &RunOptions, trainer: &Trainer) -> Result<Option<Self>> {
        let Some(path) = &options.validation else { return Ok(None) };
        let settings = trainer.options();
        let data = Dataset::read_at_least(path, trainer.model(), settings.tokens)?;
        for note in data.notes() {
            options.send(RunMessage::Note(format!("{}: {note}", path.display())));
        }
        let default = (TRAINING_RATIO * data.sequence_count()).div_ceil(settings.batch);
        Ok(Some(Self {
            hash: data.hash(),
            data,
            interval: options.validate_every.unwrap_or(default),
        }))
    }

    /// Each sequence's log-probabilities are added in f64, and then the sequences' sums, in the file's order. Workers take
    /// the sequences in turn.
    pub(super) fn loss(&self, trainer: &Trainer) -> Result<f32> {
        let peers = trainer.peers.as_ref();
        let rank = peers.map_or(0, |peers| peers.workers.rank());
        let workers = peers.map_or(1, |peers| peers.workers.count());
        let mut own = Vec::new();
        let mut scored = 0;
        for index in 0..self.data.sequence_count() {
            let sequence = self.data.sequence(index);
            scored += sequence.mask.iter().filter(|&&is_scored| is_scored).count();
            if index % workers == rank {
                let logprobs = trainer.model().score(&sequence.tokens)?;
                let pairs =
                    logprobs.into_iter().zip(sequence.mask).filter(|&(_, is_scored)| is_scored);
                let sum = with_standard_mode(|| {
                    pairs.fold(0.0, |sum, (logprob, _)| sum + f64::from(logprob))
                });
                own.extend(sum.to_le_bytes());
            }
        }
        let all = match peers {
            Some(peers) => peers.gather("validating", &own)?,
            None => vec![own],
        };
        let count = self.data.sequence_count();
        ensure!(
            all.iter().map(Vec::len).sum::<usize>() == count * size_of::<f64>(),
            "the workers are out of step"
        );
        let sum_of =
            |index: usize| f64::from_le_bytes(all[index % workers].as_chunks().0[index / workers]);
        Ok(with_standard_mode(|| {
            (-(0..count).map(sum_of).fold(0.0, |total, sum| total + sum) / scored as f64) as f32
        }))
    }
}

#[test]
fn a_loss_that_is_not_finite_does_not_spoil_the_history() {
    let losses = [(1, 2.5), (2, f32::INFINITY)].map(|(step, loss)| ValidationLoss { step, loss });
    let note = ValidationHistory { data: "d".into(), losses: losses.into() }.to_note().unwrap();
    let read: ValidationHistory = serde_json::from_str(&note).unwrap();
    assert!(read.losses[0] == losses[0] && read.losses[1].loss.is_nan());
}
