//! Small training problems with answers known in advance. Each must also give the reference's bits.

use isobit_core::{DType, Graph, Result, Tensor, Value};
use isobit_ops::optim::{Clip, Init, Optimizer};
use isobit_ops::{Ops, expression};
use isobit_runtime::{Device, Instance};

use super::gradients::{differences, expect_near};
use super::pinned::{self, Vector};
use super::{Miss, Verdict, expect_bits};
use crate::oracle::numbers;

/// Gives what it computed.
pub(super) type Problem = fn(&Device) -> Verdict<Vec<Tensor>>;

const PROBLEMS: &[(&str, Problem)] = &[
    ("a 2-2-1 ReLU network", relu_network),
    ("gradients that others got wrong", known_gradients),
    ("a linear map by SGD", |device| linear_map(device, &Optimizer::sgd(0.1))),
    ("a linear map by AdamW", |device| {
        linear_map(device, &Optimizer::adamw(0.05).weight_decay(0.0))
    }),
    ("AdamW's first step", first_step),
    ("AdamW's decay", decay),
];

pub(crate) fn check(device: &Device, reference: &Device) -> Verdict<usize> {
    let mut count = solve(PROBLEMS, device, reference)?;
    for vector in pinned::vectors(Some("update")) {
        let vector = vector?;
        vector.expect(&pinned_update(device, &vector)?)?;
        count += 1;
    }
    Ok(count)
}

