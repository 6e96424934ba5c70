//! The one error type.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

/// A result with isobit's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A shape, value, option or file is wrong.
    Invalid,
    /// The request makes sense, but isobit or the device does not implement it.
    Unsupported,
    /// The device does not exist on this machine.
    Unavailable,
    /// A file or a download failed.
    Io,
    /// The device failed or ran out of memory.
    Device,
    /// A training step's loss or gradients were not finite.
    Diverged,
}

/// A particular failure that a program can act on. It refines an [`ErrorKind`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// A sequence has more tokens than the model's context holds.
    #[non_exhaustive]
    ContextTooLong {
        /// The length of the sequence.
        tokens: usize,
        /// The length of the context.
        context: usize,
    },
    /// An index, such as a token id, lies outside what it indexes.
    #[non_exhaustive]
    IndexOutOfRange {
        /// The index that was given.
        index: i64,
    },
    /// A file or a folder does not exist.
    #[non_exhaustive]
    FileNotFound {
        /// Where it was looked for.
        path: PathBuf,
    },
    /// A file is damaged, cut off, too large or of the wrong format, or lacks what was asked of it.
    #[non_exhaustive]
    BadFile {
        /// The file.
        path: PathBuf,
    },
    /// Another process has locked a file or a folder.
    #[non_exhaustive]
    InUse {
        /// What is locked.
        path: PathBuf,
    },
    /// Writing would replace something, such as an earlier training run, and that was not asked for.
    #[non_exhaustive]
    AlreadyExists {
        /// What is in the way.
        path: PathBuf,
    },
    /// The model, the data or a setting is not that of the checkpoint that is being resumed.
    CheckpointMismatch,
    /// The model that was to be loaded as a language model is a text encoder.
    TextEncoder,
    /// The host or the device could not allocate memory. A smaller job may succeed.
    OutOfMemory,
    /// The device can do no more work. Its programs and state are gone.
    DeviceLost,
    /// The device or a plug-in's kernel was checked before use, and gave wrong results.
    WrongResults,
}

/// An error whose message names the thing, the value and, where there is one, the remedy.
///
/// Programs act on its [kind](Self::kind) and its [reason](Self::reason). The message is for people, and is complete:
/// it includes the text of any [source](std::error::Error::source).
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    reason: Option<Reason>,
    message: String,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// An error of any kind.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details { kind, reason: None, message: message.into(), source: None }))
    }

    /// An [`ErrorKind::Invalid`] error.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    /// An [`ErrorKind::Unsupported`] error.
    pub fn unsupported(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    /// An [`ErrorKind::Io`] error that says what is wrong with a path.
    pub fn io(path: &Path, problem: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Io, format!("{}: {problem}", path.display()))
    }

    /// An [`ErrorKind::Io`] error for a failed operation on a file, with the system's error as its source.
    pub fn file(path: &Path, source: io::Error) -> Self {
        let error = match source.kind() {
            io::ErrorKind::NotFound => Self::not_found(path, &source),
            _ => Self::io(path, &source),
        };
        error.with_source(source)
    }

    /// An [`ErrorKind::Io`] error with [`Reason::FileNotFound`].
    pub fn not_found(path: &Path, problem: impl fmt::Display) -> Self {
        Self::io(path, problem).with_reason(Reason::FileNotFound { path: path.into() })
    }

    /// An [`ErrorKind::Io`] error with [`Reason::InUse`].
    pub fn in_use(path: &Path, problem: impl fmt::Display) -> Self {
        Self::io(path, problem).with_reason(Reason::InUse { path: path.into() })
    }

    /// An [`ErrorKind::Io`] error with [`Reason::AlreadyExists`].
    pub fn already_exists(path: &Path, problem: impl fmt::Display) -> Self {
        Self::io(path, problem).with_reason(Reason::AlreadyExists { path: path.into() })
    }

    /// An [`ErrorKind::Invalid`] error with [`Reason::BadFile`].
    pub fn bad_file(path: &Path, problem: impl fmt::Display) -> Self {
        Self::invalid(problem.to_string()).in_file(path)
    }

    /// An [`ErrorKind::Invalid`] error with [`Reason::ContextTooLong`].
    pub fn context_too_long(tokens: usize, context: usize, message: impl Into<String>) -> Self {
        Self::invalid(message).with_reason(Reason::ContextTooLong { tokens, context })
    }

    /// An [`ErrorKind::Invalid`] error with [`Reason::IndexOutOfRange`].
    pub fn index_out_of_range(index: i64, message: impl Into<String>) -> Self {
        Self::invalid(message).with_reason(Reason::IndexOutOfRange { index })
    }

    /// An [`ErrorKind::Device`] error with [`Reason::OutOfMemory`].
    pub fn out_of_memory(bytes: usize) -> Self {
        let message = format!("out of memory: cannot allocate {bytes} bytes");
        Self::new(ErrorKind::Device, message).with_reason(Reason::OutOfMemory)
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The particular failure, if it is one that a program can act on.
    pub fn reason(&self) -> Option<&Reason> {
        self.0.reason.as_ref()
    }

    /// Sets the reason.
    #[must_use]
    pub fn with_reason(mut self, reason: Reason) -> Self {
        self.0.reason = Some(reason);
        self
    }

    /// Sets the lower-level error that caused this one.
    #[must_use]
    pub fn with_source(mut self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        self.0.source = Some(Arc::new(source));
        self
    }

    /// Puts `subject: ` before the message.
    #[must_use]
    pub fn about(mut self, subject: impl fmt::Display) -> Self {
        self.0.message = format!("{subject}: {}", self.0.message);
        self
    }

    /// Puts `; remedy` after the message.
    #[must_use]
    pub fn with_remedy(mut self, remedy: impl fmt::Display) -> Self {
        self.0.message = format!("{}; {remedy}", self.0.message);
        self
    }

    /// The same error in other words.
    #[doc(hidden)]
    #[must_use]
    pub fn map_message(mut self, rewrite: impl FnOnce(&str) -> String) -> Self {
        self.0.message = rewrite(&self.0.message);
        self
    }

    /// Puts the path of the file that was being read before the message. An [`ErrorKind::Invalid`] error that has no
    /// reason yet gets [`Reason::BadFile`].
    #[must_use]
    pub fn in_file(mut self, path: &Path) -> Self {
        if self.kind() == ErrorKind::Invalid && self.reason().is_none() {
            self.0.reason = Some(Reason::BadFile { path: path.into() });
        }
        self.about(path.display())
    }
}

/// Sources cannot be compared, and the message has their text.
impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        self.kind() == other.kind()
            && self.reason() == other.reason()
            && self.0.message == other.0.message
    }
}

impl Eq for Error {}

// A source is never changed, so a panic cannot leave it in a broken state.
impl UnwindSafe for Error {}
impl RefUnwindSafe for Error {}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.0.source.as_deref()?)
    }
}

/// The text of a caught panic.
pub fn panic_message(panic: &(dyn std::any::Any + Send)) -> &str {
    let owned = panic.downcast_ref::<String>().map(String::as_str);
    owned.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}

/// Returns an [`ErrorKind::Invalid`] error with a formatted message unless the condition holds.
#[doc(hidden)]
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::invalid(format!($($message)+)));
        }
    }};
}
