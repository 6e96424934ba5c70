use std::sync::atomic::{AtomicI32, Ordering};

use isobit_core::{Constant, DType, Graph, Reason, Result, Tensor, TensorType, Value};
use isobit_ops::Ops;

use crate::testing::{kernel_names, plan, reference, vector};

/// Adds the output `name = [10, 20, 30][ids]`. Negative ids count from the end, so the range is -3 to 2.
fn look_up(g: &mut Graph, name: &str, ids: Value) -> Result<()> {
    let table = g.constant(vector(&[10.0, 20.0, 30.0]));
    let rows = g.gather(table, ids)?;
    g.output(name, rows)
}

/// The index that an error's reason names. Anything else fails the test.
fn bad_index<T>(result: Result<T>) -> i64 {
    let Err(error) = result else { panic!("an index out of range was accepted") };
    match error.reason() {
        Some(&Reason::IndexOutOfRange { index, .. }) => index,
        _ => panic!("the wrong error: {error:?}"),
    }
}

#[test]
fn constant_indices_are_checked_at_compile_time() -> Result<()> {
    let compile = |ids: [i32; 2]| {
        let mut g = Graph::new();
        let ids = g.constant(Tensor::new([2], &ids)?);
        look_up(&mut g, "y", ids)?;
        plan(&reference(), &g)
    };
    assert_eq!(kernel_names(&compile([-3, 2])?), ["gather"]);
    assert_eq!(bad_index(compile([0, 3])), 3);
    assert_eq!(bad_index(compile([-4, 0])), -4);
    Ok(())
}

#[test]
fn the_device_gets_the_constant_indices_that_were_checked() -> Result<()> {
    // Only the first load is in range.
    let next_index = AtomicI32::new(2);
    let load = move || Tensor::new([1], &[next_index.fetch_add(1, Ordering::SeqCst)]);
    let mut g = Graph::new();
    let ids = g.constant(Constant::lazy(TensorType::new(DType::I32, [1])?, load));
    look_up(&mut g, "y", ids)?;
    assert_eq!(reference().compile(&g)?.run(&[])?, [vector(&[30.0])]);
    Ok(())
}

#[test]
fn input_indices_are_checked_when_set_and_a_bad_set_changes_nothing() -> Result<()> {
    let mut g = Graph::new();
    let ids = g.input("ids", DType::I32, [2, 1])?;
    let view = g.reshape(ids, &[2])?;
    look_up(&mut g, "y", view)?;
    let program = reference().compile(&g)?;
    assert_eq!(kernel_names(program.plan()), ["gather"]);

    let mut instance = program.instance()?;
    instance.set_values("ids", &[2, -3])?;
    let refused = instance.set_values("ids", &[0, 3]);
    let message = refused.clone().unwrap_err().to_string();
    assert_eq!(message, "input `ids`: gather: index 3 is out of range -3 to 2");
    assert_eq!(bad_index(refused), 3);

    instance.step()?;
    assert_eq!(instance.get("y")?, vector(&[30.0, 10.0]));
    Ok(())
}

#[test]
fn an_input_is_checked_against_the_range_of_each_op_that_uses_it() -> Result<()> {
    let mut g = Graph::new();
    let ids = g.input("ids", DType::I32, [1])?;
    look_up(&mut g, "y", ids)?;
    let short_table = g.constant(vector(&[1.0, 2.0]));
    let z = g.gather(short_table, ids)?;
    g.output("z", z)?;
    assert_eq!(bad_index(reference().compile(&g)?.instance()?.set_values("ids", &[2])), 2);
    Ok(())
}

#[test]
fn computed_indices_are_checked_after_the_step_at_both_ends() -> Result<()> {
    let mut g = Graph::new();
    let halves = g.input("halves", DType::I32, [2])?;
    let ids = g.add(halves, halves)?;
    look_up(&mut g, "y", ids)?;
    let mut instance = reference().compile(&g)?.instance()?;

    for (halves, index) in [([0, 500], 1000), ([-500, 0], -1000)] {
        instance.set_values("halves", &halves)?;
        assert_eq!(bad_index(instance.step()), index);
        assert!(instance.get("y").is_err());

        instance.set_values("halves", &[1, -1])?;
        instance.step()?;
        assert_eq!(instance.get("y")?, vector(&[30.0, 20.0]));
    }
    Ok(())
}

#[test]
fn indices_in_state_are_clamped_before_a_kernel_sees_them() -> Result<()> {
    let mut g = Graph::new();
    let cache = g.state("cache", DType::F32, [3])?;
    let position = g.state("position", DType::I32, [1])?;
    let part = g.constant(vector(&[7.0]));
    let written = g.write(cache, part, position, 0)?;
    g.assign(cache, written)?;
    let program = reference().compile(&g)?;

    for (position, expected) in [(9, [0.0, 0.0, 7.0]), (-9, [7.0, 0.0, 0.0])] {
        let mut instance = program.instance()?;
        instance.state().set("position", &Tensor::new([1], &[position])?)?;
        assert_eq!(bad_index(instance.step()), i64::from(position));
        assert_eq!(instance.state().get("cache")?, vector(&expected));
    }
    Ok(())
}

#[test]
fn ops_with_the_same_indices_and_range_share_one_guard() -> Result<()> {
    let mut g = Graph::new();
    let ids = g.state("ids", DType::I32, [2])?;
    look_up(&mut g, "y", ids)?;
    look_up(&mut g, "z", ids)?;
    let plan = plan(&reference(), &g)?;
    assert_eq!(kernel_names(&plan), ["maximum", "min", "max", "minimum", "gather", "gather"]);
    Ok(())
}

#[test]
fn indices_are_checked_even_where_the_output_is_empty() -> Result<()> {
    let mut g = Graph::new();
    let table = g.state("table", DType::F32, [3, 0])?;
    let ids = g.constant(Tensor::new([1], &[3])?);
    let rows = g.gather(table, ids)?;
    g.output("rows", rows)?;
    assert_eq!(bad_index(plan(&reference(), &g)), 3);
    Ok(())
}

#[test]
fn an_empty_axis_allows_only_an_empty_list_of_indices() -> Result<()> {
    let compile = |count: usize| {
        let mut g = Graph::new();
        let table = g.state("table", DType::F32, [0])?;
        let ids = g.state("ids", DType::I32, [count])?;
        let rows = g.gather(table, ids)?;
        g.output("rows", rows)?;
        plan(&reference(), &g)
    };
    assert_eq!(compile(0)?.kernels().len(), 0);
    let message = compile(1).unwrap_err().to_string();
    assert_eq!(message, "gather: no index can be in range, since the axis is empty");
    Ok(())
}
