//! The files that an earlier export of kernels left in a folder.

use std::path::{Path, PathBuf};

use isobit_core::Hasher;

use crate::{DType, Device, DeviceOptions, Graph, Result};

/// The folders that a model's steps go into.
pub(super) const DECODE: &str = "decode";
pub(super) const PREFILL: &str = "prefill";
pub(super) const LAUNCHES: &str = "launches.txt";

/// The largest kernel takes under 1 MB. A larger file is left alone.
const MAX_BYTES: u64 = 64 << 20;

/// Those files in `folder` whose contents show that an export wrote them. One that has been edited is the user's.
pub(super) fn exported_files(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let files = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()));
    files.map(|entry| entry.path()).filter(|path| is_exported(path)).collect()
}

fn is_exported(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let stem = name.strip_suffix(".wgsl").or(name.strip_suffix(".ptx"));
    if stem.is_none() && name != LAUNCHES {
        return false;
    }
    let Ok(bytes) = isobit_formats::read(path, MAX_BYTES, "a kernel") else {
        return false;
    };
    let Ok(text) = String::from_utf8(bytes) else { return false };
    let Some(stem) = stem else { return is_list_of_launches(&text) };
    // A kernel's name ends in the start of its text's hash.
    let hash = Hasher::default().text(&text).finish().to_string();
    match stem.rsplit_once('-') {
        Some((_, digits)) => digits == &hash[..8],
        None => is_in_every_ptx_export(&name, &text).unwrap_or(false),
    }
}

fn is_list_of_launches(text: &str) -> bool {
    let is_launch = |line: &str| line.ends_with(" bytes of scratch");
    let is_pass = |line: &str| line.starts_with("  ") && line.contains(" params [");
    text.lines().next().is_some_and(is_launch)
        && text.lines().all(|line| is_launch(line) || is_pass(line))
}

/// The cuda backend has code of its own, whose name has no hash.
fn is_in_every_ptx_export(name: &str, text: &str) -> Result<bool> {
    let mut graph = Graph::new();
    let value = graph.input("x", DType::F32, [1])?;
    graph.output("x", value)?;
    let files =
        Device::open_for_export("cuda", &DeviceOptions::new())?.compile(&graph)?.export()?;
    Ok(files.iter().any(|file| file.name == name && file.bytes == text.as_bytes()))
}
