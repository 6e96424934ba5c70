//! The files that a run reads and writes, and keeping it from losing any.

use std::fs::File;
use std::path::PathBuf;

use isobit::train::Checkpoint;
use isobit::{Error, Result};
use isobit_files::NewFolder;

use super::{CHECKPOINT, Train};
use crate::paths::{expect_distinct, is_model_file, is_same};

impl Train {
    /// The file that `--resume` means.
    fn resumed_path(&self) -> Option<PathBuf> {
        let given = self.resume.as_ref()?.as_ref().unwrap_or(&self.output);
        Some(if given.is_file() { given.clone() } else { given.join(CHECKPOINT) })
    }

    pub(super) fn checkpoint(&self) -> Result<Option<Checkpoint>> {
        let Some(path) = self.resumed_path() else { return Ok(None) };
        if !path.exists() {
            return Err(Error::io(
                &path,
                "there is no checkpoint to resume; start without --resume",
            ));
        }
        let checkpoint = Checkpoint::open(&path)?;
        let (done, steps) = (checkpoint.losses().len(), self.steps);
        if done > steps as usize {
            return Err(Error::io(
                &path,
                format!("is at step {done}, past --steps {steps}, which counts from the start"),
            ));
        }
        Ok(Some(checkpoint))
    }

    /// Finds a path that would fail, or lose something, before the work starts.
    pub(super) fn check_paths(&self) -> Result<()> {
        self.data.metadata().map_err(|error| Error::io(&self.data, error.kind()))?;
        if self.output.exists() && !self.output.is_dir() {
            return Err(Error::io(&self.output, "is a file; give a folder"));
        }
        for (flag, path) in [
            ("--stats", self.stats.as_deref()),
            ("--receipt", self.receipt.as_deref()),
            ("--trace", self.meter.trace_path()),
        ] {
            let Some(path) = path else { continue };

            if is_same(path, &self.data) {
                return Err(Error::io(
                    path,
                    format!("is the training data; give {flag} another file"),
                ));
            } else if is_model_file(path) || path.ends_with(CHECKPOINT) {
                return Err(Error::io(
                    path,
                    format!("has the name of a model's file; give {flag} another"),
                ));
            }
        }
        expect_distinct(&[
            ("--model", Some(&self.model.source.model)),
            ("--resume", self.resumed_path().as_deref()),
            ("--stats", self.stats.as_deref()),
            ("--receipt", self.receipt.as_deref()),
            ("--trace", self.meter.trace_path()),
        ])?;
        if self.receipt.is_some() && is_same(&self.model.source.model, &self.output) {
            return Err(Error::io(
                &self.output,
                "holds the model that verifying the receipt needs; choose another folder",
            ));
        }
        let own = self.output.join(CHECKPOINT);
        if self.overwrite || self.resumed_path().is_some_and(|path| is_same(&path, &own)) {
            return Ok(());
        }
        if own.exists() {
            return Err(Error::io(
                &self.output,
                "holds a checkpoint; go on from it with a plain --resume, or replace it with --overwrite",
            ));
        }
        let mut entries = std::fs::read_dir(&self.output).into_iter().flatten().flatten();
        match entries.find(|entry| is_model_file(&entry.path())) {
            Some(entry) => Err(Error::io(
                &entry.path(),
                "is in the way; choose another folder, or use --overwrite",
            )),
            None => Ok(()),
        }
    }

    /// Creates the output folder, shows that it can be written, and keeps a second run out of it.
    pub(super) fn claim_output(&self) -> Result<(Option<File>, NewFolder)> {
        let created = NewFolder::create(&self.output)?;
        isobit_files::expect_writable(&self.output.join(CHECKPOINT))?;
        // Not every system can open a folder, or lock one.
        let folder = File::open(&self.output).ok();
        match folder.as_ref().map(File::try_lock) {
            Some(Err(std::fs::TryLockError::WouldBlock)) => {
                Err(Error::io(&self.output, "another run is writing here"))
            }
            _ => Ok((folder, created)),
        }
    }
}
