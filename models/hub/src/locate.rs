//! From a model's name to its folder: one on the disk, or a snapshot from the hub.

use std::path::{Path, PathBuf};

use isobit_core::{Error, Result, ensure};
use isobit_formats::folder::{self, Folder};

use crate::{CheckConfig, OnDownload};

/// The revision of an id that is given without one.
pub(crate) const DEFAULT_REVISION: &str = "main";
/// Before an id, this means the hub's model whatever is on the disk.
const HUB_SCHEME: &str = "hf://";
/// The hub's own limit on an owner, and on a name.
const MAX_ID_PART_BYTES: usize = 96;
/// A revision becomes the name of a file in the cache, and file systems allow no longer.
const MAX_REVISION_BYTES: usize = 255;

/// Where a model's files are.
pub struct Located {
    /// The folder on the disk.
    pub folder: Folder,
    /// For a hub model that was named with a tag, its GGUF file in that folder, or the first part of that.
    pub gguf: Option<PathBuf>,
    /// The path as it was given, or a hub id with any tag and without its revision.
    pub name: String,
    /// The commit of a hub model.
    pub commit: Option<String>,
}

/// Finds the folder that `model` names: a path, or `owner/name` with any `:TAG` of a GGUF file and any `@revision`.
/// A folder on the disk wins over a hub id, unless that starts with `hf://`. What the cache lacks of a hub model is
/// downloaded, its safetensors only if `check_config` accepts it.
pub fn locate(
    model: &Path,
    check_config: CheckConfig,
    on_download: Option<&OnDownload>,
) -> Result<Located> {
    let name = model.to_str().unwrap_or_default();
    let without_scheme = name.strip_prefix(HUB_SCHEME);
    if without_scheme.is_none() {
        if model.is_dir() {
            let name = model.to_string_lossy().into();
            return Ok(Located { folder: local_folder(model)?, gguf: None, name, commit: None });
        }
        if is_gguf(model) && split_tag(name).1.is_none() {
            return Err(Error::not_found(model, "there is no such file"));
        }
    }
    let name = without_scheme.unwrap_or(name);
    let (id, revision) = name.split_once('@').unwrap_or((name, DEFAULT_REVISION));
    let (id, tag) = split_tag(id);
    if !is_id(id) {
        let not_an_id =
            "is not a Hugging Face id like owner/name, owner/name:Q4_K_M or owner/name@revision";
        ensure!(without_scheme.is_none(), "{HUB_SCHEME}{name}: {not_an_id}");
        let problem = format!("there is no such folder or file, and it {not_an_id}");
        return Err(Error::not_found(model, problem));
    }
    ensure!(
        is_revision(revision),
        "{id}: {revision:?} is not a revision; after the @, give a branch, a tag, a commit or a \
         reference such as refs/pr/1, and put any :QUANTISATION before the @"
    );
    ensure!(tag != Some(""), "{name}: after the colon, give a quantisation such as Q4_K_M");
    from_hub(id, tag, revision, check_config, on_download).map_err(|error| error.about(name))
}

/// An id and its tag, if `name` is an id with one.
fn split_tag(name: &str) -> (&str, Option<&str>) {
    match name.split_once(':') {
        Some((id, tag)) if is_id(id) => (id, Some(tag)),
        _ => (name, None),
    }
}

/// Whether a name can mean only a model on the hub.
pub fn is_hub_name(model: &Path) -> bool {
    model.to_str().is_some_and(|name| name.starts_with(HUB_SCHEME))
}

/// A name for a revision on the hub, which no folder can stand in for.
pub fn hub_name(id: &str, revision: &str) -> String {
    format!("{HUB_SCHEME}{id}@{revision}")
}

/// A name for a path, which cannot be taken for a hub id or for any name with a prefix such as `hf://`.
pub fn path_name(path: &str) -> String {
    let is_ambiguous =
        Path::new(path).is_relative() && !path.starts_with('.') && path.contains(['/', ':']);
    if is_ambiguous { format!("./{path}") } else { path.into() }
}

