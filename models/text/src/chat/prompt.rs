//! From a chat to the prompt for the model's next reply.

use isobit_core::{Result, ensure};

use super::{Chat, Ending, Message, Rendered, Renderer, Templates};
use crate::Tokenizer;

/// A chat as the model reads it, ending where the model's reply begins.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Prompt {
    /// What the chat template printed.
    pub text: String,
    /// The ids of that text. A special token is among them only where the template printed it. The same characters in
    /// a message are encoded as ordinary text.
    pub tokens: Vec<u32>,
    /// A sentence for the user, if the template left out a system, user or tool message, as some do by design.
    pub note: Option<String>,
}

impl Prompt {
    /// A prompt that no template made.
    #[doc(hidden)]
    pub fn new(text: String, tokens: Vec<u32>, note: Option<String>) -> Self {
        Self { text, tokens, note }
    }
}

impl Templates {
    /// Renders a chat with the generation prompt, and encodes it.
    pub fn prompt(&self, tokenizer: &Tokenizer, chat: &Chat) -> Result<Prompt> {
        let (rendered, note) = self.render_with_note(tokenizer, chat)?;
        let spans = tokenizer.encode_chat(&rendered.text, &rendered.escaped)?;
        let tokens = spans.into_iter().map(|(id, _)| id).collect();
        Ok(Prompt { text: rendered.text, tokens, note })
    }

    /// The text of the [prompt](Self::prompt) alone.
    pub fn render(&self, tokenizer: &Tokenizer, chat: &Chat) -> Result<String> {
        let (rendered, _) = self.render_with_note(tokenizer, chat)?;
        Ok(rendered.text)
    }

    fn render_with_note(
        &self,
        tokenizer: &Tokenizer,
        chat: &Chat,
    ) -> Result<(Rendered, Option<String>)> {
        ensure!(!chat.messages.iter().all(Message::is_empty), "the prompt is empty");
        let renderer = Renderer::new(self, tokenizer, chat, Ending::Open)?;
        let role = |index: usize| chat.messages[index].role.as_str();
        let is_input = |index| matches!(role(index), "system" | "user" | "tool");

        // Many templates skip a role that they do not know. Such a role is likely to be misspelt, so that is an error.
        let has_other_role = |index| !is_input(index) && role(index) != "assistant";
        renderer.refuse_unprinted_text(&has_other_role, Ending::Open)?;
        // Some drop a message of a standard role by design, so that is only noted.
        let dropped = renderer.refuse_unprinted_text(&is_input, Ending::Open).err();
        let note = dropped.map(|error| error.to_string());

        let rendered = renderer.render(renderer.messages().iter().collect(), Ending::Open)?;
        Ok((rendered, note))
    }
}
