//! The list of kernels that a GPU backend registers.

use isobit_core::{
    Call, DType, Error, FloatFormat, Grade, Kernel, Lowering, Precision, Registry, Result, Site,
    ensure,
};
use isobit_ops::{chain, elementwise_ops, linears};

use super::{
    adamw, attention, cumsum, elementwise, histogram, int8, linear, matmul, movement, paged_write,
    random, reduce, rope, rowwise, scatter_add, top_k,
};
use crate::job::{BuildJob, JobBuilder, Recipe};
use crate::payload::is_same_op;
use crate::{Arithmetic, Target};

/// The kernel for each op besides the [`elementwise_ops`], which all have [`elementwise::elementwise`].
const KERNELS: &[(&str, BuildJob)] = &[
    ("adamw", adamw::adamw),
    ("argmax", reduce::argmax),
    ("attention", attention::attention),
    ("broadcast_to", movement::strided_copy),
    ("chain", elementwise::elementwise),
    ("concat", movement::concat),
    ("copy", elementwise::elementwise),
    ("cumsum", cumsum::cumsum),
    ("gather", movement::gather),
    ("histogram", histogram::histogram),
    ("layer_norm", rowwise::norm),
    ("linear_chain", linear::linear_chain),
    ("linear_int8", int8::linear_int8),
    ("linears", linear::linears),
    ("log_softmax", rowwise::log_softmax),
    ("matmul", matmul::matmul),
    ("max", reduce::max_or_min),
    ("min", reduce::max_or_min),
    ("paged_attention", attention::attention),
    ("paged_rope_write", paged_write::paged_rope_write),
    ("paged_write", paged_write::paged_write),
    ("random_bits", random::random_bits),
    ("rms_norm", rowwise::norm),
    ("rope", rope::rope),
    ("scatter_add", scatter_add::scatter_add),
    ("slice", movement::strided_copy),
    ("softmax", rowwise::softmax),
    ("sum", reduce::sum),
    ("top_k", top_k::top_k),
    ("transpose", movement::strided_copy),
    ("write", movement::write),
];

/// The ops that also have a relaxed kernel: those of inference that round, and so gain from native arithmetic.
///
/// `erf` is left out. Near zero, an unfused `fma` that flushes subnormals loses a ninth of its result.
const RELAXED_OPS: &[&str] = &[
    "add",
    "attention",
    "chain",
    "cos",
    "div",
    "exp",
    "fma",
    "gelu",
    "layer_norm",
    "linear_chain",
    "linears",
    "log",
    "log_softmax",
    "matmul",
    "mul",
    "paged_attention",
    "paged_rope_write",
    "rms_norm",
    "rope",
    "sigmoid",
    "silu",
    "sin",
    "softmax",
    "sqrt",
    "sub",
    "sum",
    "tanh",
];

/// A [`Kernel`] that lowers a node to a [`Job`](crate::Job).
pub struct GpuKernel {
    backend: &'static str,
    name: String,
    op: &'static str,
    relaxed: bool,
    build: BuildJob,
    target: fn(&Site<'_>) -> Result<Target>,
}

impl GpuKernel {
    /// The exact kernels of `backend`. `target` describes the device that a node is being lowered for.
    pub fn exact(backend: &'static str, target: fn(&Site<'_>) -> Result<Target>) -> Vec<Self> {
        let elementwise =
            elementwise_ops().iter().map(|op| (op.name(), elementwise::elementwise as BuildJob));
        elementwise
            .chain(KERNELS.iter().copied())
            .map(|(op, build)| Self { backend, name: op.into(), op, relaxed: false, build, target })
            .collect()
    }

    /// The bounded kernels of `backend`: the same code, recorded with [`Arithmetic::Relaxed`].
    pub fn relaxed(backend: &'static str, target: fn(&Site<'_>) -> Result<Target>) -> Vec<Self> {
        Self::exact(backend, target)
            .into_iter()
            .filter(|exact| RELAXED_OPS.contains(&exact.op))
            .map(|exact| Self { name: format!("{}-relaxed", exact.op), relaxed: true, ..exact })
            .collect()
    }

    /// Lowers a node of the self-test, which tries targets before the device has one.
    pub(crate) fn lower_for(&self, site: &Site<'_>, target: Target) -> Result<Lowering> {
        let mut job = JobBuilder::new(site, target);
        job.is_sample = true;
        (self.build)(&mut job)?;
        Ok(job.finish(None))
    }
}

fn check_can_relax(call: &Call) -> Result<()> {
    if call.outputs()[0].dtype() != DType::F32 {
        return Err(Error::unsupported("its result is not f32"));
    }
    if call.attr("int8") == Ok(true) {
        return Err(Error::unsupported("int8 activations have no relaxed form"));
    }
    let links = match call.op().name() {
        "chain" => chain::graph(call)?,
        "linear_chain" => linears::links(call)?,
        _ => return Ok(()),
    };
    if links.nodes().iter().any(|node| node.call().op().name() == "erf") {
        return Err(Error::unsupported("erf has no relaxed form"));
    }
    Ok(())
}

impl Kernel for GpuKernel {
    fn name(&self) -> &str {
        &self.name
    }

    fn backend(&self) -> &str {
        self.backend
    }

    fn op(&self) -> &str {
        self.op
    }

    /// Where bounded kernels are allowed, a relaxed kernel is preferred to the exact one.
    fn priority(&self) -> i32 {
        if self.relaxed { 1 } else { 0 }
    }

    fn grade(&self) -> Grade {
        if self.relaxed {
            Grade::Bounded(Precision::uniform(FloatFormat::F32).flushing())
        } else {
            Grade::Exact
        }
    }

    fn is_built_in(&self) -> bool {
        true
    }

    fn lower(&self, site: &Site<'_>) -> Result<Lowering> {
        // The shaders trust the shape rule and the index checks of the built-in op, and anyone can call this method.
        let call = site.call();
        ensure!(
            is_same_op(call.op(), Registry::linked()?.op(self.op)?),
            "`{}/{}` lowers only the built-in op `{}`, not {call}",
            self.backend,
            self.name,
            self.op
        );
        let target = (self.target)(site)?;
        let mut job = JobBuilder::new(site, target);
        if self.relaxed {
            check_can_relax(call)?;
            job.target.arithmetic = Arithmetic::Relaxed;
        }
        (self.build)(&mut job)?;
        Ok(job.finish(Some(Recipe { build: self.build, target, is_relaxed: self.relaxed })))
    }
}
