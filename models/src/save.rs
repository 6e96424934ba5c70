//! Writing tensors, and a model's folder.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use isobit_core::{DType, Error, ErrorKind, Result, Tensor, TensorType};
use isobit_files::Drafts;
use safetensors::tensor::{Dtype, Metadata, TensorInfo};

use crate::Model;
use crate::folder::{self, invalid};

/// A safetensors file of f32 and i32 tensors, which `load` gives one at a time.
pub(crate) fn write_tensors(
    drafts: &mut Drafts,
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
    drafts.file(path, |file| {
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(&header)?;
        tensors.iter().try_for_each(|(name, _)| {
            let tensor = load(name).and_then(|tensor| finite(path, name, tensor));
            file.write_all(tensor.map_err(io::Error::other)?.bytes())
        })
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
    /// No file is replaced until all are written.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let (root, parameters) = (folder.as_ref(), &self.network().parameters);
        let mut drafts = Drafts::default();
        drafts.folder(root)?;
        let ty = |name: String| {
            Ok((name.clone(), TensorType::new(DType::F32, parameters.shape(&name)?)?))
        };
        let tensors = parameters.names().into_iter().map(ty).collect::<Result<Vec<_>>>()?;
        let revision = self.revision();
        write_tensors(
            &mut drafts,
            &root.join(folder::WEIGHTS),
            ("format", "pt".into()),
            &tensors,
            |name| {
                let tensor = parameters.widened(name)?;
                self.expect_revision(revision).map(|()| tensor)
            },
        )?;
        for file in folder::DOCUMENTS {
            let path = root.join(file);
            let Some(text) = self.documents().get(file) else {
                // Another model's template or settings would pass for this one's.
                drafts.remove(&path);
                continue;
            };
            let text = if file == folder::CONFIG {
                in_f32(text).map_err(|error| invalid(&path, error))?
            } else {
                text.clone()
            };
            drafts.file(&path, |file| file.write_all(text.as_bytes()))?;
        }
        drafts.commit()
    }
}

/// `transformers` would otherwise narrow the weights again as it loads them.
fn in_f32(config: &str) -> serde_json::Result<String> {
    let mut config: serde_json::Map<_, _> = serde_json::from_str(config)?;
    config.extend(["dtype", "torch_dtype"].map(|key| (key.into(), "float32".into())));
    Ok(serde_json::to_string_pretty(&config)? + "\n")
}
