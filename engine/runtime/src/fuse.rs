//! Joins elementwise launches into `chain` nodes, on devices that have a kernel for those.
//!
//! A launch joins a chain when only that chain reads its result, and it has the chain's shape, so that
//! nothing is computed twice. Joining delays it, so one that would free memory does not pass other launches.

use std::collections::{HashMap, HashSet};

use isobit_core::{Attrs, Graph, OpKind, Result, Source, TensorType, Value};
use isobit_ops::{Ops, chain};

use crate::lower::{Lowerer, Step};

/// A function such as `exp` can take a driver a second to compile, and alone it is compiled only once.
const MOST_FUNCTIONS: usize = 3;

/// A value as a launch sees it. Views give one value several types.
type Operand<'a> = (Value, &'a TensorType);

/// `wanted` holds the values that must still be in memory afterwards.
pub(crate) fn fuse(lowerer: &mut Lowerer<'_>, wanted: &[Value]) -> Result<()> {
    let Some(priority) = lowerer.priority_for("chain") else { return Ok(()) };
    let checked = lowerer.computed_checks.iter().map(|check| &check.value);
    let kept = wanted.iter().chain(checked).map(|&value| lowerer.root(value)).collect();
    let mut replacements = HashMap::new();
    for links in chains(lowerer, priority, &kept).into_iter().filter(|links| links.len() > 1) {
        if let Some(step) = join(lowerer, &links)? {
            replacements.extend(links.iter().map(|&link| (link, None)));
            replacements.insert(links[0], Some(step));
        }
    }
    let steps = std::mem::take(&mut lowerer.steps).into_iter().enumerate();
    lowerer.steps =
        steps.filter_map(|(i, step)| replacements.remove(&i).unwrap_or(Some(step))).collect();
    Ok(())
}

/// Groups of steps, each from its last to its first. A kernel that was pinned, or that outranks the
/// `priority` of chains, keeps its step.
fn chains(lowerer: &Lowerer<'_>, priority: i32, kept: &HashSet<Value>) -> Vec<Vec<usize>> {
    let (steps, mut chains) = (&lowerer.steps, Vec::<Vec<usize>>::new());
    let is_function = |link: &&usize| steps[**link].call.op().kind() == OpKind::Composite;
    // For each value, the chain and the type of all its readers so far, while those agree.
    let mut readers: HashMap<Value, Option<(usize, &TensorType)>> = HashMap::new();
    // The next launch that is not elementwise.
    let mut obstacle = steps.len();
    for (index, step) in steps.iter().enumerate().rev() {
        let can_link = chain::can_link(&step.call)
            && !lowerer.is_pinned(step.kernel)
            && step.kernel.priority() <= priority;
        let own = can_link.then(|| {
            let (output, ty) = (step.outputs[0], &step.call.outputs()[0]);
            let fits = |&(chain, read_as): &(usize, &TensorType)| {
                let links = [&chains[chain][..], &[index]].concat();
                !kept.contains(&output)
                    && (links[0] < obstacle || !frees_memory(lowerer, step))
                    && read_as == ty
                    && steps[links[0]].call.outputs()[0].shape() == ty.shape()
                    && links.len() <= chain::MAX_LINKS
                    && links.iter().filter(is_function).count() <= MOST_FUNCTIONS
                    && inputs(steps, &links).len() <= chain::MAX_INPUTS
            };
            let chain =
                readers.get(&output).copied().flatten().filter(fits).map(|(chain, _)| chain);
            let chain = chain.unwrap_or_else(|| {
                chains.push(Vec::new());
                chains.len() - 1
            });
            chains[chain].push(index);
            chain
        });
        obstacle = if can_link { obstacle } else { index };
        for (value, ty) in operands(step) {
            let reader = own.map(|chain| (chain, ty));
            let all = readers.entry(value).or_insert(reader);
            all.take_if(|all| Some(*all) != reader);
        }
    }
    chains
}

/// Whether it turns several computed values of its result's size into one.
fn frees_memory(lowerer: &Lowerer<'_>, step: &Step) -> bool {
    let is_large = |&(value, ty): &Operand<'_>| {
        ty.len() == step.call.outputs()[0].len()
            && matches!(lowerer.graph.source(value), Ok(Source::Node(_)))
    };
    operands(step).filter(is_large).count() > 1
}

fn operands(step: &Step) -> impl Iterator<Item = Operand<'_>> {
    step.inputs.iter().copied().zip(step.call.inputs())
}

/// What the links read from outside their chain.
fn inputs<'a>(steps: &'a [Step], links: &[usize]) -> Vec<Operand<'a>> {
    let mut inputs = Vec::new();
    for operand in links.iter().rev().flat_map(|&link| operands(&steps[link])) {
        let is_inside = links.iter().any(|&link| steps[link].outputs[0] == operand.0);
        if !is_inside && !inputs.contains(&operand) {
            inputs.push(operand);
        }
    }
    inputs
}

/// One step for all the links, if a kernel takes it.
fn join(lowerer: &Lowerer<'_>, links: &[usize]) -> Result<Option<Step>> {
    let (steps, mut g) = (&lowerer.steps, Graph::new());
    let mut known = inputs(steps, links);
    let inputs: Vec<Value> = known.iter().map(|&(value, _)| value).collect();
    let declare =
        |(i, (_, ty)): (usize, &Operand<'_>)| g.input(&i.to_string(), ty.dtype(), ty.shape());
    let declared = known.iter().enumerate().map(declare).collect::<Result<Vec<_>>>()?;
    let mut program = Vec::new();
    for step in links.iter().rev().map(|&link| &steps[link]) {
        let numbers = operands(step).filter_map(|operand| known.iter().position(|&k| k == operand));
        program.push(chain::link(&step.call, numbers));
        known.push((step.outputs[0], &step.call.outputs()[0]));
    }
    g.op("chain", &declared, &Attrs::new().with("program", program.join(";").as_str()))?;

    let (call, last) = (g.nodes()[0].call(), &steps[links[0]]);
    Ok(lowerer.offer(call, &inputs, &mut Vec::new())?.map(|(kernel, lowering)| Step {
        call: call.clone(),
        kernel,
        lowering,
        inputs,
        outputs: last.outputs.clone(),
        origin: last.origin,
    }))
}
