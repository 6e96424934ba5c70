//! What verifying a receipt found.

use std::fmt;

/// What verifying a [`Receipt`](crate::Receipt) found. It prints as a sentence.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// Every step gave what the receipt records.
    #[non_exhaustive]
    Holds {
        /// The number of steps.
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
    /// The receipt is from a run with bounded kernels, whose bits no other device need give.
    #[non_exhaustive]
    Unverifiable {
        /// The ids of those kernels.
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
    /// Whether every step gave what the receipt records.
    pub fn holds(&self) -> bool {
        matches!(self, Self::Holds { .. })
    }

    /// The first step that differs, from 1.
    pub fn step(&self) -> Option<usize> {
        match self {
            Self::Differs { step, .. } => *step,
            _ => None,
        }
    }

    pub(crate) fn output_differs(step: Option<usize>, detail: impl ToString) -> Self {
        Self::Differs { cause: Cause::Output, step, detail: detail.to_string() }
    }

    pub(crate) fn input_differs(step: Option<usize>, detail: impl ToString) -> Self {
        Self::Differs { cause: Cause::Input, step, detail: detail.to_string() }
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
        // The sentence quotes the receipt, whose control characters could redraw a terminal's line as another verdict.
        f.write_str(&sentence.replace(char::is_control, "\u{fffd}"))
    }
}
