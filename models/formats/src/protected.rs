//! Telling checkpoints and the files of models from files that an output may replace.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use isobit_core::{Error, Result};

use crate::folder::{
    ADAPTER_CONFIG, CHECKPOINT, DOCUMENTS, MORE_TEMPLATES, SENTENCEPIECE, kept_checkpoint_step,
};

const IS_CHECKPOINT: &str = "is a checkpoint";

/// Whether a path has a name that is read as part of a model, by isobit or by `transformers`.
pub fn is_model_file(path: &Path) -> bool {
    let name = name_of(path);
    let is_document =
        DOCUMENTS.iter().chain(&[ADAPTER_CONFIG, SENTENCEPIECE]).any(|known| *known == name);
    is_document || is_weights(&name) || is_template(path)
}

/// The file name in lower case, since many file systems ignore case.
pub fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}

fn is_weights(name: &str) -> bool {
    let name = name.strip_suffix(".index.json").unwrap_or(name);
    name.ends_with(".safetensors") || name.starts_with("pytorch_model") && name.ends_with(".bin")
}

fn is_template(path: &Path) -> bool {
    name_of(path).ends_with(".jinja")
        && path.parent().is_some_and(|up| name_of(up) == MORE_TEMPLATES)
}

/// Whether an absolute path is, or would become, part of a model's folder or of a Core ML export.
fn is_in_model(path: &Path) -> bool {
    let mut folders = path.ancestors().skip(1);
    if is_model_file(path) {
        let Some(folder) = folders.nth(usize::from(is_template(path))) else { return false };
        let mut entries = folder.read_dir().into_iter().flatten().flatten();
        return entries.any(|entry| is_weights(&name_of(&entry.path())));
    }
    let export = ["chain.json", "tables.bin"];
    if export.contains(&name_of(path).as_str()) {
        return export.iter().all(|name| path.with_file_name(name).exists());
    }
    folders.map(name_of).any(|name| name.ends_with(".mlpackage") || name.ends_with(".mlmodelc"))
}

/// What a regular file is, if its first bytes show it to be a checkpoint or weights.
fn kind_of_contents(path: &Path) -> io::Result<Option<&'static str>> {
    let mut start = Vec::new();
    File::open(path)?.take(64).read_to_end(&mut start)?;
    Ok(match start.as_slice() {
        [b'G', b'G', b'U', b'F', ..] => Some("is a GGUF model"),
        // A safetensors file begins with the length of its header, in 8 bytes, and then that header's JSON.
        [_, _, _, _, 0, 0, 0, 0, b'{', header @ ..] => {
            let is_checkpoint = String::from_utf8_lossy(header).contains("\"isobit.checkpoint\"");
            Some(if is_checkpoint { IS_CHECKPOINT } else { "holds a model's weights" })
        }
        _ => None,
    })
}

/// An error if renaming a file to `path` would replace a checkpoint or change a model. A link there is not followed.
pub fn expect_replaceable(path: &Path) -> Result<()> {
    let mut problem = None;
    if path.symlink_metadata().is_ok_and(|found| found.is_file()) {
        problem = kind_of_contents(path).map_err(|error| Error::file(path, error))?;
    }
    if name_of(path) == CHECKPOINT || kept_checkpoint_step(path).is_some() {
        problem = problem.or(Some("has the name of a checkpoint"));
    } else if is_in_model(&crate::output::in_resolved_folder(path)) {
        problem = problem.or(Some("is part of a model"));
    }
    match problem {
        Some(problem) => Err(Error::io(
            path,
            format_args!("{problem}, which no output may replace; give another file"),
        )),
        None => Ok(()),
    }
}

/// An error if a checkpoint at `path` would change a model, or replace a file that is neither a checkpoint nor empty.
pub fn expect_checkpoint_place(path: &Path) -> Result<()> {
    if path.metadata().is_ok_and(|found| found.is_file() && found.len() > 0) {
        let kind = kind_of_contents(path).map_err(|error| Error::file(path, error))?;
        if kind != Some(IS_CHECKPOINT) {
            return Err(Error::already_exists(
                path,
                "exists and is not a checkpoint; give another file",
            ));
        }
        return Ok(());
    }
    // Earlier checkpoints with this ending would make their folder look like a model's.
    let name = name_of(path);
    let is_own_name = name.ends_with(".safetensors") && !name.contains("model");
    if !is_own_name && is_in_model(&crate::output::in_resolved_folder(path)) {
        return Err(Error::io(path, "would be part of a model; give the checkpoint another name"));
    }
    Ok(())
}
