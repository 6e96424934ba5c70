//! Cases: families of seeded examples of one op, and the name that replays each.

use std::fmt;
use std::sync::Arc;

use isobit_core::{Attrs, Call, DType, Error, Graph, Hasher, Op, Result, Tensor};

use crate::draw::{Data, Draw};

/// The inputs and attributes of one call.
#[derive(Clone, Debug)]
pub struct Example {
    pub(crate) inputs: Vec<Tensor>,
    pub(crate) attrs: Attrs,
    constants: Vec<usize>,
    /// Inputs that are an earlier input again, and which.
    aliases: Vec<(usize, usize)>,
    pub(crate) batch: Option<Batch>,
}

/// An axis along which outputs are independent.
#[derive(Clone, Debug)]
pub(crate) struct Batch {
    /// Each input that has the axis, and which of its axes that is.
    pub(crate) inputs: Vec<(usize, usize)>,
    pub(crate) output: usize,
}

impl Example {
    /// A call with these inputs, set at run time.
    pub fn new(inputs: impl Into<Vec<Tensor>>) -> Self {
        Self {
            inputs: inputs.into(),
            attrs: Attrs::new(),
            constants: Vec::new(),
            aliases: Vec::new(),
            batch: None,
        }
    }

    /// Sets an attribute.
    #[must_use]
    pub fn with(self, name: &str, value: impl Into<isobit_core::Attr>) -> Self {
        Self { attrs: self.attrs.with(name, value), ..self }
    }

    /// Makes an input a constant, which a kernel may pack.
    #[must_use]
    pub fn constant(mut self, input: usize) -> Self {
        self.constants.push(input);
        self
    }

    /// Declares a batch axis, as `(input, axis)` pairs and an axis of the outputs. The suite then
    /// checks that running rows alone or in chunks changes no bit.
    #[must_use]
    pub fn batched(self, inputs: &[(usize, usize)], output: usize) -> Self {
        Self { batch: Some(Batch { inputs: inputs.to_vec(), output }), ..self }
    }

    fn with_some_constants(mut self, draw: &mut Draw) -> Self {
        let certain = draw.below(self.inputs.len());
        self.constants
            .extend((0..self.inputs.len()).filter(|&input| input == certain || draw.below(2) == 0));
        self
    }

    fn with_aliases(mut self) -> Self {
        for input in 0..self.inputs.len() {
            let ty = self.inputs[input].ty();
            let can_alias = |&earlier: &usize| {
                self.inputs[earlier].ty() == ty && ty.dtype().widened() == DType::F32
            };
            if let Some(earlier) = (0..input).find(can_alias) {
                self.inputs[input] = self.inputs[earlier].clone();
                self.aliases.push((input, earlier));
                self.batch = None;
            }
        }
        self
    }

    fn alias_of(&self, input: usize) -> Option<usize> {
        self.aliases.iter().find(|&&(alias, _)| alias == input).map(|&(_, earlier)| earlier)
    }

    /// The graph of the call. Inputs and outputs are named by number.
    pub(crate) fn graph(&self, op: &'static dyn Op) -> Result<Graph> {
        let mut g = Graph::new();
        let mut inputs = Vec::new();
        for (i, tensor) in self.inputs.iter().enumerate() {
            inputs.push(match self.alias_of(i) {
                Some(earlier) => inputs[earlier],
                None if self.constants.contains(&i) => g.constant(tensor.clone()),
                None => g.input(&i.to_string(), tensor.dtype(), tensor.shape())?,
            });
        }
        for (i, output) in g.apply(op, &inputs, &self.attrs)?.into_iter().enumerate() {
            g.output(&i.to_string(), output)?;
        }
        Ok(g)
    }

    /// The name and the tensor of each input of [`Self::graph`].
    pub(crate) fn feeds(&self) -> impl Iterator<Item = (String, &Tensor)> {
        self.inputs
            .iter()
            .enumerate()
            .filter(|(i, _)| !self.constants.contains(i) && self.alias_of(*i).is_none())
            .map(|(i, tensor)| (i.to_string(), tensor))
    }
}

/// The call of a graph that is just one node of `op`: one that reaches a kernel unchanged.
pub(crate) fn sole_call<'a>(graph: &'a Graph, op: &str) -> Option<&'a Call> {
    match graph.nodes() {
        [node] if node.call().op().name() == op => Some(node.call()),
        _ => None,
    }
}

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
        let (op, variant) = (op.into(), variant.into());
        Self {
            op,
            variant,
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
        timed.map(|(sizes, _)| Case { family: self, sizes: sizes.clone(), data: Data::Ordinary })
    }

    /// Also tries sizes drawn from the seed, each from 1 to its limit.
    #[must_use]
    pub fn up_to<const N: usize>(self, limits: [usize; N]) -> Self {
        Self { seeded: limits.into(), ..self }
    }

    pub(crate) fn list(&self, seed: u64, thorough: bool) -> Vec<Case<'_>> {
        let mut draw =
            Draw::new(seed, stream(&format!("{}/{}", self.op, self.variant)), Data::Ordinary);
        let drawn = if self.seeded.is_empty() {
            0
        } else if thorough {
            12
        } else {
            4
        };
        let mut sizes = self.sizes.clone();
        sizes.extend((0..drawn).map(|_| {
            (self.seeded.iter().map(|&limit| 1 + draw.below(limit)).collect(), Coverage::One)
        }));

        let mut cases = Vec::new();
        for (sizes, coverage) in sizes {
            let kinds = match coverage {
                Coverage::One if !thorough => &Data::ALL[draw.below(Data::ALL.len())..][..1],
                Coverage::One | Coverage::Every => &Data::ALL[..],
                Coverage::Model => &[Data::Sparse, Data::Ordinary],
                Coverage::Thorough | Coverage::Timed if !thorough => &[],
                Coverage::Limit | Coverage::Thorough | Coverage::Timed => &[Data::Ordinary],
            };
            cases.extend(kinds.iter().map(|&data| Case {
                family: self,
                sizes: sizes.clone(),
                data,
            }));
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
        (sizes.len() == self.dimensions).then_some(Case { family: self, sizes, data })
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
}

impl Case<'_> {
    pub(crate) fn example(&self, seed: u64) -> Result<Example> {
        let mut draw = Draw::new(seed, stream(&self.to_string()), self.data);
        let example = (self.family.build)(&self.sizes, &mut draw)?;
        Ok(match self.data {
            Data::Constant => example.with_some_constants(&mut draw),
            Data::Packed => (0..example.inputs.len()).fold(example, Example::constant),
            Data::Aliased => example.with_aliases(),
            _ => example,
        })
    }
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

fn stream(name: &str) -> u32 {
    u32::from_le_bytes(
        Hasher::default().bytes(name.as_bytes()).finish().as_bytes().as_chunks().0[0],
    )
}
