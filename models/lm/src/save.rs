//! Writing the folder of a model or of an adapter.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use isobit_core::{DType, Error, ErrorKind, Hasher, Result, Tensor, TensorType, ensure};
use isobit_formats::folder::{self, Documents, Folder, ShardIndex, UNFINISHED};
use isobit_formats::json::sorted;
use isobit_formats::output::{expect_no_model, is_same};
use isobit_formats::{Transaction, safetensors};

use crate::adapter::{BASE_METADATA, PEFT_PREFIX, merge};
use crate::parameters::Parameters;
use crate::provenance::weights_hash;
use crate::{Model, ModelFiles, OriginKind};

/// What [`Model::save_with`] writes.
#[derive(Clone, Debug)]
pub struct SaveOptions {
    dtype: DType,
    merges: bool,
    overwrites: bool,
    /// What an adapter says of its base model, if not the name that it was loaded by.
    base: Option<ModelFiles>,
}

impl Default for SaveOptions {
    fn default() -> Self {
        Self { dtype: DType::F32, merges: false, overwrites: true, base: None }
    }
}

impl SaveOptions {
    /// The defaults: f32, an adapter alone, and in place of any model that is there.
    pub fn new() -> Self {
        Self::default()
    }

    /// The type of the weights: f32, or bf16, which rounds them to nearest even.
    #[must_use]
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// Writes a whole model, with the adapter added into its weights. Its results differ from the adapter's by rounding.
    #[must_use]
    pub fn merge(self, merges: bool) -> Self {
        Self { merges, ..self }
    }

    /// With false, a folder that holds any of a model's files is an error.
    #[must_use]
    pub fn overwrite(self, overwrites: bool) -> Self {
        Self { overwrites, ..self }
    }

    /// A run's files must not depend on where its model was found when it was resumed or replayed.
    #[doc(hidden)]
    #[must_use]
    pub fn naming_base(self, base: Option<&ModelFiles>) -> Self {
        Self { base: base.cloned(), ..self }
    }

    /// An error if the type cannot be saved.
    pub fn check(&self) -> Result<()> {
        let dtype = self.dtype;
        ensure!(
            [DType::F32, DType::BF16].contains(&dtype),
            "weights are saved in f32 or bf16, not {dtype}"
        );
        Ok(())
    }
}

/// The files that saving writes.
struct SavedFolder<'a> {
    model: &'a Model,
    options: &'a SaveOptions,
    is_adapter: bool,
}

/// Stages a safetensors file as [`safetensors::stage`] does, but refuses a tensor that is not finite.
///
/// An update can overflow the weights before any loss shows it, and those must not replace good ones.
pub fn stage_finite_tensors(
    transaction: &mut Transaction,
    path: &Path,
    metadata: &[(&str, String)],
    tensors: &[(String, TensorType)],
    load: impl Fn(&str) -> Result<Tensor>,
) -> Result<()> {
    safetensors::stage(transaction, path, metadata, tensors, |name| {
        let tensor = load(name)?;
        if !is_finite(&tensor) {
            let message = format!("`{name}` is not finite, so {} was not written", path.display());
            return Err(Error::new(ErrorKind::Diverged, message));
        }
        Ok(tensor)
    })
}

fn is_finite(tensor: &Tensor) -> bool {
    const BF16_EXPONENT: u16 = 0x7f80;
    // A fold vectorises, which `all` with its early exit does not.
    if tensor.dtype() == DType::BF16 {
        let elements = tensor.bytes().as_chunks().0.iter().map(|&bytes| u16::from_le_bytes(bytes));
        return elements.fold(true, |all, bits| all & (bits & BF16_EXPONENT != BF16_EXPONENT));
    }
    let values = tensor.values::<f32>().unwrap_or_default();
    values.iter().fold(true, |all, x| all & x.is_finite())
}

