use std::io::{IsTerminal, Write};
use std::process::ExitCode;

use isobit::internal::files::text::Lines;
use isobit::models::{Request, ResponseOptions, Stop};
use isobit::{Error, Reason, Result};
use serde_json::Value;

use crate::options::ModelArgs;
use crate::output;
use crate::request_options::{RequestArgs, message};

/// Talk with a model: each line of standard input is a turn, and the end of the input ends the chat
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  isobit chat --system \"Answer in one sentence.\" --temperature 0.7"
)]
pub(crate) struct Chat {
    #[command(flatten)]
    settings: RequestArgs,
    /// Print a line of JSON for each answer, as `generate --json` does
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
}

impl Chat {
    pub(crate) fn run(self) -> Result<ExitCode> {
        self.settings.check_output(self.json)?;
        let settings = self.settings.request();
        // What is wrong with the settings is found before anyone types.
        let probe = Request::new("?").with_defaults(&settings)?;
        probe.check()?;
        let model = self.model.load()?;
        if !model.has_chat_template() {
            return Err(Error::unsupported(
                "the model has no chat template; use `generate` to continue a text",
            ));
        }
        let is_interactive = std::io::stdin().is_terminal();
        let mut conversation = model.conversation();
        conversation.respond(&probe, ResponseOptions::new())?;
        let mut messages = self.settings.first_messages();
        let mut lines = Lines::new(std::io::stdin());
        let mut number = 0;
        loop {
            number += 1;
            let at_line =
                |error: Error| error.about(format_args!("line {number} of standard input"));
            if is_interactive {
                let _ = write!(std::io::stderr(), "> ");
            }
            let line = lines.read().and_then(Option::transpose).map_err(at_line)?;
            let Some(line) = line else { return Ok(ExitCode::SUCCESS) };
            if line.trim().is_empty() {
                continue;
            }
            messages.push(message("user", &line));
            let mut request = settings.clone();
            request.messages = Some(Value::from(&messages[..]).to_string().parse()?);
            let mut stream = match conversation.respond(&request, ResponseOptions::new()) {
                Err(error) if matches!(error.reason(), Some(Reason::ContextTooLong { .. })) => {
                    let error = error.about("with the conversation so far");
                    if !is_interactive {
                        return Err(at_line(error));
                    }
                    // Whoever is typing can try a shorter turn.
                    output::note(format_args!("error: {error}"));
                    messages.pop();
                    continue;
                }
                stream => stream?,
            };
            if let Some(note) = &stream.prompt().note {
                output::note(format_args!("note: {note}"));
            }
            for token in stream.by_ref().filter(|token| !self.json || token.is_err()) {
                if !output::print_generated(&token?.text)? {
                    return Ok(ExitCode::SUCCESS);
                }
            }
            let response = stream.finish()?;
            if !output::print(format_args!(
                "{}\n",
                if self.json { response.to_json() } else { String::new() }
            ))? {
                return Ok(ExitCode::SUCCESS);
            }
            match response.stop {
                Some(Stop::MaxTokens) => output::note("note: stopped by --max-tokens"),
                Some(Stop::ContextFull) => output::note("note: the context is full"),
                _ => {}
            }
            messages.push(message("assistant", &response.text));
        }
    }
}
