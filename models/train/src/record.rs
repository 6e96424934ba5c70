//! One record of training data, in any of the usual layouts.

use std::collections::BTreeSet;

use isobit_core::{Error, Result, ensure};
use isobit_formats::json::{Json, Object};
use isobit_lm::Model;
use isobit_text::KNOWN_FIELDS;
use isobit_text::{Chat, Message};

use crate::columns::Column;

pub(crate) enum Record {
    Text(String),
    Completion {
        prompt: String,
        completion: String,
    },
    /// With whether each message is scored.
    Chat(Chat, Vec<bool>),
    /// With whether each is scored.
    Ids(Vec<(u32, bool)>),
}

const LAYOUTS: &str = "`text`, `messages`, `prompt` and `completion`, `instruction` and `output`, `conversations`, or `input_ids`";
const MASKS: [&str; 4] = ["completion_mask", "assistant_masks", "assistant_mask", "loss_mask"];
/// The label of a token that is not scored, in PyTorch.
const UNSCORED: i64 = -100;

/// Other names of roles, as ShareGPT files have them.
#[rustfmt::skip]
const ROLES: [(&str, &[&str]); 4] = [
    ("system", &[]), ("user", &["human"]), ("assistant", &["gpt", "chatgpt", "bot", "ai", "model", "function_call"]),
    ("tool", &["observation", "function_response"]),
];

