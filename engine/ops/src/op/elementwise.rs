//! What the elementwise primitives share.

use std::sync::LazyLock;

use super::prelude::*;
use crate::shape::IndexMap;

/// The built-in elementwise ops, sorted by name: the ops that a `chain` accepts.
///
/// A backend may call this while the registry is being built, to list its kernels.
pub fn elementwise_ops() -> &'static [&'static dyn Op] {
    static OPS: LazyLock<Vec<&'static dyn Op>> = LazyLock::new(|| {
        let registered = isobit_core::internal::registered_ops();
        let mut ops: Vec<_> = registered.filter(|op| op.is_elementwise()).collect();
        ops.sort_by_key(|&op| op.name());
        ops
    });
    &OPS
}

/// The interval of one output element, from those of the input elements.
pub(super) type ElementBound = fn(&Rounding, &[Interval]) -> Interval;

/// Builds the gradient of one input of an elementwise op.
pub(super) type Gradient = fn(&mut Graph, Partial<'_>) -> Result<Value>;

/// The operands of a [`Gradient`].
#[derive(Clone, Copy)]
pub(super) struct Partial<'a> {
    /// The number of the input whose gradient is wanted.
    pub(super) input: usize,
    /// All the op's inputs.
    pub(super) x: &'a [Value],
    pub(super) y: Value,
    pub(super) dy: Value,
}

/// A primitive whose inputs have one element type and broadcast together.
pub(super) struct Elementwise {
    pub(super) name: &'static str,
    pub(super) inputs: usize,
    pub(super) accepts: &'static [DType],
    /// The output's type, where it differs from the inputs'.
    pub(super) output_dtype: Option<DType>,
    /// The bound for float inputs. Integer results are exact.
    pub(super) element_bound: Option<ElementBound>,
    /// Only an op whose output is a float has a gradient.
    pub(super) gradient: Option<Gradient>,
}

impl Op for Elementwise {
    elementwise!();

    fn name(&self) -> &str {
        self.name
    }

    fn kind(&self) -> OpKind {
        OpKind::Primitive
    }

    fn arity(&self) -> std::ops::RangeInclusive<usize> {
        self.inputs..=self.inputs
    }

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        let dtype = common_dtype(call.inputs(), self.accepts)?;
        one_output(self.output_dtype.unwrap_or(dtype), output_shape(call)?)
    }

    fn gradient(&self, g: &mut Graph, backward: &mut Backward) -> Result<()> {
        let Some(gradient) = self.gradient else { return Ok(()) };
        let y = backward.outputs()[0];
        let dy = backward.upstream()[0];
        for input in 0..self.inputs {
            if backward.wants(input) {
                let dx = gradient(g, Partial { input, x: backward.inputs(), y, dy })?;
                backward.give(input, dx);
            }
        }
        Ok(())
    }
}

impl Elementwise {
    fn bound(&self, call: &Call, inputs: &[&[Interval]], rounding: &Rounding) -> Result<Bound> {
        Ok(match self.element_bound {
            Some(element_bound) if call.inputs()[0].dtype() == F32 => {
                bound_each_element(call, inputs, |x| element_bound(rounding, x))
            }
            _ => Bound::Exact,
        })
    }
}

register_bound!(Elementwise);

/// The shape that all of a call's inputs broadcast to.
pub(super) fn output_shape(call: &Call) -> Result<Vec<usize>> {
    shape::broadcast(call.inputs().iter().map(TensorType::shape))
}

/// Bounds each output element from the intervals of the input elements that broadcast to it.
pub(super) fn bound_each_element(
    call: &Call,
    inputs: &[&[Interval]],
    element_bound: impl Fn(&[Interval]) -> Interval,
) -> Bound {
    let output = &call.outputs()[0];
    let maps: Vec<_> =
        call.inputs().iter().map(|ty| IndexMap::broadcast(ty.shape(), output.shape())).collect();
    let mut operands = Vec::new();
    let mut intervals = Vec::with_capacity(output.len());
    for index in 0..output.len() {
        operands.clear();
        operands.extend(inputs.iter().zip(&maps).map(|(input, map)| input[map.offset(index)]));
        intervals.push(element_bound(&operands));
    }
    Bound::Within(intervals)
}
