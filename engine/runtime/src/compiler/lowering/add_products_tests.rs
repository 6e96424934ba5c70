//! The decomposition of `add_products`, whose products together can be far larger than any operand.

use isobit_core::{Attrs, Graph, Result, Tensor, Value};
use isobit_ops::Ops;
use isobit_ops::host::Random;

use crate::testing::{f32_input, plan, reference};

/// A graph of one `add_products` with a square total, its inputs, and its result.
fn add_products(sequences: usize, k: usize, size: usize) -> Result<(Graph, [Value; 3], Value)> {
    let mut g = Graph::new();
    let inputs = [
        f32_input(&mut g, "total", &[size, size])?,
        f32_input(&mut g, "a", &[sequences, k, size])?,
        f32_input(&mut g, "b", &[sequences, k, size])?,
    ];
    let sum = g.op("add_products", &inputs, &Attrs::new())?;
    Ok((g, inputs, sum))
}

fn add_gradients(g: &mut Graph, inputs: [Value; 3], sum: Value) -> Result<()> {
    let flat = g.flatten(sum)?;
    let loss = g.sum(flat, 0)?;
    g.gradients(loss, &inputs).map(drop)
}

#[test]
fn products_of_more_than_2_to_the_31_elements_take_the_memory_of_one() -> Result<()> {
    let (mut g, inputs, sum) = add_products(32, 1, 8192)?;
    g.output("sum", sum)?;
    let total_bytes = g.ty(sum)?.byte_len();
    let arena_bytes = plan(&reference(), &g)?.arena_bytes();
    assert!(arena_bytes < 2 * total_bytes + (1 << 20), "{arena_bytes}");
    add_gradients(&mut g, inputs, sum)
}

#[test]
fn groups_of_sequences_are_added_in_ascending_order() -> Result<()> {
    // Two products of this size make a group, so the last group is short.
    const SIZE: usize = 1200;
    let mut random = Random::new(1, 0);
    let [total, a, b] =
        [SIZE, 3, 3].map(|rows| (0..rows * SIZE).map(|_| random.uniform()).collect::<Vec<f32>>());
    let inputs = [
        Tensor::new([SIZE, SIZE], &total)?,
        Tensor::new([3, 1, SIZE], &a)?,
        Tensor::new([3, 1, SIZE], &b)?,
    ];
    let mut expected = total;
    for (a, b) in a.chunks(SIZE).zip(b.chunks(SIZE)) {
        for (i, sum) in expected.iter_mut().enumerate() {
            *sum += a[i / SIZE] * b[i % SIZE];
        }
    }
    let outputs = reference().eval("add_products", &inputs, &Attrs::new())?;
    assert!(outputs == [Tensor::new([SIZE, SIZE], &expected)?]);
    Ok(())
}

#[test]
fn the_graph_of_its_gradient_keeps_its_hash_whatever_the_grouping() -> Result<()> {
    let (mut g, inputs, sum) = add_products(3, 1, 2048)?;
    add_gradients(&mut g, inputs, sum)?;
    let released = "e905ca0b31d9722fddb7206a1bfb1297619004eb0c7b63bdb2c3b1984ecd477f";
    assert_eq!(g.hash()?.to_string(), released);
    Ok(())
}
