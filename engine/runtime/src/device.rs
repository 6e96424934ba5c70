//! An open backend.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Weak};

use isobit_core::float::with_standard_mode;
use isobit_core::{
    Attrs, Buffer, Constant, DeviceInfo, DeviceOptions, Driver, Graph, Layout, Registry, Result,
    Tensor, TensorType,
};
use isobit_energy::{Meter, MeterOptions};
use parking_lot::Mutex;

use crate::recording::Logs;
use crate::region::Region;
use crate::{CompileOptions, Program};

/// A device that graphs are compiled for. Clones share its threads and its packed constants.
#[derive(Clone)]
pub struct Device(Arc<Inner>);

struct Inner {
    backend: String,
    options: DeviceOptions,
    registry: Registry,
    driver: Arc<dyn Driver>,
    constants: Mutex<Constants>,
    /// Opened when it is first needed.
    meter: Mutex<Option<Meter>>,
    logs: Logs,
}

/// A constant's id and, if it is packed, the layout's key and the shape that it was packed as.
type PackedKey = (u64, Option<(String, TensorType)>);

/// The constants that live programs hold.
#[derive(Default)]
struct Constants {
    packed: HashMap<PackedKey, Weak<dyn Buffer>>,
    /// The size at which entries of dropped programs are next cleared out.
    sweep_at: usize,
}

impl Device {
    /// Opens a backend's default device: `reference`, `cpu`, or any other that is linked.
    pub fn open(backend: &str) -> Result<Self> {
        Self::open_with(backend, &DeviceOptions::new())
    }

    /// Opens a device with options, such as `threads`.
    pub fn open_with(backend: &str, options: &DeviceOptions) -> Result<Self> {
        Self::open_in(Registry::linked()?, backend, options)
    }

    /// Opens a device that takes its backend and kernels from `registry`.
    pub fn open_in(registry: &Registry, backend: &str, options: &DeviceOptions) -> Result<Self> {
        let (found, registry) =
            (registry.backend(backend)?, registry.for_device(backend, options)?);
        Self::new(registry, backend, options, with_standard_mode(|| found.open(options)))
    }

    /// Opens a stand-in that needs no hardware. Its programs can be [exported](Program::export), not run.
    pub fn open_for_export(backend: &str, options: &DeviceOptions) -> Result<Self> {
        let registry = Registry::linked()?;
        Self::new(
            registry.clone(),
            backend,
            options,
            registry.backend(backend)?.open_for_export(options),
        )
    }

    fn new(
        registry: Registry,
        backend: &str,
        options: &DeviceOptions,
        driver: Result<Arc<dyn Driver>>,
    ) -> Result<Self> {
        let driver = driver.map_err(|error| error.about(backend))?;
        Ok(Self(Arc::new(Inner {
            backend: backend.into(),
            options: options.clone(),
            registry,
            driver,
            constants: Mutex::default(),
            meter: Mutex::default(),
            logs: Logs::default(),
        })))
    }

    /// The backend's name.
    pub fn backend(&self) -> &str {
        &self.0.backend
    }

    /// The options that it was opened with.
    pub fn options(&self) -> &DeviceOptions {
        &self.0.options
    }

    /// What the device is.
    pub fn info(&self) -> DeviceInfo {
        self.0.driver.info()
    }

    /// The meter of its traces and recordings. Unless one was set, the first call opens the default.
    pub fn meter(&self) -> Result<Meter> {
        let mut meter = self.0.meter.lock();
        let open = || Meter::open(&self.info(), &MeterOptions::new());
        let found = meter.take().map_or_else(open, Ok)?;
        Ok(meter.insert(found).clone())
    }

    /// Opens its meter afresh, with these options.
    pub fn open_meter(&self, options: &MeterOptions) -> Result<Meter> {
        let meter = Meter::open(&self.info(), options)?;
        Ok(self.0.meter.lock().insert(meter).clone())
    }

    /// Compiles a graph with exact kernels, and packs its constants.
    pub fn compile(&self, graph: &Graph) -> Result<Program> {
        self.compile_with(graph, &CompileOptions::new())
    }

    /// Compiles a graph with options.
    pub fn compile_with(&self, graph: &Graph, options: &CompileOptions) -> Result<Program> {
        with_standard_mode(|| Program::compile(self, graph, options))
    }

    /// Runs one op, by name. This compiles each time, so it suits tests and tools.
    pub fn eval(&self, op: &str, inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
        let mut graph = Graph::new();
        let values: Vec<_> = inputs.iter().map(|input| graph.constant(input.clone())).collect();
        for (i, output) in
            graph.apply(self.registry().op(op)?, &values, attrs)?.into_iter().enumerate()
        {
            graph.output(&i.to_string(), output)?;
        }
        self.compile(&graph)?.run(&[])
    }

    pub(crate) fn registry(&self) -> &Registry {
        &self.0.registry
    }

    pub(crate) fn logs(&self) -> &Logs {
        &self.0.logs
    }

    pub(crate) fn driver(&self) -> &dyn Driver {
        &*self.0.driver
    }

    pub(crate) fn is(&self, other: &Device) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// A constant on the device, seen as `ty`. Without guard bands, one copy serves every program.
    pub(crate) fn constant(
        &self,
        constant: &Constant,
        ty: &TensorType,
        layout: Option<&dyn Layout>,
        band: usize,
    ) -> Result<Region> {
        let len = layout.map_or(ty.byte_len(), |layout| layout.byte_len(ty));
        let upload = || {
            let tensor = constant.load()?.reshape(ty.shape())?;
            self.driver().upload(len + 2 * band, &mut |bytes| {
                let bytes = &mut bytes[band..][..len];
                match layout {
                    Some(layout) => layout.pack(&tensor, bytes)?,
                    None => bytes.copy_from_slice(tensor.bytes()),
                }
                Ok(())
            })
        };
        if band > 0 {
            return Ok(Region { buffer: upload()?, band, len });
        }

        let key = (constant.id(), layout.map(|layout| (layout.key(), ty.clone())));
        let mut constants = self.0.constants.lock();
        if let Some(buffer) = constants.packed.get(&key).and_then(Weak::upgrade) {
            return Ok(Region { buffer, band, len });
        }
        if constants.packed.len() >= constants.sweep_at {
            constants.packed.retain(|_, buffer| buffer.strong_count() > 0);
            constants.sweep_at = 2 * constants.packed.len() + 64;
        }
        let buffer = upload()?;
        constants.packed.insert(key, Arc::downgrade(&buffer));
        Ok(Region { buffer, band, len })
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.backend(), self.info().description())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
