//! How much work a call is.

use std::iter::Sum;
use std::ops::{Add, Mul};

use crate::{Call, TensorType};

/// The least work that a call needs, whichever kernel runs. Throughput figures and energy estimates are based on it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Cost {
    /// Arithmetic operations. A multiply-add is two.
    pub operations: f64,
    /// Bytes read and written, each counted once.
    pub bytes: f64,
}

impl Cost {
    /// A cost of this many operations and bytes.
    pub const fn new(operations: f64, bytes: f64) -> Self {
        Self { operations, bytes }
    }

    /// The cost of one pass over every operand, with an operation for each element of the largest operand.
    pub fn of_one_pass(call: &Call) -> Self {
        let operands = || call.inputs().iter().chain(call.outputs());
        let largest = operands().map(TensorType::len).max().unwrap_or(0);
        let bytes = operands().map(|ty| ty.byte_len() as f64).sum();
        Self::new(largest as f64, bytes)
    }

    /// The cost of reading a tensor of this type from one place, and writing it to another.
    pub fn of_copying(ty: &TensorType) -> Self {
        Self::new(ty.len() as f64, 2.0 * ty.byte_len() as f64)
    }

    /// The same bytes, with this many multiply-adds as its operations.
    #[must_use]
    pub fn with_products(self, products: f64) -> Self {
        Self::new(2.0 * products, self.bytes)
    }
}

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self::new(self.operations + other.operations, self.bytes + other.bytes)
    }
}

impl Mul<f64> for Cost {
    type Output = Self;

    fn mul(self, times: f64) -> Self {
        Self::new(self.operations * times, self.bytes * times)
    }
}

impl Sum for Cost {
    fn sum<I: Iterator<Item = Self>>(costs: I) -> Self {
        costs.fold(Self::default(), Add::add)
    }
}
