//! Printing values as Python does, since a model was trained on what Python printed.

use std::fmt::{self, Write};
use std::sync::Arc;

use isobit_formats::json::Json;
use isobit_formats::text::MAX_PROMPT_BYTES;
use minijinja::value::{Kwargs, Object, ObjectRepr, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};

use crate::tokenizer::StandIns;

/// A number that the engine would print otherwise: an integer past 128 bits, or a float with an exponent.
#[derive(Debug)]
pub(super) struct Numeral {
    text: String,
    pub(super) is_float: bool,
}

impl Object for Numeral {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn is_true(self: &Arc<Self>) -> bool {
        true
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// The value that `json.loads` gives, with each string passed through `rewrite`.
pub(super) fn value(json: &Json, rewrite: &dyn Fn(&str) -> String) -> Value {
    match json {
        Json::Null => Value::from(()),
        Json::Bool(flag) => Value::from(*flag),
        Json::Number(text) => number(text),
        Json::String(text) => Value::from(rewrite(text)),
        Json::Array(items) => items.iter().map(|item| value(item, rewrite)).collect(),
        Json::Object(fields) => Value::from_pairs(
            fields.0.iter().map(|(name, field)| (rewrite(name), value(field, rewrite))),
        ),
    }
}

fn number(text: &str) -> Value {
    if let Ok(small) = text.parse::<i64>() {
        return small.into();
    }
    if !text.contains(['.', 'e', 'E']) {
        return match text.parse::<i128>() {
            Ok(large) => large.into(),
            Err(_) => Value::from_object(Numeral { text: text.into(), is_float: false }),
        };
    }
    let float: f64 = text.parse().unwrap_or(f64::NAN);
    let text = float_repr(float);
    if text.contains('e') {
        Value::from_object(Numeral { text, is_float: true })
    } else {
        float.into()
    }
}

/// Python's `repr` has the shortest digits too, and takes an exponent where Rust's `Debug` does, but pads it.
fn float_repr(float: f64) -> String {
    let text = format!("{float:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text.replace("inf", "Infinity"),
    }
}

/// `json.dumps`, with the arguments and the defaults that `transformers` gives the filter.
pub(super) fn tojson(
    state: &State,
    value: &Value,
    ensure_ascii: Option<bool>,
    indent: Option<Value>,
    named: Kwargs,
) -> Result<String, Error> {
    let indent = match indent.or(named.get("indent")?) {
        Some(text) if text.kind() == ValueKind::String => Some(text.to_string()),
        Some(spaces) => Some(" ".repeat(u8::try_from(spaces)?.into())),
        None => None,
    };
    let separators = match named.get::<Option<Value>>("separators")? {
        Some(pair) => {
            [pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()]
        }
        None => [if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
    };
    let setting = super::jinja::setting(state)?;
    let mut dump = Dump {
        out: String::new(),
        ensure_ascii: ensure_ascii.or(named.get("ensure_ascii")?).unwrap_or(false),
        sort_keys: named.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        indent,
        separators,
        stand_ins: &setting.stand_ins,
    };
    named.assert_all_used()?;
    dump.value(value, 0)?;
    Ok(dump.out)
}

struct Dump<'a> {
    out: String,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    /// Between items, and after a key.
    separators: [String; 2],
    stand_ins: &'a StandIns,
}

impl Dump<'_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let failed = |problem: String| Err(Error::new(ErrorKind::InvalidOperation, problem));
        if depth > super::jinja::MAX_DEPTH || self.out.len() > MAX_PROMPT_BYTES {
            return failed("`tojson` was given a value that is too deep or too large".into());
        }
        match value.kind() {
            ValueKind::None => self.out.push_str("null"),
            ValueKind::Bool => write!(self.out, "{}", value.is_true())?,
            ValueKind::Number if value.is_integer() => write!(self.out, "{value}")?,
            ValueKind::Number => self.out += &float_repr(f64::try_from(value.clone())?),
            ValueKind::Plain if value.downcast_object_ref::<Numeral>().is_some() => {
                write!(self.out, "{value}")?
            }
            ValueKind::String => self.string(value.as_str().unwrap_or_default())?,
            ValueKind::Seq | ValueKind::Iterable => {
                self.list(['[', ']'], value.try_iter()?, depth, |dump, item| {
                    dump.value(&item, depth + 1)
                })?;
            }
            ValueKind::Map => {
                let mut keys: Vec<Value> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort_by_cached_key(|key| (key.as_i64(), self.revealed(key)));
                }
                self.list(['{', '}'], keys.into_iter(), depth, |dump, key| {
                    dump.key(&key)?;
                    dump.value(&value.get_item(&key)?, depth + 1)
                })?;
            }
            other => return failed(format!("`tojson` was given a value that is {other}")),
        }
        Ok(())
    }

    fn revealed(&self, key: &Value) -> String {
        key.to_string().chars().map(|c| self.stand_ins.meaning(c).unwrap_or(c)).collect()
    }

    fn key(&mut self, key: &Value) -> Result<(), Error> {
        if let Some(text) = key.as_str() {
            self.string(text)?;
        } else {
            self.out.push('"');
            self.value(key, super::jinja::MAX_DEPTH)?;
            self.out.push('"');
        }
        self.out += &self.separators[1];
        Ok(())
    }

    fn list(
        &mut self,
        [open, close]: [char; 2],
        items: impl Iterator<Item = Value>,
        depth: usize,
        write: impl Fn(&mut Self, Value) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.out.push(open);
        let mut is_empty = true;
        for item in items {
            if !is_empty {
                self.out += &self.separators[0];
            }
            is_empty = false;
            self.new_line(depth + 1);
            write(self, item)?;
        }
        if !is_empty {
            self.new_line(depth);
        }
        self.out.push(close);
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.out.push('\n');
            self.out += &indent.repeat(depth);
        }
    }

    fn string(&mut self, text: &str) -> fmt::Result {
        self.out.push('"');
        for c in text.chars() {
            match self.stand_ins.meaning(c).unwrap_or(c) {
                '"' => self.out.push_str("\\\""),
                '\\' => self.out.push_str("\\\\"),
                '\n' => self.out.push_str("\\n"),
                '\r' => self.out.push_str("\\r"),
                '\t' => self.out.push_str("\\t"),
                '\u{8}' => self.out.push_str("\\b"),
                '\u{c}' => self.out.push_str("\\f"),
                meant if meant < ' ' || self.ensure_ascii && meant > '~' => {
                    for unit in meant.encode_utf16(&mut [0; 2]) {
                        write!(self.out, "\\u{unit:04x}")?;
                    }
                }
                _ => self.out.push(c),
            }
        }
        self.out.push('"');
        Ok(())
    }
}

