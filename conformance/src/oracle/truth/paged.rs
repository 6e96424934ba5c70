//! KV caches in pages, one output at a time.

use isobit_core::Attrs;

use super::{Array, max};

pub(super) fn write(x: &[Array], index: &[usize]) -> f64 {
    let slot = (index[1] * x[0].shape[2] + index[2]) as f64;
    match x[2].values.iter().rposition(|&own| own == slot) {
        Some(row) => x[1].at(&[row, index[0], index[3]]),
        None => x[0].at(index),
    }
}

pub(super) fn attention(x: &[Array], attrs: &Attrs, index: &[usize]) -> f64 {
    let [q, keys, values, visible, tables] = [0, 1, 2, 3, 4].map(|input| &x[input]);
    let [row, head, column] = [0, 1, 2].map(|axis| index[axis]);
    let table = row * tables.shape[0] / q.shape[0];
    let kv_head = head * keys.shape[0] / q.shape[1];
    let page_len = keys.shape[2];
    let place = |key: usize| {
        [kv_head, tables.at(&[table, key / page_len]) as usize, key % page_len, column]
    };
    let scale = attrs.get("scale").unwrap_or((q.shape[2] as f64).sqrt().recip() as f32);
    let query = q.line(index, 2);
    let score = |key| {
        let product: f64 = query.iter().zip(keys.line(&place(key), 3)).map(|(q, k)| q * k).sum();
        product * f64::from(scale)
    };
    let scores: Vec<f64> = (0..visible.values[row] as usize).map(score).collect();
    let top = max(&scores);
    let weights: Vec<f64> = scores.iter().map(|score| (score - top).exp()).collect();
    let total: f64 = weights.iter().sum();
    weights.iter().enumerate().map(|(key, weight)| weight / total * values.at(&place(key))).sum()
}
