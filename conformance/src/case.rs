//! Cases: families of seeded examples of one op, and the name that replays each.

use std::fmt;
use std::sync::Arc;

use isobit_core::{Error, Result};

use crate::Example;
use crate::draw::{Data, Draw};

/// Which kinds of data a set of sizes is tried with.
#[derive(Clone, Copy, PartialEq)]
enum Coverage {
    /// One kind, which the seed chooses. Every kind when thorough.
    One,
    Every,
    /// Sparse and ordinary data.
    Model,
    /// Ordinary data.
    Limit,
    /// Ordinary data, for kernels that are not built in and when thorough.
    Extended,
    /// The same, and the kinds of data that reach every range of a function.
    Ranges,
    /// Ordinary data, only when thorough.
    Thorough,
    /// Ordinary data, in benchmarks and when thorough.
    Timed,
}

type Build = dyn Fn(&[usize], &mut Draw) -> Result<Example> + Send + Sync;

/// A family of cases for one op: a function from `N` sizes to an example, and the sizes to try.
///
/// A failure shrinks by calling the function with smaller sizes. It may refuse some with an error.
#[derive(Clone)]
pub struct Cases {
    pub(crate) op: String,
    variant: String,
    dimensions: usize,
    build: Arc<Build>,
    sizes: Vec<(Vec<usize>, Coverage)>,
    /// The limits of sizes that are drawn from the seed.
    seeded: Vec<usize>,
}

impl Cases {
    /// A family with no sizes yet. `variant` tells it from the op's other families.
    pub fn new<const N: usize>(
        op: &str,
        variant: &str,
        build: impl Fn([usize; N], &mut Draw) -> Result<Example> + Send + Sync + 'static,
    ) -> Self {
        let build = move |sizes: &[usize], draw: &mut Draw| {
            build(
                sizes
                    .try_into()
                    .map_err(|_| Error::invalid(format!("the case takes {N} sizes")))?,
                draw,
            )
        };
        Self {
            op: op.into(),
            variant: variant.into(),
            dimensions: N,
            build: Arc::new(build),
            sizes: Vec::new(),
            seeded: Vec::new(),
        }
    }

    fn add<const N: usize>(
        mut self,
        sizes: impl IntoIterator<Item = [usize; N]>,
        coverage: Coverage,
    ) -> Self {
        self.sizes.extend(sizes.into_iter().map(|sizes| (sizes.to_vec(), coverage)));
        self
    }

    /// Sizes that are tried with every kind of data.
    #[must_use]
    pub fn sizes<const N: usize>(self, sizes: impl IntoIterator<Item = [usize; N]>) -> Self {
        self.add(sizes, Coverage::Every)
    }

    /// Tails and tile edges: many sizes, each with one kind of data unless the run is thorough.
    #[must_use]
    pub fn edges<const N: usize>(self, sizes: impl IntoIterator<Item = [usize; N]>) -> Self {
        self.add(sizes, Coverage::One)
    }

    /// The shapes of real models, with sparse and with ordinary data.
    #[must_use]
    pub fn model_shapes<const N: usize>(self, sizes: impl IntoIterator<Item = [usize; N]>) -> Self {
        self.add(sizes, Coverage::Model)
    }

    /// Large sizes past launch limits, with ordinary data.
    #[must_use]
    pub fn limits<const N: usize>(self, sizes: impl IntoIterator<Item = [usize; N]>) -> Self {
        self.add(sizes, Coverage::Limit)
    }

    /// Sizes at which large dimensions meet, or which span many tasks. Built-in kernels get them in a thorough run, and
    /// all others in a quick one too.
    pub(crate) fn extended<const N: usize>(
        self,
        sizes: impl IntoIterator<Item = [usize; N]>,
    ) -> Self {
        self.add(sizes, Coverage::Extended)
    }

    /// As [`Self::extended`], with enough values of every magnitude to meet a narrow range that a function gets wrong.
    pub(crate) fn ranges<const N: usize>(
        self,
        sizes: impl IntoIterator<Item = [usize; N]>,
    ) -> Self {
        self.add(sizes, Coverage::Ranges)
    }

    /// Sizes too slow for any but a thorough run.
    #[must_use]
    pub fn thorough<const N: usize>(self, sizes: impl IntoIterator<Item = [usize; N]>) -> Self {
        self.add(sizes, Coverage::Thorough)
    }

    /// The sizes that benchmarks use. A thorough run also checks them.
    #[must_use]
    pub fn timed<const N: usize>(self, sizes: impl IntoIterator<Item = [usize; N]>) -> Self {
        self.add(sizes, Coverage::Timed)
    }

