//! The filter `tojson`, which `transformers` defines as Python's `json.dumps`. It prints tools and their calls.

use std::fmt::{self, Write};

use isobit_formats::text::MAX_PROMPT_BYTES;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, State, Value};

use super::jinja::{MAX_DEPTH, RenderContext, invalid};
use super::python::{PythonNumber, float_repr};
use crate::tokenizer::Placeholders;

/// The arguments and their defaults are those that `transformers` gives the filter.
pub(super) fn tojson(
    state: &State,
    value: &Value,
    ensure_ascii: Option<bool>,
    indent: Option<Value>,
    kwargs: Kwargs,
) -> Result<String, Error> {
    let indent = match indent.or(kwargs.get("indent")?) {
        Some(text) if text.kind() == ValueKind::String => Some(text.to_string()),
        Some(spaces) => Some(" ".repeat(u8::try_from(spaces)?.into())),
        None => None,
    };
    let mut item_separator = String::from(if indent.is_some() { "," } else { ", " });
    let mut key_separator = String::from(": ");
    if let Some(separators) = kwargs.get::<Option<Value>>("separators")? {
        item_separator = separators.get_item_by_index(0)?.to_string();
        key_separator = separators.get_item_by_index(1)?.to_string();
    }
    let context = RenderContext::of(state)?;
    let mut writer = JsonWriter {
        output: String::new(),
        ensure_ascii: ensure_ascii.or(kwargs.get("ensure_ascii")?).unwrap_or(false),
        sort_keys: kwargs.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        indent,
        item_separator,
        key_separator,
        placeholders: &context.placeholders,
    };
    kwargs.assert_all_used()?;
    writer.write_value(value, 0)?;
    Ok(writer.output)
}

struct JsonWriter<'a> {
    output: String,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
    /// A placeholder must be sorted and escaped as the character that it hides.
    placeholders: &'a Placeholders,
}

impl JsonWriter<'_> {
    fn write_value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH || self.output.len() > MAX_PROMPT_BYTES {
            return Err(invalid("`tojson` was given a value that is too deep or too large"));
        }
        match value.kind() {
            ValueKind::None => self.output += "null",
            ValueKind::Bool => write!(self.output, "{}", value.is_true())?,
            ValueKind::Number if value.is_integer() => write!(self.output, "{value}")?,
            ValueKind::Number => self.output += &float_repr(f64::try_from(value.clone())?),
            ValueKind::Plain if PythonNumber::of(value).is_some() => {
                write!(self.output, "{value}")?
            }
            ValueKind::String => self.write_string(value.as_str().unwrap_or_default())?,
            ValueKind::Seq | ValueKind::Iterable => {
                self.write_items(['[', ']'], value.try_iter()?, depth, |writer, item| {
                    writer.write_value(&item, depth + 1)
                })?;
            }
            ValueKind::Map => {
                let mut keys: Vec<Value> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort_by_cached_key(|key| (key.as_i64(), self.revealed_text(key)));
                }
                self.write_items(['{', '}'], keys.into_iter(), depth, |writer, key| {
                    writer.write_key(&key)?;
                    writer.write_value(&value.get_item(&key)?, depth + 1)
                })?;
            }
            other => return Err(invalid(format!("`tojson` was given a value that is {other}"))),
        }
        Ok(())
    }

    fn revealed_text(&self, key: &Value) -> String {
        key.to_string().chars().map(|c| self.placeholders.reveal(c)).collect()
    }

    fn write_key(&mut self, key: &Value) -> Result<(), Error> {
        if let Some(text) = key.as_str() {
            self.write_string(text)?;
        } else {
            // Python quotes a key that is a number, a boolean or `None`. At the deepest level, a key that holds other
            // values is an error.
            self.output.push('"');
            self.write_value(key, MAX_DEPTH)?;
            self.output.push('"');
        }
        self.output += &self.key_separator;
        Ok(())
    }

    /// Writes the brackets, separators and indentation of a list or an object.
    fn write_items(
        &mut self,
        [open, close]: [char; 2],
        items: impl Iterator<Item = Value>,
        depth: usize,
        write_item: impl Fn(&mut Self, Value) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.output.push(open);
        let mut is_empty = true;
        for item in items {
            if !is_empty {
                self.output += &self.item_separator;
            }
            is_empty = false;
            self.start_line(depth + 1);
            write_item(self, item)?;
        }
        if !is_empty {
            self.start_line(depth);
        }
        self.output.push(close);
        Ok(())
    }

    fn start_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.output.push('\n');
            self.output += &indent.repeat(depth);
        }
    }

    fn write_string(&mut self, text: &str) -> fmt::Result {
        self.output.push('"');
        for c in text.chars() {
            match self.placeholders.reveal(c) {
                '"' => self.output += "\\\"",
                '\\' => self.output += "\\\\",
                '\n' => self.output += "\\n",
                '\r' => self.output += "\\r",
                '\t' => self.output += "\\t",
                '\u{8}' => self.output += "\\b",
                '\u{c}' => self.output += "\\f",
                original if original < ' ' || (self.ensure_ascii && original > '~') => {
                    for unit in original.encode_utf16(&mut [0; 2]) {
                        write!(self.output, "\\u{unit:04x}")?;
                    }
                }
                _ => self.output.push(c),
            }
        }
        self.output.push('"');
        Ok(())
    }
}
