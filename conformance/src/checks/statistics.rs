//! What the quantile and the moving average are for, beyond their definitions.

use isobit_core::{DType, Graph, Result, Tensor};
use isobit_ops::Ops;
use isobit_ops::host::Random;
use isobit_ops::optim::Init;
use isobit_runtime::Device;

use super::training::{Problem, evaluate, expect_close, solve};
use super::{Miss, Verdict};
use crate::oracle::numbers;

const PROBLEMS: &[(&str, Problem)] = &[
    ("p99 of half-normal samples", p99),
    ("a histogram with one full bin", one_bin),
    ("moving averages", averages),
];

pub(crate) fn check(device: &Device, reference: &Device) -> Verdict<usize> {
    solve(PROBLEMS, device, reference)
}

fn p99(device: &Device) -> Verdict<Vec<Tensor>> {
    let mut results = Vec::new();
    for (stream, scale) in (0..).zip([1.0, 10.0, 100.0, 1000.0]) {
        let (samples, mut g) = (Init::Normal(scale).tensor([4096], 1, stream)?, Graph::new());
        let x = g.constant(samples.clone());
        let parts = [g.slice(x, 0, 0, 1000)?, g.slice(x, 0, 1000, 4096)?];
        let values = [g.quantile(&[x], 0.99)?, g.quantile(&parts, 0.99)?];
        let found = evaluate(device, g, &values)?;
        let mut sizes: Vec<f64> = numbers(&samples).iter().map(|x| x.abs()).collect();
        sizes.sort_by(f64::total_cmp);
        expect_close(&found[0], &[sizes[(99 * 4096usize).div_ceil(100) - 1]], sizes[4095] / 256.0)?;
        expect_close(&found[1], &numbers(&found[0]), 0.0)?;
        results.extend(found);
    }
    Ok(results)
}

fn one_bin(device: &Device) -> Verdict<Vec<Tensor>> {
    const COUNT: usize = 70_001;
    let mut g = Graph::new();
    let (x, limit) = (g.full(&[COUNT], -3.0)?, g.scalar(3.0));
    let values = [g.histogram(x, limit)?, g.quantile(&[x], 0.5)?];
    let found = evaluate(device, g, &values)?;
    expect_close(&found[0], &[&[0.0; 255][..], &[COUNT as f64]].concat(), 0.0)?;
    expect_close(&found[1], &[3.0], 0.0).map(|()| found)
}

/// Five slots see a steady signal, noise, a jump, zeros after one sample, and a jump with a reset.
fn averages(device: &Device) -> Verdict<Vec<Tensor>> {
    const JUMP: usize = 100;
    let mut g = Graph::new();
    let (slots, x) = (g.state("slots", DType::F32, [4, 5])?, g.input("x", DType::F32, [5])?);
    let reset = g.input("reset", DType::Bool, [5])?;
    let [next, mean, gain] = g.moving_average(slots, x, Some(reset))?;
    g.assign(slots, next)
        .and_then(|()| g.output("mean", mean))
        .and_then(|()| g.output("gain", gain))?;
    let (mut instance, mut random) = (device.compile(&g)?.instance()?, Random::new(1, 0));
    let mut observe = |step: usize| -> Result<_> {
        let level = if step < JUMP { 1.0 } else { 100.0 };
        instance.set_values(
            "x",
            &[7.0, 10.0 + random.uniform(), level, if step == 0 { 3.0 } else { 0.0 }, level],
        )?;
        instance.set_values("reset", &[false, false, false, false, step == JUMP])?;
        instance.step().and_then(|()| instance.outputs())
    };
    let history = (0..JUMP + 200).map(&mut observe).collect::<Result<Vec<_>>>()?;
    let [means, gains] =
        [0, 1].map(|output| history.iter().map(|step| numbers(&step[output])).collect::<Vec<_>>());
    let noise_gain = gains[JUMP..].iter().map(|gains| gains[1]).sum::<f64>() / 200.0;
    let claims = [
        ("a steady signal stays put", means.iter().all(|means| means[0] == 7.0)),
        (
            "the first sample sets the mean, and zeros leave it",
            means.iter().all(|means| means[3] == 3.0),
        ),
        (
            "a jump from 1 to 100 passes 50 within 200 steps",
            means[JUMP - 1][2] == 1.0 && means[JUMP + 199][2] > 50.0,
        ),
        (
            "the gain is lower on noise than after a jump",
            gains[JUMP..JUMP + 5].iter().all(|gains| gains[2] > 2.0 * noise_gain),
        ),
        ("a reset slot starts again", means[JUMP][4] == 100.0 && means[JUMP][2] < 100.0),
    ];
    match claims.into_iter().find(|&(_, holds)| !holds) {
        Some((claim, _)) => Err(Miss::Failed("", format!("it is not true that {claim}"))),
        None => Ok(history.concat()),
    }
}
