//! The hub's API for one repository: a file's metadata, its bytes, and a commit's list of files.
//!
//! No other text from a server than files' names goes into an error's message, since it could repeat the token.

use std::collections::BTreeSet;

use isobit_core::{Error, Result};
use isobit_formats::{folder, read_up_to};
use serde::Deserialize;
use ureq::http::{Method, StatusCode};

use super::cache::{MAX_LISTING_BYTES, is_commit_name};
use super::environment::Environment;
use super::http::{Http, Reply};
use super::io_error;
use super::retry::{Backoff, Failure};
use super::url::{Url, encode_segment};
use crate::locate::DEFAULT_REVISION;

pub(super) struct Client<'a> {
    http: Http<'a>,
    id: &'a str,
    pub(super) backoff: Backoff,
}

/// What the hub says when it is asked for a file's metadata.
pub(super) enum FileStatus {
    Found(RemoteFile),
    /// The hub says that the revision has no such file.
    Absent {
        commit: Option<String>,
    },
    /// A 404 with no reason. Some mirrors answer so for a missing file, but so may any server.
    NotServed,
}

/// The metadata of a file on the hub.
pub(super) struct RemoteFile {
    /// The file's path in the repository.
    pub(super) name: String,
    pub(super) commit: String,
    /// The hub gives a large file's SHA-256, and a small one's hash as a git blob.
    pub(super) etag: String,
    pub(super) size: Option<u64>,
}

/// What a revision holds.
pub(super) struct Listing {
    pub(super) commit: String,
    /// None of these names holds the token, so they may be shown.
    pub(super) files: BTreeSet<String>,
}

impl FileStatus {
    /// The commit that the hub answered for, if it said.
    pub(super) fn commit(&self) -> Option<&str> {
        match self {
            Self::Found(remote) => Some(&remote.commit),
            Self::Absent { commit } => commit.as_deref(),
            Self::NotServed => None,
        }
    }
}

impl<'a> Client<'a> {
    pub(super) fn new(environment: &'a Environment, id: &'a str, backoff: Backoff) -> Result<Self> {
        Ok(Self { http: Http::new(environment)?, id, backoff })
    }

    /// The commit that a revision stands for now. Asking for a file gives it, and works on mirrors that lack the API.
    pub(super) fn resolve(&self, revision: &str) -> Result<String> {
        for file in [folder::CONFIG, folder::ADAPTER_CONFIG] {
            if let Some(commit) = self.file_status(revision, file)?.commit() {
                return Ok(commit.into());
            }
        }
        Err(model_not_found(revision))
    }

    /// Asks for a file's metadata with a `HEAD` request, and retries transient failures.
    pub(super) fn file_status(&self, revision: &str, file: &str) -> Result<FileStatus> {
        let url = self.file_url(revision, file)?;
        self.backoff.run(|| {
            let reply = self.http.request(&Method::HEAD, &url, None, file)?;
            Ok(self.read_status(&reply, revision, file)?)
        })
    }

    fn read_status(&self, reply: &Reply, revision: &str, file: &str) -> Result<FileStatus> {
        let commit = reply.commit.clone().filter(|commit| is_commit_name(commit));
        let status = reply.status();
        if status == StatusCode::NOT_FOUND {
            // Only a commit on the 404 itself shows absence. A commit on an earlier redirect means that the hub has the
            // file, and that its storage failed.
            let names_commit = reply.header("x-repo-commit").is_some();
            match reply.header("x-error-code") {
                Some("EntryNotFound") => return Ok(FileStatus::Absent { commit }),
                None if names_commit => return Ok(FileStatus::Absent { commit }),
                None if commit.is_none() => return Ok(FileStatus::NotServed),
                _ => {}
            }
        }
        if !status.is_success() && !status.is_redirection() {
            return Err(self.refusal(reply, revision, file));
        }
        let missing_header = |header: &str| {
            io_error(format!(
                "the answer for {file} has no valid {header}, so it is not from a Hugging Face \
                 hub; check HF_ENDPOINT and the proxy"
            ))
        };
        let commit = commit.ok_or_else(|| missing_header("X-Repo-Commit"))?;
        let etag = reply.header("x-linked-etag").or(reply.header("etag"));
        let etag =
            etag.ok_or_else(|| missing_header("ETag"))?.trim_start_matches("W/").trim_matches('"');
        // The length of a redirect is that of its own body.
        let length = reply.number("content-length").filter(|_| status.is_success());
        let size = reply.number("x-linked-size").or(length);
        Ok(FileStatus::Found(RemoteFile { name: file.into(), commit, etag: etag.into(), size }))
    }

