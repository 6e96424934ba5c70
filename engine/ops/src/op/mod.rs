//! The built-in ops. Each file registers its own.

/// The methods of [`Op`] that only state facts: name, kind, number of inputs and attributes.
macro_rules! signature {
    ($name:literal, $kind:ident, $arity:expr $(, $attr:literal: $attr_kind:ident $(= $default:literal)?)*) => {
        fn name(&self) -> &str {
            $name
        }

        fn kind(&self) -> OpKind {
            OpKind::$kind
        }

        fn arity(&self) -> std::ops::RangeInclusive<usize> {
            $arity
        }

        fn attributes(&self) -> &[AttrSpec] {
            const { &[$(AttrSpec::new($attr, AttrKind::$attr_kind)$(.or($default))?),*] }
        }
    };
}

/// The [`Op::is_elementwise`] of an op that may be fused into a chain.
macro_rules! elementwise {
    () => {
        fn is_elementwise(&self) -> bool {
            true
        }
    };
}

/// The [`Op::bound`] of an op that only moves elements.
macro_rules! moves_elements {
    () => {
        fn bound(&self, _: &Call, _: &[&[Interval]], _: &Rounding) -> Result<Bound> {
            Ok(Bound::Movement)
        }
    };
}

/// The [`Op::reads_narrow`] of an op that takes f16 and bf16 as they are, but not blocks.
macro_rules! reads_16_bits {
    () => {
        fn reads_narrow(&self, _: usize, ty: &TensorType, _: &Attrs) -> bool {
            !ty.dtype().is_block()
        }
    };
}

/// The [`Op::gradient`] of an op that keeps its input's values and their places, or broadcasts them.
macro_rules! passes_gradient {
    () => {
        fn gradient(&self, _: &mut Graph, b: &mut Backward) -> Result<()> {
            b.give(0, b.upstream()[0]);
            Ok(())
        }
    };
}

pub(crate) mod adamw;
mod arithmetic;
pub(crate) mod attention;
mod attention_gradient;
mod bits;
mod broadcast_to;
mod cast;
pub mod chain;
mod compare;
mod concat;
mod copy;
mod cumsum;
pub(crate) mod elementwise;
mod formula;
mod function;
mod function_slope;
mod gather;
mod last_axis;
mod leaky_relu;
mod loss;
pub(crate) mod matmul;
mod moving_average;
mod norm;
mod products;
mod quantile;
mod random_bits;
mod reduce;
mod reshape;
mod rope;
pub(crate) mod sample;
mod scatter_add;
mod select;
pub(crate) mod slice;
mod softmax;
pub(crate) mod statistics;
mod stop_gradient;
mod top_k;
pub(crate) mod transpose;
mod write;

/// What nearly every op's file needs.
mod prelude {
    pub(super) use isobit_core::DType::{Bool, F32, I32};
    pub(super) use isobit_core::{
        AttrKind, AttrSpec, Attrs, Backward, Bound, Call, Cost, DType, Error, Graph, IndexRange,
        Interval, Op, OpKind, Result, Rounding, Tensor, TensorType, Value, ensure, register_op,
    };

    pub(super) use crate::shape::{self, common_dtype, one};
    pub(super) use crate::{Ops, expression};

    /// What [`Op::rewrite`] gives.
    pub(super) type Rewritten = Result<Option<Vec<Value>>>;
}
