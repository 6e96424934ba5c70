//! Training data: from a file to batches of sequences.
//!
//! A file's records are parsed, and each is tokenised whole into one or more *documents*, with a loss mask. Documents
//! are cut into windows of the sequence length, and each window with a scored token is a [`Sequence`].
//! `docs/training-data.md` gives the rules.
//!
//! | Module | Job |
//! |---|---|
//! | `file` | Reading a file's text, and splitting it into JSON records |
//! | `record`, `pretokenized`, `columns` | The layouts of a record, and its other fields |
//! | `encoder`, `replies` | Tokenising a record, and finding which tokens are scored |
//! | `corpus` | The tokens and the loss mask of a whole file |
//! | `findings` | What the user should know about the records |
//! | `batches` | The order in which steps take the sequences |
//!
//! The first release tokenised some files wrongly, so their checkpoints and receipts no longer match. Reading notes the
//! first such *misreading*, which then explains the mismatch.

mod batches;
mod columns;
mod corpus;
mod encoder;
mod file;
mod findings;
mod pretokenized;
mod record;
mod replies;

use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use isobit_core::{Error, ErrorKind, Hash, Hasher, Result, ensure};
use isobit_lm::Model;

pub(crate) use self::batches::Batcher;
use self::corpus::Corpus;
use self::encoder::Encoder;
use self::file::Contents;
use self::findings::Findings;
use crate::Sequence;
use crate::options::DEFAULT_TOKENS;

/// The sequences of a file. A step's batch depends only on its number, so a resumed run sees the same data.
#[derive(Clone)]
pub struct Dataset {
    path: String,
    file_hash: Hash,
    corpus: Arc<Corpus>,
    /// Each sequence's range in the corpus.
    windows: Arc<[Range<usize>]>,
    /// These take over twice the corpus's memory, so only [`Self::sequences`] makes them.
    sequences: OnceLock<Vec<Sequence>>,
    sequence_tokens: usize,
    seed: Option<u64>,
    findings: Findings,
}

impl Dataset {
    /// Reads a text or records, in sequences that predict up to `tokens` each.
    ///
    /// A file has records if its name ends in `.jsonl`, `.ndjson` or `.json`. What is too long for one sequence goes
    /// on in the next, which sees nothing earlier. [`Self::read_whole`] never cuts an answer from its prompt.
    pub fn read(path: impl AsRef<Path>, model: &Model, tokens: usize) -> Result<Self> {
        Self::read_with(path.as_ref(), Encoder::new(model), Some(tokens), tokens)
    }

    /// Reads in sequences that are long enough for every answer to see its whole prompt. Train with
    /// [`Self::sequence_tokens`]. A record that the model's context cannot hold is an error.
    pub fn read_whole(path: impl AsRef<Path>, model: &Model) -> Result<Self> {
        Self::read_at_least(path.as_ref(), model, DEFAULT_TOKENS)
    }

    /// [`Self::read_whole`], in sequences of `tokens` unless an answer needs more.
    pub(crate) fn read_at_least(path: &Path, model: &Model, tokens: usize) -> Result<Self> {
        Self::read_with(path, Encoder::new(model).refusing_long_answers(), None, tokens)
    }

    /// Reads the data of a run that is being verified or resumed, and gathers what [`Self::explain_mismatch`] needs.
    #[doc(hidden)]
    pub fn read_again(path: &Path, model: &Model, tokens: usize) -> Result<Self> {
        let encoder = Encoder::new(model).checking_boundaries();
        Self::read_with(path, encoder, Some(tokens), tokens).map_err(|error| match error.kind() {
            ErrorKind::Unsupported => error.with_remedy(
                "if the run was made from this file, it is from the first release, which passed over that",
            ),
            _ => error,
        })
    }

