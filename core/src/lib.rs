//! The vocabulary that every other isobit crate shares. No device code lives here.
//!
//! | Module | Holds |
//! |---|---|
//! | `dtype`, `blocks` | Element types, and the dequantisation of GGUF blocks |
//! | `tensor`, `constant` | Host tensors, and weights that load on demand |
//! | `graph`, `attr` | The graph builder and the attributes of a node |
//! | `op`, `backward` | What an op means ([`Op`]), and how it builds its gradient |
//! | `kernel`, `backend`, `driver` | How a device computes an op: [`Kernel`], [`Backend`], [`Driver`] |
//! | `cost`, `hardware` | How much work a call is, and what draws a device's power |
//! | `registry` | Where ops, kernels and backends are found |
//! | `hash`, `error`, `interrupt` | BLAKE3 hashes, the error type, and giving up a long call |
//! | [`float`] | Scalar helpers for the contract's rules 1 (arithmetic) and 2 (storage types) |

mod attr;
mod backend;
mod backward;
mod blocks;
mod constant;
mod cost;
mod driver;
mod dtype;
mod error;
pub mod float;
mod graph;
mod hardware;
mod hash;
#[doc(hidden)]
pub mod interrupt;
mod kernel;
mod op;
mod registry;
mod tensor;

pub use attr::{Attr, AttrKind, AttrSpec, Attrs, FromAttr};
pub use backend::{Backend, DeviceInfo, DeviceOptions};
pub use backward::Backward;
pub use blocks::{BlockFormat, Coding, Levels};
pub use constant::Constant;
pub use cost::Cost;
pub use driver::{Artifact, Binding, Buffer, Driver, Executable, Launch, RunContext, Usage};
pub use dtype::{DType, Storage, TensorType};
pub use error::{Error, ErrorKind, Reason, Result};
pub use graph::{Graph, Node, Source, Value};
pub use hardware::{EnergyCounter, Hardware};
pub use hash::{Hash, Hasher};
pub use kernel::{FloatFormat, Grade, Kernel, Layout, Lowering, Precision, Site};
pub use op::{Call, IndexRange, Op, OpKind};
pub use registry::Registry;
pub use tensor::{Element, Tensor};

/// The version of the numerical contract that this build computes.
pub const CONTRACT_VERSION: u32 = 1;

/// What the macros and the sibling crates use.
#[doc(hidden)]
pub mod internal {
    pub use crate::driver::{Audit, Fence};
    pub use crate::error::panic_message;
    pub use crate::registry::{Entry, LoadedPlugin, registered_ops};
    pub use inventory::submit;
}