pub(crate) struct Reader<'a> {
    model: &'a Model,
    /// The fields that were passed over.
    pub(crate) unused: BTreeSet<String>,
    /// The roles that are not the standard four.
    pub(crate) other_roles: BTreeSet<String>,
    /// A field of the last record that the first release passed over, though it matters.
    pub(crate) once_dropped: Option<String>,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(model: &'a Model) -> Self {
        Self { model, unused: BTreeSet::new(), other_roles: BTreeSet::new(), once_dropped: None }
    }

    pub(crate) fn read(&mut self, json: Json) -> Result<Record> {
        let Json::Object(fields) = json else {
            return Err(Error::invalid(format!("needs an object with {LAYOUTS}")));
        };
        // pandas writes an empty cell as null.
        let has_no_text = fields.get("text") == Some(&Json::Null);
        let mut fields = fields.without_nulls();
        let newer = ["system", "tools", "chat_template_kwargs"].into_iter().chain(MASKS);
        self.once_dropped =
            newer.into_iter().find(|name| fields.get(name).is_some()).map(String::from);

        let mut layouts =
            vec!["text", "messages", "conversations", "conversation", "completion", "input_ids"];
        layouts.retain(|name| fields.get(name).is_some());
        let record = match layouts[..] {
            ["text"] => Record::Text(required(&mut fields, "text")?),
            ["input_ids"] => Record::Ids(ids(&mut fields)?),
            ["completion"] => self.completion(&mut fields)?,
            [name] => {
                let turns = list(&mut fields, name)?;
                self.chat(&mut fields, turns, 0)?
            }
            [] if fields.get("instruction").is_some() => self.alpaca(&mut fields)?,
            [] if has_no_text => Record::Text(String::new()),
            [] => {
                let names: Vec<&str> =
                    fields.0.iter().take(9).map(|(name, _)| name.as_str()).collect();
                return Err(Error::invalid(format!(
                    "needs an object with {LAYOUTS}, not {names:?}"
                )));
            }
            _ => {
                return Err(Error::invalid(format!(
                    "has `{}`; keep only one",
                    layouts.join("` and `")
                )));
            }
        };
        for (name, value) in fields.0 {
            let is_harmless = match Column::named(&name) {
                // A text's class is no part of it.
                Column::Scoring => name == "label" && matches!(record, Record::Text(_)),
                // Many datasets repeat a prompt in a column of its own.
                Column::Part => value.as_str().is_some_and(|text| record.contains(text.trim())),
                Column::Description => true,
            };
            if is_harmless || value.is_blank() {
                self.unused.insert(name);
            } else {
                return Err(Error::unsupported(format!(
                    "has `{name}`, which a record with `{}` does not use; work it into the record, or take it out",
                    layouts.first().unwrap_or(&"instruction")
                )));
            }
        }
        Ok(record)
    }

    fn completion(&mut self, fields: &mut Object) -> Result<Record> {
        if let [Some(Json::Array(_)), _] | [_, Some(Json::Array(_))] =
            ["prompt", "completion"].map(|name| fields.get(name))
        {
            let mut turns = |name, role| match fields.get(name).and_then(Json::as_str) {
                Some(_) => Ok(vec![turn(role, &required(fields, name)?)]),
                None => list(fields, name),
            };
            let prompt = turns("prompt", "user")?;
            let completion = turns("completion", "assistant")?;
            let unscored = prompt.len();
            return self.chat(fields, [prompt, completion].concat(), unscored);
        }
        Ok(Record::Completion {
            prompt: required(fields, "prompt")?,
            completion: required(fields, "completion")?,
        })
    }

    fn alpaca(&mut self, fields: &mut Object) -> Result<Record> {
        ensure!(
            fields.get("response").is_none() || fields.get("output").is_some(),
            "has `instruction` and `response`; name the answer `output`, and any `context` `input`"
        );
        let mut request = required(fields, "instruction")?;
        if let Some(input) = fields.take_string("input")?.filter(|input| !input.is_empty()) {
            request = if request.is_empty() { input } else { format!("{request}\n\n{input}") };
        }
        let output = required(fields, "output")?;
        let is_given = |name| fields.get(name).is_some_and(|value| !value.is_blank());
        if !self.model.has_chat_template() && !is_given("system") && !is_given("history") {
            return Ok(Record::Completion { prompt: request + "\n\n", completion: output });
        }
        let mut turns = Vec::new();
        if fields.get("history").is_some() {
            for pair in list(fields, "history")? {
                let texts = if let Json::Array(texts) = &pair { &texts[..] } else { &[] };
                let [Json::String(asked), Json::String(answered)] = texts else {
                    return Err(Error::invalid("`history` must be a list of pairs of strings"));
                };
                turns.extend([turn("user", asked), turn("assistant", answered)]);
            }
        }
        turns.extend([turn("user", &request), turn("assistant", &output)]);
        self.chat(fields, turns, 0)
    }

    /// The first `unscored` turns are only read.
    fn chat(&mut self, fields: &mut Object, turns: Vec<Json>, unscored: usize) -> Result<Record> {
        let mut messages = Vec::new();
        let mut scored = Vec::new();
        for (place, turn) in turns.into_iter().enumerate() {
            let read = self
                .message(turn)
                .map_err(|error| error.about(format_args!("message {}", place + 1)));
            let (message, is_scored) = read?;
            messages.push(message);
            scored.push(is_scored && place >= unscored);
        }
        if messages.first().is_none_or(|first| first.role != "system")
            && let Some(system) = fields.take_string("system")?.filter(|system| !system.is_empty())
        {
            messages.insert(0, Message::system(system));
            scored.insert(0, false);
        }
        let chat = Chat::new(messages)
            .with_tools(fields.take("tools").unwrap_or(Json::Null))?
            .with_variables(fields.take("chat_template_kwargs").unwrap_or(Json::Null))?;
        Ok(Record::Chat(chat, scored))
    }

    /// A message, and whether it is scored.
    fn message(&mut self, turn: Json) -> Result<(Message, bool)> {
        let Json::Object(fields) = turn else { return Ok((Message::read(turn)?, false)) };
        let mut fields = fields.without_nulls();
        let is_sharegpt = fields.get("role").is_none() && fields.get("from").is_some();
        if is_sharegpt {
            for (old, new) in [("from", "role"), ("value", "content")] {
                if fields.get(new).is_none()
                    && let Some(value) = fields.take(old)
                {
                    fields.set(new, value);
                }
            }
        }
        if fields.get("role").and_then(Json::as_str) == Some("function_call") {
            let calls = calls(&required(&mut fields, "content")?)?;
            fields.set("tool_calls", calls);
        }
        let weight = match fields.take("weight") {
            Some(weight) => Some(
                weight.as_flag().ok_or_else(|| Error::unsupported("`weight` must be 0 or 1"))?,
            ),
            None => None,
        };

        let mut message = Message::read(Json::Object(fields))?;
        let role = self.role(&message.role, is_sharegpt)?;
        if role != message.role {
            self.once_dropped = Some(std::mem::replace(&mut message.role, role));
        }
        let templates = self.model.templates()?;
        for (name, value) in std::mem::take(&mut message.fields.0) {
            if KNOWN_FIELDS.contains(&&*name)
                || templates.mention(&name)
                || Column::named(&name) != Column::Description
            {
                self.once_dropped = Some(name.clone());
                message.fields.0.push((name, value));
            } else {
                self.unused.insert(name);
            }
        }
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

    /// The standard name of a role, unless the template knows it by this one.
    fn role(&mut self, given: &str, is_sharegpt: bool) -> Result<String> {
        let lower = given.to_lowercase();
        let standard =
            ROLES.iter().find(|(role, others)| *role == lower || others.contains(&&*lower));
        let is_templates_own = !is_sharegpt && self.model.templates()?.mention(given);
        match standard {
            Some((role, _)) if *role == "assistant" || !is_templates_own => Ok(role.to_string()),
            Some(_) => Ok(given.into()),
            None => {
                self.other_roles.insert(given.into());
                Ok(given.into())
            }
        }
    }
}

