//! The kernels. Each file registers its own.

/// A kernel whose work a function builds, given the device's [`Simd`](crate::simd::Simd) token.
macro_rules! kernel {
    ($op:literal, |$simd:ident, $call:ident| $work:expr) => {
        $crate::kernels::CpuKernel {
            name: $op,
            op: $op,
            priority: 0,
            lower: |site| {
                let $call = site.call();
                let isa = site.driver::<$crate::driver::Cpu>()?.isa;
                let work: $crate::Work = $crate::simd::with_simd!(isa, |$simd| $work);
                work.lower(site)
            },
        }
    };
}

mod add_products;
mod attention;
mod chain;
mod elementwise;
mod gather;
mod lanes;
mod matmul;
mod movement;
mod operand;
mod rope;
mod rows;
mod selection;
mod training;

use std::ops::Range;

use isobit_core::{Kernel, Lowering, Result, Site};

use crate::work::Word;
use crate::{Task, Work};

struct CpuKernel {
    name: &'static str,
    op: &'static str,
    priority: i32,
    lower: fn(&Site<'_>) -> Result<Lowering>,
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

    fn lower(&self, site: &Site<'_>) -> Result<Lowering> {
        let has_blocks = site.call().inputs().iter().any(|ty| ty.dtype().is_block());
        if has_blocks != self.name.ends_with("-blocks") {
            return Err(isobit_core::Error::unsupported(if has_blocks {
                "an operand is in blocks"
            } else {
                "no operand is in blocks"
            }));
        }
        (self.lower)(site)
    }
}

/// Elements in a task that only streams through them: enough to be worth another thread.
const GRAIN: usize = 16 << 10;

/// Work on `items` that each cost about `cost` elements and give `width` of the first output.
/// `run` gets a range of items and their part of that output.
fn split<T: Word>(
    items: usize,
    cost: usize,
    width: usize,
    run: impl Fn(&mut Task<'_>, Range<usize>, &mut [T]) + Send + Sync + 'static,
) -> Work {
    let per_task = (GRAIN / cost.max(1)).max(1);
    Work::new(items.div_ceil(per_task), move |task| {
        let range = task.index() * per_task..items.min((task.index() + 1) * per_task);
        // SAFETY: the tasks' ranges are disjoint.
        let output = unsafe { task.output(0, range.start * width..range.end * width) };
        run(task, range, output);
    })
}
