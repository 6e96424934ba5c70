//! Gathers and scatters along any axis, from the primitives that index the first.

use super::prelude::*;

/// The range of input 1, which indexes an axis of input 0. A negative index counts from the end.
fn index_range(call: &Call) -> Result<Vec<IndexRange>> {
    let size = call.inputs()[0].shape()[shape::axis_of(call)?] as i32;
    Ok(vec![IndexRange::new(1, "index", -size..=size - 1)])
}

/// The shape of input 0, with the shape of the indices in place of the axis.
fn indexed_shape(call: &Call) -> Result<Vec<usize>> {
    ensure!(call.inputs()[1].dtype() == I32, "the indices must be i32");
    let axis = shape::axis_of(call)?;
    let shape = call.inputs()[0].shape();
    Ok([&shape[..axis], call.inputs()[1].shape(), &shape[axis + 1..]].concat())
}

/// Views `x` as three axes of these sizes, and swaps the first two.
fn swap_outer(g: &mut Graph, x: Value, sizes: [usize; 3]) -> Result<Value> {
    let viewed = g.reshape(x, &sizes)?;
    g.transpose(viewed, &[1, 0, 2])
}

/// Adds `size` to the indices that are negative.
fn from_start(g: &mut Graph, ids: Value, size: usize) -> Result<Value> {
    Ok(expression!(g, select(less(ids, 0), add(ids, [size as i32]), ids)))
}

/// NumPy's `take`.
struct Take;

impl Op for Take {
    signature!("take", Composite, 2..=2, "axis": Int = "0");

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        one_output(call.inputs()[0].dtype(), indexed_shape(call)?)
    }

    fn index_ranges(&self, call: &Call) -> Result<Vec<IndexRange>> {
        index_range(call)
    }

    fn cost(&self, call: &Call) -> Result<Cost> {
        Ok(Cost::of_copying(&call.outputs()[0]))
    }

    fn decompose(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        let (outer, size, inner) = shape::around(call.inputs()[0].shape(), shape::axis_of(call)?);
        let table = swap_outer(g, inputs[0], [outer, size, inner])?;
        let rows = g.gather(table, inputs[1])?;
        let taken = swap_outer(g, rows, [call.inputs()[1].len(), outer, inner])?;
        Ok(vec![g.reshape(taken, call.outputs()[0].shape())?])
    }
}

/// NumPy's `take_along_axis`, without broadcasting.
struct TakeAlongAxis;

impl Op for TakeAlongAxis {
    signature!("take_along_axis", Composite, 2..=2, "axis": Int = "-1");

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        let [x, ids] = [0, 1].map(|input| &call.inputs()[input]);
        ensure!(ids.dtype() == I32, "the indices must be i32");
        let axis = shape::axis_of(call)?;
        let fits = ids.rank() == x.rank()
            && shape::resized(ids.shape(), axis, x.shape()[axis]) == x.shape();
        ensure!(fits, "the shapes may differ only along axis {axis}");
        one_output(x.dtype(), ids.shape())
    }

    fn index_ranges(&self, call: &Call) -> Result<Vec<IndexRange>> {
        index_range(call)
    }

    fn decompose(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        let axis = shape::axis_of(call)?;
        let (outer, size, inner) = shape::around(call.inputs()[0].shape(), axis);
        let ids = g.reshape(inputs[1], &[outer, call.inputs()[1].shape()[axis], inner])?;
        let ids = from_start(g, ids, size)?;
        let rows = super::last_axis::flat_indices(g, ids, &[outer, 1, 1], size)?;
        let columns = g.arange(inner)?;
        let table = g.flatten(inputs[0])?;
        let taken = expression!(g, gather(table, add(mul(rows, [inner as i32]), columns)));
        Ok(vec![g.reshape(taken, call.outputs()[0].shape())?])
    }
}

/// The inverse of `take`: a tensor with the slices at some indices replaced. Of equal indices, the last wins.
struct Scatter;

impl Op for Scatter {
    signature!("scatter", Composite, 3..=3, "axis": Int = "0");

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        let [target, source] = [0, 2].map(|input| call.inputs()[input].clone());
        let wanted = indexed_shape(call)?;
        ensure!(source.shape() == wanted, "the source must have shape {wanted:?}");
        common_dtype(&[target.clone(), source], &[F32, I32, Bool])?;
        Ok(vec![target])
    }

    fn index_ranges(&self, call: &Call) -> Result<Vec<IndexRange>> {
        index_range(call)
    }

    /// Joins the target and the source, and takes each slice from one or the other.
    fn decompose(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        let axis = shape::axis_of(call)?;
        let shape = call.inputs()[0].shape();
        let count = call.inputs()[1].len();
        let source = g.reshape(inputs[2], &shape::resized(shape, axis, count))?;
        let both = g.concat(&[inputs[0], source], axis as i64)?;

        let ids = g.flatten(inputs[1])?;
        let last = last_writers(g, ids, shape[axis])?;
        let own = g.arange(shape[axis])?;
        let chosen =
            expression!(g, select(equal(last, 0), own, add(last, [shape[axis] as i32 - 1])));
        Ok(vec![g.take(both, chosen, axis as i64)?])
    }
}

/// For each of `size` positions, the number of the last of `ids` that names it, counting from 1, or else 0.
///
/// The primitives can only add, so this maximum is found bit by bit from the top. An index stays a candidate unless
/// another candidate for its position has a 1 where it has a 0.
fn last_writers(g: &mut Graph, ids: Value, size: usize) -> Result<Value> {
    let count = g.ty(ids)?.len();
    let numbers = g.arange(count)?;
    let zeros = g.full(&[size], 0)?;
    let mut is_candidate = g.full(&[count], 1)?;
    for bit in (0..count.next_power_of_two().ilog2() as i32).rev() {
        let has_bit = expression!(g, bitwise_and(shift_right(numbers, [bit]), is_candidate));
        let rivals = expression!(g, gather(scatter_add(zeros, ids, has_bit), ids));
        is_candidate = expression!(g, select(equal(rivals, 0), is_candidate, has_bit));
    }
    Ok(expression!(g, scatter_add(zeros, ids, mul(add(numbers, 1), is_candidate))))
}

register_op!(Take, TakeAlongAxis, Scatter);
register_bound!(Take => Bound::Movement);
register_bound!(TakeAlongAxis => Bound::Movement);
register_bound!(Scatter => Bound::Movement);
