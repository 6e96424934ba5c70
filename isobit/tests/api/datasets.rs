//! Training data as people save it.

use isobit::Result;
use isobit::models::Model;
use isobit::train::Dataset;
use serde_json::json;

use crate::folders::Folder;
use crate::{assert_error, cpu};

fn read_with(
    model: &Model,
    name: &str,
    contents: impl AsRef<[u8]>,
    tokens: usize,
) -> Result<Dataset> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), contents).unwrap();
    Dataset::read(folder.path().join(name), model, tokens)
}

/// Each sequence as text, with its scored letters in capitals.
fn read(name: &str, contents: impl AsRef<[u8]>, tokens: usize) -> Result<Vec<String>> {
    let data = read_with(&Model::load("random:tiny", &cpu())?, name, contents, tokens)?;
    let show = |(&token, &scored): (&u32, &bool)| {
        char::from(if scored { (token as u8).to_ascii_uppercase() } else { token as u8 })
    };
    Ok(data
        .sequences()
        .iter()
        .map(|s| s.tokens().iter().zip([false].iter().chain(s.mask())).map(show).collect())
        .collect())
}

#[test]
fn every_token_of_a_text_but_the_first_is_predicted_once() -> Result<()> {
    for text in ["abc\ndefg", "\u{feff}abc\r\ndefg", "abc\rdefg"] {
        assert_eq!(read("données à lire.txt", text, 3)?, ["aBC\n", "\nDEF", "fG"]);
    }
    assert_eq!(read("a.txt", "{}\n{a} b", 99)?, ["{}\n{A} B"], "it only starts as JSON does");
    Ok(())
}

#[test]
fn each_kind_of_record_is_scored_where_it_should_be() -> Result<()> {
    let turns =
        [("system", "s"), ("user", "u"), ("assistant", "a"), ("user", "v"), ("assistant", "b")];
    let records = [
        json!({ "text": "one", "id": 1, "messages": null }),
        json!({ "text": "" }),
        json!({ "prompt": "a long question", "completion": "yes" }),
        json!({ "messages": turns.map(|(role, content)| json!({ "role": role, "content": content })) }),
        json!({ "input_ids": [120, 121] }),
    ];
    let lines = records.map(|record| record.to_string());
    for text in [lines.join("\n"), format!("\u{feff}\r\n{} \r\n", lines.join("\r\n\r\n"))] {
        assert_eq!(read("data.JSONL", text, 12)?, ["oNE", "ionYES", "s\nu\nA\nv\nB", "xY"]);
    }
    Ok(())
}

#[test]
fn an_array_and_utf16_read_as_lines_in_utf8_do() -> Result<()> {
    let records = json!([{ "text": "one" }, { "text": "two" }]);
    let lines = format!("\u{feff}{}\r\n\u{feff}{}\r\n", records[0], records[1]);
    let utf16: Vec<u8> = lines.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let spread = format!("{:#}\n{:#}", records[0], records[1]);
    for contents in [utf16, lines.into(), format!("{records:#}").into(), spread.into()] {
        assert_eq!(read("a.json", contents, 9)?, ["oNE", "tWO"]);
    }
    Ok(())
}

#[test]
fn a_record_ends_with_the_models_stop_token_once() -> Result<()> {
    let model = Folder::new().load(json!({ "eos_token_id": [5, 4] }))?;
    let data = read_with(
        &model,
        "a.jsonl",
        "{\"text\": \"a b\"}\n{\"prompt\": \"a\", \"completion\": \" b e\"}",
        9,
    )?;
    assert!(
        data.sequences().len() == 2
            && data.sequences().iter().all(|sequence| sequence.tokens() == [1, 2, 5])
    );
    Ok(())
}

