//! Parsing one record of training data, in any of the usual layouts.
//!
//! The parser takes each field that the layout uses out of the JSON object. Whatever is left is then either noted as
//! unused or refused, so no field is silently ignored.

use std::collections::BTreeSet;

use isobit_core::{Error, Result, ensure};
use isobit_formats::json::{Json, Object};
use isobit_lm::Model;
use isobit_text::{Chat, KNOWN_FIELDS, Message};

use super::columns::ColumnKind;
use super::pretokenized::{self, LOSS_MASKS, MaskedToken};

/// The fields that each decide a record's layout. An Alpaca record has none of them.
const LAYOUT_FIELDS: [&str; 6] =
    ["text", "messages", "conversations", "conversation", "completion", "input_ids"];
const LAYOUTS_IN_WORDS: &str = "`text`, `messages`, `prompt` and `completion`, `instruction` and `output`, \
                                `conversations`, or `input_ids`";

pub(super) enum Record {
    Text(String),
    Completion {
        prompt: String,
        completion: String,
    },
    Chat {
        chat: Chat,
        /// Whether each message is scored.
        scored: Vec<bool>,
    },
    Pretokenized(Vec<MaskedToken>),
}

impl Record {
    /// Whether `part` only repeats some of the record's text.
    fn contains(&self, part: &str) -> bool {
        match self {
            Self::Text(text) => text.contains(part),
            Self::Completion { prompt, completion } => {
                prompt.contains(part) || completion.trim() == part
            }
            Self::Chat { chat, .. } => {
                chat.messages.iter().any(|message| message.content.trim() == part)
            }
            Self::Pretokenized(_) => false,
        }
    }
}

pub(super) struct RecordParser<'a> {
    model: &'a Model,
    /// The fields that were passed over, in any record so far.
    pub(super) unused_fields: BTreeSet<String>,
    /// The roles so far that are not among the standard four.
    pub(super) other_roles: BTreeSet<String>,
    /// A field or a role of the latest record that matters, but that the first release passed over.
    pub(super) misread_field: Option<String>,
}

impl<'a> RecordParser<'a> {
    pub(super) fn new(model: &'a Model) -> Self {
        Self {
            model,
            unused_fields: BTreeSet::new(),
            other_roles: BTreeSet::new(),
            misread_field: None,
        }
    }

    pub(super) fn parse(&mut self, json: Json) -> Result<Record> {
        let Json::Object(fields) = json else {
            return Err(Error::invalid(format!("needs an object with {LAYOUTS_IN_WORDS}")));
        };
        // pandas writes an empty cell as null.
        let has_null_text = fields.get("text") == Some(&Json::Null);
        let mut fields = fields.without_nulls();
        let mut once_unread =
            ["system", "tools", "chat_template_kwargs"].into_iter().chain(LOSS_MASKS);
        self.misread_field = once_unread.find(|name| fields.get(name).is_some()).map(String::from);

        let mut layouts = LAYOUT_FIELDS.to_vec();
        layouts.retain(|name| fields.get(name).is_some());
        let record = match layouts[..] {
            ["text"] => Record::Text(take_text(&mut fields, "text")?),
            ["input_ids"] => Record::Pretokenized(pretokenized::take_tokens(&mut fields)?),
            ["completion"] => self.parse_completion(&mut fields)?,
            [turns_field] => {
                let turns = take_list(&mut fields, turns_field)?;
                self.parse_chat(&mut fields, turns, 0)?
            }
            [] if fields.get("instruction").is_some() => self.parse_alpaca(&mut fields)?,
            [] if has_null_text => Record::Text(String::new()),
            [] => {
                const MAX_LISTED: usize = 9;
                let names: Vec<_> =
                    fields.0.iter().take(MAX_LISTED).map(|(name, _)| name).collect();
                let problem = format!("needs an object with {LAYOUTS_IN_WORDS}, not {names:?}");
                return Err(Error::invalid(problem));
            }
            _ => {
                let names = layouts.join("` and `");
                return Err(Error::invalid(format!("has `{names}`; keep only one")));
            }
        };
        let layout = layouts.first().unwrap_or(&"instruction");
        self.check_unread(fields, &record, layout)?;
        Ok(record)
    }

