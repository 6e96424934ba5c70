use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use serde_json::Value;

use crate::train::expect_exit;
use crate::{command, json, run};

const GENERATE: &str = "generate --model random:tiny";

#[test]
fn each_line_gets_what_its_prompt_gets_alone_however_the_file_is_saved() {
    let folder = tempfile::tempdir().unwrap();
    let cases = [
        (
            r#"{"prompt": "première", "max_tokens": 9, "id": "a"}"#,
            "première --max-tokens 9 --seed 3",
        ),
        (r#""two""#, "two --max-tokens 4 --seed 3"),
        (
            r#"{"messages": [{"role": "user", "content": "x"}], "top_k": 5, "seed": 1}"#,
            "x --max-tokens 4 --top-k 5 --seed 1",
        ),
        (
            r#"{"prompt": "y", "temperature": 2, "raw": true}"#,
            "y --raw --max-tokens 4 --temperature 2 --seed 3",
        ),
    ];
    let lines = cases.map(|(line, _)| line);
    for (text, batch) in
        [(lines.join("\n"), 8), (format!("\u{feff}{}\r\n", lines.join("\r\n\r\n")), 2)]
    {
        std::fs::write(folder.path().join("é.jsonl"), text).unwrap();
        let output = run(
            folder.path(),
            &format!("{GENERATE} --prompts é.jsonl --max-tokens 4 --seed 3 --batch {batch}"),
        );
        let results: Vec<Value> = serde_json::Deserializer::from_slice(&output.stdout)
            .into_iter()
            .map(Result::unwrap)
            .collect();
        assert_eq!((results.len(), &results[0]["id"]), (4, &"a".into()));
        for (together, (_, flags)) in results.iter().zip(cases) {
            let alone = json(folder.path(), &format!("{GENERATE} {flags}"));
            assert!(
                ["tokens", "text", "logprobs", "hash", "stop"]
                    .iter()
                    .all(|field| together[field] == alone[field]),
                "{flags}"
            );
        }
    }
}

#[test]
fn a_bad_line_gets_an_error_of_its_own_and_the_rest_are_answered() {
    let folder = tempfile::tempdir().unwrap();
    for (line, words) in [
        ("hello", "line 2: each line must be"),
        (r#"{"promt": "a"}"#, "unknown field `promt`"),
        (r#"{"seed": 1}"#, "either `prompt` or `messages`"),
        (r#"{"prompt": ""}"#, "line 2: the prompt is empty"),
        (r#"{"prompt": "a", "top_p": 2}"#, "top-p"),
        (r#"{"prompt": "a", "stop_tokens": [999]}"#, "line 2: token id 999"),
        (r#"{"prompt": "a", "max_tokens": 1.5}"#, "1.5 is not a whole number"),
        (r#"{"prompt": "a", "tools": [{}]}"#, "does not print `tools`"),
        (r#"{"prompt": "a", "raw": true, "tools": []}"#, "`tools` needs the chat template"),
    ] {
        std::fs::write(folder.path().join("p.jsonl"), format!("\"fine\"\n{line}\n\"fine\""))
            .unwrap();
        let output = run(folder.path(), &format!("{GENERATE} --prompts p.jsonl --max-tokens 2"));
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && stderr.contains(words), "{line}: {stderr}");
        let answers = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
        let answers: Vec<Value> = answers.map(Result::unwrap).collect();
        assert!(answers.len() == 3 && answers[0] == answers[2] && answers[0]["hash"].is_string());
        assert!(answers[1]["line"] == 2 && answers[1]["error"].is_string());
    }
}

#[test]
fn a_line_is_answered_before_the_next_is_written_with_its_id_as_it_was_given() {
    let folder = tempfile::tempdir().unwrap();
    let mut child = command(folder.path(), &format!("{GENERATE} --prompts -"));
    let mut child =
        child.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut input = child.stdin.take().unwrap();
    let mut answers = BufReader::new(child.stdout.take().unwrap()).lines();
    for (id, tokens) in [("123456789012345678901234567890", 3), (r#"{"z":1.10,"a":2}"#, 0)] {
        writeln!(input, r#"{{"prompt": "a", "max_tokens": {tokens}.0, "id": {id}}}"#).unwrap();
        let answer = answers.next().unwrap().unwrap();
        assert!(answer.contains(&format!(r#""id":{id},"#)), "{answer}");
        assert_eq!(
            serde_json::from_str::<Value>(&answer).unwrap()["tokens"].as_array().unwrap().len(),
            tokens
        );
    }
    drop(input);
    assert!(child.wait().unwrap().success());
}

#[test]
fn a_dash_reads_the_prompt_from_standard_input() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("p"), "\u{feff}a\n").unwrap();
    let mut child = command(folder.path(), &format!("{GENERATE} - --max-tokens 0 --json"));
    let output =
        child.stdin(std::fs::File::open(folder.path().join("p")).unwrap()).output().unwrap();
    assert_eq!(
        serde_json::from_slice::<Value>(&output.stdout).unwrap()["prompt_tokens"],
        serde_json::json!([97, 10])
    );
}

#[test]
#[cfg(unix)]
fn endless_input_is_refused_at_its_limit() {
    let folder = tempfile::tempdir().unwrap();
    expect_exit(
        folder.path(),
        &format!("{GENERATE} --prompts /dev/zero"),
        2,
        "line 1: is longer than the limit",
    );
    let train = "train --model random:tiny --steps 1 -o out --data /dev/zero";
    expect_exit(folder.path(), train, 2, "is longer than the limit of 256 MiB");
}
