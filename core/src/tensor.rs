//! Immutable tensors in host memory.

use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;

use crate::{DType, Error, Hash, Hasher, Result, Storage, TensorType, ensure, float};

#[cfg(target_endian = "big")]
compile_error!("isobit stores and hashes little-endian bytes");

mod sealed {
    pub trait Sealed: bytemuck::NoUninit + bytemuck::CheckedBitPattern {}
    impl Sealed for f32 {}
    impl Sealed for i32 {}
    impl Sealed for bool {}
}

/// A Rust type that a tensor can hold: `f32`, `i32` or `bool`.
pub trait Element: sealed::Sealed {
    /// The matching element type.
    const DTYPE: DType;

    #[doc(hidden)]
    fn as_bytes(values: &[Self]) -> &[u8] {
        bytemuck::cast_slice(values)
    }

    /// Lets `read` write the values as bytes, then canonicalises NaNs and bools.
    #[doc(hidden)]
    fn fill(values: &mut [Self], read: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()>;
}

impl Element for f32 {
    const DTYPE: DType = DType::F32;

    fn fill(values: &mut [Self], read: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        let bytes = bytemuck::cast_slice_mut(values);
        read(bytes)?;
        canonicalise(DType::F32, bytes);
        Ok(())
    }
}

impl Element for i32 {
    const DTYPE: DType = DType::I32;

    fn fill(values: &mut [Self], read: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        read(bytemuck::cast_slice_mut(values))
    }
}

impl Element for bool {
    const DTYPE: DType = DType::Bool;

    fn fill(values: &mut [Self], read: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        let mut bytes = vec![0; values.len()];
        read(&mut bytes)?;
        for (value, byte) in values.iter_mut().zip(bytes) {
            *value = byte != 0;
        }
        Ok(())
    }
}

/// A row-major tensor in host memory. A tensor never changes, and clones share their elements.
///
/// Every NaN in a tensor has the contract's bits, so `==` compares bits: NaN equals NaN, and -0 differs
/// from +0.
#[derive(Clone)]
pub struct Tensor {
    ty: TensorType,
    /// Words rather than bytes, so that every element type is aligned.
    words: Arc<Vec<u32>>,
}

impl Tensor {
    /// A tensor with a copy of `values`.
    pub fn new<T: Element>(shape: impl Into<Vec<usize>>, values: &[T]) -> Result<Self> {
        let ty = TensorType::new(T::DTYPE, shape)?;
        let needed = ty.len();
        let given = values.len();
        ensure!(needed == given, "shape {:?} holds {needed} values, not {given}", ty.shape());
        Self::from_bytes(ty, bytemuck::cast_slice(values))
    }

    /// A tensor with no axes and one value.
    pub fn scalar<T: Element>(value: T) -> Self {
        let mut words = vec![0];
        bytemuck::cast_slice_mut(&mut words)[..size_of::<T>()]
            .copy_from_slice(bytemuck::bytes_of(&value));
        Self::canonical(TensorType::scalar(T::DTYPE), words)
    }

    /// A tensor of any type from its little-endian bytes.
    pub fn from_bytes(ty: TensorType, bytes: &[u8]) -> Result<Self> {
        let needed = ty.byte_len();
        ensure!(needed == bytes.len(), "{ty} takes {needed} bytes, not {}", bytes.len());
        Self::filled_by(ty, |own| {
            own.copy_from_slice(bytes);
            Ok(())
        })
    }

    /// A tensor whose bytes `fill` writes in place. The bytes start as zeros, aligned to 4.
    pub fn filled_by(ty: TensorType, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Self> {
        let bytes = ty.byte_len();
        let mut words = bytemuck::allocation::try_zeroed_vec(bytes.div_ceil(4))
            .map_err(|()| Error::out_of_memory(bytes))?;
        fill(&mut bytemuck::cast_slice_mut(&mut words)[..bytes])?;
        Ok(Self::canonical(ty, words))
    }

    fn canonical(ty: TensorType, mut words: Vec<u32>) -> Self {
        canonicalise(ty.dtype(), bytemuck::cast_slice_mut(&mut words));
        Self { ty, words: Arc::new(words) }
    }

    /// A tensor of zeros.
    pub fn zeros(ty: TensorType) -> Result<Self> {
        Self::filled_by(ty, |_| Ok(()))
    }

    /// The element type and shape.
    pub fn ty(&self) -> &TensorType {
        &self.ty
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.ty.dtype()
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        self.ty.shape()
    }

    /// The elements as little-endian bytes, aligned to 4.
    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.ty.byte_len()]
    }

    /// The elements, if they are of type `T`.
    pub fn values<T: Element>(&self) -> Result<&[T]> {
        ensure!(self.dtype() == T::DTYPE, "the tensor is {}, not {}", self.ty, T::DTYPE);
        Ok(bytemuck::checked::cast_slice(self.bytes()))
    }

    /// The same elements in another shape.
    pub fn reshape(&self, shape: impl Into<Vec<usize>>) -> Result<Self> {
        let ty = TensorType::new(self.dtype(), shape)?;
        ensure!(ty.len() == self.ty.len(), "cannot reshape {} to {:?}", self.ty, ty.shape());
        Ok(Self { ty, words: self.words.clone() })
    }

