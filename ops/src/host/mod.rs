//! Numbers that the host computes for a graph. None comes from the platform's maths library.

mod math;
mod philox;
mod rope_table;

pub use philox::{Random, philox, random_key};
pub use rope_table::RopeTable;
