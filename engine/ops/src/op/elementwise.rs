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
pub(super) type Rule = fn(&Rounding, &[Interval]) -> Interval;

/// An input's gradient, from that input's number, the inputs, the output and the output's gradient.
pub(super) type Slope = fn(&mut Graph, usize, &[Value], Value, Value) -> Result<Value>;

/// A primitive whose inputs have one element type and broadcast together.
pub(super) struct Elementwise {
    pub(super) name: &'static str,
    pub(super) inputs: usize,
    pub(super) accepts: &'static [DType],
    /// The output's type, where it is not the inputs'.
    pub(super) gives: Option<DType>,
    /// The bound on floats. Integers are exact.
    pub(super) rule: Option<Rule>,
    /// Only an op that gives floats has one.
    pub(super) slope: Option<Slope>,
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
        one(self.gives.unwrap_or(dtype), output_shape(call)?)
    }

    fn gradient(&self, g: &mut Graph, b: &mut Backward) -> Result<()> {
        for input in 0..self.inputs {
            if let Some(slope) = self.slope.filter(|_| b.wants(input)) {
                b.give(input, slope(g, input, b.inputs(), b.outputs()[0], b.upstream()[0])?);
            }
        }
        Ok(())
    }

    fn bound(&self, call: &Call, inputs: &[&[Interval]], rounding: &Rounding) -> Result<Bound> {
        Ok(match self.rule {
            Some(rule) if call.inputs()[0].dtype() == F32 => {
                each(call, inputs, |x| rule(rounding, x))
            }
            _ => Bound::Exact,
        })
    }
}

pub(super) fn output_shape(call: &Call) -> Result<Vec<usize>> {
    shape::broadcast(call.inputs().iter().map(TensorType::shape))
}

/// Applies a rule to each set of broadcast input elements.
pub(super) fn each(
    call: &Call,
    inputs: &[&[Interval]],
    rule: impl Fn(&[Interval]) -> Interval,
) -> Bound {
    let output = &call.outputs()[0];
    let maps: Vec<_> =
        call.inputs().iter().map(|ty| IndexMap::broadcast(ty.shape(), output.shape())).collect();
    let mut operands = Vec::new();
    let element = |index| {
        operands.clear();
        operands.extend(inputs.iter().zip(&maps).map(|(input, map)| input[map.offset(index)]));
        rule(&operands)
    };
    Bound::Within((0..output.len()).map(element).collect())
}
