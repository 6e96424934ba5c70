//! The committed hashes that pin version 1 of the contract. `docs/contract.md` gives the file's format.

use isobit_core::{Attrs, DType, Error, Hash, Result, Tensor, TensorType};
use isobit_ops::host::Random;
use isobit_runtime::Device;

use super::{Miss, Verdict};

const VECTORS: &str = include_str!("../../contract-v1.txt");

/// Each vector's call and hash.
fn vectors() -> impl Iterator<Item = (&'static str, &'static str)> {
    let lines = VECTORS.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.map(|line| line.split_once(" -> ").unwrap_or((line, "")))
}

pub(crate) fn check(device: &Device) -> Verdict<usize> {
    for (call, pinned) in vectors() {
        let hash = run(device, call)?.to_string();
        if hash != pinned {
            return Err(Miss::Failed("hash", format!("`{call}` gives {hash}, not {pinned}")));
        }
    }
    Ok(vectors().count())
}

fn run(device: &Device, call: &str) -> Result<Hash> {
    let mut words = call.split(' ');
    let (op, mut attrs, mut inputs) = (words.next().unwrap_or_default(), Attrs::new(), Vec::new());
    for word in words {
        match word.split_once('=') {
            Some((name, value)) => attrs = attrs.with(name, value),
            None => inputs.push(
                input(word, inputs.len() as u32)
                    .ok_or_else(|| Error::invalid(format!("bad input `{word}`")))?,
            ),
        }
    }
    Ok(Hash::of_all(device.eval(op, &inputs, &attrs)?.iter().map(Tensor::hash)))
}

/// `TYPE[SHAPE]:FILL`.
fn input(word: &str, stream: u32) -> Option<Tensor> {
    let (dtype, rest) = word.split_once('[')?;
    let (shape, fill) = rest.split_once("]:")?;
    let shape: Vec<usize> =
        shape.split_terminator(',').map(|size| size.parse().ok()).collect::<Option<_>>()?;
    let (ty, mut random) =
        (TensorType::new(dtype.parse().ok()?, shape).ok()?, Random::new(1, stream));
    let elements = 0..ty.len();
    if fill == "bits" {
        let size = ty.dtype().size();
        let mask = if ty.dtype() == DType::Bool { 1 } else { u32::MAX };
        let bytes: Vec<u8> = elements
            .flat_map(|_| (random.word() & mask).to_le_bytes().into_iter().take(size))
            .collect();
        Tensor::from_bytes(ty, &bytes).ok()
    } else if let Some(list) = fill.strip_prefix('(') {
        let listed: Vec<f64> = list
            .strip_suffix(')')?
            .split(',')
            .map(|value| value.parse().ok())
            .collect::<Option<_>>()?;
        numbers(&ty, elements.map(|i| listed[i % listed.len()]))
    } else if let Some((low, high)) = fill.split_once("..") {
        let (low, high): (i32, i32) = (low.parse().ok()?, high.parse().ok()?);
        numbers(
            &ty,
            elements.map(|_| f64::from(low) + random.below((high - low + 1) as usize) as f64),
        )
    } else {
        let scale =
            f32::from_bits(((127 + fill.strip_prefix("2^")?.parse::<i32>().ok()?) as u32) << 23);
        Tensor::new(ty.shape(), &elements.map(|_| random.uniform() * scale).collect::<Vec<_>>())
            .ok()?
            .to_dtype(ty.dtype())
            .ok()
    }
}

fn numbers(ty: &TensorType, values: impl Iterator<Item = f64>) -> Option<Tensor> {
    match ty.dtype() {
        DType::I32 => Tensor::new(ty.shape(), &values.map(|x| x as i32).collect::<Vec<_>>()).ok(),
        dtype => Tensor::new(ty.shape(), &values.map(|x| x as f32).collect::<Vec<_>>())
            .ok()?
            .to_dtype(dtype)
            .ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_op_is_pinned() {
        for op in isobit_core::Registry::linked().unwrap().ops() {
            let reference = Device::open(crate::REFERENCE).unwrap();
            let (call, hash) = vectors()
                .find(|(call, _)| call.split(' ').next() == Some(op.name()))
                .unwrap_or_else(|| panic!("{op:?} has no vector"));
            assert_eq!(run(&reference, call).unwrap().to_string(), hash, "{call}");
        }
    }
}
