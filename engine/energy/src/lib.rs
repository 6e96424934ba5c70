//! Joules, each figure with its source. `docs/energy.md` explains the labels and the meters.
//!
//! | Module | Job |
//! |---|---|
//! | `figure`, `energy` | A number with its [`Source`], and the [`Energy`] of a stretch of time |
//! | `mean`, `median` | The energy of a token, a step or a call, and the middle of repeated measurements |
//! | `meter`, `options`, `status` | Which counters cover a device, and when an estimate stands in |
//! | `counters` | RAPL, NVML and `powermetrics` |
//! | `gauge`, `zone` | Watching counters: their period, their wraps and their faults |
//! | `coefficients`, `fit` | The estimate, and fitting it to a meter |
//! | `small_file` | Reading a short text, up to a limit |

mod coefficients;
mod counters;
mod energy;
mod figure;
mod fit;
mod gauge;
mod mean;
mod median;
mod meter;
mod options;
mod small_file;
mod status;
mod zone;

pub use coefficients::{Activity, Coefficients, EnergyModel, Processor};
pub use energy::{Energy, Part, Power};
pub use figure::{Joules, Source, Watts};
pub use fit::Fit;
pub use mean::MeanEnergy;
pub use median::median;
pub use meter::{Meter, Window};
pub use options::MeterOptions;
pub use status::MeterStatus;

fn unavailable(reason: impl Into<String>) -> isobit_core::Error {
    isobit_core::Error::new(isobit_core::ErrorKind::Unavailable, reason)
}
