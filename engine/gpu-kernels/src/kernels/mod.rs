//! The kernels. Each is a function that adds the dispatches for one node to a [`JobBuilder`](crate::job::JobBuilder).
//!
//! The contract fixes the order of every float sum, so a kernel chooses only which thread does which part of that
//! order. No kernel uses atomics.
//!
//! | Kernels | Compute |
//! |---|---|
//! | `matmul` | A tiled GEMM, and a split-K kernel for thin shapes |
//! | `gemv`, `linear` | A few rows times one matrix, or times several and with an epilogue |
//! | `int8` | Products with int8 activations |
//! | `attention`, `paged_write` | Attention, with its keys divided among workgroups, and writes to the KV cache |
//! | `reduce`, `rowwise`, `long_rows` | Reductions, and the fused softmax and norms |
//! | `elementwise`, `rope`, `random` | One element for each thread, including fused chains of ops |
//! | `movement` | Transposes, slices, gathers and writes |
//! | `cumsum`, `top_k` | The scan and the sort that sampling needs |
//! | `scatter_add`, `adamw`, `histogram` | What only training needs |
//!
//! | Building block | Provides |
//! |---|---|
//! | `per_element` | Dispatches with one thread for each element, and strided indexing |
//! | `segment` | Reductions across threads, and rule 4 (sum) |
//! | `dot` | Rule 3 (dot product), in one thread or split along K |
//! | `panels`, `matrix`, `blocks` | The packed layout of a matmul's operands, loads from it, and GGUF's blocks |
//! | `sort_key` | Rule 7 (order) as unsigned integers |
//! | `registration` | Which kernel computes which op, exactly or relaxed |

// A new storage type or block format must not compile until every match here handles it.
#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

mod adamw;
mod attention;
mod blocks;
mod cumsum;
mod dot;
mod elementwise;
mod gemv;
mod histogram;
mod int8;
mod linear;
mod long_rows;
mod matmul;
mod matrix;
mod movement;
mod paged_write;
mod panels;
pub(crate) mod per_element;
mod random;
mod reduce;
mod registration;
mod rope;
mod rowwise;
mod scatter_add;
mod segment;
mod sort_key;
mod top_k;

pub(crate) use panels::PanelLayout;
pub use registration::GpuKernel;
