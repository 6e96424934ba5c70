//! The `--stats` log: one JSON object for each step.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use isobit::train::{GroupStatistics, StepReport};
use isobit::{Error, Result};
use isobit_files::is_stream;
use serde_json::{Map, Value, json};

pub(super) struct StatsLog<'a> {
    path: &'a Path,
    file: File,
}

impl<'a> StatsLog<'a> {
    /// Keeps the lines of the steps with these `losses`. Those after them are about to be computed again.
    pub(super) fn open(path: &'a Path, losses: &[f32], overwrite: bool) -> Result<Self> {
        isobit_files::expect_writable(path)?;
        let failed = |error: std::io::Error| Error::io(path, error.kind());
        let file = File::options().create(true).append(true).open(path).map_err(failed)?;
        if !is_stream(path) {
            let bytes = std::fs::read(path).map_err(failed)?;
            let is_ours = |line: &&[u8]| {
                let entry: Value = serde_json::from_slice(line).unwrap_or_default();
                let loss = entry["step"]
                    .as_u64()
                    .and_then(|step| losses.get((step as usize).checked_sub(1)?));
                line.ends_with(b"\n")
                    && loss.is_some_and(|&loss| {
                        entry["loss"].as_f64().is_some_and(|own| own as f32 == loss)
                    })
            };
            let kept: usize = bytes
                .split_inclusive(|&byte| byte == b'\n')
                .take_while(is_ours)
                .map(<[u8]>::len)
                .sum();
            if kept == 0 && !bytes.is_empty() && !overwrite {
                return Err(Error::io(
                    path,
                    "is not empty, and is not the log of a run that is being resumed; give --stats another file, or use --overwrite",
                ));
            }
            file.set_len(kept as u64).map_err(failed)?;
        }
        Ok(Self { path, file })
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
            Error::io(self.path, error)
        })
    }
}
