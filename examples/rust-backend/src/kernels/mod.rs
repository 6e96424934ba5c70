//! An exact kernel for each primitive. "Rule n" is a section of `docs/contract.md`.
//!
//! A kernel works out sizes on the host, once, and lowers to a closure that the device runs at every
//! step. It checks no shape or index, since the runtime has.

mod attention;
mod elementwise;
mod indexing;
mod matmul;
mod movement;
mod number;
mod panels;
mod random;
mod rows;

use isobit::extend::{Kernel, Lowering, Site};
use isobit::{DType, Error, Result};

use crate::device::Code;
use crate::memory::Operands;

pub(crate) static ALL: &[Primitive] = &[
    Primitive("add", elementwise::lower),
    Primitive("sub", elementwise::lower),
    Primitive("mul", elementwise::lower),
    Primitive("div", elementwise::lower),
    Primitive("fma", elementwise::lower),
    Primitive("sqrt", elementwise::lower),
    Primitive("neg", elementwise::lower),
    Primitive("abs", elementwise::lower),
    Primitive("maximum", elementwise::lower),
    Primitive("minimum", elementwise::lower),
    Primitive("equal", elementwise::lower),
    Primitive("less", elementwise::lower),
    Primitive("less_equal", elementwise::lower),
    Primitive("bitwise_and", elementwise::lower),
    Primitive("bitwise_or", elementwise::lower),
    Primitive("bitwise_xor", elementwise::lower),
    Primitive("shift_left", elementwise::lower),
    Primitive("shift_right", elementwise::lower),
    Primitive("shift_right_logical", elementwise::lower),
    Primitive("mul_high", elementwise::lower),
    Primitive("bitcast", elementwise::lower),
    Primitive("select", elementwise::select),
    Primitive("cast", elementwise::cast),
    Primitive("matmul", matmul::lower),
    Primitive("attention", attention::lower),
    Primitive("sum", rows::reduce),
    Primitive("max", rows::reduce),
    Primitive("min", rows::reduce),
    Primitive("argmax", rows::reduce),
    Primitive("cumsum", rows::cumsum),
    Primitive("top_k", rows::top_k),
    Primitive("random_bits", random::lower),
    Primitive("gather", indexing::gather),
    Primitive("scatter_add", indexing::scatter_add),
    Primitive("transpose", movement::transpose),
    Primitive("broadcast_to", movement::broadcast_to),
    Primitive("slice", movement::slice),
    Primitive("concat", movement::concat),
    Primitive("write", movement::write),
    Primitive("copy", movement::copy),
];

/// An op's name, and the function that lowers it.
pub(crate) struct Primitive(&'static str, fn(&Site<'_>) -> Result<Lowering>);

impl Kernel for Primitive {
    fn name(&self) -> &str {
        self.0
    }

    fn backend(&self) -> &str {
        crate::NAME
    }

    fn op(&self) -> &str {
        self.0
    }

    fn lower(&self, site: &Site<'_>) -> Result<Lowering> {
        self.1(site)
    }
}

/// Wraps a closure as the payload that the driver expects.
fn lowering(code: impl Fn(Operands<'_>) + Send + Sync + 'static) -> Lowering {
    Lowering::new(Box::new(code) as Code)
}

fn decline(dtype: DType) -> Error {
    Error::unsupported(format!("it does not take {dtype}"))
}

/// Runs `work` with vector and fma instructions, if the processor has them.
///
/// Only code that is inlined here gets them, so mark `work` and its loops `#[inline(always)]`.
/// Without them `mul_add` is a library call, which is slow and gives the same bits.
fn vectorised(work: impl FnOnce()) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        #[target_feature(enable = "avx2,fma")]
        fn with_fma(work: impl FnOnce()) {
            work();
        }
        // SAFETY: the processor has both features.
        return unsafe { with_fma(work) };
    }
    work();
}

#[cfg(test)]
mod tests {
    use isobit::extend::register_kernel;
    use isobit::{Attrs, Device, ErrorKind, Tensor};

    use super::*;

    register_kernel!(Primitive("relu", |_| Ok(lowering(|_| panic!("a planted fault")))));

    #[test]
    fn a_panic_fails_its_step_and_the_device_goes_on() -> Result<()> {
        let device = Device::open("vault-demo")?;
        let eval = |op| device.eval(op, &[Tensor::scalar(1.0f32)], &Attrs::new());
        let error = eval("relu").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Device);
        assert!(error.to_string().contains("panicked: a planted fault"), "{error}");
        assert_eq!(eval("neg")?, [Tensor::scalar(-1.0f32)]);
        Ok(())
    }
}
