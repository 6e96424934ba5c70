//! Writing to the terminal and to files.

use std::fmt::Display;
use std::io::{BufWriter, Write};
use std::path::Path;

use isobit::{Error, Result};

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

/// Whether a path is a device or a pipe, such as `/dev/null`.
pub(crate) fn is_stream(path: &Path) -> bool {
    path.exists() && !path.is_file()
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
            return Err(Error::io(
                path,
                format_args!("is given to both {other} and {flag}; use two files"),
            ));
        }
    }
    Ok(())
}

/// A file that appears whole or not at all. Naming it early finds a bad path before the work is done.
pub(crate) struct Draft<'a>(&'a Path);

impl<'a> Draft<'a> {
    pub(crate) fn new(path: &'a Path) -> Result<Self> {
        if path.is_dir() {
            return Err(Error::io(path, "is a folder; give a file name"));
        }
        // The trial file is removed at once, so that an interrupted run leaves nothing behind.
        let draft = Self(path);
        draft.temporary().map_err(|error| match error.kind() {
            std::io::ErrorKind::NotFound => Error::io(path, "its folder does not exist"),
            kind => Error::io(path, kind),
        })?;
        Ok(draft)
    }

    /// A new file beside the path. A device or a pipe cannot be replaced, so it gets none.
    fn temporary(&self) -> std::io::Result<Option<tempfile::NamedTempFile>> {
        if is_stream(self.0) {
            return Ok(None);
        }
        let target = self.target();
        let folder = target
            .parent()
            .filter(|folder| !folder.as_os_str().is_empty())
            .unwrap_or(Path::new("."));
        tempfile::Builder::new().make_in(folder, |path| std::fs::File::create_new(path)).map(Some)
    }

    /// Writing through a link replaces what it points to, not the link.
    fn target(&self) -> std::path::PathBuf {
        self.0.canonicalize().unwrap_or_else(|_| self.0.into())
    }

    pub(crate) fn finish(
        self,
        contents: impl FnOnce(&mut dyn Write) -> std::io::Result<()>,
    ) -> Result<()> {
        let fill = |file: &std::fs::File| {
            let mut writer = BufWriter::new(file);
            contents(&mut writer).and_then(|()| writer.flush())
        };
        let written = self.temporary().and_then(|temporary| match temporary {
            Some(temporary) => fill(temporary.as_file())
                .and_then(|()| Ok(temporary.persist(self.target()).map(drop)?)),
            None => fill(&std::fs::File::create(self.0)?),
        });
        written.map_err(|error| Error::io(self.0, error))
    }
}
