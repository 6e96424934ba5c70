use isobit_core::{Graph, Result, Value};
use isobit_ops::Ops;

use super::{MAX_DISTANCE, SMALL_BYTES};
use crate::testing::{f32_input, kernel_names, plan, reference};

/// The launches of a graph whose outputs `build` makes from one input.
fn launches(
    shape: &[usize],
    build: impl Fn(&mut Graph, Value) -> Result<[Value; 2]>,
) -> Result<Vec<&'static str>> {
    let mut g = Graph::new();
    let x = f32_input(&mut g, "x", shape)?;
    let [a, b] = build(&mut g, x)?;
    g.output("a", a)?;
    g.output("b", b)?;
    Ok(kernel_names(&plan(&reference(), &g)?))
}

fn times(g: &mut Graph, x: Value, factor: f32) -> Result<Value> {
    let factor = g.scalar(factor);
    g.mul(x, factor)
}

#[test]
fn equal_calls_on_equal_scalars_are_launched_once() -> Result<()> {
    assert_eq!(launches(&[4], |g, x| Ok([times(g, x, 2.0)?, times(g, x, 2.0)?]))?, ["mul"]);
    Ok(())
}

#[test]
fn the_two_zeros_are_different_scalars() -> Result<()> {
    assert_eq!(launches(&[4], |g, x| Ok([times(g, x, 0.0)?, times(g, x, -0.0)?]))?, ["mul"; 2]);
    Ok(())
}

#[test]
fn calls_with_other_attributes_are_both_launched() -> Result<()> {
    let halves = launches(&[4], |g, x| Ok([g.slice(x, 0, 0, 2)?, g.slice(x, 0, 2, 4)?]))?;
    assert_eq!(halves, ["slice"; 2]);
    Ok(())
}

#[test]
fn calls_on_other_views_of_one_value_are_both_launched() -> Result<()> {
    let sums = launches(&[2, 3], |g, x| {
        let view = g.reshape(x, &[3, 2])?;
        Ok([g.sum(x, -1)?, g.sum(view, -1)?])
    })?;
    assert_eq!(sums, ["sum"; 2]);
    Ok(())
}

#[test]
fn a_large_result_is_reused_only_soon_after() -> Result<()> {
    let square_roots = |len: usize, distance: usize| -> Result<usize> {
        let names = launches(&[len], |g, x| {
            let mut y = g.sqrt(x)?;
            for _ in 0..distance {
                y = g.neg(y)?;
            }
            Ok([y, g.sqrt(x)?])
        })?;
        Ok(names.iter().filter(|&&name| name == "sqrt").count())
    };
    assert_eq!(square_roots(SMALL_BYTES, MAX_DISTANCE)?, 1);
    assert_eq!(square_roots(SMALL_BYTES, MAX_DISTANCE + 1)?, 2);
    assert_eq!(square_roots(4, MAX_DISTANCE + 1)?, 1);
    Ok(())
}
