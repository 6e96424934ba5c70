//! A few real kernels, against hashes of the reference's results.

use isobit_core::{Attrs, DType, Driver, Error, ErrorKind, Kernel, Result, Tensor};
use isobit_ops::host::Random;

use super::{call, run};
use crate::{GpuKernel, Target};

struct Case {
    op: &'static str,
    inputs: Vec<Tensor>,
    attrs: Attrs,
    /// The start of the output's hash.
    hash: &'static str,
}

/// The shaders are those that a model in bf16 runs, so they are compiled only once.
fn cases() -> Result<Vec<Case>> {
    let mut random = Random::new(1, 0);
    // The last row is so small that results are subnormal, which guarded arithmetic must notice.
    let mut floats = |shape: &[usize], last_row: f32| {
        let (len, row) = (shape.iter().product::<usize>(), shape[shape.len() - 1]);
        let value = |i| random.uniform() * if i < len - row { 3.0 } else { last_row };
        Tensor::new(shape, &(0..len).map(value).collect::<Vec<_>>())
    };
    let (weights, tiny) = (floats(&[20, 264], 1.0)?.to_dtype(DType::BF16)?, 1e-39);
    let case = |op, inputs, attrs, hash| Case { op, inputs, attrs, hash };
    let transposed = || Attrs::new().with("transpose_b", true);
    let attention = vec![
        floats(&[2, 2, 8], 1.0)?,
        floats(&[1, 140, 8], 1.0)?,
        floats(&[1, 140, 8], tiny)?,
        Tensor::new([2], &[77, 140])?,
    ];
    Ok(vec![
        case(
            "matmul",
            vec![floats(&[2, 264], tiny)?, weights.clone()],
            transposed(),
            "4e362c39b92adcb5",
        ),
        case("matmul", vec![floats(&[65, 264], tiny)?, weights], transposed(), "e1890019f70bfcf9"),
        case("attention", attention, Attrs::new().with("scale", 0.35), "3abdc9d6cd89170b"),
        case(
            "rms_norm",
            vec![floats(&[3, 200], 1e-20)?, floats(&[200], 1.0)?],
            Attrs::new().with("eps", 0.0),
            "954d15072da2d25b",
        ),
        case(
            "chain",
            vec![floats(&[4, 64], tiny)?, floats(&[4, 64], 1.0)?],
            Attrs::new().with("program", "silu(0);mul(2,1)"),
            "fe1bca9e9221de59",
        ),
    ])
}

/// Runs the exact kernels for `target`. Wrong bits are an [`ErrorKind::Unavailable`] error.
pub fn self_test(driver: &dyn Driver, target: Target) -> Result<()> {
    let kernels = GpuKernel::exact("", |_| Ok(Target::default()));
    for case in cases()? {
        let call = call(case.op, &case.inputs, &case.attrs)?;
        for kernel in kernels.iter().filter(|kernel| kernel.op() == case.op) {
            let output = run(driver, &call, &case.inputs, |site| kernel.lower_for(site, target))?;
            if !output.hash().to_string().starts_with(case.hash) {
                let message =
                    format!("in the self-test, {call} does not give the reference's bits");
                return Err(Error::new(ErrorKind::Unavailable, message));
            }
        }
    }
    Ok(())
}

#[test]
fn the_hashes_are_those_of_the_reference() -> Result<()> {
    use isobit_backend_reference as _;
    let (reference, cases) = (isobit_runtime::Device::open("reference")?, cases()?);
    let hash = |case: &Case| {
        Ok(reference.eval(case.op, &case.inputs, &case.attrs)?[0].hash().to_string()[..16]
            .to_string())
    };
    let expected = cases.iter().map(hash).collect::<Result<Vec<_>>>()?;
    assert_eq!(cases.iter().map(|case| case.hash).collect::<Vec<_>>(), expected);
    Ok(())
}
