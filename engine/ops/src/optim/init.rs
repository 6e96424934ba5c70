//! Seeded initial weights.

use std::f64::consts::TAU;

use isobit_core::float::with_standard_mode;
use isobit_core::{DType, Result, Tensor, TensorType, ensure};

use crate::host::{self, Random};

/// A distribution of initial weights. A matrix is `[outputs, inputs]`, as `linear` takes it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// This value throughout.
    Constant(f32),
    /// Uniform between minus and plus this bound.
    Uniform(f32),
    /// Normal about 0, with this standard deviation.
    Normal(f32),
    /// Uniform with variance `2 / (inputs + outputs)`.
    Xavier,
    /// Uniform with variance `2 / inputs`, which suits ReLU.
    Kaiming,
}

impl Init {
    /// An f32 tensor that is the same on every platform. Give each tensor of a network its own stream.
    pub fn tensor(self, shape: impl Into<Vec<usize>>, seed: u64, stream: u32) -> Result<Tensor> {
        let ty = TensorType::new(DType::F32, shape)?;
        if let Self::Uniform(size) | Self::Normal(size) = self {
            ensure!(
                size >= 0.0 && size.is_finite(),
                "{self:?}: the size must be finite and 0 or more"
            );
        }
        let needs_fans = matches!(self, Self::Xavier | Self::Kaiming);
        ensure!(!needs_fans || ty.rank() == 2, "{self:?} needs a matrix, not {ty}");
        let fan_in = ty.row_len();
        let fan_in_plus_out: usize = ty.shape().iter().sum();
        let mut random = Random::new(seed, stream);
        let mut draw = || match self {
            Self::Constant(value) => value,
            Self::Uniform(bound) => random.uniform() * bound,
            Self::Normal(deviation) => normal(&mut random) * deviation,
            Self::Xavier => random.uniform() * (6.0 / fan_in_plus_out as f32).sqrt(),
            Self::Kaiming => random.uniform() * (6.0 / fan_in as f32).sqrt(),
        };
        Tensor::filled_by(ty, |bytes| {
            with_standard_mode(|| {
                for word in bytes.as_chunks_mut().0 {
                    *word = draw().to_le_bytes();
                }
            });
            Ok(())
        })
    }
}

/// A standard normal value, by the Box–Muller transform of two random words.
fn normal(random: &mut Random) -> f32 {
    // The half keeps the value strictly between 0 and 1, so its logarithm is finite.
    let mut uniform = || (f64::from(random.word()) + 0.5) / 4_294_967_296.0;
    let radius = (-2.0 * host::ln(uniform())).sqrt();
    let (_, cos) = host::sin_cos(TAU * uniform());
    (radius * cos) as f32
}
