//! The `--stats` log: one JSON object for each step.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use isobit::train::{GroupStatistics, StepReport};
use isobit::{Error, Result};
use serde_json::{Map, Value, json};

use crate::output::is_stream;

pub(super) struct StatsLog<'a> {
    path: &'a Path,
    file: File,
}

impl<'a> StatsLog<'a> {
    /// Keeps the lines of the first `done` steps. Those after them are about to be computed again.
    pub(super) fn open(path: &'a Path, done: usize) -> Result<Self> {
        let failed = |error: std::io::Error| Error::io(path, error.kind());
        let file = File::options().create(true).append(true).open(path).map_err(failed)?;
        if !is_stream(path) {
            let bytes = std::fs::read(path).map_err(failed)?;
            let step = |line: &[u8]| {
                let line: Value = serde_json::from_slice(line).ok()?;
                line["step"].as_u64().filter(|_| line["groups"].is_object())
            };
            let lines = bytes.split_inclusive(|&byte| byte == b'\n');
            if lines.clone().next().is_some_and(|first| step(first).is_none()) {
                return Err(Error::io(
                    path,
                    "holds something other than statistics; give --stats another file",
                ));
            }
            let is_kept = |line: &&[u8]| {
                line.ends_with(b"\n") && step(line).is_some_and(|step| step <= done as u64)
            };
            file.set_len(lines.take_while(is_kept).map(|line| line.len() as u64).sum())
                .map_err(failed)?;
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
        self.file
            .write_all(format!("{line}\n").as_bytes())
            .map_err(|error| Error::io(self.path, error))
    }
}
