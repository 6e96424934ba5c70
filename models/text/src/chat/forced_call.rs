//! The JSON Schema of an answer that must be one call to a tool.

use isobit_formats::json::{Json, Object};

use super::CallFormat;

impl CallFormat {
    /// The format and the schema of one call to any of some tools, each with its name and the schema of its parameters.
    pub fn forced(tools: Vec<(String, Object)>) -> (Self, Json) {
        if let [(name, parameters)] = &tools[..] {
            return (Self::ArgumentsOf(name.clone()), arguments(parameters.clone()));
        }
        let mut definitions = Object::default();
        let mut calls = Vec::new();
        for (number, (name, parameters)) in tools.into_iter().enumerate() {
            let root = format!("#/$defs/{number}");
            let mut arguments = arguments(parameters);
            move_references(&mut arguments, &root);
            definitions.0.push((number.to_string(), arguments));
            let properties = object([
                ("name", object([("const", Json::String(name))])),
                ("arguments", object([("$ref", Json::String(root))])),
            ]);
            calls.push(object([
                ("type", "object".into()),
                ("properties", properties),
                ("required", Json::Array(vec!["name".into(), "arguments".into()])),
                ("additionalProperties", Json::Bool(false)),
            ]));
        }
        (Self::Bare, object([("anyOf", Json::Array(calls)), ("$defs", Json::Object(definitions))]))
    }
}

fn object<const N: usize>(fields: [(&str, Json); N]) -> Json {
    Json::Object(Object::of(fields))
}

/// A function takes only the parameters that it lists, unless its schema says otherwise.
fn arguments(mut schema: Object) -> Json {
    let lists_them_all =
        ["$ref", "anyOf", "oneOf", "allOf"].iter().all(|keyword| schema.get(keyword).is_none());
    if lists_them_all && schema.get("additionalProperties").is_none() {
        schema.set("additionalProperties", Json::Bool(false));
    }
    if schema.get("type").is_none() {
        schema.set("type", "object".into());
    }
    Json::Object(schema)
}

/// Keeps a schema's references to itself right, once it lies at `root` in another.
fn move_references(schema: &mut Json, root: &str) {
    match schema {
        Json::Array(items) => items.iter_mut().for_each(|item| move_references(item, root)),
        Json::Object(fields) => {
            for (keyword, value) in &mut fields.0 {
                match (keyword.as_str(), value) {
                    ("$ref", Json::String(path)) if path.starts_with('#') => {
                        path.replace_range(..1, root)
                    }
                    ("const" | "enum", _) => {}
                    ("properties" | "$defs" | "definitions", Json::Object(named)) => {
                        named.0.iter_mut().for_each(|(_, schema)| move_references(schema, root));
                    }
                    (_, value) => move_references(value, root),
                }
            }
        }
        _ => {}
    }
}