    /// Without `tokens`, the sequence length is the `default`, grown to fit the records.
    fn read_with(
        path: &Path,
        mut encoder: Encoder<'_>,
        tokens: Option<usize>,
        default: usize,
    ) -> Result<Self> {
        ensure!(tokens != Some(0), "a sequence must have 1 or more tokens");
        let model = encoder.model();
        let in_file = |error: Error| error.in_file(path);
        let mut findings = Findings::default();
        let (contents, file_hash) = file::read(path)?;
        match contents {
            Contents::Text(text) if text.trim().is_empty() => {}
            Contents::Text(text) => encoder.add_text(&text).map_err(in_file)?,
            Contents::Records(text) => {
                findings = findings::encode_records(&mut encoder, &text).map_err(in_file)?;
            }
        }
        if model.tokenizer().is_changed_by_config() {
            findings.misread = Some("passed over the settings in `tokenizer_config.json`".into());
        }

        let corpus = encoder.into_corpus();
        if corpus.documents.is_empty() {
            let reasons: String = findings.notes.iter().map(|note| format!("; {note}")).collect();
            return Err(Error::bad_file(path, format!("has nothing to train on{reasons}")));
        }
        let sequence_tokens = findings.choose_length(tokens, default.min(model.context()));
        Ok(Self {
            path: path.to_string_lossy().into(),
            file_hash,
            windows: corpus.windows(sequence_tokens).into(),
            corpus: Arc::new(corpus),
            sequences: OnceLock::new(),
            sequence_tokens,
            seed: None,
            findings,
        })
    }

    /// A sentence for when [`Self::hash`] is not the hash that a run recorded. `which_run` follows "the data".
    #[doc(hidden)]
    pub fn explain_mismatch(&self, which_run: &str) -> String {
        let path = &self.path;
        match &self.findings.misread {
            None => format!("{path} is not the data {which_run}"),
            Some(how) => format!(
                "{path} does not give the tokens {which_run}. If it is the run's own file, the run is from the first \
                 release, which misread it: it {how}"
            ),
        }
    }

    /// Takes each epoch's sequences in an order drawn from `seed`, not in the file's.
    #[must_use]
    pub fn shuffled(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// The seed of the order, if the data is [shuffled](Self::shuffled).
    pub fn seed(&self) -> Option<u64> {
        self.seed
    }

    /// The path that the data was read from, as it was given.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// The hash of the bytes that the data was read from.
    #[doc(hidden)]
    pub fn file_hash(&self) -> Hash {
        self.file_hash
    }

    /// What [`Self::file_hash`] would be for a regular file. This needs no model.
    #[doc(hidden)]
    pub fn hash_file(path: &Path) -> Result<Hash> {
        file::hash(path)
    }

    /// The sequences, in the file's order.
    pub fn sequences(&self) -> &[Sequence] {
        self.sequences.get_or_init(|| self.iter().collect())
    }

    fn iter(&self) -> impl Iterator<Item = Sequence> {
        (0..self.windows.len()).map(|index| self.sequence(index))
    }

    pub(crate) fn sequence(&self, index: usize) -> Sequence {
        let window = self.windows[index].clone();
        let mask: Vec<bool> = self.corpus.mask(window.start + 1..window.end).collect();
        let sequence = Sequence::new(&self.corpus.tokens[window]).masked(mask);
        Sequence { turn_ends: self.corpus.turn_ends.clone(), ..sequence }
    }

    /// The number of sequences, which is at least 1.
    pub fn sequence_count(&self) -> usize {
        self.windows.len()
    }

    /// The most tokens that a sequence predicts, for [`TrainOptions::tokens`](crate::TrainOptions::tokens).
    pub fn sequence_tokens(&self) -> usize {
        self.sequence_tokens
    }

    /// The number of records that make no sequence.
    #[doc(hidden)]
    pub fn skipped_records(&self) -> usize {
        self.findings.skipped_records
    }

    /// Sentences for the user on unused fields, records with nothing to score, and records that are long.
    pub fn notes(&self) -> &[String] {
        &self.findings.notes
    }

    /// The hash of the sequences' tokens and masks, in the file's order.
    pub fn hash(&self) -> Hash {
        let mut hasher = Hasher::default();
        for sequence in self.iter() {
            hasher.list(sequence.tokens.iter().map(|&token| token.into()));
            hasher.list(sequence.mask.iter().map(|&is_scored| is_scored.into()));
        }
        hasher.finish()
    }

    /// Endless batches of `size` sequences, after the first `skipped` batches.
    pub fn batches(&self, size: usize, skipped: usize) -> impl Iterator<Item = Vec<Sequence>> {
        let mut batcher = Batcher::new(size);
        (skipped as u128..).map(move |index| batcher.batch(self, index))
    }
}

impl std::fmt::Debug for Dataset {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Dataset({} sequences from {})", self.windows.len(), self.path)
    }
}
