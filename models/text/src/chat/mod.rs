//! Chats, and the model's Jinja template that turns them into a prompt.
//!
//! | Module | Job |
//! |---|---|
//! | `message`, `input` | [`Message`] and [`Chat`], as programs, prompt files and training data give them |
//! | `prompt` | From a chat to a [`Prompt`] for generation |
//! | `tool_calls`, `forced_call` | Finding the calls to tools in an answer, and the schema of one that must be a call |
//! | `renderer` | A chat in the form that its template expects, ready to be rendered whole or in part |
//! | `checks` | Finding which forms a template expects, and which parts of a chat it would drop |
//! | `injection` | Telling the special tokens that a template printed from those in the text of a message |
//! | `template` | Reading a model's templates, and running one within limits |
//! | `jinja`, `preprocess` | Making `minijinja` behave as Jinja does in `transformers` |
//! | `python`, `tojson` | Python's numbers, string methods and `json.dumps` |

mod checks;
mod forced_call;
mod injection;
mod input;
mod jinja;
mod message;
mod preprocess;
mod prompt;
mod python;
mod renderer;
mod template;
mod tojson;
mod tool_calls;

pub use self::injection::Rendered;
pub use self::input::Chat;
pub use self::message::{KNOWN_FIELDS, Message};
pub use self::prompt::Prompt;
pub use self::renderer::{Ending, Renderer};
pub use self::template::Templates;
pub use self::tool_calls::{CallFormat, CallParser, ToolCall};
