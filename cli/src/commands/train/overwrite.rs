//! The time between the start of an `--overwrite` run and its first checkpoint.
//!
//! The folder then still holds the earlier run, which is worth keeping but must not pass for the new one. A marker
//! file says so to a later `--resume`.

use std::path::{Path, PathBuf};

use isobit::{Error, Result};

const MARKER_TEXT: &str =
    "A run with --overwrite began here, and has not replaced the earlier run's checkpoint yet.\n";

pub(super) fn marker(folder: &Path) -> PathBuf {
    folder.join(".overwrite.isobit")
}

/// An error if the checkpoint in a folder may not be that of the last run that began there.
pub(super) fn expect_settled(folder: &Path, checkpoint: &Path) -> Result<()> {
    if !marker(folder).exists() {
        return Ok(());
    }
    Err(Error::io(
        folder,
        format_args!(
            "a run with --overwrite began here, so the checkpoint may be the earlier run's; start again with \
             --overwrite, or go on from that checkpoint with `--resume {}`",
            checkpoint.display()
        ),
    ))
}

/// Removes any marker, for a run that goes on with the folder's checkpoint.
pub(super) fn call_off(folder: &Path) -> Result<()> {
    isobit::internal::files::remove(&marker(folder))
}

/// An overwrite that has been asked for. Dropping it takes that back, since the run was refused before its first step.
pub(super) struct Overwrite {
    /// The marker, unless it must stay.
    undo: Option<PathBuf>,
}

impl Overwrite {
    pub(super) fn begin(folder: &Path) -> Result<Self> {
        let marker = marker(folder);
        if marker.exists() {
            return Ok(Self { undo: None });
        }
        // Ctrl-C is a person calling the overwrite off. After any other signal, a script may restart with `--resume`.
        isobit::internal::files::remove_if_cancelled(&marker);
        isobit::internal::files::write(&marker, |file| file.write_all(MARKER_TEXT.as_bytes()))?;
        Ok(Self { undo: Some(marker) })
    }

    /// Leaves the marker for the run's first checkpoint to remove.
    pub(super) fn confirm(mut self) {
        self.undo = None;
    }
}

impl Drop for Overwrite {
    fn drop(&mut self) {
        if let Some(marker) = &self.undo {
            // A marker that stays only makes `--resume` ask which run is meant.
            let _ = std::fs::remove_file(marker);
        }
    }
}
