//! The same bytes in another shape. One size may be -1, and is then inferred from the number of elements.

use super::prelude::*;

struct Reshape;

impl Op for Reshape {
    signature!("reshape", View, 1..=1, "shape": Ints);
    reads_16_bits!();

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        let input = &call.inputs()[0];
        let sizes: &[i64] = call.attr("shape")?;
        let unknowns = sizes.iter().filter(|&&size| size == -1).count();
        ensure!(unknowns <= 1 && sizes.iter().all(|&size| size >= -1), "{sizes:?} is not a shape");
        let with_unknown = |unknown: usize| {
            let shape = sizes.iter().map(|&size| usize::try_from(size).unwrap_or(unknown));
            TensorType::new(input.dtype(), shape.collect::<Vec<_>>())
        };
        // If another size is 0, the unknown size could be anything, so it cannot be inferred.
        let inferred = input.len().checked_div(with_unknown(1)?.len());
        let output = with_unknown(inferred.unwrap_or(0))?;
        let fits = output.len() == input.len() && (unknowns == 0 || inferred.is_some());
        ensure!(fits, "{} values do not fit shape {sizes:?}", input.len());
        Ok(vec![output])
    }

    fn gradient(&self, g: &mut Graph, backward: &mut Backward) -> Result<()> {
        let dx = g.reshape(backward.upstream()[0], backward.call().inputs()[0].shape())?;
        backward.give(0, dx);
        Ok(())
    }
}

register_op!(Reshape);