    /// Notes the fields that a record's layout left unread, or refuses one that would have changed what is learnt.
    fn check_unread(&mut self, fields: Object, record: &Record, layout: &str) -> Result<()> {
        for (name, value) in fields.0 {
            let is_harmless = match ColumnKind::of(&name) {
                // In a classification dataset, a text's class is no part of the text.
                ColumnKind::Scoring => name == "label" && matches!(record, Record::Text(_)),
                // Many datasets repeat a prompt in a column of its own.
                ColumnKind::Content => {
                    value.as_str().is_some_and(|text| record.contains(text.trim()))
                }
                ColumnKind::Metadata => true,
            };
            if !is_harmless && !value.is_blank() {
                return Err(Error::unsupported(format!(
                    "has `{name}`, which a record with `{layout}` does not use; work it into the record, or take it out"
                )));
            }
            self.unused_fields.insert(name);
        }
        Ok(())
    }

    /// `prompt` and `completion` as two strings, or as a chat if either is a list of messages.
    fn parse_completion(&mut self, fields: &mut Object) -> Result<Record> {
        let is_list = |name| matches!(fields.get(name), Some(Json::Array(_)));
        if !is_list("prompt") && !is_list("completion") {
            let prompt = take_text(fields, "prompt")?;
            let completion = take_text(fields, "completion")?;
            return Ok(Record::Completion { prompt, completion });
        }
        let mut turns = take_turns(fields, "prompt", "user")?;
        let prompt_turns = turns.len();
        turns.extend(take_turns(fields, "completion", "assistant")?);
        self.parse_chat(fields, turns, prompt_turns)
    }

    /// `instruction`, `input`, `output` and `history`, as a chat if the model has a template.
    fn parse_alpaca(&mut self, fields: &mut Object) -> Result<Record> {
        ensure!(
            fields.get("response").is_none() || fields.get("output").is_some(),
            "has `instruction` and `response`; name the answer `output`, and any `context` `input`"
        );
        let mut request = take_text(fields, "instruction")?;
        let input = fields.take_string("input")?.unwrap_or_default();
        if !request.is_empty() && !input.is_empty() {
            request += "\n\n";
        }
        request += &input;
        let output = take_text(fields, "output")?;

        let is_given = |name| fields.get(name).is_some_and(|value| !value.is_blank());
        if !self.model.has_chat_template() && !is_given("system") && !is_given("history") {
            return Ok(Record::Completion { prompt: request + "\n\n", completion: output });
        }
        let mut turns = take_history(fields)?;
        turns.extend([turn("user", &request), turn("assistant", &output)]);
        self.parse_chat(fields, turns, 0)
    }

    /// The first `prompt_turns` turns are not scored, whatever their roles.
    fn parse_chat(
        &mut self,
        fields: &mut Object,
        turns: Vec<Json>,
        prompt_turns: usize,
    ) -> Result<Record> {
        let mut messages = Vec::new();
        let mut scored = Vec::new();
        for (index, turn) in turns.into_iter().enumerate() {
            let (message, is_scored) = self
                .parse_message(turn)
                .map_err(|error| error.about(format_args!("message {}", index + 1)))?;
            messages.push(message);
            scored.push(is_scored && index >= prompt_turns);
        }
        if messages.first().is_none_or(|first| first.role != "system")
            && let Some(system) = fields.take_string("system")?
            && !system.is_empty()
        {
            messages.insert(0, Message::system(system));
            scored.insert(0, false);
        }
        let chat = Chat::new(messages)
            .with_tools(fields.take("tools").unwrap_or(Json::Null))?
            .with_variables(fields.take("chat_template_kwargs").unwrap_or(Json::Null))?;
        Ok(Record::Chat { chat, scored })
    }

    /// Gives the message, and whether it is scored.
    fn parse_message(&mut self, turn: Json) -> Result<(Message, bool)> {
        let Json::Object(fields) = turn else { return Ok((Message::read(turn)?, false)) };
        let mut fields = fields.without_nulls();
        let is_sharegpt = fields.get("role").is_none() && fields.get("from").is_some();
        if is_sharegpt {
            rename_field(&mut fields, "from", "role");
            rename_field(&mut fields, "value", "content");
        }
        if fields.get("role").and_then(Json::as_str) == Some("function_call") {
            let calls = parse_tool_calls(&take_text(&mut fields, "content")?)?;
            fields.set("tool_calls", calls);
        }
        let weight = take_weight(&mut fields)?;

        let mut message = Message::read(Json::Object(fields))?;
        let role = self.normalize_role(&message.role, is_sharegpt)?;
        if role != message.role {
            self.misread_field = Some(std::mem::replace(&mut message.role, role));
        }
        self.remove_metadata(&mut message)?;

        // ShareGPT files give every turn a weight, and only the assistant's count.
        let is_reply = message.role == "assistant";
        if weight == Some(true) && !is_reply && !is_sharegpt {
            return Err(Error::unsupported(format!(
                "has `weight` 1 and the role `{}`, but only the assistant's turns are scored",
                message.role
            )));
        }
        Ok((message, is_reply && weight != Some(false)))
    }

