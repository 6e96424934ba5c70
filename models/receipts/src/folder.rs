//! A folder with a receipt for each line of a file of prompts.

use std::path::{Path, PathBuf};

use isobit_core::{Error, Result};
use isobit_formats::{FolderLock, Transaction};
use isobit_lm::LineResponse;

use crate::Receipt;

/// Writes the receipt of each answered line to a file of its own, `line-N.json`. So each can be handed on without the
/// others, and those of earlier lines outlast a run that is stopped.
#[derive(Debug)]
pub struct ReceiptFolder {
    path: PathBuf,
    /// Writing a file looks through its folder for leftovers, which among all the receipts would take ever longer.
    staging: PathBuf,
    /// It is never committed. It only owns the staging folder.
    _transaction: Transaction,
    _lock: FolderLock,
}

impl ReceiptFolder {
    /// Takes a folder that is new or empty, since an earlier run's receipts would pass for this one's.
    pub fn create(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let lock = FolderLock::take(path)?;
        let mut transaction = Transaction::default();
        let staging = transaction.only_contents(path)?;
        Ok(Self { path: path.into(), staging, _transaction: transaction, _lock: lock })
    }

    /// Writes a line's receipt. A line that got an error has none, and nor has one with no tokens, since that
    /// would not hold.
    pub fn add(&self, answer: &LineResponse) -> Result<()> {
        let Some(request) = answer.request() else { return Ok(()) };
        let Some(completion) = answer.completion() else { return Ok(()) };
        if completion.tokens().is_empty() {
            return Ok(());
        }
        let name = match request.choice {
            Some(choice) => format!("line-{}-choice-{choice}.json", answer.line),
            None => format!("line-{}.json", answer.line),
        };
        let staged = self.staging.join(&name);
        Receipt::of_request(request, completion)?.write(&staged)?;
        let file = self.path.join(name);
        std::fs::rename(staged, &file).map_err(|error| Error::file(&file, error))
    }
}