pub(super) fn solve(
    problems: &[(&'static str, Problem)],
    device: &Device,
    reference: &Device,
) -> Verdict<usize> {
    for &(name, problem) in problems {
        let named = |miss| {
            if let Miss::Failed(_, detail) = miss { Miss::Failed(name, detail) } else { miss }
        };
        expect_bits(name, &problem(device).map_err(named)?, &problem(reference).map_err(named)?)?;
    }
    Ok(problems.len())
}

pub(super) fn expect_close(got: &Tensor, expected: &[f64], within: f64) -> Verdict {
    let got = numbers(got);
    let holds = got.len() == expected.len()
        && got.iter().zip(expected).all(|(a, b)| (a - b).abs() <= within);
    holds.then_some(()).ok_or_else(|| {
        Miss::Failed("", format!("{got:?} is not within {within:e} of {expected:?}"))
    })
}

pub(super) fn evaluate(device: &Device, mut g: Graph, values: &[Value]) -> Result<Vec<Tensor>> {
    values.iter().enumerate().try_for_each(|(i, &value)| g.output(&i.to_string(), value))?;
    device.compile(&g)?.run(&[])
}

fn relu_network(device: &Device) -> Verdict<Vec<Tensor>> {
    // Each hidden unit is on for some of these inputs and off for others.
    let (inputs, targets) =
        ([0.5, -1.0, 1.5, 0.25, -0.75, 2.0, -1.0, -0.5], [1.0, -0.5, 0.25, 2.0]);
    let parameters = [
        Tensor::new([2, 2], &[0.8, -0.3, -0.4, 0.9])?,
        Tensor::new([2], &[0.1, 0.2])?,
        Tensor::new([1, 2], &[1.25, -0.7])?,
        Tensor::new([1], &[0.05])?,
    ];
    let mut g = Graph::new();
    let (x, y) =
        (g.constant(Tensor::new([4, 2], &inputs)?), g.constant(Tensor::new([4, 1], &targets)?));
    let [w1, b1, w2, b2] = parameters.clone().map(|parameter| g.constant(parameter));
    let hidden = g.linear(x, w1)?;
    let hidden = expression!(g, relu(add(hidden, b1)));
    let output = g.linear(hidden, w2)?;
    let loss = expression!(g, mse_loss(add(output, b2), y));
    let gradients = g.gradients(loss, &[w1, b1, w2, b2])?;
    let gradients = evaluate(device, g, &gradients)?;

    let loss = |p: &[Vec<f64>]| {
        let error = |(x, &y): (&[f32], &f32)| {
            let unit = |j: usize| {
                p[0][2 * j] * f64::from(x[0]) + p[0][2 * j + 1] * f64::from(x[1]) + p[1][j]
            };
            p[2][0] * unit(0).max(0.0) + p[2][1] * unit(1).max(0.0) + p[3][0] - f64::from(y)
        };
        inputs.chunks(2).zip(&targets).map(error).map(|error| error * error / 4.0).sum()
    };
    let mut values = parameters.each_ref().map(numbers);
    for (which, gradient) in gradients.iter().enumerate() {
        expect_near(&numbers(gradient), &differences(&mut values, which, loss))
            .map_err(|detail| Miss::Failed("", format!("parameter {which}: {detail}")))?;
    }
    Ok(gradients)
}

fn known_gradients(device: &Device) -> Verdict<Vec<Tensor>> {
    let mut g = Graph::new();
    let mut vector =
        |values: &[f32]| Tensor::new([values.len()], values).map(|tensor| g.constant(tensor));
    let (x, ones, first) = (vector(&[3.0, 4.0])?, vector(&[1.0, 1.0])?, vector(&[1.0, 0.0])?);
    let (table, upstream, far) =
        (vector(&[7.0, 8.0, 9.0])?, vector(&[2.0, 3.0])?, vector(&[-100.0, 100.0])?);
    let (ids, normed) = (g.constant(Tensor::new([2], &[1, 1])?), g.rms_norm(x, ones, 0.0)?);
    let loss = expression!(g, add(mul_sum(normed, first), mul_sum(gather(table, ids), upstream)));
    let loss = expression!(g, add(loss, sum(sigmoid(far))));
    let gradients = g.gradients(loss, &[x, table, far])?;
    let gradients = evaluate(device, g, &gradients)?;
    expect_close(&gradients[0], &[0.181019, -0.135765], 5e-7)?;
    expect_close(&gradients[1], &[0.0, 5.0, 0.0], 0.0)?;
    expect_close(&gradients[2], &[0.0, 0.0], 1e-40).map(|()| gradients)
}

fn linear_map(device: &Device, optimizer: &Optimizer) -> Verdict<Vec<Tensor>> {
    let points: Vec<[f32; 2]> =
        (0..8).map(|k| [k as f32 / 4.0, (3 * k % 8) as f32 / 8.0]).collect();
    let images: Vec<[f32; 2]> =
        points.iter().map(|[a, b]| [1.5 * a - 0.5 * b - 0.5, 0.25 * a + b + 0.75]).collect();
    let mut g = Graph::new();
    let x = g.constant(Tensor::new([8, 2], points.as_flattened())?);
    let y = g.constant(Tensor::new([8, 2], images.as_flattened())?);
    let (w, b) = (g.state("w", DType::F32, [2, 2])?, g.state("b", DType::F32, [2])?);
    let product = g.linear(x, w)?;
    let loss = expression!(g, mse_loss(add(product, b), y));
    optimizer.minimize(&mut g, loss, &[w, b])?;
    g.output("loss", loss)?;
    let mut instance = device.compile(&g)?.instance()?;
    (0..400).try_for_each(|_| instance.step())?;
    let mut results = all_state(&instance)?;
    expect_close(&instance.state().get("w")?, &[1.5, -0.5, 0.25, 1.0], 1.0 / 16.0)?;
    expect_close(&instance.state().get("b")?, &[-0.5, 0.75], 1.0 / 16.0)?;
    // The next step's loss is that of these weights.
    instance.step()?;
    results.push(instance.get("loss")?);
    expect_close(&instance.get("loss")?, &[0.0], 0.001).map(|()| results)
}

fn all_state(instance: &Instance) -> Result<Vec<Tensor>> {
    instance.state().names().iter().map(|name| instance.state().get(name)).collect()
}

/// Updates weights called `0`, `1` and so on. Each is followed by its gradients, with a first axis of steps.
fn update(device: &Device, optimizer: &Optimizer, pairs: &[Tensor]) -> Result<Instance> {
    let (mut g, mut weights, mut gradients) = (Graph::new(), Vec::new(), Vec::new());
    let step = g.input("step", DType::I32, [])?;
    for (i, pair) in pairs.chunks(2).enumerate() {
        weights.push(g.state(&i.to_string(), DType::F32, pair[0].shape())?);
        let all = g.constant(pair[1].clone());
        gradients.push(g.gather(all, step)?);
    }
    optimizer.apply(&mut g, &weights, &gradients)?;
    let mut instance = device.compile(&g)?.instance()?;
    pairs
        .chunks(2)
        .enumerate()
        .try_for_each(|(i, pair)| instance.state().set(&i.to_string(), &pair[0]))?;
    for step in 0..pairs[1].shape()[0] as i32 {
        instance.set_values("step", &[step]).and_then(|()| instance.step())?;
    }
    Ok(instance)
}

fn first_step(device: &Device) -> Verdict<Vec<Tensor>> {
    let pair = [
        Tensor::new([4], &[1.0, -2.0, 0.5, 0.0])?,
        Tensor::new([1, 4], &[3.0, -0.02, 500.0, -1.0])?,
    ];
    let moved =
        update(device, &Optimizer::adamw(0.1).weight_decay(0.0), &pair)?.state().get("0")?;
    expect_close(&moved, &[0.9, -1.9, 0.4, 0.1], 1e-6)?;
    // Where eps goes, and whether decay is decoupled, both show when the gradient is as small as eps.
    let pair = [Tensor::new([1], &[1.0])?, Tensor::new([1, 1], &[1e-8])?];
    let tiny = update(device, &Optimizer::adamw(0.1).weight_decay(0.1), &pair)?.state().get("0")?;
    expect_close(&tiny, &[0.94], 1e-6).map(|()| vec![moved, tiny])
}

fn decay(device: &Device) -> Verdict<Vec<Tensor>> {
    let pair = [Tensor::new([2], &[1.0, -2.0])?, Init::Constant(0.0).tensor([20, 2], 0, 0)?];
    let instance = update(device, &Optimizer::adamw(0.1).weight_decay(0.25), &pair)?;
    let left: f64 = [1.0 - 0.1 * 0.25; 20].iter().product();
    expect_close(&instance.state().get("0")?, &[left, -2.0 * left], 2e-6)?;
    expect_close(&instance.state().get("optimizer.m.0")?, &[0.0; 2], 0.0)?;
    expect_close(&instance.state().get("optimizer.v.0")?, &[0.0; 2], 0.0)?;
    Ok(all_state(&instance)?)
}

fn pinned_update(device: &Device, vector: &Vector) -> Result<Vec<Tensor>> {
    let text = |name| vector.attrs.get::<&str>(name).ok();
    let number = |name| text(name).and_then(|text| text.parse::<f32>().ok());
    let mut optimizer =
        if vector.op == "sgd" { Optimizer::sgd(0.0) } else { Optimizer::adamw(0.0) };
    for (name, _) in vector.attrs.iter() {
        let value = number(name).unwrap_or(f32::NAN);
        optimizer = match name {
            "rate" => optimizer.rate(value),
            "decay" => optimizer.weight_decay(value),
            "momentum" => optimizer.momentum(value),
            "beta1" => optimizer.betas(value, number("beta2").unwrap_or(f32::NAN)),
            "warmup" => optimizer.warmup(value as u32),
            "end" => optimizer.cosine(value as u32, number("left").unwrap_or(f32::NAN)),
            "clip" => optimizer.clip(if text("clip") == Some("auto") {
                Clip::Auto
            } else {
                Clip::Norm(value)
            }),
            _ => optimizer,
        };
    }
    all_state(&update(device, &optimizer, &vector.inputs)?)
}
