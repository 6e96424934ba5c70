//! Dead-code elimination.
//!
//! Ops are pure, so a node matters only if a result or an update of state depends on it. A graph's nodes are in
//! topological order, so one backward sweep marks them all.

use isobit_core::{Graph, Value};

/// The indices of the nodes that `results` or the graph's assignments to state depend on, in execution order.
pub(super) fn live_nodes(graph: &Graph, results: &[Value]) -> Vec<usize> {
    let mut is_needed = vec![false; graph.values().len()];
    for result in results {
        is_needed[result.index()] = true;
    }
    for (_, next) in graph.assignments() {
        is_needed[next.index()] = true;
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

#[cfg(test)]
mod tests;
