//! `embed`, `score` and `chat`.

use std::path::Path;

use serde_json::Value;
use tempfile::TempDir;

use crate::train::expect_exit;
use crate::{command, encoder_folder, json, run};

fn folder(files: &[(&str, &[u8])]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    encoder_folder::write(&folder.path().join("m"));
    for (name, bytes) in files {
        std::fs::write(folder.path().join(name), bytes).unwrap();
    }
    folder
}

fn json_lines(stdout: &[u8]) -> Vec<Value> {
    String::from_utf8_lossy(stdout)
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[test]
fn embed_reads_the_same_texts_from_every_kind_of_file() {
    let utf16: Vec<u8> =
        "\u{feff}a\r\nb\r\n\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let folder = folder(&[
        ("plain.txt", b"a\nb"),
        ("NOTEPAD.TXT", &utf16),
        ("lines.jsonl", b"\"a\"\n\n{\"text\": \"b\", \"id\": 123456789012345678901234567890}\n"),
        ("rows.jsonl", b"{\"body\": \"a\", \"text\": 1}\n{\"body\": \"b\"}"),
    ]);
    let hash = |texts: &str| {
        json(folder.path(), &format!("embed {texts} --model m -o v.npy"))["hash"].clone()
    };
    for data in ["plain.txt", "NOTEPAD.TXT", "lines.jsonl", "rows.jsonl --field body"] {
        assert_eq!(hash(&format!("--data {data}")), hash("a b"), "{data}");
    }
    assert_ne!(hash("b a"), hash("a b"));
    let rows = |texts: &str| {
        json(folder.path(), &format!("embed {texts} --model m -o v.npy"))["row_hashes"].clone()
    };
    assert_eq!(rows("a b"), serde_json::json!([rows("a")[0], rows("b")[0]]));
    let output = run(folder.path(), "embed --data lines.jsonl --model m -o v.npy --json");
    assert!(output.stdout.starts_with(b"{\"ids\":[null,123456789012345678901234567890],"));
}

#[test]
fn embed_names_the_line_that_is_wrong_and_writes_nothing() {
    let long = format!("a\n{}", "b ".repeat(200));
    let folder = folder(&[
        ("long.txt", long.as_bytes()),
        ("gap.txt", b"a\n\nb"),
        ("empty.txt", b""),
        ("extra.jsonl", b"{\"text\": \"a\", \"title\": \"b\"}"),
        ("pair.jsonl", b"{\"prompt\": \"a\", \"continuation\": \"b\"}"),
        ("twice.jsonl", b"{\"text\": \"a\", \"text\": \"b\"}"),
        ("cut.jsonl", b"{\"text\": \"a\\ud83d\"}"),
        ("pretty.json", b"{\n\"text\": \"a\"\n}"),
        ("array.json", b"[\"a\"]"),
        ("prose", b"a b"),
        ("table.csv", b"text\na"),
    ]);
    for (data, message) in [
        ("long.txt", "long.txt: line 2: it has 202 tokens"),
        ("gap.txt", "line 2: is blank"),
        ("empty.txt", "has no texts"),
        ("extra.jsonl", "line 1: has the unknown field \"title\""),
        ("pair.jsonl", "only `score` takes"),
        ("twice.jsonl", "duplicate key \"text\""),
        ("cut.jsonl", "half of a surrogate pair"),
        ("pretty.json", "each object goes on one line"),
        ("array.json", "is an array"),
        ("prose", "plain text goes in a .txt file"),
        ("table.csv", "is a table"),
        ("gap.txt --field a", "has no fields"),
    ] {
        expect_exit(folder.path(), &format!("embed --data {data} --model m -o v.npy"), 2, message);
    }
    expect_exit(folder.path(), "embed a --model m -o gap.txt", 2, "must name a .npy file");
    expect_exit(folder.path(), "embed a - --model m -o v.npy", 2, "standard input");
    assert!(!folder.path().join("v.npy").exists());
    assert_eq!(
        json(folder.path(), "embed --data long.txt --truncate --model m -o v.npy")["truncated"],
        1
    );
}

