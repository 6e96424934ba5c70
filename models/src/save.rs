//! Writing files that are whole or absent, whenever the process or the machine stops.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::path::Path;

use isobit_core::{DType, Error, ErrorKind, Result, Tensor, TensorType};
use safetensors::tensor::{Dtype, Metadata, TensorInfo};

use crate::Model;
use crate::folder::{self, invalid};

const SUFFIX: &str = ".partial";

/// Writes beside `path`, and renames when all is on the disk.
pub(crate) fn write_whole(path: &Path, fill: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
    let failed = |error: std::io::Error| Error::io(path, error.kind());
    let parent =
        path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let prefix = format!(".{}.", path.file_name().unwrap_or_default().to_string_lossy());
    // A draft that no process has locked was left by one that was killed.
    for entry in std::fs::read_dir(parent).map_err(failed)?.flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let is_draft = name.starts_with(&prefix) && name.ends_with(SUFFIX);
        if is_draft && File::open(entry.path()).is_ok_and(|file| file.try_lock().is_ok()) {
            std::fs::remove_file(entry.path()).ok();
        }
    }
    let mut builder = tempfile::Builder::new();
    let mut draft = builder
        .prefix(&prefix)
        .suffix(SUFFIX)
        .make_in(parent, |path| File::create_new(path))
        .map_err(failed)?;
    // Some file systems have no locks, and then no draft is ever taken for abandoned.
    draft.as_file().try_lock().ok();
    fill(draft.as_file_mut())?;
    draft.as_file().sync_all().map_err(failed)?;
    draft.persist(path).map(drop).map_err(|error| failed(error.error))
}

/// A safetensors file of f32 and i32 tensors, which `load` gives one at a time.
pub(crate) fn write_tensors(
    path: &Path,
    (key, text): (&str, String),
    tensors: &[(String, TensorType)],
    load: impl Fn(&str) -> Result<Tensor>,
) -> Result<()> {
    let mut end = 0;
    let info = |(name, ty): &(String, TensorType)| {
        let dtype = if ty.dtype() == DType::I32 { Dtype::I32 } else { Dtype::F32 };
        end += ty.byte_len();
        (
            name.clone(),
            TensorInfo {
                dtype,
                shape: ty.shape().into(),
                data_offsets: (end - ty.byte_len(), end),
            },
        )
    };
    let metadata = Metadata::new(
        Some(HashMap::from([(key.into(), text)])),
        tensors.iter().map(info).collect(),
    );
    let metadata = metadata.map_err(|error| invalid(path, error))?;
    let mut header = serde_json::to_vec(&metadata).map_err(|error| invalid(path, error))?;
    header.resize(header.len().next_multiple_of(8), b' ');
    write_whole(path, |file| {
        let mut write =
            |bytes: &[u8]| file.write_all(bytes).map_err(|error| Error::io(path, error));
        write(&(header.len() as u64).to_le_bytes())?;
        write(&header)?;
        tensors.iter().try_for_each(|(name, _)| write(finite(path, name, load(name)?)?.bytes()))
    })
}

/// An update can overflow the weights before any loss shows it. Those must not replace good ones.
fn finite(path: &Path, name: &str, tensor: Tensor) -> Result<Tensor> {
    if tensor
        .values::<f32>()
        .is_ok_and(|values| !values.iter().fold(true, |all, x| all & x.is_finite()))
    {
        return Err(Error::new(
            ErrorKind::Diverged,
            format!("`{name}` is not finite, so {} was not written", path.display()),
        ));
    }
    Ok(tensor)
}

impl Model {
    /// Writes a Hugging Face folder with f32 weights, creating it if needed and replacing files of the same names.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let (root, parameters) = (folder.as_ref(), &self.network().parameters);
        std::fs::create_dir_all(root).map_err(|error| Error::io(root, error))?;
        // The weights go first: they are what a full disk stops, and then the folder is as it was.
        let ty = |name: String| {
            Ok((name.clone(), TensorType::new(DType::F32, parameters.shape(&name)?)?))
        };
        let tensors = parameters.names().into_iter().map(ty).collect::<Result<Vec<_>>>()?;
        let revision = self.revision();
        write_tensors(&root.join(folder::WEIGHTS), ("format", "pt".into()), &tensors, |name| {
            let tensor = parameters.widened(name)?;
            self.expect_revision(revision).map(|()| tensor)
        })?;
        for file in folder::DOCUMENTS {
            let path = root.join(file);
            let Some(text) = self.documents().get(file) else {
                // Another model's template or settings would pass for this one's.
                match std::fs::remove_file(&path) {
                    Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
                        return Err(Error::io(&path, error));
                    }
                    _ => continue,
                }
            };
            let text = if file == folder::CONFIG {
                in_f32(text).map_err(|error| invalid(&path, error))?
            } else {
                text.clone()
            };
            write_whole(&path, |file| {
                file.write_all(text.as_bytes()).map_err(|error| Error::io(&path, error))
            })?;
        }
        Ok(())
    }
}

/// `transformers` would otherwise narrow the weights again as it loads them.
fn in_f32(config: &str) -> serde_json::Result<String> {
    let mut config: serde_json::Map<_, _> = serde_json::from_str(config)?;
    config.extend(["dtype", "torch_dtype"].map(|key| (key.into(), "float32".into())));
    Ok(serde_json::to_string_pretty(&config)? + "\n")
}
