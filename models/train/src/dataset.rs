//! A data file as sequences, and the order in which steps take them.

use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use isobit_core::{Error, ErrorKind, Hash, Hasher, Result, ensure};
use isobit_lm::Model;
use isobit_ops::host::Random;

use crate::corpus::{Builder, Corpus};
use crate::data_text::{self, DataText};
use crate::record::{Reader, Record};
use crate::{Sequence, TrainOptions};

/// The sequences of a file. A step's batch depends only on its number, so a resumed run sees the same data.
#[derive(Clone)]
pub struct Dataset {
    corpus: Arc<Corpus>,
    /// The tokens of each sequence.
    windows: Arc<[Range<usize>]>,
    /// They take over twice the corpus's memory, so they are made only if they are asked for all at once.
    sequences: OnceLock<Vec<Sequence>>,
    tokens: usize,
    findings: Findings,
    #[doc(hidden)]
    pub path: String,
    #[doc(hidden)]
    pub seed: Option<u64>,
}

#[derive(Clone, Default)]
struct Findings {
    longest_record: usize,
    /// The same among records that have a prompt, and the line of that record.
    longest_prompted: usize,
    longest_line: usize,
    notes: Vec<String>,
    /// How the first release misread the file, if it did.
    misread: Option<String>,
}

impl Dataset {
    /// Reads a text or records, in sequences that predict up to `tokens` each.
    ///
    /// A file has records if its name ends in `.jsonl`, `.ndjson` or `.json`. What is too long for one sequence goes
    /// on in the next, which sees nothing earlier. [`Self::read_whole`] never cuts an answer from its prompt.
    pub fn read(path: impl AsRef<Path>, model: &Model, tokens: usize) -> Result<Self> {
        Self::read_with(path.as_ref(), model, Some(tokens), false)
    }

    /// Reads in sequences that are long enough for every answer to see its whole prompt. Train with
    /// [`Self::sequence_tokens`]. A record that the model's context cannot hold is an error.
    pub fn read_whole(path: impl AsRef<Path>, model: &Model) -> Result<Self> {
        Self::read_with(path.as_ref(), model, None, false)
    }

    fn read_with(
        path: &Path,
        model: &Model,
        tokens: Option<usize>,
        is_again: bool,
    ) -> Result<Self> {
        ensure!(tokens != Some(0), "a sequence must have 1 or more tokens");
        let about = |error: Error| error.in_file(path);
        let mut builder = Builder::new(model, tokens.is_none().then(|| model.context()), is_again);
        let mut findings = Findings::default();
        match data_text::read(path)? {
            DataText::Plain(text) if text.trim().is_empty() => {}
            DataText::Plain(text) => builder.add_text(&text).map_err(about)?,
            DataText::Records(text) => {
                findings = add_records(&mut builder, model, &text).map_err(about)?
            }
        }
        if model.tokenizer().is_changed_by_config() {
            findings.misread = Some("passed over the settings in `tokenizer_config.json`".into());
        }
        let corpus = builder.corpus;
        if corpus.documents.is_empty() {
            let why: String = findings.notes.iter().map(|note| format!("; {note}")).collect();
            return Err(about(Error::invalid(format!("has nothing to train on{why}"))));
        }

        let usual = TrainOptions::new().tokens.min(model.context());
        if tokens.is_none() && findings.longest_prompted > usual {
            findings.notes.push(format!(
                "sequences grow to {} tokens to fit the record on line {}; if memory runs out, shorten or remove it",
                findings.longest_prompted, findings.longest_line
            ));
        }
        let tokens = tokens.unwrap_or(usual.max(findings.longest_prompted));
        if findings.longest_prompted > tokens {
            findings.notes.push(format!(
                "records are cut into sequences of {tokens} tokens, so an answer may not see its prompt; {} would fit them all",
                findings.longest_prompted
            ));
        }
        let mut windows = Vec::new();
        for document in &corpus.documents {
            for start in (document.start..document.end - 1).step_by(tokens) {
                let end = document.end.min(start.saturating_add(tokens).saturating_add(1));
                if corpus.mask(start + 1..end).any(|is_scored| is_scored) {
                    windows.push(start..end);
                }
            }
        }
        Ok(Self {
            corpus: Arc::new(corpus),
            windows: windows.into(),
            sequences: OnceLock::new(),
            tokens,
            findings,
            path: path.to_string_lossy().into(),
            seed: None,
        })
    }

    /// Reads the data of a run that is being verified or resumed.
    #[doc(hidden)]
    pub fn read_again(path: &Path, model: &Model, tokens: usize) -> Result<Self> {
        Self::read_with(path, model, Some(tokens), true).map_err(|error| match error.kind() {
            ErrorKind::Unsupported => Error::unsupported(format!(
                "{error}. If the run was made from this file, it is from the first release, which passed over that"
            )),
            _ => error,
        })
    }

    /// Says why its hash may not be the one that a run recorded. `run` names that record.
    #[doc(hidden)]
    pub fn mismatch(&self, run: &str) -> String {
        match &self.findings.misread {
            None => format!("{} is not the data {run}", self.path),
            Some(how) => format!(
                "{} does not give the tokens {run}. If it is the run's own file, the run is from the first release, \
                 which misread it: it {how}",
                self.path
            ),
        }
    }

