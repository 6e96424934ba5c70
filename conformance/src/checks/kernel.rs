//! One kernel on one case.

use isobit_core::float::with_hostile_mode;
use isobit_core::internal::{Audit, Fence};
use isobit_core::{Attrs, DType, Grade, Graph, Kernel, Result, Tensor};
use isobit_runtime::{CompileOptions, Device, Guards, Instance, Program};

use super::{Miss, Trial, Verdict, expect_bits};
use crate::Errors;
use crate::oracle::numbers;

/// Unwritten memory is NaN in every float type.
pub(crate) const FIRST_RUN: Audit = Audit { poison: 0xff, is_reversed: false };
/// An unwritten element cannot be right both as NaN and as zero.
pub(crate) const SECOND_RUN: Audit = Audit { poison: 0x00, is_reversed: true };
/// A huge float or integer, which wins the maximum that ignores both of the others.
const HUGE_POISON: u8 = 0x7b;
/// Past this many elements a case is there for its size, and is not also cut into parts.
const LARGE: usize = 1 << 16;

/// A kernel, and where and how hard it is tried.
pub(crate) struct Subject<'a> {
    pub(crate) kernel: &'a dyn Kernel,
    pub(crate) device: &'a Device,
    /// Variations of the device, each with its number among them.
    pub(crate) variations: Vec<(usize, &'a Device)>,
    /// Whether to spend steps on faults that only a kernel with a memory of its own can have.
    pub(crate) is_extended: bool,
}

/// Checks a kernel on a device, and again on each variation. Gives a bounded kernel's errors.
pub(crate) fn check(subject: &Subject<'_>, trial: &Trial<'_>) -> Verdict<Errors> {
    let &Subject { kernel, device, is_extended, .. } = subject;
    let is_large = trial.size() > LARGE;
    let program = compile(kernel, device, &trial.graph, Guards::Bytes)?;
    let mut instance = trial.instance(&program)?;
    if !is_large || is_extended {
        set_decoy(&mut instance, trial, |tensor| Tensor::zeros(tensor.ty().clone()))?;
        audited(&mut instance, FIRST_RUN)?;
        trial.feed(&mut instance)?;
    }
    let first = audited(&mut instance, FIRST_RUN)?;
    trial.judge(kernel.grade(), "bits", &first)?;
    if is_extended {
        let verdict = check_unaudited(kernel, &program, trial);
        verdict.map_err(|miss| miss.during("in other buffers, after a step on similar inputs"))?;
    }

    // A large case has its second run on a variation.
    if !is_large || is_extended || subject.variations.is_empty() {
        vary_nans(&mut instance, trial)?;
        let second = with_hostile_mode(|| audited(&mut instance, SECOND_RUN))?;
        trial.judge(kernel.grade(), "repeat", &second).map_err(|miss| {
            miss.during("with tasks in reverse, other NaNs and zeros in unwritten memory")
        })?;
    }
    drop(instance);
    for &(number, variation) in &subject.variations {
        match check_variation(kernel, variation, number, trial) {
            Err(Miss::Declined(_)) => {}
            verdict => verdict.map_err(|miss| miss.during(format_args!("on {variation}")))?,
        }
    }

    if let Grade::Bounded(precision) = kernel.grade() {
        let expected = trial.expected()?.iter().map(numbers);
        return Ok(Errors::between(precision.output, &first, expected));
    }
    if !is_large {
        check_parts(kernel, device, trial, &first)?;
    }
    Ok(Errors::default())
}

/// A variation's number also chooses its fence and its order of tasks, so that a replay meets the same ones.
fn check_variation(
    kernel: &dyn Kernel,
    variation: &Device,
    number: usize,
    trial: &Trial<'_>,
) -> Verdict {
    let fence = if number % 3 == 1 { Fence::Before } else { Fence::After };
    let mut instance = prepare(kernel, variation, trial, Guards::Fenced(fence))?;
    let audit = Audit { poison: HUGE_POISON, is_reversed: number.is_multiple_of(2) };
    trial.judge(kernel.grade(), "threads", &audited(&mut instance, audit)?)
}

/// An audited program in which the graph's one node went to this kernel.
pub(crate) fn compile(
    kernel: &dyn Kernel,
    device: &Device,
    graph: &Graph,
    guards: Guards,
) -> Verdict<Program> {
    let id = kernel.id();
    let options = CompileOptions::new().allow_bounded(true).pin(&id).audited(guards);
    let program = device.compile_with(graph, &options)?;
    if program.plan().kernels().any(|used| used == id) {
        return Ok(program);
    }
    let mut reasons = program.plan().declined();
    let own = reasons
        .find(|reason| reason.strip_prefix(&id).is_some_and(|rest| rest.starts_with([':', ' '])));
    Err(Miss::Declined(own.unwrap_or("the output is empty").into()))
}

