//! The CPU backend: AVX2, AVX-512, NEON or portable code, on any number of threads, with the
//! reference's bits.
//!
//! Vectors and threads always run across outputs, or across the lanes that rule 4 defines. They never
//! split one output's sum, so neither can change a result.
//!
//! | Module | Job |
//! |---|---|
//! | `driver`, `memory`, `pool` | The device, its buffers and its threads |
//! | `step`, `upcoming` | Running launches in order, and fetching weights between them |
//! | `work` | What a kernel lowers to: [`Work`] |
//! | `simd` | One token type for each instruction set |
//! | `gemm` | The register-tiled product under matmul and attention, and the packed layout |
//! | `kernels` | The kernels |

mod driver;
mod gemm;
mod kernels;
mod memory;
mod pool;
mod simd;
mod step;
mod upcoming;
mod work;

pub use work::{Task, Work};

/// The backend's name.
pub const NAME: &str = "cpu";
