//! Core ML, through its public API.
//!
//! Every method of its bindings is `unsafe`. The blocks here call them with live objects and as Apple documents, and
//! say whatever more they rely on.

use std::cell::RefCell;
use std::ffi::c_void;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::{Arc, mpsc};

use block2::RcBlock;
use isobit_core::{DeviceInfo, Error, Hardware, Result};
use objc2::rc::{Retained, autoreleasepool};
use objc2::runtime::{AnyClass, AnyObject, ProtocolObject};
use objc2::{AnyThread, available};
use objc2_core_ml::{
    MLComputeDeviceProtocol, MLComputePlan, MLComputeUnits, MLDictionaryFeatureProvider,
    MLFeatureProvider, MLModel, MLModelConfiguration, MLMultiArray, MLMultiArrayDataType,
    MLPredictionOptions, MLState,
};
use objc2_foundation::{
    NSArray, NSDictionary, NSError, NSNumber, NSObjectProtocol, NSString, NSURL,
};
use parking_lot::Mutex;

use super::{
    Array, Engine, LoadedModel, Placement, PredictionStats, Session, cache, failure, unavailable,
};

pub(super) struct CoreMl {
    units: MLComputeUnits,
}

fn core_ml_error(error: Retained<NSError>) -> Error {
    failure(format!(
        "Core ML: {} ({} {}, {:?})",
        error.localizedDescription(),
        error.domain(),
        error.code(),
        error.userInfo()
    ))
}

fn url(path: &Path) -> Retained<NSURL> {
    NSURL::fileURLWithPath(&NSString::from_str(&path.to_string_lossy()))
}

fn device_name(device: &ProtocolObject<dyn MLComputeDeviceProtocol>) -> &'static str {
    let kinds = [(c"MLNeuralEngineComputeDevice", "Neural Engine"), (c"MLGPUComputeDevice", "GPU")];
    let is_kind = |class| AnyClass::get(class).is_some_and(|class| device.isKindOfClass(class));
    kinds.into_iter().find(|(class, _)| is_kind(class)).map_or("CPU", |(_, name)| name)
}

fn configuration(units: MLComputeUnits) -> Retained<MLModelConfiguration> {
    // SAFETY: see the module.
    unsafe {
        let configuration = MLModelConfiguration::new();
        configuration.setComputeUnits(units);
        configuration
    }
}

impl CoreMl {
    pub(super) fn open(cpu_only: bool) -> Result<Self> {
        if !available!(macos = 15.0) {
            return Err(unavailable("Core ML has resident state only from macOS 15"));
        }
        // SAFETY: see the module.
        let devices = unsafe { MLModel::availableComputeDevices() };
        let uses_neural_engine =
            !cpu_only && devices.iter().any(|device| device_name(&device) == "Neural Engine");
        // There is no setting for the Neural Engine alone.
        Ok(Self {
            units: if uses_neural_engine {
                MLComputeUnits::CPUAndNeuralEngine
            } else {
                MLComputeUnits::CPUOnly
            },
        })
    }

    fn open_compiled(&self, compiled: Compiled) -> Result<Arc<dyn LoadedModel>> {
        // SAFETY: see the module.
        let model = unsafe {
            MLModel::modelWithContentsOfURL_configuration_error(
                &url(&compiled.path),
                &configuration(self.units),
            )
        };
        Ok(Arc::new(Program {
            model: Mutex::new(Sendable(model.map_err(core_ml_error)?)),
            compiled,
            units: self.units,
        }))
    }

    /// Opens a package's cached compilation. One that does not load, as after an upgrade of the system, is deleted.
    fn open_cached(&self, package: &Path) -> Option<Arc<dyn LoadedModel>> {
        let folder = std::env::home_dir()?.join("Library/Caches/isobit/coreml");
        let path = cache::compiled(package, &folder, || compile(package)).ok()?;
        let loaded = self.open_compiled(Compiled { path: path.clone(), is_temporary: false });
        loaded.inspect_err(|_| drop(Compiled { path, is_temporary: true })).ok()
    }
}

