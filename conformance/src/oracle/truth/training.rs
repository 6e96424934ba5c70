//! Losses, statistics, and the ops of gradients and updates.

use isobit_core::{Attrs, DType};

use super::{Array, max, reduce_lines};

const FLOOR: f64 = 1e-8f32 as f64;

/// Output number `which`, whole.
pub(super) fn output(
    op: &str,
    x: &[Array],
    attrs: &Attrs,
    from: DType,
    which: usize,
) -> Option<Vec<f64>> {
    let setting = |name, default: f32| f64::from(attrs.get(name).unwrap_or(default));
    let row = x[0].shape.last().copied().unwrap_or(1);
    let rows = |x: &Array| {
        (0..x.shape.iter().rev().skip(1).product()).map(move |i: usize| i * row..(i + 1) * row)
    };
    Some(match op {
        "stop_gradient" => x[0].values.clone(),
        "mean" => reduce_lines(&x[0], attrs, |line| mean(line.iter().copied())),
        "mean_abs" => reduce_lines(&x[0], attrs, |line| mean(line.iter().map(|x| x.abs()))),
        "rms" => reduce_lines(&x[0], attrs, |line| mean(line.iter().map(|x| x * x)).sqrt()),
        "entropy" => reduce_lines(&x[0], attrs, entropy),
        "mul_sum" => {
            rows(&x[0]).map(|row| dot(&x[0].values[row.clone()], &x[1].values[row])).collect()
        }
        "mse_loss" => {
            vec![mean(x[0].values.iter().zip(&x[1].values).map(|(a, b)| (a - b).powi(2)))]
        }
        "log_prob" | "cross_entropy" => {
            let chosen = rows(&x[0]).zip(&x[1].values).map(|(range, target)| {
                let (line, class) = (&x[0].values[range], target.rem_euclid(row as f64) as usize);
                let top = max(line);
                line[class] - top - line.iter().map(|x| (x - top).exp()).sum::<f64>().ln()
            });
            if op == "log_prob" { chosen.collect() } else { vec![-mean(chosen)] }
        }
        "scatter_add" => {
            let (mut table, width) =
                (x[0].values.clone(), x[0].shape[1..].iter().product::<usize>());
            for (i, value) in x[2].values.iter().enumerate() {
                table[x[1].values[i / width].rem_euclid(x[0].shape[0] as f64) as usize * width
                    + i % width] += value;
            }
            table
                .into_iter()
                .map(|sum| if from == DType::I32 { f64::from(sum as i64 as i32) } else { sum })
                .collect()
        }
        "add_products" => {
            let (m, terms) = (x[0].shape[0], x[1].shape[0] * x[1].shape[1]);
            let products = |i: usize| {
                (0..terms)
                    .map(move |k| x[1].values[k * m + i / row] * x[2].values[k * row + i % row])
            };
            x[0].values
                .iter()
                .enumerate()
                .map(|(i, total)| total + products(i).sum::<f64>())
                .collect()
        }
        "adamw" if x[5].values[0] == 0.0 => x[which].values.clone(),
        "adamw" => {
            let (beta1, beta2, [scale, keep, rate, root]) =
                (setting("beta1", 0.9), setting("beta2", 0.999), x[4].values.as_chunks().0[0]);
            let element = |i: usize| {
                let [w, m, v, gradient] = [0, 1, 2, 3].map(|input| x[input].values[i]);
                // As a step from the old value, which is also PyTorch's form, an infinite moment becomes NaN.
                let m = m + (1.0 - beta1) * (gradient * scale - m);
                let v = beta2 * v + (1.0 - beta2) * (gradient * scale).powi(2);
                [w * keep - rate * m / (v.sqrt() / root + setting("eps", 1e-8)), m, v][which]
            };
            (0..x[0].values.len()).map(element).collect()
        }
        "histogram" => {
            let bins: Vec<usize> =
                x[0].values.iter().map(|&value| bin(value, x[1].values[0])).collect();
            (0..256)
                .map(|wanted| bins.iter().filter(|&&bin| bin == wanted).count() as f64)
                .collect()
        }
        "quantile" => {
            let mut sizes: Vec<f64> = x.iter().flat_map(|x| &x.values).map(|x| x.abs()).collect();
            sizes.sort_by(f64::total_cmp);
            let (limit, rank) = (
                max(&sizes),
                (setting("q", 0.99) * sizes.len() as f64 * (1.0 - 1e-7)).ceil() as usize,
            );
            vec![f64::from(
                (limit * (bin(sizes[rank.max(1) - 1], limit) + 1) as f64 / 256.0) as f32,
            )]
        }
        "alignment" => {
            let total = |other: usize| {
                x.chunks(2).map(|pair| dot(&pair[0].values, &pair[other].values)).sum::<f64>()
            };
            vec![total(1).abs() / max(&[total(0), FLOOR])]
        }
        "l1_rate" => vec![l1_rate(x)],
        "moving_average" => {
            let slots = x[1].values.len();
            let next = |slot: usize| {
                let is_reset =
                    x.get(2).is_some_and(|reset| reset.values[slot % reset.values.len()] == 1.0);
                let held = [0, 1, 2, 3]
                    .map(|part| if is_reset { 0.0 } else { x[0].values[part * slots + slot] });
                observe(held, x[1].values[slot])
            };
            let parts: &[usize] = [&[0, 1, 2, 3][..], &[0], &[4]][which];
            parts.iter().flat_map(|&part| (0..slots).map(move |slot| next(slot)[part])).collect()
        }
        _ => return None,
    })
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    values.sum::<f64>() / count
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn entropy(p: &[f64]) -> f64 {
    p.iter().map(|&p| if p == 0.0 { 0.0 } else { -p * p.ln() }).sum()
}

/// A value on a bin's edge falls where its quotient rounds to in f32.
fn bin(value: f64, limit: f64) -> usize {
    ((f64::from((value / limit) as f32).abs() * 256.0) as usize).min(255)
}

fn l1_rate(x: &[Array]) -> f64 {
    let size = |which: usize| {
        let all: Vec<f64> =
            x.chunks(2).flat_map(|pair| &pair[which].values).map(|x| x.abs()).collect();
        mean(all.into_iter())
    };
    let mut norms = Vec::new();
    for gradient in x.iter().skip(1).step_by(2) {
        let columns = gradient.shape.last().copied().unwrap_or(1);
        let squares =
            |column: usize| gradient.values.iter().skip(column).step_by(columns).map(|x| x * x);
        norms.extend((0..columns).map(|column| squares(column).sum::<f64>().sqrt()));
    }
    let total = max(&[norms.iter().sum(), FLOOR]);
    let fractions: Vec<f64> = norms.iter().map(|norm| norm / total).collect();
    size(1) / max(&[size(0), FLOOR])
        * (1.0 - entropy(&fractions) / (norms.len() as f64).ln().max(FLOOR))
}

/// The next mean, V, D and last sample, and the gain.
fn observe([mean, v, d, last]: [f64; 4], x: f64) -> [f64; 5] {
    if x == 0.0 || !x.is_finite() {
        return [mean, v, d, last, 0.0];
    } else if last == 0.0 {
        return [x, 0.0, 0.0, x, 1.0];
    }
    let (v, d) = (v + ((x - mean).powi(2) - v) / 16.0, d + ((x - last).powi(2) / 2.0 - d) / 16.0);
    let gain = max(&[if d < v { 1.0 - d / v } else { 0.0 }, 1.0 / 64.0]);
    [mean + gain * (x - mean), v, d, x, gain]
}
