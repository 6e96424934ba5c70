//! The environment variables of `huggingface_hub`.
//!
//! Each is read only when it is needed, so a wrong value cannot stop a model that is in the cache. An empty variable
//! counts as unset.

use std::ffi::OsString;
use std::fs::File;
use std::io::ErrorKind::{NotADirectory, NotFound};
use std::num::IntErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use isobit_core::{Error, Result};
use isobit_formats::read_up_to;
use ureq::http::HeaderValue;

use super::url::Url;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT_SECONDS: u64 = 10;
/// Huge values are given to mean "never", and would overflow a clock.
const MAX_TIMEOUT_SECONDS: u64 = 24 * 60 * 60;
const MAX_TOKEN_BYTES: u64 = 16 << 10;

/// Gives a variable's value. Tests supply their own, in place of the process's.
type Lookup = dyn Fn(&str) -> Option<OsString>;

pub(super) struct Environment {
    lookup: Box<Lookup>,
    home: Option<PathBuf>,
}

/// An access token for the hub.
pub(super) struct AccessToken {
    /// The value of the `Authorization` header.
    pub(super) header: HeaderValue,
    /// The variable or file that the token came from.
    pub(super) source: String,
}

impl Environment {
    pub(super) fn new(lookup: Box<Lookup>, home: Option<PathBuf>) -> Self {
        Self { lookup, home }
    }

    pub(super) fn of_process() -> Self {
        Self::new(Box::new(|name| std::env::var_os(name)), std::env::home_dir())
    }

    /// Whether a variable exists, even if it is empty.
    pub(super) fn is_defined(&self, name: &str) -> bool {
        (self.lookup)(name).is_some()
    }

    fn value(&self, name: &str) -> Option<OsString> {
        (self.lookup)(name).filter(|value| !value.is_empty())
    }

    pub(super) fn text(&self, name: &str) -> Option<String> {
        Some(self.value(name)?.to_string_lossy().into())
    }

