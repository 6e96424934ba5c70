//! Each GPU kernel, written once in a small IR. A backend adds a printer and a driver.
//!
//! | Module | Holds |
//! |---|---|
//! | [`ir`] | The IR that printers read |
//! | `lang`, `float` | The typed values that kernels are written with, and exact float arithmetic on any device |
//! | `kernels` | The kernels |
//! | `target`, `job` | What a device can do, and the passes that a kernel lowers a node to |
//! | `code` | PTX or WGSL from outside |
//! | `check` | The probe of a device's arithmetic, and the self-test |
//! | `export` | A driver that only writes shaders out |

mod check;
mod code;
mod export;
mod float;
pub mod ir;
mod job;
mod kernels;
mod lang;
mod target;

pub use check::{Findings, probe, self_test};
pub use code::Code;
pub use export::Exporter;
pub use job::{Job, Operand, Pass};
pub use kernels::GpuKernel;
pub use target::{Arithmetic, Target};
