//! What verifying a receipt found.

use std::fmt;

/// What verifying a [`Receipt`](crate::Receipt) found. It prints as a sentence.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// Every step gave what the receipt records.
    #[non_exhaustive]
    Holds {
        /// How many there were.
        steps: usize,
        /// False if the generation was broken off, or its end was cut from the receipt.
        finished: bool,
    },
    /// Something is not as the receipt records.
    #[non_exhaustive]
    Differs {
        /// Which part is to blame.
        cause: Cause,
        /// The first step that differs, from 1. A change can leave every step as it was.
        step: Option<usize>,
        /// What differs.
        detail: String,
    },
    /// It is from a run with bounded kernels, whose bits no other device need give.
    #[non_exhaustive]
    Unverifiable {
        /// Their ids.
        bounded_kernels: Vec<String>,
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
}

impl Verdict {
    /// The first step that differs, from 1.
    pub fn step(&self) -> Option<usize> {
        if let Self::Differs { step, .. } = self { *step } else { None }
    }

    /// Adds that the first release misread the model in this way, if that would explain the verdict.
    pub(crate) fn after_misreading(mut self, how: Option<&str>) -> Self {
        if let (Self::Differs { cause: Cause::Output, step: Some(1), detail }, Some(how)) =
            (&mut self, how)
        {
            *detail += &format!(
                ". If the receipt is from the first release, that misread this model: it {how}"
            );
        }
        self
    }

    pub(crate) fn output(step: Option<usize>, detail: impl Into<String>) -> Self {
        Self::Differs { cause: Cause::Output, step, detail: detail.into() }
    }

    pub(crate) fn input(step: Option<usize>, detail: impl ToString) -> Self {
        Self::Differs { cause: Cause::Input, step, detail: detail.to_string() }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Model => "model",
            Self::Input => "input",
            Self::Output => "output",
        })
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sentence = match self {
            Self::Holds { steps, finished } => {
                let caveat = if *finished {
                    ""
                } else {
                    ", but it is unfinished: the model would have gone on"
                };
                format!("the receipt holds: every step gives its bits ({steps} in all){caveat}")
            }
            Self::Differs { cause, step, detail } => {
                let from = step.map_or(String::new(), |step| format!(" from step {step}"));
                format!("the receipt does not hold{from}, and the {cause} is the cause: {detail}")
            }
            Self::Unverifiable { bounded_kernels } => {
                format!(
                    "the receipt cannot be verified, since its run used bounded kernels: {}",
                    bounded_kernels.join(", ")
                )
            }
        };
        // It quotes the receipt, whose control characters could redraw a terminal's line as another verdict.
        f.write_str(&sentence.replace(char::is_control, "\u{fffd}"))
    }
}
