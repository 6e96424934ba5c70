//! Python's numbers and string methods. A model was trained on what its template printed in Python, so ours must print
//! the same.

use std::fmt;
use std::sync::Arc;

use isobit_formats::json::Json;
use minijinja::value::{Object, ObjectRepr};
use minijinja::{Error, State, Value};
use minijinja_contrib::pycompat;

/// A number that `minijinja` would not print as Python does: an integer past 128 bits, or a float with an exponent.
#[derive(Debug)]
pub(super) struct PythonNumber {
    text: String,
    pub(super) is_float: bool,
}

impl PythonNumber {
    pub(super) fn of(value: &Value) -> Option<&Self> {
        value.downcast_object_ref()
    }
}

impl Object for PythonNumber {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    /// Zero is an ordinary number, so this one is never zero.
    fn is_true(self: &Arc<Self>) -> bool {
        true
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// The value that `json.loads` gives, with each string and key passed through `rewrite`.
pub(super) fn to_value(json: &Json, rewrite: &dyn Fn(&str) -> String) -> Value {
    match json {
        Json::Null => Value::from(()),
        Json::Bool(flag) => Value::from(*flag),
        Json::Number(text) => parse_number(text),
        Json::String(text) => Value::from(rewrite(text)),
        Json::Array(items) => items.iter().map(|item| to_value(item, rewrite)).collect(),
        Json::Object(fields) => Value::from_pairs(
            fields.0.iter().map(|(name, field)| (rewrite(name), to_value(field, rewrite))),
        ),
    }
}

fn parse_number(text: &str) -> Value {
    if let Ok(small) = text.parse::<i64>() {
        return small.into();
    }
    let is_integer = !text.contains(['.', 'e', 'E']);
    if is_integer {
        return match text.parse::<i128>() {
            Ok(large) => large.into(),
            Err(_) => Value::from_object(PythonNumber { text: text.into(), is_float: false }),
        };
    }
    let float: f64 = text.parse().unwrap_or(f64::NAN);
    let text = float_repr(float);
    if text.contains('e') {
        Value::from_object(PythonNumber { text, is_float: true })
    } else {
        float.into()
    }
}

/// A float as `json.dumps` prints it. Python chooses the same digits as Rust's `Debug`, and an exponent in the same
/// cases, but gives the exponent a sign and at least two digits.
pub(super) fn float_repr(float: f64) -> String {
    let text = format!("{float:?}");
    if let Some((digits, exponent)) = text.split_once('e')
        && let Ok(exponent) = exponent.parse::<i32>()
    {
        return format!("{digits}e{exponent:+03}");
    }
    text.replace("inf", "Infinity")
}

/// Python's `str.isspace`, which also counts the four separator controls.
fn is_space(c: char) -> bool {
    c.is_whitespace() || ('\u{1c}'..='\u{1f}').contains(&c)
}

/// Jinja's filter `trim`.
pub(super) fn trim(value: &Value, chars: Option<&str>) -> String {
    let text = value.to_string();
    match chars {
        Some(chars) => text.trim_matches(|c| chars.contains(c)).into(),
        None => text.trim_matches(is_space).into(),
    }
}

/// Calls a method of a Python value.
pub(super) fn call_method(
    state: &mut State,
    value: &Value,
    name: &str,
    args: &[Value],
) -> Result<Value, Error> {
    if let Some(text) = value.as_str()
        && let Some(result) = call_string_method(text, name, args)
    {
        return Ok(result);
    }
    pycompat::unknown_method_callback(state, value, name, args)
}

/// The methods of strings that `pycompat` lacks, or in which it differs from Python.
fn call_string_method(text: &str, name: &str, args: &[Value]) -> Option<Value> {
    let first_arg = args.first().and_then(Value::as_str);
    Some(match (name, first_arg) {
        ("strip", None) => text.trim_matches(is_space).into(),
        ("lstrip", None) => text.trim_start_matches(is_space).into(),
        ("rstrip", None) => text.trim_end_matches(is_space).into(),
        ("removeprefix", Some(prefix)) => text.strip_prefix(prefix).unwrap_or(text).into(),
        ("removesuffix", Some(suffix)) => text.strip_suffix(suffix).unwrap_or(text).into(),
        ("partition", Some(separator)) => Value::from_iter(match text.split_once(separator) {
            Some((before, after)) => [before, separator, after],
            None => [text, "", ""],
        }),
        ("rpartition", Some(separator)) => Value::from_iter(match text.rsplit_once(separator) {
            Some((before, after)) => [before, separator, after],
            None => ["", "", text],
        }),
        ("rsplit", Some(separator)) => {
            let max_splits = args.get(1).and_then(Value::as_usize).unwrap_or(usize::MAX);
            let parts: Vec<&str> = text.rsplitn(max_splits.saturating_add(1), separator).collect();
            parts.into_iter().rev().collect()
        }
        _ => return None,
    })
}