impl Model {
    /// Writes a Hugging Face folder with f32 weights, creating it if needed. It replaces any model there, with its
    /// shards, and touches no other file. Of a model with an adapter, it writes only the adapter, in PEFT's format.
    ///
    /// No file is replaced until all are written. A kill at any moment leaves the old model, the new one, or a folder
    /// that does not load.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        self.save_with(folder, &SaveOptions::new())
    }

    /// Saves with options.
    pub fn save_with(&self, folder: impl AsRef<Path>, options: &SaveOptions) -> Result<()> {
        SavedFolder::new(self, options)?.write(folder.as_ref())
    }

    /// An error if saving would leave a model and an adapter in one folder.
    #[doc(hidden)]
    pub fn check_save_folder(&self, folder: &Path, options: &SaveOptions) -> Result<()> {
        SavedFolder::new(self, options)?.check_target(&Folder::at(folder))
    }

    /// The hash of each file that [`Self::save_with`] would write, and that loading would then read.
    ///
    /// Training receipts hold these, so the bytes of a saved model are part of their format.
    #[doc(hidden)]
    pub fn saved_file_hashes(&self, options: &SaveOptions) -> Result<BTreeMap<String, String>> {
        SavedFolder::new(self, options)?.hashes()
    }
}

impl<'a> SavedFolder<'a> {
    fn new(model: &'a Model, options: &'a SaveOptions) -> Result<Self> {
        options.check()?;
        ensure!(model.has_adapter() || !options.merges, "the model has no adapter to merge");
        Ok(Self { model, options, is_adapter: model.has_adapter() && !options.merges })
    }

    fn config_name(&self) -> &'static str {
        if self.is_adapter { folder::ADAPTER_CONFIG } else { folder::CONFIG }
    }

    fn weights_name(&self) -> &'static str {
        if self.is_adapter { folder::ADAPTER_WEIGHTS } else { folder::WEIGHTS }
    }

    fn check_target(&self, target: &Folder) -> Result<()> {
        let (other, problem) = if self.is_adapter {
            (folder::CONFIG, "would be taken for the saved adapter's model; save in another folder")
        } else {
            (
                folder::ADAPTER_CONFIG,
                "would be taken for the saved model's adapter; save in another folder",
            )
        };
        if target.has(other) {
            return Err(Error::io(&target.path(other), problem));
        }
        if self.options.merges
            && is_same(self.model.assets().origin.name.as_ref(), &target.path(""))
        {
            return Err(Error::io(
                &target.path(""),
                "holds the adapter's base model; merge into another folder",
            ));
        }
        if !self.options.overwrites {
            expect_no_model(&target.path(""))?;
        }
        Ok(())
    }

    fn write(&self, root: &Path) -> Result<()> {
        let config = root.join(self.config_name());
        let documents = self.documents().map_err(|error| error.in_file(&config))?;
        let target = Folder::at(root);
        self.check_target(&target)?;
        // These two only repeat `tokenizer.json`, so they are stale only if that changes.
        let tokenizer = documents.get(folder::TOKENIZER);
        let is_same_tokenizer =
            tokenizer.is_some() && target.text(folder::TOKENIZER).ok().as_ref() == tokenizer;
        let is_kept = |name| is_same_tokenizer && [folder::VOCAB, folder::MERGES].contains(&name);

        let mut transaction = Transaction::default();
        transaction.folder(root)?;
        // If only the weights differ, one rename takes the folder from the old model to the new.
        if !holds_documents(root, &documents) {
            transaction.file(&config, |file| file.write_all(UNFINISHED.as_bytes()))?;
        }
        let weights = root.join(self.weights_name());
        stage_finite_tensors(
            &mut transaction,
            &weights,
            &self.metadata()?,
            &self.types()?,
            self.loader(),
        )?;
        if !self.is_adapter {
            for path in shards_and_index(root) {
                transaction.remove(&path);
            }
        }
        // The config comes last, since it is what makes the folder load again.
        let others = folder::DOCUMENTS.into_iter().filter(|&name| name != folder::CONFIG);
        for name in others.chain([self.config_name()]) {
            let path = root.join(name);
            if let Some(text) = documents.get(name) {
                transaction.folder(path.parent().unwrap_or(root))?;
                transaction.file(&path, |file| file.write_all(text.as_bytes()))?;
            } else if !is_kept(name) && (path.is_symlink() || path.is_file()) {
                // Another model's template or settings would pass for this one's.
                transaction.remove(&path);
            }
        }
        transaction.commit()
    }

    fn hashes(&self) -> Result<BTreeMap<String, String>> {
        let documents = self.documents()?;
        let saved = Folder::in_memory("the saved model", documents.clone());
        let mut hashes = BTreeMap::new();
        for (name, text) in documents {
            if !saved.is_superseded(&name)? {
                hashes.insert(name, Hasher::default().bytes(text.as_bytes()).finish().to_string());
            }
        }
        let weights = safetensors::hash(&self.metadata()?, &self.types()?, self.loader())?;
        hashes.insert(self.weights_name().into(), weights.to_string());
        Ok(hashes)
    }

    fn documents(&self) -> Result<Documents> {
        let mut documents = self.model.documents_with_stops()?;
        let settings = match self.model.adapter_documents().filter(|_| self.is_adapter) {
            Some(own) => {
                let has_added_stops = !self.model.added_stops().is_empty();
                documents.retain(|name, _| has_added_stops && name == folder::GENERATION_CONFIG);
                documents = own.clone().into_iter().chain(documents).collect();
                let ModelFiles { name, revision, .. } = self.base()?;
                [("base_model_name_or_path", name.into()), ("revision", revision.into())]
            }
            None => {
                // `transformers` would otherwise convert the weights to the first model's type as it loads them.
                let name = if self.options.dtype == DType::BF16 { "bfloat16" } else { "float32" };
                ["dtype", "torch_dtype"].map(|key| (key, name.into()))
            }
        };
        let config = documents.entry(self.config_name().into()).or_default();
        *config = with_settings(config, settings)
            .map_err(|error| Error::invalid(error.to_string()).with_source(error))?;
        Ok(documents)
    }

    fn base(&self) -> Result<ModelFiles> {
        self.options.base.clone().map_or_else(|| ModelFiles::of_base(self.model), Ok)
    }

    fn metadata(&self) -> Result<Vec<(&'static str, String)>> {
        // This marks the tensors as being in PyTorch's layout.
        let mut entries = vec![("format", "pt".into())];
        if self.is_adapter
            && let base = self.base()?
            && base.origin() == OriginKind::Path
        {
            entries.push((BASE_METADATA, weights_hash(&base.files)));
        }
        Ok(entries)
    }

    /// The tensors that are written, and what their names gain in the file.
    fn parameters(&self) -> (&Parameters, &'static str) {
        let network = self.model.network();
        if self.is_adapter { (network.tuned(), PEFT_PREFIX) } else { (&network.parameters, "") }
    }

    fn types(&self) -> Result<Vec<(String, TensorType)>> {
        let (parameters, prefix) = self.parameters();
        let mut types = Vec::new();
        for name in parameters.names() {
            let ty = TensorType::new(self.options.dtype, parameters.shape(&name)?)?;
            types.push((format!("{prefix}{name}"), ty));
        }
        Ok(types)
    }

    /// A function that gives each tensor of the file, or an error once another thread has changed any.
    fn loader(&self) -> impl Fn(&str) -> Result<Tensor> {
        let (parameters, prefix) = self.parameters();
        let revision = self.model.revision();
        move |name| {
            let mut tensor = parameters.to_f32(&name[prefix.len()..])?;
            if self.options.merges {
                tensor = merge::merged(self.model, name, tensor)?;
            }
            self.model.expect_revision(revision)?;
            tensor.to_dtype(self.options.dtype)
        }
    }
}