    /// Takes each pass over the sequences in an order drawn from `seed`, not in the file's.
    #[must_use]
    pub fn shuffled(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// The sequences, in the file's order.
    pub fn sequences(&self) -> &[Sequence] {
        self.sequences
            .get_or_init(|| (0..self.windows.len()).map(|place| self.sequence(place)).collect())
    }

    fn sequence(&self, place: usize) -> Sequence {
        let window = self.windows[place].clone();
        let mask: Vec<bool> = self.corpus.mask(window.start + 1..window.end).collect();
        let sequence = Sequence::new(&self.corpus.tokens[window]).masked(mask);
        Sequence { turn_ends: self.corpus.turn_ends.clone(), ..sequence }
    }

    /// The number of sequences, which is at least 1.
    pub fn sequence_count(&self) -> usize {
        self.windows.len()
    }

    /// The most tokens that a sequence predicts, for [`TrainOptions::tokens`].
    pub fn sequence_tokens(&self) -> usize {
        self.tokens
    }

    /// The tokens that a sequence would have to predict for no record to be cut. It is 0 for a text.
    pub fn longest_record(&self) -> usize {
        self.findings.longest_record
    }

    /// Sentences for the user on unused fields, records with nothing to score, and records that are long.
    pub fn notes(&self) -> &[String] {
        &self.findings.notes
    }

    /// The hash of the sequences' tokens and masks.
    pub fn hash(&self) -> Hash {
        let mut hasher = Hasher::default();
        for sequence in (0..self.windows.len()).map(|place| self.sequence(place)) {
            hasher.list(sequence.tokens.iter().map(|&token| token.into()));
            hasher.list(sequence.mask.iter().map(|&scored| scored.into()));
        }
        hasher.finish()
    }

    /// Endless batches of `size` sequences, after the first `skipped` batches.
    pub fn batches(&self, size: usize, skipped: usize) -> impl Iterator<Item = Vec<Sequence>> {
        let taken = size as u128 * skipped as u128;
        let len = self.windows.len() as u128;
        let passes = ((taken / len) as u64..).flat_map(|pass| self.order(pass as u32));
        let mut sequences = passes.skip((taken % len) as usize).map(|place| self.sequence(place));
        std::iter::repeat_with(move || sequences.by_ref().take(size).collect())
    }

    fn order(&self, pass: u32) -> Vec<usize> {
        let mut order: Vec<usize> = (0..self.windows.len()).collect();
        if let Some(seed) = self.seed {
            let mut random = Random::new(seed, pass);
            (1..order.len()).for_each(|i| order.swap(i, random.below(i + 1)));
        }
        order
    }
}

/// The most names in a note.
const SHOWN: usize = 40;

fn add_records(builder: &mut Builder<'_>, model: &Model, text: &str) -> Result<Findings> {
    let mut reader = Reader::new(model);
    let mut findings = Findings::default();
    let mut skipped = 0;
    let mut first_skipped = None;
    let mut first_endless = None;
    data_text::each_record(text, &mut |line, json| {
        let record = reader.read(json)?;
        let known = builder.corpus.documents.len();
        let added = builder.add(&record)?;
        match builder.corpus.documents[known..].iter().map(|document| document.len() - 1).max() {
            Some(longest) => findings.longest_record = findings.longest_record.max(longest),
            None => {
                let has_no_reply = matches!(&record, Record::Chat(chat, _)
                    if chat.messages.iter().all(|message| message.role != "assistant"));
                let why =
                    if has_no_reply { ", which has no turn with the role `assistant`" } else { "" };
                skipped += 1;
                first_skipped.get_or_insert((line, why));
            }
        }
        if added.prompted > findings.longest_prompted {
            findings.longest_prompted = added.prompted;
            findings.longest_line = line;
        }
        if added.never_stops {
            first_endless.get_or_insert(line);
        }
        if findings.misread.is_none() {
            let dropped = reader.once_dropped.take().map(|name| format!("passed over `{name}`"));
            let how = dropped.or(added.misread.map(String::from));
            findings.misread = how.map(|how| format!("{how} (line {line})"));
        }
        Ok(())
    })?;

    if let Some((line, why)) = first_skipped {
        findings.notes.push(match skipped {
            1 => format!("1 record has nothing to score and is left out: line {line}{why}"),
            _ => format!("{skipped} records have nothing to score and are left out, the first on line {line}{why}"),
        });
    }
    if !reader.unused.is_empty() {
        let names: Vec<&str> = reader.unused.iter().take(SHOWN).map(String::as_str).collect();
        let more = if reader.unused.len() > SHOWN { " and more" } else { "" };
        findings.notes.push(format!("these fields are not read: `{}`{more}", names.join("`, `")));
    }
    if !reader.other_roles.is_empty() {
        let roles: Vec<&str> = reader.other_roles.iter().take(SHOWN).map(String::as_str).collect();
        findings.notes.push(format!(
            "turns with these roles are read but not scored: `{}`",
            roles.join("`, `")
        ));
    }
    if let Some(line) = first_endless {
        findings.notes.push(format!(
            "the chat template puts no end token in the reply on line {line}, so the model will not learn to stop there; \
             end its turns with `eos_token`"
        ));
    }
    Ok(findings)
}

impl std::fmt::Debug for Dataset {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Dataset({} sequences from {})", self.windows.len(), self.path)
    }
}