/// A folder of GGUF files is no model itself, so the error says which file to name.
fn local_folder(path: &Path) -> Result<Folder> {
    let folder = Folder::at(path);
    if !folder.has(folder::CONFIG)
        && let Ok(entries) = path.read_dir()
        && let Some(gguf) = entries.flatten().map(|entry| entry.path()).find(|file| is_gguf(file))
    {
        let remedy = format!("name one, such as {}", gguf.display());
        return Err(Error::io(path, "holds GGUF files").with_remedy(remedy));
    }
    Ok(folder)
}

#[cfg(feature = "download")]
fn from_hub(
    id: &str,
    tag: Option<&str>,
    revision: &str,
    check_config: CheckConfig,
    on_download: Option<&OnDownload>,
) -> Result<Located> {
    crate::remote::fetch(id, tag, revision, check_config, on_download)
}

#[cfg(not(feature = "download"))]
fn from_hub(
    _id: &str,
    _tag: Option<&str>,
    _revision: &str,
    _: CheckConfig,
    _: Option<&OnDownload>,
) -> Result<Located> {
    Err(Error::unsupported("there is no such folder, and downloading needs the `hub` feature"))
}

/// The commit that the cache has for a model's main branch, if any. This makes no request.
#[cfg(feature = "download")]
pub fn cached_main(name: &str) -> Option<String> {
    crate::remote::cached_commit(split_tag(name).0, DEFAULT_REVISION).ok()?
}

/// Without the feature `download`, there is no cache.
#[cfg(not(feature = "download"))]
pub fn cached_main(_name: &str) -> Option<String> {
    None
}

fn is_gguf(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"))
}

/// Whether `id` is `owner/name` by the hub's rules. The cache writes the `/` as `--`, so an id with `--` could share
/// another's folder.
fn is_id(id: &str) -> bool {
    let is_word_char = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let is_part = |part: &str| {
        part.len() <= MAX_ID_PART_BYTES
            && part.starts_with(is_word_char)
            && part.ends_with(is_word_char)
            && part.chars().all(|c| is_word_char(c) || c == '.' || c == '-')
    };
    let Some((owner, name)) = id.split_once('/') else { return false };
    is_part(owner) && is_part(name) && !id.contains("--") && !id.contains("..")
}

/// Git's rules for the name of a reference keep it inside the cache's `refs` folder. What Windows
/// forbids in a file name is refused as well.
fn is_revision(revision: &str) -> bool {
    let is_part = |part: &str| !part.is_empty() && !part.starts_with('.') && !part.ends_with('.');
    let is_forbidden = |c: char| c.is_control() || " ~^:?*[\\<>|\"".contains(c);
    revision.len() <= MAX_REVISION_BYTES
        && revision.split('/').all(is_part)
        && !revision.contains("..")
        && !revision.contains(is_forbidden)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_revision_cannot_leave_the_cache() {
        for revision in ["main", "v1.0", "refs/pr/1", "step#5", "größer", "12fd25f"] {
            assert!(is_revision(revision), "{revision}");
        }
        let long = "a".repeat(MAX_REVISION_BYTES + 1);
        for revision in ["", "..", "a/../b", "/a", "a/", "a\\b", "c:a", "a?b", "a\nb", &long] {
            let name = format!("owner/name@{revision}");
            assert!(!is_revision(revision), "{name}");
            let error =
                locate(Path::new(&name), |_| Ok(crate::ModelKind::Decoder), None).err().unwrap();
            assert!(error.to_string().contains("is not a revision"), "{error}");
        }
    }

    #[test]
    fn an_id_follows_the_rules_of_the_hub() {
        assert!(is_id("_a/b-1.5_"));
        for id in ["gpt2", "a/b/c", "a--b/c", "a/..", "./a", "a/b.", "a/", "a/é"] {
            assert!(!is_id(id), "{id}");
        }
    }

    #[test]
    fn a_path_is_never_looked_for_on_the_hub() {
        for path in ["owner/name", "owner/name@main", "hf://owner/name"] {
            let error =
                locate(Path::new(&path_name(path)), |_| Ok(crate::ModelKind::Decoder), None)
                    .err()
                    .unwrap();
            assert!(error.to_string().contains("there is no such folder or file"), "{error}");
        }
        for path in ["model", "../a/b", "./a/b"] {
            assert_eq!(path_name(path), path);
        }
    }
}
