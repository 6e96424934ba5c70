//! A call that a user's graph makes, and seeded data for it.
//!
//! The shapes are given, so only the data can vary. A call gets a series of examples that share their constants: first
//! one for each kind of data, and then one for each of many positions, if the op takes indices. A budget of work ends
//! each part, so a small call gets every example and a large one only the essential ones. Counting work and not time
//! makes the series repeatable.

use isobit_core::{Call, IndexRange, Result, Tensor, TensorType};

use crate::Example;
use crate::cases::with_sink;
use crate::draw::{Data, Draw};

/// The operations that each part of a series may cost.
const BUDGET: f64 = 6e8;
/// What drawing an element, or comparing one, costs in operations.
const ELEMENT_COST: f64 = 30.0;
/// The first ones are essential, and the rest come in the order of their worth.
const KINDS: [Data; 14] = {
    use Data::*;
    [
        Ordinary, Scales, Ramp, Wide, Patchy, Special, Ties, Rows, Sparse, Cancelling, Tiny,
        Offset, Edges, Bits,
    ]
};
const ESSENTIAL_KINDS: usize = 2;
/// Where a long prompt's second chunk starts.
const SECOND_CHUNK: i64 = 512;

/// All that a kernel is told of a node.
#[derive(Clone, Debug)]
pub(crate) struct UserCall {
    pub(crate) call: Call,
    /// Whether each input is a constant.
    pub(crate) constants: Vec<bool>,
}

/// One example of a series.
pub(crate) struct Round {
    pub(crate) name: String,
    pub(crate) example: Example,
    /// Whether it is there at any cost.
    pub(crate) is_essential: bool,
}

impl UserCall {
    /// The arguments of `isobit conform` that give this call. Equal calls have equal arguments.
    pub(crate) fn arguments(&self) -> Vec<String> {
        let mut words = vec!["--op".to_string(), self.call.op().name().into()];
        for (ty, &is_constant) in self.call.inputs().iter().zip(&self.constants) {
            let sizes: Vec<String> = ty.shape().iter().map(usize::to_string).collect();
            let sizes = if sizes.is_empty() { "scalar".into() } else { sizes.join("x") };
            let role = if is_constant { ":constant" } else { "" };
            words.extend(["--shape".into(), format!("{sizes}:{}{role}", ty.dtype())]);
        }
        for (name, value) in self.call.attrs().iter() {
            words.extend(["--set".into(), format!("{name}={value}")]);
        }
        words
    }

    /// The series on ordinary constants. With `every_kind`, no kind of data is left out for its cost.
    pub(crate) fn series(&self, seed: u64, every_kind: bool) -> Result<Vec<Round>> {
        let Some(source) = Source::new(self, seed)? else { return Ok(Vec::new()) };
        let first = source.example(Data::Ordinary, None)?;
        let mut rounds = Vec::new();
        let mut spent = 0.0;
        let has_data = self.constants.contains(&false);
        for (number, &kind) in KINDS.iter().enumerate().take(if has_data { KINDS.len() } else { 1 })
        {
            let is_essential = number < ESSENTIAL_KINDS;
            if spent > BUDGET && !is_essential && !every_kind {
                break;
            }
            let example =
                if number == 0 { first.clone() } else { source.example(kind, Some(&first))? };
            spent += source.cost(&example)? + ELEMENT_COST * source.drawn_elements();
            rounds.push(Round { name: kind.name(), example, is_essential });
        }
        source.add_positions(&first, &mut rounds)?;
        Ok(rounds)
    }

    /// One example of small integers, constants included, whose sums are exact even in a narrow format.
    pub(crate) fn sparse(&self, seed: u64) -> Result<Vec<Round>> {
        let Some(source) = Source::new(self, seed)? else { return Ok(Vec::new()) };
        let example = source.example(Data::Sparse, None)?;
        Ok(vec![Round { name: "all-sparse".into(), example, is_essential: true }])
    }
}

/// What a call's examples are drawn from.
struct Source<'a> {
    call: &'a Call,
    constants: &'a [bool],
    name: String,
    seed: u64,
    ranges: Vec<IndexRange>,
    /// With every index at the top of its range.
    operations: f64,
}

impl<'a> Source<'a> {
    /// `None` if the call can never run, since no index would be in range.
    fn new(user_call: &'a UserCall, seed: u64) -> Result<Option<Self>> {
        let UserCall { call, constants } = user_call;
        let ranges = call.op().index_ranges(call)?;
        let is_impossible = |range: &IndexRange| {
            range.allowed().is_empty() && !call.inputs()[range.input()].is_empty()
        };
        if ranges.iter().any(is_impossible) {
            return Ok(None);
        }
        let name = user_call.arguments().join(" ");
        let operations = call.op().cost(call)?.operations;
        Ok(Some(Self { call, constants, name, seed, ranges, operations }))
    }

