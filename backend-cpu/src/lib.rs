//! The CPU backend: AVX2, AVX-512, NEON or portable code, on any number of threads, with the reference's bits.
//!
//! SIMD lanes and threads always divide the outputs, or the 32 partial sums that rule 4 (sum) defines. Neither ever
//! reorders the additions of one output, so neither can change a result.
//!
//! | Module | Job |
//! |---|---|
//! | `driver` | Opening the device |
//! | `memory` | Aligned buffers, and huge pages for weights |
//! | `fence` | Buffers whose neighbouring pages show any access, for the conformance suite |
//! | `work` | What a kernel lowers to: [`Work`], parallel loops over [`Task`]s |
//! | `launch` | Work bound to the addresses of its operands |
//! | `executable` | Running a step's launches in order |
//! | `pool` | The spinning, work-stealing thread pool |
//! | `prefetch` | Prefetching the next launch's weights on idle threads |
//! | `simd` | One token type for each instruction set |
//! | `gemm` | Packing and the microkernel, under matmul and attention |
//! | `kernels` | The kernel of each op |

#![cfg_attr(test, allow(dead_code, unused_imports, unused_macros))]

mod driver;
mod executable;
mod fence;
mod gemm;
// The conformance kit tests these. The unit tests would only compile them a second time, which takes minutes.
#[cfg(not(test))]
mod kernels;
mod launch;
mod memory;
mod pool;
mod prefetch;
mod simd;
mod work;

pub use work::{Task, Work};

/// The backend's name.
pub const NAME: &str = "cpu";
