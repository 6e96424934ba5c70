//! Text and JSON Lines files as sequences, and the order in which steps take them.

use std::path::Path;

use isobit_core::{Error, Hash, Hasher, Result, ensure};
use isobit_ops::host::Random;
use serde_json::Value;

use super::Sequence;
use crate::folder::refuse_lfs_stub;
use crate::{Message, Model};

/// Tokens, and whether each is scored.
type Document = Vec<(u32, bool)>;

const KINDS: &str = "`text`, `messages`, `prompt` and `completion`, or `input_ids`";

/// The sequences of a file. A step's batch depends only on its number, so a resumed run sees the same data.
#[derive(Clone, Debug)]
pub struct Dataset {
    sequences: Vec<Sequence>,
    longest: usize,
    pub(crate) path: String,
    pub(crate) seed: Option<u64>,
}

impl Dataset {
    /// Reads UTF-8 text or JSON Lines, in sequences that predict up to `tokens` each.
    ///
    /// A file is JSON Lines if its name ends in `.jsonl`, `.ndjson` or `.json`. What is too long for one sequence
    /// goes on in the next, so no token is lost.
    pub fn read(path: impl AsRef<Path>, model: &Model, tokens: usize) -> Result<Self> {
        let path = path.as_ref();
        ensure!(tokens > 0, "a sequence must have 1 or more tokens");
        let bytes = std::fs::read(path).map_err(|error| Error::io(path, error.kind()))?;
        refuse_lfs_stub(path, &bytes)?;
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        let has_records = ["jsonl", "ndjson", "json"].iter().any(|known| extension == *known);
        let dataset = Self::parse(&bytes, has_records, model, tokens)
            .map_err(|error| error.about(path.display()))?;
        Ok(Self { path: path.to_string_lossy().into(), ..dataset })
    }

    fn parse(bytes: &[u8], has_records: bool, model: &Model, tokens: usize) -> Result<Self> {
        // UTF-16 of plain letters is also valid UTF-8, with zeros between them.
        let text = std::str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
        let text = text.ok_or_else(|| {
            Error::invalid("is not UTF-8 text; decompress it, or save it as UTF-8")
        })?;
        let text =
            text.strip_prefix('\u{feff}').unwrap_or(text).replace("\r\n", "\n").replace('\r', "\n");
        let lines = || (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty());
        let mut documents = Vec::new();
        if has_records {
            for (number, line) in lines() {
                documents.extend(
                    record(line, model)
                        .map_err(|error| error.about(format_args!("line {number}")))?,
                );
            }
        } else if lines().next().is_some() {
            let is_record = |(_, line)| {
                serde_json::from_str::<Value>(line).is_ok_and(|value| value.is_object())
            };
            ensure!(
                !lines().all(is_record),
                "looks like JSON Lines; give it a name that ends in .jsonl"
            );
            documents.push(marked(&model.encode(&text)?, true));
        }

        let mut dataset =
            Self { sequences: Vec::new(), longest: 0, path: String::new(), seed: None };
        for document in documents {
            dataset.longest =
                dataset.longest.max(if has_records { document.len().saturating_sub(1) } else { 0 });
            for start in (0..document.len().saturating_sub(1)).step_by(tokens) {
                let window = &document
                    [start..document.len().min(start.saturating_add(tokens).saturating_add(1))];
                let (ids, mask): (Vec<u32>, Vec<bool>) = window.iter().copied().unzip();
                model.check_ids(&ids)?;
                dataset.sequences.extend(
                    mask[1..].contains(&true).then(|| Sequence::new(ids).masked(&mask[1..])),
                );
            }
        }
        ensure!(!dataset.sequences.is_empty(), "has nothing to train on");
        Ok(dataset)
    }

