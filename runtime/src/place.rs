//! Which values share memory by design: work done in place, and state.
//!
//! Graphs are pure. This pass keeps that true while a KV cache is updated without being copied.

use std::collections::{HashMap, HashSet};

use isobit_core::{Attrs, Result, Source, Value};
use isobit_ops::Ops;

use crate::lower::Lowerer;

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
        if step.call.op().works_in_place() {
            let target = step.inputs[0];
            let ours = assigned.contains(&target)
                || matches!(lowerer.graph.source(target)?, Source::Node(_));
            if !ours || uses_left[&target] > 1 {
                step.inputs[0] = copy(lowerer, target)?;
            }
            homes.0.insert(step.outputs[0], homes.of(step.inputs[0]));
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
    for (state, next) in assignments {
        homes.0.insert(copy(lowerer, next)?, state);
    }
    Ok(homes)
}

fn copy(lowerer: &mut Lowerer<'_>, value: Value) -> Result<Value> {
    lowerer.append(0, |graph| graph.op("copy", &[value], &Attrs::new()))
}