impl Record {
    fn contains(&self, part: &str) -> bool {
        match self {
            Self::Text(text) => text.contains(part),
            Self::Completion { prompt, completion } => {
                prompt.contains(part) || completion.trim() == part
            }
            Self::Chat(chat, _) => {
                chat.messages.iter().any(|message| message.content.trim() == part)
            }
            Self::Ids(_) => false,
        }
    }
}

fn required(fields: &mut Object, name: &str) -> Result<String> {
    ensure!(
        fields.get(name).and_then(|column| column.get("0")).is_none(),
        "`{name}` is a whole column; in pandas, save with `orient=\"records\"`"
    );
    let text = fields.take_string(name)?;
    text.ok_or_else(|| Error::invalid(format!("`{name}` must be a string, and be present")))
}

fn list(fields: &mut Object, name: &str) -> Result<Vec<Json>> {
    match fields.take(name) {
        Some(Json::Array(items)) => Ok(items),
        _ => Err(Error::invalid(format!("`{name}` must be a list, and be present"))),
    }
}

fn turn(role: &str, content: &str) -> Json {
    Json::Object(Object::of([("role", role.into()), ("content", content.into())]))
}

/// A ShareGPT `function_call` turn holds the JSON of a call, or of a list of them.
fn calls(text: &str) -> Result<Json> {
    let functions = match Json::parse(text).map_err(|error| error.about("`function_call`"))? {
        Json::Array(functions) => functions,
        function => vec![function],
    };
    let call =
        |function| Json::Object(Object::of([("type", "function".into()), ("function", function)]));
    Ok(Json::Array(functions.into_iter().map(call).collect()))
}

/// The ids that `attention_mask` leaves. One is scored if `labels` and every other mask say so.
fn ids(fields: &mut Object) -> Result<Vec<(u32, bool)>> {
    let id = |json: &Json| Some((u32::try_from(json.as_whole()?).ok()?, true));
    let ids: Option<Vec<_>> = list(fields, "input_ids")?.iter().map(id).collect();
    let mut ids = ids.ok_or_else(|| Error::invalid("`input_ids` must be a list of token ids"))?;
    let len = ids.len();
    let mut column = |name: &str| -> Result<Option<Vec<Json>>> {
        if fields.get(name).is_none() {
            return Ok(None);
        }
        let entries = list(fields, name)?;
        ensure!(
            entries.len() == len,
            "`{name}` has {} entries, but `input_ids` has {len}",
            entries.len()
        );
        Ok(Some(entries))
    };
    for (label, (id, is_scored)) in column("labels")?.iter().flatten().zip(&mut ids) {
        *is_scored = label.as_whole() != Some(UNSCORED);
        ensure!(
            !*is_scored || label.as_whole() == Some((*id).into()),
            "each of `labels` must be {UNSCORED} or the id at its place in `input_ids`, not shifted"
        );
    }
    let mut flags = |name: &str| -> Result<Vec<bool>> {
        let Some(entries) = column(name)? else { return Ok(vec![true; len]) };
        let flags: Option<_> = entries.iter().map(Json::as_flag).collect();
        flags.ok_or_else(|| Error::unsupported(format!("each entry of `{name}` must be 0 or 1")))
    };
    for name in MASKS {
        flags(name)?
            .into_iter()
            .zip(&mut ids)
            .for_each(|(flag, (_, is_scored))| *is_scored &= flag);
    }
    let real = ids.into_iter().zip(flags("attention_mask")?).filter(|(_, is_real)| *is_real);
    Ok(real.map(|(token, _)| token).collect())
}
