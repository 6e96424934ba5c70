use super::prelude::*;

/// The same bytes in another shape. One size may be -1, for whatever is left.
struct Reshape;

impl Op for Reshape {
    signature!("reshape", View, 1..=1, "shape": Ints);

    reads_16_bits!();

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        let (input, sizes) = (&call.inputs()[0], call.attr::<&[i64]>("shape")?);
        let open = sizes.iter().filter(|&&size| size == -1).count();
        ensure!(open <= 1 && sizes.iter().all(|&size| size >= -1), "{sizes:?} is not a shape");
        let with = |rest: usize| {
            let shape = sizes.iter().map(|&size| usize::try_from(size).unwrap_or(rest));
            TensorType::new(input.dtype(), shape.collect::<Vec<_>>())
        };
        let rest = input.len().checked_div(with(1)?.len());
        let output = with(rest.unwrap_or(0))?;
        let fits = output.len() == input.len() && (open == 0 || rest.is_some());
        ensure!(fits, "{} values do not fit shape {sizes:?}", input.len());
        Ok(vec![output])
    }

    fn gradient(&self, g: &mut Graph, b: &mut Backward) -> Result<()> {
        b.give(0, g.reshape(b.upstream()[0], b.call().inputs()[0].shape())?);
        Ok(())
    }
}

register_op!(Reshape);
