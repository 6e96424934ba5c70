//! The time between the start of a run that overwrites another, and its first checkpoint.
//!
//! The folder then still holds the earlier run, which is worth keeping but must not pass for the new one. A marker
//! file says so to any run that later resumes from the folder. The first checkpoint's transaction removes the marker.

use std::path::{Path, PathBuf};

use isobit_core::{Error, Result};

const MARKER_TEXT: &str =
    "A run with --overwrite began here, and has not replaced the earlier run's checkpoint yet.\n";

pub(super) fn marker_path(folder: &Path) -> PathBuf {
    folder.join(".overwrite.isobit")
}

/// An error if the checkpoint in a folder may not belong to the last run that began there.
pub(crate) fn expect_no_overwrite_pending(folder: &Path, checkpoint: &Path) -> Result<()> {
    if !marker_path(folder).exists() {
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

/// The marker of a run that is still opening. If the run is refused, dropping this calls the overwrite off.
pub(super) struct OverwriteMarker {
    /// `None` if the marker must stay: an earlier run left it, or this run has opened.
    remove_on_drop: Option<PathBuf>,
}

impl OverwriteMarker {
    pub(super) fn create(folder: &Path) -> Result<Self> {
        let path = marker_path(folder);
        if path.exists() {
            return Ok(Self { remove_on_drop: None });
        }
        // Ctrl-C is a person calling the overwrite off. After any other signal, a script may restart with `--resume`.
        isobit_formats::remove_if_cancelled(&path);
        isobit_formats::write(&path, |file| file.write_all(MARKER_TEXT.as_bytes()))?;
        Ok(Self { remove_on_drop: Some(path) })
    }

    /// Leaves the marker for the run's first checkpoint to remove.
    pub(super) fn keep(mut self) {
        self.remove_on_drop = None;
    }
}

impl Drop for OverwriteMarker {
    fn drop(&mut self) {
        if let Some(path) = &self.remove_on_drop {
            // A marker that stays only makes a resumed run ask which checkpoint is meant.
            let _ = std::fs::remove_file(path);
        }
    }
}
