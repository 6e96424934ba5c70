//! Finding the calls to tools in an answer, as it streams.
//!
//! Text is held back from where a call may start. At the end it is either all calls to known tools, or it is text after all.

use isobit_formats::json::Json;

use super::Templates;

const OPEN: &str = "<tool_call>";
const CLOSE: &str = "</tool_call>";

/// How a model writes a call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CallFormat {
    /// Qwen's: any text, and then each call as `<tool_call>{"name": …, "arguments": …}</tool_call>`.
    Tagged,
    /// Llama 3's: the whole answer is `{"name": …, "parameters": …}`, or several with semicolons between them.
    Bare,
    /// The whole answer is the arguments of this tool.
    ArgumentsOf(String),
}

impl CallFormat {
    /// The format that a model's templates teach it, if that is a known one.
    pub fn of(templates: &Templates) -> Option<Self> {
        if templates.contain(OPEN) {
            // Other families put XML of their own inside the same tags.
            let is_xml = templates.contain("<function=") || templates.contain("<arg_key>");
            return (!is_xml).then_some(Self::Tagged);
        }
        let is_llama = templates.contain("<|start_header_id|>") && templates.mention("ipython");
        is_llama.then_some(Self::Bare)
    }
}

/// One call that a model made.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct ToolCall {
    /// The tool's name.
    pub name: String,
    /// The text of a JSON object.
    pub arguments: String,
}

impl Templates {
    /// The calls in a whole answer to any of `tools`, which is a JSON list. A format that is not known has none.
    pub fn tool_calls(&self, tools: &str, answer: &str) -> Vec<ToolCall> {
        let (Some(format), Ok(Json::Array(tools))) = (CallFormat::of(self), Json::parse(tools))
        else {
            return Vec::new();
        };
        let name =
            |tool: &Json| Some(tool.get("function").unwrap_or(tool).get("name")?.as_str()?.into());
        let mut parser = CallParser::new(format, tools.iter().filter_map(name).collect());
        parser.push(answer);
        parser.finish().1
    }
}

/// Parts one answer into text and calls.
#[derive(Clone, Debug)]
pub struct CallParser {
    format: CallFormat,
    names: Vec<String>,
    held: String,
    /// Whether the answer has begun with text, in a format in which it then has no call.
    is_text: bool,
}

impl CallParser {
    /// A parser for calls to the tools with these names.
    pub fn new(format: CallFormat, names: Vec<String>) -> Self {
        Self { format, names, held: String::new(), is_text: false }
    }

    /// Takes more of the answer, and gives the text that is now known to be no part of a call.
    pub fn push(&mut self, text: &str) -> String {
        self.held += text;
        let shown = match self.format {
            CallFormat::Tagged => {
                let partial = || (0..OPEN.len()).rfind(|&len| self.held.ends_with(&OPEN[..len]));
                let start = self
                    .held
                    .find(OPEN)
                    .unwrap_or_else(|| self.held.len() - partial().unwrap_or(0));
                // The template prints its own white space before a call.
                self.held[..start].trim_end().len()
            }
            CallFormat::Bare => {
                self.is_text |=
                    self.held.trim_start().chars().next().is_some_and(|first| first != '{');
                if self.is_text { self.held.len() } else { 0 }
            }
            CallFormat::ArgumentsOf(_) => 0,
        };
        self.held.drain(..shown).collect()
    }

    /// Ends the answer, and gives the rest of its text, or its calls.
    pub fn finish(&mut self) -> (String, Vec<ToolCall>) {
        let held = std::mem::take(&mut self.held);
        match self.calls(held.trim()) {
            Some(calls) if !calls.is_empty() => (String::new(), calls),
            _ => (held, Vec::new()),
        }
    }

    fn calls(&self, mut rest: &str) -> Option<Vec<ToolCall>> {
        let (before, after) = match &self.format {
            CallFormat::Tagged => (OPEN, CLOSE),
            CallFormat::Bare => ("", ";"),
            CallFormat::ArgumentsOf(name) => {
                return Some(vec![call(name, &Json::parse(rest).ok()?)?]);
            }
        };
        let mut calls = Vec::new();
        while !rest.is_empty() {
            rest = rest.strip_prefix(before)?;
            // The JSON decides where a call ends, since a string in it may hold a tag.
            let mut values = serde_json::Deserializer::from_str(rest).into_iter::<Json>();
            let json = values.next()?.ok()?;
            let name = json
                .get("name")?
                .as_str()
                .filter(|name| self.names.iter().any(|known| known == name))?;
            calls.push(call(name, json.get("arguments").or(json.get("parameters"))?)?);
            rest = rest[values.byte_offset()..].trim_start();
            rest = rest.strip_prefix(after).unwrap_or(rest).trim_start();
        }
        Some(calls)
    }
}

fn call(name: &str, arguments: &Json) -> Option<ToolCall> {
    let Json::Object(_) = arguments else { return None };
    Some(ToolCall { name: name.into(), arguments: serde_json::to_string(arguments).ok()? })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every way of cutting the answer must give the same.
    #[track_caller]
    fn check(format: CallFormat, answer: &str, text: &str, arguments: &[&str]) {
        let characters: Vec<char> = answer.chars().collect();
        for len in 1..=characters.len() {
            let mut parser = CallParser::new(format.clone(), vec!["f".into()]);
            let pieces = characters.chunks(len).map(String::from_iter);
            let shown: String = pieces.map(|piece| parser.push(&piece)).collect();
            let (rest, calls) = parser.finish();
            assert_eq!(shown + &rest, text);
            assert!(calls.iter().map(|call| &call.arguments).eq(arguments), "{calls:?}");
        }
    }

    #[test]
    fn calls_are_found_in_each_format() {
        let two = "Voilà <b>.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"z\": \"</tool_call>\", \"a\": 1.50}}\n</tool_call>\n\
                   <tool_call>{\"name\": \"f\", \"arguments\": {}}";
        check(CallFormat::Tagged, two, "Voilà <b>.", &[r#"{"z":"</tool_call>","a":1.50}"#, "{}"]);
        let bare = r#" {"name": "f", "parameters": {"a": 1}}; {"name": "f", "parameters": {}}"#;
        check(CallFormat::Bare, bare, "", &[r#"{"a":1}"#, "{}"]);
        check(CallFormat::ArgumentsOf("f".into()), r#"{"name": 2}"#, "", &[r#"{"name":2}"#]);
    }

    #[test]
    fn what_is_not_all_calls_to_known_tools_stays_text() {
        for (format, answer) in [
            (CallFormat::Tagged, "a <tool \n"),
            (CallFormat::Tagged, r#"<tool_call>{"name": "f", "arguments": {"a""#),
            (CallFormat::Tagged, r#"<tool_call>{"name": "g", "arguments": {}}</tool_call>"#),
            (CallFormat::Tagged, r#"<tool_call>{"name": "f", "arguments": {}}</tool_call> is how"#),
            (CallFormat::Bare, r#"Use {"name": "f", "parameters": {}}"#),
            (CallFormat::Bare, r#"{"name": "f"}"#),
            (CallFormat::ArgumentsOf("f".into()), r#"{"a": "#),
        ] {
            check(format, answer, answer, &[]);
        }
    }
}
