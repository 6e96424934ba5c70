//! Finding out whose lines an existing statistics log holds, by comparing its losses with the checkpoint's.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};

use serde::Deserialize;

/// A step's line takes about 1 KB. The file is read a line at a time, so only a line has a limit.
const MAX_LINE_BYTES: u64 = 1 << 20;

#[derive(PartialEq)]
pub(super) enum LogContents {
    Empty,
    /// The first `len` bytes are this run's lines, up to `last_step`. Any further lines are past the checkpoint.
    ThisRun {
        len: u64,
        last_step: usize,
    },
    /// Steps that the checkpoint does not have.
    AnotherRun,
    NotALog,
}

#[derive(Deserialize)]
struct LoggedStep {
    step: usize,
    loss: f64,
}

impl LogContents {
    /// `losses` has the loss of each step that this run has taken.
    pub(super) fn read(file: &File, losses: &[f32]) -> io::Result<Self> {
        let mut reader = BufReader::new(file);
        let mut line = Vec::new();
        let mut contents = Self::Empty;
        let mut len = 0;
        let mut last_step = 0;
        loop {
            line.clear();
            let line_len =
                reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? as u64;
            if line_len == 0 {
                return Ok(contents);
            }
            len += line_len;
            if !line.ends_with(b"\n") {
                // A kill can cut the last line short.
                let is_cut_line = line_len < MAX_LINE_BYTES && line.starts_with(b"{");
                return Ok(if is_cut_line { contents.with_later_step() } else { Self::NotALog });
            }
            let logged = match serde_json::from_slice::<LoggedStep>(&line) {
                Ok(logged) if logged.step > last_step => logged,
                _ => return Ok(Self::NotALog),
            };
            last_step = logged.step;
            contents = match losses.get(logged.step - 1) {
                None => contents.with_later_step(),
                Some(&loss) if loss == logged.loss as f32 && contents != Self::AnotherRun => {
                    Self::ThisRun { len, last_step }
                }
                Some(_) => Self::AnotherRun,
            };
        }
    }

    /// A step past the checkpoint is known to be this run's only if it follows steps that the checkpoint has.
    fn with_later_step(self) -> Self {
        if self == Self::Empty { Self::AnotherRun } else { self }
    }
}
