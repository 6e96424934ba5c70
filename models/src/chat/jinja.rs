//! The environment in which `transformers` runs a chat template.

use std::fmt::Write;
use std::ops::Range;
use std::sync::Arc;

use chrono::NaiveDateTime;
use minijinja::machinery::{Span, Token, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Object, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value, tests};

use super::python::{self, Numeral};
use crate::text::StandIns;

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
    let (source, has_generation_blocks) = rewrite_tags(&source, &syntax)?;

    let mut jinja = Environment::new();
    jinja.set_syntax(syntax);
    jinja.set_fuel(Some(FUEL));
    jinja.set_debug(false);
    jinja.set_unknown_method_callback(python::method);
    jinja.add_filter("tojson", python::tojson);
    jinja.add_filter("trim", python::trim);
    jinja.add_filter("__shallow", shallow);
    jinja.add_function("__generation", generation);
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

/// The engine takes no tags of ours, so a `generation` block becomes the `call` block that it is in `transformers`.
/// Only `set namespace.field` carries a value from one turn of a loop to the next, so that is where depth is checked.
///
/// Gives the new source, and whether there was such a block.
fn rewrite_tags(source: &str, syntax: &SyntaxConfig) -> Result<(String, bool), Error> {
    let bytes = |span: &Span| span.start_offset as usize..span.end_offset as usize;
    let tokens = tokenize(source, false, syntax.clone()).collect::<Result<Vec<_>, _>>()?;
    let mut edits: Vec<(Range<usize>, &str)> = Vec::new();
    let mut has_generation_blocks = false;
    for rest in tokens.split(|(token, _)| matches!(token, Token::BlockStart)).skip(1) {
        let Some(len) = rest.iter().position(|(token, _)| matches!(token, Token::BlockEnd)) else {
            continue;
        };
        match &rest[..len] {
            [(Token::Ident("generation"), span)] => {
                has_generation_blocks = true;
                edits.push((bytes(span), "call __generation()"));
            }
            [(Token::Ident("endgeneration"), span)] => edits.push((bytes(span), "endcall")),
            [
                (Token::Ident("set"), _),
                _,
                (Token::Dot, _),
                _,
                (Token::Assign, equals),
                ..,
                (_, last),
            ] => {
                edits.push((bytes(equals), "= ("));
                edits.push((bytes(last).end..bytes(last).end, ") | __shallow"));
            }
            _ => {}
        }
    }
    let mut rewritten = String::new();
    let mut done = 0;
    for (range, replacement) in edits {
        rewritten += &source[done..range.start];
        rewritten += replacement;
        done = range.end;
    }
    Ok((rewritten + &source[done..], has_generation_blocks))
}

fn shallow(state: &State, value: Value) -> Result<Value, Error> {
    fn check(state: &State, value: &Value, depth: usize, visited: &mut u64) -> Result<(), Error> {
        *visited += 1;
        if visited.is_multiple_of(16) {
            state.consume_fuel(1)?;
        }
        if !matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable | ValueKind::Map) {
            return Ok(());
        } else if depth == MAX_DEPTH {
            return Err(failed(format!("it nests a value more than {MAX_DEPTH} deep")));
        }
        for item in value.try_iter().into_iter().flatten() {
            if value.kind() == ValueKind::Map {
                check(state, &value.get_item(&item)?, depth + 1, visited)?;
            }
            check(state, &item, depth + 1, visited)?;
        }
        Ok(())
    }
    check(state, &value, 0, &mut 0).map(|()| value)
}

fn generation(state: &mut State, named: Kwargs) -> Result<Value, Error> {
    let body = named.get::<Value>("caller")?.call(state, &[])?;
    let setting = setting(state)?;
    let [open, close] = setting.stand_ins.brackets;
    Ok(if setting.marks_generation { format!("{open}{body}{close}").into() } else { body })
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
