//! The operations and bytes of a step, which rates and energy estimates come from. The compiler does not use them.
//!
//! Shapes are static, so most launches cost the same in every step. The exception is an op whose work is proportional
//! to an index operand, as attention's is to its count of visible keys. Such an op gives its cost for the largest index
//! allowed, and that is scaled here by the mean index.

use isobit_core::{Cost, Result, Source, Value};

use crate::compiler::PlannedLaunch;
use crate::{Instance, Plan};

/// The cost of each launch of a plan.
pub(crate) struct CostModel {
    /// By launch. For an input-dependent launch, this is the cost at the largest index.
    launch_costs: Vec<Cost>,
    input_dependent: Vec<InputDependentLaunch>,
    /// The sum over the launches that are not input-dependent.
    fixed_total: Cost,
}

/// A launch whose cost is proportional to one of the graph's inputs.
struct InputDependentLaunch {
    launch: usize,
    operand: ScalingOperand,
}

/// The index operand that a launch's cost is proportional to.
struct ScalingOperand {
    value: Value,
    /// The largest index allowed, or 1 if that is less, since it is a divisor.
    max_index: f64,
}

impl ScalingOperand {
    fn of(launch: &PlannedLaunch) -> Option<Self> {
        let op = launch.call.op();
        let input = op.cost_follows()?;
        let ranges = op.index_ranges(&launch.call).ok()?;
        let range = ranges.iter().find(|range| range.input() == input)?;
        let max_index = f64::from(*range.allowed().end()).max(1.0);
        Some(Self { value: launch.inputs[input], max_index })
    }
}

/// The mean of some indices, or 0 if there are none.
pub(crate) fn mean_index(indices: impl ExactSizeIterator<Item = i32>) -> f64 {
    let count = indices.len().max(1) as f64;
    indices.map(f64::from).sum::<f64>() / count
}

impl CostModel {
    pub(crate) fn new(plan: &Plan) -> Result<Self> {
        let mut launch_costs = Vec::new();
        let mut input_dependent = Vec::new();
        let mut fixed_total = Cost::default();
        for (index, launch) in plan.launches().iter().enumerate() {
            let mut cost = launch.call.op().cost(&launch.call)?;
            let mut is_fixed = true;
            if let Some(operand) = ScalingOperand::of(launch) {
                match plan.schedule.graph.source(operand.value)? {
                    Source::Input(_) => {
                        input_dependent.push(InputDependentLaunch { launch: index, operand });
                        is_fixed = false;
                    }
                    Source::Constant(constant) => {
                        let mean = mean_index(constant.load()?.values()?.iter().copied());
                        cost = cost * (mean / operand.max_index);
                    }
                    // The host never sees indices that the device computes, so it assumes the largest.
                    _ => {}
                }
            }
            if is_fixed {
                fixed_total = fixed_total + cost;
            }
            launch_costs.push(cost);
        }
        Ok(Self { launch_costs, input_dependent, fixed_total })
    }
}

impl Instance {
    /// The work of a step, with the inputs as they are now.
    pub fn cost(&self) -> Result<Cost> {
        let model = self.program.cost_model()?;
        let mut total = model.fixed_total;
        for dependent in &model.input_dependent {
            total = total + self.current_cost(model, dependent);
        }
        Ok(total)
    }

    /// The work of each launch, with the inputs as they are now.
    pub(crate) fn launch_costs(&self) -> Result<Vec<Cost>> {
        let model = self.program.cost_model()?;
        let mut costs = model.launch_costs.clone();
        for dependent in &model.input_dependent {
            costs[dependent.launch] = self.current_cost(model, dependent);
        }
        Ok(costs)
    }

    fn current_cost(&self, model: &CostModel, dependent: &InputDependentLaunch) -> Cost {
        let max_cost = model.launch_costs[dependent.launch];
        match self.inputs.iter().find(|input| input.value == dependent.operand.value) {
            Some(input) => max_cost * (input.mean_index / dependent.operand.max_index),
            None => max_cost,
        }
    }
}
