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

enum ToolChoice {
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
        if let ToolChoice::Named(name) = &choice {
            functions.retain(|function| function.name == *name);
        }
        let names = functions.iter().map(|function| function.name.clone()).collect();
        let format = match choice {
            ToolChoice::None => return Ok(None),
            ToolChoice::Auto if functions.is_empty() => return Ok(None),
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
            ToolChoice::Auto => own_format(model, &functions)?,
            ToolChoice::Required | ToolChoice::Named(_) => {
                let tools =
                    functions.into_iter().map(|function| (function.name, function.parameters));
                let (format, schema) = CallFormat::forced(tools.collect());
                let schema = serde_json::to_string(&schema).map_err(ApiError::internal)?;
                request.json_schema = Some(schema.parse()?);
                format
            }
        };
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
        let parameters = match function.take("parameters")? {
            Some(Json::Object(schema)) => schema,
            Some(_) => return Err(function.error("parameters", "must be an object")),
            None => Object::default(),
        };
        functions.push(Function { name, parameters, is_strict: function.flag("strict")? });
    }
    Ok(functions)
}

/// The `function` of a tool or of a choice.
fn take_function(tool: &mut Fields) -> ApiResult<Fields> {
    tool.allow_only("type", "function")?;
    tool.object("function")?.ok_or_else(|| tool.error("function", "is required"))
}

fn take_choice(fields: &mut Fields) -> ApiResult<ToolChoice> {
    let Some(choice) = fields.take_raw("tool_choice") else { return Ok(ToolChoice::Auto) };
    match serde_json::from_str::<String>(choice.get()).as_deref() {
        Ok("none") => Ok(ToolChoice::None),
        Ok("auto") => Ok(ToolChoice::Auto),
        Ok("required") => Ok(ToolChoice::Required),
        Ok(_) => Err(ApiError::field("tool_choice", "must be none, auto, required or a function")),
        Err(_) => {
            let mut choice = Fields::of(&choice, "tool_choice")?;
            let mut function = take_function(&mut choice)?;
            let name = function.require("name")?;
            choice.finish().and(function.finish()).map(|()| ToolChoice::Named(name))
        }
    }
}

/// The format in which the model calls tools when it is left to choose.
fn own_format(model: &Model, functions: &[Function]) -> ApiResult<CallFormat> {
    if let Some(number) = functions.iter().position(|function| function.is_strict) {
        let problem = "cannot be kept while the model chooses whether to call; set it to false, or set `tool_choice` to \"required\"";
        return Err(ApiError::field(&format!("tools[{number}].function.strict"), problem));
    }
    CallFormat::of(model.templates()?).ok_or_else(|| {
        ApiError::field(
            "tools",
            "needs a model whose chat template has Qwen's or Llama 3's form of tool calls",
        )
    })
}
