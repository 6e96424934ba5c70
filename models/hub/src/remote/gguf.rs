//! A GGUF model on the hub, named by a tag such as `Q4_K_M`.
//!
//! A tag is matched against the commit's whole list of files, never against the few that are cached. Otherwise what a
//! name means would depend on what was downloaded before.

use std::collections::BTreeSet;

use isobit_core::{Error, Result};
use isobit_formats::gguf::PartName;

use super::cache::{Presence, Repository, Snapshot};
use super::client::{Client, Listing};
use super::fetcher::Fetcher;
use super::{Hub, io_error};
use crate::OnDownload;
use crate::locate::Located;

/// Words in the names of the GGUF files that llama.cpp keeps beside a model: projectors, statistics and draft heads.
const SIDECARS: [&str; 6] = ["mmproj", "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-"];
/// The most names that an error lists.
const MAX_LISTED: usize = 40;

impl Hub {
    pub(super) fn fetch_gguf(
        &self,
        id: &str,
        tag: &str,
        revision: &str,
        on_download: Option<&OnDownload>,
    ) -> Result<Located> {
        let repository = Repository::new(&self.environment.cache()?, id);
        let cached =
            repository.cached_commit(revision)?.map(|commit| repository.snapshot(revision, commit));
        let client = |missing: &str| match self.environment.offline() {
            Some(variable) => Err(Error::not_found(
                &repository.reference_path(revision),
                format!(
                    "{missing} is not in the cache, and {variable} is set; unset it to download"
                ),
            )),
            None => Client::new(&self.environment, id, self.backoff),
        };

        let is_new_revision = cached.is_none();
        let cached_files = cached.as_ref().and_then(Snapshot::gguf_listing);
        let (snapshot, files) = match (cached, cached_files) {
            (Some(snapshot), Some(files)) => (snapshot, files),
            (cached, _) => {
                let commit = cached.as_ref().map(|snapshot| snapshot.commit.as_str());
                let listing =
                    gguf_listing(&client("the model's list of files")?, revision, commit)?;
                let snapshot =
                    cached.unwrap_or_else(|| repository.snapshot(revision, listing.commit));
                if !listing.files.is_empty() {
                    snapshot.write_gguf_listing(&listing.files);
                }
                (snapshot, listing.files)
            }
        };

        let parts = choose(&files, tag)?;
        for part in parts.iter().filter(|part| snapshot.presence(part) != Presence::Cached) {
            let client = client(part)?;
            Fetcher::new(&client, &snapshot, on_download).fetch_listed_file(part)?;
        }
        if is_new_revision {
            repository.write_reference(revision, &snapshot.commit);
        }
        let gguf = Some(snapshot.folder.path(&parts[0]));
        Ok(Located {
            folder: snapshot.folder,
            gguf,
            name: format!("{id}:{tag}"),
            commit: Some(snapshot.commit),
        })
    }
}

/// The GGUF files of a revision, at `commit` if that is known. The list is kept for good, so one that cannot be right
/// is refused.
fn gguf_listing(client: &Client<'_>, revision: &str, commit: Option<&str>) -> Result<Listing> {
    let mut listing = client.listing(commit.unwrap_or(revision))?;
    let is_empty = listing.files.is_empty();
    listing.files.retain(|file| file.ends_with(".gguf"));
    let problem = if is_empty {
        "is empty; check HF_ENDPOINT"
    } else if commit.is_some_and(|commit| commit != listing.commit) {
        "is of another commit; set HF_ENDPOINT to one that serves that commit"
    } else if listing.files.iter().any(|file| client.reveals_token(file)) {
        "has a name that holds your token; check HF_TOKEN and HF_ENDPOINT"
    } else {
        return Ok(listing);
    };
    Err(io_error(format!("the hub's list of the files of {revision} {problem}")))
}

/// The file that a tag names, or all its parts. The tag is a file's whole path, or a word of exactly one model's path.
fn choose(files: &BTreeSet<String>, tag: &str) -> Result<Vec<String>> {
    let is_first_part =
        |file: &str| PartName::parse(file).is_none_or(|part| part.number == 1 && part.count > 0);
    let mut models: Vec<&str> = files.iter().map(String::as_str).collect();
    models.retain(|file| file.ends_with(".gguf") && is_plain_path(file) && is_first_part(file));

    let chosen = if tag.ends_with(".gguf") && is_plain_path(tag) && files.contains(tag) {
        tag
    } else {
        if !models.iter().all(|file| is_sidecar(file)) {
            models.retain(|file| !is_sidecar(file));
        }
        let is_match = |file: &&str| !is_sidecar(file) && has_word(file, tag);
        let matching: Vec<&str> = models.iter().copied().filter(is_match).collect();
        match matching[..] {
            [file] => file,
            [] if models.is_empty() => {
                return Err(Error::invalid(
                    "the repository has no GGUF model; leave out the colon and what follows",
                ));
            }
            [] => {
                return Err(Error::invalid(format!(
                    "no GGUF model is named for {tag}; after the colon, give a word of one of these, or its whole name: {}",
                    list(&models)
                )));
            }
            _ => {
                let problem = format!(
                    "{tag} fits several files; after the colon, give one of {}",
                    list(&matching)
                );
                return Err(Error::invalid(problem));
            }
        }
    };
    let parts = PartName::parse(chosen)
        .filter(|name| name.count > 0)
        .map_or(vec![chosen.into()], |name| name.all().collect());
    match parts.iter().find(|&part| !files.contains(part)) {
        Some(part) => Err(Error::invalid(format!("the repository lacks the part {part}"))),
        None => Ok(parts),
    }
}

/// Whether a name from the hub stays inside the snapshot, on every system, and is safe to print.
fn is_plain_path(file: &str) -> bool {
    let is_part = |part: &str| !part.is_empty() && !part.ends_with(['.', ' ']);
    file.split('/').all(is_part) && !file.contains(|c: char| c.is_control() || "\\:".contains(c))
}

fn is_sidecar(file: &str) -> bool {
    let name = file.rsplit('/').next().unwrap_or(file);
    SIDECARS.iter().any(|word| name.contains(word))
}

/// As in llama.cpp, case is ignored and `_` joins words. So `F16` is not in `BF16`, nor `Q2_K` in `Q2_K_L`.
fn has_word(file: &str, tag: &str) -> bool {
    let file = file.to_lowercase();
    file.match_indices(&tag.to_lowercase()).any(|(start, word)| {
        let starts_word = start == 0 || file[..start].ends_with(['-', '.', '/']);
        starts_word && file[start + word.len()..].starts_with(['-', '.', '/'])
    })
}

fn list(files: &[&str]) -> String {
    let mut text = files[..files.len().min(MAX_LISTED)].join(", ");
    if files.len() > MAX_LISTED {
        text += &format!(" and {} more", files.len() - MAX_LISTED);
    }
    text
}
