use isobit_core::{DType, Graph, Result};
use isobit_ops::Ops;

use crate::testing::{FakeKernel, device_with, f32_input, kernel_names, listing, plan};
use crate::{CompileOptions, Plan, compiler};

/// What keeps a step of 2 rows and 2 heads from fusing.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Obstacle {
    TablesByHead,
    OtherTables,
    OtherSlots,
    KeysAreAnOutput,
    QueriesAreWritten,
}

fn step(obstacle: Option<Obstacle>) -> Result<Graph> {
    let has = |wanted| obstacle == Some(wanted);
    let mut g = Graph::new();
    let [q, k, v] = ["q", "k", "v"].map(|name| f32_input(&mut g, name, &[2, 2, 4]).unwrap());
    let table = if has(Obstacle::TablesByHead) { [1, 2, 2] } else { [2, 1, 2] };
    let [cos, sin] = ["cos", "sin"].map(|name| f32_input(&mut g, name, &table).unwrap());
    let [slots, others] = ["slots", "others"].map(|name| g.input(name, DType::I32, [2]).unwrap());

    let q = g.rope(q, cos, sin)?;
    let k = g.rope(k, cos, if has(Obstacle::OtherTables) { cos } else { sin })?;
    let v = if has(Obstacle::QueriesAreWritten) { q } else { v };
    let v_slots = if has(Obstacle::OtherSlots) { others } else { slots };
    for (name, rows, slots) in [("keys", k, slots), ("values", v, v_slots)] {
        let pool = g.state(name, DType::F32, [2, 3, 4, 4])?;
        let written = g.paged_write(pool, rows, slots)?;
        g.assign(pool, written)?;
    }
    g.output("q", q)?;
    if has(Obstacle::KeysAreAnOutput) {
        g.output("k", k)?;
    }
    Ok(g)
}

fn kernels() -> [FakeKernel; 3] {
    ["rope", "paged_write", "paged_rope_write"].map(|op| FakeKernel::new(op, op, 0))
}

fn planned(obstacle: Option<Obstacle>) -> Result<Plan> {
    plan(&device_with(&kernels()), &step(obstacle)?)
}

#[test]
fn a_bounded_rope_takes_the_exact_writes_with_it() -> Result<()> {
    let [rope, write, fused] = kernels();
    let device = device_with(&[rope.bounded(), write, fused.bounded()]);
    let plan =
        compiler::compile(&device, &step(None)?, &CompileOptions::new().allow_bounded(true))?;
    assert_eq!(kernel_names(&plan), ["paged_rope_write"]);
    Ok(())
}

#[test]
fn both_pools_are_written_in_place_by_one_launch() -> Result<()> {
    assert_eq!(
        listing(&planned(None)?),
        ["paged_rope_write: keys, values, %0 = keys, values, q, k, v, cos, sin, slots"]
    );
    Ok(())
}

#[test]
fn launches_that_only_look_like_a_step_stay_apart() -> Result<()> {
    use Obstacle::*;
    for obstacle in [TablesByHead, OtherTables, OtherSlots, KeysAreAnOutput, QueriesAreWritten] {
        assert_eq!(kernel_names(&planned(Some(obstacle))?), super::RUN, "{obstacle:?}");
    }
    Ok(())
}
