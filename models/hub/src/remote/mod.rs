//! Models from the Hugging Face hub, kept in the cache that `huggingface_hub` uses. `docs/hub.md` describes the
//! behaviour.
//!
//! A revision is resolved to a commit once, and every file comes from that commit. The cache records both the files
//! that the commit has and those that it lacks, so a model whose files are all accounted for loads without a request.
//!
//! | Module | Job |
//! |---|---|
//! | `files` | Which files a model needs, and in what order |
//! | `gguf` | Choosing a GGUF file by its tag, and fetching its parts |
//! | `cache` | What the cache knows of a commit, and adding to that |
//! | `fetcher` | Asking the hub about each file that the cache does not know |
//! | `client` | The hub's API: a file's metadata, its bytes, and a commit's list of files |
//! | `download`, `checksum` | A resumable download, and checking it against the hub's hash |
//! | `http`, `url`, `retry` | Requests, redirects and back-off |
//! | `environment`, `proxy` | The standard environment variables |
//!
//! The `hf-hub` crate is not used: its light client trusts only built-in root certificates, so it fails behind a proxy
//! that `SSL_CERT_FILE` accounts for.

mod cache;
mod checksum;
mod client;
mod download;
mod environment;
mod fetcher;
mod files;
mod gguf;
mod http;
mod proxy;
mod retry;
#[cfg(test)]
mod tests;
mod url;

use isobit_core::{Error, ErrorKind, Result};

use self::cache::{Repository, Snapshot};
use self::client::Client;
use self::environment::Environment;
use self::fetcher::Fetcher;
use self::files::Inventory;
use self::retry::Backoff;
use crate::locate::Located;
use crate::{CheckConfig, OnDownload};

/// The folder of a model, after downloading what the cache lacks.
pub(crate) fn fetch(
    id: &str,
    tag: Option<&str>,
    revision: &str,
    check_config: CheckConfig,
    on_download: Option<&OnDownload>,
) -> Result<Located> {
    let hub =
        Hub { environment: Environment::of_process(), backoff: Backoff::STANDARD, check_config };
    match tag {
        Some(tag) => hub.fetch_gguf(id, tag, revision, on_download),
        None => hub.fetch(id, revision, on_download),
    }
}

/// The commit that the cache has for a revision.
pub(crate) fn cached_commit(id: &str, revision: &str) -> Result<Option<String>> {
    Repository::new(&Environment::of_process().cache()?, id).cached_commit(revision)
}

struct Hub {
    environment: Environment,
    backoff: Backoff,
    check_config: CheckConfig,
}

impl Hub {
    fn fetch(&self, id: &str, revision: &str, on_download: Option<&OnDownload>) -> Result<Located> {
        let repository = Repository::new(&self.environment.cache()?, id);
        let snapshot = match repository.cached_commit(revision)? {
            Some(commit) => {
                let snapshot = repository.snapshot(revision, commit);
                self.complete_snapshot(id, &snapshot, on_download)?;
                snapshot
            }
            None => self.fetch_new_revision(&repository, id, revision, on_download)?,
        };
        Ok(Located {
            folder: snapshot.folder,
            gguf: None,
            name: id.into(),
            commit: Some(snapshot.commit),
        })
    }

    /// Asks the hub which commit a revision stands for, and fetches that commit.
    fn fetch_new_revision<'a>(
        &self,
        repository: &'a Repository,
        id: &str,
        revision: &str,
        on_download: Option<&OnDownload>,
    ) -> Result<Snapshot<'a>> {
        if let Some(variable) = self.environment.offline() {
            let problem = format!(
                "the model is not in the cache, and {variable} is set; unset it to download"
            );
            return Err(Error::not_found(&repository.reference_path(revision), problem));
        }
        let client = Client::new(&self.environment, id, self.backoff)?;
        let snapshot = repository.snapshot(revision, client.resolve(revision)?);
        Fetcher::new(&client, &snapshot, on_download).fetch_model(self.check_config)?;
        // The reference is written last, so that a model which was refused is looked up anew.
        repository.write_reference(revision, &snapshot.commit);
        Ok(snapshot)
    }

    /// Fetches what a snapshot lacks. No request is made if every file is accounted for.
    fn complete_snapshot(
        &self,
        id: &str,
        snapshot: &Snapshot<'_>,
        on_download: Option<&OnDownload>,
    ) -> Result<()> {
        let inventory = Inventory::of(snapshot, self.check_config);
        if inventory.unknown.is_empty() && inventory.presumed_absent.is_empty() {
            return inventory.outcome;
        }
        if let Some(variable) = self.environment.offline() {
            return check_offline(snapshot, inventory, variable);
        }
        let is_usable = inventory.unknown.is_empty() && inventory.outcome.is_ok();
        if is_usable && !self.has_any(id, snapshot, &inventory.presumed_absent) {
            return Ok(());
        }

        let client = Client::new(&self.environment, id, self.backoff)?;
        let fetched = Fetcher::new(&client, snapshot, on_download).fetch_model(self.check_config);
        // A user who believes that the model is cached needs to know why the network was wanted.
        fetched.map_err(|error| {
            match Inventory::of(snapshot, self.check_config).describe_unknown() {
                Some(unknown) if error.kind() == ErrorKind::Io => error.with_remedy(unknown),
                _ => error,
            }
        })
    }

    /// Whether the hub turns out to have one of `files`. The model is usable without them, so a hub that does not
    /// answer must not hold it up: nothing is retried, and any failure counts as no.
    fn has_any(&self, id: &str, snapshot: &Snapshot<'_>, files: &[String]) -> bool {
        let Ok(client) = Client::new(&self.environment, id, Backoff::NONE) else { return false };
        Fetcher::new(&client, snapshot, None).has_any(files).unwrap_or(false)
    }
}

/// Whether a snapshot can be loaded as it is, while `variable` forbids requests.
fn check_offline(snapshot: &Snapshot<'_>, inventory: Inventory, variable: &str) -> Result<()> {
    let unknown = inventory.describe_unknown();
    inventory.outcome?;
    let Some(unknown) = unknown else { return Ok(()) };
    let mut remedy = String::from("run once without it");
    let root = snapshot.folder.path("");
    if root.is_dir() {
        remedy += &format!(", or name {} to use only what is there", root.display());
    }
    Err(io_error(format!("{unknown}, and {variable} is set")).with_remedy(remedy))
}

/// An [`ErrorKind::Io`] error that is about no particular path.
fn io_error(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Io, message)
}