/// Whether a folder has just these documents already.
fn holds_documents(root: &Path, documents: &Documents) -> bool {
    let target = Folder::at(root);
    let Ok(mut found) = target.documents() else { return false };
    found.extend(
        target.text(folder::ADAPTER_CONFIG).map(|text| (folder::ADAPTER_CONFIG.into(), text)),
    );
    found == *documents
}

/// The files of any sharded model in a folder. The index comes last, so that after a kill it still names what is left.
fn shards_and_index(root: &Path) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    if let Ok(index) = ShardIndex::read(&Folder::at(root)) {
        // An index can name any file, such as a checkpoint or the weights that are being saved.
        let is_shard = |name: &&str| name.ends_with(".safetensors") && *name != folder::WEIGHTS;
        paths.extend(index.shards().into_iter().filter(is_shard).map(|name| root.join(name)));
    }
    paths.push(root.join(folder::WEIGHTS_INDEX));
    paths.retain(|path| path.is_symlink() || path.is_file());
    paths
}

fn with_settings(
    config: &str,
    settings: [(&str, serde_json::Value); 2],
) -> serde_json::Result<String> {
    let mut config: serde_json::Map<_, _> = serde_json::from_str(config)?;
    config.extend(settings.map(|(key, value)| (key.into(), value)));
    Ok(serde_json::to_string_pretty(&sorted(config.into()))? + "\n")
}
