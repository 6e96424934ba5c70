//! The variables of `huggingface_hub`. Each is read when it is needed, so one that is wrong cannot
//! stop a model that is in the cache. An empty one counts as unset.

use std::ffi::OsString;
use std::fs::File;
use std::io::ErrorKind::{NotADirectory, NotFound};
use std::num::IntErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use isobit_core::{Error, Result, ensure};
use isobit_formats::read_up_to;
use ureq::http::HeaderValue;

use super::url::Url;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT_SECONDS: u64 = 10;
/// Huge values are given to mean "never", and would overflow a clock.
const MAX_TIMEOUT_SECONDS: u64 = 24 * 60 * 60;
const MAX_TOKEN_BYTES: u64 = 16 << 10;

type Lookup = dyn Fn(&str) -> Option<OsString>;

pub(super) struct Environment {
    lookup: Box<Lookup>,
    home: Option<PathBuf>,
}

pub(super) struct Token {
    /// The value for `Authorization`.
    pub(super) header: HeaderValue,
    /// The variable or file that it came from.
    pub(super) source: String,
}

impl Environment {
    pub(super) fn new(lookup: Box<Lookup>, home: Option<PathBuf>) -> Self {
        Self { lookup, home }
    }

    pub(super) fn of_process() -> Self {
        Self::new(Box::new(|name| std::env::var_os(name)), std::env::home_dir())
    }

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
    fn first(&self, names: [&'static str; 2]) -> Option<&'static str> {
        names.into_iter().find(|name| self.value(name).is_some())
    }

    fn is_true(&self, name: &str) -> bool {
        let value = self.text(name).unwrap_or_default();
        ["1", "on", "yes", "true"].iter().any(|word| value.eq_ignore_ascii_case(word))
    }

    /// The variable that forbids requests, if one does.
    pub(super) fn offline(&self) -> Option<&'static str> {
        self.first(["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]).filter(|name| self.is_true(name))
    }

    pub(super) fn cache(&self) -> Result<PathBuf> {
        for name in ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"] {
            if let Some(cache) = self.path(name)? {
                return Ok(cache);
            }
        }
        let homeless =
            || Error::invalid("there is no home folder for the model cache; set HF_HOME");
        Ok(self.hf_home()?.ok_or_else(homeless)?.join("hub"))
    }

    fn hf_home(&self) -> Result<Option<PathBuf>> {
        if let Some(home) = self.path("HF_HOME")? {
            return Ok(Some(home));
        }
        let caches = self.path("XDG_CACHE_HOME")?;
        let caches = caches.or_else(|| Some(self.home.as_ref()?.join(".cache")));
        Ok(caches.map(|caches| caches.join("huggingface")))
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

    /// Replaces `$NAME` and `${NAME}`. One that is not defined stays as it is, as in Python.
    fn expand(&self, mut text: &str) -> OsString {
        let mut expanded = OsString::new();
        while let Some((before, after)) = text.split_once('$') {
            expanded.push(before);
            let braced = after.strip_prefix('{').and_then(|after| after.split_once('}'));
            let end = after.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
            let (name, rest) = braced.unwrap_or(after.split_at(end.unwrap_or(after.len())));
            match (self.lookup)(name) {
                Some(value) => expanded.push(value),
                None => expanded.push(&text[before.len()..text.len() - rest.len()]),
            }
            text = rest;
        }
        expanded.push(text);
        expanded
    }

    pub(super) fn endpoint(&self) -> Result<Url> {
        let text = self.text("HF_ENDPOINT").unwrap_or(DEFAULT_ENDPOINT.into());
        let url = Url::parse(text.trim()).filter(|_| !text.contains(['?', '#']));
        url.ok_or_else(|| {
            // What precedes an @ is a password, and what follows a ? may be one.
            let shown = text.rsplit('@').next().and_then(|rest| rest.split('?').next());
            Error::invalid(format!(
                "HF_ENDPOINT ({}) is not a plain http:// or https:// address; give one like \
                 {DEFAULT_ENDPOINT}",
                shown.unwrap_or_default()
            ))
        })
    }

    pub(super) fn timeout(&self, name: &str) -> Result<Duration> {
        let text = self.text(name).unwrap_or("0".into());
        let seconds = match text.trim().parse::<u64>() {
            Ok(0) => DEFAULT_TIMEOUT_SECONDS,
            Ok(seconds) => seconds.min(MAX_TIMEOUT_SECONDS),
            Err(error) => {
                ensure!(
                    *error.kind() == IntErrorKind::PosOverflow,
                    "{name} is {text:?}; give a whole number of seconds"
                );
                MAX_TIMEOUT_SECONDS
            }
        };
        Ok(Duration::from_secs(seconds))
    }

    pub(super) fn withholds_token(&self) -> bool {
        self.is_true("HF_HUB_DISABLE_IMPLICIT_TOKEN")
    }

    pub(super) fn token(&self) -> Result<Option<Token>> {
        if self.withholds_token() {
            return Ok(None);
        }
        if let Some(name) = self.first(["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"])
            && let Some(token) = Token::parse(&self.text(name).unwrap_or_default(), name)?
        {
            return Ok(Some(token));
        }
        if let Some(path) = self.path("HF_TOKEN_PATH")? {
            return Token::read(&path);
        }
        match self.hf_home()? {
            Some(home) => Token::read(&home.join("token")),
            None => Ok(None),
        }
    }
}

impl Token {
    fn read(path: &Path) -> Result<Option<Self>> {
        match File::open(path).and_then(|file| read_up_to(file, MAX_TOKEN_BYTES)) {
            Ok(bytes) => Self::parse(&String::from_utf8_lossy(&bytes), &path.to_string_lossy()),
            Err(error) if matches!(error.kind(), NotFound | NotADirectory) => Ok(None),
            Err(error) => Err(Error::io(
                path,
                format!("{error}; set HF_TOKEN_PATH to a file that holds only the token"),
            )),
        }
    }

    fn parse(text: &str, source: &str) -> Result<Option<Self>> {
        let text = text.replace(['\r', '\n', '\u{feff}'], "");
        let text = text.trim();
        if text.is_empty() {
            return Ok(None);
        }
        let is_plausible = text.is_ascii() && text.len() as u64 <= MAX_TOKEN_BYTES;
        let header = HeaderValue::from_str(&format!("Bearer {text}")).ok().filter(|_| is_plausible);
        let mut header = header.ok_or_else(|| {
            Error::invalid(format!(
                "the token in {source} is not printable ASCII of at most {MAX_TOKEN_BYTES} bytes; \
                 copy it again"
            ))
        })?;
        header.set_sensitive(true);
        Ok(Some(Self { header, source: source.into() }))
    }
}
