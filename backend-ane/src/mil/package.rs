//! The files of an `.mlpackage`.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use isobit_core::{Error, Hash, Hasher, Result};
use prost::Message;

use super::proto;

const ALIGNMENT: usize = 64;
/// A package has three files, and a compiled one about ten.
const MAX_ENTRIES: usize = 4096;
/// Core ML takes about 1 GB of weights in a package.
const MAX_FILE_BYTES: u64 = 16 << 30;

/// `weight.bin`: a header, and for each tensor a record and its data, all aligned to 64 bytes.
pub(crate) struct Weights {
    bytes: Vec<u8>,
    count: u32,
}

impl Default for Weights {
    fn default() -> Self {
        const VERSION: u8 = 2;
        let mut bytes = vec![0; ALIGNMENT];
        bytes[4] = VERSION;
        Self { bytes, count: 0 }
    }
}

impl Weights {
    pub(super) fn add(&mut self, halves: &[u8]) -> proto::Blob {
        const SENTINEL: u64 = 0xdead_beef;
        const HALF: u64 = 1;
        let offset = self.bytes.len();
        let record = [SENTINEL | HALF << 32, halves.len() as u64, (offset + ALIGNMENT) as u64];
        for part in [record.map(u64::to_le_bytes).as_flattened(), halves] {
            self.bytes.extend_from_slice(part);
            self.bytes.resize(self.bytes.len().next_multiple_of(ALIGNMENT), 0);
        }
        self.count += 1;
        self.bytes[..4].copy_from_slice(&self.count.to_le_bytes());
        proto::Blob { file: "@model_path/weights/weight.bin".into(), offset: offset as u64 }
    }
}

pub(crate) struct Package {
    pub(crate) model: proto::Model,
    pub(super) weights: Weights,
}

impl Package {
    pub(crate) fn takes(&self, input: &str) -> bool {
        self.model.description.inputs.iter().any(|feature| feature.name == input)
    }

    /// Makes the folder `path`. Equal packages give equal files.
    pub(crate) fn write(&self, path: &Path) -> Result<()> {
        // Items need identifiers that are unique only within the package.
        const MODEL: &str = "7b0e1c52-3d0a-4c61-9a57-000000000001";
        const WEIGHTS: &str = "7b0e1c52-3d0a-4c61-9a57-000000000002";
        let item = |name: &str, description: &str| serde_json::json!({ "author": "com.apple.CoreML", "description": description, "name": name, "path": format!("com.apple.CoreML/{name}") });
        let manifest = serde_json::json!({
            "fileFormatVersion": "1.0.0",
            "itemInfoEntries": { MODEL: item("model.mlmodel", "The program"), WEIGHTS: item("weights", "Its weights") },
            "rootModelIdentifier": MODEL,
        });
        let data = path.join("Data/com.apple.CoreML");
        std::fs::create_dir_all(data.join("weights"))
            .and_then(|()| std::fs::write(data.join("weights/weight.bin"), &self.weights.bytes))
            .and_then(|()| std::fs::write(data.join("model.mlmodel"), self.model.encode_to_vec()))
            .and_then(|()| std::fs::write(path.join("Manifest.json"), format!("{manifest:#}\n")))
            .map_err(|error| Error::file(path, error))
    }
}

/// Each file under `folder`, by its path from there, in order.
pub(crate) fn files(folder: &Path, within: &Path, found: &mut Vec<PathBuf>) -> io::Result<()> {
    let mut pending = vec![within.to_path_buf()];
    let mut entries = 0;
    while let Some(within) = pending.pop() {
        for entry in std::fs::read_dir(folder.join(&within))? {
            // Links can make a folder hold itself, or the whole disk.
            entries += 1;
            if entries > MAX_ENTRIES {
                return Err(io::Error::other(format!(
                    "has more than {MAX_ENTRIES} files and folders, which is the limit; export the model again"
                )));
            }
            let path = within.join(entry?.file_name());
            if folder.join(&path).is_dir() { pending.push(path) } else { found.push(path) }
        }
    }
    found.sort();
    Ok(())
}

/// The hash of a package's program and weights.
pub(crate) fn hash_package(package: &Path) -> Result<Hash> {
    let mut names = Vec::new();
    let mut hasher = Hasher::default();
    files(package, Path::new("Data"), &mut names).map_err(|error| Error::file(package, error))?;
    // The Finder leaves hidden files in folders.
    for name in names
        .iter()
        .filter(|name| !name.file_name().unwrap_or_default().to_string_lossy().starts_with('.'))
    {
        hash_file(&package.join(name), &mut hasher)?;
    }
    Ok(hasher.finish())
}

/// Adds a file's length and bytes, a piece at a time.
fn hash_file(path: &Path, hasher: &mut Hasher) -> Result<()> {
    const BUFFER_BYTES: usize = 1 << 18;
    let (mut file, len) =
        isobit_formats::open_regular(path, MAX_FILE_BYTES, "a file of a package")?;
    hasher.bytes(&len.to_le_bytes());
    let mut piece = vec![0; BUFFER_BYTES];
    for offset in (0..len).step_by(BUFFER_BYTES) {
        let piece = &mut piece[..(len - offset).min(BUFFER_BYTES as u64) as usize];
        file.read_exact(piece).map_err(|error| Error::file(path, error))?;
        hasher.bytes(piece);
    }
    Ok(())
}
