//! Receipts of generations, alone and from a file of prompts.

use isobit::models::{GenerateOptions, Model, Receipt, VerifyOptions};
use isobit::{Device, Sampling};
use serde_json::{Value, json};

use super::{Desk, says, topics, truncate};
use crate::run;

const GENERATE: &str = "generate hi --model random:tiny --receipt r.json --max-tokens";

#[test]
fn a_generation_verifies_until_it_is_changed() {
    let desk = Desk::new();
    let generated = desk.make(&format!("{GENERATE} 9"));
    desk.edit(|receipt| receipt["generation"]["hash"] = generated["hash"].clone());
    assert_eq!(desk.verify("changed.json", 0)["checked"]["text"], generated["text"]);
    desk.edit(|receipt| receipt["generation"]["tokens"][4] = 0.into());
    assert_eq!(desk.expect_cause("changed.json", "output", "gives token")["step"], 5);
    desk.edit(|receipt| receipt["bounded_kernels"] = json!(["wgpu/matmul-relaxed"]));
    assert_eq!(desk.verify("changed.json", 1)["verifiable"], false);

    let generate = "generate hi --model random:tiny --receipt";
    desk.expect_error(&format!("{generate} training.jsonl"), "exists and is not a receipt");
    desk.expect_error(&format!("{generate} no/r.json"), "its folder does not exist");
    desk.expect_error("verify training.jsonl", "is not a receipt");
    for flag in ["--data", "--result", "--from", "--to"] {
        desk.expect_error(&format!("verify r.json {flag} 1"), &format!("so {flag} does not apply"));
    }
}

#[test]
fn a_generation_of_no_tokens_does_not_hold() {
    let desk = Desk::new();
    desk.make(&format!("{GENERATE} 0"));
    desk.expect_cause("r.json", "output", "no tokens");
    desk.edit(super::forger::downgrade);
    desk.expect_cause("changed.json", "output", "no tokens");
}

#[test]
fn an_answer_that_was_cut_short_shows_its_prompt_its_settings_and_why_it_stopped() {
    let desk = Desk::new();
    let short = desk.make(&format!("{GENERATE} 1"));
    let first = &short["tokens"][0];
    desk.make(&format!("{GENERATE} 9"));
    for (setting, value, stop, text, words) in [
        ("max_tokens", json!(1), "max_tokens", &short["text"], "cut short by `max_tokens`"),
        ("context", json!(2), "context_full", &short["text"], "cut short by its `context`"),
        ("stop_tokens", json!([first]), "stop_token", &json!(""), "which `stop_tokens` adds"),
    ] {
        desk.forge(|receipt| {
            let generation = &mut receipt["generation"];
            truncate(&mut generation["tokens"], 1);
            truncate(&mut generation["steps"], 1);
            generation["settings"][setting] = value.clone();
            generation["stop"] = stop.into();
            generation["text"] = text.clone();
        });
        let verdict = desk.verify("changed.json", 0);
        let checked = &verdict["checked"];
        assert!(says(&verdict["message"], words), "{verdict}");
        assert_eq!([&checked["prompt"], &checked["stop"]], ["hi", stop]);
        assert_eq!(
            [&checked["settings"][setting], &checked["ended_by_model"]],
            [&value, &json!(false)]
        );
        let report = desk.report("changed.json");
        for shown in [r#"2 tokens: "hi""#, &format!(r#""{setting}":{value}"#), words] {
            assert!(report.contains(shown), "{shown}: {report}");
        }
    }
}

#[test]
fn only_the_models_own_end_has_no_caveat() {
    let desk = Desk::new();
    desk.put_model("model", "m");
    let generate = "generate hi --model m --max-tokens 3 --temperature 1 --receipt r.json";
    let tokens = desk.make(generate)["tokens"].clone();
    let went_on = desk.read("r.json");
    desk.write("m/generation_config.json", json!({ "eos_token_id": tokens[0] }).to_string());
    desk.make(generate);
    let verdict = desk.verify("r.json", 0);
    assert!(
        verdict["checked"]["ended_by_model"] == true && !says(&verdict["message"], "answer"),
        "{verdict}"
    );
    assert!(topics(&verdict).contains(&"seed"));

    desk.forge(|receipt| {
        receipt["generation"] = went_on["generation"].clone();
        receipt["generation"]["settings"]["ignore_stops"] = true.into();
    });
    let verdict = desk.verify("changed.json", 0);
    assert!(says(&verdict["message"], "past the model's own end, at step 1"), "{verdict}");
}

