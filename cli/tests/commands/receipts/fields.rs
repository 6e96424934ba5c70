//! Every field that the schema names is changed in turn, with and without the hashes that a forger can recompute.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::{Desk, forger};
use crate::run;

const SCHEMA: &str = include_str!("../../../../docs/receipt.schema.json");

/// One change to a receipt.
struct Change {
    /// A JSON pointer.
    field: String,
    /// `None` removes the field.
    value: Option<Value>,
}

/// Walks a receipt together with the schema.
struct Walk {
    schema: Value,
    changes: Vec<Change>,
    /// The schema's own pointers to the fields that some receipt had.
    seen: BTreeSet<String>,
}

impl Walk {
    fn visit(&mut self, place: &str, field: &str, value: &Value) {
        self.seen.insert(place.into());
        let schema = self
            .schema
            .pointer(place)
            .unwrap_or_else(|| panic!("the schema lacks {field}"))
            .clone();
        if let Some(target) = schema["$ref"].as_str() {
            return self.visit(&target[1..], field, value);
        }
        for other in other_values(&schema, value) {
            if other != *value {
                self.changes.push(Change { field: field.into(), value: Some(other) });
            }
        }
        match value {
            Value::Object(fields) => {
                for (name, inner) in fields {
                    let is_map = schema["additionalProperties"].is_object();
                    let inner_place = if is_map {
                        format!("{place}/additionalProperties")
                    } else {
                        format!("{place}/properties/{name}")
                    };
                    let inner_field = format!("{field}/{name}");
                    self.visit(&inner_place, &inner_field, inner);
                    // Leaving out a null changes nothing.
                    if !inner.is_null() {
                        self.changes.push(Change { field: inner_field, value: None });
                    }
                }
            }
            Value::Array(items) if !items.is_empty() => {
                for index in BTreeSet::from([0, items.len() - 1]) {
                    self.visit(
                        &format!("{place}/items"),
                        &format!("{field}/{index}"),
                        &items[index],
                    );
                }
            }
            _ => {}
        }
    }

    /// The pointers to every field that the schema defines under `place`.
    fn defined(&self, place: &str, found: &mut BTreeSet<String>) {
        let schema = self.schema.pointer(place).unwrap();
        found.insert(place.into());
        for name in schema["properties"].as_object().into_iter().flat_map(|fields| fields.keys()) {
            self.defined(&format!("{place}/properties/{name}"), found);
        }
        if schema["items"]["properties"].is_object() {
            self.defined(&format!("{place}/items"), found);
        }
    }
}

/// Values to put in the place of `value`: the schema's own, and its near neighbours.
fn other_values(schema: &Value, value: &Value) -> Vec<Value> {
    let listed = |keyword: &str| schema[keyword].as_array().cloned().unwrap_or_default();
    let mut others = [listed("examples"), listed("enum")].concat();
    if listed("type").contains(&json!("null")) {
        others.push(Value::Null);
    }
    match value {
        Value::Null => assert!(others.len() > 1, "{schema} needs an example"),
        Value::Bool(flag) => others.push(json!(!flag)),
        Value::Number(number) => match number.as_u64() {
            Some(whole) => others.extend([json!(whole + 1), json!(whole.saturating_sub(1))]),
            None => others.push(json!(number.as_f64().unwrap() * 0.999 + 1e-6)),
        },
        Value::String(text) => {
            let first = if text.starts_with('1') { '2' } else { '1' };
            let rest: String = text.chars().skip(1).collect();
            others.extend([json!(format!("{first}{rest}")), json!(format!("{text}0"))]);
        }
        Value::Array(items) if !items.is_empty() => {
            let last = items.len() - 1;
            others.extend([
                json!([]),
                json!(items[..last]),
                json!(items[1..]),
                json!([items, &items[last..]].concat()),
            ]);
        }
        Value::Array(_) => assert!(!others.is_empty(), "{schema} needs an example"),
        Value::Object(_) => {
            let mut longer = value.clone();
            longer["added_tokens.json"] = "0".repeat(64).into();
            others.push(longer);
        }
    }
    others
}

impl Change {
    fn apply(&self, receipt: &Value) -> Value {
        let mut changed = receipt.clone();
        if let Some(value) = &self.value {
            *changed.pointer_mut(&self.field).unwrap() = value.clone();
        } else {
            let (parent, name) = self.field.rsplit_once('/').unwrap();
            changed.pointer_mut(parent).unwrap().as_object_mut().unwrap().remove(name);
        }
        changed
    }
}

