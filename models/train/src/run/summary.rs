//! The result of a run, with its speed and energy.

use isobit_core::Hash;
use isobit_energy::MeanEnergy;
use serde::{Serialize, Serializer};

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
}

impl RunSummary {
    /// The summary as one line of JSON.
    pub fn to_json(&self) -> String {
        // Strings, numbers and structs of them cannot fail.
        serde_json::to_string(self).unwrap_or_default()
    }
}

fn as_hex<S: Serializer>(hash: &Hash, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(hash)
}

/// Most readers of JSON parse into an f64, which then holds each value exactly.
fn as_f64<S: Serializer>(values: &[f32], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(values.iter().map(|&value| f64::from(value)))
}

/// Sorts the values, and gives their median if there are any.
pub(super) fn median(values: &mut [f64]) -> Option<f64> {
    if values.is_empty() {
        return None;
    }
    values.sort_by(f64::total_cmp);
    let lower = values[(values.len() - 1) / 2];
    let upper = values[values.len() / 2];
    Some((lower + upper) / 2.0)
}
