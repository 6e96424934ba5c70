//! The environment in which `transformers` runs a chat template.

use std::fmt::Write;
use std::sync::Arc;

use chrono::NaiveDateTime;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Object, Rest, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value, tests};

use super::python::{self, Numeral};
use super::tags::{self, Rewritten};
use crate::tokenizer::StandIns;

/// The one template in an environment.
pub(super) const NAME: &str = "template";
/// The variable that holds the [`Setting`].
pub(super) const SETTING: &str = "__isobit_setting";
/// An instruction takes one unit, and so do 64 bytes that a template builds. This bounds its time and its memory.
pub(super) const FUEL: u64 = 10_000_000;
/// How deep a value may be nested. The engine frees and prints values by recursion.
pub(super) const MAX_DEPTH: usize = 128;

/// What our own functions need to know of a run.
#[derive(Debug)]
pub(super) struct Setting {
    pub(super) now: NaiveDateTime,
    pub(super) stand_ins: StandIns,
    /// Whether a `generation` block puts the stand-ins' brackets around what it prints.
    pub(super) marks_generation: bool,
}

impl Object for Setting {}

pub(super) fn setting(state: &State) -> Result<Arc<Setting>, Error> {
    let found = state.lookup(SETTING).and_then(|value| value.downcast_object());
    found.ok_or_else(|| failed(format!("`{SETTING}` is not the template's to set")))
}

fn failed(problem: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, problem.into())
}

pub(super) struct Compiled {
    pub(super) environment: Environment<'static>,
    pub(super) has_generation_blocks: bool,
}

pub(super) fn compile(source: &str) -> Result<Compiled, Error> {
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
    // Jinja reads every kind of line ending as "\n".
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let Rewritten { source, has_generation_blocks } = tags::rewrite(&source, &syntax)?;

    let mut jinja = Environment::new();
    jinja.set_syntax(syntax);
    jinja.set_fuel(Some(FUEL));
    jinja.set_debug(false);
    jinja.set_unknown_method_callback(python::method);
    jinja.add_filter("tojson", python::tojson);
    jinja.add_filter("trim", python::trim);
    jinja.add_filter("__shallow", shallow);
    jinja.add_filter("__generation", generation);
    jinja.add_function("__add_markup", add_markup);
    jinja.add_function("strftime_now", strftime_now);
    jinja.add_function("raise_exception", |message: &Value| {
        Err::<(), _>(failed(message.to_string()))
    });

    let is_float =
        |value: &Value| value.downcast_object_ref::<Numeral>().map(|numeral| numeral.is_float);
    jinja.add_test("number", move |value: &Value| {
        tests::is_number(value) || is_float(value).is_some()
    });
    jinja.add_test("float", move |value: &Value| {
        tests::is_float(value) || is_float(value) == Some(true)
    });
    jinja.add_test("integer", move |value: &Value| {
        value.is_integer() || is_float(value) == Some(false)
    });
    // In Python none cannot be iterated, and strings and dictionaries have a length and items as lists do.
    let is_collection = |value: &Value| !value.is_none() && value.try_iter().is_ok();
    jinja.add_test("iterable", is_collection);
    jinja.add_test("sequence", is_collection);

    jinja.add_template_owned(NAME, source)?;
    Ok(Compiled { environment: jinja, has_generation_blocks })
}

/// Refuses a value that is too deep or too large to store, or that holds the namespace it is to be stored in.
fn shallow(state: &State, value: Value, namespace: Option<Value>) -> Result<Value, Error> {
    const MAX_ITEMS: u64 = 1 << 20;
    let is_collection = |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable | ValueKind::Map)
    };
    let mut pending = vec![(value.clone(), 0)];
    let mut items = 0;
    while let Some((outer, depth)) = pending.pop().filter(|(outer, _)| is_collection(outer)) {
        if depth == MAX_DEPTH || namespace.as_ref().is_some_and(|own| tests::is_sameas(own, &outer))
        {
            return Err(failed(format!("it nests a value more than {MAX_DEPTH} deep")));
        }
        for item in outer.try_iter().into_iter().flatten() {
            items += 1;
            if items > MAX_ITEMS {
                return Err(failed(format!("it stores a value of more than {MAX_ITEMS} items")));
            }
            let field = outer.get_item(&item).ok().filter(|_| outer.kind() == ValueKind::Map);
            pending.extend(
                field
                    .into_iter()
                    .chain([item])
                    .filter(is_collection)
                    .map(|inner| (inner, depth + 1)),
            );
        }
    }
    state.consume_fuel(items / 4).map(|()| value)
}

fn generation(state: &State, body: &str) -> Result<String, Error> {
    let setting = setting(state)?;
    let [open, close] = setting.stand_ins.brackets;
    Ok(if setting.marks_generation { format!("{open}{body}{close}") } else { body.into() })
}

/// A sum of strings as MarkupSafe has it: if any is safe, the others are escaped.
fn add_markup(state: &State, terms: Rest<Value>) -> Result<String, Error> {
    let setting = setting(state)?;
    let has_safe = terms.iter().any(Value::is_safe);
    let mut sum = String::new();
    for term in terms.iter() {
        let text = term
            .as_str()
            .ok_or_else(|| failed(format!("cannot add {} to a string", term.kind())))?;
        state.consume_fuel(text.len() as u64 / 8)?;
        for c in text.chars() {
            match setting.stand_ins.meaning(c).unwrap_or(c) {
                _ if term.is_safe() || !has_safe => sum.push(c),
                '&' => sum += "&amp;",
                '<' => sum += "&lt;",
                '>' => sum += "&gt;",
                quote @ ('\'' | '"') => write!(sum, "&#{};", u32::from(quote))?,
                _ => sum.push(c),
            }
        }
    }
    Ok(sum)
}

fn strftime_now(state: &State, format: &str) -> Result<String, Error> {
    // Python's clock has no zone, so these print nothing.
    let pieces = format.split("%%").map(|piece| piece.replace("%Z", "").replace("%z", ""));
    let plain = pieces.collect::<Vec<_>>().join("%%").replace("%f", "%6f");
    let mut text = String::new();
    match write!(text, "{}", setting(state)?.now.format(&plain)) {
        Ok(()) => Ok(text),
        Err(_) => Err(failed(format!("`{format}` is not a format for a date"))),
    }
}
