//! Dead-code elimination.
//!
//! Ops are pure, so a node matters only if a result or an update of state depends on it. A graph's nodes are in
//! topological order, so one backward sweep marks them all.

use std::collections::HashSet;

use isobit_core::{Graph, Value};

use super::Schedule;

/// The indices of the nodes that `results` or the graph's assignments to state depend on, in execution order.
pub(super) fn live_nodes(graph: &Graph, results: &[Value]) -> Vec<usize> {
    let next_states = graph.assignments().iter().map(|&(_, next)| next);
    ancestors(graph, results.iter().copied().chain(next_states))
}

/// The indices of the nodes that `values` depend on, in execution order.
pub(super) fn ancestors(graph: &Graph, values: impl Iterator<Item = Value>) -> Vec<usize> {
    let mut is_needed = vec![false; graph.values().len()];
    for value in values {
        is_needed[value.index()] = true;
    }

    let mut live = Vec::new();
    for (index, node) in graph.nodes().iter().enumerate().rev() {
        if node.outputs().iter().any(|output| is_needed[output.index()]) {
            for input in node.inputs() {
                is_needed[input.index()] = true;
            }
            live.push(index);
        }
    }
    live.reverse();
    live
}

/// Removes the launches whose outputs nothing reads, which folding and the other rewrites leave behind.
pub(super) fn remove_dead_launches(schedule: &mut Schedule) {
    let mut is_needed: HashSet<Value> = schedule.live_out().collect();
    schedule.launches.reverse();
    schedule.launches.retain(|launch| {
        let is_live = launch.outputs.iter().any(|output| is_needed.contains(output));
        if is_live {
            is_needed.extend(&launch.inputs);
        }
        is_live
    });
    schedule.launches.reverse();
}

#[cfg(test)]
mod tests;
