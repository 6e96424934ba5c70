//! What verifying a receipt found.

use std::fmt;

use isobit_core::{Error, ensure};

use crate::escape::{clip, printable};

/// The most characters that are shown of what differs, which may quote the receipt.
const MAX_DETAIL_CHARS: usize = 1000;

/// What verifying a [`Receipt`](crate::Receipt) found. It prints as a sentence.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// Every step that was recomputed gave what the receipt records.
    #[non_exhaustive]
    Holds {
        /// The number of steps that were recomputed.
        steps: usize,
        /// False if the generation was broken off, its end was cut from the receipt, or the replay of a training run
        /// stopped before the last step.
        finished: bool,
        /// Clauses for people on what limits the verdict, such as an answer that was cut short.
        caveats: Vec<String>,
    },
    /// Something is not as the receipt records.
    #[non_exhaustive]
    Differs {
        /// Which part is to blame.
        cause: Cause,
        /// The first step that differs, from 1. There is none if the difference was found without a replay, or
        /// leaves every step as it was.
        step: Option<usize>,
        /// What differs.
        detail: String,
    },
    /// The receipt is from a run with bounded kernels, whose bits no other device need give.
    #[non_exhaustive]
    Unverifiable {
        /// The ids of those kernels.
        bounded_kernels: Vec<String>,
    },
    /// Every step's logits are as recorded, but this build does not reproduce the mask of the receipt's JSON Schema, so
    /// nothing shows that the model chose the tokens.
    #[non_exhaustive]
    MaskNotReproduced {
        /// The first such step, from 1. The choices before it were checked.
        step: usize,
    },
}

/// Why a receipt does not hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// The model's files are not those that the receipt names.
    Model,
    /// The prompt, the data or a setting is not what the receipt was made with.
    Input,
    /// The output does not follow from the model and the input.
    Output,
    /// The checkpoint to start from is not the run's.
    Checkpoint,
    /// The delivered model, or file of outputs, is not the one that the run ends with.
    Result,
}

/// Why a check ends early.
pub(crate) enum Halt {
    /// The receipt does not hold.
    Verdict(Verdict),
    /// There can be no verdict.
    Error(Error),
}

/// The result of a check, which `?` can end with a verdict or with an error.
pub(crate) type Check<T = ()> = Result<T, Halt>;

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

/// A replay with bounded kernels would show nothing.
pub(crate) fn expect_exact(bounded_kernels: &[String]) -> isobit_core::Result<()> {
    ensure!(
        bounded_kernels.is_empty(),
        "verifying needs exact kernels, but the model has these: {}",
        bounded_kernels.join(", ")
    );
    Ok(())
}

impl Cause {
    /// Ends a check with this cause.
    pub(crate) fn halt(self, detail: impl ToString) -> Halt {
        Halt::Verdict(Verdict::Differs { cause: self, step: None, detail: detail.to_string() })
    }

    /// Ends a check with this cause, at a step that counts from 1.
    pub(crate) fn halt_at(self, step: usize, detail: impl ToString) -> Halt {
        Halt::Verdict(Verdict::Differs {
            cause: self,
            step: Some(step),
            detail: detail.to_string(),
        })
    }
}

impl Verdict {
    /// Whether every step that was recomputed gave what the receipt records.
    pub fn holds(&self) -> bool {
        matches!(self, Self::Holds { .. })
    }

    /// The first step that differs, from 1.
    pub fn step(&self) -> Option<usize> {
        match self {
            Self::Differs { step, .. } => *step,
            Self::MaskNotReproduced { step } => Some(*step),
            _ => None,
        }
    }

    /// Adds how the first release misread the model, if it did. That explains an output that differs from the start.
    pub(crate) fn with_misreading(mut self, misreading: Option<&str>) -> Self {
        if let Some(how) = misreading
            && let Self::Differs { cause: Cause::Output, step: Some(1), detail } = &mut self
        {
            *detail += &format!(
                ". If the receipt is from the first release, that misread this model: it {how}"
            );
        }
        self
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Model => "model",
            Self::Input => "input",
            Self::Output => "output",
            Self::Checkpoint => "checkpoint",
            Self::Result => "result",
        })
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sentence = match self {
            Self::Holds { steps, caveats, .. } => {
                let but = if caveats.is_empty() { "" } else { ", but " };
                format!(
                    "the receipt holds: every recomputed step gives its bits ({steps} in all){but}{}",
                    caveats.join("; ")
                )
            }
            Self::Differs { cause, step, detail } => {
                let from = step.map_or(String::new(), |step| format!(" from step {step}"));
                let detail = clip(detail, MAX_DETAIL_CHARS);
                format!("the receipt does not hold{from}, and the {cause} is the cause: {detail}")
            }
            Self::Unverifiable { bounded_kernels } => {
                format!(
                    "the receipt cannot be verified, since its run used bounded kernels: {}",
                    clip(&bounded_kernels.join(", "), MAX_DETAIL_CHARS)
                )
            }
            Self::MaskNotReproduced { step } => format!(
                "the receipt cannot be verified from step {step}, where this build does not reproduce its schema's mask. \
                 Its logits are right, but any tokens would have those; if another release made it, verify with that one"
            ),
        };
        f.write_str(&printable(&sentence))
    }
}
