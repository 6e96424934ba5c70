//! The kernels. Each file registers its own, except that the driver registers [`elementwise_kernels`].

/// A kernel that is named after its op. `$work` builds its [`Work`](crate::Work) from the device's
/// [`Simd`](crate::simd::Simd) token and the call, and may use `?`.
macro_rules! kernel {
    ($op:literal, |$simd:ident, $call:ident| $work:expr) => {
        $crate::kernels::CpuKernel::new($op, |site| {
            let $call = site.call();
            let isa = site.driver::<$crate::driver::CpuDriver>()?.isa;
            let work: $crate::Work = $crate::simd::with_simd!(isa, |$simd| $work);
            work.lower(site)
        })
    };
}

mod add_products;
mod attention;
mod chain;
mod conv;
mod elementwise;
mod epilogue;
mod gather;
mod linear_int8;
mod matmul;
mod movement;
mod partition;
mod reduce;
mod rope;
mod rowwise;
mod sampling;
mod training;

use isobit_core::{BlockFormat, DType, Error, Kernel, Lowering, Result, Site, Storage};

pub(crate) use chain::elementwise_kernels;

type LowerFn = fn(&Site<'_>) -> Result<Lowering>;

struct CpuKernel {
    name: &'static str,
    op: &'static str,
    priority: i32,
    /// Whether the kernel takes only calls with an operand in GGUF blocks, rather than only calls with none.
    is_quantised: bool,
    lower: LowerFn,
}

impl CpuKernel {
    /// The general kernel of an op, which has the op's name.
    const fn new(op: &'static str, lower: LowerFn) -> Self {
        Self { name: op, op, priority: 0, is_quantised: false, lower }
    }

    /// A kernel that prepacks a constant operand of floats. It is offered a node before the general kernel.
    const fn prepacked(name: &'static str, op: &'static str, lower: LowerFn) -> Self {
        Self { name, op, priority: 1, is_quantised: false, lower }
    }

    /// The kernel for an operand in GGUF blocks.
    const fn quantised(name: &'static str, op: &'static str, lower: LowerFn) -> Self {
        Self { name, op, priority: 0, is_quantised: true, lower }
    }
}

impl Kernel for CpuKernel {
    fn name(&self) -> &str {
        self.name
    }

    fn backend(&self) -> &str {
        crate::NAME
    }

    fn op(&self) -> &str {
        self.op
    }

    fn priority(&self) -> i32 {
        self.priority
    }

    fn is_built_in(&self) -> bool {
        true
    }

    fn lower(&self, site: &Site<'_>) -> Result<Lowering> {
        let has_blocks = site.call().inputs().iter().any(|ty| ty.dtype().is_block());
        if has_blocks && !self.is_quantised {
            return Err(Error::unsupported("an operand is in blocks"));
        }
        if !has_blocks && self.is_quantised {
            return Err(Error::unsupported("no operand is in blocks"));
        }
        (self.lower)(site)
    }
}

/// A kernel's refusal of an element type. The ops' shape rules normally exclude such a call first.
fn unsupported_dtype(dtype: DType) -> Error {
    Error::unsupported(format!("it has no loop for {dtype}"))
}

/// The two types that arithmetic is defined on.
#[derive(Clone, Copy)]
enum NumberType {
    F32,
    I32,
}

impl NumberType {
    fn of(dtype: DType) -> Result<Self> {
        match dtype.storage() {
            Storage::F32 => Ok(Self::F32),
            Storage::I32 => Ok(Self::I32),
            Storage::F16 | Storage::BF16 | Storage::Bool | Storage::Block(_) => {
                Err(unsupported_dtype(dtype))
            }
        }
    }
}

fn block_format(dtype: DType) -> Result<BlockFormat> {
    match dtype.storage() {
        Storage::Block(format) => Ok(format),
        Storage::F32 | Storage::F16 | Storage::BF16 | Storage::I32 | Storage::Bool => {
            Err(unsupported_dtype(dtype))
        }
    }
}
