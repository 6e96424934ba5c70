//! The work of each launch in a step.

use isobit_core::{Cost, Result, Source, Value};

use crate::lower::Step;
use crate::{Instance, Plan};

pub(crate) struct Costs {
    each: Vec<Cost>,
    /// Launches whose work follows an input: the launch, the input, and the value at which `each` holds.
    varying: Vec<(usize, Value, f64)>,
    /// That of all the other launches.
    fixed: Cost,
}

pub(crate) fn mean(indices: impl ExactSizeIterator<Item = i32>) -> f64 {
    let count = indices.len().max(1) as f64;
    indices.map(f64::from).sum::<f64>() / count
}

/// The index input that a launch's work follows, and the top of its range.
fn followed(step: &Step) -> Option<(Value, f64)> {
    let (op, call) = (step.call.op(), &step.call);
    let input = op.cost_follows()?;
    let range = op.index_ranges(call).ok()?.into_iter().find(|range| range.input() == input)?;
    Some((step.inputs[input], f64::from(*range.allowed().end()).max(1.0)))
}

impl Costs {
    pub(crate) fn new(plan: &Plan) -> Result<Self> {
        let mut costs = Self { each: Vec::new(), varying: Vec::new(), fixed: Cost::default() };
        for (index, step) in plan.steps.iter().enumerate() {
            let mut cost = step.call.op().cost(&step.call)?;
            if let Some((value, top)) = followed(step) {
                match plan.graph.source(value)? {
                    Source::Input(_) => costs.varying.push((index, value, top)),
                    Source::Constant(constant) => {
                        cost = cost * (mean(constant.load()?.values()?.iter().copied()) / top);
                    }
                    // Indices that the device computes are never read back, so the most is assumed.
                    _ => {}
                }
            }
            if costs.varying.last().is_none_or(|&(last, ..)| last != index) {
                costs.fixed = costs.fixed + cost;
            }
            costs.each.push(cost);
        }
        Ok(costs)
    }
}

impl Instance {
    /// The work of a step, with the inputs as they are now.
    pub fn cost(&self) -> Result<Cost> {
        let costs = self.program.costs()?;
        Ok(self.varying_costs(costs).fold(costs.fixed, |total, (_, cost)| total + cost))
    }

    pub(crate) fn launch_costs(&self) -> Result<Vec<Cost>> {
        let costs = self.program.costs()?;
        let mut each = costs.each.clone();
        self.varying_costs(costs).for_each(|(launch, cost)| each[launch] = cost);
        Ok(each)
    }

    fn varying_costs(&self, costs: &Costs) -> impl Iterator<Item = (usize, Cost)> {
        costs.varying.iter().map(|&(launch, value, top)| {
            let input = self.inputs.iter().find(|input| input.value == value);
            (launch, costs.each[launch] * input.map_or(1.0, |input| input.mean_index / top))
        })
    }
}
