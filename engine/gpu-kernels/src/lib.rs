//! The GPU kernels, each written once for every GPU backend.
//!
//! A kernel is Rust code that records a compute shader, in a small IR, as it runs. A backend adds a printer from that
//! IR to its own language, and a driver. The vocabulary is WebGPU's and CUDA's: a *dispatch* runs a shader on a
//! one-dimensional grid of *workgroups* (thread blocks), whose *threads* (invocations) have *shared memory* in common.
//!
//! | Module | Holds |
//! |---|---|
//! | [`ir`] | The IR that printers read |
//! | `lang` | The embedded language that kernels are written in: integers, memory and control flow |
//! | `float` | Floats for that language, with IEEE 754 results on any device |
//! | `kernels` | The kernels, and their registration |
//! | `target` | What a device can do |
//! | `job` | The dispatches that a kernel lowers a node to |
//! | `code` | PTX or WGSL that a user supplies |
//! | `payload` | The check that a job or a user's code was made for the launch that has it |
//! | `check` | The probe of a device's float arithmetic, and the self-tests |
//! | `export` | A driver that writes shaders to files instead of running them |

mod check;
mod code;
mod export;
mod float;
pub mod ir;
mod job;
mod kernels;
mod lang;
mod payload;
mod target;

pub use check::{Link, ProbeResults, ShaderTest, failed_self_test, probe, self_test};
pub use code::{Code, LoweredCode};
pub use export::Exporter;
pub use job::{Dispatch, Job, LaunchBuffer};
pub use kernels::GpuKernel;
pub use payload::Payload;
pub use target::{Arithmetic, Target};
