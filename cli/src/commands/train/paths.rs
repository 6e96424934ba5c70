//! The files that a run reads and writes, and keeping it from losing any.

use std::path::PathBuf;

use isobit::internal::files::FolderLock;
use isobit::internal::files::folder::CHECKPOINT;
use isobit::internal::files::output::is_model_file;
use isobit::internal::files::output::{
    OutputFile, expect_distinct, is_same, link_chain, model_files_in,
};
use isobit::models::Receipt;
use isobit::train::Checkpoint;
use isobit::{Error, Result};

use super::{Train, overwrite};

impl Train {
    /// The file or the folder that `--resume` names.
    fn resumed(&self) -> Option<&PathBuf> {
        Some(self.resume.as_ref()?.as_ref().unwrap_or(&self.output))
    }

    /// The file that `--resume` means.
    fn resumed_path(&self) -> Option<PathBuf> {
        let given = self.resumed()?;
        Some(if given.is_file() { given.clone() } else { given.join(CHECKPOINT) })
    }

    /// Whether the run goes on from the checkpoint in its output folder.
    pub(super) fn resumes_in_place(&self) -> bool {
        self.resumed_path().is_some_and(|path| is_same(&path, &self.output.join(CHECKPOINT)))
    }

    /// Whether the output folder holds the checkpoint of another run.
    pub(super) fn finds_another_run(&self) -> bool {
        self.output.join(CHECKPOINT).exists() && !self.resumes_in_place()
    }

    pub(super) fn checkpoint(&self) -> Result<Option<Checkpoint>> {
        let Some(path) = self.resumed_path() else { return Ok(None) };
        if !path.exists() {
            return Err(Error::io(
                &path,
                "there is no checkpoint to resume; start without --resume",
            ));
        }
        if let Some(folder) = self.resumed().filter(|given| given.is_dir()) {
            overwrite::expect_settled(folder, &path)?;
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

    /// Finds a path that would fail, or lose something, before the work starts. The output must be claimed first.
    pub(super) fn check_paths(&self) -> Result<()> {
        self.data.metadata().map_err(|error| Error::file(&self.data, error))?;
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
            } else if link_chain(path).any(|link| is_model_file(&link)) {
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
        self.stats.as_deref().map(OutputFile::new).transpose()?;
        self.receipt.as_deref().map(Receipt::output_file).transpose()?;
        self.meter.trace_path().map(OutputFile::new).transpose()?;
        if self.receipt.is_some() && is_same(&self.model.source.model, &self.output) {
            return Err(Error::io(
                &self.output,
                "holds the model that verifying the receipt needs; choose another folder",
            ));
        }
        let adapter = self.output.join("adapter_config.json");
        if adapter.exists() {
            return Err(Error::io(
                &adapter,
                "would be taken for the tuned model's adapter; choose another folder",
            ));
        }
        if self.overwrite || self.resumes_in_place() {
            return Ok(());
        }
        if self.finds_another_run() {
            return Err(Error::io(
                &self.output,
                "holds a checkpoint; go on from it with a plain --resume, or replace it with --overwrite",
            ));
        }
        match model_files_in(&self.output).next() {
            Some(path) => {
                Err(Error::io(&path, "is in the way; choose another folder, or use --overwrite"))
            }
            None => Ok(()),
        }
    }

    /// Creates the output folder, shows that it can be written, and keeps a second run out of it.
    pub(super) fn claim_output(&self) -> Result<FolderLock> {
        let lock = FolderLock::take(&self.output)?;
        isobit::internal::files::expect_writable(&self.output.join(CHECKPOINT))?;
        Ok(lock)
    }
}
