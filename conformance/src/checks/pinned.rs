//! The committed hashes that pin version 1 of the contract. `docs/contract.md` gives the file's format.

use isobit_core::{Attrs, DType, Error, Hash, Result, Storage, Tensor, TensorType};
use isobit_ops::host::Random;
use isobit_runtime::Device;

use super::{Miss, Verdict};

const VECTORS: &str = include_str!("../../contract-v1.txt");

/// The words that mark a line as something other than an op's outputs.
const KINDS: [&str; 3] = ["gradient", "edge", "update"];

/// One line of the file.
pub(super) struct Vector {
    pub(super) call: &'static str,
    pub(super) op: &'static str,
    /// As text.
    pub(super) attrs: Attrs,
    pub(super) inputs: Vec<Tensor>,
    hash: &'static str,
}

impl Vector {
    pub(super) fn expect(&self, results: &[Tensor]) -> Verdict {
        let (hash, Self { call, hash: pinned, .. }) =
            (Hash::of_all(results.iter().map(Tensor::hash)), self);
        let wrong = || Miss::Failed("hash", format!("`{call}` gives {hash}, not {pinned}"));
        (hash.to_string() == *pinned).then_some(()).ok_or_else(wrong)
    }
}

/// The lines of one of [`KINDS`], or of none.
pub(super) fn vectors(kind: Option<&str>) -> impl Iterator<Item = Result<Vector>> {
    let lines = VECTORS.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    let lines = lines
        .filter(move |line| line.split(' ').next().filter(|word| KINDS.contains(word)) == kind);
    lines.map(move |line| {
        let (call, hash) = line.split_once(" -> ").unwrap_or((line, ""));
        let mut words = call.split(' ').skip(kind.is_some().into());
        let (op, mut attrs, mut inputs) =
            (words.next().unwrap_or_default(), Attrs::new(), Vec::new());
        for word in words {
            match word.split_once('=') {
                Some((name, value)) => attrs = attrs.with(name, value),
                None => inputs.push(
                    input(word, inputs.len() as u32)
                        .ok_or_else(|| Error::invalid(format!("bad input `{word}`")))?,
                ),
            }
        }
        Ok(Vector { call, op, attrs, inputs, hash })
    })
}

pub(crate) fn check(device: &Device) -> Verdict<usize> {
    vectors(None).try_fold(0, |count, vector| {
        let vector = vector?;
        vector.expect(&device.eval(vector.op, &vector.inputs, &vector.attrs)?).map(|()| count + 1)
    })
}

/// The uniform values of a stream, times `scale`.
pub(super) fn uniform(shape: &[usize], scale: f32, stream: u32) -> Result<Tensor> {
    isobit_ops::optim::Init::Uniform(scale).tensor(shape, 1, stream)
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
        let size = if ty.dtype().is_block() { 1 } else { ty.dtype().size() };
        let mask = if ty.dtype() == DType::Bool { 1 } else { u32::MAX };
        let bytes: Vec<u8> = (0..ty.byte_len() / size)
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
        uniform(ty.shape(), scale, stream).ok()?.to_dtype(ty.dtype()).ok()
    }
}

fn numbers(ty: &TensorType, values: impl Iterator<Item = f64>) -> Option<Tensor> {
    let tensor = match ty.dtype().storage() {
        Storage::I32 => Tensor::new(ty.shape(), &values.map(|x| x as i32).collect::<Vec<_>>()),
        Storage::Bool => Tensor::new(ty.shape(), &values.map(|x| x != 0.0).collect::<Vec<_>>()),
        Storage::F32 | Storage::F16 | Storage::BF16 | Storage::Block(_) => {
            Tensor::new(ty.shape(), &values.map(|x| x as f32).collect::<Vec<_>>())
        }
    };
    tensor.ok()?.to_dtype(ty.dtype()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Ops that give no float, or that only make sense outside a loss.
    #[rustfmt::skip]
    const WITHOUT_GRADIENT: &[&str] = &[
        "argmax", "bitcast", "bitwise_and", "bitwise_or", "bitwise_xor", "cumsum", "equal", "greater", "greater_equal",
        "histogram", "less", "less_equal", "mul_high", "not_equal", "random_bits", "sample", "shift_left",
        "shift_right", "shift_right_logical", "quantile", "adamw", "moving_average", "linear_int8",
        "argmax_pool", "div_int", "paged_attention", "paged_write", "paged_rope_write", "linears", "linear_chain",
        "linear_transpose",
    ];

    #[test]
    fn every_op_and_every_gradient_is_pinned() {
        let ops = |kind| vectors(kind).map(|vector| vector.unwrap().op).collect::<Vec<_>>();
        let (plain, gradients) = (ops(None), [ops(Some("gradient")), ops(Some("edge"))].concat());
        for op in isobit_core::Registry::linked().unwrap().ops().map(|op| op.name()) {
            assert!(plain.contains(&op), "{op} has no vector");
            assert!(gradients.contains(&op) != WITHOUT_GRADIENT.contains(&op), "{op}'s gradient");
        }
    }
}
