//! An open device: a backend's driver, its kernels, and what the programs compiled for it share.

use std::fmt;
use std::sync::Arc;

use isobit_core::float::with_standard_mode;
use isobit_core::internal::LoadedPlugin;
use isobit_core::{Attrs, DeviceInfo, DeviceOptions, Driver, Graph, Registry, Result, Tensor};
use isobit_energy::{Meter, MeterOptions};
use parking_lot::Mutex;

use crate::constant_cache::ConstantCache;
use crate::recording::ActiveLogs;
use crate::{CompileOptions, Plan, Program, compiler};

/// A device that graphs are compiled for. Clones share its threads and its packed constants.
#[derive(Clone)]
pub struct Device(Arc<OpenDevice>);

struct OpenDevice {
    backend: String,
    options: DeviceOptions,
    registry: Registry,
    driver: Arc<dyn Driver>,
    constants: ConstantCache,
    /// The energy meter, which is opened when it is first needed.
    meter: Mutex<Option<Meter>>,
    logs: ActiveLogs,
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
        let implementation = registry.backend(backend)?;
        let registry = registry.for_device(backend, options)?;
        // Threads that the backend starts inherit the floating-point mode.
        let driver = with_standard_mode(|| implementation.open(options));
        let driver = driver.map_err(|error| error.about(backend))?;
        Ok(Self::new(registry, backend, options, driver))
    }

    /// Opens a device that has failed its self-test, for the conformance suite.
    #[doc(hidden)]
    pub fn open_untested(
        registry: &Registry,
        backend: &str,
        options: &DeviceOptions,
    ) -> Result<Self> {
        let implementation = registry.backend(backend)?;
        let driver = with_standard_mode(|| implementation.open_untested(options));
        let driver = driver.map_err(|error| error.about(backend))?;
        Ok(Self::new(registry.ungated(), backend, options, driver))
    }

    /// Opens a stand-in that needs no hardware. Its programs can be [exported](Program::export), not run.
    pub fn open_for_export(backend: &str, options: &DeviceOptions) -> Result<Self> {
        let registry = Registry::linked()?;
        let driver = registry.backend(backend)?.open_for_export(options);
        let driver = driver.map_err(|error| error.about(backend))?;
        Ok(Self::new(registry.clone(), backend, options, driver))
    }

    /// A device with other kernels and its own constants, on a driver that is open already.
    #[doc(hidden)]
    pub fn new(
        registry: Registry,
        backend: &str,
        options: &DeviceOptions,
        driver: Arc<dyn Driver>,
    ) -> Self {
        Self(Arc::new(OpenDevice {
            backend: backend.into(),
            options: options.clone(),
            registry,
            driver,
            constants: ConstantCache::default(),
            meter: Mutex::default(),
            logs: ActiveLogs::default(),
        }))
    }

    /// The backend's name.
    pub fn backend(&self) -> &str {
        &self.0.backend
    }

    /// The options that the device was opened with.
    pub fn options(&self) -> &DeviceOptions {
        &self.0.options
    }

    /// The driver's description of the device.
    pub fn info(&self) -> DeviceInfo {
        self.0.driver.info()
    }

    /// About how many more bytes the device can hold, if its driver knows.
    #[doc(hidden)]
    pub fn free_memory(&self) -> Option<u64> {
        self.driver().free_memory()
    }

    /// The energy meter that traces and recordings read.
    ///
    /// Unless [`Self::open_meter`] has been called, the first call opens a meter with the default options.
    pub fn meter(&self) -> Result<Meter> {
        let mut current = self.0.meter.lock();
        if let Some(meter) = &*current {
            return Ok(meter.clone());
        }
        let meter = Meter::open(&self.info(), &MeterOptions::new())?;
        *current = Some(meter.clone());
        Ok(meter)
    }

    /// Replaces the device's energy meter by one that is opened with these options.
    pub fn open_meter(&self, options: &MeterOptions) -> Result<Meter> {
        let meter = Meter::open(&self.info(), options)?;
        *self.0.meter.lock() = Some(meter.clone());
        Ok(meter)
    }

    /// Compiles a graph with exact kernels, and packs its constants.
    pub fn compile(&self, graph: &Graph) -> Result<Program> {
        self.compile_with(graph, &CompileOptions::new())
    }

    /// Compiles a graph with options.
    pub fn compile_with(&self, graph: &Graph, options: &CompileOptions) -> Result<Program> {
        with_standard_mode(|| Program::compile(self, graph, options))
    }

    /// The plan that [`Self::compile_with`] would make, with no constant packed.
    #[doc(hidden)]
    pub fn plan(&self, graph: &Graph, options: &CompileOptions) -> Result<Plan> {
        with_standard_mode(|| compiler::compile(self, graph, options))
    }

    /// Runs one op, by name. This compiles each time, so it suits tests and tools.
    pub fn eval(&self, op: &str, inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
        let mut graph = Graph::new();
        let inputs: Vec<_> = inputs.iter().map(|input| graph.constant(input.clone())).collect();
        let outputs = graph.apply(self.registry().op(op)?, &inputs, attrs)?;
        for (number, output) in outputs.into_iter().enumerate() {
            graph.output(&number.to_string(), output)?;
        }
        self.compile(&graph)?.run(&[])
    }

    /// The shared libraries that were loaded when the device opened.
    #[doc(hidden)]
    pub fn plugins(&self) -> &[LoadedPlugin] {
        self.registry().plugins()
    }

    pub(crate) fn registry(&self) -> &Registry {
        &self.0.registry
    }

    pub(crate) fn driver(&self) -> &dyn Driver {
        &*self.0.driver
    }

    pub(crate) fn shared_driver(&self) -> &Arc<dyn Driver> {
        &self.0.driver
    }

    pub(crate) fn constants(&self) -> &ConstantCache {
        &self.0.constants
    }

    pub(crate) fn logs(&self) -> &ActiveLogs {
        &self.0.logs
    }

    /// Whether both are clones of one open device, and so can use each other's buffers.
    pub(crate) fn is_same(&self, other: &Device) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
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
