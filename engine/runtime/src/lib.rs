//! The compiler and the executor: from a graph to results on any backend.
//!
//! ```text
//! Graph
//!   │ dead-code elimination   finds the nodes that an output or a state update depends on
//!   │ lowering                shares or folds a node, or else selects its kernel or decomposes it, and guards indices
//!   ▼
//! Schedule                    kernel launches in execution order, on immutable values
//!   │ fusion                  merges elementwise launches with each other and with products; matmuls absorb transposes
//!   │ memory planning         aliases in-place results, inserts copies, and assigns buffers by liveness
//!   ▼
//! Plan
//!   │ Device::compile         packs the constants and uploads them
//!   ▼
//! Program
//!   │ Program::bind           allocates the buffers, binds a State, and has the driver link the launches
//!   ▼
//! Instance                    runs the launches once for each step, in those buffers
//! ```
//!
//! Shapes are static, so every decision is made before the first step. This crate is also where safe code ends: it
//! validates sizes, indices and locking once, and so meets the duties of the unsafe [`Driver`](isobit_core::Driver)
//! layer below it.
//!
//! | Module | Job |
//! |---|---|
//! | `device`, `constant_cache` | An open backend, and the packed constants that its programs share |
//! | `listing` | The devices of this machine |
//! | `options`, `compiler`, `plan` | The passes above, their options, and their result |
//! | `program`, `linking`, `instance` | A plan with its constants, binding it to memory, and running it |
//! | `state` | Tensors that stay on the device between steps |
//! | `region`, `audit` | Device memory, and the guards that catch a kernel reaching out of bounds |
//! | `trace` | The hashes, time and energy of one step |
//! | `recording`, `step_log`, `cost_model` | Recording a device's steps, and the operations and bytes of each launch |
//! | `profile`, `timeline` | Attributing time and energy to ops, and writing them out for Perfetto |

mod audit;
mod compiler;
mod constant_cache;
mod cost_model;
mod device;
mod instance;
mod linking;
mod listing;
mod options;
mod plan;
mod profile;
mod program;
mod recording;
mod region;
mod state;
mod step_log;
#[cfg(test)]
mod testing;
mod timeline;
mod trace;

pub use audit::Guards;
pub use device::Device;
pub use instance::Instance;
pub use listing::DeviceStatus;
pub use options::CompileOptions;
pub use plan::{Plan, PlannedCall};
pub use profile::{OpTime, Profile};
pub use program::Program;
pub use recording::{Detail, Recording};
pub use state::State;
pub use trace::{NodeTrace, Trace};
