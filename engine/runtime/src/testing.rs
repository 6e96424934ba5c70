//! What the unit tests share: the reference device with fake kernels added, and ways to read a plan.

// Linking a backend is what registers it.
use isobit_backend_reference as _;
use isobit_core::{
    DType, DeviceOptions, Error, FloatFormat, Grade, Graph, Kernel, Lowering, Precision, Registry,
    Result, Site, Tensor, Value,
};

use crate::{CompileOptions, Device, Plan, compiler};

const BACKEND: &str = "reference";

/// A kernel for the reference backend, whose own kernels have priority 0 and are named after their ops.
///
/// It computes with the reference's kernel for the same op. If there is none, it can be planned but not run.
#[derive(Clone, Copy)]
pub(crate) struct FakeKernel {
    name: &'static str,
    op: &'static str,
    priority: i32,
    grade: Grade,
    adjust: fn(Lowering) -> Result<Lowering>,
}

impl FakeKernel {
    /// An exact kernel that accepts every call.
    pub(crate) fn new(name: &'static str, op: &'static str, priority: i32) -> Self {
        Self { name, op, priority, grade: Grade::Exact, adjust: Ok }
    }

    pub(crate) fn bounded(self) -> Self {
        Self { grade: Grade::Bounded(Precision::uniform(FloatFormat::F16)), ..self }
    }

    /// Passes each lowering through `adjust`, which may change it or fail.
    pub(crate) fn adjusted(self, adjust: fn(Lowering) -> Result<Lowering>) -> Self {
        Self { adjust, ..self }
    }

    pub(crate) fn declining(self) -> Self {
        self.adjusted(|_| Err(Error::unsupported("not this shape")))
    }
}

impl Kernel for FakeKernel {
    fn name(&self) -> &str {
        self.name
    }

    fn backend(&self) -> &str {
        BACKEND
    }

    fn op(&self) -> &str {
        self.op
    }

    fn priority(&self) -> i32 {
        self.priority
    }

    fn grade(&self) -> Grade {
        self.grade
    }

    fn lower(&self, site: &Site<'_>) -> Result<Lowering> {
        let lowering = match Registry::linked()?.kernels_for(BACKEND, self.op).first() {
            Some(reference) => reference.lower(site)?,
            None => Lowering::new(()),
        };
        (self.adjust)(lowering)
    }
}

/// The reference device, which has a kernel for each primitive and none for a composite op.
pub(crate) fn reference() -> Device {
    device_with(&[])
}

/// The reference device with more kernels.
pub(crate) fn device_with(kernels: &[FakeKernel]) -> Device {
    device_from(Registry::linked().unwrap().clone(), kernels)
}

pub(crate) fn device_from(mut registry: Registry, kernels: &[FakeKernel]) -> Device {
    for &kernel in kernels {
        registry.add_kernel(Box::leak(Box::new(kernel))).unwrap();
    }
    Device::open_in(&registry, BACKEND, &DeviceOptions::new()).unwrap()
}

/// Runs every pass, with the default options.
pub(crate) fn plan(device: &Device, graph: &Graph) -> Result<Plan> {
    compiler::compile(device, graph, &CompileOptions::new())
}

/// The name of each launch's kernel.
pub(crate) fn kernel_names(plan: &Plan) -> Vec<&'static str> {
    plan.launches().iter().map(|launch| launch.kernel.name()).collect()
}

/// Each launch as `kernel: outputs = inputs`, with memory named as in a printed plan.
pub(crate) fn listing(plan: &Plan) -> Vec<String> {
    let launches = plan.launches().iter();
    launches.map(|launch| format!("{}: {}", launch.kernel.name(), plan.dataflow(launch))).collect()
}

pub(crate) fn f32_input(graph: &mut Graph, name: &str, shape: &[usize]) -> Result<Value> {
    graph.input(name, DType::F32, shape)
}

pub(crate) fn vector(values: &[f32]) -> Tensor {
    Tensor::new([values.len()], values).unwrap()
}
