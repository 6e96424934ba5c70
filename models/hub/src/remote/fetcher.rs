//! Settling what the cache does not know of a commit: each file is either downloaded or found to be absent.
//!
//! Absence needs care. A `.no_exist` marker is trusted for ever, and a model may load without a file such as its chat
//! template. So a 404 that gives no reason, which may come from a proxy, is first checked against [`NotFoundEvidence`].

use std::collections::BTreeSet;

use isobit_core::{Error, ErrorKind, Result};
use isobit_formats::folder;

use super::cache::{Presence, Snapshot};
use super::client::{Client, FileStatus, RemoteFile, model_not_found};
use super::download::download;
use super::{files, io_error};
use crate::{CheckConfig, OnDownload};

pub(super) struct Fetcher<'a> {
    client: &'a Client<'a>,
    snapshot: &'a Snapshot<'a>,
    on_download: Option<&'a OnDownload>,
    /// Gathered at the first 404 that gives no reason.
    evidence: Option<NotFoundEvidence>,
}

/// What can be learnt about the meaning of a 404 that gives no reason.
enum NotFoundEvidence {
    /// The hub lists the commit's files.
    Listing(BTreeSet<String>),
    /// The hub gives reasons, so a 404 without one comes from something in between.
    GivesReasons,
    /// The hub serves the commit, and gives no reason for any missing file.
    GivesNoReasons,
}

impl<'a> Fetcher<'a> {
    pub(super) fn new(
        client: &'a Client<'a>,
        snapshot: &'a Snapshot<'a>,
        on_download: Option<&'a OnDownload>,
    ) -> Self {
        Self { client, snapshot, on_download, evidence: None }
    }

    /// Downloads every file that the model needs and the snapshot lacks.
    pub(super) fn fetch_model(&mut self, check_config: CheckConfig) -> Result<()> {
        let snapshot = self.snapshot;
        files::walk(&snapshot.folder, check_config, &mut |file| self.fetch_file(file))
    }

    /// Whether the hub has one of `files`.
    pub(super) fn has_any(&mut self, files: &[String]) -> Result<bool> {
        for file in files {
            if self.look_up(file)?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Downloads a file that the commit is known to have, so that a 404 is never taken for its absence.
    pub(super) fn fetch_listed_file(&self, file: &str) -> Result<()> {
        match self.status(file).map_err(|error| self.suggest_newer_commit(error))? {
            FileStatus::Found(remote) => {
                download(self.client, &remote, self.snapshot, self.on_download)
            }
            FileStatus::Absent { .. } | FileStatus::NotServed => Err(suspect_404(file)),
        }
    }

    fn fetch_file(&mut self, file: &str) -> Result<Presence> {
        let presence = self.snapshot.presence(file);
        if presence != Presence::Unknown {
            return Ok(presence);
        }
        let found = self.look_up(file).map_err(|error| self.suggest_newer_commit(error))?;
        let Some(remote) = found else { return Ok(Presence::Absent) };
        download(self.client, &remote, self.snapshot, self.on_download)?;
        Ok(Presence::Cached)
    }

    /// A cached reference may name a commit that the hub no longer has: its history may have been squashed, and a
    /// mirror may keep only the newest.
    fn suggest_newer_commit(&self, error: Error) -> Error {
        match &self.snapshot.reference {
            Some(path) if error.kind() == ErrorKind::Invalid => error.with_remedy(format_args!(
                "or delete {}, which names commit {}, to get the newest",
                path.display(),
                self.snapshot.commit
            )),
            _ => error,
        }
    }

    fn status(&self, file: &str) -> Result<FileStatus> {
        let snapshot = self.snapshot;
        let status = self.client.file_status(&snapshot.commit, file)?;
        if status.commit().is_some_and(|commit| commit != snapshot.commit) {
            return Err(io_error(format!(
                "the hub answered for {file} from a commit other than {}; set HF_ENDPOINT to one \
                 that serves that commit",
                snapshot.commit
            )));
        }
        Ok(status)
    }

    /// Asks the hub for a file's metadata. If the commit has no such file, the cache records that.
    fn look_up(&mut self, file: &str) -> Result<Option<RemoteFile>> {
        let snapshot = self.snapshot;
        match self.status(file)? {
            FileStatus::Found(remote) => {
                snapshot.clear_not_served(file);
                return Ok(Some(remote));
            }
            _ if snapshot.is_known_to_exist(file) => return Err(suspect_404(file)),
            FileStatus::Absent { .. } => snapshot.mark_absent(file),
            FileStatus::NotServed => match self.evidence()? {
                NotFoundEvidence::Listing(files) if !files.contains(file) => {
                    snapshot.mark_absent(file);
                }
                NotFoundEvidence::Listing(_) | NotFoundEvidence::GivesReasons => {
                    return Err(suspect_404(file));
                }
                NotFoundEvidence::GivesNoReasons => snapshot.mark_not_served(file),
            },
        }
        Ok(None)
    }

    fn evidence(&mut self) -> Result<&NotFoundEvidence> {
        let evidence = match self.evidence.take() {
            Some(evidence) => evidence,
            None => self.gather_evidence()?,
        };
        Ok(self.evidence.insert(evidence))
    }

    fn gather_evidence(&self) -> Result<NotFoundEvidence> {
        let commit = &self.snapshot.commit;
        if let Some(files) = self.client.list_files(commit) {
            return Ok(NotFoundEvidence::Listing(files));
        }
        // Every model that can be loaded has a config, so without one the hub does not serve the commit at all.
        if matches!(self.client.file_status(commit, folder::CONFIG)?, FileStatus::NotServed) {
            return Err(model_not_found(commit));
        }
        // No such model has an adapter's config, so asking for one shows how the hub reports a missing file.
        Ok(match self.client.file_status(commit, folder::ADAPTER_CONFIG)? {
            FileStatus::Absent { .. } => NotFoundEvidence::GivesReasons,
            _ => NotFoundEvidence::GivesNoReasons,
        })
    }
}

fn suspect_404(file: &str) -> Error {
    io_error(format!(
        "the hub answered 404 for {file}, which the model may well have; try again, or check \
         HF_ENDPOINT and the proxy"
    ))
}
