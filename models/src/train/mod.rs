//! Fine-tuning.
//!
//! | Module | Job |
//! |---|---|
//! | `trainer`, `options` | [`Trainer`], and how to set one up |
//! | `graph`, `statistics` | The graph of one step, and what it measures |
//! | `sequence`, `dataset` | One example, and files of them |
//! | `checkpoint` | The file that a run resumes from |

mod checkpoint;
mod dataset;
mod graph;
mod options;
mod sequence;
mod statistics;
mod trainer;

pub use checkpoint::Checkpoint;
pub use dataset::Dataset;
pub use graph::Forward;
pub use options::TrainOptions;
pub use sequence::Sequence;
pub use statistics::GroupStatistics;
pub(crate) use trainer::History;
pub use trainer::{StepReport, Trainer};
