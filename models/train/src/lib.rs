//! Fine-tuning.
//!
//! | Module | Job |
//! |---|---|
//! | `trainer`, `options` | [`Trainer`], and how to set one up |
//! | `graph`, `statistics` | The graph of one step, and what it measures |
//! | `sequence`, `dataset` | One example, and files of them |
//! | `data_text`, `record`, `columns` | A data file's records, their layouts, and their other fields |
//! | `corpus`, `replies` | Records as tokens, and which of those are scored |
//! | `checkpoint` | The file that a run resumes from |

mod checkpoint;
mod columns;
mod corpus;
mod data_text;
mod dataset;
mod graph;
mod options;
mod record;
mod replies;
mod sequence;
mod statistics;
mod trainer;

pub use checkpoint::Checkpoint;
pub use dataset::Dataset;
pub use graph::Forward;
pub use options::TrainOptions;
pub use sequence::Sequence;
pub use statistics::GroupStatistics;
pub use trainer::History;
pub use trainer::{StepReport, Trainer};

/// The only element of an output.
fn single<T: isobit_core::Element + Default>(
    instance: &isobit_runtime::Instance,
    output: &str,
) -> isobit_core::Result<T> {
    let mut value = [T::default()];
    instance.get_values(output, &mut value)?;
    Ok(value[0])
}
