//! Finding out whose lines an existing `--stats` file holds.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};

/// A step's line takes about 1 KB. The file is read a line at a time, so its length has no limit.
const MAX_LINE: u64 = 1 << 20;

#[derive(PartialEq)]
pub(super) enum Logged {
    Nothing,
    /// The first `len` bytes are the lines of this run's steps, up to `step`. Any others are of later steps.
    ThisRun {
        len: u64,
        step: usize,
    },
    /// Steps that the checkpoint does not have.
    AnotherRun,
    NotALog,
}

#[derive(serde::Deserialize)]
struct Line {
    step: usize,
    loss: f64,
}

impl Logged {
    /// `losses` are those of the steps that the run has taken.
    pub(super) fn read(file: &File, losses: &[f32]) -> io::Result<Self> {
        let mut reader = BufReader::new(file);
        let mut text = Vec::new();
        let mut found = Self::Nothing;
        let mut len = 0;
        let mut last_step = 0;
        loop {
            text.clear();
            let count = reader.by_ref().take(MAX_LINE).read_until(b'\n', &mut text)? as u64;
            if count == 0 {
                return Ok(found);
            }
            len += count;
            if !text.ends_with(b"\n") {
                // A kill can cut the last line short.
                let is_cut_line = count < MAX_LINE && text.starts_with(b"{");
                return Ok(if is_cut_line { found.with_later_step() } else { Self::NotALog });
            }
            let Line { step, loss } = match serde_json::from_slice::<Line>(&text) {
                Ok(line) if line.step > last_step => line,
                _ => return Ok(Self::NotALog),
            };
            last_step = step;
            found = match losses.get(step - 1) {
                None => found.with_later_step(),
                Some(&own) if own == loss as f32 && found != Self::AnotherRun => {
                    Self::ThisRun { len, step }
                }
                Some(_) => Self::AnotherRun,
            };
        }
    }

    /// Later steps are known to be this run's only if they follow some that the checkpoint has.
    fn with_later_step(self) -> Self {
        if self == Self::Nothing { Self::AnotherRun } else { self }
    }
}
