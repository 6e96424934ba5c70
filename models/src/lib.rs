//! Language models: from a folder or a hub id to streamed text.
//!
//! | Module | Job |
//! |---|---|
//! | `model`, `options` | [`Model`]: loaded once, and shared |
//! | `conversation`, `generation` | One sequence with its KV cache, and the stream of its tokens |
//! | `llama`, `network`, `parameters` | The architecture, the layers that it is written in, and its tensors |
//! | `step` | The graph of one step of generation |
//! | `trainable`, `train`, `save` | Weights that can change, fine-tuning, and writing a folder |
//! | `folder`, `config`, `weights` | Reading a Hugging Face folder |
//! | `text`, `chat` | The tokenizer and the chat template |
//! | `hub`, `random` | Models that are downloaded, and models that are seeded |
//! | `recent` | The small cache of programs and instances |

mod chat;
mod config;
mod conversation;
mod folder;
mod generation;
#[cfg(feature = "hub")]
mod hub;
mod llama;
mod model;
mod network;
mod options;
mod parameters;
mod random;
mod recent;
mod save;
mod step;
mod text;
mod train;
mod trainable;
mod weights;

pub use chat::Message;
pub use conversation::Conversation;
pub use generation::{Generation, Stop, Token};
pub use model::Model;
pub use options::{Cancel, Download, GenerateOptions, ModelOptions};
pub use train::{
    Checkpoint, Dataset, Forward, GroupStatistics, Sequence, StepReport, TrainOptions, Trainer,
};