#[test]
fn score_gives_each_line_and_a_total_that_are_the_same_on_the_reference() {
    let lines = b"{\"prompt\": \"abc\", \"continuation\": \"de\", \"id\": \"x\"}\n\"a longer text than the context\"";
    let folder =
        folder(&[("d.jsonl", lines), ("unix.txt", b"a\nb\n"), ("windows.txt", b"a\r\nb\r\n")]);
    let score = |options: &str| {
        run(folder.path(), &format!("score --model random:tiny --context 8 --json {options}"))
            .stdout
    };
    let output = score("--data d.jsonl");
    assert_eq!(output, score("--data d.jsonl --backend reference"));
    let [pair, text, last] = &json_lines(&output)[..] else { panic!("there are not three lines") };
    assert_eq!(
        (&pair["id"], &pair["scored"], &text["scored"]),
        (&json!("x"), &json!(2), &json!(29))
    );
    assert_eq!(pair["hash"], json_lines(&score("de --prompt abc"))[0]["hash"]);
    let logprob = |object: &Value| object["logprob"].as_f64().unwrap();
    assert!((logprob(&last["total"]) - logprob(pair) - logprob(text)).abs() < 1e-12);
    assert_eq!(json_lines(&score("--data unix.txt"))[0]["scored"], 3);
    assert_eq!(score("--data unix.txt"), score("--data windows.txt"));
    expect_exit(folder.path(), "score a --model random:tiny", 2, "no token to score");
}

#[test]
fn a_hyphen_is_plain_text_on_standard_input() {
    let folder = folder(&[("in.txt", b"a\nb\n")]);
    for (line, option) in
        [("embed --model m -o v.npy", "hash"), ("score --model random:tiny", "logprob")]
    {
        let input = std::fs::File::open(folder.path().join("in.txt")).unwrap();
        let piped =
            command(folder.path(), &format!("{line} - --json")).stdin(input).output().unwrap();
        let from_file = run(folder.path(), &format!("{line} --data in.txt --json"));
        assert_eq!(json_lines(&piped.stdout)[0][option], json_lines(&from_file.stdout)[0][option]);
    }
}

#[test]
fn score_takes_named_fields_and_gives_no_number_where_nothing_was_scored() {
    let rows = b"{\"q\": \"abc\", \"a\": \"de\"}\n{\"q\": \"\", \"a\": \"d\"}";
    let folder = folder(&[
        ("rows.jsonl", rows),
        ("empty.jsonl", b"{\"prompt\": \"a\", \"continuation\": \"\"}"),
        ("pairs.jsonl", b"{\"prompt\": \"abc\", \"completion\": \"de\"}"),
    ]);
    let score = "score --model random:tiny";
    let output =
        run(folder.path(), &format!("{score} --data rows.jsonl --field a --prompt-field q --json"));
    let lines = json_lines(&output.stdout);
    assert_eq!(lines[0]["hash"], json(folder.path(), &format!("{score} de --prompt abc"))["hash"]);
    let pairs = run(folder.path(), &format!("{score} --data pairs.jsonl --json"));
    assert_eq!(json_lines(&pairs.stdout)[0], lines[0]);
    assert_eq!((&lines[1]["scored"], &lines[1]["logprob"]), (&json!(0), &Value::Null));
    expect_exit(folder.path(), &format!("{score} --data empty.jsonl"), 2, "continuation is empty");
}

#[test]
fn settings_are_refused_before_any_turn() {
    for (flags, message) in [
        ("--stop-tokens 999999", "out of range"),
        ("--stop --json", "a value is required"),
        (r#"--logit-bias {"1":1,"1":2}"#, "duplicate key 1"),
        ("--top-logprobs 2", "--json"),
    ] {
        expect_exit(Path::new("."), &format!("chat --model random:tiny {flags}"), 2, message);
    }
}

#[test]
fn chat_answers_each_turn_as_generate_does_with_the_history() {
    let folder = folder(&[("turns", b"hi\n\nmore\n")]);
    let options = "--model random:tiny --max-tokens 4 --system brief";
    let mut chat = command(folder.path(), &format!("chat {options} --json"));
    let turns = std::fs::File::open(folder.path().join("turns")).unwrap();
    let [first, second] = &json_lines(&chat.stdin(turns).output().unwrap().stdout)[..] else {
        panic!("there are not two answers")
    };
    assert_eq!(first["hash"], json(Path::new("."), &format!("generate hi {options}"))["hash"]);
    let history = format!("brief\nhi\n{}\nmore", first["text"].as_str().unwrap());
    assert_eq!(second["prompt_tokens"], json!(history.as_bytes()));
    expect_exit(folder.path(), &format!("generate hi --raw {options}"), 2, "cannot be used with");
}
