//! Reading a model's chat templates, and running one within limits on its work and its output.

use std::io;
use std::sync::OnceLock;

use isobit_core::{Error, Result};
use isobit_formats::ConfigMap;
use isobit_formats::folder::{self, Folder};
use isobit_formats::text::MAX_PROMPT_BYTES;
use minijinja::ErrorKind;
use serde_json::Value;

use super::jinja::{self, CompiledTemplate};

/// A model's chat templates.
pub struct Templates {
    default: Option<Template>,
    /// The template for chats with tools, if the model has one apart.
    tool_use: Option<Template>,
}

impl Templates {
    /// Reads a folder's templates, if it has any. Templates in files of their own replace all those in
    /// `tokenizer_config.json`.
    pub fn read(folder: &Folder) -> Result<Option<Self>> {
        let default = Template::from_file(folder, folder::CHAT_TEMPLATE)?;
        let tool_use = Template::from_file(folder, folder::TOOL_TEMPLATE)?;
        if default.is_some() || tool_use.is_some() {
            return Ok(Some(Self { default, tool_use }));
        }
        let config: ConfigMap = folder.optional_json(folder::TOKENIZER_CONFIG)?;
        let Some(inline) = config.get::<Value>("chat_template")? else { return Ok(None) };
        Ok(Some(Self {
            default: Template::from_config(&inline, "default"),
            tool_use: Template::from_config(&inline, "tool_use"),
        }))
    }

    /// The Jinja source of the template for chats without tools.
    pub fn source(&self) -> Option<&str> {
        Some(&self.default.as_ref()?.source)
    }

    /// Whether the source of any template contains `text`, if only inside a longer word.
    pub fn contain(&self, text: &str) -> bool {
        self.iter().any(|template| template.source.contains(text))
    }

    /// Whether the source of any template has `word` as a whole word.
    pub fn mention(&self, word: &str) -> bool {
        self.iter().any(|template| template.mentions(word))
    }

    pub(super) fn choose(&self, has_tools: bool) -> Result<&Template> {
        if has_tools && let Some(template) = &self.tool_use {
            return Ok(template);
        }
        self.default
            .as_ref()
            .ok_or_else(|| Error::invalid("none of the model's chat templates is named `default`"))
    }

    fn iter(&self) -> impl Iterator<Item = &Template> {
        self.default.iter().chain(&self.tool_use)
    }
}

pub(super) struct Template {
    pub(super) source: String,
    /// Compiled on first use, so that a model with a broken template still runs on plain text.
    compiled: OnceLock<Result<CompiledTemplate>>,
}

impl Template {
    fn new(source: String) -> Self {
        Self { source, compiled: OnceLock::new() }
    }

    fn from_file(folder: &Folder, file: &str) -> Result<Option<Self>> {
        if !folder.has(file) {
            return Ok(None);
        }
        Ok(Some(Self::new(folder.text(file)?)))
    }

    /// The config's `chat_template` is a list of named templates, an object of them, or the default template alone.
    fn from_config(chat_template: &Value, name: &str) -> Option<Self> {
        let source = match chat_template {
            Value::Array(entries) => {
                &entries.iter().find(|entry| entry["name"] == name)?["template"]
            }
            Value::Object(by_name) => by_name.get(name)?,
            single if name == "default" => single,
            _ => return None,
        };
        Some(Self::new(source.as_str()?.into()))
    }

    /// Whether the source has `word` as a whole word. A template cannot read a variable or a field that it does not
    /// name.
    pub(super) fn mentions(&self, word: &str) -> bool {
        let is_word_char = |c: char| c.is_alphanumeric() || c == '_';
        self.source.match_indices(word).any(|(start, _)| {
            let before = &self.source[..start];
            let after = &self.source[start + word.len()..];
            !before.ends_with(is_word_char) && !after.starts_with(is_word_char)
        })
    }

    pub(super) fn has_generation_blocks(&self) -> Result<bool> {
        Ok(self.compiled()?.has_generation_blocks)
    }

    pub(super) fn run(&self, variables: minijinja::Value) -> Result<String> {
        let environment = &self.compiled()?.environment;
        let template = environment.get_template(jinja::TEMPLATE_NAME).map_err(template_error)?;
        let mut output = BoundedOutput(Vec::new());
        template.render_captured_to(variables, &mut output).map_err(template_error)?;
        Ok(String::from_utf8_lossy(&output.0).into())
    }

    fn compiled(&self) -> Result<&CompiledTemplate> {
        let compiled =
            self.compiled.get_or_init(|| jinja::compile(&self.source).map_err(template_error));
        compiled.as_ref().map_err(Error::clone)
    }
}

fn template_error(error: minijinja::Error) -> Error {
    let problem = match error.kind() {
        ErrorKind::WriteFailure => {
            format!("it prints more than the limit of {} MiB", MAX_PROMPT_BYTES >> 20)
        }
        ErrorKind::OutOfFuel => {
            format!("it does more than the limit of {} steps of work", jinja::FUEL)
        }
        _ => error.to_string(),
    };
    Error::invalid(problem).about("chat template")
}

/// A buffer that refuses to grow past the limit on a prompt.
struct BoundedOutput(Vec<u8>);

impl io::Write for BoundedOutput {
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
