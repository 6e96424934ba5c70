//! Checking the files that a run reads and writes, so that it fails before the work starts and loses no file.

use std::path::{Path, PathBuf};

use isobit_core::{Error, Result};
use isobit_formats::FolderLock;
use isobit_formats::folder::{CHECKPOINT, checkpoint_at};
use isobit_formats::output::{
    OutputFile, expect_distinct, expect_no_model, is_model_file, is_same, link_chain,
};

use super::RunOptions;
use crate::Checkpoint;

impl RunOptions {
    /// The file that the run writes its checkpoints to.
    pub(super) fn checkpoint_path(&self) -> PathBuf {
        self.output.join(CHECKPOINT)
    }

    /// The checkpoint file that the run resumes from.
    fn resumed_path(&self) -> Option<PathBuf> {
        self.resume.as_deref().map(checkpoint_at)
    }

    /// Whether the run goes on from the checkpoint in its own output folder.
    fn resumes_in_place(&self) -> bool {
        self.resumed_path().is_some_and(|path| is_same(&path, &self.checkpoint_path()))
    }

    /// Whether the output folder holds the checkpoint of another run.
    pub(super) fn finds_another_run(&self) -> bool {
        self.checkpoint_path().exists() && !self.resumes_in_place()
    }

    /// Creates the output folder, keeps a second run out of it, and checks that it can be written.
    pub(super) fn lock_output(&self) -> Result<FolderLock> {
        let lock = FolderLock::take(&self.output)?;
        isobit_formats::expect_writable(&self.checkpoint_path())?;
        Ok(lock)
    }

    /// Refuses a path that would fail, or lose something. The output folder must be locked first.
    pub(super) fn check_paths(&self) -> Result<()> {
        for path in [&self.data].into_iter().chain(&self.validation) {
            path.metadata().map_err(|error| Error::file(path, error))?;
        }
        if !self.is_first_worker() {
            return Ok(());
        }
        self.check_output_files()?;
        self.check_output_folder()
    }

    /// Checks the log, the receipt and the timeline against the inputs and against each other.
    fn check_output_files(&self) -> Result<()> {
        let outputs = [
            ("--stats", self.stats.as_deref()),
            ("--receipt", self.receipt.as_ref().map(|receipt| receipt.path.as_path())),
            ("--trace", self.trace.as_deref()),
        ];
        for (flag, path) in outputs {
            if let Some(path) = path {
                self.expect_neither_data_nor_model(path, flag)?;
            }
        }
        let resumed = self.resumed_path();
        let inputs = [
            ("--model", self.model_name()),
            ("--lora-adapter", self.model_options.adapter_folder()),
            ("--validation", self.validation.as_deref()),
            ("--resume", resumed.as_deref()),
        ];
        expect_distinct(&[&inputs[..], &outputs[..]].concat())?;

        if let Some(path) = &self.stats {
            OutputFile::new(path)?;
        }
        if let Some(receipt) = &self.receipt {
            (receipt.check)(&receipt.path)?;
        }
        if let Some(path) = &self.trace {
            OutputFile::new(path)?;
        }
        Ok(())
    }

    fn expect_neither_data_nor_model(&self, path: &Path, flag: &str) -> Result<()> {
        if is_same(path, &self.data) {
            return Err(Error::io(path, format!("is the training data; give {flag} another file")));
        }
        if link_chain(path).any(|link| is_model_file(&link)) {
            let problem = format!("has the name of a model's file; give {flag} another");
            return Err(Error::io(path, problem));
        }
        Ok(())
    }

    /// Checks that the run may replace whatever model or checkpoint the output folder holds.
    fn check_output_folder(&self) -> Result<()> {
        let mut models = self.model_name().into_iter().chain(self.model_options.adapter_folder());
        let holds_model = models.any(|model| is_same(model, &self.output));
        if holds_model && self.receipt.is_some() {
            return Err(Error::io(
                &self.output,
                "holds the model that verifying the receipt needs; choose another folder",
            ));
        }
        if self.overwrite || self.resumes_in_place() {
            return Ok(());
        }
        if self.finds_another_run() {
            return Err(Error::already_exists(
                &self.output,
                "holds a checkpoint; go on from it with a plain --resume, or replace it with --overwrite",
            ));
        }
        expect_no_model(&self.output)
    }

    /// Opens the checkpoint to resume from, if the run resumes.
    pub(super) fn open_checkpoint(&self) -> Result<Option<Checkpoint>> {
        let Some((given, path)) = self.resume.as_ref().zip(self.resumed_path()) else {
            return Ok(None);
        };
        if !path.exists() {
            let problem = if self.is_first_worker() {
                "there is no checkpoint to resume; start without --resume"
            } else {
                "there is no checkpoint to resume; every worker needs the first one's, shared or copied"
            };
            return Err(Error::not_found(&path, problem));
        }
        let checkpoint = Checkpoint::open(given)?;
        Ok(Some(match &self.model {
            Some(name) => checkpoint.base_model(name),
            None => checkpoint,
        }))
    }
}