    /// The family cut down: every kind of data at a few sizes, a spread of the others, and one that is large.
    pub(crate) fn sample(&self) -> Self {
        let of = |coverage, most: usize| {
            let all: Vec<_> =
                self.sizes.iter().filter(|(_, own)| *own == coverage).cloned().collect();
            let step = all.len().div_ceil(most).max(1);
            all.into_iter().step_by(step)
        };
        let sizes = of(Coverage::Every, 2)
            .chain(of(Coverage::One, 6))
            .chain(of(Coverage::Model, 3))
            .chain(of(Coverage::Limit, 1))
            .collect();
        Self { sizes, ..self.clone() }
    }

    pub(crate) fn timed_cases(&self) -> impl Iterator<Item = Case<'_>> {
        let timed = self.sizes.iter().filter(|(_, coverage)| *coverage == Coverage::Timed);
        timed.map(|(sizes, _)| Case {
            family: self,
            sizes: sizes.clone(),
            data: Data::Ordinary,
            is_extended: false,
        })
    }

    /// Also tries sizes drawn from the seed, each from 1 to its limit.
    #[must_use]
    pub fn up_to<const N: usize>(self, limits: [usize; N]) -> Self {
        Self { seeded: limits.into(), ..self }
    }

    pub(crate) fn list(&self, seed: u64, thorough: bool) -> Vec<Case<'_>> {
        let mut draw = Draw::named(seed, &format!("{}/{}", self.op, self.variant), Data::Ordinary);
        let mut all_sizes = self.sizes.clone();
        if !self.seeded.is_empty() {
            for _ in 0..if thorough { 12 } else { 4 } {
                let sizes = self.seeded.iter().map(|&limit| 1 + draw.below(limit)).collect();
                all_sizes.push((sizes, Coverage::One));
            }
        }

        let mut cases = Vec::new();
        for (sizes, coverage) in all_sizes {
            let mut add = |kinds: &[Data], is_extended: bool| {
                let is_extended = is_extended && !thorough;
                for &data in kinds {
                    cases.push(Case { family: self, sizes: sizes.clone(), data, is_extended });
                }
            };
            match coverage {
                Coverage::One if !thorough => {
                    let kind = Data::ALL[draw.below(Data::ALL.len())];
                    add(&[kind], false);
                    if !kind.shows_order() {
                        add(&[Data::Ordinary], true);
                    }
                }
                Coverage::One | Coverage::Every => add(&Data::ALL, false),
                Coverage::Model => add(&[Data::Sparse, Data::Ordinary], false),
                Coverage::Extended => add(&[Data::Ordinary], true),
                Coverage::Ranges => add(&Data::RANGES, true),
                Coverage::Thorough | Coverage::Timed if !thorough => {}
                Coverage::Limit | Coverage::Thorough | Coverage::Timed => {
                    add(&[Data::Ordinary], false)
                }
            }
        }
        cases
    }

    /// The case that prints as `name`, if it is of this family.
    pub(crate) fn parse(&self, name: &str) -> Option<Case<'_>> {
        let (sizes, data) =
            name.strip_prefix(&format!("{}/{}/", self.op, self.variant))?.split_once('/')?;
        let sizes: Vec<usize> = sizes
            .split_terminator('x')
            .map(|size| size.parse::<i32>().ok()?.try_into().ok())
            .collect::<Option<_>>()?;
        let data = Data::ALL.into_iter().find(|kind| kind.name() == data)?;
        (sizes.len() == self.dimensions).then_some(Case {
            family: self,
            sizes,
            data,
            is_extended: false,
        })
    }
}

impl fmt::Debug for Cases {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Cases({}/{})", self.op, self.variant)
    }
}

/// One case. Its name and the seed decide its every bit.
#[derive(Clone)]
pub(crate) struct Case<'a> {
    family: &'a Cases,
    pub(crate) sizes: Vec<usize>,
    pub(crate) data: Data,
    /// Whether built-in kernels are spared it.
    pub(crate) is_extended: bool,
}

impl Case<'_> {
    pub(crate) fn example(&self, seed: u64) -> Result<Example> {
        let mut draw = Draw::named(seed, &self.to_string(), self.data);
        let example = (self.family.build)(&self.sizes, &mut draw)?;
        Ok(match self.data {
            Data::Constant => example.with_some_constants(&mut draw),
            Data::Packed => (0..example.inputs.len()).fold(example, Example::constant),
            Data::Aliased => example.with_aliases(),
            _ => example,
        })
    }
}

/// Whether the case with this name has only ordinary data. Elsewhere cancellation, overflow and the cut of `attention`
/// make any distance in ULPs possible.
pub(crate) fn is_ordinary(name: &str) -> bool {
    let is_cut =
        ["attention/thresholds/", "attention/sink/"].iter().any(|family| name.starts_with(family));
    name.ends_with("/ordinary") && !is_cut
}

impl fmt::Display for Case<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes: Vec<_> = self.sizes.iter().map(usize::to_string).collect();
        write!(
            f,
            "{}/{}/{}/{}",
            self.family.op,
            self.family.variant,
            sizes.join("x"),
            self.data.name()
        )
    }
}
