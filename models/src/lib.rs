//! Language models: from a folder or a hub id to streamed text.
//!
//! | Module | Job |
//! |---|---|
//! | `model`, `options` | [`Model`]: loaded once, and shared |
//! | `conversation`, `generation` | One sequence with its KV cache, and the stream of its tokens |
//! | `llama`, `step` | The architecture, and the graph of one step around it |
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
mod options;
mod random;
mod recent;
mod step;
mod text;
mod weights;

pub use chat::Message;
pub use conversation::Conversation;
pub use generation::{Generation, Stop, Token};
pub use model::Model;
pub use options::{Cancel, Download, GenerateOptions, ModelOptions};
