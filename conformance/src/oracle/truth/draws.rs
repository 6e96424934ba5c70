//! Random bits and sampling, from their definitions.

use isobit_core::Attrs;

use super::descending;

/// Word number `index` of Philox4x32-10 for the key `[seed low, seed high, stream, position]`.
pub(super) fn word(key: &[f64], index: usize) -> u32 {
    let [low, high, stream, position] = [0, 1, 2, 3].map(|i| u64::from(key[i] as i32 as u32));
    let mut x = [index as u64 / 4, 0, position, stream];
    for round in 0..10 {
        let (a, b) = (x[0] * 0xd251_1f53, x[2] * 0xcd9e_8d57);
        let (k0, k1) = (low + round * 0x9e37_79b9, high + round * 0xbb67_ae85);
        x = [b >> 32 ^ x[1] ^ k0, b, a >> 32 ^ x[3] ^ k1, a].map(|word| word % (1 << 32));
    }
    x[index % 4] as u32
}

/// The token that inverts the distribution function, unless rounding in f32 could pick another.
pub(super) fn sample(logits: &[f64], key: &[f64], attrs: &Attrs) -> Option<usize> {
    let setting = |name| attrs.get::<f32>(name).ok().map(f64::from);
    let (temperature, top_p, top_k) =
        (setting("temperature")?, setting("top_p")?, attrs.get::<usize>("top_k").ok()?);
    let best = descending(logits)[0];
    let top = logits[best];
    let epsilon = f64::from(f32::EPSILON);
    if temperature == 0.0 || !top.is_finite() {
        return Some(best);
    }
    let scaled = |token: usize| (logits[token] - top) / temperature;
    // The contract ranks the scaled values, among which the two zeros tie unless they are the largest.
    let mut order = descending(&(0..logits.len()).map(scaled).collect::<Vec<_>>());
    let weighs = |token: usize| scaled(token) > -32.0;
    let k = if top_k == 0 { logits.len() } else { top_k.min(logits.len()) };
    if k == logits.len() && top_p == 1.0 {
        order.sort_unstable();
    } else if order.windows(2).take(k).any(|pair| {
        // Logits that round to one scaled value tie, and change places.
        let slack = 4.0 * epsilon * -scaled(pair[1]) + f64::from(f32::MIN_POSITIVE);
        weighs(pair[1])
            && logits[pair[0]] != logits[pair[1]]
            && scaled(pair[0]) - scaled(pair[1]) <= slack
    }) {
        return None;
    }

    let mut running = vec![0.0];
    order[..k]
        .iter()
        .for_each(|&token| running.push(running[running.len() - 1] + scaled(token).exp()));
    // A rounding for each term of the sum, and for each unit of an exponent that matters.
    let margin = running[k] * epsilon * (k + 64) as f64;
    let crossing = |level: f64| {
        let clear = running[1..k].iter().all(|sum| (sum - level).abs() > margin);
        clear.then(|| running[1..k].iter().filter(|&&sum| sum < level).count())
    };
    let kept = if top_p < 1.0 { crossing(top_p * running[k])? + 1 } else { k };
    Some(order[crossing(f64::from(word(key, 0)) / 4_294_967_296.0 * running[kept])?])
}
