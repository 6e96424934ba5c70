//! The bounded oracle: carries intervals through a graph, by each op's own [`Bound`].

use std::collections::HashMap;

use isobit_core::{
    Call, DType, FloatFormat, Graph, Precision, Result, Source, Tensor, TensorType, Value, ensure,
};
use isobit_ops::bound::{self, Bound, Interval, Rounding};
use isobit_runtime::Device;

use super::{format_of, numbers};

/// The values that each element of a tensor may take.
pub(crate) type Enclosure = Vec<Interval>;

/// What a kernel of this precision may give for each output of `graph`. `input` finds inputs by name.
pub(crate) fn enclose(
    reference: &Device,
    graph: &Graph,
    input: &dyn Fn(&str) -> Tensor,
    precision: Precision,
) -> Result<Vec<Enclosure>> {
    let rounding = |format| Rounding::new(format, precision.flushes);
    let evaluator = Evaluator {
        reference,
        precision,
        accumulator: rounding(precision.accumulator).with_operands(precision.input),
    };
    let mut known = HashMap::new();
    for value in graph.values() {
        let tensor = match graph.source(value)? {
            Source::Input(name) => input(name),
            Source::Constant(constant) => constant.load()?,
            _ => continue,
        };
        known.insert(
            value,
            Known {
                enclosure: rounded(points(&tensor), tensor.dtype(), rounding(precision.input)),
                given: Some(tensor),
            },
        );
    }
    evaluator.run(graph, &mut known)?;
    let output = |&(_, value): &(String, Value)| {
        Ok(rounded(
            known[&value].enclosure.clone(),
            graph.ty(value)?.dtype(),
            rounding(precision.output),
        ))
    };
    graph.outputs().iter().map(output).collect()
}

#[derive(Clone)]
struct Known {
    enclosure: Enclosure,
    /// The tensor itself, where no arithmetic has made it uncertain.
    given: Option<Tensor>,
}

fn points(tensor: &Tensor) -> Enclosure {
    numbers(tensor).into_iter().map(Interval::point).collect()
}

fn rounded(mut enclosure: Enclosure, dtype: DType, rounding: Rounding) -> Enclosure {
    if format_of(dtype).is_some() {
        enclosure.iter_mut().for_each(|interval| *interval = rounding.round(*interval));
    }
    enclosure
}

struct Evaluator<'a> {
    reference: &'a Device,
    precision: Precision,
    accumulator: Rounding,
}

