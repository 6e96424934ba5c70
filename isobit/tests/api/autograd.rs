//! Gradients and optimisers on small graphs. The conformance kit checks each op's formula.

use isobit::extend::{Backward, Call, Op, OpKind};
use isobit::train::{Clip, Init, Optimizer};
use isobit::{Attrs, DType, Graph, Ops, Result, State, Tensor, TensorType, Value};

use crate::{assert_error, cpu};

fn values(mut g: Graph, wanted: &[Value]) -> Result<Vec<Vec<f32>>> {
    wanted.iter().enumerate().try_for_each(|(i, &value)| g.output(&i.to_string(), value))?;
    cpu().compile(&g)?.run(&[])?.iter().map(|tensor| Ok(tensor.values()?.to_vec())).collect()
}

#[test]
fn gradients_have_gradients_and_an_unused_value_has_zeros() -> Result<()> {
    let mut g = Graph::new();
    let (x, unused) = (g.scalar(3.0), g.full(&[2], 1.0)?);
    let square = g.mul(x, x)?;
    let cube = g.mul(square, x)?;
    let first = g.gradients(cube, &[x, unused, square])?;
    let second = g.gradients(first[0], &[x])?;
    assert_eq!(
        values(g, &[first, second].concat())?,
        [vec![27.0], vec![0.0; 2], vec![3.0], vec![18.0]]
    );
    Ok(())
}

#[test]
fn a_values_gradients_add_from_its_last_consumer_to_its_first() -> Result<()> {
    let mut g = Graph::new();
    let (x, mut loss) = (g.scalar(1.0), g.scalar(0.0));
    for slope in [1.0, 1e8, -1e8] {
        let slope = g.scalar(slope);
        loss = g.fma(x, slope, loss)?;
    }
    let gradient = g.gradients(loss, &[x])?;
    assert_eq!(values(g, &gradient)?, [[1.0]]);
    Ok(())
}

/// Doubles its input. With a slope, it claims that gradient instead.
struct Twice(OpKind, Option<&'static [f32]>);

/// The same, without the method.
struct Plain(OpKind);

macro_rules! doubling {
    () => {
        fn name(&self) -> &str {
            "twice"
        }

        fn kind(&self) -> OpKind {
            self.0
        }

        fn arity(&self) -> std::ops::RangeInclusive<usize> {
            1..=1
        }

        fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
            Ok(call.inputs().to_vec())
        }

        fn decompose(&self, g: &mut Graph, _: &Call, x: &[Value]) -> Result<Vec<Value>> {
            Ok(vec![g.add(x[0], x[0])?])
        }
    };
}

impl Op for Plain {
    doubling!();
}

impl Op for Twice {
    doubling!();

    fn gradient(&self, g: &mut Graph, backward: &mut Backward) -> Result<()> {
        if let Some(slope) = self.1 {
            backward.give(0, g.constant(Tensor::new([slope.len()], slope)?));
        }
        Ok(())
    }
}

#[test]
fn an_outside_op_has_its_own_gradient_or_its_decompositions() -> Result<()> {
    let gradient = |op: &'static dyn Op| {
        let mut g = Graph::new();
        let x = g.full(&[2], 1.0)?;
        let y = g.apply(op, &[x], &Attrs::new())?[0];
        let loss = g.sum(y, 0)?;
        let gradient = g.gradients(loss, &[x])?;
        Ok(values(g, &gradient)?.remove(0))
    };
    assert_eq!(gradient(&Plain(OpKind::Composite))?, [2.0, 2.0]);
    assert_eq!(gradient(&Twice(OpKind::Composite, Some(&[5.0, 6.0])))?, [5.0, 6.0]);
    assert_eq!(gradient(&Twice(OpKind::Composite, None))?, [0.0, 0.0]);
    assert_error(gradient(&Plain(OpKind::Primitive)), "twice: it has no gradient");
    assert_error(
        gradient(&Twice(OpKind::Composite, Some(&[1.0; 3]))),
        "f32[3] for an input of shape [2]",
    );
    Ok(())
}

