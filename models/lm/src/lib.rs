//! Language models: from a folder, a GGUF file or a hub id to streamed text.
//!
//! | Module | Job |
//! |---|---|
//! | `model`, `options` | [`Model`]: loaded once, and shared |
//! | `request`, `response`, `choices`, `lines` | What every front asks and answers: alone, in a batch, or as JSON Lines |
//! | `conversation`, `generation` | One sequence with its KV cache, and the stream of its tokens |
//! | `batch`, `completion` | The scheduler of several prompts, and what one prompt has generated |
//! | `cache`, `pages` | The steps that extend sequences, and which tokens each page of a KV cache holds |
//! | [`decoder`], `graph_decoder` | What runs those steps on a device |
//! | `step`, `replay` | The graphs of a step, and recomputing a generation by prefill |
//! | `logits`, `sampler`, `adjustments`, `grammar` | Choosing a token from logits, with biases, penalties and a JSON Schema |
//! | `architecture` | Llama, Qwen2, Qwen3 and GPT-2 |
//! | `network`, `attention`, `parameters` | The layers that those are written in, and their tensors |
//! | `load`, `config`, `rope`, `weights` | Reading a Hugging Face folder |
//! | `gguf`, `random` | A GGUF file or a seeded model, presented as such a folder |
//! | `stops`, `stop_strings` | The tokens and the strings that end a generation |
//! | `scorer`, `encoder`, `text_file` | Scoring texts, embedding them, and reading files of them |
//! | `adapter` | LoRA adapters, in PEFT's format |
//! | `trainable`, `save` | Weights that can change, and writing a folder |
//! | `provenance`, `plugin_log` | For receipts: the hashes of a model's files, and the plug-ins that ran |
//! | `lru` | The small cache of programs and instances |
//!
//! Methods that are `#[doc(hidden)]` are for the other crates of the workspace.

mod adapter;
mod adjustments;
mod architecture;
mod attention;
mod batch;
mod cache;
mod choices;
mod completion;
mod config;
mod conversation;
pub mod decoder;
mod encoder;
mod generation;
mod gguf;
mod grammar;
mod graph_decoder;
mod lines;
mod load;
mod logits;
mod lru;
mod model;
mod network;
mod options;
mod pages;
mod parameters;
mod plugin_log;
mod provenance;
mod random;
mod replay;
mod request;
mod response;
mod rope;
mod sampler;
mod save;
mod scorer;
mod step;
mod stop_strings;
mod stops;
mod text_file;
mod trainable;
mod weights;

pub use adapter::{AdapterSource, Lora};
pub use adjustments::Adjustments;
pub use architecture::parameter_group;
pub use batch::{Batch, BatchStatus};
pub use choices::Choice;
pub use completion::Completion;
pub use config::Config;
pub use conversation::Conversation;
pub use encoder::{EmbedOptions, Embedder, EncodedText};
pub use generation::{Generation, Stop, Token, TopLogprob};
pub use lines::{LineResponse, LineResponses};
pub use model::Model;
pub use options::{Activations, Cancel, GenerateOptions, ModelOptions};
pub use plugin_log::{PluginLog, PluginUse};
pub use provenance::{AdapterFiles, ModelFiles, OriginKind};
pub use replay::ReplayedStep;
pub use request::{RawJson, Request};
pub use response::{PhaseEnergy, Response, ResponseOptions, ResponseStream, Timings};
pub use save::{SaveOptions, stage_finite_tensors};
pub use scorer::{Score, ScoreTotal, Scorer};
pub use text_file::{PlainText, TextFile, TextRecord};