impl Evaluator<'_> {
    fn run(&self, graph: &Graph, known: &mut HashMap<Value, Known>) -> Result<()> {
        for node in graph.nodes() {
            let inputs: Vec<&Known> = node.inputs().iter().map(|input| &known[input]).collect();
            let outputs = self.call(node.call(), &inputs)?;
            known.extend(node.outputs().iter().copied().zip(outputs));
        }
        Ok(())
    }

    fn call(&self, call: &Call, inputs: &[&Known]) -> Result<Vec<Known>> {
        let uncertain = |enclosure| Known { enclosure, given: None };
        if call.outputs().iter().all(TensorType::is_empty) {
            return Ok(call.outputs().iter().map(|_| uncertain(Vec::new())).collect());
        }
        let enclosures: Vec<&[Interval]> =
            inputs.iter().map(|input| &input.enclosure[..]).collect();
        match bound::of_call(call, &enclosures, &self.accumulator)? {
            Bound::Within(enclosure) => {
                let fits = matches!(call.outputs(), [output] if output.len() == enclosure.len());
                ensure!(fits, "the bound of {call} has {} intervals", enclosure.len());
                Ok(vec![uncertain(enclosure)])
            }
            Bound::Decomposition => self.decomposed(call, inputs),
            Bound::Movement => self.moved(call, inputs).map(|output| vec![output]),
            Bound::Exact => self.discrete(call, inputs),
        }
    }

    fn decomposed(&self, call: &Call, inputs: &[&Known]) -> Result<Vec<Known>> {
        let mut graph = Graph::new();
        let mut values = Vec::new();
        for (i, (ty, input)) in call.inputs().iter().zip(inputs).enumerate() {
            // A decomposition may unpack blocks on the host, and blocks are never computed.
            values.push(match &input.given {
                Some(blocks) if ty.dtype().is_block() => graph.constant(blocks.clone()),
                _ => graph.input(&i.to_string(), ty.dtype(), ty.shape())?,
            });
        }
        let outputs = graph.decompose(call, &values)?;
        let mut known: HashMap<_, _> =
            values.into_iter().zip(inputs.iter().map(|&input| input.clone())).collect();
        for value in graph.values() {
            if let Source::Constant(constant) = graph.source(value)? {
                let tensor = constant.load()?;
                known.insert(
                    value,
                    Known {
                        enclosure: rounded(points(&tensor), tensor.dtype(), self.accumulator),
                        given: Some(tensor),
                    },
                );
            }
        }
        self.run(&graph, &mut known)?;
        Ok(outputs.iter().map(|output| known[output].clone()).collect())
    }

    /// The reference moves the elements' numbers, which shows where each interval goes.
    fn moved(&self, call: &Call, inputs: &[&Known]) -> Result<Known> {
        let indices: Vec<usize> =
            call.op().index_ranges(call)?.iter().map(|range| range.input()).collect();
        let (mut pool, mut numbered) = (Vec::new(), Vec::new());
        for (i, (input, ty)) in inputs.iter().zip(call.inputs()).enumerate() {
            let values: Vec<i32> = if indices.contains(&i) {
                ensure!(
                    input.enclosure.iter().all(|index| index.low() == index.high()),
                    "{call} has no bound: its indices are uncertain"
                );
                input.enclosure.iter().map(|index| index.low() as i32).collect()
            } else {
                pool.extend(&input.enclosure);
                (pool.len() - ty.len()..pool.len()).map(|number| number as i32).collect()
            };
            numbered.push(Tensor::new(ty.shape(), &values)?);
        }
        let sources = self.reference.eval(call.op().name(), &numbered, call.attrs())?.remove(0);
        let enclosure =
            sources.values::<i32>()?.iter().map(|&source| pool[source as usize]).collect();
        let given: Option<Vec<Tensor>> = inputs.iter().map(|input| input.given.clone()).collect();
        let given = given
            .map(|given| self.reference.eval(call.op().name(), &given, call.attrs()))
            .transpose()?;
        Ok(Known { enclosure, given: given.map(|mut outputs| outputs.remove(0)) })
    }

    /// The reference's result, on the inputs as given or as the kernel declares that it rounds them.
    fn discrete(&self, call: &Call, inputs: &[&Known]) -> Result<Vec<Known>> {
        let Some(given) =
            inputs.iter().map(|input| input.given.clone()).collect::<Option<Vec<_>>>()
        else {
            let anything = Interval::new(f64::NEG_INFINITY, f64::INFINITY).or_nan(true);
            return Ok(call
                .outputs()
                .iter()
                .map(|ty| Known { enclosure: vec![anything; ty.len()], given: None })
                .collect());
        };
        let eval = |inputs: &[Tensor]| self.reference.eval(call.op().name(), inputs, call.attrs());
        let exact = eval(&given)?;
        let mut known: Vec<_> = exact
            .into_iter()
            .map(|tensor| Known { enclosure: points(&tensor), given: Some(tensor) })
            .collect();
        for flush in [false, true].into_iter().take(1 + usize::from(self.precision.flushes)) {
            let seen = given
                .iter()
                .map(|tensor| nearest(tensor, self.precision.input, flush))
                .collect::<Result<Vec<_>>>()?;
            if seen == given {
                continue;
            }
            for (known, other) in known.iter_mut().zip(eval(&seen)?) {
                known
                    .enclosure
                    .iter_mut()
                    .zip(points(&other))
                    .for_each(|(interval, other)| *interval = interval.hull(other));
                known.given.take_if(|given| *given != other);
            }
        }
        Ok(known)
    }
}

/// An f32 tensor rounded to the nearest values of a format.
fn nearest(tensor: &Tensor, format: FloatFormat, flush: bool) -> Result<Tensor> {
    let Ok(values) = tensor.values::<f32>() else { return Ok(tensor.clone()) };
    let (keeping, flushing) = (Rounding::new(format, false), Rounding::new(format, flush));
    let round = |&x: &f32| {
        let (x, ulp) = (f64::from(x), keeping.ulp(x.into()));
        let near = (x / ulp).round_ties_even() * ulp;
        let near = if flushing.round(Interval::point(near)).contains(0.0) {
            0.0
        } else {
            keeping.round(Interval::point(near)).magnitude()
        };
        if x.is_nan() { f32::NAN } else { near.copysign(x) as f32 }
    };
    Tensor::new(tensor.shape(), &values.iter().map(round).collect::<Vec<_>>())
}
