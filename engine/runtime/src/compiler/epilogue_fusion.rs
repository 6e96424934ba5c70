//! Epilogue fusion: a matmul or a convolution, and the elementwise launch that follows it and alone reads its result,
//! become one launch. A bias, a residual and an activation are then applied while each tile is still in cache.
//!
//! The pass does nothing on a device that has no kernel for `matmul_chain` or `conv_chain`.

use std::collections::HashMap;

use isobit_core::{Graph, Result, TensorType, Value};
use isobit_ops::shape::IndexMap;
use isobit_ops::{chain, epilogue};

use super::kernel_selection::KernelSelector;
use super::schedule::{PlannedLaunch, Schedule, TypedValue};

/// The most axes of a product whose broadcasts are searched.
const MAX_RANK: usize = 6;

pub(super) fn fuse(selector: &KernelSelector<'_>, schedule: &mut Schedule) -> Result<()> {
    let uses = schedule.count_uses();
    let fuse_pair = |graph: &Graph, launches: &[PlannedLaunch]| {
        let Some(run @ [product, _]) = launches.get(..2) else { return Ok(None) };
        let Some(op) = epilogue::fused_op(product.op_name()) else { return Ok(None) };
        if selector.highest_priority(op).is_none() {
            return Ok(None);
        }
        let Some(epilogue) = Epilogue::of(run, &uses)? else { return Ok(None) };
        let inputs: Vec<_> = product.typed_inputs().chain(epilogue.operands()).collect();
        let attrs = product.call.attrs().clone().with("program", epilogue.program.as_str());
        let fused = selector.replacement_of_run(graph, run, op, &inputs, &attrs)?;
        Ok(fused.map(|fused| (fused, run.len())))
    };
    schedule.fuse_runs(fuse_pair)
}

/// An elementwise launch, as the end of the products before it.
pub(super) struct Epilogue {
    /// Its first values are the products, and its next the operands.
    pub(super) program: String,
    operands: Vec<(Value, TensorType)>,
}

impl Epilogue {
    /// The last launch of `run`, if it is elementwise and alone reads the results of the others, which have one type.
    pub(super) fn of(run: &[PlannedLaunch], uses: &HashMap<Value, usize>) -> Result<Option<Self>> {
        let Some((consumer, products @ [first, ..])) = run.split_last() else { return Ok(None) };
        let result = &first.call.outputs()[0];
        let output = &consumer.call.outputs()[0];
        let is_elementwise = consumer.op_name() == "chain" || consumer.call.op().is_elementwise();
        if !is_elementwise || output.dtype() != result.dtype() || output.len() != result.len() {
            return Ok(None);
        }

        // The consumer's inputs, in their new order.
        let mut order = Vec::new();
        for product in products {
            let value = product.outputs[0];
            match consumer.inputs.iter().position(|&input| input == value) {
                Some(place) if uses[&value] == 1 && product.call.outputs()[0] == *result => {
                    order.push(place)
                }
                _ => return Ok(None),
            }
        }
        let mut operands = Vec::new();
        for (place, input) in consumer.typed_inputs().enumerate() {
            if order.contains(&place) {
                continue;
            }
            let Some(shape) = broadcast_alike(input.ty.shape(), output.shape(), result.shape())
            else {
                return Ok(None);
            };
            operands.push((input.value, TensorType::new(input.ty.dtype(), shape)?));
            order.push(place);
        }
        Ok(Some(Self { program: program(consumer, &order)?, operands }))
    }

    /// The inputs besides the products, with shapes that broadcast to theirs.
    pub(super) fn operands(&self) -> impl Iterator<Item = TypedValue<'_>> {
        self.operands.iter().map(|(value, ty)| TypedValue { value: *value, ty })
    }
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

/// The program of an elementwise launch, with its inputs in this `order`.
fn program(consumer: &PlannedLaunch, order: &[usize]) -> Result<String> {
    let renumber = |number| order.iter().position(|&place| place == number).unwrap_or(number);
    if consumer.op_name() != "chain" {
        return Ok(chain::link(&consumer.call, (0..consumer.inputs.len()).map(renumber)));
    }
    chain::renumbered(&consumer.call, renumber)
}

#[cfg(test)]
mod tests;
