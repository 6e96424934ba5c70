//! The built-in ops. Each file defines and registers one op or one family, with its error bound.
//!
//! In gradient formulas, `x` is an input, `y` is the output, and `dy` is the gradient of the loss with respect to `y`.
//!
//! A graph's hash depends on the order in which values are created, constants included. So the statements of a rewrite
//! or a gradient cannot be reordered, even where the result would have the same bits.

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
        fn gradient(&self, _: &mut Graph, backward: &mut Backward) -> Result<()> {
            backward.give(0, backward.upstream()[0]);
            Ok(())
        }
    };
}

pub(crate) mod adamw;
mod arithmetic;
mod atan;
pub(crate) mod attention;
pub(crate) mod attention_gradient;
mod bits;
mod broadcast_to;
mod cast;
pub mod chain;
mod compare;
mod concat;
pub(crate) mod conv;
mod conv_transpose;
mod copy;
mod cumsum;
pub(crate) mod elementwise;
pub mod epilogue;
pub(crate) mod formula;
mod function;
mod function_gradient;
mod gather;
mod last_axis;
mod leaky_relu;
mod linear_int8;
mod linear_transpose;
pub mod linears;
mod loss;
mod masked_attention;
pub(crate) mod matmul;
mod moving_average;
mod norm;
mod pad;
pub(crate) mod paged;
mod paged_rope_write;
pub(crate) mod pool;
mod pow;
mod products;
mod quantile;
mod random_bits;
mod reduce;
mod resample;
mod reshape;
mod rope;
mod round;
pub(crate) mod sample;
mod scatter_add;
mod select;
pub(crate) mod slice;
mod softmax;
pub(crate) mod statistics;
mod stop_gradient;
mod take;
mod top_k;
pub(crate) mod transpose;
pub(crate) mod window;
mod write;

/// What nearly every op's file needs.
mod prelude {
    pub(super) use isobit_core::DType::{Bool, F32, I32};
    pub(super) use isobit_core::{
        AttrKind, AttrSpec, Attrs, Backward, Call, Cost, DType, Error, Graph, IndexRange, Op,
        OpKind, Result, Tensor, TensorType, Value, ensure, register_op,
    };

    pub(super) use crate::bound::{Bound, Interval, Rounding, register_bound};
    pub(super) use crate::shape::{self, common_dtype, integers, one_output};
    pub(super) use crate::{Ops, expression};

    /// What [`Op::rewrite`] gives.
    pub(super) type Rewritten = Result<Option<Vec<Value>>>;
}
