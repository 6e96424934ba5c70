//! Kernel selection: which of a device's kernels computes a call.
//!
//! The candidates are the kernels registered for the call's op on the device's backend. Pinned kernels are tried first,
//! then the rest by falling priority and by name, and the first that accepts the call wins. There is no cost model and
//! no autotuning, so the same graph always gets the same kernels.

use std::any::Any;
use std::fmt;

use isobit_core::{
    Attrs, Call, Constant, Error, ErrorKind, Grade, Graph, Kernel, Lowering, OpKind, Result, Site,
    Source, Value, ensure,
};

use super::schedule::{PlannedLaunch, TypedValue};
use crate::{CompileOptions, Device};

/// A device's kernels, under the options of one compilation.
pub(super) struct KernelSelector<'a> {
    device: &'a Device,
    options: &'a CompileOptions,
}

/// The outcome of offering a call to its candidate kernels.
#[derive(Default)]
pub(super) struct Selection {
    pub(super) selected: Option<SelectedKernel>,
    /// The candidates that were passed over, in the order in which they were tried.
    pub(super) rejections: Vec<Rejection>,
}

/// A kernel that accepted a call, with its description of the launch.
pub(super) struct SelectedKernel {
    pub(super) kernel: &'static dyn Kernel,
    pub(super) lowering: Lowering,
}

