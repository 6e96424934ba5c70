//! The files of an `.mlpackage`.

use std::path::{Path, PathBuf};

use isobit_core::{Error, Hash, Hasher, Result};
use prost::Message;

use super::proto;

const ALIGNMENT: usize = 64;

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
            .map_err(|error| Error::io(path, error))
    }
}

/// Each file under `folder`, by its path from there, in order.
pub(crate) fn files(folder: &Path, within: &Path, found: &mut Vec<PathBuf>) -> std::io::Result<()> {
    for entry in std::fs::read_dir(folder.join(within))? {
        let path = within.join(entry?.file_name());
        if folder.join(&path).is_dir() { files(folder, &path, found)? } else { found.push(path) }
    }
    found.sort();
    Ok(())
}

/// The hash of a package's program and weights.
pub(crate) fn hash_package(package: &Path) -> Result<Hash> {
    let (mut names, mut hasher) = (Vec::new(), Hasher::default());
    files(package, Path::new("Data"), &mut names).map_err(|error| Error::io(package, error))?;
    // The Finder leaves hidden files in folders.
    for name in names
        .iter()
        .filter(|name| !name.file_name().unwrap_or_default().to_string_lossy().starts_with('.'))
    {
        let bytes = std::fs::read(package.join(name)).map_err(|error| Error::io(package, error))?;
        hasher.bytes(&(bytes.len() as u64).to_le_bytes()).bytes(&bytes);
    }
    Ok(hasher.finish())
}