fn compile(package: &Path) -> Result<PathBuf> {
    // SAFETY: see the module. Its replacement only adds a callback, which we would wait for.
    #[allow(deprecated)]
    let compiled =
        unsafe { MLModel::compileModelAtURL_error(&url(package)) }.map_err(core_ml_error)?;
    compiled
        .path()
        .map(|path| path.to_string().into())
        .ok_or_else(|| failure("Core ML gave no path"))
}

impl Engine for CoreMl {
    fn info(&self) -> DeviceInfo {
        if self.units == MLComputeUnits::CPUAndNeuralEngine {
            DeviceInfo::new("Core ML, on the CPU and the Neural Engine").on(Hardware::NeuralEngine)
        } else {
            DeviceInfo::new("Core ML, on the CPU alone").on(Hardware::cpu(1))
        }
    }

    fn load(&self, path: &Path, keep: bool) -> Result<Arc<dyn LoadedModel>> {
        autoreleasepool(|_| {
            if path.extension().is_some_and(|kind| kind == "mlmodelc") {
                return self.open_compiled(Compiled { path: path.into(), is_temporary: false });
            }
            let cached = keep.then(|| self.open_cached(path)).flatten();
            cached.map_or_else(
                || self.open_compiled(Compiled { path: compile(path)?, is_temporary: true }),
                Ok,
            )
        })
    }
}

struct Compiled {
    path: PathBuf,
    /// Whether the folder is deleted when this is dropped.
    is_temporary: bool,
}

impl Drop for Compiled {
    fn drop(&mut self) {
        // The system clears its temporary folder in the end.
        let _ = self.is_temporary.then(|| std::fs::remove_dir_all(&self.path));
    }
}

struct Sendable<T>(Retained<T>);

// SAFETY: a model or a state may be used from any thread, by one at a time.
unsafe impl<T> Send for Sendable<T> {}

struct Program {
    model: Mutex<Sendable<MLModel>>,
    compiled: Compiled,
    units: MLComputeUnits,
}

impl LoadedModel for Program {
    fn session(self: Arc<Self>) -> Result<Box<dyn Session>> {
        let state = autoreleasepool(|_| {
            let model = self.model.lock();
            // SAFETY: see the module.
            unsafe {
                (model.0.modelDescription().stateDescriptionsByName().count() > 0)
                    .then(|| Sendable(model.0.newState()))
            }
        });
        Ok(Box::new(CoreMlSession { program: self, state }))
    }

    fn placements(&self) -> Result<Vec<Placement>> {
        let (send, receive) = mpsc::channel();
        let handler = RcBlock::new(move |plan: *mut MLComputePlan, error: *mut NSError| {
            // SAFETY: each pointer is null, or lives for this call.
            let found = unsafe {
                plan.as_ref().and_then(placements).ok_or_else(|| {
                    Retained::retain(error).map_or(failure("Core ML gave no plan"), core_ml_error)
                })
            };
            // The caller is waiting.
            let _ = send.send(found);
        });
        // SAFETY: see the module. The handler may run on any thread.
        unsafe {
            MLComputePlan::loadContentsOfURL_configuration_completionHandler(
                &url(&self.compiled.path),
                &configuration(self.units),
                &handler,
            )
        };
        drop(handler);
        receive.recv().map_err(|_| failure("Core ML gave no plan"))?
    }
}

/// Constants have no device, and are left out.
fn placements(plan: &MLComputePlan) -> Option<Vec<Placement>> {
    // SAFETY: see the module.
    unsafe {
        let main = plan
            .modelStructure()
            .program()?
            .functions()
            .objectForKey(&NSString::from_str("main"))?;
        let place = |operation: Retained<_>| {
            let device =
                plan.computeDeviceUsageForMLProgramOperation(&operation)?.preferredComputeDevice();
            Some(Placement::new(operation.operatorName().to_string(), device_name(&device)))
        };
        Some(main.block().operations().iter().filter_map(place).collect())
    }
}

struct CoreMlSession {
    state: Option<Sendable<MLState>>,
    program: Arc<Program>,
}

fn numbers(values: &[usize]) -> Retained<NSArray<NSNumber>> {
    NSArray::from_retained_slice(
        &values.iter().map(|&value| NSNumber::new_usize(value)).collect::<Vec<_>>(),
    )
}

