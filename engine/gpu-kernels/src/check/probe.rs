//! What a device's float instructions and its driver's compiler really do.

use std::fmt;

use isobit_core::float::soft_fma;
use isobit_core::{Attrs, Driver, Result, Tensor};
use isobit_ops::host::Random;

use super::hard::hard_triple;
use super::{call, run};
use crate::float::{F32, Mode, in_mode};
use crate::job::Draft;
use crate::kernels::fill::fill;
use crate::lang::{Array, U32, Word, fold, param};
use crate::{Arithmetic, Target};

const SAMPLES: usize = 4096;
/// Longer than any loop that a driver is known to cut short.
const LONG_LOOP: u32 = 1 << 18;
/// 1.5 · 2^23, which the functions of rule 6 add and take away to round.
const ROUNDER: f32 = 12_582_912.0;

/// The results of [`probe`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Findings {
    /// `add` and `mul` round to nearest even, and give zeros their signs.
    pub rounds: bool,
    /// `fma` rounds once, even beside a `mul` of the same factors.
    pub fused: bool,
    /// Subnormals become zero.
    pub flushes: bool,
    /// The compiler turns `a * b + c` into one operation.
    pub contracts: bool,
    /// The compiler regroups or folds operations.
    pub reassociates: bool,
    /// It does neither to operations that are fenced.
    pub fences_hold: bool,
    /// See [`Target::loop_cap`].
    pub loop_cap: Option<u32>,
}

impl Findings {
    /// Why [`Arithmetic::Guarded`] would not be exact, if it would not.
    pub fn objection(&self) -> Option<&'static str> {
        let needs = [
            (self.rounds, "add or mul does not round to nearest even"),
            (self.fused, "fma is not fused"),
            (self.fences_hold, "the compiler rewrites fenced operations"),
        ];
        needs.into_iter().find(|(holds, _)| !holds).map(|(_, objection)| objection)
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let facts = [
            (self.fused, "fused fma", "unfused fma"),
            (self.rounds, "rounds to nearest even", "misrounds"),
            (self.flushes, "flushes subnormals", "keeps subnormals"),
            (self.contracts, "contracts", "does not contract"),
            (self.reassociates, "reassociates", "does not reassociate"),
            (self.fences_hold, "obeys fences", "ignores fences"),
        ];
        facts
            .iter()
            .try_for_each(|&(holds, yes, no)| write!(f, "{}, ", if holds { yes } else { no }))?;
        match self.loop_cap {
            Some(cap) => write!(f, "stops loops at {cap}"),
            None => f.write_str("no loop cap"),
        }
    }
}

/// Runs `element` for each place in three equally long inputs.
fn launch(
    driver: &dyn Driver,
    inputs: &[Tensor; 3],
    element: impl FnOnce([Array; 3], U32) -> F32,
) -> Result<Tensor> {
    run(driver, &call("fma", inputs, &Attrs::new())?, inputs, |site| {
        let mut draft =
            Draft::new(site, Target { arithmetic: Arithmetic::Guarded, ..Target::default() });
        let (arrays, out) = ([0, 1, 2].map(|input| draft.input(input)), draft.output(0));
        fill(&mut draft, "probe", out, |i| element(arrays, i))?;
        Ok(draft.finish())
    })
}

fn columns(triples: &[[f32; 3]]) -> Result<[Tensor; 3]> {
    let column =
        |i: usize| Tensor::new([triples.len()], &triples.iter().map(|x| x[i]).collect::<Vec<_>>());
    Ok([column(0)?, column(1)?, column(2)?])
}

/// Tries a device's arithmetic on hard operands.
pub fn probe(driver: &dyn Driver) -> Result<Findings> {
    let mut random = Random::new(1, 0);
    let mut draw = |exponents: std::ops::RangeInclusive<u32>| -> Vec<_> {
        (0..SAMPLES)
            .map(|_| hard_triple(&mut random, exponents.clone()).map(f32::from_bits))
            .collect()
    };
    let (tame, tiny) = (draw(97..=157), draw(0..=2));
    let agrees = |triples: &[[f32; 3]],
                  mode,
                  device: &dyn Fn([F32; 3]) -> F32,
                  host: &dyn Fn([f32; 3]) -> f32| {
        let got = launch(driver, &columns(triples)?, |x, i| {
            in_mode(mode, || device(x.map(|x| x.float(i))))
        })?;
        Ok(got == Tensor::new([SAMPLES], &triples.iter().map(|&x| host(x)).collect::<Vec<_>>())?)
    };
    // Whether one formula has the same bits on the device and on the host.
    macro_rules! holds {
        ($triples:expr, $mode:ident, |$x:pat_param| $formula:expr) => {
            agrees(&$triples, Mode::$mode, &|$x| $formula, &|$x| $formula)?
        };
    }
    macro_rules! keeps_grouping {
        ($mode:ident) => {
            holds!(tame, $mode, |[a, b, c]| a * b + a * c)
                && holds!(tame, $mode, |[a, ..]| a + constant(a, ROUNDER) - constant(a, ROUNDER))
        };
    }
    let inputs = columns(&[[0.0; 3]])?;
    // Each turn depends on a load, so that the compiler cannot count them in advance.
    let turns = launch(driver, &inputs, |[zero, ..], _| {
        let turn = |turns: U32, _| turns + 1 + zero.word(turns & param(0));
        F32::from_bits(fold((0, param(LONG_LOOP as usize), 1), U32::from(1f32.to_bits()), turn))
    })?;
    let turns = turns.values::<f32>()?[0].to_bits().wrapping_sub(1f32.to_bits());
    let fuses = |device, host| agrees(&tame, Mode::Fenced, device, host);
    Ok(Findings {
        rounds: holds!(tame, Fenced, |[a, _, c]| a + c) && holds!(tame, Fenced, |[a, b, _]| a * b),
        fused: fuses(&|[a, b, c]| a.fma(b, c), &|[a, b, c]| soft_fma(a, b, c))?
            && fuses(&|[a, b, _]| a.fma(b, -(a * b)), &|[a, b, _]| soft_fma(a, b, -(a * b)))?,
        flushes: !holds!(tiny, Fenced, |[a, _, c]| a + c),
        contracts: !holds!(tame, Bare, |[a, b, c]| a * b + c),
        reassociates: !keeps_grouping!(Bare),
        fences_hold: holds!(tame, Fenced, |[a, b, c]| a * b + c)
            && holds!(tame, Fenced, |[a, _, c]| -(a + c))
            && keeps_grouping!(Fenced),
        loop_cap: (turns != LONG_LOOP).then_some(turns),
    })
}

/// A constant with the type of another value, on the device or on the host.
fn constant<T: From<f32>>(_like: T, value: f32) -> T {
    value.into()
}
