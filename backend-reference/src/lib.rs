//! The oracle: plain loops on one thread, written to be read beside `docs/contract.md`.
//!
//! This backend has the primitives, and every other op runs here as its decomposition. The exception is `linear_int8`,
//! whose decomposition would hold several times a model's weights.
//!
//! | Module | Contract |
//! |---|---|
//! | `elementwise` | Rules 1 and 2: arithmetic, bits, comparisons and casts |
//! | `dot` | Rule 3: dot products and matmul |
//! | `sum` | Rule 4: sums |
//! | `attention` | Rule 5: attention |
//! | `order` | Rule 7: extremes, ties, `scatter_add` and random bits |
//! | `int8` | Rule 10: int8 activations |
//! | `movement` | Gather and the other ops that only move elements |
//! | `driver` | The device: memory, and running one kernel after another |

mod attention;
mod dot;
mod driver;
mod elementwise;
mod int8;
mod movement;
mod order;
mod sum;

pub use sum::sum;
