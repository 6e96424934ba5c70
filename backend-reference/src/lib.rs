//! The oracle: plain loops on one thread, written to be read beside `docs/contract.md`.
//!
//! This backend has the primitives and nothing else, so every other op runs here as its decomposition.
//!
//! | Module | Contract |
//! |---|---|
//! | `elementwise` | Rules 1 and 2: arithmetic, bits, comparisons and casts |
//! | `dot` | Rule 3: dot products and matmul |
//! | `sum` | Rule 4: sums |
//! | `attention` | Rule 5: attention |
//! | `order` | Rule 7: extremes, ties, `scatter_add` and random bits |
//! | `movement` | Gather and the other ops that only move elements |
//! | `driver` | The device: memory, and running one kernel after another |

mod attention;
mod dot;
mod driver;
mod elementwise;
mod movement;
mod order;
mod sum;

pub use sum::sum;
