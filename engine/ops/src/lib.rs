//! What each op means: its shape rule, its decomposition, its gradient and its error bound.
//!
//! | Module | Holds |
//! |---|---|
//! | `op` | One file for each op, or for a family of elementwise ones |
//! | `builder` | [`Ops`], which gives [`Graph`](isobit_core::Graph) a method for each op |
//! | `autograd` | Rule 9 (gradients): reverse-mode differentiation, as more nodes |
//! | [`bound`] | Interval arithmetic, and the results that a bounded kernel may give for a call |
//! | [`optim`] | Optimisers and initialisers, as nodes and state of any graph |
//! | `expression` | A macro for formulas |
//! | [`functions`] | `exp`, `log` and the other programs of rule 6 (functions), written once for every backend |
//! | [`chain`], [`epilogue`], [`linears`] | The ops that fuse elementwise ops with each other and with a product, for the compiler and kernels |
//! | [`host`] | Numbers that the host computes for a graph: RoPE tables and random bits |
//! | [`shape`] | Axes, broadcasting, and the dimensions that kernels need |

#[doc(hidden)]
pub mod autograd;
pub mod bound;
mod builder;
mod expression;
pub mod functions;
pub mod host;
mod op;
pub mod optim;
pub mod shape;

pub use builder::Ops;
pub use op::adamw::AdamWSettings;
pub use op::elementwise::elementwise_ops;
pub use op::sample::{Draw, Sampling};
pub use op::window::Window;
pub use op::{chain, epilogue, linears};

/// Rule 3 (dot product): a dot product is cut into chunks of this many terms.
pub const DOT_CHUNK: usize = 128;
/// Rule 4 (sum): a sum runs in this many lanes.
pub const SUM_LANES: usize = 32;
/// Rule 4 (sum): a longer sum is cut into blocks of this many values.
pub const SUM_BLOCK: usize = 1024;
/// Rule 10 (int8 activations): this many activations share a step.
pub const INT8_BLOCK: usize = 32;
/// Rule 10 (int8 activations): a dot product is cut into chunks of this many terms.
pub const INT8_CHUNK: usize = 256;
/// The bins of the `histogram` op.
pub const HISTOGRAM_BINS: usize = 256;
