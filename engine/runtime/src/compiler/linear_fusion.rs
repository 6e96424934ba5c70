//! Linear layers that follow each other and share their input become one launch, which a GPU's decode step needs few of.
//!
//! | Launches | Become |
//! |---|---|
//! | One or two layers, and an [elementwise launch](Epilogue) that alone reads them, such as a residual or a gate | `linear_chain` |
//! | Two or three other layers, such as q, k and v | `linears` |
//!
//! The pass does nothing on a device that has no kernel for those ops.

use isobit_core::{Attrs, Graph, Result};
use isobit_ops::linears::{MAX_CHAINED_WEIGHTS, MAX_WEIGHTS};

use super::epilogue_fusion::Epilogue;
use super::kernel_selection::KernelSelector;
use super::schedule::{PlannedLaunch, Schedule, TypedValue};

pub(super) fn fuse(selector: &KernelSelector<'_>, schedule: &mut Schedule) -> Result<()> {
    if selector.highest_priority("linear_chain").is_some() {
        let uses = schedule.count_uses();
        schedule.fuse_runs(|graph, launches| {
            let layers = leading_layers(launches, MAX_CHAINED_WEIGHTS);
            let Some(run) = launches.get(..=layers.len()) else { return Ok(None) };
            let Some(epilogue) = Epilogue::of(run, &uses)? else { return Ok(None) };
            let (mut inputs, attrs) = operands(layers);
            inputs.extend(epilogue.operands());
            let attrs =
                attrs.with("weights", layers.len()).with("program", epilogue.program.as_str());
            let fused = selector.replacement_of_run(graph, run, "linear_chain", &inputs, &attrs)?;
            Ok(fused.map(|fused| (fused, run.len())))
        })?;
    }
    if selector.highest_priority("linears").is_some() {
        schedule.fuse_runs(|graph, launches| side_by_side(selector, graph, launches))?;
    }
    Ok(())
}

fn side_by_side(
    selector: &KernelSelector<'_>,
    graph: &Graph,
    launches: &[PlannedLaunch],
) -> Result<Option<(PlannedLaunch, usize)>> {
    let layers = leading_layers(launches, MAX_WEIGHTS);
    if layers.len() < 2 {
        return Ok(None);
    }
    let (inputs, attrs) = operands(layers);
    let fused = selector.replacement_of_run(graph, layers, "linears", &inputs, &attrs)?;
    let outputs = layers.iter().map(|layer| layer.outputs[0]).collect();
    Ok(fused.map(|fused| (PlannedLaunch { outputs, ..fused }, layers.len())))
}

/// Whether a launch is `x · weightᵀ` of two matrices.
fn is_linear(launch: &PlannedLaunch) -> bool {
    let call = &launch.call;
    let is_matmul_by_rows = launch.op_name() == "matmul"
        && call.attr("transpose_a") == Ok(false)
        && call.attr("transpose_b") == Ok(true)
        && call.inputs().iter().all(|ty| ty.rank() == 2);
    is_matmul_by_rows || launch.op_name() == "linear_int8"
}

/// The first launches, up to `most`, that are linear layers of one kind with one input, and do not read each other.
fn leading_layers(launches: &[PlannedLaunch], most: usize) -> &[PlannedLaunch] {
    let joins = |&(index, launch): &(usize, &PlannedLaunch)| {
        let first = &launches[0];
        is_linear(launch)
            && launch.op_name() == first.op_name()
            && launch.typed_inputs().next() == first.typed_inputs().next()
            && launches[..index].iter().all(|earlier| earlier.outputs[0] != launch.inputs[1])
    };
    &launches[..launches.iter().enumerate().take(most).take_while(joins).count()]
}

/// The input and the weights of some layers, and the attribute that says which kind they are.
fn operands(layers: &[PlannedLaunch]) -> (Vec<TypedValue<'_>>, Attrs) {
    let x = layers[0].typed_inputs().take(1);
    let weights = layers.iter().flat_map(|layer| layer.typed_inputs().skip(1));
    (x.chain(weights).collect(), Attrs::new().with("int8", layers[0].op_name() == "linear_int8"))
}

#[cfg(test)]
mod tests;
