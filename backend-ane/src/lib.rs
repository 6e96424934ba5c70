//! The backend for Apple's Neural Engine, through Core ML. It computes in fp16, so every kernel is bounded.
//!
//! | Module | Job |
//! |---|---|
//! | `mil` | Building an ML Program, and writing it as an `.mlpackage` |
//! | `lower` | Each op as operations of such a program |
//! | `engine` | What runs a package: Core ML, or an evaluator for tests |
//! | `driver` | Any graph of those ops as one package, for `conform` and small programs |
//! | `chain` | A language model as shards with resident caches |

mod chain;
mod driver;
mod engine;
mod lower;
mod mil;

pub use chain::{Chain, ChainInput, ChainStep, DecodeGraph};
pub use engine::Placement;

/// The backend's name.
pub const NAME: &str = "ane";
