//! Encoding every record of a file, and gathering what the user should know about them.

use std::collections::BTreeSet;

use isobit_core::Result;

use super::encoder::Encoder;
use super::file;
use super::record::{Record, RecordParser};

/// The most names that a note lists.
const MAX_LISTED: usize = 40;

/// What reading a file found. Lengths count the tokens that a document predicts.
#[derive(Clone, Default)]
pub(super) struct Findings {
    /// The length of the longest document that has a prompt, and the line of its record.
    longest_prompted: usize,
    longest_prompted_line: usize,
    /// The records that have no token to score.
    pub(super) skipped_records: usize,
    pub(super) notes: Vec<String>,
    /// How the first release misread the file, if it did.
    pub(super) misread: Option<String>,
}

impl Findings {
    /// The `requested` sequence length, or else the `default` grown to fit every answer with its prompt.
    pub(super) fn choose_length(&mut self, requested: Option<usize>, default: usize) -> usize {
        let needed = self.longest_prompted;
        match requested {
            Some(tokens) if needed > tokens => self.notes.push(format!(
                "records are cut into sequences of {tokens} tokens, so an answer may not see its prompt; {needed} \
                 would fit them all"
            )),
            None if needed > default => self.notes.push(format!(
                "sequences grow to {needed} tokens to fit the record on line {}; if memory runs out, shorten or \
                 remove it",
                self.longest_prompted_line
            )),
            _ => {}
        }
        requested.unwrap_or(default.max(needed))
    }
}

/// Parses each record of `text`, and adds it to the encoder's corpus.
pub(super) fn encode_records(encoder: &mut Encoder<'_>, text: &str) -> Result<Findings> {
    let mut parser = RecordParser::new(encoder.model());
    let mut findings = Findings::default();
    let mut skipped = SkippedRecords::default();
    let mut first_unterminated_line = None;
    file::for_each_record(text, &mut |line, json| {
        let record = parser.parse(json)?;
        let encoded = encoder.add_record(&record)?;
        if !encoded.is_scored {
            skipped.add(line, &record);
        }
        if encoded.longest_prompted > findings.longest_prompted {
            findings.longest_prompted = encoded.longest_prompted;
            findings.longest_prompted_line = line;
        }
        if encoded.has_unterminated_reply {
            first_unterminated_line.get_or_insert(line);
        }
        if findings.misread.is_none() {
            if let Some(field) = &parser.misread_field {
                findings.misread = Some(format!("passed over `{field}` (line {line})"));
            } else if let Some(how) = encoded.misread {
                findings.misread = Some(format!("{how} (line {line})"));
            }
        }
        Ok(())
    })?;

    findings.skipped_records = skipped.count;
    let notes = &mut findings.notes;
    notes.extend(skipped.note());
    if !parser.unused_fields.is_empty() {
        let more = if parser.unused_fields.len() > MAX_LISTED { " and more" } else { "" };
        notes.push(format!("these fields are not read: {}{more}", list(&parser.unused_fields)));
    }
    if !parser.other_roles.is_empty() {
        let roles = list(&parser.other_roles);
        notes.push(format!("turns with these roles are read but not scored: {roles}"));
    }
    if let Some(line) = first_unterminated_line {
        notes.push(format!(
            "the chat template puts no end token in the reply on line {line}, so the model will not learn to stop \
             there; end its turns with `eos_token`"
        ));
    }
    Ok(findings)
}

fn list(names: &BTreeSet<String>) -> String {
    let quoted: Vec<_> = names.iter().take(MAX_LISTED).map(|name| format!("`{name}`")).collect();
    quoted.join(", ")
}

/// The records that have no token to score.
#[derive(Default)]
struct SkippedRecords {
    count: usize,
    /// The line of the first, and the likely reason.
    first: String,
}

impl SkippedRecords {
    fn add(&mut self, line: usize, record: &Record) {
        self.count += 1;
        if self.count > 1 {
            return;
        }
        self.first = format!("line {line}");
        if let Record::Chat { chat, .. } = record
            && chat.messages.iter().all(|message| message.role != "assistant")
        {
            self.first += ", which has no turn with the role `assistant`";
        }
    }

    fn note(&self) -> Option<String> {
        let Self { count, first } = self;
        match count {
            0 => None,
            1 => Some(format!("1 record has nothing to score and is left out: {first}")),
            _ => Some(format!(
                "{count} records have nothing to score and are left out, the first on {first}"
            )),
        }
    }
}
