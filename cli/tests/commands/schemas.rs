//! Answers that are held to a JSON Schema, and several answers to one prompt.

use std::path::Path;

use serde_json::Value;

use crate::{json, run};

const SCHEMA: &str = r#"{"type":"object","properties":{"z":{"$ref":"\u0023/$defs/flags"},"a":{"type":"string","maxLength":3}},"required":["z","a"],"additionalProperties":false,"$defs":{"flags":{"type":"array","items":{"type":"boolean"},"maxItems":2}}}"#;

#[test]
fn every_answer_is_a_value_of_the_schema_and_its_receipt_holds() {
    let folder = tempfile::tempdir().unwrap();
    let line = format!("generate hi --model random:tiny --json-schema {SCHEMA}");
    let output = run(folder.path(), &format!("{line} -n 12 --receipt r"));
    let stdout = String::from_utf8(output.stdout).unwrap();
    let answers: Vec<Value> = stdout.lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(answers.len(), 12, "{}", String::from_utf8_lossy(&output.stderr));
    for (choice, answer) in answers.iter().enumerate() {
        let text = answer["text"].as_str().unwrap();
        let value: Value = text.parse().unwrap();
        assert!(
            text.starts_with(r#"{"z":"#)
                && value["z"].as_array().unwrap().iter().all(Value::is_boolean)
        );
        assert!(value["a"].as_str().unwrap().chars().count() <= 3);
        assert_eq!(
            (&answer["stop"], &answer["choice"]),
            (&json!("schema_complete"), &json!(choice))
        );
    }
    assert_ne!(answers[0]["hash"], answers[7]["hash"]);
    assert_eq!(json(folder.path(), &format!("{line} --choice 7"))["hash"], answers[7]["hash"]);

    let verdict = json(folder.path(), "verify r/line-1-choice-7.json --backend reference");
    assert_eq!(verdict["holds"], true);
}

#[test]
fn a_number_may_end_at_a_stop_token_and_not_before_it_is_whole() {
    let line = r#"generate hi --model random:tiny --json-schema {"type":"integer"} --stop-tokens 0 --logit-bias {"0":100,"45":50}"#;
    let answer = json(Path::new("."), line);
    let text = answer["text"].as_str().unwrap();
    assert!(
        text.len() == 2 && text.parse::<i32>().is_ok() && answer["stop"] == "stop_token",
        "{answer}"
    );
}

#[test]
fn a_schema_that_cannot_be_followed_is_refused() {
    for (schema, words) in [
        ("[1]", "must be an object"),
        (r#"{"type":"array","uniqueItems":true}"#, "uniqueItems"),
        (r#"{"name":"x","schema":{"type":"null"}}"#, "give the schema itself"),
        (
            &format!(r#"{{"type":"object","required":[{}"a"]}}"#, r#""a","#.repeat(2000)),
            "over 2000 `required`",
        ),
        (r#"{"$ref":"other.json"}"#, "other.json"),
        (r#"{"type":"integer","minimum":2,"maximum":1}"#, "Unsatisfiable"),
        (r#"{"type":"string","type":"null"}"#, "given twice"),
    ] {
        let line = format!("generate hi --model random:tiny --json-schema {schema}");
        crate::train::expect_exit(Path::new("."), &line, 2, words);
    }
}

#[test]
fn the_longest_chain_of_references_is_an_error_and_no_stack_overflow() {
    let link = |i: usize| format!(r##""{i}":{{"allOf":[{{"$ref":"#/d/{}"}},{{}}]}}"##, i + 1);
    let chain = Vec::from_iter((0..6000).map(link)).join(",");
    let schema = format!(r##"{{"$ref":"#/d/0","d":{{{chain},"6000":{{"const":7}}}}}}"##);
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("p"), format!(r#"{{"prompt":"hi","json_schema":{schema}}}"#))
        .unwrap();
    crate::train::expect_exit(
        folder.path(),
        "generate --prompts p --model random:tiny",
        2,
        "stack level exceeded",
    );
}
