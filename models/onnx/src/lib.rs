//! ONNX models as isobit graphs.
//!
//! A file is parsed once. For each set of input shapes it is *translated*: its nodes are walked in order, shape
//! arithmetic is done on the host, and every other node is mapped to isobit's ops on its own. That mapping decides the
//! bits, so it is part of the contract and has a [version](MAPPING_VERSION).
//!
//! | Module | Job |
//! |---|---|
//! | `file` | Protocol buffers, ONNX's messages, and tensors inside and beside the file |
//! | `element` | ONNX's element types, and how each is held on a device |
//! | `model`, `support` | [`OnnxModel`]: a checked file, and all that it needs and isobit lacks |
//! | `inputs` | Checking a caller's tensors against the model's inputs |
//! | `arrays` | Inputs and outputs as NumPy's files |
//! | `translate` | From a model and its inputs to a graph |
//! | `mapping` | The table of ops, and each op's translation |
//! | `session` | [`Session`]: running a model, with a cache of programs |

#[doc(hidden)]
pub mod arrays;
mod element;
mod file;
mod inputs;
mod mapping;
mod model;
mod session;
mod support;
mod translate;

pub use element::ElementType;
// Shapes and constants are computed by the reference, and linking it is what registers it.
pub use file::Metadata;
use isobit_backend_reference as _;
pub use mapping::op_table;
pub use model::{Dimension, OnnxModel, TensorInfo};
pub use session::{Session, SessionOptions};

/// The version of the mapping from ONNX's ops to isobit's. The bits of a version never change.
pub const MAPPING_VERSION: u32 = 1;

/// A name from a file, in quotes, short, and with no control character.
fn quote(name: &str) -> String {
    const MAX_CHARS: usize = 120;
    let shown: String = name.chars().take(MAX_CHARS).collect();
    let more = if shown.len() < name.len() { "…" } else { "" };
    format!("`{}{more}`", shown.escape_debug())
}
