//! Verifying receipts' files: finding the model that each names, and loading each model once.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::path::{Path, PathBuf};

use isobit_core::{Error, Hash, Result, ensure};
use isobit_formats::folder::Folder;
use isobit_formats::output::{is_model_file, name_of};
use isobit_lm::{Activations, Model, OriginKind};
use isobit_runtime::Device;
use serde_json::json;

use crate::audit::ChosenModel;
use crate::escape::{printable_error, to_json};
use crate::paths::find_recorded;
use crate::{Receipt, Verification, VerifyOptions};

const MODEL_REMEDY: &str = "--model says where the receipt's model is";
const ADAPTER_REMEDY: &str = "--lora-adapter says where the receipt's adapter is";

/// What [`Receipt::verify_files`] found of one file.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FileVerification {
    /// The receipt's file.
    pub path: PathBuf,
    /// Its verification, or why it has none. The error names the file.
    pub result: Result<Verification>,
}

impl FileVerification {
    /// One line of JSON: the verification, or the `receipt` and the `error`, with `holds` false.
    pub fn to_json(&self) -> String {
        match &self.result {
            Ok(verification) => verification.to_json(),
            Err(error) => {
                let path = self.path.to_string_lossy();
                to_json(&json!({ "receipt": path, "holds": false, "error": error.to_string() }))
            }
        }
    }
}

/// An iterator that verifies a receipt each time it is asked. Those of one model come together, in their given order.
pub struct Verifications<'a> {
    options: &'a VerifyOptions,
    queue: VecDeque<Queued>,
    loader: Loader<'a>,
}

/// A file whose turn has not come.
struct Queued {
    path: PathBuf,
    receipt: Result<(Receipt, Hash)>,
    model: Result<WantedModel>,
}

/// What a receipt's model is loaded by.
#[derive(Clone, PartialEq, Eq, Hash)]
struct WantedModel {
    name: PathBuf,
    adapter: Option<PathBuf>,
    activations: Activations,
}

#[cfg(feature = "onnx")]
type SharedSession = std::sync::Arc<isobit_onnx::Session>;

/// Opens the device when it is first needed, and keeps the latest model. Failures are kept too, and not tried again.
struct Loader<'a> {
    open_device: Box<dyn Fn() -> Result<Device> + 'a>,
    device: Option<Result<Device>>,
    /// For each model, the longest context that a receipt needs.
    contexts: HashMap<WantedModel, usize>,
    latest: Option<(WantedModel, Result<Model>)>,
    #[cfg(feature = "onnx")]
    latest_session: Option<(PathBuf, Result<SharedSession>)>,
}

impl Receipt {
    /// Reads a receipt's file, finds and loads its model and data, and [verifies](Self::verify_with) it on a device.
    pub fn verify_file(
        path: impl AsRef<Path>,
        device: &Device,
        options: &VerifyOptions,
    ) -> Result<Verification> {
        let path = path.as_ref();
        ensure!(!path.is_dir(), "{} is a folder; verify each receipt in it", path.display());
        let queued = Queued::read(path.into(), options);
        let mut loader = Loader::new(|| Ok(device.clone()), [&queued]);
        queued.verify(options, &mut loader)
    }

    /// [`Self::verify_file`], for a receipt that is in no file. Its relative paths start from the working folder.
    pub fn verify_on(&self, device: &Device, options: &VerifyOptions) -> Result<Verification> {
        let wanted = self.wanted_model(None, options);
        let mut loader = Loader::new(|| Ok(device.clone()), []);
        loader.make_room(self, &wanted);
        self.verify_by(&mut loader, wanted, None, options)
    }

    fn wanted_model(&self, folder: Option<&Path>, options: &VerifyOptions) -> Result<WantedModel> {
        let name = find_model(self, folder, options)?;
        let mut adapter = options.adapter.clone();
        // An adapter names its own base, which is then nobody's choice.
        ensure!(
            !Folder::at(&name).is_adapter(),
            "{name:?} is an adapter; give --model its base model, and --lora-adapter the adapter"
        );
        // Whoever says which model it should be does not mean that model with an adapter of the receipt's choosing.
        if let Some(recorded) = &self.provenance.model.adapter
            && adapter.is_none()
            && options.model.is_none()
        {
            let path = find_recorded(recorded.name.as_ref(), folder)
                .map_err(|error| error.with_remedy(ADAPTER_REMEDY))?;
            if !path.is_dir() {
                return Err(
                    Error::not_found(&path, "there is no such folder").with_remedy(ADAPTER_REMEDY)
                );
            }
            adapter = Some(path);
        }
        Ok(WantedModel { name, adapter, activations: self.activations() })
    }

