//! Files of texts to embed or to score: JSON Lines, or plain text.

use std::io::Read;
use std::path::{Path, PathBuf};

use isobit_core::{Error, Result, ensure};
use isobit_formats::json::{UniqueMap, problem_of};
use isobit_formats::output::name_of;
use isobit_formats::text::{Lines, read_text};

use crate::RawJson;

/// The most bytes in a plain file that is one text.
const MAX_WHOLE_BYTES: u64 = 1 << 30;

/// What a plain text file holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PlainText {
    /// A text on each line.
    Lines,
    /// One text.
    Whole,
}

/// One text of a file.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TextRecord {
    /// Its line, from 1.
    pub line: usize,
    /// Its `id`, as it was written.
    pub id: Option<RawJson>,
    /// Its `prompt`, if the text is a `continuation`.
    pub prompt: Option<String>,
    /// The text.
    pub text: String,
}

/// An iterator over the texts of a file, which ends after the first error.
///
/// A `.txt` or `.md` file is plain text. Any other is JSON Lines, in which a line is a string, or an object with `text`, or
/// with `prompt` and `continuation` or `completion`, and with any `id`.
pub struct TextFile {
    path: PathBuf,
    source: Option<Source>,
    field: Option<String>,
    prompt_field: Option<String>,
    line: usize,
    /// The first of the blank lines that were just read.
    blank_line: Option<usize>,
}

enum Source {
    Whole(String),
    Plain(Lines<Box<dyn Read>>),
    Json(Lines<Box<dyn Read>>),
}

impl TextFile {
    /// Opens a file, or standard input for `-`. With a `field`, that holds each object's text, and other fields are
    /// passed over.
    pub fn open(path: impl AsRef<Path>, plain: PlainText, field: Option<&str>) -> Result<Self> {
        let path = path.as_ref();
        let name = name_of(path);
        let extension = name.rsplit_once('.').map_or("", |(_, extension)| extension);
        if ["csv", "tsv", "parquet", "xlsx", "arrow"].contains(&extension) {
            return Err(Error::bad_file(
                path,
                "is a table; save it as JSON Lines, or its texts as a .txt file",
            ));
        }
        let is_plain = ["txt", "md"].contains(&extension);
        ensure!(
            !is_plain || field.is_none(),
            "{} is plain text, so it has no fields",
            path.display()
        );
        let reader: Box<dyn Read> = if path == "-" {
            Box::new(std::io::stdin())
        } else {
            Box::new(std::fs::File::open(path).map_err(|error| Error::file(path, error))?)
        };
        Self::new(path, reader, is_plain.then_some(plain), field)
    }

    /// Reads standard input as plain text.
    pub fn plain_stdin(plain: PlainText) -> Result<Self> {
        Self::new(Path::new("standard input"), Box::new(std::io::stdin()), Some(plain), None)
    }

    fn new(
        path: &Path,
        reader: Box<dyn Read>,
        plain: Option<PlainText>,
        field: Option<&str>,
    ) -> Result<Self> {
        let source = match plain {
            None => Source::Json(Lines::new(reader)),
            Some(PlainText::Lines) => Source::Plain(Lines::new(reader)),
            Some(PlainText::Whole) => {
                let text =
                    read_text(reader, MAX_WHOLE_BYTES).map_err(|error| error.in_file(path))?;
                // As Python reads text, so that an editor's line endings do not change a score.
                Source::Whole(text.replace("\r\n", "\n").replace('\r', "\n"))
            }
        };
        Ok(Self {
            path: path.into(),
            source: Some(source),
            field: field.map(Into::into),
            prompt_field: None,
            line: 0,
            blank_line: None,
        })
    }

    /// Takes each object's prompt from this field. The file must have been opened with the field of its texts.
    pub fn prompt_field(self, name: &str) -> Result<Self> {
        ensure!(
            self.field.as_ref().is_some_and(|field| field != name),
            "the field of the prompts needs another field for the texts"
        );
        Ok(Self { prompt_field: Some(name.into()), ..self })
    }