/// Why a candidate kernel was not selected.
pub(super) enum Rejection {
    /// The kernel does not support the call, for the reason given.
    Declined(&'static dyn Kernel, Error),
    /// The kernel is bounded and the options allow only exact ones, so it was not asked.
    BoundedNotAllowed(&'static dyn Kernel),
}

impl<'a> KernelSelector<'a> {
    /// It is an error if the options pin a kernel that the device lacks.
    pub(super) fn new(device: &'a Device, options: &'a CompileOptions) -> Result<Self> {
        for pin in &options.pinned {
            let mut kernels = device.registry().kernels().iter();
            let exists = kernels.any(|k| k.backend() == device.backend() && k.id() == *pin);
            ensure!(exists, "cannot pin `{pin}`: {device} has no such kernel");
        }
        Ok(Self { device, options })
    }

    /// Offers a call to each candidate until one accepts it. `inputs` are the call's operands in `graph`.
    pub(super) fn select(&self, graph: &Graph, call: &Call, inputs: &[Value]) -> Result<Selection> {
        let is_constant: Vec<bool> = inputs
            .iter()
            .map(|&input| matches!(graph.source(input), Ok(Source::Constant(_))))
            .collect();
        let site = Site::shared(call, &is_constant, self.device.shared_driver());

        let mut selection = Selection::default();
        for kernel in self.candidates(call)? {
            if kernel.grade() != Grade::Exact && !self.options.allow_bounded {
                selection.rejections.push(Rejection::BoundedNotAllowed(kernel));
                continue;
            }
            match kernel.lower(&site) {
                Ok(lowering) => {
                    ensure_packs_only_constants(kernel, &lowering, &is_constant)?;
                    selection.selected = Some(SelectedKernel { kernel, lowering });
                    break;
                }
                Err(error) if error.kind() == ErrorKind::Unsupported => {
                    selection.rejections.push(Rejection::Declined(kernel, error));
                }
                Err(error) => return Err(error.about(kernel.id())),
            }
        }
        Ok(selection)
    }

    /// The kernels that may compute a call, in the order in which they are tried.
    fn candidates(&self, call: &Call) -> Result<Vec<&'static dyn Kernel>> {
        let op = call.op();
        let mut kernels = self.kernels_for(op.name()).to_vec();
        let must_decompose = self.options.primitives_only && op.kind() == OpKind::Composite;
        if kernels.is_empty() || must_decompose {
            return Ok(Vec::new());
        }

        // Kernels are found by the op's name, and trust the shape rule of the op that is registered under that name.
        let type_of = |op: &dyn Any| op.type_id();
        let registered = self.device.registry().op(op.name())?;
        ensure!(type_of(registered) == type_of(op), "another op is registered as `{}`", op.name());

        if op.wraps().is_some_and(|primitive| self.has_wanted_kernel(primitive)) {
            kernels.retain(|&kernel| self.is_wanted(kernel));
        }
        // The sort is stable, so priority still orders the pinned kernels, and the rest.
        kernels.sort_by_key(|&kernel| !self.is_pinned(kernel));
        Ok(kernels)
    }

    /// The device's kernels for an op, by falling priority and then by name.
    fn kernels_for(&self, op: &str) -> &[&'static dyn Kernel] {
        self.device.registry().kernels_for(self.device.backend(), op)
    }

    /// The highest priority among the device's kernels for an op, if it has any.
    pub(super) fn highest_priority(&self, op: &str) -> Option<i32> {
        self.kernels_for(op).first().map(|kernel| kernel.priority())
    }

    pub(super) fn has_pinned_kernel(&self, op: &str) -> bool {
        self.kernels_for(op).iter().any(|&kernel| self.is_pinned(kernel))
    }

    /// Whether the user brought or pinned a kernel, and it may run.
    fn is_wanted(&self, kernel: &dyn Kernel) -> bool {
        (!kernel.is_built_in() || self.is_pinned(kernel))
            && (kernel.grade() == Grade::Exact || self.options.allow_bounded)
    }

    fn has_wanted_kernel(&self, op: &str) -> bool {
        self.kernels_for(op).iter().any(|&kernel| self.is_wanted(kernel))
    }

    /// A launch of `op` that computes the outputs of `replaced`, if the builder keeps the call and a kernel accepts it.
    pub(super) fn replacement(
        &self,
        graph: &Graph,
        replaced: &PlannedLaunch,
        op: &str,
        inputs: &[TypedValue<'_>],
        attrs: &Attrs,
    ) -> Result<Option<PlannedLaunch>> {
        // The builder is what checks a call and infers its type, so the call is built in a graph of its own.
        let mut scratch_graph = Graph::new();
        let mut parameters = Vec::new();
        for (number, input) in inputs.iter().enumerate() {
            let ty = input.ty;
            // Blocks can only be a constant, which nothing loads here.
            parameters.push(if ty.dtype().is_block() {
                let load = || Err(Error::invalid("it only stands for a type"));
                scratch_graph.constant(Constant::lazy(ty.clone(), load))
            } else {
                scratch_graph.input(&number.to_string(), ty.dtype(), ty.shape())?
            });
        }
        scratch_graph.apply_named(op, &parameters, attrs)?;
        let [node] = scratch_graph.nodes() else { return Ok(None) };
        // The builder widens a constant that the op cannot read as it is stored, which adds no node.
        if node.inputs() != parameters {
            return Ok(None);
        }
        let call = node.call().clone();

        let inputs: Vec<Value> = inputs.iter().map(|input| input.value).collect();
        let Some(SelectedKernel { kernel, lowering }) =
            self.select(graph, &call, &inputs)?.selected
        else {
            return Ok(None);
        };
        let outputs = replaced.outputs.clone();
        Ok(Some(PlannedLaunch { call, kernel, lowering, inputs, outputs, origin: replaced.origin }))
    }

    /// The [`Self::replacement`] of several launches, if it may take the work of each. It gives the last one's outputs, and
    /// traces count it as the first.
    pub(super) fn replacement_of_run(
        &self,
        graph: &Graph,
        run: &[PlannedLaunch],
        op: &str,
        inputs: &[TypedValue<'_>],
        attrs: &Attrs,
    ) -> Result<Option<PlannedLaunch>> {
        let fused = self.replacement(graph, &run[run.len() - 1], op, inputs, attrs)?;
        let is_allowed =
            |fused: &PlannedLaunch| run.iter().all(|launch| self.may_replace(launch, fused.kernel));
        Ok(fused.filter(is_allowed).map(|fused| PlannedLaunch { origin: run[0].origin, ..fused }))
    }

    /// Whether a rewrite may give a launch's work to `kernel`. A kernel that was pinned or that outranks it was wanted,
    /// and no rewrite makes an exact launch inexact.
    pub(super) fn may_replace(&self, launch: &PlannedLaunch, kernel: &dyn Kernel) -> bool {
        self.yields_to(launch, kernel) && kernel.grade() == launch.kernel.grade()
    }

    /// [`Self::may_replace`] for a launch that only moves values, which a kernel of any grade does exactly.
    pub(super) fn yields_to(&self, launch: &PlannedLaunch, kernel: &dyn Kernel) -> bool {
        !self.is_pinned(launch.kernel) && launch.kernel.priority() <= kernel.priority()
    }

    pub(super) fn is_pinned(&self, kernel: &dyn Kernel) -> bool {
        self.options.pinned.iter().any(|pin| *pin == kernel.id())
    }

    /// The error for a primitive that no kernel accepted. It lists every candidate's reason.
    pub(super) fn no_kernel_error(&self, call: &Call, mut rejections: Vec<Rejection>) -> Error {
        // Why an exact kernel declined matters more than that a bounded one was not asked.
        rejections.sort_by_key(|rejection| matches!(rejection, Rejection::BoundedNotAllowed(_)));
        let reasons: String = rejections.iter().map(|rejection| format!("; {rejection}")).collect();
        Error::unsupported(format!("{} has no kernel for {call}{reasons}", self.device))
    }
}

/// Packing happens once, at compile time, so only a constant can have a layout.
fn ensure_packs_only_constants(
    kernel: &dyn Kernel,
    lowering: &Lowering,
    is_constant: &[bool],
) -> Result<()> {
    for (input, &is_constant) in is_constant.iter().enumerate() {
        ensure!(
            is_constant || lowering.layout(input).is_none(),
            "{} asks to pack an input that is not constant",
            kernel.id()
        );
    }
    Ok(())
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Declined(kernel, reason) => write!(f, "{}: {reason}", kernel.id()),
            Self::BoundedNotAllowed(kernel) => {
                write!(f, "{} is bounded, which was not allowed", kernel.id())
            }
        }
    }
}

#[cfg(test)]
mod tests;
