//! Writing tensors, and a model's folder.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use isobit_core::{DType, Error, ErrorKind, Result, Tensor, TensorType};
use isobit_formats::Drafts;
use safetensors::tensor::{Dtype, Metadata, TensorInfo};

use crate::Model;
use crate::folder::{self, Documents, Folder, invalid};
use crate::weights::Index;

/// What `config.json` holds while the other files are replaced. It is not JSON, so no program loads the folder.
const UNFINISHED: &str =
    "Saving this model was cut short, so the folder may hold parts of two models. Save it again.\n";

/// An error if a file that begins with `start` stands in for the config of a model that is not all there.
pub(crate) fn refuse_unfinished(path: &Path, start: &[u8]) -> Result<()> {
    if start.starts_with(b"Saving this model was cut short") {
        return Err(invalid(
            path,
            "saving this model was cut short, so the folder may hold parts of two; save it again, as `train --resume` does",
        ));
    }
    Ok(())
}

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
    /// Writes a Hugging Face folder with f32 weights, creating it if needed. It replaces any model there, with its
    /// shards, and touches no other file.
    ///
    /// No file is replaced until all are written. A kill at any moment leaves the old model, the new one, or a folder
    /// that does not load.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let root = folder.as_ref();
        let config = root.join(folder::CONFIG);
        let mut documents = self.documents()?;
        let config_text = documents.entry(folder::CONFIG.into()).or_default();
        *config_text = in_f32(config_text).map_err(|error| invalid(&config, error))?;

        let target = Folder::at(root);
        if target.has(folder::ADAPTER_CONFIG) {
            let adapter = target.path(folder::ADAPTER_CONFIG);
            return Err(Error::io(
                &adapter,
                "would be taken for the saved model's adapter; save in another folder",
            ));
        }
        // These two only repeat `tokenizer.json`, so they are stale only if that changes.
        let tokenizer = documents.get(folder::TOKENIZER);
        let is_same_tokenizer =
            tokenizer.is_some() && target.text(folder::TOKENIZER).ok().as_ref() == tokenizer;
        let is_kept = |name| is_same_tokenizer && [folder::VOCAB, folder::MERGES].contains(&name);

        let mut drafts = Drafts::default();
        drafts.folder(root)?;
        // If only the weights differ, one rename takes the folder from the old model to the new.
        if !holds_documents(root, &documents) {
            drafts.file(&config, |file| file.write_all(UNFINISHED.as_bytes()))?;
        }
        self.draft_weights(&mut drafts, &root.join(folder::WEIGHTS))?;
        for path in shards_and_index(root) {
            drafts.remove(&path);
        }
        // The config comes last, since it is what makes the folder load again.
        let others = folder::DOCUMENTS.into_iter().filter(|&name| name != folder::CONFIG);
        for name in others.chain([folder::CONFIG]) {
            let path = root.join(name);
            if let Some(text) = documents.get(name) {
                drafts.folder(path.parent().unwrap_or(root))?;
                drafts.file(&path, |file| file.write_all(text.as_bytes()))?;
            } else if !is_kept(name) && (path.is_symlink() || path.is_file()) {
                // Another model's template or settings would pass for this one's.
                drafts.remove(&path);
            }
        }
        drafts.commit()
    }

    fn draft_weights(&self, drafts: &mut Drafts, path: &Path) -> Result<()> {
        let parameters = &self.network().parameters;
        let ty = |name: String| {
            Ok((name.clone(), TensorType::new(DType::F32, parameters.shape(&name)?)?))
        };
        let tensors = parameters.names().into_iter().map(ty).collect::<Result<Vec<_>>>()?;
        let revision = self.revision();
        write_tensors(drafts, path, ("format", "pt".into()), &tensors, |name| {
            let tensor = parameters.widened(name)?;
            self.expect_revision(revision).map(|()| tensor)
        })
    }
}

/// Whether a folder has just these documents already.
fn holds_documents(root: &Path, documents: &Documents) -> bool {
    Folder::at(root).documents().is_ok_and(|found| found == *documents)
}

/// The files of any sharded model in a folder. The index comes last, so that after a kill it still names what is left.
fn shards_and_index(root: &Path) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    if let Ok(index) = Index::read(&Folder::at(root)) {
        // An index can name any file, such as a checkpoint or the weights that are being saved.
        let is_shard = |name: &&str| name.ends_with(".safetensors") && *name != folder::WEIGHTS;
        paths.extend(index.shards().into_iter().filter(is_shard).map(|name| root.join(name)));
    }
    paths.push(root.join(folder::WEIGHTS_INDEX));
    paths.retain(|path| path.is_symlink() || path.is_file());
    paths
}

/// `transformers` would otherwise narrow the weights again as it loads them.
fn in_f32(config: &str) -> serde_json::Result<String> {
    let mut config: serde_json::Map<_, _> = serde_json::from_str(config)?;
    config.extend(["dtype", "torch_dtype"].map(|key| (key.into(), "float32".into())));
    Ok(serde_json::to_string_pretty(&config)? + "\n")
}
