//! What the right answer is, and how a wrong one is described.

mod bounds;
mod excerpt;
mod truth;

use std::fmt;

pub(crate) use bounds::{Enclosure, enclose};
pub(crate) use excerpt::Excerpt;
use isobit_core::{DType, FloatFormat, Storage, Tensor, float};
use isobit_ops::bound::Rounding;
pub(crate) use truth::{function, truth, truth_at};

/// A tensor's elements, which f64 holds exactly whatever their type.
pub(crate) fn numbers(tensor: &Tensor) -> Vec<f64> {
    (0..tensor.ty().len()).map(|index| number(tensor, index)).collect()
}

/// The bits of an element. An element of a block has those of its f32 value.
fn bits(tensor: &Tensor, index: usize) -> u32 {
    let bytes = tensor.bytes();
    match tensor.dtype().storage() {
        Storage::Bool => bytes[index].into(),
        Storage::F16 | Storage::BF16 => u16::from_le_bytes(bytes.as_chunks().0[index]).into(),
        Storage::F32 | Storage::I32 => u32::from_le_bytes(bytes.as_chunks().0[index]),
        Storage::Block(format) => format.element_of_tensor(bytes, index).to_bits(),
    }
}

pub(crate) fn number(tensor: &Tensor, index: usize) -> f64 {
    let bits = bits(tensor, index);
    match tensor.dtype().storage() {
        Storage::F32 | Storage::Block(_) => f32::from_bits(bits).into(),
        Storage::F16 => float::widen_f16(bits as u16).into(),
        Storage::BF16 => float::widen_bf16(bits as u16).into(),
        Storage::I32 | Storage::Bool => (bits as i32).into(),
    }
}

/// The format of a float type.
pub(crate) fn format_of(dtype: DType) -> Option<FloatFormat> {
    match dtype.storage() {
        Storage::F32 | Storage::Block(_) => Some(FloatFormat::F32),
        Storage::F16 => Some(FloatFormat::F16),
        Storage::BF16 => Some(FloatFormat::BF16),
        Storage::I32 | Storage::Bool => None,
    }
}

/// The distance from `expected` in units of its last place, if both are finite.
pub(crate) fn ulps(format: FloatFormat, got: f64, expected: f64) -> Option<f64> {
    (got.is_finite() && expected.is_finite())
        .then(|| (got - expected).abs() / Rounding::new(format, false).ulp(expected))
}

/// An element that is not what it should be. It prints its index, both values, both bit patterns and
/// the distance.
pub(crate) struct Mismatch<'a> {
    pub(crate) output: usize,
    pub(crate) index: usize,
    pub(crate) got: &'a Tensor,
    pub(crate) expected: &'a Tensor,
}

impl<'a> Mismatch<'a> {
    /// The first element whose bits differ. The tensors' types are equal.
    pub(crate) fn first(got: &'a [Tensor], expected: &'a [Tensor]) -> Option<Self> {
        let (output, (got, expected)) =
            got.iter().zip(expected).enumerate().find(|(_, (got, expected))| got != expected)?;
        let byte = got.bytes().iter().zip(expected.bytes()).position(|(a, b)| a != b)?;
        Some(Self { output, index: byte / got.dtype().size(), got, expected })
    }
}

impl fmt::Display for Mismatch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shape, dtype) = (self.got.shape(), self.got.dtype());
        let place: Vec<_> = isobit_ops::shape::strides(shape)
            .iter()
            .zip(shape)
            .map(|(stride, size)| self.index / stride % size)
            .collect();
        let (got, expected) = (number(self.got, self.index), number(self.expected, self.index));
        let show = |tensor, value: f64| {
            let value = if format_of(dtype).is_some() {
                format!("{:?}", value as f32)
            } else {
                value.to_string()
            };
            format!("{value} (0x{:01$x})", bits(tensor, self.index), 2 * dtype.size())
        };
        write!(
            f,
            "output {} at {place:?} is {}, not {}",
            self.output,
            show(self.got, got),
            show(self.expected, expected)
        )?;
        match format_of(dtype).and_then(|format| ulps(format, got, expected)) {
            Some(0.0) if got == 0.0 && self.got != self.expected => f.write_str(", the other zero"),
            None if got.is_nan() && !expected.is_nan() => {
                f.write_str(" (memory that was never written also reads as NaN)")
            }
            Some(ulps) if ulps < 1e6 => write!(f, ", {ulps} ULP apart"),
            Some(ulps) => write!(f, ", {ulps:.1e} ULP apart"),
            None => Ok(()),
        }
    }
}
