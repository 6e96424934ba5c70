//! The built-in cases, one file for each family of ops. The families that shrink best come first.

mod attention;
mod blocks;
mod elementwise;
mod epilogues;
mod indexing;
mod linears;
mod matmul;
mod movement;
mod paged;
mod rows;
mod training;
mod windows;

use isobit_core::{Graph, Registry, Result};

pub(crate) use self::attention::with_sink;
use crate::draw::Data;
use crate::{Cases, Draw};

/// One more than a grid of 65,535 groups of 256 covers.
const PAST_THE_GRID: usize = 16_776_961;

pub(crate) fn built_in() -> Vec<Cases> {
    [
        elementwise::cases(),
        rows::cases(),
        matmul::cases(),
        attention::cases(),
        movement::cases(),
        training::cases(),
        blocks::cases(),
        indexing::cases(),
        epilogues::cases(),
        windows::cases(),
        paged::cases(),
        linears::cases(),
    ]
    .concat()
}

/// The graph of each built-in case that has ordinary data. Together they reach each form of each kernel
/// that a quick run checks.
pub fn case_graphs() -> Result<Vec<Graph>> {
    let (families, registry) = (built_in(), Registry::linked()?);
    let graphs = families.iter().flat_map(|family| {
        let cases = family
            .list(0, false)
            .into_iter()
            .filter(|case| case.data == Data::Ordinary && !case.is_extended);
        cases.map(|case| case.example(0)?.graph(registry.op(&family.op)?))
    });
    graphs.collect()
}

/// Each size, one less and one more.
fn around(sizes: &'static [usize]) -> impl Iterator<Item = usize> + Clone {
    sizes.iter().flat_map(|&size| size - 1..=size + 1)
}

/// The ranks that every op is tried at, several times each, since the shapes are drawn.
fn ranks(least: usize) -> impl Iterator<Item = [usize; 2]> {
    (least..=6).flat_map(|rank| (0..3).map(move |form| [rank, form]))
}

/// A small shape of this rank.
fn any_shape(rank: usize, draw: &mut Draw) -> Result<Vec<usize>> {
    isobit_core::ensure!(rank <= 8, "a case has at most 8 axes");
    Ok((0..rank).map(|_| [1, 2, 2, 3, 3, 4][draw.below(6)]).collect())
}

/// Shapes of this rank for two operands, with each axis in both or in one alone, as the base-3 digits of `pattern` say.
fn broadcast_pair(rank: usize, mut pattern: usize) -> [Vec<usize>; 2] {
    let mut shapes = [Vec::new(), Vec::new()];
    for size in [2, 3, 2, 5, 3].into_iter().take(rank) {
        for (operand, shape) in shapes.iter_mut().enumerate() {
            shape.push(if pattern % 3 == operand + 1 { 1 } else { size });
        }
        pattern /= 3;
    }
    shapes
}

/// Each pattern of [`broadcast_pair`].
fn patterns(rank: u32) -> impl Iterator<Item = [usize; 1]> {
    (0..3usize.pow(rank)).map(|pattern| [pattern])
}

/// A shape that broadcasts to `shape`: some sizes are 1, and some leading axes are gone.
fn part_of(shape: &[usize], draw: &mut Draw) -> Vec<usize> {
    let dropped = draw.below(2) * draw.below(shape.len() + 1);
    shape[dropped..].iter().map(|&size| if draw.below(3) == 0 { 1 } else { size }).collect()
}
