//! The passes from a [`Graph`] to a [`Plan`]. [`compile`] runs them in order.
//!
//! | Module | Input | Output |
//! |---|---|---|
//! | `dead_code` | A graph, and the values that are needed after a step | The live nodes |
//! | `lowering` | The live nodes | A [`Schedule`] of kernel launches |
//! | `kernel_selection` | One call | The kernel that takes it, and why others did not |
//! | `index_guards` | An index operand and its range | An operand that is safe for a kernel, and a bounds check |
//! | `common_subexpressions` | One call | The outputs of an equal, earlier call |
//! | `folding` | One call on constants | Its outputs, as constants |
//! | `matmul_operands` | A schedule | A schedule whose matmuls absorb transposes and widening |
//! | `norm_fusion` | A schedule | A schedule with one launch for each written-out layer norm |
//! | `fusion` | A schedule | A schedule with fewer elementwise launches |
//! | `linear_fusion` | A schedule | A schedule with one launch for linear layers that share their input |
//! | `rope_fusion` | A schedule | A schedule with one launch for RoPE and the writes to a paged cache |
//! | `epilogue_fusion` | A schedule | A schedule whose products apply the elementwise launch that follows them |
//! | `memory_planner` | A schedule | A schedule with the copies that it needs, and a [`MemoryPlan`] |
//!
//! No pass reassociates arithmetic, so with exact kernels no choice made here can change a bit of a result.

mod common_subexpressions;
mod dead_code;
mod epilogue_fusion;
mod folding;
mod fusion;
mod index_guards;
mod kernel_selection;
mod linear_fusion;
mod lowering;
mod matmul_operands;
mod memory_planner;
mod norm_fusion;
mod rope_fusion;
mod schedule;

use isobit_core::{Graph, Result, Value};

use self::kernel_selection::KernelSelector;
pub(crate) use self::memory_planner::MemoryPlan;
pub(crate) use self::schedule::{PlannedLaunch, Schedule, TypedValue};
use crate::{CompileOptions, Device, Plan};

/// Plans `graph` for `device`. Nothing is allocated on the device yet.
pub(crate) fn compile(device: &Device, graph: &Graph, options: &CompileOptions) -> Result<Plan> {
    let selector = KernelSelector::new(device, options)?;
    let results = results(graph, options);

    let live_nodes = dead_code::live_nodes(graph, &results);
    let mut schedule = lowering::lower(&selector, graph, &live_nodes, &results)?;
    matmul_operands::absorb(&selector, &mut schedule)?;
    norm_fusion::fuse(&selector, &mut schedule)?;
    dead_code::remove_dead_launches(&mut schedule);
    let mut schedule = fusion::fuse(&selector, schedule)?;
    linear_fusion::fuse(&selector, &mut schedule)?;
    rope_fusion::fuse(&selector, &mut schedule)?;
    epilogue_fusion::fuse(&selector, &mut schedule)?;
    let (schedule, memory) = memory_planner::plan_memory(&selector, schedule)?;
    Ok(Plan::new(device, schedule, memory))
}

/// The values that the caller can read after a step: the graph's outputs, then the outputs of each traced node.
fn results(graph: &Graph, options: &CompileOptions) -> Vec<Value> {
    let mut results: Vec<Value> = graph.outputs().iter().map(|&(_, value)| value).collect();
    if options.trace_nodes {
        results.extend(graph.nodes().iter().flat_map(|node| node.outputs()));
    }
    results
}
