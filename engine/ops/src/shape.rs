//! Axes, broadcasting, and the dimensions that kernels need.

use isobit_core::{Call, DType, Error, Result, Tensor, TensorType, ensure};

pub use crate::op::attention::AttentionShape;
pub use crate::op::conv::ConvShape;
pub use crate::op::matmul::MatmulShape;
pub use crate::op::paged::PagedShape;
pub use crate::op::pool::pool_axes;
pub use crate::op::slice::SliceRange;
pub use crate::op::transpose::permutation;
pub use crate::op::window::WindowAxis;

/// Resolves an axis number, which counts from the end when negative.
pub fn axis(axis: i64, rank: usize) -> Result<usize> {
    let resolved = if axis < 0 { axis + rank as i64 } else { axis };
    ensure!((0..rank as i64).contains(&resolved), "axis {axis} is out of range for {rank} axes");
    Ok(resolved as usize)
}

/// The call's `axis` attribute, resolved against its first input.
pub fn axis_of(call: &Call) -> Result<usize> {
    axis(call.attr("axis")?, call.inputs()[0].rank())
}

pub(crate) fn expect_op(call: &Call, op: &str) -> Result<()> {
    ensure!(call.op().name() == op, "{call} is not a call of `{op}`");
    Ok(())
}

/// The number of elements before, along and after an axis, which must be one of the shape's.
pub fn around(shape: &[usize], axis: usize) -> (usize, usize, usize) {
    (shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product())
}

/// The shape that NumPy broadcasts all of `shapes` to.
pub fn broadcast<'a>(shapes: impl IntoIterator<Item = &'a [usize]>) -> Result<Vec<usize>> {
    let mut reversed = Vec::new();
    for shape in shapes {
        reversed.resize(reversed.len().max(shape.len()), 1);
        for (size, &other) in reversed.iter_mut().zip(shape.iter().rev()) {
            ensure!(
                *size == other || *size == 1 || other == 1,
                "sizes {size} and {other} do not broadcast"
            );
            if other != 1 {
                *size = other;
            }
        }
    }
    reversed.reverse();
    Ok(reversed)
}

/// An error unless `from` broadcasts to exactly `to`.
pub fn expect_broadcast(from: &[usize], to: &[usize]) -> Result<()> {
    let fits = broadcast([from, to]).is_ok_and(|shape| shape == to);
    ensure!(fits, "shape {from:?} does not broadcast to {to:?}");
    Ok(())
}

/// Row-major strides, in elements.
pub fn strides(shape: &[usize]) -> Vec<usize> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect()
}

/// Maps a row-major index in one shape to an offset in another tensor.
#[derive(Clone, Debug)]
pub struct IndexMap {
    /// Each axis's size and stride, outermost first.
    axes: Vec<(usize, usize)>,
}

impl IndexMap {
    /// The map with these sizes and strides, outermost first.
    pub fn new(axes: impl IntoIterator<Item = (usize, usize)>) -> Self {
        let mut merged: Vec<(usize, usize)> = Vec::new();
        for (size, stride) in axes.into_iter().filter(|&(size, _)| size != 1) {
            match merged.last_mut() {
                // The outer axis steps over exactly this one, so the two can be walked as one.
                Some((outer_size, outer_stride)) if *outer_stride == size * stride => {
                    *outer_size *= size;
                    *outer_stride = stride;
                }
                _ => merged.push((size, stride)),
            }
        }
        Self { axes: merged }
    }

    /// The map from an index in `to` to the element of `from` that is broadcast there. `from` must broadcast to `to`.
    pub fn broadcast(from: &[usize], to: &[usize]) -> Self {
        // An axis that is added or repeated has a stride of 0.
        let mut broadcast_strides = vec![0; to.len() - from.len()];
        for (&size, stride) in from.iter().zip(strides(from)) {
            broadcast_strides.push(if size == 1 { 0 } else { stride });
        }
        Self::new(to.iter().copied().zip(broadcast_strides))
    }

    /// The offset of element number `index`.
    #[inline]
    pub fn offset(&self, mut index: usize) -> usize {
        // The outermost axis needs no remainder, so a map of one axis does not divide at all.
        let Some(((_, outer_stride), inner)) = self.axes.split_first() else { return 0 };
        let mut offset = 0;
        for &(size, stride) in inner.iter().rev() {
            offset += index % size * stride;
            index /= size;
        }
        offset + index * outer_stride
    }

    /// Each axis's size and stride, outermost first. Axes that can be walked as one are merged.
    pub fn axes(&self) -> &[(usize, usize)] {
        &self.axes
    }

    /// The length and the stride of the innermost evenly spaced run.
    pub fn run(&self) -> (usize, usize) {
        self.axes.last().copied().unwrap_or((1, 1))
    }
}

/// The one element type of `types`, which must be among `allowed`.
pub(crate) fn common_dtype(types: &[TensorType], allowed: &[DType]) -> Result<DType> {
    let dtype = types[0].dtype();
    if let Some(wrong) = types.iter().find(|ty| !allowed.contains(&ty.dtype())) {
        let names: Vec<_> = allowed.iter().map(|dtype| dtype.name()).collect();
        return Err(Error::invalid(format!("takes {}, not {}", names.join(" or "), wrong.dtype())));
    }
    ensure!(types.iter().all(|ty| ty.dtype() == dtype), "the element types differ, so cast one");
    Ok(dtype)
}

/// The result of a shape rule with one output.
pub(crate) fn one_output(dtype: DType, shape: impl Into<Vec<usize>>) -> Result<Vec<TensorType>> {
    Ok(vec![TensorType::new(dtype, shape)?])
}

/// A table of i32 indices or counts, whose element number `i` is `element(i)`.
pub fn integers(ty: TensorType, element: impl Fn(usize) -> i32) -> Result<Tensor> {
    Tensor::filled_by(ty, |bytes| {
        for (index, word) in bytes.as_chunks_mut().0.iter_mut().enumerate() {
            *word = element(index).to_le_bytes();
        }
        Ok(())
    })
}

/// `shape` with another size along `axis`.
pub fn resized(shape: &[usize], axis: usize, size: usize) -> Vec<usize> {
    let mut shape = shape.to_vec();
    shape[axis] = size;
    shape
}

/// The size of a tensor's last axis, and the axes before it.
pub(crate) fn split_last(ty: &TensorType) -> Result<(usize, &[usize])> {
    let Some((&last, leading)) = ty.shape().split_last() else {
        return Err(Error::invalid("needs at least one axis"));
    };
    Ok((last, leading))
}
