//! An ONNX value during translation.

use std::sync::Arc;

use isobit_core::{Constant, DType, Error, Result, Tensor, TensorType, Value, ensure};

use crate::ElementType;

/// The most integers in a tensor that the host computes with, in 64 bits. Shapes and indices have far fewer.
pub(crate) const MAX_HOST_ELEMENTS: usize = 1 << 10;

/// This many bytes of names, lists and the host's tensors count as one operand.
pub(super) const BYTES_PER_OPERAND: usize = 256;

/// Whatever a name in a graph stands for. Only a tensor reaches a device.
#[derive(Clone)]
pub(crate) enum OnnxValue {
    Tensor(Operand),
    Sequence(Arc<[Operand]>),
    Float64(Doubles),
    /// A tensor that was cast to float64. The host evaluates it only if an op computes with it.
    Widened(Operand),
}

/// A float64 tensor, which only the host computes with.
#[derive(Clone)]
pub(crate) struct Doubles {
    pub(crate) shape: Vec<usize>,
    pub(crate) values: Arc<[f64]>,
}

impl OnnxValue {
    pub(crate) fn tensor(&self) -> Result<&Operand> {
        match self {
            Self::Tensor(operand) => Ok(operand),
            Self::Sequence(_) => Err(Error::unsupported("a sequence is not supported here")),
            Self::Float64(_) | Self::Widened(_) => {
                Err(Error::unsupported("float64 is not supported here"))
            }
        }
    }

    pub(super) fn rank(&self) -> usize {
        match self {
            Self::Tensor(operand) | Self::Widened(operand) => operand.rank(),
            Self::Sequence(items) => items.iter().map(Operand::rank).max().unwrap_or(0),
            Self::Float64(doubles) => doubles.shape.len(),
        }
    }

    /// How much of the limit on a model's operands it takes to make this, or to read all of it.
    pub(super) fn cost(&self) -> usize {
        match self {
            Self::Tensor(operand) => operand.on_host().map_or(0, size_of_val) / BYTES_PER_OPERAND,
            Self::Widened(_) => 0,
            Self::Sequence(items) => items.len(),
            Self::Float64(doubles) => size_of_val(&*doubles.values) / BYTES_PER_OPERAND,
        }
    }
}

/// A tensor of a type that a device can hold.
#[derive(Clone)]
pub(crate) struct Operand {
    pub(crate) element: ElementType,
    pub(crate) shape: Vec<usize>,
    pub(super) data: Data,
}

/// The elements. A constant or a value may have another shape than its operand.
#[derive(Clone)]
pub(super) enum Data {
    /// Integers or bools that the file and the inputs' shapes decide.
    Integers(Arc<[i64]>),
    Constant(Constant),
    /// A 16-bit float may be held as an f32, which is rounded only when it is cast or output.
    Computed(Value),
}

impl Operand {
    pub(crate) fn integers(element: ElementType, shape: &[usize], values: Vec<i64>) -> Self {
        Self { element, shape: shape.into(), data: Data::Integers(values.into()) }
    }

    pub(crate) fn constant(element: ElementType, constant: impl Into<Constant>) -> Self {
        let constant = constant.into();
        Self { element, shape: constant.ty().shape().into(), data: Data::Constant(constant) }
    }

    /// A constant whose element number `i` is `value(i)`, which is rounded to f32 and then to its type.
    pub(crate) fn floats(
        element: ElementType,
        shape: &[usize],
        value: impl Fn(usize) -> f32,
    ) -> Result<Self> {
        let tensor = Tensor::filled_by(TensorType::new(DType::F32, shape)?, |bytes| {
            for (index, word) in bytes.as_chunks_mut().0.iter_mut().enumerate() {
                *word = value(index).to_le_bytes();
            }
            Ok(())
        })?;
        Ok(Self::constant(element, tensor.to_dtype(element.dtype())?))
    }

    pub(crate) fn rank(&self) -> usize {
        self.shape.len()
    }

    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Resolves an axis number, which counts from the end when negative.
    pub(crate) fn axis(&self, axis: i64) -> Result<usize> {
        isobit_ops::shape::axis(axis, self.rank())
    }

    /// The elements, if the host has them as integers.
    pub(crate) fn on_host(&self) -> Option<&[i64]> {
        match &self.data {
            Data::Integers(values) => Some(values),
            Data::Constant(_) | Data::Computed(_) => None,
        }
    }

    /// The only element, if it is a constant.
    pub(crate) fn literal(&self) -> Result<Option<f32>> {
        Ok(match &self.data {
            _ if self.len() != 1 => None,
            Data::Integers(values) => Some(values[0] as f32),
            Data::Constant(constant) if self.element.is_float() => {
                Some(constant.load()?.to_dtype(DType::F32)?.values()?[0])
            }
            Data::Constant(_) | Data::Computed(_) => None,
        })
    }

    /// The same elements in another shape.
    pub(crate) fn reshape(&self, shape: impl Into<Vec<usize>>) -> Result<Self> {
        let ty = TensorType::new(DType::F32, shape)?;
        ensure!(
            ty.len() == self.len(),
            "the shape {:?} cannot become {:?}",
            self.shape,
            ty.shape()
        );
        Ok(Self { shape: ty.shape().into(), ..self.clone() })
    }
}

/// An i32 tensor of integers that must each fit.
pub(crate) fn narrow(shape: &[usize], values: impl Iterator<Item = i64>) -> Result<Tensor> {
    Tensor::filled_by(TensorType::new(DType::I32, shape)?, |bytes| {
        for (word, value) in bytes.as_chunks_mut().0.iter_mut().zip(values) {
            let too_wide = |_| {
                Error::unsupported(format!(
                    "the int64 value {value} does not fit in 32 bits, which is the limit"
                ))
            };
            *word = i32::try_from(value).map_err(too_wide)?.to_le_bytes();
        }
        Ok(())
    })
}