    /// An example of one kind of data, with the constants of `earlier` if that is given.
    fn example(&self, kind: Data, earlier: Option<&Example>) -> Result<Example> {
        let mut draw = Draw::named(self.seed, &format!("{} {}", self.name, kind.name()), kind);
        let mut inputs = Vec::new();
        for (input, ty) in self.call.inputs().iter().enumerate() {
            let range = self.ranges.iter().find(|range| range.input() == input);
            inputs.push(match (earlier, range) {
                (Some(earlier), _) if self.constants[input] => earlier.inputs[input].clone(),
                (_, Some(range)) => self.scattered(ty, range, &mut draw)?,
                (_, None) => draw.tensor(ty.dtype(), ty.shape())?,
            });
        }
        let mut example = Example::new(inputs);
        example.attrs = self.call.attrs().clone();
        example.constants =
            (0..self.constants.len()).filter(|&input| self.constants[input]).collect();
        Ok(example)
    }

    /// Indices from all over their range. Where a large index is much work, as a count of keys is, few are large.
    fn scattered(&self, ty: &TensorType, range: &IndexRange, draw: &mut Draw) -> Result<Tensor> {
        let anywhere = draw.indices(ty.shape(), range.allowed())?;
        if self.call.op().cost_follows() != Some(range.input()) || self.operations < BUDGET / 4.0 {
            return Ok(anywhere);
        }
        let mut indices = anywhere.values::<i32>()?.to_vec();
        let count = indices.len();
        for (place, index) in indices.iter_mut().enumerate() {
            if place + 1 == count {
                *index = *range.allowed().end();
            } else if place % 64 != 0 {
                *index %= 300;
            }
        }
        Tensor::new(ty.shape(), &indices)
    }

    /// Adds examples whose indices are consecutive, as positions in a sequence are, and end at each landmark.
    fn add_positions(&self, first: &Example, rounds: &mut Vec<Round>) -> Result<()> {
        let Some(range) = self.ranges.iter().find(|range| !self.constants[range.input()]) else {
            return Ok(());
        };
        let ty = &self.call.inputs()[range.input()];
        let count = ty.len() as i64;
        let low = i64::from(*range.allowed().start());
        let high = i64::from(*range.allowed().end());
        if count == 0 {
            return Ok(());
        }

        let essential = [count, count + SECOND_CHUNK];
        let mut draw = Draw::named(self.seed, &self.name, Data::Ordinary);
        let mut seen = Vec::new();
        let mut spent = 0.0;
        for (number, end) in essential.into_iter().chain(landmarks(high, &mut draw)).enumerate() {
            let end = end.clamp(low, high);
            if seen.contains(&end) {
                continue;
            }
            seen.push(end);
            let run: Vec<i32> =
                (end + 1 - count..=end).map(|index| index.max(low) as i32).collect();
            let mut example = first.clone();
            example.inputs[range.input()] = Tensor::new(ty.shape(), &run)?;
            let cost = self.cost(&example)?;
            let is_essential = number < essential.len();
            let is_attention =
                self.call.op().name() == "attention" && !self.constants[..3].contains(&true);
            if is_essential && is_attention {
                let example = with_sink(example.clone(), end as usize, self.call.attr("scale")?)?;
                rounds.push(Round { name: format!("sink-to-{end}"), example, is_essential });
            }
            if is_essential || spent + cost <= BUDGET {
                spent += cost;
                rounds.push(Round { name: format!("indices-to-{end}"), example, is_essential });
            }
        }
        Ok(())
    }

    /// The operations of running an example and comparing its outputs.
    fn cost(&self, example: &Example) -> Result<f64> {
        let mut operations = self.operations;
        let follows = self.call.op().cost_follows();
        if let Some(range) = self.ranges.iter().find(|range| Some(range.input()) == follows) {
            let indices = example.inputs[range.input()].values::<i32>()?;
            let total: f64 = indices.iter().map(|&index| f64::from(index)).sum();
            operations *=
                total / (indices.len() as f64 * f64::from(*range.allowed().end())).max(1.0);
        }
        let outputs: usize = self.call.outputs().iter().map(TensorType::len).sum();
        // Weights cost their reading, even where each meets only one row.
        let constants = example.constants.iter().map(|&input| example.inputs[input].ty().len());
        Ok(operations + ELEMENT_COST * outputs as f64 + 4.0 * constants.sum::<usize>() as f64)
    }

    fn drawn_elements(&self) -> f64 {
        let inputs = self.call.inputs().iter().zip(self.constants);
        inputs.filter(|&(_, &is_constant)| !is_constant).map(|(ty, _)| ty.len() as f64).sum()
    }
}

/// The top of a range, the edges of blocks and tiles up to it, and some other values, in a seeded order.
fn landmarks(high: i64, draw: &mut Draw) -> Vec<i64> {
    let mut marks = vec![0];
    for size in (0..31).flat_map(|power| [1 << power, 3 << power]).filter(|&size| size <= high) {
        marks.extend([size - 1, size, size + 1]);
    }
    for limit in [high.min(200), high.min(1100), high] {
        marks.extend((0..12).map(|_| draw.below(limit.max(0) as usize) as i64));
    }
    for place in 1..marks.len() {
        marks.swap(place, draw.below(place + 1));
    }
    marks.insert(0, high);
    marks
}