#[test]
fn a_prompt_whose_text_hides_its_tokens_is_shown_token_by_token() -> isobit::Result<()> {
    let desk = Desk::new();
    desk.put_model("model", "m");
    // Tokens 0 to 2 become a start token, a special token and a merge.
    let mut tokenizer = desk.read("m/tokenizer.json");
    let vocabulary = tokenizer["model"]["vocab"].as_object_mut().unwrap();
    vocabulary.retain(|_, id| id.as_u64() > Some(2));
    vocabulary
        .extend([("<s>", 0), ("<e>", 1), ("hi", 2)].map(|(text, id)| (text.into(), id.into())));
    tokenizer["model"]["merges"] = json!(["h i"]);
    let special = |id, text| {
        json!({
            "id": id, "content": text, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    };
    tokenizer["added_tokens"] = json!([special(0, "<s>"), special(1, "<e>")]);
    let sequence = json!({ "Sequence": { "id": "A", "type_id": 0 } });
    tokenizer["post_processor"] = json!({
        "type": "TemplateProcessing", "pair": [sequence],
        "single": [{ "SpecialToken": { "id": "<s>", "type_id": 0 } }, sequence],
        "special_tokens": { "<s>": { "id": "<s>", "ids": [0], "tokens": ["<s>"] } },
    });
    desk.write("m/tokenizer.json", tokenizer.to_string());

    let model = Model::load(desk.path("m"), &Device::open("cpu")?)?;
    for (text, ids, usual) in [
        (Some("hi<e>"), &[0, 2, 1][..], Some("<s>hi<e>")),
        (Some("<s>hi<e>"), &[0, 2, 1], Some("<s>hi<e>")),
        (None, &[0, 2, 1], Some("<s>hi<e>")),
        (None, &[0, 104, 105, 1], None),
        (Some("<s>hi<e>"), &[0, 2, 60, 101, 62], None),
        (Some("hi<e>"), &[2, 1], Some("hi<e>")),
        (Some("<s>hi<e>"), &[0, 0, 2, 1], None),
    ] {
        let mut conversation = model.conversation();
        let mut reply =
            conversation.complete(ids, &GenerateOptions::new().max_tokens(1).hash(true))?;
        reply.text()?;
        let receipt = Receipt::of_generation(reply.completion(), text)?;
        let verification = receipt.verify_with(&model, &VerifyOptions::new())?;
        assert!(verification.verdict.holds());
        let is_usual = usual.is_some();
        if let Some(shown) = usual {
            assert_eq!(json!(verification)["checked"]["prompt"], shown);
        }
        assert_eq!(
            !verification.verdict.to_string().contains("not the usual"),
            is_usual,
            "{verification}"
        );
        assert_eq!(!verification.to_string().contains("prompt tokens"), is_usual, "{verification}");
    }

    // Nor does an answer's text hide a special token, or a draw its stream.
    let options =
        GenerateOptions::new().sampling(Sampling::temperature(9.0)).max_tokens(50).hash(true);
    let mut checked = 0;
    for stream in 1..20 {
        let mut conversation = model.conversation();
        let mut reply = conversation.complete(&[0, 2], &options.clone().stream(stream))?;
        reply.text()?;
        let receipt = Receipt::of_generation(reply.completion(), None)?;
        let report = receipt.verify_with(&model, &VerifyOptions::new())?.to_string();
        let has_special = reply.tokens()[..49].iter().any(|&id| id < 2);
        assert_eq!(report.contains("with its special tokens"), has_special, "{report}");
        assert!(report.contains(&format!("from `stream` {stream}")), "{report}");
        checked += usize::from(has_special);
    }
    assert!(checked > 0);

    // A message that spells a special token looks the same as the template's own.
    desk.make("generate hi<e>é --model m --max-tokens 1 --receipt r.json");
    assert!(topics(&desk.verify("r.json", 0)).contains(&"tokens"));
    assert!(desk.report("r.json").contains("1 not ASCII"));
    Ok(())
}

#[test]
fn every_line_of_prompts_has_a_receipt_and_one_load_verifies_them() {
    let desk = Desk::new();
    desk.put_model("model", "m");
    // The keys are not sorted, and the number has a digit that a rewritten receipt would lose.
    let chat = concat!(
        r#"{"id": 7, "tools": [{"z": 1.0, "a": 2}], "#,
        r#""messages": [{"role": "system", "content": "s"}, {"role": "user", "content": "u"}]}"#,
    );
    let dropped =
        r#"{"messages": [{"role": "user", "content": "u"}, {"role": "tool", "content": "lost"}]}"#;
    let more = "\"hi\"\n".repeat(7);
    desk.write(
        "p.jsonl",
        format!("{chat}\nbad\n{dropped}\n{more}{{\"prompt\": \"hi\", \"max_tokens\": 0}}"),
    );
    let generate = "generate --prompts p.jsonl --model m --max-tokens 3 --batch 2 --receipt all";
    let answers = run(desk.root(), generate);
    assert_eq!(answers.status.code(), Some(2));
    desk.expect_error(generate, "new or empty");
    assert_eq!(desk.path("all").read_dir().unwrap().count(), 9);
    desk.write("all/line-1.json", desk.read("all/line-1.json").to_string());
    desk.write("all/._line-1.json", "");
    desk.make(&format!("{GENERATE} 1"));

    let output = run(desk.root(), "verify all/line-3.json r.json all --json");
    assert_eq!(output.status.code(), Some(0));
    assert_eq!(String::from_utf8_lossy(&output.stderr).matches("recomputing with").count(), 2);
    let lines = |bytes: &[u8]| -> Vec<Value> {
        String::from_utf8_lossy(bytes)
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    };
    let verdicts = lines(&output.stdout);
    let answers = lines(&answers.stdout);
    for (verdict, line) in verdicts[1..10].iter().zip([1, 3, 4, 5, 6, 7, 8, 9, 10]) {
        assert!(says(&verdict["receipt"], &format!("line-{line}.json")), "{verdict}");
        assert_eq!(verdict["checked"]["tokens"], answers[line - 1]["tokens"]);
    }
    assert_eq!(verdicts[1]["checked"]["prompt"], r#"[{"z": 1.0, "a": 2}]s:s;u:u;"#);
    assert_eq!(verdicts[1]["checked"]["request"]["id"], "7");
    assert!(says(&verdicts[2]["message"], "left out a message"), "{}", verdicts[2]);

    // One that fails, or cannot be read, does not stop the others.
    desk.edit(|receipt| receipt["generation"]["text"] = "yes".into());
    desk.verify("changed.json all", 1);
    desk.verify("p.jsonl changed.json all", 2);
    let summary = "of 11 receipts, 9 hold, 1 do not, and 1 could not be checked\n";
    assert!(desk.report("p.jsonl changed.json all").ends_with(summary));
    std::fs::create_dir(desk.path("empty")).unwrap();
    desk.expect_error("verify empty", "no .json file");
}

#[test]
fn no_text_of_a_receipt_reaches_the_terminal_raw() {
    const HOSTILE: &str = "\u{1b}[2K\r\u{9b}1A\u{202e}\nthe receipt holds";
    let desk = Desk::new();
    desk.write("p.jsonl", json!({ "id": HOSTILE, "prompt": HOSTILE, "max_tokens": 2 }).to_string());
    desk.make("generate --prompts p.jsonl --model random:tiny --receipt one");
    desk.make(&format!("{} --steps 1 -o out --receipt run.json", crate::train::TINY));

    let mut forged = vec![desk.read("one/line-1.json"), json!({ HOSTILE: 1 })];
    let plugin = json!([{ "name": HOSTILE, "hash": HOSTILE, "kernels": [HOSTILE] }]);
    for (file, field, value) in [
        ("one/line-1.json", "/release", json!(HOSTILE)),
        ("one/line-1.json", "/plugins", plugin),
        ("one/line-1.json", "/bounded_kernels", json!([HOSTILE])),
        ("one/line-1.json", "/model/name", json!(format!("random:{HOSTILE}"))),
        ("one/line-1.json", "/model/origin", json!(HOSTILE)),
        ("one/line-1.json", "/generation/stop", json!(HOSTILE)),
        ("one/line-1.json", "/generation/settings/seed", json!(HOSTILE)),
        ("one/line-1.json", "/generation/request/tools", json!(HOSTILE)),
        ("run.json", "/training/data", json!(HOSTILE)),
        ("run.json", "/training/settings/optimizer/name", json!(HOSTILE)),
        ("run.json", "/training/settings/optimizer/rule", json!(HOSTILE)),
        ("run.json", "/training/result", json!({ HOSTILE: HOSTILE })),
    ] {
        let mut receipt = desk.read(file);
        *receipt.pointer_mut(field).unwrap() = value;
        super::forger::reseal(&mut receipt);
        forged.push(receipt);
    }
    for (index, receipt) in forged.iter().enumerate() {
        desk.write(&format!("forged/{index}.json"), receipt.to_string());
    }
    for line in ["verify forged", "verify forged --json"] {
        let output = run(desk.root(), line);
        let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(printed.matches("[2K").count() >= 12, "{printed}");
        assert!(!printed.contains(['\u{1b}', '\r', '\u{9b}', '\u{202e}']), "{printed:?}");
        for line in printed.lines().filter(|line| line.starts_with("the receipt holds")) {
            assert!(line.starts_with("the receipt holds: every recomputed step"), "{line}");
        }
    }
}

#[test]
fn each_receipt_is_replayed_with_the_activations_that_made_it() {
    let desk = Desk::new();
    desk.put_int8_model("tiny.gguf");
    let generate = "generate ab --model tiny.gguf --max-tokens 3";
    let wide = desk.make(&format!("{generate} --receipt f32.json"));
    let narrow = desk.make(&format!("{generate} --activations int8 --receipt r.json"));
    assert_ne!(wide["hash"], narrow["hash"]);
    assert_eq!(desk.verify("f32.json", 0)["checked"]["activations"], "f32");
    assert_eq!(desk.verify("r.json --backend reference", 0)["checked"]["activations"], "int8");
    desk.verify("f32.json r.json f32.json", 0);
    assert_eq!(desk.verify("r.json --model random:tiny", 1)["cause"], "model");
    assert!(narrow["activations"] == "int8" && wide["activations"] == "f32");

    desk.forge(|receipt| receipt["generation"]["activations"] = "f32".into());
    assert_eq!(desk.verify("changed.json", 1)["step"], 1);
}

#[test]
fn a_receipt_names_a_gguf_file_on_the_hub_by_its_tag_and_commit() {
    let desk = Desk::new();
    let commit = "a".repeat(40);
    desk.put_int8_model(&format!("models--owner--name/snapshots/{commit}/tiny-Q4_K_M.gguf"));
    let tree = json!({ "format_version": 1, "files": { "tiny-Q4_K_M.gguf": {} } });
    desk.write(&format!("models--owner--name/trees/{commit}.json"), tree.to_string());
    desk.write("models--owner--name/refs/main", &commit);

    desk.make("generate ab --model owner/name:Q4_K_M --max-tokens 2 --receipt r.json");
    let model = desk.read("r.json")["model"].take();
    assert_eq!(model["name"], "owner/name:Q4_K_M");
    assert_eq!(model["revision"], commit.as_str());
    desk.write("models--owner--name/refs/main", "b".repeat(40));
    desk.verify("r.json", 0);
}

#[test]
fn under_a_schema_choices_are_checked_wherever_the_mask_is_reproduced() {
    let desk = Desk::new();
    desk.make(
        r#"generate hi --model random:tiny --json-schema {"enum":[[1],[2]]} --receipt r.json"#,
    );
    let swap_last = |receipt: &mut Value| receipt["generation"]["tokens"][2] = 33.into();
    desk.forge(swap_last);
    desk.expect_cause("changed.json", "output", "it gives token 93, not 33");

    desk.forge(|receipt| receipt["generation"]["masks"][1] = "0".repeat(64).into());
    let verdict = desk.verify("changed.json", 1);
    assert!(
        verdict["holds"] == false && verdict["verifiable"] == false && verdict["step"] == 2,
        "{verdict}"
    );
    for other in [r#"{"type":"boolean"}"#, "7"] {
        desk.forge(|receipt| receipt["generation"]["settings"]["json_schema"] = other.into());
        assert_eq!(desk.verify("changed.json", 1)["step"], 1);
    }

    desk.forge(|receipt| {
        receipt["generation"]["masks"][1] = "0".repeat(64).into();
        receipt["generation"]["steps"][2] = "0".repeat(64).into();
    });
    desk.expect_cause("changed.json", "output", "its logits have hash");
}