    /// Removes the fields of a message that only describe it. The rest go to the chat template.
    fn remove_metadata(&mut self, message: &mut Message) -> Result<()> {
        let templates = self.model.templates()?;
        for (name, value) in std::mem::take(&mut message.fields.0) {
            if KNOWN_FIELDS.contains(&name.as_str())
                || templates.mention(&name)
                || ColumnKind::of(&name) != ColumnKind::Metadata
            {
                self.misread_field = Some(name.clone());
                message.fields.0.push((name, value));
            } else {
                self.unused_fields.insert(name);
            }
        }
        Ok(())
    }

    /// The standard name of a role. Any but the assistant's keeps the given name if the chat template uses that name.
    fn normalize_role(&mut self, given: &str, is_sharegpt: bool) -> Result<String> {
        let is_in_template = !is_sharegpt && self.model.templates()?.mention(given);
        let role = match standard_role(given) {
            Some(standard) if standard == "assistant" || !is_in_template => standard,
            Some(_) => given,
            None => {
                self.other_roles.insert(given.into());
                given
            }
        };
        Ok(role.into())
    }
}

/// The standard role that a name means, in any case. The aliases are those of ShareGPT files.
fn standard_role(name: &str) -> Option<&'static str> {
    match name.to_lowercase().as_str() {
        "system" => Some("system"),
        "user" | "human" => Some("user"),
        "assistant" | "gpt" | "chatgpt" | "bot" | "ai" | "model" | "function_call" => {
            Some("assistant")
        }
        "tool" | "observation" | "function_response" => Some("tool"),
        _ => None,
    }
}

/// Renames a field, unless the new name is taken.
fn rename_field(fields: &mut Object, old: &str, new: &str) {
    if fields.get(new).is_none()
        && let Some(value) = fields.take(old)
    {
        fields.set(new, value);
    }
}

/// Takes a string that must be present.
fn take_text(fields: &mut Object, name: &str) -> Result<String> {
    // By default pandas writes each column as an object whose keys are row numbers.
    let is_column = fields.get(name).is_some_and(|value| value.get("0").is_some());
    ensure!(!is_column, "`{name}` is a whole column; in pandas, save with `orient=\"records\"`");
    let text = fields.take_string(name)?;
    text.ok_or_else(|| Error::invalid(format!("`{name}` must be a string, and be present")))
}

/// Takes a list that must be present.
pub(super) fn take_list(fields: &mut Object, name: &str) -> Result<Vec<Json>> {
    match fields.take(name) {
        Some(Json::Array(items)) => Ok(items),
        _ => Err(Error::invalid(format!("`{name}` must be a list, and be present"))),
    }
}

/// Takes a list of turns, or a string as one turn with this role.
fn take_turns(fields: &mut Object, name: &str, role: &str) -> Result<Vec<Json>> {
    match fields.get(name).and_then(Json::as_str) {
        Some(_) => Ok(vec![turn(role, &take_text(fields, name)?)]),
        None => take_list(fields, name),
    }
}

/// Takes an Alpaca record's earlier questions and answers, as turns.
fn take_history(fields: &mut Object) -> Result<Vec<Json>> {
    let mut turns = Vec::new();
    if fields.get("history").is_none() {
        return Ok(turns);
    }
    for pair in take_list(fields, "history")? {
        if let Json::Array(texts) = &pair
            && let [Json::String(question), Json::String(answer)] = &texts[..]
        {
            turns.extend([turn("user", question), turn("assistant", answer)]);
        } else {
            return Err(Error::invalid("`history` must be a list of pairs of strings"));
        }
    }
    Ok(turns)
}

/// Takes a turn's optional `weight`, which says whether the turn is scored.
fn take_weight(fields: &mut Object) -> Result<Option<bool>> {
    let Some(weight) = fields.take("weight") else { return Ok(None) };
    match weight.as_flag() {
        Some(is_scored) => Ok(Some(is_scored)),
        None => Err(Error::unsupported("`weight` must be 0 or 1")),
    }
}

fn turn(role: &str, content: &str) -> Json {
    Json::Object(Object::of([("role", role.into()), ("content", content.into())]))
}

/// A ShareGPT `function_call` turn holds the JSON of a call, or of a list of calls. This gives them as `tool_calls`.
fn parse_tool_calls(text: &str) -> Result<Json> {
    let functions = match Json::parse(text).map_err(|error| error.about("`function_call`"))? {
        Json::Array(functions) => functions,
        function => vec![function],
    };
    let call =
        |function| Json::Object(Object::of([("type", "function".into()), ("function", function)]));
    Ok(Json::Array(functions.into_iter().map(call).collect()))
}
