//! A chat's `tools` and `tool_choice`. A call that is required is forced by a JSON Schema.

use isobit::internal::files::json::{Json, Object};
use isobit::internal::{CallFormat, CallParser};
use isobit::models::{Model, RawJson, Request};
use serde_json::value::RawValue;

use crate::body::Fields;
use crate::error::{ApiError, ApiResult};

const MAX_TOOLS: usize = 512;

/// How to find the calls in an answer.
pub(crate) struct Tools {
    pub(crate) parser: CallParser,
    pub(crate) max_calls: usize,
}

struct Function {
    name: String,
    parameters: Object,
    is_strict: bool,
}

enum Choice {
    None,
    Auto,
    Required,
    Named(String),
}

impl Tools {
    /// Also gives `request` its tools, and whatever holds the answer to the choice. `None` if no tool may be called.
    pub(crate) fn take(
        fields: &mut Fields,
        model: &Model,
        request: &mut Request,
    ) -> ApiResult<Option<Self>> {
        let tools: Option<RawJson> = fields.take("tools")?;
        let mut functions = tools.as_ref().map(read_functions).transpose()?.unwrap_or_default();
        let choice = take_choice(fields)?;
        let is_parallel = fields.take("parallel_tool_calls")?.unwrap_or(true);
        if let Choice::Named(name) = &choice {
            functions.retain(|function| function.name == *name);
        }
        let names = functions.iter().map(|function| function.name.clone()).collect();
        let format = match choice {
            Choice::None => return Ok(None),
            Choice::Auto if functions.is_empty() => return Ok(None),
            _ if functions.is_empty() => {
                return Err(ApiError::field(
                    "tool_choice",
                    "asks for a tool that `tools` does not have",
                ));
            }
            _ if request.json_schema.is_some() => {
                let problem = "cannot be combined with `tools`, unless `tool_choice` is \"none\"";
                return Err(ApiError::field("response_format", problem));
            }
            Choice::Auto => own_format(model, &functions)?,
            Choice::Required | Choice::Named(_) => {
                let (format, schema) = forced_call(functions);
                let schema =
                    serde_json::to_string(&Json::Object(schema)).map_err(ApiError::internal)?;
                request.json_schema = Some(schema.parse()?);
                format
            }
        };
        if !is_parallel && let Some(end) = format.end_of_call() {
            request.stop.get_or_insert_default().push(end.into());
        }
        request.tools = tools;
        let max_calls = if is_parallel { usize::MAX } else { 1 };
        Ok(Some(Self { parser: CallParser::new(format, names), max_calls }))
    }
}

fn read_functions(tools: &RawJson) -> ApiResult<Vec<Function>> {
    let tools: Vec<&RawValue> = serde_json::from_str(tools.as_str())
        .map_err(|_| ApiError::field("tools", "must be a list"))?;
    if tools.len() > MAX_TOOLS {
        return Err(ApiError::field("tools", format_args!("has over {MAX_TOOLS} tools")));
    }
    let mut functions: Vec<Function> = Vec::new();
    for (number, tool) in tools.into_iter().enumerate() {
        // The template gets each tool whole, so its other fields are not refused.
        let mut function = take_function(&mut Fields::of(tool, &format!("tools[{number}]"))?)?;
        let name = function.require("name")?;
        if functions.iter().any(|earlier| earlier.name == name) {
            return Err(function.error("name", "is that of an earlier tool"));
        }
        let mut parameters = match function.take("parameters")? {
            Some(Json::Object(schema)) => schema,
            Some(_) => return Err(function.error("parameters", "must be an object")),
            None => Object::of([("additionalProperties", Json::Bool(false))]),
        };
        if parameters.get("type").is_none() {
            parameters.set("type", "object".into());
        }
        functions.push(Function { name, parameters, is_strict: function.flag("strict")? });
    }
    Ok(functions)
}

/// The `function` of a tool or of a choice.
fn take_function(tool: &mut Fields) -> ApiResult<Fields> {
    tool.allow_only("type", "function")?;
    tool.object("function")?.ok_or_else(|| tool.error("function", "is required"))
}

fn take_choice(fields: &mut Fields) -> ApiResult<Choice> {
    let Some(choice) = fields.take_raw("tool_choice") else { return Ok(Choice::Auto) };
    match serde_json::from_str::<String>(choice.get()).as_deref() {
        Ok("none") => Ok(Choice::None),
        Ok("auto") => Ok(Choice::Auto),
        Ok("required") => Ok(Choice::Required),
        Ok(_) => Err(ApiError::field("tool_choice", "must be none, auto, required or a function")),
        Err(_) => {
            let mut choice = Fields::of(&choice, "tool_choice")?;
            let mut function = take_function(&mut choice)?;
            let name = function.require("name")?;
            choice.finish().and(function.finish()).map(|()| Choice::Named(name))
        }
    }
}

/// The format in which the model calls tools when it is left to choose.
fn own_format(model: &Model, functions: &[Function]) -> ApiResult<CallFormat> {
    if let Some(number) = functions.iter().position(|function| function.is_strict) {
        let problem = "is supported only where `tool_choice` requires a call";
        return Err(ApiError::field(&format!("tools[{number}].function.strict"), problem));
    }
    CallFormat::of(model.templates()?).ok_or_else(|| {
        ApiError::field("tools", "is not supported for this model, whose template writes calls neither as Qwen's nor as Llama 3's does")
    })
}

/// The schema of an answer that is one call to any of some functions.
fn forced_call(mut functions: Vec<Function>) -> (CallFormat, Object) {
    if let [only] = &mut functions[..] {
        return (CallFormat::ArgumentsOf(only.name.clone()), std::mem::take(&mut only.parameters));
    }
    let mut definitions = Object::default();
    let mut calls = Vec::new();
    for (number, Function { name, parameters, .. }) in functions.into_iter().enumerate() {
        let root = format!("#/$defs/{number}");
        let mut parameters = Json::Object(parameters);
        move_references(&mut parameters, &root);
        definitions.0.push((number.to_string(), parameters));
        let properties = Object::of([
            ("name", Json::Object(Object::of([("const", Json::String(name))]))),
            ("arguments", Json::Object(Object::of([("$ref", Json::String(root))]))),
        ]);
        calls.push(Json::Object(Object::of([
            ("type", "object".into()),
            ("properties", Json::Object(properties)),
            ("required", Json::Array(vec!["name".into(), "arguments".into()])),
            ("additionalProperties", Json::Bool(false)),
        ])));
    }
    (
        CallFormat::Bare,
        Object::of([("anyOf", Json::Array(calls)), ("$defs", Json::Object(definitions))]),
    )
}

/// Keeps a schema's references to itself right, once it lies at `root` in another.
fn move_references(schema: &mut Json, root: &str) {
    match schema {
        Json::Array(items) => items.iter_mut().for_each(|item| move_references(item, root)),
        Json::Object(fields) => {
            for (name, value) in &mut fields.0 {
                match value {
                    Json::String(path) if name == "$ref" && path.starts_with('#') => {
                        path.replace_range(..1, root)
                    }
                    _ => move_references(value, root),
                }
            }
        }
        _ => {}
    }
}
