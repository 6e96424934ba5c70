//! A table with rows added to it, which is the gradient of `gather`. By rule 7 (order), the rows add in source order.

use super::gather::row_index_range;
use super::prelude::*;

struct ScatterAdd;

impl Op for ScatterAdd {
    signature!("scatter_add", Primitive, 3..=3);

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        let [table, ids, source] = [0, 1, 2].map(|input| &call.inputs()[input]);
        common_dtype(&[table.clone(), source.clone()], &[F32, I32])?;
        ensure!(table.rank() > 0, "the table has no axes");
        ensure!(ids.dtype() == I32, "the indices must be i32");
        let wanted = [ids.shape(), &table.shape()[1..]].concat();
        ensure!(source.shape() == wanted, "the source must have shape {wanted:?}");
        Ok(vec![table.clone()])
    }

    fn in_place(&self) -> usize {
        1
    }

    fn index_ranges(&self, call: &Call) -> Result<Vec<IndexRange>> {
        Ok(vec![row_index_range(call)])
    }

    fn cost(&self, call: &Call) -> Result<Cost> {
        let source = &call.inputs()[2];
        Ok(Cost::new(source.len() as f64, 3.0 * source.byte_len() as f64))
    }

    fn gradient(&self, g: &mut Graph, backward: &mut Backward) -> Result<()> {
        let ids = backward.inputs()[1];
        let dy = backward.upstream()[0];
        backward.give(0, dy);
        backward.give(2, g.gather(dy, ids)?);
        Ok(())
    }
}

impl ScatterAdd {
    fn bound(&self, call: &Call, inputs: &[&[Interval]], rounding: &Rounding) -> Result<Bound> {
        if call.inputs()[0].dtype() == I32 {
            return Ok(Bound::Exact);
        }
        let (_, rows, width) = shape::around(call.inputs()[0].shape(), 0);
        let [table, ids, source] = [0, 1, 2].map(|input| inputs[input]);
        // For each row of the table, the rows of the source that are added to it.
        let mut source_rows = vec![Vec::new(); rows];
        for (source_row, id) in ids.iter().enumerate() {
            ensure!(id.low() == id.high(), "{call} has no bound: its indices are uncertain");
            source_rows[id.low().rem_euclid(rows as f64) as usize].push(source_row);
        }
        let mut sums = Vec::with_capacity(table.len());
        for (i, &initial) in table.iter().enumerate() {
            let added = source_rows[i / width].iter().map(|row| source[row * width + i % width]);
            sums.push(rounding.sum([initial].into_iter().chain(added)));
        }
        Ok(Bound::Within(sums))
    }
}

register_op!(ScatterAdd);
register_bound!(ScatterAdd);