    /// Requests a file's bytes, from the offset `from` if that is given. Every request starts at the hub, since the
    /// URLs of its storage expire.
    pub(super) fn get(&self, remote: &RemoteFile, from: Option<u64>) -> Result<Reply, Failure> {
        let url = self.file_url(&remote.commit, &remote.name)?;
        let reply = self.http.request(&Method::GET, &url, from, &remote.name)?;
        match reply.status() {
            StatusCode::OK => Ok(reply),
            StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE if from.is_some() => {
                Ok(reply)
            }
            _ => Err(self.refusal(&reply, &remote.commit, &remote.name).into()),
        }
    }

    /// The names of a commit's files, if this hub lists them.
    pub(super) fn list_files(&self, commit: &str) -> Option<BTreeSet<String>> {
        let listing = self.listing(commit).ok()?;
        (listing.commit == commit && !listing.files.is_empty()).then_some(listing.files)
    }

    /// Whether text from the hub repeats the token, and so must not be shown or stored.
    pub(super) fn reveals_token(&self, text: &str) -> bool {
        self.http.reveals_token(text)
    }

    /// Asks the hub's API what a revision holds.
    pub(super) fn listing(&self, revision: &str) -> Result<Listing> {
        const WHAT: &str = "the list of files";
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let url = self.http.url(&format!(
            "api/models/{}/revision/{}",
            self.id,
            encode_segment(revision)
        ))?;
        let reply = self.backoff.run(|| self.http.request(&Method::GET, &url, None, WHAT))?;
        if !reply.status().is_success() {
            return Err(self.refusal(&reply, revision, WHAT));
        }
        let bytes = read_up_to(reply.into_body(), MAX_LISTING_BYTES).unwrap_or_default();
        let answer = serde_json::from_slice::<Revision>(&bytes).ok();
        let Some(answer) = answer.filter(|answer| is_commit_name(&answer.sha)) else {
            return Err(io_error(format!(
                "{WHAT} is cut off or damaged; try again, or check HF_ENDPOINT and the proxy"
            )));
        };
        let files = answer.siblings.into_iter().map(|sibling| sibling.rfilename).collect();
        Ok(Listing { commit: answer.sha, files })
    }

    fn file_url(&self, revision: &str, file: &str) -> Result<Url> {
        let segments: Vec<String> = file.split('/').map(encode_segment).collect();
        self.http.url(&format!(
            "{}/resolve/{}/{}",
            self.id,
            encode_segment(revision),
            segments.join("/")
        ))
    }

    /// The error for a response that is neither the file nor its absence. The hub gives some reasons only as a fixed
    /// sentence in `X-Error-Message`.
    fn refusal(&self, reply: &Reply, revision: &str, file: &str) -> Error {
        let status = reply.status();
        let hub_message = reply.header("x-error-message");
        let token_advice = self.http.token_advice();
        match reply.header("x-error-code") {
            Some("RevisionNotFound") => Error::invalid(format!(
                "the hub has no revision {revision} of this model; check the revision"
            )),
            Some("GatedRepo") => io_error(format!(
                "the model is gated: ask for access on its page on the hub, and {token_advice}"
            )),
            Some("EgressLimitReached") => {
                io_error(format!("the hub's limit on downloads is reached at {file}; try later"))
            }
            _ if hub_message == Some("Access to this resource is disabled.") => {
                io_error("the hub has disabled this model; use another")
            }
            _ if hub_message == Some("Invalid credentials in Authorization header") => {
                io_error(format!("the hub says that the token is invalid; {token_advice}"))
            }
            // The hub answers 401 for a model that does not exist, so as to hide private ones.
            code if code == Some("RepoNotFound") || status == StatusCode::UNAUTHORIZED => {
                let message = format!(
                    "there is no such folder, and the hub has no such model or it is private: \
                     check the id, or {token_advice}"
                );
                match status {
                    StatusCode::NOT_FOUND => Error::invalid(message),
                    _ => io_error(message),
                }
            }
            _ if status == StatusCode::FORBIDDEN => io_error(format!(
                "{} answered {status} for {file}: check the id, or {token_advice}",
                reply.origin
            )),
            _ => io_error(format!(
                "{} answered {status} for {file}; try again, or check HF_ENDPOINT and the proxy",
                reply.origin
            )),
        }
    }
}

/// The error for a hub that serves no config and does not say why.
pub(super) fn model_not_found(revision: &str) -> Error {
    let mut what = String::from("no such model");
    if revision != DEFAULT_REVISION {
        what += &format!(", or no revision {revision} of it");
    }
    Error::invalid(format!("there is no such folder, and the hub has {what}; check the name"))
}
