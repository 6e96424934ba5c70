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

/// The [`Op::bound`] of an op that only moves elements.
macro_rules! moves_elements {
    () => {
        fn bound(&self, _: &Call, _: &[&[Interval]], _: &Rounding) -> Result<Bound> {
            Ok(Bound::Movement)
        }
    };
}

mod arithmetic;
pub(crate) mod attention;
mod bits;
mod broadcast_to;
mod cast;
pub mod chain;
mod compare;
mod concat;
mod copy;
mod cumsum;
mod elementwise;
mod function;
mod gather;
mod last_axis;
pub(crate) mod matmul;
mod norm;
mod random_bits;
mod reduce;
mod reshape;
mod rope;
pub(crate) mod sample;
mod select;
pub(crate) mod slice;
mod softmax;
mod top_k;
pub(crate) mod transpose;
mod write;

/// What nearly every op's file needs.
mod prelude {
    pub(super) use isobit_core::DType::{Bool, F32, I32};
    pub(super) use isobit_core::{
        AttrKind, AttrSpec, Attrs, Bound, Call, DType, Error, Graph, IndexRange, Interval, Op,
        OpKind, Result, Rounding, Tensor, TensorType, Value, ensure, register_op,
    };

    pub(super) use crate::Ops;
    pub(super) use crate::shape::{self, common_dtype, one};

    /// What [`Op::rewrite`] gives.
    pub(super) type Rewritten = Result<Option<Vec<Value>>>;
}
