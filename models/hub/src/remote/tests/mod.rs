//! Downloads from a mock hub on the loopback interface.

mod gguf;
mod mock_hub;
mod redirects;
mod revisions;
mod snapshots;
mod transfers;
mod variables;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use isobit_formats::folder;
use tempfile::TempDir;

use self::mock_hub::{COMMIT, Files, Response, Server, model};
use super::*;

const ID: &str = "owner/model";
const QUICK: Backoff = Backoff { first_wait: Duration::from_millis(1), ..Backoff::STANDARD };

/// A home folder and a set of variables, with nothing from the process's own.
struct User {
    home: TempDir,
    variables: BTreeMap<String, String>,
}

impl User {
    fn new() -> Self {
        Self { home: tempfile::tempdir().unwrap(), variables: BTreeMap::new() }
    }

    fn of(server: &Server) -> Self {
        Self::new().with("HF_ENDPOINT", &server.origin)
    }

    fn with(mut self, name: &str, value: &str) -> Self {
        self.variables.insert(name.into(), value.into());
        self
    }

    fn offline(self) -> Self {
        self.with("HF_HUB_OFFLINE", "1")
    }

    fn environment(&self) -> Environment {
        let variables = self.variables.clone();
        let lookup = move |name: &str| variables.get(name).map(Into::into);
        Environment::new(Box::new(lookup), Some(self.home.path().into()))
    }

    fn hub(&self) -> Hub {
        assert!(self.variables.contains_key("HF_ENDPOINT"), "tests use only a mock hub");
        Hub { environment: self.environment(), backoff: QUICK, check_config }
    }

    fn fetch(&self, revision: &str) -> Result<Located> {
        self.hub().fetch(ID, revision, None)
    }

    /// A file of the default revision.
    #[track_caller]
    fn read(&self, file: &str) -> Vec<u8> {
        std::fs::read(self.fetch("main").unwrap().folder.path(file)).unwrap()
    }

    #[track_caller]
    fn expect_error(&self, words: &str) -> String {
        let error = self.fetch("main").err().expect("an error").to_string();
        assert!(error.contains(words), "{error}");
        error
    }

    /// A path in the model's part of the cache.
    fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join(".cache/huggingface/hub/models--owner--model").join(path)
    }

    /// Fills the cache as another program might have.
    fn cache(&self, files: &Files, present: &[&str], absent: &[&str]) {
        put(&self.cached("refs/main"), COMMIT);
        for file in present {
            put(&self.cached(&format!("snapshots/{COMMIT}/{file}")), &files[file]);
        }
        for file in absent {
            put(&self.cached(&format!(".no_exist/{COMMIT}/{file}")), "");
        }
    }
}

fn check_config(folder: &folder::Folder) -> Result<crate::ModelKind> {
    folder
        .json::<isobit_formats::ConfigMap>(folder::CONFIG)?
        .expect("model_type", "llama".into())?;
    Ok(crate::ModelKind::Decoder)
}

fn put(path: &Path, bytes: impl AsRef<[u8]>) {
    cache::create_parent(path).unwrap();
    std::fs::write(path, bytes).unwrap();
}

fn weights() -> Vec<u8> {
    (0..3500u32).map(|i| (i % 251) as u8).collect()
}
