//! What the hub says about one repository's files. No text from a server goes into a message, since
//! it could repeat the token.

use std::collections::BTreeSet;

use isobit_core::{Error, Result};
use isobit_formats::folder;
use isobit_formats::read_up_to;
use serde::Deserialize;
use ureq::http::{Method, StatusCode};

use super::cache::{MAX_LISTING_BYTES, is_commit_name};
use super::environment::Environment;
use super::failed;
use super::http::{Http, Reply};
use super::retry::{Backoff, Failure};
use super::url::{Url, encode};
use crate::locate::DEFAULT_REVISION;

pub(super) struct Client<'a> {
    http: Http<'a>,
    id: &'a str,
    pub(super) backoff: Backoff,
}

pub(super) enum Answer {
    Found(Remote),
    /// The hub says that the revision has no such file.
    Absent {
        commit: Option<String>,
    },
    /// A 404 with no reason. Some mirrors answer so for a missing file, but so may any server.
    NotServed,
}

/// A file on the hub.
pub(super) struct Remote {
    pub(super) file: String,
    pub(super) commit: String,
    /// The hub gives a large file's SHA-256, and a small one's hash as a git blob.
    pub(super) etag: String,
    pub(super) size: Option<u64>,
}

impl Answer {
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

    /// The commit that a revision stands for now.
    pub(super) fn resolve(&self, revision: &str) -> Result<String> {
        for file in [folder::CONFIG, folder::ADAPTER_CONFIG] {
            if let Some(commit) = self.find(revision, file)?.commit() {
                return Ok(commit.into());
            }
        }
        Err(not_found(revision))
    }

    pub(super) fn find(&self, revision: &str, file: &str) -> Result<Answer> {
        let url = self.url(revision, file)?;
        self.backoff.run(|| {
            let reply = self.http.follow(&Method::HEAD, &url, None, file)?;
            self.understand(&reply, revision, file)
        })
    }

    fn understand(&self, reply: &Reply, revision: &str, file: &str) -> Result<Answer, Failure> {
        let commit = reply.commit.clone().filter(|commit| is_commit_name(commit));
        let status = reply.status();
        if status == StatusCode::NOT_FOUND {
            // A commit on an earlier redirect means that the hub has the file and its storage failed.
            let names_commit = reply.header("x-repo-commit").is_some();
            match reply.header("x-error-code") {
                Some("EntryNotFound") => return Ok(Answer::Absent { commit }),
                None if names_commit => return Ok(Answer::Absent { commit }),
                None if commit.is_none() => return Ok(Answer::NotServed),
                _ => {}
            }
        }
        if !status.is_success() && !status.is_redirection() {
            return Err(self.refusal(reply, revision, file).into());
        }
        let lacks = |header: &str| {
            failed(format!(
                "the answer for {file} has no valid {header}, so it is not from a Hugging Face \
                 hub; check HF_ENDPOINT and the proxy"
            ))
        };
        let commit = commit.ok_or_else(|| lacks("X-Repo-Commit"))?;
        let etag = reply.header("x-linked-etag").or(reply.header("etag"));
        let etag = etag.ok_or_else(|| lacks("ETag"))?.trim_start_matches("W/").trim_matches('"');
        // The length of a redirect is that of its own body.
        let length = reply.number("content-length").filter(|_| status.is_success());
        let size = reply.number("x-linked-size").or(length);
        Ok(Answer::Found(Remote { file: file.into(), commit, etag: etag.into(), size }))
    }

    /// Starts a file's body at byte `from`. It begins at the hub, since addresses in storage expire.
    pub(super) fn open(&self, remote: &Remote, from: Option<u64>) -> Result<Reply, Failure> {
        let url = self.url(&remote.commit, &remote.file)?;
        let reply = self.http.follow(&Method::GET, &url, from, &remote.file)?;
        match reply.status().as_u16() {
            200 => Ok(reply),
            206 | 416 if from.is_some() => Ok(reply),
            _ => Err(self.refusal(&reply, &remote.commit, &remote.file).into()),
        }
    }

    /// The names of a commit's files, if this hub lists them.
    pub(super) fn list(&self, commit: &str) -> Option<BTreeSet<String>> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let url = self.http.url(&format!("api/models/{}/revision/{commit}", self.id)).ok()?;
        let request = || self.http.follow(&Method::GET, &url, None, "the list of files");
        let reply = self.backoff.run(request).ok()?;
        let bytes = read_up_to(reply.into_body(), MAX_LISTING_BYTES).ok()?;
        let revision: Revision = serde_json::from_slice(&bytes).ok()?;
        if revision.sha != commit || revision.siblings.is_empty() {
            return None;
        }
        Some(revision.siblings.into_iter().map(|sibling| sibling.rfilename).collect())
    }

    fn url(&self, revision: &str, file: &str) -> Result<Url> {
        let file: Vec<String> = file.split('/').map(encode).collect();
        self.http.url(&format!("{}/resolve/{}/{}", self.id, encode(revision), file.join("/")))
    }

    fn refusal(&self, reply: &Reply, revision: &str, file: &str) -> Error {
        let status = reply.status();
        let message = reply.header("x-error-message");
        let token = self.http.token_advice();
        match reply.header("x-error-code") {
            Some("RevisionNotFound") => Error::invalid(format!(
                "the hub has no revision {revision} of this model; check the revision"
            )),
            Some("GatedRepo") => failed(format!(
                "the model is gated: ask for access on its page on the hub, and {token}"
            )),
            Some("EgressLimitReached") => {
                failed(format!("the hub's limit on downloads is reached at {file}; try later"))
            }
            _ if message == Some("Access to this resource is disabled.") => {
                failed("the hub has disabled this model; use another")
            }
            _ if message == Some("Invalid credentials in Authorization header") => {
                failed(format!("the hub says that the token is invalid; {token}"))
            }
            // The hub answers 401 for a model that does not exist, so as to hide private ones.
            code if code == Some("RepoNotFound") || status == StatusCode::UNAUTHORIZED => {
                let message = format!(
                    "there is no such folder, and the hub has no such model or it is private: \
                     check the id, or {token}"
                );
                match status {
                    StatusCode::NOT_FOUND => Error::invalid(message),
                    _ => failed(message),
                }
            }
            _ if status == StatusCode::FORBIDDEN => failed(format!(
                "{} answered {status} for {file}: check the id, or {token}",
                reply.origin
            )),
            _ => failed(format!(
                "{} answered {status} for {file}; try again, or check HF_ENDPOINT and the proxy",
                reply.origin
            )),
        }
    }
}

/// The error for a hub that serves no config and does not say why.
pub(super) fn not_found(revision: &str) -> Error {
    let mut what = String::from("no such model");
    if revision != DEFAULT_REVISION {
        what += &format!(", or no revision {revision} of it");
    }
    Error::invalid(format!("there is no such folder, and the hub has {what}; check the name"))
}