    /// The first of `names` that is set.
    fn first_set(&self, names: [&'static str; 2]) -> Option<&'static str> {
        names.into_iter().find(|name| self.value(name).is_some())
    }

    fn is_true(&self, name: &str) -> bool {
        let value = self.text(name).unwrap_or_default();
        ["1", "on", "yes", "true"].iter().any(|word| value.eq_ignore_ascii_case(word))
    }

    /// The variable that forbids requests, if one does.
    pub(super) fn offline(&self) -> Option<&'static str> {
        self.first_set(["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]).filter(|name| self.is_true(name))
    }

    /// The cache's root folder.
    pub(super) fn cache(&self) -> Result<PathBuf> {
        for name in ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"] {
            if let Some(cache) = self.path(name)? {
                return Ok(cache);
            }
        }
        match self.hf_home()? {
            Some(hf_home) => Ok(hf_home.join("hub")),
            None => Err(Error::invalid("there is no home folder for the model cache; set HF_HOME")),
        }
    }

    fn hf_home(&self) -> Result<Option<PathBuf>> {
        if let Some(home) = self.path("HF_HOME")? {
            return Ok(Some(home));
        }
        if let Some(caches) = self.path("XDG_CACHE_HOME")? {
            return Ok(Some(caches.join("huggingface")));
        }
        Ok(self.home.as_ref().map(|home| home.join(".cache").join("huggingface")))
    }

    /// A variable's path, with `~` and variables expanded, since no shell has seen a value that
    /// comes from a Dockerfile or an `.env` file.
    fn path(&self, name: &str) -> Result<Option<PathBuf>> {
        let Some(value) = self.value(name) else { return Ok(None) };
        let path = match value.to_str() {
            Some(text) => PathBuf::from(self.expand(text)),
            None => PathBuf::from(&value),
        };
        if !value.as_encoded_bytes().starts_with(b"~") {
            return Ok(Some(path));
        }
        match (&self.home, path.strip_prefix("~")) {
            (Some(home), Ok(rest)) => Ok(Some(home.join(rest))),
            _ => Err(Error::invalid(format!(
                "{name} is {}, and that home folder is not known; give the full path",
                value.display()
            ))),
        }
    }

    /// Replaces `$NAME` and `${NAME}`. A variable that is not defined stays as it is, as in Python.
    fn expand(&self, mut text: &str) -> OsString {
        let mut expanded = OsString::new();
        while let Some((before, after)) = text.split_once('$') {
            expanded.push(before);
            let (name, rest) = split_variable_name(after);
            match (self.lookup)(name) {
                Some(value) => expanded.push(value),
                None => expanded.push(&text[before.len()..text.len() - rest.len()]),
            }
            text = rest;
        }
        expanded.push(text);
        expanded
    }

    /// The URL of the hub, or of a mirror.
    pub(super) fn endpoint(&self) -> Result<Url> {
        let text = self.text("HF_ENDPOINT").unwrap_or(DEFAULT_ENDPOINT.into());
        if !text.contains(['?', '#'])
            && let Some(url) = Url::parse(text.trim())
        {
            return Ok(url);
        }
        // What precedes an @ is a password, and what follows a ? may be one.
        let shown = text.rsplit('@').next().and_then(|rest| rest.split('?').next());
        Err(Error::invalid(format!(
            "HF_ENDPOINT ({}) is not a plain http:// or https:// address; give one like \
                 {DEFAULT_ENDPOINT}",
            shown.unwrap_or_default()
        )))
    }

    /// A variable's number of seconds. Zero means the default.
    pub(super) fn timeout(&self, name: &str) -> Result<Duration> {
        let text = self.text(name).unwrap_or("0".into());
        let seconds = match text.trim().parse::<u64>() {
            Ok(0) => DEFAULT_TIMEOUT_SECONDS,
            Ok(seconds) => seconds.min(MAX_TIMEOUT_SECONDS),
            Err(error) if *error.kind() == IntErrorKind::PosOverflow => MAX_TIMEOUT_SECONDS,
            Err(_) => {
                let message = format!("{name} is {text:?}; give a whole number of seconds");
                return Err(Error::invalid(message));
            }
        };
        Ok(Duration::from_secs(seconds))
    }

    pub(super) fn withholds_token(&self) -> bool {
        self.is_true("HF_HUB_DISABLE_IMPLICIT_TOKEN")
    }

    /// The token to send, from a variable or else from a file.
    pub(super) fn token(&self) -> Result<Option<AccessToken>> {
        if self.withholds_token() {
            return Ok(None);
        }
        if let Some(name) = self.first_set(["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"])
            && let Some(token) = AccessToken::parse(&self.text(name).unwrap_or_default(), name)?
        {
            return Ok(Some(token));
        }
        if let Some(path) = self.path("HF_TOKEN_PATH")? {
            return AccessToken::read(&path);
        }
        match self.hf_home()? {
            Some(home) => AccessToken::read(&home.join("token")),
            None => Ok(None),
        }
    }
}

/// Splits the text after a `$` into a variable's name, with or without braces, and what follows it.
fn split_variable_name(text: &str) -> (&str, &str) {
    if let Some(braced) = text.strip_prefix('{')
        && let Some(name_and_rest) = braced.split_once('}')
    {
        return name_and_rest;
    }
    let end = text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    text.split_at(end.unwrap_or(text.len()))
}

impl AccessToken {
    fn read(path: &Path) -> Result<Option<Self>> {
        match File::open(path).and_then(|file| read_up_to(file, MAX_TOKEN_BYTES)) {
            Ok(bytes) => Self::parse(&String::from_utf8_lossy(&bytes), &path.to_string_lossy()),
            Err(error) if matches!(error.kind(), NotFound | NotADirectory) => Ok(None),
            Err(error) => Err(Error::file(path, error)
                .with_remedy("set HF_TOKEN_PATH to a file that holds only the token")),
        }
    }

    /// `None` if the text is blank. Editors add line endings and byte-order marks, which are dropped.
    fn parse(text: &str, source: &str) -> Result<Option<Self>> {
        let text = text.replace(['\r', '\n', '\u{feff}'], "");
        let text = text.trim();
        if text.is_empty() {
            return Ok(None);
        }
        let is_plausible = text.is_ascii() && text.len() as u64 <= MAX_TOKEN_BYTES;
        if is_plausible && let Ok(mut header) = HeaderValue::from_str(&format!("Bearer {text}")) {
            header.set_sensitive(true);
            return Ok(Some(Self { header, source: source.into() }));
        }
        Err(Error::invalid(format!(
            "the token in {source} is not printable ASCII of at most {MAX_TOKEN_BYTES} bytes; copy it again"
        )))
    }
}
