//! One kernel on one case.

use isobit_core::float::with_hostile_mode;
use isobit_core::{Attrs, Grade, Kernel, Precision, Result, Tensor};
use isobit_runtime::{CompileOptions, Device, Instance};

use super::{Miss, Trial, Verdict, expect_bits};
use crate::Errors;
use crate::oracle::{Enclosure, Mismatch, numbers};

/// NaN in every float type, and then zeros. An unwritten element cannot be right both times.
const POISONS: [u8; 2] = [0xff, 0x00];
/// Past this many elements a case is there for its size, and is not also cut into parts.
const LARGE: usize = 1 << 16;

/// Checks a kernel on `device`, and again on each of its `variations`. Gives a bounded kernel's errors.
pub(crate) fn check(
    kernel: &dyn Kernel,
    device: &Device,
    variations: &[Device],
    trial: &Trial<'_>,
) -> Verdict<Errors> {
    let mut instance = prepare(kernel, device, trial)?;
    if trial.size() <= LARGE {
        run_decoy(&mut instance, trial)?;
    }
    let (first, expected) = (audited(&mut instance, POISONS[0])?, trial.expected()?);
    let enclosures = match kernel.grade() {
        Grade::Bounded(precision) => Some((precision, trial.enclosures(precision)?)),
        _ => None,
    };
    let judge = |check, got: &[Tensor]| match &enclosures {
        Some((_, enclosures)) => expect_within(got, expected, enclosures),
        None => expect_bits(check, got, expected),
    };
    judge("bits", &first)?;
    judge("repeat", &with_hostile_mode(|| audited(&mut instance, POISONS[1]))?)?;
    drop(instance);
    for variation in variations {
        let on_variation = |miss| match miss {
            Miss::Failed(check, detail) => Miss::Failed(check, format!("on {variation}: {detail}")),
            declined => declined,
        };
        let got = match prepare(kernel, variation, trial) {
            Err(Miss::Declined(_)) => continue,
            instance => instance.and_then(|mut instance| audited(&mut instance, POISONS[0])),
        };
        got.and_then(|got| judge("threads", &got)).map_err(on_variation)?;
    }

    match enclosures {
        Some((Precision { output, .. }, _)) => {
            Ok(Errors::between(output, &first, expected.iter().map(numbers)))
        }
        None if trial.size() > LARGE => Ok(Errors::default()),
        None => check_parts(kernel, device, trial, &first).map(|()| Errors::default()),
    }
}

/// An instance in which the case's one node went to this kernel.
fn prepare(kernel: &dyn Kernel, device: &Device, trial: &Trial<'_>) -> Verdict<Instance> {
    let options = CompileOptions::new().allow_bounded(true).pin(&kernel.id()).audited();
    let program = device.compile_with(&trial.graph, &options)?;
    if !program.plan().kernels().any(|used| used == kernel.id()) {
        return Err(Miss::Declined(
            program
                .plan()
                .declined()
                .find(|reason| {
                    reason
                        .strip_prefix(&kernel.id())
                        .is_some_and(|rest| rest.starts_with([':', ' ']))
                })
                .unwrap_or("the output is empty")
                .into(),
        ));
    }
    Ok(trial.instance(&program)?)
}

/// Steps once on zeros, which are valid indices too. A kernel that keeps anything from its first
/// inputs is then wrong on the real ones.
fn run_decoy(instance: &mut Instance, trial: &Trial<'_>) -> Verdict {
    for (name, tensor) in trial.example.feeds() {
        // An input that refuses zeros keeps its real value.
        instance.set(&name, &Tensor::zeros(tensor.ty().clone())?).ok();
    }
    audited(instance, POISONS[0])?;
    Ok(trial.example.feeds().try_for_each(|(name, tensor)| instance.set(&name, tensor))?)
}

fn audited(instance: &mut Instance, poison: u8) -> Verdict<Vec<Tensor>> {
    // SAFETY: `prepare` made this the only instance of its program.
    unsafe { instance.step_audited(poison) }
        .map_err(|error| Miss::Failed("running", error.to_string()))?;
    Ok(instance.outputs()?)
}

pub(crate) fn expect_within(
    got: &[Tensor],
    expected: &[Tensor],
    enclosures: &[Enclosure],
) -> Verdict {
    for (output, ((got, expected), enclosure)) in
        got.iter().zip(expected).zip(enclosures).enumerate()
    {
        if let Some(index) = numbers(got)
            .into_iter()
            .zip(enclosure)
            .position(|(value, allowed)| !allowed.contains(value))
        {
            let mismatch = Mismatch { output, index, got, expected };
            return Err(Miss::Failed(
                "bound",
                format!("{mismatch}; the bound allows {}", enclosure[index]),
            ));
        }
    }
    Ok(())
}

/// The last row alone, and a chunk from the middle, have the bits that they had in the whole batch.
fn check_parts(
    kernel: &dyn Kernel,
    device: &Device,
    trial: &Trial<'_>,
    whole: &[Tensor],
) -> Verdict {
    let Some(batch) = &trial.example.batch else { return Ok(()) };
    let rows = whole[0].shape()[batch.output];
    for (check, start, end) in
        [("batch", rows.max(1) - 1, rows), ("chunking", rows / 3, rows.min(rows / 3 + 7))]
    {
        if end - start == rows {
            continue;
        }
        let cut = |tensor: &Tensor, axis: usize| -> Result<Tensor> {
            let attrs = Attrs::new().with("axis", axis).with("start", start).with("end", end);
            trial
                .reference
                .eval("slice", std::slice::from_ref(tensor), &attrs)?
                .remove(0)
                .to_dtype(tensor.dtype())
        };
        let mut example = trial.example.clone();
        for &(input, axis) in &batch.inputs {
            example.inputs[input] = cut(&example.inputs[input], axis)?;
        }
        // A kernel may leave another batch size to another kernel, which is checked in its turn.
        let mut instance =
            match prepare(kernel, device, &Trial::new(trial.reference, trial.op, example)?) {
                Err(Miss::Declined(_)) => continue,
                instance => instance?,
            };
        let expected =
            whole.iter().map(|output| cut(output, batch.output)).collect::<Result<Vec<_>>>()?;
        expect_bits(check, &audited(&mut instance, POISONS[0])?, &expected)?;
    }
    Ok(())
}

/// The case through the device's primitives alone. With the kernel checks, this shows that fused and
/// decomposed forms agree, and it covers the calls that the builder rewrites.
pub(crate) fn check_decomposed(device: &Device, trial: &Trial<'_>) -> Verdict {
    let got = trial.run(device, &CompileOptions::new().primitives_only(true))?;
    expect_bits("decomposed", &got, trial.expected()?)
}