/// An instance of such a program, with its inputs set.
pub(crate) fn prepare(
    kernel: &dyn Kernel,
    device: &Device,
    trial: &Trial<'_>,
    guards: Guards,
) -> Verdict<Instance> {
    Ok(trial.instance(&compile(kernel, device, &trial.graph, guards)?)?)
}

/// Steps as a user would, in a second instance, with scratch memory and outputs as the previous step left them.
fn check_unaudited(kernel: &dyn Kernel, program: &Program, trial: &Trial<'_>) -> Verdict {
    let mut instance = trial.instance(program)?;
    set_decoy(&mut instance, trial, near_miss)?;
    step(&mut instance)?;
    trial.feed(&mut instance)?;
    trial.judge(kernel.grade(), "repeat", &step(&mut instance)?)
}

/// Sets other inputs. A kernel that keeps anything from a step on them is then wrong on the real ones.
fn set_decoy(
    instance: &mut Instance,
    trial: &Trial<'_>,
    decoy: fn(&Tensor) -> Result<Tensor>,
) -> Result<()> {
    for (name, tensor) in trial.example.feeds() {
        // An input of indices that refuses its decoy keeps its real value.
        instance.set(&name, &decoy(tensor)?).ok();
    }
    Ok(())
}

/// What a kernel might take for the same input one step earlier: positions are one less, and other data has the same
/// first half.
fn near_miss(tensor: &Tensor) -> Result<Tensor> {
    if let Ok(positions) = tensor.values::<i32>() {
        let earlier: Vec<i32> =
            positions.iter().map(|&position| position - i32::from(position > 0)).collect();
        return Tensor::new(tensor.shape(), &earlier);
    }
    Tensor::filled_by(tensor.ty().clone(), |bytes| {
        let kept = bytes.len() / 8 * 4;
        bytes[..kept].copy_from_slice(&tensor.bytes()[..kept]);
        Ok(())
    })
}

/// Gives the NaNs among the inputs the other signs and payloads that an earlier kernel may leave.
fn vary_nans(instance: &mut Instance, trial: &Trial<'_>) -> Result<()> {
    const NANS: [u32; 5] = [0xffc0_0000, 0x7fff_ffff, 0x7f80_0001, 0xffc0_1234, 0xff80_8000];
    for (name, tensor) in trial.example.feeds().filter(|(_, tensor)| tensor.dtype() == DType::F32) {
        let values = tensor.values::<f32>()?;
        if values.iter().any(|value| value.is_nan()) {
            let mut varied = values.to_vec();
            let places = varied.iter_mut().filter(|value| value.is_nan());
            for (value, &bits) in places.zip(NANS.iter().cycle()) {
                *value = f32::from_bits(bits);
            }
            instance.set_values(&name, &varied)?;
        }
    }
    Ok(())
}

/// Steps an instance of a program from [`compile`], and gives its outputs.
pub(crate) fn audited(instance: &mut Instance, audit: Audit) -> Verdict<Vec<Tensor>> {
    // SAFETY: the checks step the instances of one audited program on one thread.
    unsafe { instance.step_audited(audit) }.map_err(Miss::failed)?;
    Ok(instance.outputs()?)
}

pub(crate) fn step(instance: &mut Instance) -> Verdict<Vec<Tensor>> {
    instance.step().map_err(Miss::failed)?;
    Ok(instance.outputs()?)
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
        let part = Trial::new(trial.reference, trial.op, example)?;
        let mut instance = match prepare(kernel, device, &part, Guards::Bytes) {
            Err(Miss::Declined(_)) => continue,
            instance => instance?,
        };
        let expected =
            whole.iter().map(|output| cut(output, batch.output)).collect::<Result<Vec<_>>>()?;
        expect_bits(check, &audited(&mut instance, FIRST_RUN)?, &expected)?;
    }
    Ok(())
}

/// The case through the device's primitives alone. With the kernel checks, this shows that fused and
/// decomposed forms agree, and it covers the calls that the builder rewrites.
pub(crate) fn check_decomposed(device: &Device, trial: &Trial<'_>) -> Verdict {
    let got = trial.run(device, &CompileOptions::new().primitives_only(true))?;
    expect_bits("decomposed", &got, trial.expected()?)
}
