//! From a chat to the prompt for the model's next reply.

use isobit_core::{Error, Result, ensure};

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
        if chat.continues_final_message {
            return self.render_continued(tokenizer, chat);
        }
        self.render_whole(tokenizer, chat, Ending::Open)
    }

    /// As in `transformers`, the last message is rendered with a mark after its content, and the text is cut at that mark.
    fn render_continued(
        &self,
        tokenizer: &Tokenizer,
        chat: &Chat,
    ) -> Result<(Rendered, Option<String>)> {
        const MARK: &str = "CONTINUE_FINAL_MESSAGE_TAG ";
        let mut marked = chat.clone();
        let Some(last) = marked.messages.last_mut().filter(|last| last.role == "assistant") else {
            return Err(Error::invalid(
                "`continue_final_message` needs the last message to be the assistant's",
            ));
        };
        ensure!(
            last.fields.get("tool_calls").is_none(),
            "`continue_final_message` cannot continue a message with `tool_calls`"
        );
        last.append(MARK);
        let (mut rendered, note) = self.render_whole(tokenizer, &marked, Ending::Closed)?;
        let text = &mut rendered.text;
        let Some(start) = text.rfind(MARK.trim_end()) else {
            return Err(Error::invalid(
                "the chat template does not print the message that is to be continued",
            ));
        };
        // A template that trimmed the mark's space would have trimmed the content's.
        let is_trimmed = !text[start..].starts_with(MARK);
        text.truncate(if is_trimmed { text[..start].trim_end().len() } else { start });
        rendered.escaped.retain(|&offset| offset < text.len());
        Ok((rendered, note))
    }

    fn render_whole(
        &self,
        tokenizer: &Tokenizer,
        chat: &Chat,
        ending: Ending,
    ) -> Result<(Rendered, Option<String>)> {
        let renderer = Renderer::new(self, tokenizer, chat, ending)?;
        let role = |index: usize| chat.messages[index].role.as_str();
        let is_input = |index| matches!(role(index), "system" | "user" | "tool");

        // Many templates skip a role that they do not know. Such a role is likely to be misspelt, so that is an error.
        let has_other_role = |index| !is_input(index) && role(index) != "assistant";
        renderer.refuse_unprinted_text(&has_other_role, ending)?;
        // Some drop a message of a standard role by design, so that is only noted.
        let dropped = renderer.refuse_unprinted_text(&is_input, ending).err();
        let note = dropped.map(|error| error.to_string());

        let rendered = renderer.render(renderer.messages().iter().collect(), ending)?;
        Ok((rendered, note))
    }
}
