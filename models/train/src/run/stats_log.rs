//! The statistics log: one line of JSON for each step.
//!
//! The log must agree with the checkpoint however a run ends. After the first checkpoint that is simple: a resumed run
//! cuts the log back to the checkpoint's step. Until then, one of two hidden files beside the log says whose it is:
//!
//! | File | Means |
//! |---|---|
//! | `.NAME.unsaved` | No checkpoint has any of the log's steps, so the next run may replace them |
//! | `.NAME.next` | The log belongs to a checkpoint that is being overwritten, and these lines will replace it |

use std::fs::{File, TryLockError};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use isobit_core::{Error, Result};
use isobit_formats::output::OutputFile;
use isobit_formats::{Transaction, is_stream};
use serde_json::{Map, Value, json};

use super::log_contents::LogContents;
use crate::StepReport;

const UNSAVED: &str = "unsaved";
const NEXT: &str = "next";

/// When a file that is not this run's log may be replaced.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ReplaceLog {
    Never,
    Now,
    /// The file stays as long as the checkpoint that is being overwritten does.
    AtCheckpoint,
}

enum LogState {
    /// The log is a pipe or a device, which is only written to.
    Stream,
    /// Lines go to the log, which has the `unsaved` file beside it.
    Unsaved,
    /// Lines go to the `next` file. The old log is held open, which keeps it locked.
    Next { _old_log: File },
    /// Lines go to the log, which belongs to this run's checkpoint.
    Saved,
}

pub(super) struct StatsLog {
    path: PathBuf,
    /// Where lines go.
    file: File,
    state: LogState,
}

impl StatsLog {
    /// Opens a log, and keeps the lines of the steps with these `losses`. Later steps are about to be computed again.
    pub(super) fn open(path: &Path, losses: &[f32], replace: ReplaceLog) -> Result<Self> {
        let path = OutputFile::new(path)?.path().to_path_buf();
        let failed = |error: io::Error| Error::file(&path, error);
        if is_stream(&path) {
            let file = File::options().append(true).open(&path).map_err(failed)?;
            return Ok(Self { path, file, state: LogState::Stream });
        }
        let mut file = open_locked(&path)?;
        if let Some(recovered) = recover_next(&path, losses)? {
            file = recovered;
        }

        let kept_len = match LogContents::read(&file, losses).map_err(failed)? {
            LogContents::Empty => return Self::truncate(path, file, 0),
            LogContents::AnotherRun if hidden_sibling(&path, UNSAVED).exists() => {
                return Self::truncate(path, file, 0);
            }
            LogContents::ThisRun { len, .. } => len,
            LogContents::AnotherRun | LogContents::NotALog if replace != ReplaceLog::Never => 0,
            LogContents::AnotherRun | LogContents::NotALog => {
                return Err(Error::io(
                    &path,
                    "is not empty, and is not the log of a run that is being resumed; give --stats another file, or \
                     use --overwrite",
                ));
            }
        };
        if replace == ReplaceLog::AtCheckpoint {
            return Self::start_next(path, file, kept_len);
        }
        if kept_len == 0 {
            // Emptying the file in place would also empty any hard link to it.
            write_empty(&path)?;
            file = open_locked(&path)?;
        }
        Self::truncate(path, file, kept_len)
    }

    /// Goes on in the log itself, after its first `kept_len` bytes.
    fn truncate(path: PathBuf, mut file: File, kept_len: u64) -> Result<Self> {
        let failed = |error: io::Error| Error::file(&path, error);
        file.set_len(kept_len).map_err(failed)?;
        file.seek(SeekFrom::End(0)).map_err(failed)?;
        let unsaved = hidden_sibling(&path, UNSAVED);
        if kept_len > 0 {
            isobit_formats::remove(&unsaved)?;
            return Ok(Self { path, file, state: LogState::Saved });
        }
        write_empty(&unsaved)?;
        Ok(Self { path, file, state: LogState::Unsaved })
    }

    /// Goes on in the `next` file, which starts as a copy of the log's first `kept_len` bytes.
    fn start_next(path: PathBuf, mut old_log: File, kept_len: u64) -> Result<Self> {
        let next = hidden_sibling(&path, NEXT);
        let failed = |error: io::Error| Error::file(&next, error);
        isobit_formats::remove_if_cancelled(&next);
        let mut file = open_locked(&next)?;
        if let Ok(metadata) = old_log.metadata() {
            // A private log stays private. Some file systems have no permissions to keep.
            let _ = file.set_permissions(metadata.permissions());
        }
        old_log.rewind().map_err(failed)?;
        io::copy(&mut (&old_log).take(kept_len), &mut file).map_err(failed)?;
        Ok(Self { path, file, state: LogState::Next { _old_log: old_log } })
    }

