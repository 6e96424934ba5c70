//! The frequencies of rotary position embedding (RoPE), their scaling for long contexts, and the tables of angles.

use std::f64::consts::TAU;

use isobit_core::float::with_standard_mode;
use isobit_core::{DType, Result, Tensor, TensorType, ensure};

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
        let count = self.frequencies.len();
        let given = factors.len();
        ensure!(count == given, "RoPE has {count} frequencies, but {given} factors");
        for &factor in factors {
            check_factor(factor)?;
        }
        let frequencies = with_standard_mode(|| {
            let pairs = self.frequencies.iter().zip(factors);
            pairs.map(|(frequency, &factor)| frequency / f64::from(factor)).collect()
        });
        Ok(Self { frequencies })
    }

    /// Llama 3's scaling. A frequency with fewer than `low` periods in the `original` context is divided by `factor`,
    /// one with more than `high` periods is unchanged, and between the two the results are interpolated.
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
        let low = f64::from(low);
        let high = f64::from(high);
        self.scaled(factor, |frequency| {
            let periods = original as f64 * frequency / TAU;
            let kept = ((periods - low) / (high - low)).clamp(0.0, 1.0);
            (1.0 - kept) * frequency / f64::from(factor) + kept * frequency
        })
    }

    fn scaled(self, factor: f32, scale: impl Fn(f64) -> f64) -> Result<Self> {
        check_factor(factor)?;
        let frequencies = with_standard_mode(|| self.frequencies.into_iter().map(scale).collect());
        Ok(Self { frequencies })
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
        let ty = TensorType::new(DType::F32, [positions, self.frequencies.len()])?;
        let mut cosines = Vec::with_capacity(ty.len());
        let mut sines = Vec::with_capacity(ty.len());
        with_standard_mode(|| {
            for position in 0..positions {
                for frequency in &self.frequencies {
                    let (sin, cos) = math::sin_cos(position as f64 * frequency);
                    cosines.push(cos as f32);
                    sines.push(sin as f32);
                }
            }
        });
        Ok((Tensor::new(ty.shape(), &cosines)?, Tensor::new(ty.shape(), &sines)?))
    }
}

fn check_factor(factor: f32) -> Result<()> {
    let is_valid = factor.is_finite() && factor >= 1.0;
    ensure!(is_valid, "RoPE needs a scaling factor of 1 or more, not {factor}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn llama3_scaling_gives_the_published_frequencies() {
        let table = RopeTable::new(8, 5e5).unwrap().scaled_as_llama3(8.0, 1.0, 4.0, 8192).unwrap();
        let published = [1.0, 0.0376060, 5.248462e-4, 6.647870e-6];
        for (got, want) in table.frequencies().iter().zip(published) {
            assert!((got / want - 1.0).abs() < 1e-6, "{got} against {want}");
        }
    }
}