/// Python also counts the four separator controls as white space.
fn is_space(c: char) -> bool {
    c.is_whitespace() || ('\u{1c}'..='\u{1f}').contains(&c)
}

pub(super) fn trim(value: &Value, chars: Option<&str>) -> String {
    let is_cut = |c| chars.map_or_else(|| is_space(c), |chars| chars.contains(c));
    value.to_string().trim_matches(is_cut).into()
}

/// The methods of strings that the engine lacks or has otherwise, and then its own.
pub(super) fn method(
    state: &mut State,
    value: &Value,
    name: &str,
    args: &[Value],
) -> Result<Value, Error> {
    let first = args.first().and_then(Value::as_str);
    let triple = |parts: [&str; 3]| parts.into_iter().collect();
    Ok(match (value.as_str(), name, first) {
        (Some(text), "strip", None) => text.trim_matches(is_space).into(),
        (Some(text), "lstrip", None) => text.trim_start_matches(is_space).into(),
        (Some(text), "rstrip", None) => text.trim_end_matches(is_space).into(),
        (Some(text), "removeprefix", Some(start)) => {
            text.strip_prefix(start).unwrap_or(text).into()
        }
        (Some(text), "removesuffix", Some(end)) => text.strip_suffix(end).unwrap_or(text).into(),
        (Some(text), "partition", Some(mark)) => triple(
            text.split_once(mark).map_or([text, "", ""], |(before, after)| [before, mark, after]),
        ),
        (Some(text), "rpartition", Some(mark)) => triple(
            text.rsplit_once(mark).map_or(["", "", text], |(before, after)| [before, mark, after]),
        ),
        (Some(text), "rsplit", Some(mark)) => {
            let cuts = args.get(1).and_then(Value::as_usize).unwrap_or(usize::MAX);
            let parts: Vec<&str> = text.rsplitn(cuts.saturating_add(1), mark).collect();
            parts.into_iter().rev().collect()
        }
        _ => return minijinja_contrib::pycompat::unknown_method_callback(state, value, name, args),
    })
}
