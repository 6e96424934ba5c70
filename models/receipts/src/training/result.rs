//! Comparing a delivered model's folder with the files that a run ends with.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use isobit_core::Result;
use isobit_formats::DataFile;
use isobit_formats::folder::{
    ADAPTER_WEIGHTS, ADDED_TOKENS, Folder, MORE_TEMPLATES, SPECIAL_TOKENS, WEIGHTS,
};
use isobit_formats::output::{is_model_file, name_of};

use super::FileHashes;
use crate::Cause;
use crate::verdict::{Check, Halt};

/// The extensions of weights that other programs load.
const OTHER_WEIGHTS: [&str; 8] = ["bin", "ckpt", "gguf", "h5", "msgpack", "onnx", "pt", "pth"];
/// The older home of a chat template, which isobit does not read.
const OTHER_TEMPLATE: &str = "chat_template.json";

/// A folder that is said to hold a run's finished model.
pub(super) struct Delivery<'a> {
    pub(super) root: &'a Path,
    /// Every entry by name, with the open file if it is part of a model. That keeps its hash, so it is read once.
    entries: BTreeMap<String, Option<Arc<DataFile>>>,
}

impl<'a> Delivery<'a> {
    pub(super) fn open(root: &'a Path) -> Check<Self> {
        let mut names =
            list(root).map_err(|error| error.with_remedy("give --result the model's folder"))?;
        if root.join(MORE_TEMPLATES).is_dir() {
            names.retain(|name| name != MORE_TEMPLATES);
            let templates = list(&root.join(MORE_TEMPLATES))?;
            names.extend(templates.iter().map(|name| format!("{MORE_TEMPLATES}/{name}")));
        }
        let mut entries = BTreeMap::new();
        for name in names {
            let path = root.join(&name);
            let mut file = None;
            if could_be_loaded(&path) {
                if !path.is_file() {
                    return Err(wrong(&path, "is not a regular file"));
                }
                file = Some(DataFile::open(&path)?);
            }
            entries.insert(name, file);
        }
        // A wrong folder must not cost a replay, even if the receipt lists no files.
        if !entries.contains_key(WEIGHTS) && !entries.contains_key(ADAPTER_WEIGHTS) {
            return Err(wrong(&root.join(WEIGHTS), "is missing"));
        }
        Ok(Self { root, entries })
    }

    /// The folder must have these files, and no other that a program might load as part of the model. Gives the names
    /// of its other entries.
    pub(super) fn compare(&self, expected: &FileHashes) -> Check<Vec<String>> {
        let folder = Folder::at(self.root);
        for (name, hash) in expected {
            let Some(Some(file)) = self.entries.get(name) else {
                return Err(wrong(&folder.path(name), "is missing"));
            };
            if file.hash()?.to_string() != *hash {
                return Err(wrong(file.path(), "is not the file that the run ends with"));
            }
        }
        let mut others = Vec::new();
        for (name, file) in self.entries.iter().filter(|(name, _)| !expected.contains_key(*name)) {
            // A run copies these from its model if they are there, even when a newer file has taken their place.
            let is_spare = [SPECIAL_TOKENS, ADDED_TOKENS].contains(&name.as_str())
                && folder.is_superseded(name)?;
            if file.is_some() && !is_spare {
                return Err(wrong(
                    &folder.path(name),
                    "is not from the run, and a program may load it with the model",
                ));
            }
            others.push(name.clone());
        }
        Ok(others)
    }
}

fn list(folder: &Path) -> Result<Vec<String>> {
    let paths = isobit_formats::list_folder(folder)?;
    Ok(paths
        .iter()
        .map(|path| path.file_name().unwrap_or_default().to_string_lossy().into())
        .collect())
}

fn could_be_loaded(path: &Path) -> bool {
    let name = name_of(path);
    // macOS keeps a file's attributes under such a name, in archives and on other systems' disks.
    if name.starts_with("._") {
        return false;
    }
    let is_weights =
        name.rsplit_once('.').is_some_and(|(_, extension)| OTHER_WEIGHTS.contains(&extension));
    is_model_file(path) || is_weights || name == OTHER_TEMPLATE
}

fn wrong(path: &Path, problem: &str) -> Halt {
    Cause::Result.halt(format!("{path:?} {problem}"))
}
