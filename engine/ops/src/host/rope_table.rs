//! The angles of rotary position embedding.

use std::f64::consts::TAU;

use isobit_core::float::with_standard_mode;
use isobit_core::{Result, Tensor, TensorType, ensure};

use super::math;

/// The frequencies of rotary position embedding, from which come the tables for the `rope` op.
#[derive(Clone, Debug, PartialEq)]
pub struct RopeTable {
    frequencies: Vec<f64>,
}

impl RopeTable {
    /// The most positions in a table.
    pub const MAX_POSITIONS: usize = 1 << 24;

    /// The frequencies `theta^(-2i / head_size)`.
    pub fn new(head_size: usize, theta: f32) -> Result<Self> {
        let fits = head_size.is_multiple_of(2) && (2..=1 << 16).contains(&head_size);
        ensure!(fits, "RoPE needs an even head size from 2 to 65536, not {head_size}");
        ensure!(theta.is_finite() && theta >= 1.0, "RoPE needs a theta of 1 or more, not {theta}");
        let frequency =
            |i: usize| math::exp(-((2 * i) as f64 / head_size as f64) * math::ln(theta.into()));
        Ok(Self { frequencies: with_standard_mode(|| (0..head_size / 2).map(frequency).collect()) })
    }

    /// Divides every frequency by `factor`.
    pub fn scaled_linearly(self, factor: f32) -> Result<Self> {
        self.scaled(factor, |frequency| frequency / f64::from(factor))
    }

    /// Divides each frequency by its own factor.
    pub fn scaled_each(self, factors: &[f32]) -> Result<Self> {
        let (count, given) = (self.frequencies.len(), factors.len());
        ensure!(count == given, "RoPE has {count} frequencies, but {given} factors");
        let scale = |(&frequency, &factor)| {
            Ok(Self { frequencies: vec![frequency] }.scaled_linearly(factor)?.frequencies[0])
        };
        Ok(Self {
            frequencies: self.frequencies.iter().zip(factors).map(scale).collect::<Result<_>>()?,
        })
    }

    /// Llama 3's scaling: frequencies that turn fewer than `low` times in the `original` context are
    /// divided by `factor`, those that turn more than `high` times stay, and those between are blended.
    pub fn scaled_as_llama3(
        self,
        factor: f32,
        low: f32,
        high: f32,
        original: usize,
    ) -> Result<Self> {
        ensure!(
            low > 0.0 && low < high && high.is_finite(),
            "RoPE needs 0 < low < high, not {low} and {high}"
        );
        let (low, high) = (f64::from(low), f64::from(high));
        self.scaled(factor, |frequency| {
            let turns = original as f64 * frequency / TAU;
            let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
            (1.0 - kept) * frequency / f64::from(factor) + kept * frequency
        })
    }

    fn scaled(self, factor: f32, scale: impl Fn(f64) -> f64) -> Result<Self> {
        ensure!(
            factor.is_finite() && factor >= 1.0,
            "RoPE needs a scaling factor of 1 or more, not {factor}"
        );
        Ok(Self {
            frequencies: with_standard_mode(|| self.frequencies.into_iter().map(scale).collect()),
        })
    }

    /// Radians per position, for each pair.
    pub fn frequencies(&self) -> &[f64] {
        &self.frequencies
    }

    /// The cosines and the sines for positions from 0, each `[positions, head_size / 2]`.
    pub fn cos_sin(&self, positions: usize) -> Result<(Tensor, Tensor)> {
        ensure!(
            positions <= Self::MAX_POSITIONS,
            "RoPE reaches {} positions, not {positions}",
            Self::MAX_POSITIONS
        );
        let ty = TensorType::new(isobit_core::DType::F32, [positions, self.frequencies.len()])?;
        let (sin, cos): (Vec<f32>, Vec<f32>) = with_standard_mode(|| {
            let angles = (0..positions)
                .flat_map(|position| self.frequencies.iter().map(move |f| position as f64 * f));
            angles.map(math::sin_cos).map(|(sin, cos)| (sin as f32, cos as f32)).unzip()
        });
        Ok((Tensor::new(ty.shape(), &cos)?, Tensor::new(ty.shape(), &sin)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn llama3_scaling_gives_the_published_frequencies() {
        let table = RopeTable::new(8, 5e5).unwrap().scaled_as_llama3(8.0, 1.0, 4.0, 8192).unwrap();
        for (got, want) in
            table.frequencies().iter().zip([1.0, 0.0376060, 5.248462e-4, 6.647870e-6])
        {
            assert!((got / want - 1.0).abs() < 1e-6, "{got} against {want}");
        }
    }
}
