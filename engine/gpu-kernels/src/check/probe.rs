//! Finds what a device's float instructions and its driver's compiler really do.
//!
//! Each question is a small formula, which runs on the device for a few thousand hard operands. The answer is whether
//! every result has the host's bits.

use std::fmt;
use std::ops::RangeInclusive;

use isobit_core::float::soft_fma;
use isobit_core::{Attrs, Driver, Result, Tensor};
use isobit_ops::host::Random;

use super::hard_cases::hard_triple;
use super::{build_call, run_launch};
use crate::float::{F32, FloatMode, in_mode};
use crate::job::JobBuilder;
use crate::kernels::per_element::fill;
use crate::lang::{GlobalArray, U32, Word, fold_range, param};
use crate::{Arithmetic, Target};

const SAMPLES: usize = 4096;
/// More iterations than any driver is known to cap a loop at.
const LONG_LOOP: u32 = 1 << 18;
/// 1.5 · 2^23. Rule 6 (functions) rounds to an integer by adding and subtracting this, which a compiler must not fold.
const ROUNDING_MAGIC: f32 = 12_582_912.0;

/// What [`probe`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProbeResults {
    /// `add` and `mul` round to nearest even, and give zeros the right sign.
    pub rounds_to_nearest_even: bool,
    /// `fma` rounds once, even beside a `mul` of the same factors.
    pub fuses_fma: bool,
    /// Subnormals become zero.
    pub flushes_subnormals: bool,
    /// The compiler turns an unfenced `a * b + c` into an `fma`.
    pub contracts: bool,
    /// The compiler regroups or folds unfenced operations.
    pub reassociates: bool,
    /// The compiler neither contracts nor reassociates fenced operations.
    pub fences_hold: bool,
    /// See [`Target::loop_cap`].
    pub loop_cap: Option<u32>,
}

impl ProbeResults {
    /// Why [`Arithmetic::Guarded`] would not be exact on the device, or `None` if the probe found no reason.
    pub fn why_guarded_is_inexact(&self) -> Option<&'static str> {
        if !self.rounds_to_nearest_even {
            Some("add or mul does not round to nearest even")
        } else if !self.fuses_fma {
            Some("fma is not fused")
        } else if !self.fences_hold {
            Some("the compiler rewrites fenced operations")
        } else {
            None
        }
    }
}

impl fmt::Display for ProbeResults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let facts = [
            (self.fuses_fma, "fused fma", "unfused fma"),
            (self.rounds_to_nearest_even, "rounds to nearest even", "misrounds"),
            (self.flushes_subnormals, "flushes subnormals", "keeps subnormals"),
            (self.contracts, "contracts", "does not contract"),
            (self.reassociates, "reassociates", "does not reassociate"),
            (self.fences_hold, "obeys fences", "ignores fences"),
        ];
        for (holds, yes, no) in facts {
            write!(f, "{}, ", if holds { yes } else { no })?;
        }
        match self.loop_cap {
            Some(cap) => write!(f, "stops loops at {cap}"),
            None => f.write_str("no loop cap"),
        }
    }
}

/// Tries a device's native arithmetic on hard operands, and measures its loop cap.
pub fn probe(driver: &dyn Driver) -> Result<ProbeResults> {
    let mut random = Random::new(1, 0);
    // Magnitudes from 2^-30 to 2^30 neither overflow nor underflow, so they test rounding alone.
    let normal = Samples::draw(driver, &mut random, 97..=157);
    let tiny = Samples::draw(driver, &mut random, 0..=2);

    // Whether one formula, compiled both for `F32` and for `f32`, has the same bits on the device and on the host.
    macro_rules! matches_host {
        ($samples:expr, $mode:ident, |$operands:pat_param| $formula:expr) => {
            $samples.agree(FloatMode::$mode, &|$operands| $formula, &|$operands| $formula)?
        };
    }
    macro_rules! keeps_grouping {
        ($mode:ident) => {
            matches_host!(normal, $mode, |[a, b, c]| a * b + a * c)
                && matches_host!(normal, $mode, |[a, ..]| a + magic_like(a) - magic_like(a))
        };
    }

    let loop_cap = measure_loop_cap(driver)?;
    let rounds_to_nearest_even = matches_host!(normal, Fenced, |[a, _, c]| a + c)
        && matches_host!(normal, Fenced, |[a, b, _]| a * b);
    let fuses_fma = fuses_fma(&normal)?;
    let flushes_subnormals = !matches_host!(tiny, Fenced, |[a, _, c]| a + c);
    let contracts = !matches_host!(normal, Unfenced, |[a, b, c]| a * b + c);
    let reassociates = !keeps_grouping!(Unfenced);
    let fences_hold = matches_host!(normal, Fenced, |[a, b, c]| a * b + c)
        && matches_host!(normal, Fenced, |[a, _, c]| -(a + c))
        && keeps_grouping!(Fenced);
    Ok(ProbeResults {
        rounds_to_nearest_even,
        fuses_fma,
        flushes_subnormals,
        contracts,
        reassociates,
        fences_hold,
        loop_cap,
    })
}

