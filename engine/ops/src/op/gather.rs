use super::prelude::*;

/// Rows of a table, widened. A negative index counts from the end.
struct Gather;

impl Op for Gather {
    signature!("gather", Primitive, 2..=2);
    moves_elements!();

    fn reads_narrow(&self, input: usize, ty: &TensorType, _: &Attrs) -> bool {
        input == 0 && (!ty.dtype().is_block() || ty.rank() == 2)
    }

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        let (table, ids) = (&call.inputs()[0], &call.inputs()[1]);
        ensure!(table.rank() > 0, "the table has no axes");
        ensure!(ids.dtype() == I32, "the indices must be i32");
        one(table.dtype().widened(), [ids.shape(), &table.shape()[1..]].concat())
    }

    fn index_ranges(&self, call: &Call) -> Result<Vec<IndexRange>> {
        let rows = call.inputs()[0].shape()[0] as i32;
        Ok(vec![IndexRange::new(1, "index", -rows..=rows - 1)])
    }

    fn cost(&self, call: &Call) -> Result<Cost> {
        Ok(Cost::of_copying(&call.outputs()[0]))
    }

    fn gradient(&self, g: &mut Graph, b: &mut Backward) -> Result<()> {
        let zeros = g.full(b.call().inputs()[0].shape(), 0.0)?;
        b.give(0, g.scatter_add(zeros, b.inputs()[1], b.upstream()[0])?);
        Ok(())
    }
}

register_op!(Gather);
