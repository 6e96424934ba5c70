//! The kernels, and their registration for a backend.
//!
//! | Module | Holds |
//! |---|---|
//! | `fill`, `group`, `dot` | What kernels share: one thread for each word, work across a group, and rule 3 |
//! | `elementwise`, `movement` | Ops that compute or move each element on its own, and chains of them |
//! | `reduce`, `rows`, `order` | Reductions, fused norms and softmax, and scans and sorts |
//! | `matmul`, `tile`, `panels`, `blocks` | The choice of matmul, its tiled form, and the layouts of its operands |
//! | `attention` | Rule 5 |
//! | `training` | `scatter_add`, AdamW and the histogram |

mod attention;
mod blocks;
mod dot;
mod elementwise;
pub(crate) mod fill;
mod group;
mod matmul;
mod movement;
mod order;
mod panels;
mod reduce;
mod rows;
mod tile;
mod training;

use isobit_core::{DType, Error, FloatFormat, Grade, Kernel, Lowering, Precision, Result, Site};
pub(crate) use panels::Panels;

use crate::job::Draft;
use crate::{Arithmetic, Target};

type Build = fn(&mut Draft<'_>) -> Result<()>;

/// Kernels that round, and so also have a relaxed form.
const ROUNDING: &[(&[&str], Build)] = &[
    (&["add", "sub", "mul", "div", "fma", "sqrt", "chain"], elementwise::map),
    (&["exp", "log", "tanh", "sin", "cos", "sigmoid", "silu", "gelu"], elementwise::map),
    (&["rope"], elementwise::rope),
    (&["sum"], reduce::reduce),
    (&["softmax", "log_softmax"], rows::softmax),
    (&["rms_norm", "layer_norm"], rows::norm),
    (&["matmul"], matmul::matmul),
    (&["attention"], attention::attention),
];

const OTHERS: &[(&[&str], Build)] = &[
    // Near zero, an unfused `fma` that flushes loses a ninth of the result.
    (&["erf"], elementwise::map),
    (&["neg", "abs", "maximum", "minimum", "relu", "cast", "bitcast", "copy"], elementwise::map),
    (&["equal", "less", "less_equal", "select", "mul_high"], elementwise::map),
    (&["bitwise_and", "bitwise_or", "bitwise_xor"], elementwise::map),
    (&["shift_left", "shift_right", "shift_right_logical"], elementwise::map),
    (&["random_bits"], elementwise::random_bits),
    (&["transpose", "broadcast_to", "slice"], movement::rearrange),
    (&["gather"], movement::gather),
    (&["concat"], movement::concat),
    (&["write"], movement::write),
    (&["max", "min"], reduce::reduce),
    (&["argmax"], reduce::argmax),
    (&["cumsum"], order::cumsum),
    (&["top_k"], order::top_k),
    (&["scatter_add"], training::scatter_add),
    (&["adamw"], training::adamw),
    (&["histogram"], training::histogram),
];

/// A kernel that lowers to a [`Job`](crate::Job).
pub struct GpuKernel {
    backend: &'static str,
    name: String,
    op: &'static str,
    relaxed: bool,
    build: Build,
    target: fn(&Site<'_>) -> Result<Target>,
}

impl GpuKernel {
    /// The exact kernels, for a backend whose devices `target` describes.
    pub fn exact(backend: &'static str, target: fn(&Site<'_>) -> Result<Target>) -> Vec<Self> {
        Self::list(&[ROUNDING, OTHERS].concat(), backend, target, false)
    }

    /// The bounded kernels, which use the device's float instructions as they are.
    pub fn relaxed(backend: &'static str, target: fn(&Site<'_>) -> Result<Target>) -> Vec<Self> {
        Self::list(ROUNDING, backend, target, true)
    }

    pub(crate) fn lower_for(&self, site: &Site<'_>, mut target: Target) -> Result<Lowering> {
        if self.relaxed {
            if site.call().outputs()[0].dtype() != DType::F32 {
                return Err(Error::unsupported("its result is not f32"));
            }
            let is_erf = |link: &isobit_core::Node| link.call().op().name() == "erf";
            if site.call().op().name() == "chain"
                && isobit_ops::chain::graph(site.call())?.nodes().iter().any(is_erf)
            {
                return Err(Error::unsupported("erf has no relaxed form"));
            }
            target.arithmetic = Arithmetic::Relaxed;
        }
        let mut draft = Draft::new(site, target);
        (self.build)(&mut draft)?;
        Ok(draft.finish())
    }

    fn list(
        families: &[(&'static [&'static str], Build)],
        backend: &'static str,
        target: fn(&Site<'_>) -> Result<Target>,
        relaxed: bool,
    ) -> Vec<Self> {
        let suffix = if relaxed { "-relaxed" } else { "" };
        let all = families.iter().flat_map(|&(ops, build)| ops.iter().map(move |&op| (op, build)));
        all.map(|(op, build)| Self {
            backend,
            name: format!("{op}{suffix}"),
            op,
            relaxed,
            build,
            target,
        })
        .collect()
    }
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

    fn priority(&self) -> i32 {
        self.relaxed.into()
    }

    fn grade(&self) -> Grade {
        let native = Precision::uniform(FloatFormat::F32).flushing();
        if self.relaxed { Grade::Bounded(native) } else { Grade::Exact }
    }

    fn lower(&self, site: &Site<'_>) -> Result<Lowering> {
        self.lower_for(site, (self.target)(site)?)
    }
}
