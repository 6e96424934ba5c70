//! Settles what the cache does not know of a commit: each file is downloaded or found to be absent.

use std::collections::BTreeSet;

use isobit_core::{Error, ErrorKind, Result};
use isobit_formats::folder;

use super::cache::Snapshot;
use super::client::{Answer, Client, Remote};
use super::download::download;
use super::failed;
use super::files::{self, Presence};
use crate::{CheckConfig, OnDownload};

pub(super) struct Filler<'a> {
    client: &'a Client<'a>,
    snapshot: &'a Snapshot<'a>,
    on_download: Option<&'a OnDownload>,
    evidence: Option<Evidence>,
}

/// What can be learnt about the meaning of a 404 that gives no reason.
enum Evidence {
    /// The hub lists the commit's files.
    Listing(BTreeSet<String>),
    /// The hub gives reasons, so a 404 without one comes from something in between.
    GivesReasons,
    /// The hub serves the commit, and gives no reason for any missing file.
    GivesNoReasons,
}

impl<'a> Filler<'a> {
    pub(super) fn new(
        client: &'a Client<'a>,
        snapshot: &'a Snapshot<'a>,
        on_download: Option<&'a OnDownload>,
    ) -> Self {
        Self { client, snapshot, on_download, evidence: None }
    }

    pub(super) fn fill(&mut self, check_config: CheckConfig) -> Result<()> {
        let snapshot = self.snapshot;
        files::walk(&snapshot.folder, check_config, &mut |file| self.get(file))
    }

    /// Whether the hub has one of `files`. It stops asking at the first failure.
    pub(super) fn finds_any(&mut self, files: &[String]) -> bool {
        files.iter().map_while(|file| self.find(file).ok()).any(|remote| remote.is_some())
    }

    fn get(&mut self, file: &str) -> Result<Presence> {
        let presence = self.snapshot.presence(file);
        if presence != Presence::Unknown {
            return Ok(presence);
        }
        let found = self.find(file).map_err(|error| self.blame_reference(error))?;
        let Some(remote) = found else { return Ok(Presence::Absent) };
        download(self.client, &remote, self.snapshot, self.on_download)?;
        Ok(Presence::Here)
    }

    /// A commit leaves the hub when its history is squashed, and a mirror may keep only the newest.
    fn blame_reference(&self, error: Error) -> Error {
        match &self.snapshot.reference {
            Some(path) if error.kind() == ErrorKind::Invalid => Error::invalid(format!(
                "{error}, or delete {}, which names commit {}, to get the newest",
                path.display(),
                self.snapshot.commit
            )),
            _ => error,
        }
    }

    /// Asks the hub for a file, and records it if there is none.
    fn find(&mut self, file: &str) -> Result<Option<Remote>> {
        let snapshot = self.snapshot;
        let answer = self.client.find(&snapshot.commit, file)?;
        if answer.commit().is_some_and(|commit| commit != snapshot.commit) {
            return Err(failed(format!(
                "the hub answered for {file} from a commit other than {}; set HF_ENDPOINT to one \
                 that serves that commit",
                snapshot.commit
            )));
        }
        let withheld = || {
            failed(format!(
                "the hub answered 404 for {file}, which the model may well have; try again, or \
                 check HF_ENDPOINT and the proxy"
            ))
        };
        match answer {
            Answer::Found(remote) => {
                snapshot.mark_served(file);
                return Ok(Some(remote));
            }
            _ if snapshot.is_known_to_exist(file) => return Err(withheld()),
            Answer::Absent { .. } => snapshot.mark_absent(file),
            Answer::NotServed => match self.evidence()? {
                Evidence::Listing(files) if !files.contains(file) => snapshot.mark_absent(file),
                Evidence::Listing(_) | Evidence::GivesReasons => return Err(withheld()),
                Evidence::GivesNoReasons => snapshot.mark_not_served(file),
            },
        }
        Ok(None)
    }

    fn evidence(&mut self) -> Result<&Evidence> {
        let evidence = match self.evidence.take() {
            Some(evidence) => evidence,
            None => self.gather_evidence()?,
        };
        Ok(self.evidence.insert(evidence))
    }

    fn gather_evidence(&self) -> Result<Evidence> {
        let commit = &self.snapshot.commit;
        if let Some(files) = self.client.list(commit) {
            return Ok(Evidence::Listing(files));
        }
        // Every model that can be loaded has the first of these files, and lacks the second.
        if matches!(self.client.find(commit, folder::CONFIG)?, Answer::NotServed) {
            return Err(super::client::not_found(commit));
        }
        Ok(match self.client.find(commit, folder::ADAPTER_CONFIG)? {
            Answer::Absent { .. } => Evidence::GivesReasons,
            _ => Evidence::GivesNoReasons,
        })
    }
}
