//! The built-in cases, one file for each family of ops.

mod attention;
mod elementwise;
mod matmul;
mod movement;
mod rows;

use crate::Cases;

/// One more than a grid of 65,535 groups of 256 covers.
const PAST_THE_GRID: usize = 16_776_961;

pub(crate) fn built_in() -> Vec<Cases> {
    [elementwise::cases(), rows::cases(), matmul::cases(), attention::cases(), movement::cases()]
        .concat()
}

/// Each size, one less and one more.
fn around(sizes: &'static [usize]) -> impl Iterator<Item = usize> + Clone {
    sizes.iter().flat_map(|&size| size - 1..=size + 1)
}
