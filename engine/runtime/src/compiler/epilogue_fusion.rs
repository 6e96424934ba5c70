//! Epilogue fusion: a matmul or a convolution, and the elementwise launch that follows it and alone reads its result,
//! become one launch. A bias, a residual and an activation are then applied while each tile is still in cache.
//!
//! The pass does nothing on a device that has no kernel for `matmul_chain` or `conv_chain`.

use std::collections::HashMap;

use isobit_core::{Result, TensorType, Value};
use isobit_ops::shape::IndexMap;
use isobit_ops::{chain, epilogue};

use super::kernel_selection::KernelSelector;
use super::schedule::{PlannedLaunch, Schedule, TypedValue};

/// The most axes of a product whose broadcasts are searched.
const MAX_RANK: usize = 6;

pub(super) fn fuse(selector: &KernelSelector<'_>, schedule: &mut Schedule) -> Result<()> {
    let mut reads: HashMap<Value, usize> = HashMap::new();
    let read_by_launches =
        schedule.launches.iter().flat_map(|launch| launch.inputs.iter().copied());
    for value in read_by_launches.chain(schedule.live_out()) {
        *reads.entry(value).or_default() += 1;
    }

    let mut launches: Vec<PlannedLaunch> = Vec::new();
    for launch in std::mem::take(&mut schedule.launches) {
        if let Some(product) = launches.last_mut()
            && reads.get(&product.outputs[0]) == Some(&1)
            && let Some(fused) = fused_launch(selector, schedule, product, &launch)?
        {
            *product = fused;
        } else {
            launches.push(launch);
        }
    }
    schedule.launches = launches;
    Ok(())
}

fn fused_launch(
    selector: &KernelSelector<'_>,
    schedule: &Schedule,
    product: &PlannedLaunch,
    consumer: &PlannedLaunch,
) -> Result<Option<PlannedLaunch>> {
    let Some(op) = epilogue::fused_op(product.op_name()) else { return Ok(None) };
    let is_elementwise = consumer.op_name() == "chain" || consumer.call.op().is_elementwise();
    if !is_elementwise || selector.highest_priority(op).is_none() {
        return Ok(None);
    }
    let result = &product.call.outputs()[0];
    let output = &consumer.call.outputs()[0];
    let Some(place) = consumer.inputs.iter().position(|&input| input == product.outputs[0]) else {
        return Ok(None);
    };
    if output.dtype() != result.dtype() || output.len() != result.len() {
        return Ok(None);
    }

    let mut others = Vec::new();
    for (_, input) in consumer.typed_inputs().enumerate().filter(|&(number, _)| number != place) {
        let Some(shape) = broadcast_alike(input.ty.shape(), output.shape(), result.shape()) else {
            return Ok(None);
        };
        others.push((input.value, TensorType::new(input.ty.dtype(), shape)?));
    }
    let others = others.iter().map(|(value, ty)| TypedValue { value: *value, ty });
    let inputs: Vec<TypedValue<'_>> = product.typed_inputs().chain(others).collect();
    let attrs = product.call.attrs().clone().with("program", program(consumer, place)?.as_str());
    let fused = selector.replacement(&schedule.graph, consumer, op, &inputs, &attrs)?;
    let is_allowed = |fused: &PlannedLaunch| {
        selector.may_replace(product, fused.kernel) && selector.may_replace(consumer, fused.kernel)
    };
    // Traces count the launch as the product, which is most of its work.
    Ok(fused.filter(is_allowed).map(|fused| PlannedLaunch { origin: product.origin, ..fused }))
}

/// A shape that broadcasts to `product` just as `operand` does to `output`, which is a reshape of the product.
fn broadcast_alike(operand: &[usize], output: &[usize], product: &[usize]) -> Option<Vec<usize>> {
    let wanted = IndexMap::broadcast(operand, output);
    let keeping = |kept: usize| -> Vec<usize> {
        let axes = product.iter().enumerate();
        axes.map(|(axis, &size)| if kept >> axis & 1 == 1 { size } else { 1 }).collect()
    };
    let mut candidates = (0..1 << product.len().min(MAX_RANK)).map(keeping);
    candidates.find(|shape| IndexMap::broadcast(shape, product).axes() == wanted.axes())
}

/// The program of an elementwise launch, with its input at `place` moved to the front.
fn program(consumer: &PlannedLaunch, place: usize) -> Result<String> {
    let renumber =
        |number: usize| if number == place { 0 } else { number + usize::from(number < place) };
    if consumer.op_name() != "chain" {
        return Ok(chain::link(&consumer.call, (0..consumer.inputs.len()).map(renumber)));
    }
    chain::renumbered(&consumer.call, renumber)
}

#[cfg(test)]
mod tests;