/// [`ROUNDING_MAGIC`] with the type of another value, which is `F32` on the device and `f32` on the host.
fn magic_like<T: From<f32>>(_: T) -> T {
    ROUNDING_MAGIC.into()
}

fn fuses_fma(samples: &Samples<'_>) -> Result<bool> {
    let agree = |on_device, on_host| samples.agree(FloatMode::Fenced, on_device, on_host);
    if !agree(&|[a, b, c]| a.fma(b, c), &|[a, b, c]| soft_fma(a, b, c))? {
        return Ok(false);
    }
    // The rounding error of a product. A compiler that merges the two products computes zero.
    agree(&|[a, b, _]| a.fma(b, -(a * b)), &|[a, b, _]| soft_fma(a, b, -(a * b)))
}

/// Counts the iterations that a long loop really makes.
fn measure_loop_cap(driver: &dyn Driver) -> Result<Option<u32>> {
    // The output is an f32, so the count starts from the bits of 1, far from any subnormal or NaN.
    let start = 1f32.to_bits();
    let output = run_elementwise(driver, &[[0.0; 3]], |[zeros, ..], _| {
        let count = fold_range(0, param(LONG_LOOP as usize), 1, U32::from(start), |count, _| {
            // Each iteration depends on a load, so that the compiler cannot replace the loop by its trip count.
            count + 1 + zeros.load(count & param(0))
        });
        F32::from_bits(count)
    })?;
    let iterations = output.values::<f32>()?[0].to_bits().wrapping_sub(start);
    Ok((iterations != LONG_LOOP).then_some(iterations))
}

/// Triples of operands, and the device to try them on.
struct Samples<'a> {
    driver: &'a dyn Driver,
    triples: Vec<[f32; 3]>,
}

impl<'a> Samples<'a> {
    fn draw(driver: &'a dyn Driver, random: &mut Random, exponents: RangeInclusive<u32>) -> Self {
        let triple = |_| hard_triple(random, exponents.clone()).map(f32::from_bits);
        Self { driver, triples: (0..SAMPLES).map(triple).collect() }
    }

    /// Whether `on_device`, recorded in `mode`, gives the bits of `on_host` for every triple.
    fn agree(
        &self,
        mode: FloatMode,
        on_device: &dyn Fn([F32; 3]) -> F32,
        on_host: &dyn Fn([f32; 3]) -> f32,
    ) -> Result<bool> {
        let got = run_elementwise(self.driver, &self.triples, |inputs, i| {
            in_mode(mode, || on_device(inputs.map(|input| input.load_f32(i))))
        })?;
        let expected: Vec<_> = self.triples.iter().map(|&triple| on_host(triple)).collect();
        Ok(got == Tensor::new([expected.len()], &expected)?)
    }
}

/// Runs a shader that computes `element(inputs, i)` for each triple `i`. Input j holds operand j of every triple.
fn run_elementwise(
    driver: &dyn Driver,
    triples: &[[f32; 3]],
    element: impl FnOnce([GlobalArray; 3], U32) -> F32,
) -> Result<Tensor> {
    let column = |j: usize| {
        let values: Vec<_> = triples.iter().map(|triple| triple[j]).collect();
        Tensor::new([values.len()], &values)
    };
    let inputs = [column(0)?, column(1)?, column(2)?];
    // The call only supplies the types: three inputs and an output, all of one shape.
    let call = build_call("fma", &inputs, &Attrs::new())?;
    run_launch(driver, &call, &inputs, |site| {
        let target = Target { arithmetic: Arithmetic::Guarded, ..Target::default() };
        let mut job = JobBuilder::new(site, target);
        let inputs = [0, 1, 2].map(|index| job.input(index));
        let out = job.output(0);
        fill(&mut job, "probe", out, |i| element(inputs, i))?;
        Ok(job.finish(None))
    })
}
