//! HTTP URLs: parsing, origins and redirects. The `url` crate is not used, since it brings in Unicode's tables.

use std::fmt;

use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, percent_encode};
use ureq::http::Uri;

/// An absolute `http` or `https` URL.
#[derive(Clone)]
pub(super) struct Url {
    pub(super) uri: Uri,
    pub(super) origin: Origin,
}

/// A URL's scheme, host and port. Messages show only this part, since the rest may hold a password or a signature.
#[derive(Clone, PartialEq)]
pub(super) struct Origin {
    pub(super) scheme: &'static str,
    /// In lower case. An IPv6 address has its brackets.
    pub(super) host: String,
    pub(super) port: u16,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.scheme, self.host)?;
        match (self.scheme, self.port) {
            ("http", 80) | ("https", 443) => Ok(()),
            (_, port) => write!(f, ":{port}"),
        }
    }
}

impl Url {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let uri: Uri = text.parse().ok()?;
        let (scheme, default_port) = match uri.scheme_str()?.to_ascii_lowercase().as_str() {
            "http" => ("http", 80),
            "https" => ("https", 443),
            _ => return None,
        };
        let host = uri.host().filter(|host| !host.is_empty())?;
        // `Uri` reports a port that is not a number as no port, so the authority's text decides whether there is one.
        let host_and_port = uri.authority()?.as_str().rsplit('@').next()?;
        let port = match host_and_port.strip_prefix(host)? {
            "" | ":" => default_port,
            _ => uri.port_u16()?,
        };
        let origin = Origin { scheme, host: host.to_ascii_lowercase(), port };
        Some(Self { uri, origin })
    }

    /// The URL of `path` below this one.
    pub(super) fn append(&self, path: &str) -> Option<Self> {
        Self::parse(&format!("{}/{path}", self.uri.to_string().trim_end_matches('/')))
    }

    /// Resolves a redirect's `Location`, as section 5.2 of RFC 3986 does.
    pub(super) fn join(&self, location: &[u8]) -> Option<Self> {
        const UNSAFE: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');
        let location = percent_encode(location, UNSAFE).to_string();
        let location = location.split('#').next()?;
        let (path, query) = location.split_at(location.find('?').unwrap_or(location.len()));
        let scheme = self.origin.scheme;
        if path.starts_with("//") {
            return Self::parse(&format!("{scheme}:{location}"));
        }
        let has_scheme = path.split('/').next()?.contains(':');
        if has_scheme {
            return Self::parse(location);
        }
        let base_path = self.uri.path();
        let path = if path.is_empty() {
            base_path.into()
        } else if path.starts_with('/') {
            remove_dot_segments(path)
        } else {
            let (folder, _) = base_path.rsplit_once('/')?;
            remove_dot_segments(&format!("{folder}/{path}"))
        };
        Self::parse(&format!("{scheme}://{}{path}{query}", self.uri.authority()?))
    }
}

/// An absolute path with its `.` and `..` segments resolved.
fn remove_dot_segments(path: &str) -> String {
    let mut segments = Vec::new();
    for segment in path.split('/').skip(1) {
        match segment {
            "." => {}
            ".." => {
                segments.pop();
            }
            _ => segments.push(segment),
        }
    }
    format!("/{}", segments.join("/"))
}

/// Percent-encodes `text` as one segment of a path.
pub(super) fn encode_segment(text: &str) -> String {
    const RESERVED: &AsciiSet =
        &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
    percent_encode(text.as_bytes(), RESERVED).to_string()
}