#[test]
fn bad_requests_are_errors_that_leave_the_graph_as_it_was() -> Result<()> {
    let mut g = Graph::new();
    let (w, ids, x) = (g.state("w", DType::F32, [2])?, g.full(&[2], 1)?, g.full(&[2], 1.0)?);
    let (loss, before, adamw) = (g.mul_sum(w, x)?, g.hash()?, Optimizer::adamw(0.1));
    assert_error(g.gradients(w, &[w]), "the loss is f32[2], not one f32");
    assert_error(g.gradients(loss, &[ids]), "i32[2] has none");
    assert_error(adamw.minimize(&mut g, loss, &[x]), "must come from `Graph::state`");
    assert_error(adamw.minimize(&mut g, loss, &[w, w]), "already has the state `optimizer.m.w`");
    assert_error(adamw.minimize(&mut g, loss, &[]), "no parameters");
    assert_error(adamw.apply(&mut g, &[w], &[loss]), "its gradient is f32[]");
    for (optimizer, words) in [
        (Optimizer::sgd(f32::NAN), "learning rate"),
        (Optimizer::sgd(0.1).betas(0.9, 0.9), "SGD has no betas"),
        (adamw.clone().betas(0.9, 1.0), "below 1"),
        (adamw.clone().clip(Clip::Norm(0.0)), "clipping norm"),
        (adamw.clone().warmup(9).cosine(9, 0.0), "after the 9 steps"),
    ] {
        assert_error(optimizer.minimize(&mut g, loss, &[w]), words);
    }
    assert_eq!(g.hash()?, before);
    adamw.minimize(&mut g, loss, &[w]).map(drop)
}

/// For a weight that sees these gradients: each step's rate, clipping limit and next weight.
fn descend(optimizer: Optimizer, gradients: &[f32]) -> Result<Vec<[f32; 3]>> {
    let mut g = Graph::new();
    let (w, gradient) = (g.state("w", DType::F32, [])?, g.input("g", DType::F32, [])?);
    let update = optimizer.apply(&mut g, &[w], &[gradient])?;
    g.output("rate", update.rate).and_then(|()| g.output("limit", update.clip_limit))?;
    let mut instance = cpu().compile(&g)?.instance()?;
    let step = |&gradient: &f32| {
        instance.set_values("g", &[gradient]).and_then(|()| instance.step())?;
        let found = [instance.get("rate")?, instance.get("limit")?, instance.state().get("w")?];
        Ok(found.map(|tensor| tensor.values().unwrap()[0]))
    };
    gradients.iter().map(step).collect()
}

#[track_caller]
fn assert_column(steps: &[[f32; 3]], column: usize, expected: &[f32]) {
    let got: Vec<f32> = steps.iter().map(|step| step[column]).collect();
    let near = got.iter().zip(expected).all(|(a, b)| a == b || (a - b).abs() < 1e-5);
    assert!(near && got.len() == expected.len(), "{got:?}");
}

#[test]
fn the_rate_warms_up_and_then_follows_a_cosine() -> Result<()> {
    let steps = descend(Optimizer::sgd(2.0).warmup(2).cosine(6, 0.25), &[0.0; 8])?;
    assert_column(&steps, 0, &[1.0, 2.0, 2.0, 1.78033, 1.25, 0.71967, 0.5, 0.5]);
    Ok(())
}

#[test]
fn clipping_follows_a_fixed_norm_or_that_of_earlier_steps() -> Result<()> {
    assert_column(
        &descend(Optimizer::sgd(1.0).clip(Clip::Norm(2.0)), &[1.0, -50.0])?,
        2,
        &[-1.0, 1.0],
    );
    let steps = descend(Optimizer::sgd(1.0).clip(Clip::Auto), &[2.0, 2.0, 10.0, 10.0])?;
    assert_column(&steps, 1, &[f32::INFINITY, 2.0, 2.0, 6.0]);
    assert_column(&steps, 2, &[-2.0, -4.0, -6.0, -12.0]);
    Ok(())
}

