//! Language models: from a folder or a hub id to streamed text.
//!
//! | Module | Job |
//! |---|---|
//! | `model`, `options` | [`Model`]: loaded once, and shared |
//! | `conversation`, `generation` | One sequence with its KV cache, and the stream of its tokens |
//! | `completion`, `batch` | What a prompt has generated, and several prompts at once |
//! | `receipt` | Records of a run that anyone can verify |
//! | `architecture` | Llama, Qwen2, Qwen3 and GPT-2 |
//! | `network`, `attention`, `parameters` | The layers that those are written in, and their tensors |
//! | `step` | The graph of one step of generation |
//! | `sharded` | The same on the Neural Engine |
//! | `trainable`, `train`, `save` | Weights that can change, fine-tuning, and writing a folder |
//! | `folder`, `config`, `weights`, `data_file`, `file_stamp` | Reading a Hugging Face folder |
//! | `gguf` | Reading a GGUF file as such a folder |
//! | `text`, `chat` | The tokenizer and the chat template |
//! | `locate` | From a model's name to its folder |
//! | `stops` | The tokens that end a generation |
//! | `input`, `json` | Text and JSON as users write them |
//! | `hub`, `random` | Models that are downloaded, and models that are seeded |
//! | `recent` | The small cache of programs and instances |

mod architecture;
mod attention;
mod batch;
mod chat;
mod completion;
mod config;
mod conversation;
mod data_file;
mod file_stamp;
mod folder;
mod generation;
mod gguf;
#[cfg(feature = "hub")]
mod hub;
#[doc(hidden)]
pub mod input;
mod json;
mod locate;
mod model;
mod network;
mod options;
mod parameters;
mod random;
mod receipt;
mod recent;
mod save;
#[cfg_attr(not(feature = "ane"), path = "sharded_absent.rs")]
mod sharded;
mod source;
mod step;
mod stops;
mod text;
mod train;
mod trainable;
mod weights;

pub use batch::Batch;
pub use chat::{Chat, Message, Prompt};
pub use completion::Completion;
pub use conversation::Conversation;
pub use generation::{Generation, Stop, Token};
pub use model::Model;
pub use options::{Cancel, Download, GenerateOptions, ModelOptions};
pub use receipt::{Cause, Receipt, Verdict};
pub use train::{
    Checkpoint, Dataset, Forward, GroupStatistics, Sequence, StepReport, TrainOptions, Trainer,
};
