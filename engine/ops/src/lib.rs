//! What each op means: its shape rule, its decomposition, its gradient and its error bound.
//!
//! | Module | Holds |
//! |---|---|
//! | `op` | One file for each op, or for a family of elementwise ones |
//! | `builder` | [`Ops`], which gives [`Graph`](isobit_core::Graph) a method for each op |
//! | `autograd` | Rule 9: gradients, as more nodes |
//! | [`optim`] | Optimisers and initialisers, as nodes and state of any graph |
//! | `expression` | A macro for formulas |
//! | [`functions`] | `exp`, `log` and the other programs of rule 6, written once for every backend |
//! | [`chain`] | The op that joins elementwise ones, for kernels that generate code |
//! | [`host`] | Numbers that the host computes for a graph: RoPE tables and random bits |
//! | [`shape`] | Axes, broadcasting, and the dimensions that kernels need |

#[doc(hidden)]
pub mod autograd;
mod builder;
mod expression;
pub mod functions;
pub mod host;
mod op;
pub mod optim;
pub mod shape;

pub use builder::Ops;
pub use op::adamw::AdamWSettings;
pub use op::chain;
pub use op::elementwise::elementwise_ops;
pub use op::sample::Sampling;
#[doc(hidden)]
pub use op::statistics::total_of_products;

/// Rule 3: a dot product is cut into chunks of this many terms.
pub const DOT_CHUNK: usize = 128;
/// Rule 4: a sum runs in this many lanes.
pub const SUM_LANES: usize = 32;
/// Rule 4: a longer sum is cut into blocks of this many values.
pub const SUM_BLOCK: usize = 1024;
/// The bins of the `histogram` op.
pub const HISTOGRAM_BINS: usize = 256;
