//! Writing to the terminal and to files.

use std::fmt::Display;
use std::io::Write;
use std::path::{Path, PathBuf};

use isobit::{Error, Result};
use isobit_files::is_stream;

/// Writes a result to stdout at once. Gives false if the reader has gone, as after `| head`.
pub(crate) fn print(text: impl Display) -> Result<bool> {
    let mut stdout = std::io::stdout().lock();
    match write!(stdout, "{text}").and_then(|()| stdout.flush()) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(Error::io(Path::new("stdout"), error)),
    }
}

pub(crate) fn print_line(text: impl Display) -> Result<()> {
    print(format_args!("{text}\n")).map(drop)
}

/// Writes a line to stderr. If that fails there is nowhere left to say so.
pub(crate) fn note(text: impl Display) {
    // Messages quote files, whose control characters must not reach a terminal.
    let text = text.to_string().replace(|c: char| c.is_control() && c != '\n', "\u{fffd}");
    let _ = writeln!(std::io::stderr(), "{text}");
}

/// An error if two options name one file, which need not exist yet.
pub(crate) fn expect_distinct(options: &[(&str, Option<&Path>)]) -> Result<()> {
    let resolve = |path: &Path| {
        let beside = || {
            Some(
                std::path::absolute(path)
                    .ok()?
                    .parent()?
                    .canonicalize()
                    .ok()?
                    .join(path.file_name()?),
            )
        };
        path.canonicalize().ok().or_else(beside).unwrap_or_else(|| path.into())
    };
    let mut seen = std::collections::HashMap::new();
    for (flag, path) in options
        .iter()
        .filter_map(|&(flag, path)| Some((flag, path.filter(|path| !is_stream(path))?)))
    {
        if let Some(other) = seen.insert(resolve(path), flag) {
            let users = if other == flag {
                "for two outputs".into()
            } else {
                format!("to both {other} and {flag}")
            };
            return Err(Error::io(path, format_args!("is given {users}; use two files")));
        }
    }
    Ok(())
}

/// A file that the user named. Naming it early finds a bad path before the work is done.
pub(crate) struct OutputFile(PathBuf);

impl OutputFile {
    pub(crate) fn new(path: &Path) -> Result<Self> {
        // Writing through a link replaces what it points to, not the link.
        let is_link = path.is_symlink() && !is_stream(path);
        let path = is_link.then(|| path.canonicalize().ok()).flatten().unwrap_or(path.into());
        isobit_files::expect_writable(&path).map(|()| Self(path))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    /// Writes it whole or not at all.
    pub(crate) fn write_text(&self, text: &str) -> Result<()> {
        isobit_files::write(&self.0, |file| file.write_all(text.as_bytes()))
    }
}