    fn verify_by(
        &self,
        loader: &mut Loader<'_>,
        wanted: Result<WantedModel>,
        folder: Option<&Path>,
        options: &VerifyOptions,
    ) -> Result<Verification> {
        let is_receipts_choice = options.model.is_none();
        match &self.record {
            #[cfg(feature = "onnx")]
            crate::receipt::Record::Onnx(record) => self.audit_with(|audit| {
                audit.run_onnx(record, options, is_receipts_choice, || {
                    loader.load_session(wanted?.name, options)
                })
            }),
            _ => self.audit(options, folder, || {
                Ok(ChosenModel {
                    model: loader.load(wanted?, options)?,
                    is_receipts_choice,
                    is_adapter_given: options.adapter.is_some(),
                })
            }),
        }
    }

    /// Verifies receipts' files, and the `.json` files in any folder among `paths`. This is what `isobit verify` runs.
    ///
    /// Each model is loaded once, and the device is opened only if there is something to recompute.
    pub fn verify_files<'a>(
        paths: &[impl AsRef<Path>],
        open_device: impl Fn() -> Result<Device> + 'a,
        options: &'a VerifyOptions,
    ) -> Result<Verifications<'a>> {
        let mut queue = Vec::new();
        for path in paths.iter().map(AsRef::as_ref) {
            if !path.is_dir() {
                queue.push(Queued::read(path.into(), options));
                continue;
            }
            for path in receipts_in(path)? {
                queue.push(Queued::read_regular(path, options));
            }
        }
        let mut first_places = HashMap::new();
        for (place, queued) in queue.iter().enumerate() {
            first_places.entry(queued.model.clone().ok()).or_insert(place);
        }
        queue.sort_by_key(|queued| first_places[&queued.model.clone().ok()]);
        let loader = Loader::new(open_device, &queue);
        Ok(Verifications { options, queue: queue.into(), loader })
    }
}

/// The `.json` files in a folder, but for hidden ones and a model's. Shorter names come first, so
/// `line-9.json` is before `line-10.json`.
fn receipts_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = isobit_formats::list_folder(folder)?;
    paths.retain(|path| {
        let name = name_of(path);
        name.ends_with(".json") && !name.starts_with('.') && !is_model_file(path)
    });
    if paths.is_empty() {
        return Err(Error::io(
            folder,
            "is a folder with no .json file; give a receipt, or a folder of them",
        ));
    }
    paths.sort_by_cached_key(|path| (path.as_os_str().len(), path.clone()));
    Ok(paths)
}

impl Queued {
    fn read(path: PathBuf, options: &VerifyOptions) -> Self {
        match Receipt::read_and_hash(&path) {
            Ok((receipt, hash)) => {
                let model = receipt.wanted_model(path.parent(), options);
                Self { path, receipt: Ok((receipt, hash)), model }
            }
            Err(error) => Self::unreadable(path, error),
        }
    }

    /// The caller did not name this file, and a pipe in a stranger's folder would wait for ever.
    fn read_regular(path: PathBuf, options: &VerifyOptions) -> Self {
        if path.is_file() {
            return Self::read(path, options);
        }
        let error = Error::io(&path, "is not a regular file");
        Self::unreadable(path, error)
    }

    fn unreadable(path: PathBuf, error: Error) -> Self {
        Self { path, receipt: Err(error.clone()), model: Err(error) }
    }

    fn verify(self, options: &VerifyOptions, loader: &mut Loader<'_>) -> Result<Verification> {
        let (receipt, hash) = self.receipt.map_err(printable_error)?;
        let verification = receipt.verify_by(loader, self.model, self.path.parent(), options);
        let mut verification =
            verification.map_err(|error| printable_error(error.about(self.path.display())))?;
        verification.file = Some((self.path, hash));
        Ok(verification)
    }
}

