//! One file for each command. Each `run` gives the exit code, or an error for exit code 2.

pub(crate) mod bench;
pub(crate) mod bench_onnx;
pub(crate) mod bench_op;
#[cfg(feature = "ane")]
pub(crate) mod chain;
pub(crate) mod chat;
pub(crate) mod completions;
pub(crate) mod conform;
pub(crate) mod devices;
pub(crate) mod diff;
pub(crate) mod embed;
pub(crate) mod energy;
pub(crate) mod export;
pub(crate) mod generate;
pub(crate) mod logits;
pub(crate) mod merge;
pub(crate) mod op;
pub(crate) mod run;
pub(crate) mod score;
#[cfg(feature = "server")]
pub(crate) mod serve;
pub(crate) mod train;
pub(crate) mod verify;
