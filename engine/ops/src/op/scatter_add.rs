use super::prelude::*;

/// A table with rows added to it, in ascending order of the source. It undoes `gather`'s shapes.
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
        let rows = call.inputs()[0].shape()[0] as i32;
        Ok(vec![IndexRange::new(1, "index", -rows..=rows - 1)])
    }

    fn cost(&self, call: &Call) -> Result<Cost> {
        let source = &call.inputs()[2];
        Ok(Cost::new(source.len() as f64, 3.0 * source.byte_len() as f64))
    }

    fn gradient(&self, g: &mut Graph, b: &mut Backward) -> Result<()> {
        let (upstream, ids) = (b.upstream()[0], b.inputs()[1]);
        b.give(0, upstream);
        b.give(2, g.gather(upstream, ids)?);
        Ok(())
    }

    fn bound(&self, call: &Call, inputs: &[&[Interval]], rounding: &Rounding) -> Result<Bound> {
        if call.inputs()[0].dtype() == I32 {
            return Ok(Bound::Exact);
        }
        let (_, rows, width) = shape::around(call.inputs()[0].shape(), 0);
        let mut sources = vec![Vec::new(); rows];
        for (place, id) in inputs[1].iter().enumerate() {
            ensure!(id.low() == id.high(), "{call} has no bound: its indices are uncertain");
            sources[id.low().rem_euclid(rows as f64) as usize].push(place);
        }
        let element = |(i, &own): (usize, &Interval)| {
            let added = sources[i / width].iter().map(|place| inputs[2][place * width + i % width]);
            rounding.sum([own].into_iter().chain(added))
        };
        Ok(Bound::Within(inputs[0].iter().enumerate().map(element).collect()))
    }
}

register_op!(ScatterAdd);
