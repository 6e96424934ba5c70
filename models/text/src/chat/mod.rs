//! Chats, and the model's template that turns them into a prompt.
//!
//! | Module | Job |
//! |---|---|
//! | `message` | [`Message`] and [`Chat`], as programs, prompt files and training data give them |
//! | `template` | A model's templates, and running one |
//! | `jinja`, `tags`, `python` | The Jinja of `transformers`: its functions, its tags, and Python's way of printing |
//! | `renderer`, `probes` | A chat made ready for its template, or refused if the template would drop part of it |
//! | `literal` | Telling the special tokens that a template wrote from those that a message spells |

mod jinja;
mod literal;
mod message;
mod probes;
mod python;
mod renderer;
mod tags;
mod template;

use isobit_core::{Result, ensure};

pub use self::literal::Rendered;
pub use self::message::KNOWN_FIELDS;
pub use self::message::{Chat, Message};
pub use self::renderer::{Ending, Renderer};
pub use self::template::Templates;
use crate::Tokenizer;

/// A chat as the model reads it, ending where the model's reply begins.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Prompt {
    /// What the chat template printed.
    pub text: String,
    /// Its ids. A special token is among them only where the template wrote it, and not where a message spells it.
    pub tokens: Vec<u32>,
    /// A sentence for the user, if the template left out a system, user or tool message, as some do by design.
    pub note: Option<String>,
}

impl Prompt {
    #[doc(hidden)]
    pub fn new(text: String, tokens: Vec<u32>, note: Option<String>) -> Self {
        Self { text, tokens, note }
    }
}

impl Templates {
    /// The prompt that the fitting template makes of a chat.
    pub fn prompt(&self, tokenizer: &Tokenizer, chat: &Chat) -> Result<Prompt> {
        let (Rendered { text, escaped, .. }, note) = self.rendered(tokenizer, chat)?;
        let spans = tokenizer.encode_chat(&text, &escaped)?;
        let tokens = spans.into_iter().map(|(id, _)| id).collect();
        Ok(Prompt { text, tokens, note })
    }

    /// The text of the [prompt](Self::prompt) alone.
    pub fn render(&self, tokenizer: &Tokenizer, chat: &Chat) -> Result<String> {
        Ok(self.rendered(tokenizer, chat)?.0.text)
    }

    fn rendered(&self, tokenizer: &Tokenizer, chat: &Chat) -> Result<(Rendered, Option<String>)> {
        ensure!(!chat.messages.iter().all(Message::is_empty), "the prompt is empty");
        let renderer = Renderer::new(self, tokenizer, chat, Ending::Open)?;
        let role = |place: usize| chat.messages[place].role.as_str();
        let is_input = |place| ["system", "user", "tool"].contains(&role(place));
        // Many templates pass over a role that they do not know, which is then likely to be misspelt.
        renderer.refuse_unprinted_text(
            &|place| !is_input(place) && role(place) != "assistant",
            Ending::Open,
        )?;
        let note = renderer
            .refuse_unprinted_text(&is_input, Ending::Open)
            .err()
            .map(|error| error.to_string());
        Ok((renderer.render(renderer.messages().iter().collect(), Ending::Open)?, note))
    }
}