    /// A sentence for the user, if lines are not going to the file that they named.
    pub(super) fn note(&self) -> Option<String> {
        let LogState::Next { .. } = self.state else { return None };
        Some(format!(
            "until the first checkpoint, {} stays as it is and new lines go to {}",
            self.path.display(),
            hidden_sibling(&self.path, NEXT).display()
        ))
    }

    /// Syncs the lines so far, and stages the changes that make them the log of the transaction's checkpoint.
    pub(super) fn stage_with_checkpoint(&self, transaction: &mut Transaction) -> Result<()> {
        match self.state {
            LogState::Stream => return Ok(()),
            LogState::Next { .. } => {
                transaction.rename(&hidden_sibling(&self.path, NEXT), &self.path);
            }
            LogState::Unsaved | LogState::Saved => {}
        }
        transaction.remove(&hidden_sibling(&self.path, UNSAVED));
        self.file.sync_data().map_err(|error| Error::file(&self.path, error))
    }

    /// Records that the transaction with the checkpoint has been committed.
    pub(super) fn mark_saved(&mut self) {
        if !matches!(self.state, LogState::Stream) {
            self.state = LogState::Saved;
        }
    }

    /// Keeps the next run from replacing this log, though no checkpoint has its steps.
    pub(super) fn keep(&self) {
        if let LogState::Unsaved = self.state {
            // The caller has a more useful error to report.
            let _ = std::fs::remove_file(hidden_sibling(&self.path, UNSAVED));
        }
    }

    /// Writes a step's line, whole or not at all.
    pub(super) fn append(
        &mut self,
        report: &StepReport,
        validation_loss: Option<f32>,
    ) -> Result<()> {
        let mut json = step_json(report);
        if let Some(loss) = validation_loss {
            json["validation_loss"] = loss.into();
        }
        let line = format!("{json}\n");
        let before = self.file.metadata();
        if let Err(error) = self.file.write_all(line.as_bytes()) {
            // A full disk may have taken part of the line.
            if let Ok(before) = before {
                let _ = self.file.set_len(before.len());
            }
            return Err(Error::file(&self.path, error));
        }
        Ok(())
    }
}

fn step_json(report: &StepReport) -> Value {
    let mut groups = Map::new();
    for statistics in &report.statistics {
        let values = json!({
            "weights_p99": statistics.weights_p99,
            "first_moment_p99": statistics.moments_p99.first(),
            "second_moment_p99": statistics.moments_p99.get(1),
            "alignment": statistics.alignment,
            "l1_rate": statistics.l1_rate,
        });
        groups.insert(statistics.group.clone(), values);
    }
    json!({
        "step": report.step,
        "loss": report.loss,
        "rate": report.rate,
        "gradient_norm": report.gradient_norm,
        "clip_limit": report.clip_limit,
        "groups": groups,
    })
}

/// `.NAME.SUFFIX`, in the log's folder.
fn hidden_sibling(log: &Path, suffix: &str) -> PathBuf {
    // A name that is near the system's limit of 255 bytes must leave room for the rest.
    const MAX_NAME_BYTES: usize = 240;
    let name = log.file_name().unwrap_or_default().to_string_lossy();
    let name = &name[..name.floor_char_boundary(MAX_NAME_BYTES)];
    log.with_file_name(format!(".{name}.{suffix}"))
}

/// Puts a new, empty file at a path.
fn write_empty(path: &Path) -> Result<()> {
    isobit_formats::write(path, |_| Ok(()))
}

fn open_locked(path: &Path) -> Result<File> {
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path);
    let file = file.map_err(|error| Error::file(path, error))?;
    // On Windows a lock would also bar those who only read the log.
    if cfg!(unix) && matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
        let problem = "another run is writing this log; give --stats another file";
        return Err(Error::in_use(path, problem));
    }
    Ok(file)
}

/// Clears away a `next` file that an earlier run left.
///
/// If that run was killed just after its first checkpoint took its place, the file is that checkpoint's log. It is
/// then renamed to `log`, and returned.
fn recover_next(log: &Path, losses: &[f32]) -> Result<Option<File>> {
    let next = hidden_sibling(log, NEXT);
    let failed = |error: io::Error| Error::file(&next, error);
    if next.is_file() {
        let mut file = open_locked(&next)?;
        let contents = LogContents::read(&file, losses).map_err(failed)?;
        if matches!(contents, LogContents::ThisRun { last_step, .. } if last_step == losses.len()) {
            std::fs::rename(&next, log).map_err(failed)?;
            file.rewind().map_err(failed)?;
            return Ok(Some(file));
        }
    }
    isobit_formats::remove(&next)?;
    Ok(None)
}
