//! Between text and token ids: tokenizers, chat messages and chat templates, as `transformers` reads them.
//!
//! | Module | Job |
//! |---|---|
//! | `tokenizer` | A folder's [`Tokenizer`], and a [`TextStream`] that decodes tokens as they are generated |
//! | `chat` | [`Message`], [`Chat`], and the [`Templates`] that turn them into a [`Prompt`] |
//! | [`gguf`] | A GGUF file's vocabulary and template as a tokenizer's files, and its stop tokens |
//!
//! # Special-token injection
//!
//! A chat template prints special tokens such as `<|im_end|>` as text, among the text of the messages. If that output
//! were simply tokenised, a message that contains `<|im_end|>` could end its own turn and forge another. Two terms are
//! used for the defence throughout this crate:
//!
//! - An occurrence of a special token's text is **escaped** if it must be tokenised as ordinary text. Rendering gives
//!   the byte offsets of such occurrences in [`Rendered::escaped`], and [`Tokenizer::encode_chat`] honours them.
//! - A **placeholder** is a private-use character that temporarily replaces the first or last character of such an
//!   occurrence. The tokenizer then cannot match the token, and the character can be found again in a template's
//!   output.

mod chat;
pub mod gguf;
mod tokenizer;

pub use chat::{
    CallFormat, CallParser, Chat, Ending, KNOWN_FIELDS, Message, Prompt, Rendered, Renderer,
    Templates, ToolCall,
};
pub use tokenizer::{Affixes, SpecialTokens, TextStream, TokenSpan, Tokenizer};
