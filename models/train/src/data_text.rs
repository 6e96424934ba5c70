//! A data file's text, and the records in it.

use std::path::Path;

use isobit_core::{Error, Result, ensure};
use isobit_formats::folder::refuse_lfs_pointer;
use isobit_formats::json::Json;
use isobit_formats::text::read_text;
use serde::Deserialize;
use serde_json::value::RawValue;

const MAX_FILE_BYTES: u64 = 4 << 30;
/// A pipe's length is not known until it has all been read.
const MAX_PIPE_BYTES: u64 = 256 << 20;
const MAX_RECORD_BYTES: usize = 64 << 20;

const RECORD_FILES: [&str; 3] = ["jsonl", "ndjson", "json"];
/// The extension of each kind of table, and the call that reads it in pandas.
#[rustfmt::skip]
const TABLES: [(&str, &str); 8] = [
    ("csv", "read_csv(F)"), ("tsv", "read_table(F)"), ("tab", "read_table(F)"), ("parquet", "read_parquet(F)"),
    ("feather", "read_feather(F)"), ("xlsx", "read_excel(F)"), ("xls", "read_excel(F)"), ("ods", "read_excel(F)"),
];

pub(crate) enum DataText {
    /// With every line ending as `\n`.
    Plain(String),
    Records(String),
}

pub(crate) fn read(path: &Path) -> Result<DataText> {
    let about = |error: Error| error.in_file(path);
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    if let Some((_, call)) = TABLES.iter().find(|(known, _)| *known == extension) {
        return Err(about(a_table(&extension, call)));
    }
    if path.is_dir() {
        return Err(Error::io(
            path,
            "is a folder; give one file, such as a dataset's `to_json` writes",
        ));
    }
    let file = std::fs::File::open(path).map_err(|error| Error::file(path, error))?;
    let found = file.metadata().map_err(|error| Error::file(path, error))?;
    if found.len() > MAX_FILE_BYTES {
        return Err(about(Error::invalid(format!(
            "is longer than the limit of {} GiB",
            MAX_FILE_BYTES >> 30
        ))));
    }
    let limit = if found.is_file() { found.len().max(MAX_PIPE_BYTES) } else { MAX_PIPE_BYTES };
    let mut text = read_text(file, limit).map_err(about)?;
    refuse_lfs_pointer(path, text.as_bytes())?;
    if text.contains('\r') {
        text = text.replace("\r\n", "\n");
        text = text.replace('\r', "\n");
    }
    if RECORD_FILES.contains(&&*extension) {
        return Ok(DataText::Records(text));
    }
    expect_prose(&text).map_err(about)?;
    Ok(DataText::Plain(text))
}

fn a_table(kind: &str, call: &str) -> Error {
    Error::unsupported(format!(
        "is a {kind} table; convert it to JSON Lines, as pandas does with \
         `pandas.{call}.to_json(\"data.jsonl\", orient=\"records\", lines=True)`"
    ))
}

/// Records or a table under another name, or from a pipe, would be learnt with their punctuation.
fn expect_prose(text: &str) -> Result<()> {
    let text = text.trim_start();
    let records = text.strip_prefix('[').unwrap_or(text).trim_start();
    let after_first =
        after_object(records).map(|rest| rest.strip_prefix(',').unwrap_or(rest).trim_start());
    ensure!(
        !after_first.is_some_and(
            |rest| ["", "]"].contains(&rest.trim_end()) || after_object(rest).is_some()
        ),
        "looks like JSON Lines; give it a name that ends in .jsonl"
    );
    let header = text.lines().next().unwrap_or_default();
    let has = |name| header.split([',', '\t', ';']).any(|column| column.trim_matches('"') == name);
    if has("prompt") && has("completion") || has("instruction") && has("output") {
        return Err(a_table("CSV", "read_csv(F, sep=None)"));
    }
    Ok(())
}

/// What follows the JSON object that a text starts with, if it starts with one.
fn after_object(text: &str) -> Option<&str> {
    let object = <&RawValue>::deserialize(&mut serde_json::Deserializer::from_str(text)).ok()?;
    text.starts_with('{').then(|| text[object.get().len()..].trim_start())
}

/// Gives `take` each record with the number of the line that it starts on. They follow each other, as in JSON Lines,
/// or are the items of one array.
pub(crate) fn each_record(
    text: &str,
    take: &mut dyn FnMut(usize, Json) -> Result<()>,
) -> Result<()> {
    let mut line = 1;
    let mut counted = 0;
    let mut line_of = |at: usize| {
        line += text.as_bytes()[counted..at].iter().filter(|&&byte| byte == b'\n').count();
        counted = at;
        line
    };
    // Files that were joined may each have had a byte-order mark.
    let skip_blank = |at: usize| {
        text.len()
            - text[at..].trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}').len()
    };
    let mut at = skip_blank(0);
    let is_array = text[at..].starts_with('[');
    if is_array {
        at = skip_blank(at + 1);
    }
    while at < text.len() && !(is_array && text[at..].starts_with(']')) {
        let line = line_of(at);
        let about = |error: Error| error.about(format_args!("line {line}"));
        let raw = <&RawValue>::deserialize(&mut serde_json::Deserializer::from_str(&text[at..]));
        let raw = raw.map_err(|error| about(not_json(&error, &text[at..], line)))?;
        if raw.get().len() > MAX_RECORD_BYTES {
            let limit = MAX_RECORD_BYTES >> 20;
            return Err(about(Error::invalid(format!(
                "the record is longer than the limit of {limit} MiB"
            ))));
        }
        Json::from_raw(raw).and_then(|record| take(line, record)).map_err(about)?;
        at = skip_blank(at + raw.get().len());
        if text[at..].starts_with(',') {
            at = skip_blank(at + 1);
        }
    }
    if is_array {
        ensure!(at < text.len(), "is cut off before the `]` that ends its array");
        at = skip_blank(at + 1);
        ensure!(
            at == text.len(),
            "line {}: there is more after the array; put one object on each line",
            line_of(at)
        );
    }
    Ok(())
}

/// The parser counts from the record's start, which is on `line`.
fn not_json(error: &serde_json::Error, record: &str, line: usize) -> Error {
    let message = error.to_string();
    let problem = message.split(" at line ").next().unwrap_or_default();
    let place = match error.line() {
        0 | 1 => format!("column {}", error.column()),
        later => format!("line {}, column {}", line + later - 1, error.column()),
    };
    let own_line = record.lines().nth(error.line().saturating_sub(1)).unwrap_or_default();
    let found =
        own_line[own_line.floor_char_boundary(error.column().saturating_sub(1))..].chars().take(12);
    Error::invalid(format!(
        "is not JSON: {problem} at {place}, before `{}`",
        found.collect::<String>()
    ))
}
