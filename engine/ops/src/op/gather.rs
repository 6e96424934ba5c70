//! Rows of a table, as in an embedding lookup. A narrow table's rows are widened to f32.

use super::prelude::*;

/// The range of input 1, which indexes the rows of input 0. A negative index counts from the end.
pub(super) fn row_index_range(call: &Call) -> IndexRange {
    let rows = call.inputs()[0].shape()[0] as i32;
    IndexRange::new(1, "index", -rows..=rows - 1)
}

struct Gather;

impl Op for Gather {
    signature!("gather", Primitive, 2..=2);

    fn reads_narrow(&self, input: usize, ty: &TensorType, _: &Attrs) -> bool {
        input == 0 && (!ty.dtype().is_block() || ty.rank() == 2)
    }

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        let table = &call.inputs()[0];
        let ids = &call.inputs()[1];
        ensure!(table.rank() > 0, "the table has no axes");
        ensure!(ids.dtype() == I32, "the indices must be i32");
        one_output(table.dtype().widened(), [ids.shape(), &table.shape()[1..]].concat())
    }

    fn index_ranges(&self, call: &Call) -> Result<Vec<IndexRange>> {
        Ok(vec![row_index_range(call)])
    }

    fn cost(&self, call: &Call) -> Result<Cost> {
        Ok(Cost::of_copying(&call.outputs()[0]))
    }

    fn gradient(&self, g: &mut Graph, backward: &mut Backward) -> Result<()> {
        let zeros = g.full(backward.call().inputs()[0].shape(), 0.0)?;
        let ids = backward.inputs()[1];
        backward.give(0, g.scatter_add(zeros, ids, backward.upstream()[0])?);
        Ok(())
    }
}

register_op!(Gather);
register_bound!(Gather => Bound::Movement);