    /// Widens, narrows or dequantises floats, by rule 2 (storage types). Other conversions are the `cast` op's job.
    pub fn to_dtype(&self, dtype: DType) -> Result<Self> {
        let from = self.dtype();
        if dtype == from {
            return Ok(self.clone());
        }
        if dtype.is_narrow() && from.is_narrow() {
            return self.to_dtype(DType::F32)?.to_dtype(dtype);
        }
        let ty = TensorType::new(dtype, self.shape())?;
        Self::filled_by(ty, |out| convert(from, self.bytes(), dtype, out))
    }

    /// The hash of the type, the shape and the elements.
    pub fn hash(&self) -> Hash {
        Hasher::default().tensor_type(&self.ty).bytes(self.bytes()).finish()
    }
}

/// Converts elements between f32 and a storage type.
fn convert(from: DType, bytes: &[u8], to: DType, out: &mut [u8]) -> Result<()> {
    use Storage::{BF16, Block, Bool, F16, F32, I32};

    match (from.storage(), to.storage()) {
        (F16, F32) => map_elements(bytes, out, float::widen_f16),
        (BF16, F32) => map_elements(bytes, out, float::widen_bf16),
        (Block(format), F32) => format.dequantise(bytes, 0, bytemuck::cast_slice_mut(out)),
        (F32, F16) => map_elements(bytes, out, float::narrow_f16),
        (F32, BF16) => map_elements(bytes, out, float::narrow_bf16),
        (F32 | F16 | BF16 | I32 | Bool | Block(_), Block(_)) => {
            return Err(Error::unsupported(format!("isobit reads {to}, but does not quantise")));
        }
        (F32 | F16 | BF16 | I32 | Bool | Block(_), F32 | F16 | BF16 | I32 | Bool) => {
            return Err(Error::invalid(format!("{from} to {to} needs a cast")));
        }
    }
    Ok(())
}

fn map_elements<A: Pod, B: Pod>(bytes: &[u8], out: &mut [u8], convert: impl Fn(A) -> B) {
    for (&from, to) in bytemuck::cast_slice(bytes).iter().zip(bytemuck::cast_slice_mut(out)) {
        *to = convert(from);
    }
}

/// Gives every NaN the contract's bits, and every true value the byte 1.
fn canonicalise(dtype: DType, bytes: &mut [u8]) {
    match dtype.storage() {
        Storage::F32 => {
            for bits in bytemuck::cast_slice_mut::<_, u32>(bytes) {
                *bits = float::canonical_bits(f32::from_bits(*bits));
            }
        }
        Storage::F16 => canonicalise_16_bits(bytes, 0x7c00, float::F16_NAN_BITS),
        Storage::BF16 => canonicalise_16_bits(bytes, 0x7f80, float::BF16_NAN_BITS),
        Storage::Bool => {
            for byte in bytes {
                *byte = u8::from(*byte != 0);
            }
        }
        // Blocks are hashed as stored, even if a scale is NaN.
        Storage::I32 | Storage::Block(_) => {}
    }
}

/// A 16-bit float is NaN when the bits of its magnitude exceed those of `infinity`.
fn canonicalise_16_bits(bytes: &mut [u8], infinity: u16, nan: u16) {
    let words = bytemuck::cast_slice_mut::<_, u16>(bytes);
    // Weights have no NaN, and a signed maximum is the quickest way to learn that.
    if words.iter().fold(0, |max, bits| ((bits & 0x7fff) as i16).max(max)) <= infinity as i16 {
        return;
    }
    for bits in words {
        *bits = if *bits & 0x7fff > infinity { nan } else { *bits };
    }
}

impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        self.ty == other.ty && self.bytes() == other.bytes()
    }
}

impl Eq for Tensor {}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn head<T: Element + fmt::Debug>(tensor: &Tensor) -> Result<String> {
            let values = tensor.values::<T>()?;
            let more = if values.len() > 16 { " …" } else { "" };
            Ok(format!("{:?}{more}", &values[..values.len().min(16)]))
        }
        let values = match self.dtype().storage() {
            Storage::I32 => head::<i32>(self),
            Storage::Bool => head::<bool>(self),
            Storage::F32 | Storage::F16 | Storage::BF16 | Storage::Block(_) => {
                self.to_dtype(DType::F32).and_then(|wide| head::<f32>(&wide))
            }
        };
        write!(f, "{} {}", self.ty, values.map_err(|_| fmt::Error)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_nan_becomes_the_contracts() {
        let tensor = Tensor::new([2], &[f32::from_bits(0xffc0_0001), f32::NAN]).unwrap();
        assert_eq!(tensor.bytes(), [0, 0, 0xc0, 0x7f, 0, 0, 0xc0, 0x7f]);
        assert_eq!(tensor.to_dtype(DType::F16).unwrap().bytes(), [0, 0x7e, 0, 0x7e]);
    }

    #[test]
    fn the_hash_covers_type_shape_and_the_sign_of_zero() {
        let zeros = Tensor::new([2], &[0.0f32; 2]).unwrap();
        assert_ne!(zeros.hash(), zeros.reshape([1, 2]).unwrap().hash());
        assert_ne!(zeros.hash(), Tensor::new([2], &[0i32; 2]).unwrap().hash());
        assert_ne!(zeros.hash(), Tensor::new([2], &[0.0f32, -0.0]).unwrap().hash());
    }

    #[test]
    fn a_shape_past_the_limit_is_refused_even_when_empty() {
        for shape in [vec![1 << 31], vec![1 << 16, 1 << 16], vec![0, usize::MAX, 2]] {
            let error = TensorType::new(DType::F32, shape).unwrap_err();
            assert!(error.to_string().contains("at most 2147483647 elements"), "{error}");
        }
    }
}
