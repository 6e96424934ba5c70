use super::last_axis;
use super::prelude::*;

/// The `k` largest values in the order of rule 7, and their indices.
struct TopK;

impl Op for TopK {
    signature!("top_k", Primitive, 1..=1, "k": Int, "axis": Int = "-1");

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        common_dtype(call.inputs(), &[F32])?;
        let (axis, k, input) =
            (shape::axis_of(call)?, call.attr::<usize>("k")?, call.inputs()[0].shape());
        ensure!(k <= input[axis], "k is {k}, but the axis has {} values", input[axis]);
        [F32, I32]
            .map(|dtype| TensorType::new(dtype, shape::resized(input, axis, k)))
            .into_iter()
            .collect()
    }

    fn rewrite(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Rewritten {
        last_axis::rewrite(g, call, inputs)
    }

    fn gradient(&self, g: &mut Graph, b: &mut Backward) -> Result<()> {
        let input = b.call().inputs()[0].clone();
        let rows = shape::resized(input.shape(), input.rank() - 1, 1);
        let places = last_axis::flat_places(g, b.outputs()[1], &rows, input.row_len())?;
        let zeros = g.full(&[input.len()], 0.0)?;
        let flat = g.scatter_add(zeros, places, b.upstream()[0])?;
        b.give(0, g.reshape(flat, input.shape())?);
        Ok(())
    }
}

register_op!(TopK);
