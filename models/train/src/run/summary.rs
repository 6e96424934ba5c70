//! The result of a run, with its speed and energy.

use isobit_core::Hash;
use isobit_energy::MeanEnergy;
use isobit_formats::json::{as_f64, as_hex};
use serde::Serialize;

use super::ValidationLoss;

/// What a finished [`Run`](super::Run) gives. In JSON it is what `isobit train --json` prints.
///
/// Speed and energy cover the steps since the run was opened, so they are `None` if it had none left to take.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RunSummary {
    /// The bounded kernels in the step's program. With none, any exact backend gives the same steps.
    pub bounded_kernels: Vec<String>,
    /// The joules of a step, if they were [asked for](super::RunOptions::energy).
    pub energy: Option<MeanEnergy>,
    /// The hash of the final weights and optimiser state.
    #[serde(serialize_with = "as_hex")]
    pub hash: Hash,
    /// The loss of every step, including those before a resumed checkpoint.
    #[serde(serialize_with = "as_f64")]
    pub losses: Vec<f32>,
    /// The median time of a step, without logging and checkpoints.
    pub seconds_per_step: Option<f64>,
    /// The losses on held-out data, including those before a resumed checkpoint.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub validation: Vec<ValidationLoss>,
    /// How many workers shared the steps, if several did. The energy is then only this worker's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workers: Option<usize>,
}

impl RunSummary {
    /// The summary as one line of JSON.
    pub fn to_json(&self) -> String {
        // Strings, numbers and structs of them cannot fail.
        serde_json::to_string(self).unwrap_or_default()
    }
}
