//! Test kernels that start from the right answer, so that each differs from it in one way only.

use std::sync::OnceLock;

use isobit_backend_cpu::{Task, Work};
use isobit_conformance::{Outcome, Report, Suite};
use isobit_core::{
    Call, DType, DeviceOptions, Error, FloatFormat, Grade, Kernel, Lowering, Precision, Registry,
    Result, Site, Tensor,
};
use isobit_ops::shape::MatmulShape;
use isobit_runtime::Device;

pub(crate) const BOUNDED: Grade = Grade::Bounded(Precision::uniform(FloatFormat::F32));

/// A launch as a test kernel sees it. Narrow inputs are widened.
pub(crate) struct Launch<'a> {
    pub(crate) call: &'a Call,
    pub(crate) task: &'a Task<'a>,
    pub(crate) threads: usize,
    pub(crate) inputs: Vec<Tensor>,
    pub(crate) first_is_constant: bool,
    /// Lasts from one step of a program to the next.
    pub(crate) memory: &'a OnceLock<Vec<Tensor>>,
}

impl Launch<'_> {
    pub(crate) fn floats(&self, input: usize) -> &[f32] {
        self.inputs[input].values().unwrap()
    }

    /// Replaces each element of an input, given its index and all the old elements.
    pub(crate) fn change<T: isobit_core::Element>(
        &mut self,
        input: usize,
        new: impl Fn(usize, &[T]) -> T,
    ) -> &mut Self {
        let old = self.inputs[input].values::<T>().unwrap();
        self.inputs[input] = Tensor::new(
            self.inputs[input].shape(),
            &(0..old.len()).map(|i| new(i, old)).collect::<Vec<_>>(),
        )
        .unwrap();
        self
    }

    /// The reference's answer for the inputs as they now are. An i32 comes as its bits.
    pub(crate) fn right(&self) -> Vec<f32> {
        let outputs = Device::open("reference")
            .unwrap()
            .eval(self.call.op().name(), &self.inputs, self.call.attrs())
            .unwrap();
        outputs[0].bytes().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
    }

    pub(crate) fn map(&self, f: impl Fn(f32) -> f32) -> Vec<f32> {
        self.floats(0).iter().map(|&x| f(x)).collect()
    }

    pub(crate) fn rows(&self) -> impl Iterator<Item = &[f32]> {
        let n = self.inputs[0].ty().row_len();
        let rows = self.inputs[0].shape().iter().rev().skip(1).product();
        (0..rows).map(move |row| &self.floats(0)[row * n..][..n])
    }

    /// A matmul with another dot product.
    pub(crate) fn matmul(&self, dot: impl Fn(&[(f32, f32)]) -> f32) -> Vec<f32> {
        let (s, a, b) = (MatmulShape::of(self.call).unwrap(), self.floats(0), self.floats(1));
        let element = |index: usize| {
            let ((a0, b0), i, j) = (s.offsets(index / (s.m * s.n)), index / s.n % s.m, index % s.n);
            let pair = |k| {
                (
                    a[a0 + i * s.a_strides[0] + k * s.a_strides[1]],
                    b[b0 + k * s.b_strides[0] + j * s.b_strides[1]],
                )
            };
            dot(&(0..s.k).map(pair).collect::<Vec<_>>())
        };
        (0..s.batches * s.m * s.n).map(element).collect()
    }
}

/// Gives the first elements of the output. The rest stay unwritten.
pub(crate) type Compute = fn(&mut Launch<'_>) -> Vec<f32>;

#[derive(Clone)]
pub(crate) struct Shadow {
    pub(crate) name: String,
    pub(crate) op: &'static str,
    pub(crate) grade: Grade,
    pub(crate) takes: fn(&Call) -> bool,
    pub(crate) compute: Compute,
    /// Whether it gets all that an outside kernel does. Most faults are found without that, in far less time.
    pub(crate) is_outside: bool,
}

impl Shadow {
    pub(crate) fn new(name: &str, op: &'static str, grade: Grade, compute: Compute) -> Self {
        Self {
            name: name.into(),
            op,
            grade,
            takes: |call| call.inputs()[0].dtype() == DType::F32,
            compute,
            is_outside: false,
        }
    }

    /// Declines large calls. A shadow is a hundred times slower than a kernel, and one that passes gets every case.
    pub(crate) fn sparing(self) -> Self {
        let takes = |call: &Call| {
            let operations = call.op().cost(call).map_or(0.0, |cost| cost.operations);
            call.inputs()[0].dtype() == DType::F32 && operations < 2e6
        };
        Self { takes, ..self }
    }
}

impl Kernel for Shadow {
    fn name(&self) -> &str {
        &self.name
    }

    fn backend(&self) -> &str {
        "cpu"
    }

    fn op(&self) -> &str {
        self.op
    }

    fn priority(&self) -> i32 {
        -1
    }

    fn grade(&self) -> Grade {
        self.grade
    }

    fn is_built_in(&self) -> bool {
        !self.is_outside
    }

    fn lower(&self, site: &Site<'_>) -> Result<Lowering> {
        if !(self.takes)(site.call()) {
            return Err(Error::unsupported("not this call"));
        }
        let (call, threads, compute) = (site.call().clone(), Work::threads(site)?, self.compute);
        let (first_is_constant, memory) = (site.is_constant(0), OnceLock::new());
        let work = Work::new(1, move |task| {
            let input = |(i, ty): (usize, &isobit_core::TensorType)| {
                Tensor::from_bytes(ty.clone(), task.input(i))?.to_dtype(ty.dtype().widened())
            };
            let inputs =
                call.inputs().iter().enumerate().map(input).collect::<Result<_>>().unwrap();
            let values = compute(&mut Launch {
                call: &call,
                task,
                threads,
                inputs,
                first_is_constant,
                memory: &memory,
            });
            // SAFETY: there is only one task.
            unsafe { task.output(0, 0..values.len()) }.copy_from_slice(&values);
        });
        work.lower(site)
    }
}

/// The suite for just these kernels, on one device.
pub(crate) fn suite(kernels: &[Shadow]) -> Suite {
    let mut registry = Registry::linked().unwrap().clone();
    kernels
        .iter()
        .for_each(|kernel| registry.add_kernel(Box::leak(Box::new(kernel.clone()))).unwrap());
    let suite = Suite::new()
        .registry(registry)
        .backend("cpu")
        .options("cpu", DeviceOptions::new().with("isa", "scalar").with("threads", 2));
    kernels.iter().fold(suite, |suite, kernel| suite.kernel(&format!("cpu/{}", kernel.name)))
}

#[track_caller]
pub(crate) fn outcome<'a>(report: &'a Report, name: &str) -> &'a Outcome {
    report.outcomes().iter().find(|outcome| outcome.name == name).unwrap()
}

pub(crate) fn to_f16(x: f32) -> f32 {
    isobit_core::float::widen_f16(isobit_core::float::narrow_f16(x))
}

pub(crate) fn flush(x: f32) -> f32 {
    if x.is_subnormal() { 0.0f32.copysign(x) } else { x }
}

/// Rule 3, with another multiply-add.
pub(crate) fn chunked(pairs: &[(f32, f32)], fma: impl Fn(f32, f32, f32) -> f32) -> f32 {
    pairs
        .chunks(128)
        .fold(0.0, |total, chunk| total + chunk.iter().fold(0.0, |c, &(a, b)| fma(a, b, c)))
}
