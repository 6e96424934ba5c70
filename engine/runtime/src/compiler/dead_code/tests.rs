use isobit_core::{DType, Graph, Result};
use isobit_ops::Ops;

use super::live_nodes;
use crate::testing::{f32_input, kernel_names, plan, reference};
use crate::{CompileOptions, compiler};

#[test]
fn only_the_nodes_that_a_result_depends_on_are_live() -> Result<()> {
    let mut g = Graph::new();
    let x = f32_input(&mut g, "x", &[4])?;
    let negated = g.neg(x)?;
    let dead = g.sqrt(negated)?;
    g.abs(dead)?;
    let y = g.abs(negated)?;
    assert_eq!(live_nodes(&g, &[y]), [0, 3]);
    Ok(())
}

#[test]
fn an_update_of_state_keeps_its_nodes_live() -> Result<()> {
    let mut g = Graph::new();
    let state = g.state("state", DType::F32, [4])?;
    let next = g.neg(state)?;
    g.assign(state, next)?;
    assert_eq!(live_nodes(&g, &[]), [0]);
    Ok(())
}

#[test]
fn a_node_is_live_if_any_of_its_outputs_is() -> Result<()> {
    let mut g = Graph::new();
    let x = f32_input(&mut g, "x", &[4])?;
    let (_, indices) = g.top_k(x, 2)?;
    assert_eq!(live_nodes(&g, &[indices]), [0]);
    Ok(())
}

#[test]
fn a_dead_node_is_launched_only_when_nodes_are_traced() -> Result<()> {
    let mut g = Graph::new();
    let x = f32_input(&mut g, "x", &[4])?;
    g.sqrt(x)?;
    let y = g.neg(x)?;
    g.output("y", y)?;
    assert_eq!(kernel_names(&plan(&reference(), &g)?), ["neg"]);

    let traced = compiler::compile(&reference(), &g, &CompileOptions::new().trace_nodes(true))?;
    assert_eq!(kernel_names(&traced), ["sqrt", "neg"]);
    Ok(())
}
