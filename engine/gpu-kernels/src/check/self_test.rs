//! The self-test: a few real kernels run on the device, and must give the hashes of the reference backend's results.

use isobit_core::{Attrs, DType, Driver, Error, ErrorKind, Kernel, Reason, Result, Site, Tensor};
use isobit_ops::host::Random;

use super::{build_call, run_launch};
use crate::{GpuKernel, Target};

/// A scale that makes results subnormal, which guarded arithmetic must notice.
const SUBNORMAL: f32 = 1e-39;

struct SelfTestCase {
    op: &'static str,
    inputs: Vec<Tensor>,
    attrs: Attrs,
    /// The first 16 hexadecimal digits of the output's hash.
    hash_prefix: &'static str,
}

/// The cases use shaders that a bf16 model runs too, so the time spent compiling them is not wasted.
fn cases() -> Result<Vec<SelfTestCase>> {
    let mut random = Random::new(1, 0);
    // Uniform values in [-3, 3), except that the last row has a scale of its own.
    let mut floats = |shape: &[usize], last_row_scale: f32| {
        let len: usize = shape.iter().product();
        let last_row_start = len - shape[shape.len() - 1];
        let value = |i| random.uniform() * if i < last_row_start { 3.0 } else { last_row_scale };
        Tensor::new(shape, &(0..len).map(value).collect::<Vec<_>>())
    };
    let weights = floats(&[20, 264], 1.0)?.to_dtype(DType::BF16)?;
    let q = floats(&[2, 2, 8], 1.0)?;
    let k = floats(&[1, 140, 8], 1.0)?;
    let v = floats(&[1, 140, 8], SUBNORMAL)?;
    let visible_keys = Tensor::new([2], &[77, 140])?;
    Ok(vec![
        // Two rows take the GEMV, and 65 the tiled one on a target that tiles.
        SelfTestCase {
            op: "matmul",
            inputs: vec![floats(&[2, 264], SUBNORMAL)?, weights.clone()],
            attrs: Attrs::new().with("transpose_b", true),
            hash_prefix: "4e362c39b92adcb5",
        },
        SelfTestCase {
            op: "matmul",
            inputs: vec![floats(&[65, 264], SUBNORMAL)?, weights],
            attrs: Attrs::new().with("transpose_b", true),
            hash_prefix: "e1890019f70bfcf9",
        },
        SelfTestCase {
            op: "attention",
            inputs: vec![q, k, v, visible_keys],
            attrs: Attrs::new().with("scale", 0.35),
            hash_prefix: "3abdc9d6cd89170b",
        },
        SelfTestCase {
            op: "rms_norm",
            inputs: vec![floats(&[3, 200], 1e-20)?, floats(&[200], 1.0)?],
            attrs: Attrs::new().with("eps", 0.0),
            hash_prefix: "954d15072da2d25b",
        },
        SelfTestCase {
            op: "chain",
            inputs: vec![floats(&[4, 64], SUBNORMAL)?, floats(&[4, 64], 1.0)?],
            attrs: Attrs::new().with("program", "silu(0);mul(2,1)"),
            hash_prefix: "fe1bca9e9221de59",
        },
    ])
}

/// The error for a device that gave wrong bits while it opened, or could not finish the checks.
///
/// The device is there and does not work, so the error has [`Reason::WrongResults`].
pub fn failed_self_test(cause: Error) -> Error {
    // A GPU that another process has filled is not wrong.
    let reason = if cause.reason() == Some(&Reason::OutOfMemory) {
        Reason::OutOfMemory
    } else {
        Reason::WrongResults
    };
    Error::new(ErrorKind::Unavailable, cause.to_string()).with_reason(reason)
}

/// Runs a few exact kernels, lowered for `target`. Every error is a [`failed_self_test`].
pub fn self_test(driver: &dyn Driver, target: Target) -> Result<()> {
    // These kernels are not registered, and `lower_for` is given the target, so neither argument here is used.
    let kernels = GpuKernel::exact("", |_| Ok(Target::default()));
    for case in cases()? {
        let call = build_call(case.op, &case.inputs, &case.attrs)?;
        for kernel in kernels.iter().filter(|kernel| kernel.op() == case.op) {
            let lower = |site: &Site<'_>| kernel.lower_for(site, target);
            let output = run_launch(driver, &call, &case.inputs, lower)
                .map_err(|error| failed_self_test(error.about("the self-test did not finish")))?;
            if !output.hash().to_string().starts_with(case.hash_prefix) {
                let message =
                    format!("in the self-test, {call} does not give the reference's bits");
                return Err(failed_self_test(Error::invalid(message)));
            }
        }
    }
    Ok(())
}

#[test]
fn the_hashes_are_those_of_the_reference() -> Result<()> {
    let reference = isobit_runtime::Device::open("reference")?;
    for case in cases()? {
        let outputs = reference.eval(case.op, &case.inputs, &case.attrs)?;
        assert_eq!(case.hash_prefix, &outputs[0].hash().to_string()[..16], "{}", case.op);
    }
    Ok(())
}
