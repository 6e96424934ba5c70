//! The `--stats` log: one JSON object for each step.
//!
//! The log must agree with the checkpoint however a run ends. Until a run's first checkpoint, one of two hidden files
//! beside the log sees to that:
//!
//! | File | Means |
//! |---|---|
//! | `.NAME.unsaved` | No checkpoint has any of the log's steps, so the next run may replace them |
//! | `.NAME.next` | The log belongs to a checkpoint that is being overwritten, and these lines will replace it |

use std::fs::{File, TryLockError};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use isobit::internal::files::output::OutputFile;
use isobit::internal::files::{Transaction, is_stream};
use isobit::train::{GroupStatistics, StepReport};
use isobit::{Error, Result};
use serde_json::{Map, json};

use super::logged::Logged;
use crate::output;

const UNSAVED: &str = "unsaved";
const NEXT: &str = "next";

/// What becomes of a file that is not this run's log.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Replace {
    Never,
    Now,
    /// It stays as long as the checkpoint that is being overwritten does.
    AtCheckpoint,
}

enum State {
    /// A pipe or a device, which is only written to.
    Stream,
    /// The lines go to the log, which has the `unsaved` file beside it.
    Unsaved,
    /// The lines go to the `next` file. The old log is held open, which keeps it locked.
    Next {
        _old: File,
    },
    Saved,
}

pub(super) struct StatsLog {
    path: PathBuf,
    file: File,
    state: State,
}

impl StatsLog {
    /// Keeps the lines of the steps with these `losses`. Those after them are about to be computed again.
    pub(super) fn open(path: &Path, losses: &[f32], replace: Replace) -> Result<Self> {
        let path = OutputFile::new(path)?.path().to_path_buf();
        let failed = |error: io::Error| Error::file(&path, error);
        if is_stream(&path) {
            let file = File::options().append(true).open(&path).map_err(failed)?;
            return Ok(Self { path, file, state: State::Stream });
        }
        let mut file = open_locked(&path)?;
        if let Some(recovered) = recover_next(&path, losses)? {
            file = recovered;
        }
        let unsaved = beside(&path, UNSAVED);
        let (kept, is_in_use) = match Logged::read(&file, losses).map_err(failed)? {
            Logged::ThisRun { len, .. } => (len, true),
            Logged::Nothing => (0, false),
            Logged::AnotherRun if unsaved.exists() => (0, false),
            _ if replace != Replace::Never => (0, true),
            _ => {
                return Err(Error::io(
                    &path,
                    "is not empty, and is not the log of a run that is being resumed; give --stats another file, or use --overwrite",
                ));
            }
        };
        if is_in_use && replace == Replace::AtCheckpoint {
            return Self::open_next(path, file, kept);
        }
        if is_in_use && kept == 0 {
            // Emptying the file in place would also empty any other name that it has.
            isobit::internal::files::write(&path, |_| Ok(()))?;
            file = open_locked(&path)?;
        }
        file.set_len(kept).map_err(failed)?;
        file.seek(SeekFrom::End(0)).map_err(failed)?;
        if kept > 0 {
            isobit::internal::files::remove(&unsaved)?;
            return Ok(Self { path, file, state: State::Saved });
        }
        isobit::internal::files::write(&unsaved, |_| Ok(()))?;
        Ok(Self { path, file, state: State::Unsaved })
    }

    /// Starts the `next` file with the first `kept` bytes of the log.
    fn open_next(path: PathBuf, mut old: File, kept: u64) -> Result<Self> {
        let next = beside(&path, NEXT);
        let failed = |error: io::Error| Error::file(&next, error);
        isobit::internal::files::remove_if_cancelled(&next);
        let mut file = open_locked(&next)?;
        // A private log stays private. Some file systems have no permissions to keep.
        let _ = old.metadata().and_then(|found| file.set_permissions(found.permissions()));
        old.rewind().map_err(failed)?;
        io::copy(&mut (&old).take(kept), &mut file).map_err(failed)?;
        output::note(format_args!(
            "note: until the first checkpoint, {} stays as it is and new lines go to {}",
            path.display(),
            next.display()
        ));
        Ok(Self { path, file, state: State::Next { _old: old } })
    }

    /// Adds what makes this the log of the checkpoint that is among `drafts`.
    pub(super) fn settle(&mut self, transaction: &mut Transaction) -> Result<()> {
        match self.state {
            State::Stream => return Ok(()),
            State::Next { .. } => transaction.rename(&beside(&self.path, NEXT), &self.path),
            State::Unsaved | State::Saved => {}
        }
        transaction.remove(&beside(&self.path, UNSAVED));
        self.state = State::Saved;
        self.file.sync_data().map_err(|error| Error::file(&self.path, error))
    }

    /// Keeps the next run from replacing the log of one that diverged, since it shows why.
    pub(super) fn keep(&self) {
        if matches!(self.state, State::Unsaved) {
            // The divergence is the error to report.
            let _ = std::fs::remove_file(beside(&self.path, UNSAVED));
        }
    }

    pub(super) fn write(&mut self, report: &StepReport) -> Result<()> {
        let group = |found: &GroupStatistics| {
            let values = json!({
                "weights_p99": found.weights_p99,
                "first_moment_p99": found.moments_p99.first(),
                "second_moment_p99": found.moments_p99.get(1),
                "alignment": found.alignment,
                "l1_rate": found.l1_rate,
            });
            (found.group.clone(), values)
        };
        let line = json!({
            "step": report.step,
            "loss": report.loss,
            "rate": report.rate,
            "gradient_norm": report.gradient_norm,
            "clip_limit": report.clip_limit,
            "groups": report.statistics.iter().map(group).collect::<Map<_, _>>(),
        });
        let whole = self.file.metadata();
        self.file.write_all(format!("{line}\n").as_bytes()).map_err(|error| {
            // A full disk may have taken part of the line.
            let _ = whole.and_then(|before| self.file.set_len(before.len()));
            Error::file(&self.path, error)
        })
    }
}

fn beside(log: &Path, suffix: &str) -> PathBuf {
    // A name that is near the system's limit must leave room for the rest.
    let name = log.file_name().unwrap_or_default().to_string_lossy();
    log.with_file_name(format!(".{}.{suffix}", &name[..name.floor_char_boundary(240)]))
}

fn open_locked(path: &Path) -> Result<File> {
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path);
    let file = file.map_err(|error| Error::file(path, error))?;
    // On Windows a lock would also bar those who only read the log.
    if cfg!(unix) && matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
        return Err(Error::io(path, "another run is writing this log; give --stats another file"));
    }
    Ok(file)
}

/// Clears away a `next` file that an earlier run left. If that run was killed just after its first checkpoint took its
/// place, the file is that checkpoint's log, so it is renamed to `log` and returned.
fn recover_next(log: &Path, losses: &[f32]) -> Result<Option<File>> {
    let next = beside(log, NEXT);
    let failed = |error: io::Error| Error::file(&next, error);
    if next.is_file() {
        let mut file = open_locked(&next)?;
        let logged = Logged::read(&file, losses).map_err(failed)?;
        if matches!(logged, Logged::ThisRun { step, .. } if step == losses.len()) {
            std::fs::rename(&next, log).map_err(failed)?;
            file.rewind().map_err(failed)?;
            return Ok(Some(file));
        }
    }
    isobit::internal::files::remove(&next)?;
    Ok(None)
}