/// The name to load a receipt's model by. A receipt never changes the meaning of one that the caller gives.
fn find_model(
    receipt: &Receipt,
    receipt_folder: Option<&Path>,
    options: &VerifyOptions,
) -> Result<PathBuf> {
    let recorded = receipt.provenance.model.to_files();
    let Some(given) = &options.model else {
        let name = Path::new(receipt.model());
        if recorded.origin() != OriginKind::Path {
            return Ok(name.into());
        }
        return find_recorded(name, receipt_folder)
            .map_err(|error| error.with_remedy(MODEL_REMEDY));
    };
    // A folder with the id's name may be the caller's own copy, or may have come with the receipt.
    let text = given.to_string_lossy();
    let id = text.split('@').next().unwrap_or_default();
    ensure!(
        recorded.origin() != OriginKind::Hub || id != recorded.name || !given.exists(),
        "--model {text} is both the receipt's hub id and a path; write hf://{text} or ./{text}"
    );
    Ok(given.clone())
}

impl<'a> Loader<'a> {
    fn new<'q>(
        open_device: impl Fn() -> Result<Device> + 'a,
        queue: impl IntoIterator<Item = &'q Queued>,
    ) -> Self {
        let mut loader = Self {
            open_device: Box::new(open_device),
            device: None,
            contexts: HashMap::new(),
            latest: None,
            #[cfg(feature = "onnx")]
            latest_session: None,
        };
        for queued in queue {
            if let Ok((receipt, _)) = &queued.receipt {
                loader.make_room(receipt, &queued.model);
            }
        }
        loader
    }

    /// An edited receipt will not be replayed, so it must not make the others take more memory.
    fn make_room(&mut self, receipt: &Receipt, model: &Result<WantedModel>) {
        if let Ok(model) = model
            && receipt.is_consistent()
        {
            let context = self.contexts.entry(model.clone()).or_default();
            *context = receipt.context().max(*context);
        }
    }

    #[cfg(feature = "onnx")]
    fn load_session(&mut self, path: PathBuf, options: &VerifyOptions) -> Result<SharedSession> {
        self.latest = None;
        let latest = self.latest_session.take().filter(|(latest, _)| *latest == path);
        let session = match latest {
            Some((_, session)) => session,
            None => {
                let device = self.device.get_or_insert_with(&self.open_device).clone()?;
                let session = crate::onnx::load_session(&path, &device);
                options.report_load(session, &device, &path)
            }
        };
        self.latest_session = Some((path, session.clone()));
        session
    }

    fn load(&mut self, wanted: WantedModel, options: &VerifyOptions) -> Result<Model> {
        // An earlier model is dropped first, so that two are never in memory.
        #[cfg(feature = "onnx")]
        self.latest_session.take();
        if let Some((latest, model)) = self.latest.take()
            && latest == wanted
        {
            self.latest = Some((latest, model.clone()));
            return model;
        }
        let device = self.device.get_or_insert_with(&self.open_device).clone()?;
        let model_options =
            options.model_options.clone().for_receipts(true).activations(wanted.activations);
        let model_options = match &wanted.adapter {
            Some(folder) => model_options.lora_adapter(folder),
            None => model_options.stored_adapter(None),
        };
        let model_options = match options.context {
            Some(tokens) => model_options.context(tokens),
            None => model_options.context_up_to(self.contexts[&wanted]),
        };
        let mut model = Model::load_with(&wanted.name, &device, &model_options);
        if model.is_err() && wanted.activations != Activations::F32 {
            // A model that is not quantised is still compared with the receipt's, so that the verdict names it.
            let unquantised = model_options.activations(Activations::F32);
            model = model.or_else(|error| {
                Model::load_with(&wanted.name, &device, &unquantised).map_err(|_| error)
            });
        }
        let model = options.report_load(model, &device, &wanted.name);
        self.latest = Some((wanted, model.clone()));
        model
    }
}

impl VerifyOptions {
    /// Tells the caller that a model has loaded, or adds the remedy to the error.
    fn report_load<T>(&self, loaded: Result<T>, device: &Device, name: &Path) -> Result<T> {
        match (&loaded, &self.on_load) {
            (Ok(_), Some(report)) => report(device, name),
            (Err(error), _) if self.model.is_none() => {
                return Err(error.clone().with_remedy(MODEL_REMEDY));
            }
            _ => {}
        }
        loaded
    }
}

impl Iterator for Verifications<'_> {
    type Item = FileVerification;

    fn next(&mut self) -> Option<FileVerification> {
        let queued = self.queue.pop_front()?;
        let path = queued.path.clone();
        Some(FileVerification { path, result: queued.verify(self.options, &mut self.loader) })
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.queue.len(), Some(self.queue.len()))
    }
}

impl ExactSizeIterator for Verifications<'_> {}

impl fmt::Debug for Verifications<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Verifications({} left)", self.queue.len())
    }
}
