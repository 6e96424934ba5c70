//! The environment in which `transformers` runs a chat template, built on `minijinja`.
//!
//! A template comes with a downloaded model, so it is not trusted: its work, and the size and depth of its values, are
//! bounded. The filters and functions whose names start with `__` are called only by what `preprocess` inserts.

use std::fmt::Write;
use std::sync::Arc;

use chrono::NaiveDateTime;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Object, Rest, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value, tests};

use super::preprocess::{Preprocessed, preprocess};
use super::python::{self, PythonNumber};
use super::tojson::tojson;
use crate::tokenizer::Placeholders;

/// The name of the one template in an environment.
pub(super) const TEMPLATE_NAME: &str = "template";
/// The variable that holds the [`RenderContext`].
pub(super) const CONTEXT_VARIABLE: &str = "__isobit_setting";
/// The work that one run may do. An instruction costs one unit, and so does building 64 bytes, so this bounds both time
/// and memory.
pub(super) const FUEL: u64 = 10_000_000;
/// How deep a value may be nested. `minijinja` frees and prints values by recursion.
pub(super) const MAX_DEPTH: usize = 128;
/// How many items a stored value may hold, at all depths together.
const MAX_ITEMS: u64 = 1 << 20;

/// What our filters and functions need to know of a run. The environment is shared between runs, so this travels among
/// the template's variables.
#[derive(Debug)]
pub(super) struct RenderContext {
    pub(super) now: NaiveDateTime,
    pub(super) placeholders: Placeholders,
    /// Whether a `generation` block puts the generation marks around what it prints.
    pub(super) marks_generation: bool,
}

impl Object for RenderContext {}

impl RenderContext {
    pub(super) fn of(state: &State) -> Result<Arc<Self>, Error> {
        let context = state.lookup(CONTEXT_VARIABLE).and_then(|value| value.downcast_object());
        context.ok_or_else(|| invalid(format!("`{CONTEXT_VARIABLE}` is not the template's to set")))
    }
}

pub(super) fn invalid(problem: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, problem.into())
}

pub(super) struct CompiledTemplate {
    pub(super) environment: Environment<'static>,
    pub(super) has_generation_blocks: bool,
}

pub(super) fn compile(source: &str) -> Result<CompiledTemplate, Error> {
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
    // Jinja reads every kind of line ending as "\n".
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let Preprocessed { source, has_generation_blocks } = preprocess(&source, &syntax)?;

    let mut environment = Environment::new();
    environment.set_syntax(syntax);
    environment.set_fuel(Some(FUEL));
    environment.set_debug(false);
    environment.set_unknown_method_callback(python::call_method);

    environment.add_filter("tojson", tojson);
    environment.add_filter("trim", python::trim);
    environment.add_function("strftime_now", strftime_now);
    environment.add_function("raise_exception", raise_exception);

    environment.add_filter("__shallow", check_stored_value);
    environment.add_filter("__generation", generation_block);
    environment.add_function("__add_markup", add_markup);

    environment.add_test("number", is_number);
    environment.add_test("float", is_float);
    environment.add_test("integer", is_integer);
    environment.add_test("iterable", is_iterable);
    environment.add_test("sequence", is_iterable);

    environment.add_template_owned(TEMPLATE_NAME, source)?;
    Ok(CompiledTemplate { environment, has_generation_blocks })
}

fn is_number(value: &Value) -> bool {
    tests::is_number(value) || PythonNumber::of(value).is_some()
}

fn is_float(value: &Value) -> bool {
    tests::is_float(value) || PythonNumber::of(value).is_some_and(|number| number.is_float)
}

fn is_integer(value: &Value) -> bool {
    value.is_integer() || PythonNumber::of(value).is_some_and(|number| !number.is_float)
}

/// In Python, `None` cannot be iterated, and strings and dictionaries are sequences as lists are.
fn is_iterable(value: &Value) -> bool {
    !value.is_none() && value.try_iter().is_ok()
}

fn raise_exception(message: &Value) -> Result<(), Error> {
    Err(invalid(message.to_string()))
}

/// Formats the chat's time as Python's `datetime.strftime` does.
fn strftime_now(state: &State, format: &str) -> Result<String, Error> {
    // A naive `datetime` has no zone, so `%Z` and `%z` print nothing. Python's `%f` is microseconds.
    let pieces: Vec<String> =
        format.split("%%").map(|piece| piece.replace("%Z", "").replace("%z", "")).collect();
    let chrono_format = pieces.join("%%").replace("%f", "%6f");
    let now = RenderContext::of(state)?.now;
    let mut text = String::new();
    write!(text, "{}", now.format(&chrono_format))
        .map_err(|_| invalid(format!("`{format}` is not a format for a date")))?;
    Ok(text)
}

/// Passes on a value that `set` is about to store, unless it is too deep or too large, or holds the namespace that it
/// is to be stored in, which would make a cycle.
fn check_stored_value(
    state: &State,
    value: Value,
    namespace: Option<Value>,
) -> Result<Value, Error> {
    let is_collection = |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable | ValueKind::Map)
    };
    let mut pending = Vec::new();
    if is_collection(&value) {
        pending.push((value.clone(), 0));
    }
    let mut items = 0;
    while let Some((collection, depth)) = pending.pop() {
        let is_cycle =
            namespace.as_ref().is_some_and(|target| tests::is_sameas(target, &collection));
        if depth == MAX_DEPTH || is_cycle {
            return Err(invalid(format!("it nests a value more than {MAX_DEPTH} deep")));
        }
        let Ok(iterator) = collection.try_iter() else { continue };
        for item in iterator {
            items += 1;
            if items > MAX_ITEMS {
                return Err(invalid(format!("it stores a value of more than {MAX_ITEMS} items")));
            }
            // The items of a map are its keys.
            if collection.kind() == ValueKind::Map
                && let Ok(field) = collection.get_item(&item)
                && is_collection(&field)
            {
                pending.push((field, depth + 1));
            }
            if is_collection(&item) {
                pending.push((item, depth + 1));
            }
        }
    }
    state.consume_fuel(items / 4)?;
    Ok(value)
}

/// What `{% generation %}` prints.
fn generation_block(state: &State, body: &str) -> Result<String, Error> {
    let context = RenderContext::of(state)?;
    if !context.marks_generation {
        return Ok(body.into());
    }
    let [start, end] = context.placeholders.generation_marks;
    Ok(format!("{start}{body}{end}"))
}

/// Adds strings as MarkupSafe does: if any term is marked `safe`, the others are escaped as HTML.
fn add_markup(state: &State, terms: Rest<Value>) -> Result<String, Error> {
    let context = RenderContext::of(state)?;
    let has_safe_term = terms.iter().any(Value::is_safe);
    let mut sum = String::new();
    for term in terms.iter() {
        let Some(text) = term.as_str() else {
            return Err(invalid(format!("cannot add {} to a string", term.kind())));
        };
        state.consume_fuel(text.len() as u64 / 8)?;
        if term.is_safe() || !has_safe_term {
            sum += text;
            continue;
        }
        for c in text.chars() {
            match context.placeholders.reveal(c) {
                '&' => sum += "&amp;",
                '<' => sum += "&lt;",
                '>' => sum += "&gt;",
                '"' => sum += "&#34;",
                '\'' => sum += "&#39;",
                _ => sum.push(c),
            }
        }
    }
    Ok(sum)
}