/// Receipts of every kind and of every origin.
fn true_receipts(desk: &Desk) -> Vec<Value> {
    desk.put_on_hub("model", "name", "main", 'a');
    desk.put_model("model", "m");
    let chat = json!({
        "id": "one", "messages": [{ "role": "system", "content": "s" }, { "role": "user", "content": "u" }],
        "tools": [{ "name": "f" }], "chat_template_kwargs": { "mood": "!" },
        "temperature": 0.8, "top_k": 40, "top_p": 0.9, "seed": 3, "stop_tokens": [1], "stop": ["never", "nor this"], "max_tokens": 3,
        "min_p": 0.01, "repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.3, "logit_bias": { "7": -1.5, "90": 0.5 },
    });
    desk.write("chat.jsonl", chat.to_string());
    desk.make("generate --prompts chat.jsonl --model owner/name --receipt chat");
    desk.make("generate hi --model random:tiny --max-tokens 2 --receipt greedy.json");
    desk.make("generate hi --model m --prefill yes --max-tokens 2 --receipt prefilled.json");
    desk.make(r#"generate hi --model m --json-schema {"enum":[[1],[2]]} --receipt schema.json"#);
    desk.put_int8_model("tiny.gguf");
    desk.make(
        "generate ab --model tiny.gguf --activations int8 --max-tokens 2 --receipt int8.json",
    );
    let train = "train --data training.jsonl --batch 2 --seq 8 --checkpoint-every 2 --keep-checkpoints --steps 3";
    desk.make(&format!(
        "{train} --model owner/name --warmup 1 --cosine --clip 9 -o a --receipt adamw.json"
    ));
    desk.make(&format!("{train} --model m --optimizer sgd --no-shuffle -o b --receipt sgd.json"));
    let lora = "--lora 2 --lora-alpha 1.5 --lora-targets q_proj,v_proj --save-dtype bf16";
    desk.make(&format!("{train} --model m {lora} -o c --receipt lora.json"));
    desk.make("generate hi --lora-adapter c --max-tokens 2 --receipt adapted.json");

    crate::onnx::put_classifier(desk.root());
    desk.make("run model.onnx x.npy --receipt onnx.json");

    let mut receipts = Vec::from(
        [
            "chat/line-1.json",
            "greedy.json",
            "prefilled.json",
            "schema.json",
            "int8.json",
            "adamw.json",
            "sgd.json",
            "lora.json",
            "adapted.json",
            "onnx.json",
        ]
        .map(|name| desk.read(name)),
    );
    for receipt in &receipts {
        let mut resealed = receipt.clone();
        forger::reseal(&mut resealed);
        assert_eq!(resealed, *receipt, "the hashes are not as documented");
    }
    // A plug-in is only a claim, so none is needed to make one.
    receipts[0]["plugins"] =
        json!([{ "name": "p.so", "hash": "b".repeat(64), "kernels": ["cpu/p"] }]);
    forger::reseal(&mut receipts[0]);
    receipts
}

/// For each receipt in the folder that holds, its verdict in JSON and in text, without what names or hashes its file.
fn verdicts_that_hold(
    desk: &Desk,
    folder: &str,
    count: usize,
) -> BTreeMap<String, (Value, String)> {
    let output = run(desk.root(), &format!("verify {folder} --json"));
    let stdout = String::from_utf8(output.stdout).unwrap();
    assert_eq!(stdout.lines().count(), count, "{}", String::from_utf8_lossy(&output.stderr));
    let mut held = BTreeMap::new();
    for line in stdout.lines() {
        let mut verdict: Value = serde_json::from_str(line).unwrap();
        if verdict["holds"] == true {
            let file = verdict["receipt"].as_str().unwrap().to_owned();
            for varying in ["receipt", "receipt_hash", "seconds"] {
                verdict[varying].take();
            }
            held.insert(file, verdict);
        }
    }
    let files: Vec<&str> = held.keys().map(String::as_str).collect();
    let reports = desk.report(&files.join(" "));
    let mut both = BTreeMap::new();
    for (file, verdict) in held {
        let start = reports.find(&format!("{file:?}: format")).unwrap();
        let report = reports[start..].split("\n\n").next().unwrap().split_once('\n').unwrap().1;
        both.insert(file, (verdict, report.to_owned()));
    }
    both
}

#[test]
fn a_change_to_any_field_fails_or_shows_in_the_verdict() {
    let desk = Desk::new();
    let mut walk = Walk {
        schema: serde_json::from_str(SCHEMA).unwrap(),
        changes: Vec::new(),
        seen: BTreeSet::new(),
    };
    for (kind, receipt) in true_receipts(&desk).into_iter().enumerate() {
        walk.visit("", "", &receipt);
        let changes = std::mem::take(&mut walk.changes);
        let folder = format!("kind{kind}");
        let file = |name: &str| {
            std::path::Path::new(&folder).join(format!("{name}.json")).display().to_string()
        };
        let mut written = BTreeMap::new();
        for (index, change) in changes.iter().enumerate() {
            let edited = change.apply(&receipt);
            let mut forged = edited.clone();
            forger::reseal(&mut forged);
            // Recomputing a hash undoes a change to that hash.
            if forged != edited && forged != receipt {
                desk.write(&file(&format!("forged{index}")), forged.to_string());
                written.insert(file(&format!("forged{index}")), (change, true));
            }
            desk.write(&file(&format!("edited{index}")), edited.to_string());
            written.insert(file(&format!("edited{index}")), (change, false));
        }
        desk.write(&file("true"), receipt.to_string());

        let mut held = verdicts_that_hold(&desk, &folder, written.len() + 1);
        let (true_verdict, true_report) =
            held.remove(&file("true")).expect("the true receipt holds");
        // An ONNX run has no settings, so only its names can change.
        let least_held = if receipt.get("onnx").is_some() { 3 } else { 6 };
        assert!(
            changes.len() > 100 && held.len() >= least_held,
            "{} of {}",
            held.len(),
            changes.len()
        );
        for (name, (verdict, report)) in held {
            let (Change { field, value }, is_resealed) = written[&name];
            let about = format!("{field} as {value:?} holds:\n{report}");
            assert!(verdict != true_verdict && report != true_report, "{about}");
            if let Some(Value::String(text)) = value {
                let quoted = json!(text).to_string();
                assert!(verdict.to_string().contains(&quoted), "{about}");
                assert!(report.contains(text) || report.contains(&quoted), "{about}");
            }
            // Without new hashes, one can only leave out what the replay would have compared.
            let is_omission =
                ["/training/checkpoints", "/training/result"].contains(&field.as_str());
            assert!(is_resealed || is_omission, "{about}");
        }
    }

    let mut defined = BTreeSet::new();
    walk.defined("", &mut defined);
    assert_eq!(
        Vec::from_iter(defined.difference(&walk.seen)),
        [""; 0],
        "no receipt has these fields"
    );
}