/// Arrays by name, over our own memory. Core ML may hold them for a while after a prediction, so each keeps its memory.
fn wrap<'a>(
    arrays: impl Iterator<Item = &'a Array>,
) -> Result<Retained<NSDictionary<NSString, AnyObject>>> {
    let mut names = Vec::new();
    let mut objects = Vec::<Retained<AnyObject>>::new();
    for array in arrays {
        let kind =
            if array.is_int { MLMultiArrayDataType::Int32 } else { MLMultiArrayDataType::Float16 };
        let shape = numbers(array.shape());
        let strides = numbers(&isobit_ops::shape::strides(array.shape()));
        let (start, pages) = array.lend();
        let keeper = RcBlock::new(move |_: NonNull<c_void>| {
            let _held = &pages;
        });
        // SAFETY: the memory has that shape, and lasts as long as the block, which any thread may drop.
        let wrapped = unsafe {
            MLMultiArray::initWithDataPointer_shape_dataType_strides_deallocator_error(
                MLMultiArray::alloc(),
                start,
                &shape,
                kind,
                &strides,
                Some(&keeper),
            )
        };
        objects.push(wrapped.map_err(core_ml_error)?.into());
        names.push(NSString::from_str(&array.name));
    }
    Ok(NSDictionary::from_retained_objects(
        &names.iter().map(|name| &**name).collect::<Vec<_>>(),
        &objects,
    ))
}

/// Brings a result into `to`. Returns whether that took a copy, because Core ML did not use `to` as its backing.
fn collect(result: &MLMultiArray, to: &mut Array) -> Result<bool> {
    let sizes = |list: Retained<NSArray<NSNumber>>| {
        list.iter().map(|number| number.as_usize()).collect::<Vec<_>>()
    };
    // SAFETY: see the module.
    let (kind, shape, strides) =
        unsafe { (result.dataType(), sizes(result.shape()), sizes(result.strides())) };
    if kind != MLMultiArrayDataType::Float16 {
        return Err(failure(format!("`{}` did not come as fp16", to.name)));
    }
    let found = RefCell::new((to, Err(failure("Core ML gave no bytes"))));
    let handler = RcBlock::new(|start: NonNull<c_void>, len: isize| {
        let (to, copied) = &mut *found.borrow_mut();
        *copied = if start.as_ptr().addr() == to.bytes().as_ptr().addr() {
            Ok(false)
        } else {
            // SAFETY: the bytes live for this call, and are not ours.
            to.copy_from(
                unsafe { std::slice::from_raw_parts(start.as_ptr().cast(), len as usize) },
                &shape,
                &strides,
            )
            .map(|()| true)
        };
    });
    // SAFETY: the handler runs before this returns.
    unsafe { result.getBytesWithHandler(&handler) };
    drop(handler);
    found.into_inner().1
}

impl Session for CoreMlSession {
    fn predict(
        &mut self,
        inputs: &[&Array],
        outputs: &mut [&mut Array],
    ) -> Result<PredictionStats> {
        autoreleasepool(|_| {
            let model = self.program.model.lock();
            let mut stats = PredictionStats::default();
            // SAFETY: the arrays are borrowed until the prediction is over, and Core ML only reads the inputs.
            unsafe {
                let given = wrap(inputs.iter().copied())?;
                let given = MLDictionaryFeatureProvider::initWithDictionary_error(
                    MLDictionaryFeatureProvider::alloc(),
                    &given,
                )
                .map_err(core_ml_error)?;
                let given = ProtocolObject::from_ref(&*given);
                let options = MLPredictionOptions::new();
                options.setOutputBackings(&*wrap(outputs.iter().map(|array| &**array))?);
                let results = match &self.state {
                    Some(state) => model
                        .0
                        .predictionFromFeatures_usingState_options_error(given, &state.0, &options),
                    None => model.0.predictionFromFeatures_options_error(given, &options),
                };
                let results = results.map_err(core_ml_error)?;
                for array in outputs {
                    let result = results
                        .featureValueForName(&NSString::from_str(&array.name))
                        .and_then(|value| value.multiArrayValue());
                    let result = result.ok_or_else(|| {
                        failure(format!("the package has no output `{}`", array.name))
                    })?;
                    stats.copied += usize::from(collect(&result, array)?);
                }
            }
            Ok(stats)
        })
    }
}
