//! Fine-tuning language models.
//!
//! A [`Trainer`] takes one step on any batch. A [`Run`] drives a trainer over a [`Dataset`], and keeps its checkpoints,
//! its log and the tuned model in a folder.
//!
//! | Module | Job |
//! |---|---|
//! | `run` | [`Run`]: the training loop and its files |
//! | `trainer`, `options` | [`Trainer`], and its settings |
//! | `graph`, `programs`, `statistics` | The graphs of one step, running them, and what they measure |
//! | `memory` | Refusing a run that cannot fit |
//! | `workers` | Sharing each step among several processes |
//! | `sequence`, `data` | One example, and files of examples |
//! | `checkpoint` | The file that a trainer resumes from |
//!
//! Methods that are `#[doc(hidden)]` are for the receipt crate.

mod checkpoint;
mod data;
mod graph;
mod memory;
mod options;
mod programs;
mod run;
mod sequence;
mod statistics;
mod trainer;
mod workers;

pub use checkpoint::Checkpoint;
pub use data::Dataset;
pub use graph::Forward;
pub use options::TrainOptions;
pub use run::{Run, RunMessage, RunOptions, RunSummary, ValidationLoss};
pub use sequence::Sequence;
pub use statistics::GroupStatistics;
pub use trainer::{AuditTrail, StepReport, Trainer};
pub use workers::Workers;
