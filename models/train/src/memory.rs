//! Refusing a run that cannot fit, before it takes its memory. A CPU's allocations succeed past the limit, and the system
//! then kills the process in its first step.

use isobit_core::{Error, ErrorKind, Reason, Result};
use isobit_lm::Model;
use serde::{Deserialize, Serialize};

use crate::TrainOptions;

/// What a run has yet to allocate.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct MemoryNeed {
    /// Weights, gradients and the optimiser's state.
    pub(crate) state: u64,
    /// `None` until the step has been planned.
    pub(crate) activations: Option<u64>,
}

/// Whether a model's device has the host's memory, which it takes only once a step touches it.
pub(crate) fn is_on_host(model: &Model) -> bool {
    model.device().backend() == "cpu"
}

impl MemoryNeed {
    pub(crate) fn plus(self, other: Self) -> Self {
        let activations = self.activations.unwrap_or(0) + other.activations.unwrap_or(0);
        Self { state: self.state + other.state, activations: Some(activations) }
    }

    /// The least that training all of a model's weights takes.
    pub(crate) fn of_full_run(model: &Model, options: &TrainOptions) -> Result<Self> {
        let copies = if options.optimizer.rule() == "adamw" { 4 } else { 2 };
        let state = model.parameter_count()? * copies * size_of::<f32>() as u64;
        Ok(Self { state, activations: None })
    }

    /// An error if the device is known to have less `free` memory. `group` is the sequences that run at once.
    pub(crate) fn expect_fits(
        &self,
        free: Option<u64>,
        options: &TrainOptions,
        group: usize,
        is_lora: bool,
    ) -> Result<()> {
        let needed = self.state + self.activations.unwrap_or(0);
        let Some(free) = free.filter(|&free| free < needed) else { return Ok(()) };
        let mut message = format!(
            "the run needs {} more for weights, gradients and the optimiser",
            gigabytes(self.state)
        );
        if let Some(activations) = self.activations {
            message += &format!(", and {} for activations", gigabytes(activations));
        }
        message += &format!(", but the device has {} free", gigabytes(free));
        let remedy = if self.state >= free {
            remedy(&state_flags(options, is_lora))
        } else {
            all_remedies(options, group, is_lora)
        };
        Err(Error::new(ErrorKind::Device, message)
            .with_reason(Reason::OutOfMemory)
            .with_remedy(remedy))
    }
}

/// The flags that would make a run smaller.
pub(crate) fn all_remedies(options: &TrainOptions, group: usize, is_lora: bool) -> String {
    let mut flags = Vec::new();
    if !options.recomputes {
        flags.push("--recompute");
    }
    if group > 1 {
        flags.push("--group 1");
    }
    flags.push("a shorter --seq");
    flags.extend(state_flags(options, is_lora));
    remedy(&flags)
}

fn state_flags(options: &TrainOptions, is_lora: bool) -> Vec<&'static str> {
    if is_lora {
        return vec!["a quantised --model", "a lower --lora"];
    }
    let mut flags = vec!["--lora 16"];
    if options.optimizer.rule() == "adamw" {
        flags.push("--optimizer sgd");
    }
    flags
}

fn remedy(flags: &[&str]) -> String {
    format!("try {}", flags.join(", or "))
}

fn gigabytes(bytes: u64) -> String {
    format!("{:.2} GB", bytes as f64 / 1e9)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_that_cannot_fit_is_told_the_flags_that_would_help() {
        let need = MemoryNeed { state: 4_000_000_000, activations: Some(3_000_000_000) };
        let options = TrainOptions::new();
        let refusal = |free, options: &TrainOptions, group| {
            need.expect_fits(Some(free), options, group, false).unwrap_err().to_string()
        };
        assert!(need.expect_fits(None, &options, 4, false).is_ok());
        assert!(need.expect_fits(Some(7_000_000_000), &options, 4, false).is_ok());
        let message = refusal(5_000_000_000, &options, 4);
        assert!(
            message.contains("3.00 GB for activations, but the device has 5.00 GB free"),
            "{message}"
        );
        assert!(message.contains("try --recompute, or --group 1"), "{message}");
        assert!(
            refusal(5_000_000_000, &options.clone().recompute(true), 1)
                .contains("try a shorter --seq")
        );
        assert!(refusal(3_000_000_000, &options, 4).ends_with("try --lora 16, or --optimizer sgd"));
    }
}