#[test]
fn a_step_with_a_gradient_that_is_not_finite_is_as_if_it_never_was() -> Result<()> {
    for optimizer in [Optimizer::adamw(0.1), Optimizer::sgd(0.1).momentum(0.9)] {
        let optimizer = optimizer.clip(Clip::Auto).warmup(5);
        let clean = descend(optimizer.clone(), &[1.0, 3.0])?;
        assert_eq!(descend(optimizer, &[1.0, f32::NAN, f32::INFINITY, 3.0])?[3], clean[1]);
    }
    Ok(())
}

#[test]
fn a_graph_can_scale_the_rate_and_veto_a_step() -> Result<()> {
    let mut g = Graph::new();
    let (w, factor, one) =
        (g.state("w", DType::F32, [])?, g.input("factor", DType::F32, [])?, g.scalar(1.0));
    let is_large = g.less(one, factor)?;
    Optimizer::sgd(0.5).steer(&mut g, &[w], &[one], Some(factor), Some(is_large))?;
    let mut instance = cpu().compile(&g)?.instance()?;
    [3.0, 0.5].iter().try_for_each(|&factor| {
        instance.set_values("factor", &[factor]).and_then(|()| instance.step())
    })?;
    assert_eq!(instance.state().get("w")?, Tensor::scalar(-1.5));
    Ok(())
}

#[test]
fn updating_many_tensors_takes_memory_for_few() -> Result<()> {
    let mut g = Graph::new();
    let gradient = g.input("g", DType::F32, [1024, 1024])?;
    let weights = (0..20)
        .map(|i| g.state(&i.to_string(), DType::F32, [1024, 1024]))
        .collect::<Result<Vec<_>>>()?;
    Optimizer::sgd(0.1).momentum(0.9).apply(&mut g, &weights, &[gradient; 20])?;
    assert!(cpu().compile(&g)?.plan().arena_bytes() < 5 * 4 * 1024 * 1024);
    Ok(())
}

#[test]
fn an_extended_state_shares_its_base_and_keeps_its_own() -> Result<()> {
    let base = State::new(&cpu());
    base.insert("shared", &Tensor::scalar(1))?;
    let (first, second) = (base.extended()?, base.extended()?);
    first
        .set("shared", &Tensor::scalar(2))
        .and_then(|()| first.insert("own", &Tensor::scalar(3)))?;
    assert_eq!(
        (second.get("shared")?, first.names()),
        (Tensor::scalar(2), vec!["own".into(), "shared".into()])
    );
    assert_error(second.get("own"), "no state `own`");
    assert_error(first.extended(), "already extends");
    Ok(())
}

#[test]
fn initialisers_have_their_variance_and_depend_on_seed_and_stream() -> Result<()> {
    for (init, variance) in [
        (Init::Normal(2.0), 4.0),
        (Init::Uniform(3.0), 3.0),
        (Init::Xavier, 0.005),
        (Init::Kaiming, 0.02),
    ] {
        let tensor = init.tensor([300, 100], 1, 2)?;
        let values = tensor.values::<f32>()?;
        let (mean, square) =
            (values.iter().sum::<f32>() / 3e4, values.iter().map(|x| x * x).sum::<f32>() / 3e4);
        assert!(
            mean * mean < 1e-3 * variance && (square / variance - 1.0).abs() < 0.03,
            "{init:?}"
        );
        assert!(
            tensor != init.tensor([300, 100], 2, 2)? && tensor != init.tensor([300, 100], 1, 3)?
        );
    }
    assert_error(Init::Xavier.tensor([3], 0, 0), "needs a matrix");
    assert_error(Init::Normal(-1.0).tensor([3], 0, 0), "0 or more");
    Ok(())
}