    /// Takes each pass over the sequences in an order drawn from `seed`, not in the file's.
    #[must_use]
    pub fn shuffled(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// The sequences, in the file's order.
    pub fn sequences(&self) -> &[Sequence] {
        &self.sequences
    }

    /// The tokens that a sequence would have to predict for no record to be cut. It is 0 for a text.
    pub fn longest_record(&self) -> usize {
        self.longest
    }

    /// The hash of the sequences' tokens and masks.
    pub fn hash(&self) -> Hash {
        let mut hasher = Hasher::default();
        for sequence in &self.sequences {
            hasher.list(sequence.tokens.iter().map(|&token| token.into()));
            hasher.list(sequence.mask.iter().map(|&scored| scored.into()));
        }
        hasher.finish()
    }

    /// Endless batches of `size` sequences, after the first `skipped` batches.
    pub fn batches(&self, size: usize, skipped: usize) -> impl Iterator<Item = Vec<Sequence>> {
        let (taken, len) = (size as u128 * skipped as u128, self.sequences.len() as u128);
        let passes = ((taken / len) as u64..).flat_map(|pass| self.order(pass as u32));
        let mut sequences = passes.skip((taken % len) as usize).map(|i| self.sequences[i].clone());
        std::iter::repeat_with(move || sequences.by_ref().take(size).collect())
    }

    fn order(&self, pass: u32) -> Vec<usize> {
        let mut order: Vec<usize> = (0..self.sequences.len()).collect();
        if let Some(seed) = self.seed {
            let mut random = Random::new(seed, pass);
            (1..order.len()).for_each(|i| order.swap(i, random.below(i + 1)));
        }
        order
    }
}

fn marked(tokens: &[u32], scored: bool) -> Document {
    tokens.iter().map(|&token| (token, scored)).collect()
}

fn record(line: &str, model: &Model) -> Result<Vec<Document>> {
    let record: Value = serde_json::from_str(line).map_err(|error| {
        Error::invalid(format!(
            "is not JSON at column {}; each line must be one whole object",
            error.column()
        ))
    })?;
    let field = |name| record.get(name).filter(|value| !value.is_null());
    let text = |name| {
        let text = field(name).and_then(Value::as_str);
        text.ok_or_else(|| Error::invalid(format!("`{name}` must be a string, and be present")))
    };
    let kinds = ["text", "messages", "completion", "input_ids"];
    let present: Vec<&str> = kinds.into_iter().filter(|&name| field(name).is_some()).collect();
    let mut document = match present[..] {
        ["text"] if text("text")?.is_empty() => return Ok(Vec::new()),
        ["text"] => marked(&model.encode(text("text")?)?, true),
        ["completion"] => {
            let completion = model.tokenizer().encode(text("completion")?, false)?;
            [marked(&model.encode(text("prompt")?)?, false), marked(&completion, true)].concat()
        }
        ["messages"] => return chat(&record["messages"], model),
        ["input_ids"] => {
            ensure!(
                field("labels").is_none(),
                "`labels` is not supported; use `prompt` and `completion`"
            );
            let ids: Vec<u32> = serde::Deserialize::deserialize(&record["input_ids"])
                .map_err(|_| Error::invalid("`input_ids` must be a list of token ids"))?;
            let is_real = |i: usize| {
                field("attention_mask").is_none_or(|mask| mask[i] != 0 && mask[i] != false)
            };
            let ids: Vec<u32> = (0..ids.len()).filter(|&i| is_real(i)).map(|i| ids[i]).collect();
            return model.check_ids(&ids).map(|()| vec![marked(&ids, true)]);
        }
        [] => {
            return Err(Error::invalid(format!(
                "needs an object with {KINDS}, one to a line and in no list"
            )));
        }
        _ => {
            return Err(Error::invalid(format!(
                "has `{}`; keep only one",
                present.join("` and `")
            )));
        }
    };
    if let Some(&end) =
        model.stop_tokens().first().filter(|&&end| document.last() != Some(&(end, true)))
    {
        document.push((end, true));
    }
    Ok(vec![document])
}

/// Only the assistant's turns are scored. Each follows the very prompt that generation would give it.
fn chat(turns: &Value, model: &Model) -> Result<Vec<Document>> {
    let message =
        |value: &Value| Some(Message::new(value["role"].as_str()?, value["content"].as_str()?));
    let messages: Option<Vec<Message>> =
        turns.as_array().and_then(|all| all.iter().map(message).collect());
    let messages = messages.ok_or_else(|| {
        Error::invalid("`messages` must be a list of objects with a `role` and a `content` string")
    })?;
    let (mut documents, mut seen) = (Vec::<Document>::new(), None::<String>);
    for turn in (0..messages.len()).filter(|&turn| messages[turn].role == "assistant") {
        let (prompt, whole) = (
            model.render(&messages[..turn])?,
            model.template()?.render(&messages[..=turn], false)?,
        );
        let reply = whole.strip_prefix(&prompt).ok_or_else(|| {
            Error::unsupported("the chat template's reply does not follow its prompt; use `prompt` and `completion`")
        })?;
        // Some templates rewrite earlier turns. Then this one starts a document of its own.
        let added = seen.as_deref().and_then(|seen| prompt.strip_prefix(seen));
        let mut document = added.and_then(|_| documents.pop()).unwrap_or_default();
        document.extend(marked(&model.tokenizer().encode(added.unwrap_or(&prompt), false)?, false));
        document.extend(marked(
            &model.tokenizer().encode(reply, false)?,
            turns[turn]["weight"].as_f64() != Some(0.0),
        ));
        documents.push(document);
        seen = Some(whole);
    }
    ensure!(!documents.is_empty(), "`messages` has no turn with the role `assistant`");
    Ok(documents)
}
