//! A model's chat templates, and running one.

use std::io;
use std::sync::OnceLock;

use isobit_core::{Error, Result};
use isobit_formats::ConfigMap;
use isobit_formats::folder::{self, Folder};
use isobit_formats::text::MAX_PROMPT_BYTES;
use minijinja::ErrorKind;
use serde_json::Value;

use super::jinja::{self, Compiled};

pub struct Templates {
    default: Option<Template>,
    /// The one for chats with tools, if that is another.
    tool_use: Option<Template>,
}

pub(crate) struct Template {
    pub(super) source: String,
    /// It is compiled when first used, so that a model with a broken one still runs on plain text.
    compiled: OnceLock<Result<Compiled>>,
}

impl Templates {
    /// Templates in files of their own replace all those in `tokenizer_config.json`.
    pub fn read(folder: &Folder) -> Result<Option<Self>> {
        let file = |name| folder.has(name).then(|| folder.text(name)).transpose();
        let mut sources = [file(folder::CHAT_TEMPLATE)?, file(folder::TOOL_TEMPLATE)?];
        if sources == [None, None] {
            let settings: ConfigMap = folder.optional_json(folder::TOKENIZER_CONFIG)?;
            let Some(inline) = settings.get::<Value>("chat_template")? else { return Ok(None) };
            sources = ["default", "tool_use"].map(|name| {
                let source = match &inline {
                    Value::Array(all) => &all.iter().find(|one| one["name"] == name)?["template"],
                    Value::Object(all) => all.get(name)?,
                    _ => Some(&inline).filter(|_| name == "default")?,
                };
                source.as_str().map(String::from)
            });
        }
        let [default, tool_use] =
            sources.map(|source| Some(Template { source: source?, compiled: OnceLock::new() }));
        Ok(Some(Self { default, tool_use }))
    }

    pub(super) fn choose(&self, has_tools: bool) -> Result<&Template> {
        let chosen = self.tool_use.as_ref().filter(|_| has_tools).or(self.default.as_ref());
        chosen
            .ok_or_else(|| Error::invalid("none of the model's chat templates is named `default`"))
    }

    /// Whether any of them has this text, if only inside a longer word.
    pub fn contain(&self, text: &str) -> bool {
        self.default.iter().chain(&self.tool_use).any(|template| template.source.contains(text))
    }

    /// Whether any of them has this word.
    pub fn mention(&self, word: &str) -> bool {
        self.default.iter().chain(&self.tool_use).any(|template| template.mentions(word))
    }
}

impl Template {
    /// Whether its source has this word. A template cannot read a variable or a field that it does not name.
    pub(super) fn mentions(&self, word: &str) -> bool {
        let is_letter = |c: char| c.is_alphanumeric() || c == '_';
        self.source.match_indices(word).any(|(at, _)| {
            !self.source[..at].ends_with(is_letter)
                && !self.source[at + word.len()..].starts_with(is_letter)
        })
    }

    fn compiled(&self) -> Result<&Compiled> {
        let compiled = self.compiled.get_or_init(|| jinja::compile(&self.source).map_err(failed));
        compiled.as_ref().map_err(Error::clone)
    }

    pub(super) fn has_generation_blocks(&self) -> Result<bool> {
        Ok(self.compiled()?.has_generation_blocks)
    }

    pub(super) fn run(&self, variables: minijinja::Value) -> Result<String> {
        let template = self.compiled()?.environment.get_template(jinja::NAME).map_err(failed)?;
        let mut output = Output(Vec::new());
        template.render_captured_to(variables, &mut output).map_err(failed)?;
        Ok(String::from_utf8_lossy(&output.0).into())
    }
}

fn failed(error: minijinja::Error) -> Error {
    let problem = match error.kind() {
        ErrorKind::WriteFailure => {
            format!("it prints more than the limit of {} MiB", MAX_PROMPT_BYTES >> 20)
        }
        ErrorKind::OutOfFuel => {
            format!("it does more than the limit of {} steps of work", jinja::FUEL)
        }
        _ => error.to_string(),
    };
    Error::invalid(format!("chat template: {problem}"))
}

/// Takes no more than a prompt may have.
struct Output(Vec<u8>);

impl io::Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_PROMPT_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