    /// Its path, or `standard input`.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Says where in the file a record is, in an error about it.
    pub fn locate(&self, record: &TextRecord, error: Error) -> Error {
        error.about(format_args!("line {}", record.line)).in_file(&self.path)
    }

    fn read(&mut self) -> Result<Option<TextRecord>> {
        loop {
            self.line += 1;
            let plain = |line, text| TextRecord { line, id: None, prompt: None, text };
            let (lines, is_json) = match &mut self.source {
                None => return Ok(None),
                Some(Source::Plain(lines)) => (lines, false),
                Some(Source::Json(lines)) => (lines, true),
                Some(Source::Whole(text)) => {
                    let record = plain(1, std::mem::take(text));
                    self.source = None;
                    return Ok(Some(record));
                }
            };
            let Some(text) = lines.read()?.transpose()? else { return Ok(None) };
            if text.trim().is_empty() {
                self.blank_line.get_or_insert(self.line);
            } else if is_json {
                return self.parse(&text).map(Some);
            } else if let Some(blank) = self.blank_line {
                self.line = blank;
                return Err(Error::invalid(
                    "is blank, so rows would not match lines; remove it, or use JSON Lines",
                ));
            } else {
                return Ok(Some(plain(self.line, text)));
            }
        }
    }

    fn parse(&self, json: &str) -> Result<TextRecord> {
        let damaged = |error: serde_json::Error| {
            let hint = if error.is_eof() { "; each object goes on one line" } else { "" };
            Error::invalid(format!("{} at column {}{hint}", problem_of(&error), error.column()))
        };
        let mut record =
            TextRecord { line: self.line, id: None, prompt: None, text: String::new() };
        let UniqueMap::<String, RawJson>(mut fields) = match json.trim_start().chars().next() {
            Some('"') if self.field.is_none() => {
                record.text = serde_json::from_str(json).map_err(damaged)?;
                return Ok(record);
            }
            Some('{') => serde_json::from_str(json).map_err(damaged)?,
            Some('[') => {
                return Err(Error::invalid("is an array; put each text on a line of its own"));
            }
            _ => {
                return Err(Error::invalid(
                    r#"must be an object such as {"text": "Hello"}; plain text goes in a .txt file"#,
                ));
            }
        };
        record.id = fields.get("id").cloned();
        let mut take = |name: &str| {
            let Some(value) = fields.remove(name) else { return Ok(None) };
            ensure!(value.as_str().starts_with('"'), "`{name}` must be a string");
            serde_json::from_str(value.as_str())
                .map_err(|_| Error::invalid(format!("`{name}` has half of a surrogate pair")))
        };
        if let Some(field) = &self.field {
            let mut required =
                |name: &str| take(name)?.ok_or_else(|| Error::invalid(format!("has no {name:?}")));
            record.text = required(field)?;
            record.prompt = self.prompt_field.as_deref().map(required).transpose()?;
            return Ok(record);
        }
        let text = take("text")?;
        let prompt = take("prompt")?;
        let continuation = match take("continuation")? {
            // Training data has this name for it.
            None => take("completion")?,
            given => given,
        };
        if let Some(other) = fields.keys().find(|name| *name != "id") {
            return Err(Error::invalid(format!(
                "has the unknown field {other:?}; to pass over the others, name the text's with --field, and any prompt's with --prompt-field"
            )));
        }
        match [text, prompt, continuation] {
            [Some(text), None, None] => Ok(TextRecord { text, ..record }),
            [None, prompt @ Some(_), Some(text)] => Ok(TextRecord { prompt, text, ..record }),
            _ => Err(Error::invalid("needs either `text`, or `prompt` and `continuation`")),
        }
    }
}

impl Iterator for TextFile {
    type Item = Result<TextRecord>;

    fn next(&mut self) -> Option<Self::Item> {
        let record = self.read().map_err(|error| {
            self.source = None;
            error.about(format_args!("line {}", self.line)).in_file(&self.path)
        });
        record.transpose()
    }
}

impl std::fmt::Debug for TextFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "TextFile({})", self.path.display())
    }
}
