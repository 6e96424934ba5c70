use serde_json::Value;

use crate::train::expect_exit;
use crate::{json, run};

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
fn a_bad_line_is_named_before_anything_is_generated() {
    let folder = tempfile::tempdir().unwrap();
    for (line, words) in [
        ("hello", "line 2: each line must be"),
        (r#"{"promt": "a"}"#, "unknown field `promt`"),
        (r#"{"seed": 1}"#, "either `prompt` or `messages`"),
        (r#"{"prompt": ""}"#, "line 2: the prompt is empty"),
        (r#"{"prompt": "a", "top_p": 2}"#, "top-p"),
        (r#"{"prompt": "a", "stop_tokens": [999]}"#, "line 2: token id 999"),
    ] {
        std::fs::write(folder.path().join("p.jsonl"), format!("\"fine\"\n{line}")).unwrap();
        expect_exit(folder.path(), &format!("{GENERATE} --prompts p.jsonl"), 2, words);
    }
}
