//! The functions of rule 6 against f64, on every f32 or on a sample.

use std::sync::atomic::{AtomicU64, Ordering};

use isobit_core::{DType, Error, FloatFormat, Graph, Result, ensure};
use isobit_ops::Ops;
use isobit_ops::bound::Rounding;
use isobit_runtime::Device;

use crate::oracle::function;

/// The functions of rule 6 that have one argument.
pub const FUNCTIONS: [&str; 7] = ["exp", "log", "tanh", "erf", "sin", "cos", "atan"];

const BLOCK: usize = 1 << 14;

/// The worst error that a sweep found.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Sweep {
    /// How many inputs were tried.
    pub inputs: u64,
    /// The largest distance from the true value, in ULPs. A wrong NaN, infinity or zero's sign counts
    /// as infinite.
    pub worst_ulps: f64,
    /// The input that gave it.
    pub worst_input: f32,
}

impl Sweep {
    /// Whether the function keeps rule 6's promise of 2 ULP.
    pub fn passed(&self) -> bool {
        self.worst_ulps <= 2.0
    }

    fn merge(self, other: Self) -> Self {
        let key = |sweep: &Self| (sweep.worst_ulps, std::cmp::Reverse(sweep.worst_input.to_bits()));
        Self {
            inputs: self.inputs + other.inputs,
            ..if key(&other) > key(&self) { other } else { self }
        }
    }
}

/// Runs one of [`FUNCTIONS`] on every `stride`-th bit pattern from `first`, on all cores.
/// A stride of 1 from 0 covers all 2^32 inputs.
pub fn sweep(device: &Device, name: &str, first: u32, stride: u32) -> Result<Sweep> {
    ensure!(stride > 0, "the stride must be 1 or more");
    let truth = function(name).filter(|_| FUNCTIONS.contains(&name));
    let truth = truth.ok_or_else(|| {
        Error::invalid(format!("`{name}` is not one of {}", FUNCTIONS.join(", ")))
    })?;
    let mut g = Graph::new();
    let x = g.input("x", DType::F32, [BLOCK])?;
    let y = g.op(name, &[x], &Default::default())?;
    g.output("y", y)?;
    let (program, next) = (device.compile(&g)?, AtomicU64::new(0));
    let count = u64::from(u32::MAX - first) / u64::from(stride) + 1;

    let work = || {
        let (mut instance, mut found, mut y) =
            (program.instance()?, Sweep::default(), vec![0.0; BLOCK]);
        loop {
            let start = next.fetch_add(BLOCK as u64, Ordering::Relaxed);
            if start >= count {
                return Ok(found);
            }
            let x: Vec<f32> = (start..start + BLOCK as u64)
                .map(|i| f32::from_bits(first.wrapping_add((i as u32).wrapping_mul(stride))))
                .collect();
            instance
                .set_values("x", &x)
                .and_then(|()| instance.step())
                .and_then(|()| instance.get_values("y", &mut y))?;
            for (&x, &y) in x.iter().zip(&y).take((count - start).min(BLOCK as u64) as usize) {
                found = found.merge(Sweep {
                    inputs: 1,
                    worst_ulps: error(y, truth(x.into())),
                    worst_input: x,
                });
            }
        }
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..std::thread::available_parallelism().map_or(1, usize::from))
            .map(|_| scope.spawn(work))
            .collect();
        let results = threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        Ok(results
            .collect::<Result<Vec<Sweep>>>()?
            .into_iter()
            .fold(Sweep::default(), Sweep::merge))
    })
}

fn error(got: f32, truth: f64) -> f64 {
    let rounded = truth as f32;
    if !got.is_finite() || !rounded.is_finite() || truth == 0.0 {
        let same = got.to_bits() == rounded.to_bits() || got.is_nan() && rounded.is_nan();
        return if same { 0.0 } else { f64::INFINITY };
    }
    (f64::from(got) - truth).abs() / Rounding::new(FloatFormat::F32, false).ulp(truth)
}

#[cfg(test)]
mod tests {
    use isobit_core::{Attrs, Tensor};
    use isobit_ops::host::Random;

    use super::*;

    /// Bases are anywhere or near 1, and each exponent is drawn so that the power may have any magnitude.
    #[test]
    #[allow(
        clippy::disallowed_methods,
        reason = "the platform's functions are the independent source"
    )]
    fn pow_is_within_2_ulp() -> Result<()> {
        const PAIRS: usize = 1 << 19;
        let mut random = Random::new(0, 0);
        let mut bases = Vec::new();
        let mut exponents = Vec::new();
        for _ in 0..PAIRS {
            let distance = random.word() >> (2 + random.below(30));
            let bits = if random.below(2) == 0 {
                0x3f80_0001 + distance
            } else {
                0x3f7f_ffff_u32.saturating_sub(distance)
            };
            let base = f32::from_bits(bits.clamp(1, f32::MAX.to_bits()));
            let binary_exponent = f64::from(random.uniform()) * 138.0 - 11.0;
            bases.push(base);
            exponents.push((binary_exponent / f64::from(base).log2()) as f32);
        }
        let inputs = [Tensor::new([PAIRS], &bases)?, Tensor::new([PAIRS], &exponents)?];
        let powers = Device::open("reference")?.eval("pow", &inputs, &Attrs::new())?;
        let mut worst = 0.0f64;
        for ((&x, &y), &power) in bases.iter().zip(&exponents).zip(powers[0].values::<f32>()?) {
            worst = worst.max(error(power, f64::from(x).powf(y.into())));
        }
        assert!(worst <= 2.0, "{worst} ULP");
        println!("{worst} ULP");
        Ok(())
    }
}
