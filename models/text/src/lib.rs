//! Between text and token ids: tokenizers, chat messages and chat templates, as `transformers` reads them.
//!
//! | Module | Job |
//! |---|---|
//! | `tokenizer` | A folder's [`Tokenizer`], and text for tokens as they are generated |
//! | `chat` | [`Message`], [`Chat`], and the [`Templates`] that turn them into a [`Prompt`] |
//! | [`gguf`] | GGUF's vocabulary and template as a tokenizer's files |

mod chat;
pub mod gguf;
mod tokenizer;

pub use chat::{Chat, Ending, KNOWN_FIELDS, Message, Prompt, Rendered, Renderer, Templates};
pub use tokenizer::{Affixes, SpecialTokens, TextStream, Tokenizer};
