use super::prelude::*;

/// Reorders axes; by default it reverses them.
struct Transpose;

/// For each axis of a transpose's output, the axis of its input.
pub fn permutation(call: &Call) -> Result<Vec<usize>> {
    let rank = call.inputs()[0].rank();
    if !call.attrs().has("axes") {
        return Ok((0..rank).rev().collect());
    }
    let given = call.attr::<&[i64]>("axes")?;
    let axes = given.iter().map(|&axis| shape::axis(axis, rank)).collect::<Result<Vec<_>>>()?;
    let complete = axes.len() == rank && (0..rank).all(|axis| axes.contains(&axis));
    ensure!(complete, "{given:?} does not name each axis once");
    Ok(axes)
}

impl Op for Transpose {
    signature!("transpose", Primitive, 1..=1, "axes": Ints);
    moves_elements!();

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        let input = &call.inputs()[0];
        one(
            input.dtype(),
            permutation(call)?.iter().map(|&axis| input.shape()[axis]).collect::<Vec<_>>(),
        )
    }

    fn rewrite(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Rewritten {
        let long = |&axis: &usize| call.inputs()[0].shape()[axis] != 1;
        let moves_nothing = permutation(call)?.into_iter().filter(long).is_sorted();
        moves_nothing
            .then(|| Ok(vec![g.reshape(inputs[0], call.outputs()[0].shape())?]))
            .transpose()
    }

    fn gradient(&self, g: &mut Graph, b: &mut Backward) -> Result<()> {
        let axes = permutation(b.call())?;
        let mut back: Vec<usize> = (0..axes.len()).collect();
        back.sort_by_key(|&place| axes[place]);
        b.give(0, g.transpose(b.upstream()[0], &back)?);
        Ok(())
    }
}

register_op!(Transpose);
