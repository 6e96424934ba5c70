//! Writing a run's checkpoints, together with the files that must agree with them.

use std::path::{Path, PathBuf};

use isobit::internal::files::Transaction;
use isobit::internal::files::folder::CHECKPOINT;
use isobit::train::Trainer;
use isobit::{Hash, Result};

use super::overwrite;
use super::stats::StatsLog;

pub(super) struct Saver<'a> {
    pub(super) folder: &'a Path,
    pub(super) notes: &'a [(&'a str, &'a str)],
    pub(super) log: Option<StatsLog>,
    /// The step of this run's last checkpoint.
    pub(super) saved: Option<usize>,
}

impl Saver<'_> {
    pub(super) fn path(&self) -> PathBuf {
        self.folder.join(CHECKPOINT)
    }

    /// Gives the trainer's hash. Only `SIGKILL` can come between the checkpoint and the changes that follow it.
    pub(super) fn save(&mut self, trainer: &Trainer) -> Result<Hash> {
        let mut transaction = Transaction::default();
        let hash = trainer.draft_checkpoint(&mut transaction, &self.path(), self.notes)?;
        if let Some(log) = &mut self.log {
            log.settle(&mut transaction)?;
        }
        transaction.remove(&overwrite::marker(self.folder));
        transaction.commit()?;
        self.saved = Some(trainer.losses().len());
        Ok(hash)
    }
}
