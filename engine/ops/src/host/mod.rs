//! Numbers that the host computes for a graph. None comes from the platform's maths library.

mod math;
mod philox;
mod rope_table;

pub use math::{exp, ln, sin_cos};
pub use philox::{PHILOX_FACTORS, PHILOX_KEY_STEPS, Random, philox, random_key};
pub use rope_table::RopeTable;