#[test]
fn bad_data_is_an_error_that_names_the_line() {
    for (name, contents, words) in [
        ("a.txt", &b" \n"[..], "has nothing to train on"),
        ("a.txt", b"caf\xe9", "is not UTF-8"),
        ("a.txt", b"a\0b\0", "is not UTF-8"),
        ("a.txt", b"{\"text\": \"ab\"}\n", "looks like JSON Lines"),
        ("a.json", b"[\n{\"text\": \"ab\"}\n", "is cut off"),
        (
            "a.json",
            b"[\n{\"text\": \"ab\"},\n{\n\"text\" 1}]",
            "line 3: is not JSON: expected `:` at line 4",
        ),
        ("a.txt", b"[\n {\n\"text\": \"ab\"}\n]", "looks like JSON Lines"),
        ("a.CSV", b"text\nab", "pandas.read_csv"),
        ("a.parquet", b"PAR1", "pandas.read_parquet"),
        ("a.txt", b"prompt;completion\na;b", "is a CSV table"),
        ("a.jsonl", b"{\"text\": \"a\", \"text\": \"b\"}", "`text` is given twice"),
        ("a.jsonl", b"\n{\"txt\": \"ab\"}", "line 2: needs an object with `text`"),
        ("a.jsonl", b"{\"text\": 5}", "`text` must be a string"),
        ("a.jsonl", b"{\"completion\": \"ab\"}", "`prompt` must be a string"),
        ("a.jsonl", b"{\"text\": \"a\", \"input_ids\": [1]}", "keep only one"),
        ("a.jsonl", b"{\"input_ids\": [1, 256]}", "line 1: token id 256"),
        (
            "a.jsonl",
            b"{\"messages\": [{\"role\": \"user\", \"content\": \"a\"}]}",
            "no turn with the role",
        ),
    ] {
        assert_error(read(name, contents, 4), words);
    }
}

#[test]
fn each_pass_takes_every_sequence_once_and_skipping_changes_no_batch() -> Result<()> {
    let data = read_with(&Model::load("random:tiny", &cpu())?, "a.txt", "abcdefgh", 1)?;
    let firsts = |data: &Dataset, skipped| -> Vec<u8> {
        data.batches(3, skipped)
            .flatten()
            .take(14)
            .map(|sequence| sequence.tokens()[0] as u8)
            .collect()
    };
    assert_eq!(firsts(&data, 0), b"abcdefgabcdefg");
    let shuffled = data.clone().shuffled(1);
    let mut passes = firsts(&shuffled, 0);
    assert!(passes[..7] != passes[7..] && passes != firsts(&data.shuffled(2), 0));
    assert_eq!(passes[9..], firsts(&shuffled, 3)[..5]);
    passes.chunks_mut(7).for_each(<[u8]>::sort);
    assert_eq!(passes, b"abcdefgabcdefg");
    Ok(())
}

#[test]
fn padding_and_turns_of_weight_0_are_not_scored() -> Result<()> {
    let turns = [
        json!({ "role": "user", "content": "u" }),
        json!({ "role": "assistant", "content": "a", "weight": 0 }),
        json!({ "role": "assistant", "content": "b" }),
    ];
    let lines = format!(
        "{}\n{}",
        json!({ "input_ids": [97, 98, 0], "attention_mask": [1, 1, 0] }),
        json!({ "messages": turns })
    );
    assert_eq!(read("a.jsonl", lines, 9)?, ["aB", "u\na\nB"]);
    Ok(())
}

#[test]
fn no_damaged_data_file_causes_a_panic() -> Result<()> {
    let model = Model::load("random:tiny", &cpu())?;
    let whole = br#"{"input_ids": [1, 2, 3], "attention_mask": [1, 1, 0]}
{"messages": [{"role": "user", "content": "1"}, {"role": "assistant", "content": "\u00e9"}]}"#;
    let read = crate::mutations(whole, 999)
        .take(300)
        .filter(|bytes| read_with(&model, "a.jsonl", bytes, 2).is_ok());
    assert!((20..280).contains(&read.count()));
    Ok(())
}
