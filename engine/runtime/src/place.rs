//! Which values share memory by design: work done in place, and state.
//!
//! Graphs are pure. This pass keeps that true while a KV cache is updated without being copied.

use std::collections::{HashMap, HashSet};

use isobit_core::{Attrs, Result, Source, Value, ensure};
use isobit_ops::Ops;

use crate::lower::{Lowerer, Step};

/// For a value that is computed into another's memory, that other value.
#[derive(Default)]
pub(crate) struct Homes(HashMap<Value, Value>);

impl Homes {
    pub(crate) fn of(&self, value: Value) -> Value {
        self.0.get(&value).copied().unwrap_or(value)
    }
}

/// Adds the copies that the steps need, and replaces each of `results` by the root to read.
pub(crate) fn place(lowerer: &mut Lowerer<'_>, results: &mut [Value]) -> Result<Homes> {
    results.iter_mut().for_each(|result| *result = lowerer.root(*result));
    let mut assignments: Vec<_> = lowerer
        .graph
        .assignments()
        .iter()
        .map(|&(state, next)| (state, lowerer.root(next)))
        .collect();
    let assigned: HashSet<Value> = assignments.iter().map(|&(state, _)| state).collect();

    let steps = std::mem::take(&mut lowerer.steps);
    let mut uses_left: HashMap<Value, usize> = HashMap::new();
    let read_at_end = results.iter().chain(assignments.iter().map(|(_, next)| next));
    for &value in steps.iter().flat_map(|step| &step.inputs).chain(read_at_end) {
        *uses_left.entry(value).or_default() += 1;
    }

    let mut homes = Homes::default();
    for mut step in steps {
        let read = step.inputs.clone();
        for i in 0..step.call.op().in_place() {
            let (from, to) = (step.call.inputs().get(i), step.call.outputs().get(i));
            ensure!(from.is_some() && from == to, "{} cannot change input {i} in place", step.call);
            let target = step.inputs[i];
            let ours = assigned.contains(&target)
                || matches!(lowerer.graph.source(target)?, Source::Node(_));
            if !ours || uses_left[&target] > 1 {
                step.inputs[i] = copy(lowerer, target)?;
            }
            homes.0.insert(step.outputs[i], homes.of(step.inputs[i]));
        }
        read.iter().for_each(|input| *uses_left.entry(*input).or_default() -= 1);
        lowerer.steps.push(step);
    }

    // A result must outlast later changes to inputs and state, so it gets memory of its own.
    for result in results {
        if !matches!(lowerer.graph.source(homes.of(*result))?, Source::Node(_)) {
            *result = copy(lowerer, *result)?;
        }
    }
    // All states change at once: what one takes from another is saved before any is overwritten.
    assignments.retain(|&(state, next)| homes.of(next) != state);
    for (_, next) in &mut assignments {
        if assigned.contains(&homes.of(*next)) {
            *next = copy(lowerer, *next)?;
        }
    }
    let first = lowerer.steps.len();
    for (state, next) in assignments {
        homes.0.insert(copy(lowerer, next)?, state);
    }
    hoist(&mut lowerer.steps, first, &homes);
    Ok(homes)
}

/// Moves the steps from `first` on, which copy into state, to the first point where their source is ready
/// and their target is no longer needed. So an update of many tensors holds few new values at a time.
fn hoist(steps: &mut Vec<Step>, first: usize, homes: &Homes) {
    let (mut written, mut touched) = (HashMap::new(), HashMap::new());
    for (index, step) in steps[..first].iter().enumerate() {
        written.extend(step.outputs.iter().map(|&value| (homes.of(value), index)));
        touched
            .extend(step.inputs.iter().chain(&step.outputs).map(|&value| (homes.of(value), index)));
    }
    let follows = |copy: &Step| {
        written.get(&homes.of(copy.inputs[0])).max(touched.get(&homes.of(copy.outputs[0]))).copied()
    };
    let place = |(index, step)| (if index < first { Some(index) } else { follows(&step) }, step);
    let mut placed: Vec<_> = steps.drain(..).enumerate().map(place).collect();
    placed.sort_by_key(|&(place, _)| place);
    steps.extend(placed.into_iter().map(|(_, step)| step));
}

fn copy(lowerer: &mut Lowerer<'_>, value: Value) -> Result<Value> {
    lowerer.append(0, |graph| graph.op("copy", &[value], &Attrs::new()))
}
