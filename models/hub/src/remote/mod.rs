//! Models from the Hugging Face hub, kept in the cache that `huggingface_hub` uses. `docs/hub.md`
//! describes the behaviour.
//!
//! | Module | Job |
//! |---|---|
//! | `files` | Which files a model needs, and in what order |
//! | `cache` | What the cache knows of a commit, and adding to that |
//! | `fill` | Asking the hub about what the cache does not know |
//! | `client`, `download` | The hub's answers about a file, and the file's bytes |
//! | `http`, `url`, `retry` | Requests, redirects and back-off |
//! | `environment`, `proxy` | The standard variables |
//!
//! The `hf-hub` crate is not used: its light client trusts only built-in root certificates, so it
//! fails behind a proxy that `SSL_CERT_FILE` accounts for.

mod cache;
mod client;
mod download;
mod environment;
mod files;
mod fill;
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
use self::files::Survey;
use self::fill::Filler;
use self::retry::Backoff;
use crate::locate::Located;
use crate::{CheckConfig, OnDownload};

/// The folder of a model, downloading what the cache lacks. A whole cached model needs no network.
pub(crate) fn fetch(
    id: &str,
    revision: &str,
    check_config: CheckConfig,
    on_download: Option<&OnDownload>,
) -> Result<Located> {
    let hub =
        Hub { environment: Environment::of_process(), backoff: Backoff::STANDARD, check_config };
    hub.fetch(id, revision, on_download)
}

struct Hub {
    environment: Environment,
    backoff: Backoff,
    check_config: CheckConfig,
}

impl Hub {
    fn fetch(&self, id: &str, revision: &str, on_download: Option<&OnDownload>) -> Result<Located> {
        let repository = Repository::new(&self.environment.cache()?, id);
        let snapshot = match repository.commit(revision)? {
            Some(commit) => {
                let snapshot = repository.snapshot(revision, commit);
                self.complete(id, &snapshot, on_download)?;
                snapshot
            }
            None => {
                if let Some(variable) = self.environment.offline() {
                    let problem = format!(
                        "the model is not in the cache, and {variable} is set; unset it to download"
                    );
                    return Err(Error::io(&repository.reference(revision), problem));
                }
                let client = Client::new(&self.environment, id, self.backoff)?;
                // Every file comes from one commit, even if the branch moves meanwhile.
                let snapshot = repository.snapshot(revision, client.resolve(revision)?);
                Filler::new(&client, &snapshot, on_download).fill(self.check_config)?;
                // This comes last, so that a model which was refused is looked up anew.
                repository.record(revision, &snapshot.commit);
                snapshot
            }
        };
        Ok(Located { folder: snapshot.folder, name: id.into(), commit: Some(snapshot.commit) })
    }

    /// Fetches what a snapshot lacks, and makes no request if it is known to be whole.
    fn complete(
        &self,
        id: &str,
        snapshot: &Snapshot<'_>,
        on_download: Option<&OnDownload>,
    ) -> Result<()> {
        let survey = Survey::of(snapshot, self.check_config);
        if survey.unknown.is_empty() && survey.presumed_absent.is_empty() {
            return survey.outcome;
        }
        let lacking = survey.lacking();
        if let Some(variable) = self.environment.offline() {
            survey.outcome?;
            let Some(lacking) = lacking else { return Ok(()) };
            let root = snapshot.folder.path("");
            let mut message = format!("{lacking}, and {variable} is set; run once without it");
            if root.is_dir() {
                message += &format!(", or name {} to use only what is there", root.display());
            }
            return Err(failed(message));
        }

        if lacking.is_none() && survey.outcome.is_ok() {
            // The model can be used as it is, so a hub that does not answer must not hold it up.
            let Ok(client) = Client::new(&self.environment, id, Backoff::NONE) else {
                return Ok(());
            };
            if !Filler::new(&client, snapshot, None).finds_any(&survey.presumed_absent) {
                return Ok(());
            }
        }
        let client = Client::new(&self.environment, id, self.backoff)?;
        let filled = Filler::new(&client, snapshot, on_download).fill(self.check_config);
        filled.map_err(|error| match Survey::of(snapshot, self.check_config).lacking() {
            Some(lacking) if error.kind() == ErrorKind::Io => {
                failed(format!("{error} ({lacking})"))
            }
            _ => error,
        })
    }
}

fn failed(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Io, message)
}
