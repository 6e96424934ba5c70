//! Models from the Hugging Face hub, kept in the cache that its Python clients use.
//!
//! The `hf-hub` crate is not used: its light client trusts only built-in root certificates, so it
//! fails behind a proxy that `SSL_CERT_FILE` accounts for.

mod client;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use isobit_core::{Error, Result};

use self::client::Client;
use crate::folder::{self, Folder};
use crate::options::OnDownload;
use crate::weights::Index;

/// The folder of a model, downloading what the cache lacks. A whole cached model needs no network.
pub(crate) fn fetch(id: &str, on_download: Option<&OnDownload>) -> Result<Folder> {
    Hub::from_environment()
        .and_then(|hub| hub.fetch(id, on_download))
        .map_err(|error| error.about(id))
}

struct Hub {
    cache: PathBuf,
    endpoint: String,
    token: Option<String>,
    offline: bool,
}

impl Hub {
    fn from_environment() -> Result<Self> {
        let text = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let path =
            |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or(caches.map(|caches| caches.join("huggingface")));
        let cache = path("HF_HUB_CACHE").or(home.as_ref().map(|home| home.join("hub")));
        let token = text("HF_TOKEN").or_else(|| std::fs::read_to_string(home?.join("token")).ok());
        Ok(Self {
            cache: cache.ok_or_else(|| {
                Error::invalid("there is no home folder for the model cache; set HF_HOME")
            })?,
            endpoint: text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()),
            token: token.map(|token| token.trim().into()),
            offline: text("HF_HUB_OFFLINE")
                .is_some_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase())),
        })
    }

    fn fetch(&self, id: &str, on_download: Option<&OnDownload>) -> Result<Folder> {
        let name = format!("models--{}", id.replace('/', "--"));
        let (repository, locks) = (self.cache.join(&name), self.cache.join(".locks").join(&name));
        let (snapshots, reference) = (repository.join("snapshots"), repository.join("refs/main"));
        if let Ok(commit) = std::fs::read_to_string(&reference) {
            let cached = Folder::at(snapshots.join(commit.trim()));
            if is_whole(&cached) {
                return Ok(cached);
            }
        }
        if self.offline {
            return Err(Error::io(
                &repository,
                "the model is not in the cache, and HF_HUB_OFFLINE is set",
            ));
        }

        let client = Client::new(
            format!("{}/{id}", self.endpoint.trim_end_matches('/')),
            self.token.as_deref(),
        );
        let missing = "there is no such folder, and the hub has no such model";
        // One commit for every file, even if the model is updated meanwhile.
        let commit =
            client.find("main", folder::CONFIG)?.ok_or_else(|| Error::invalid(missing))?.commit;
        let snapshot = Folder::at(snapshots.join(&commit));
        let get = |file: &str| -> Result<bool> {
            if snapshot.path(file).exists() {
                return Ok(true);
            }
            let Some(remote) = client.find(&commit, file)? else { return Ok(false) };
            let blob = repository.join("blobs").join(&remote.etag);
            client.download(
                &remote,
                &blob,
                &locks.join(&remote.etag).with_extension("lock"),
                on_download,
            )?;
            link(&blob, &snapshot.path(file))
                .map_err(|error| Error::io(&snapshot.path(file), error))?;
            Ok(true)
        };
        let require = |file: &str| {
            get(file)?
                .then_some(())
                .ok_or_else(|| Error::unsupported(format!("the model has no {file}")))
        };

        // A model that we cannot run is refused before its weights are downloaded. They come last, so
        // that having them means having everything.
        require(folder::CONFIG)?;
        crate::config::Config::read(&snapshot)?;
        require(folder::TOKENIZER)?;
        for file in [folder::TOKENIZER_CONFIG, folder::GENERATION_CONFIG, folder::CHAT_TEMPLATE] {
            get(file)?;
        }
        if !get(folder::WEIGHTS)? {
            get(folder::WEIGHTS_INDEX)?
                .then_some(())
                .ok_or_else(|| Error::unsupported("the model has no safetensors weights"))?;
            Index::read(&snapshot)?.shards().into_iter().try_for_each(require)?;
        }
        create_parent(&reference).map_err(|error| Error::io(&reference, error))?;
        isobit_files::write(&reference, |file| file.write_all(commit.as_bytes()))?;
        Ok(snapshot)
    }
}

fn is_whole(snapshot: &Folder) -> bool {
    let present = |file: &str| snapshot.path(file).exists();
    let has_weights = present(folder::WEIGHTS)
        || Index::read(snapshot).is_ok_and(|index| index.shards().into_iter().all(present));
    has_weights && present(folder::CONFIG) && present(folder::TOKENIZER)
}

fn create_parent(path: &Path) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), std::fs::create_dir_all)
}

/// Makes a snapshot's file stand for a blob. Another process may be doing the same.
fn link(blob: &Path, file: &Path) -> std::io::Result<()> {
    create_parent(file)?;
    #[cfg(unix)]
    let linked = std::os::unix::fs::symlink(
        Path::new("../../blobs").join(blob.file_name().unwrap_or_default()),
        file,
    );
    #[cfg(not(unix))]
    let linked = std::fs::hard_link(blob, file);
    linked.or_else(|_| if file.exists() { Ok(()) } else { std::fs::rename(blob, file) })
}
