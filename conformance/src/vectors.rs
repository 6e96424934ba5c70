//! Test vectors, and judging the outputs that another program made of them.

use std::collections::BTreeMap;

use isobit_core::float::with_standard_mode;
use isobit_core::{Attrs, DType, Grade, Registry, Result, Tensor};
use isobit_runtime::Device;

use crate::case::is_ordinary;
use crate::checks::{Miss, Trial, Verdict, call};
use crate::oracle::numbers;
use crate::report::{Certificate, Declines, DeviceEntry, Selection};
use crate::suite::command;
use crate::{Errors, Example, Failure, Outcome, REFERENCE, Report, Status};

/// What a vector's name has in place of a family, if it is a call of a user's graph.
pub(crate) const CALL_VARIANT: &str = "call";
/// What the report calls the program that made the outputs.
const DEVICE: &str = "outputs";

/// One call, with its inputs.
#[derive(Clone, Debug)]
pub struct Vector {
    /// The case's name.
    pub name: String,
    /// The op's name.
    pub op: String,
    /// With defaults filled in.
    pub attrs: Attrs,
    /// In the op's order.
    pub inputs: Vec<Tensor>,
    /// Whether each input is a constant.
    pub constants: Vec<bool>,
}

/// What a program made of a vector.
#[derive(Clone, Debug)]
pub enum Answer {
    /// Its results. f32 may stand for a 16-bit type.
    Outputs(Vec<Tensor>),
    /// It does not take the call, for this reason.
    Declined(String),
    /// It wrote nothing. The text says where it should have.
    Missing(String),
    /// What it wrote cannot be read, for this reason.
    Unreadable(String),
}

/// Grades answers, op by op. The right answers are computed again, and not taken from the vectors' files.
pub struct Judge {
    grade: Grade,
    reference: Device,
    /// The arguments of `isobit conform` that judge the same files.
    arguments: Vec<String>,
    ops: BTreeMap<String, OpTally>,
}

#[derive(Default)]
struct OpTally {
    cases: usize,
    declines: Declines,
    errors: Errors,
    /// The first, and how many there are.
    failure: Option<Failure>,
    failures: usize,
    /// The first vector with no answer. That is a failure only if the program answers others of the op.
    unanswered: Option<Failure>,
}

impl Judge {
    /// A judge by the oracle of `grade`. `arguments` are those of the command that would judge the same files again.
    pub fn new(grade: Grade, arguments: Vec<String>) -> Result<Self> {
        Ok(Self { grade, reference: Device::open(REFERENCE)?, arguments, ops: BTreeMap::new() })
    }

    /// Grades one answer. `vector` is called only if the answer needs its inputs.
    pub fn add(
        &mut self,
        op: &str,
        case: &str,
        answer: Answer,
        vector: impl FnOnce() -> Result<Vector>,
    ) -> Result<()> {
        let op = Registry::linked()?.op(op)?;
        let tally = self.ops.entry(op.name().into()).or_default();
        let failure = |check, detail| {
            let arguments = [&self.arguments[..], &["--case".into(), case.into()]].concat();
            Failure::new(case, check, detail, command(&arguments))
        };
        let outputs = match answer {
            Answer::Outputs(outputs) => outputs,
            Answer::Declined(reason) => {
                tally.declines.add(&reason, || case.into());
                return Ok(());
            }
            Answer::Missing(detail) => {
                tally.unanswered.get_or_insert_with(|| failure("missing", detail));
                return Ok(());
            }
            Answer::Unreadable(detail) => {
                tally.failures += 1;
                tally.failure.get_or_insert_with(|| failure("output", detail));
                return Ok(());
            }
        };

        let Vector { attrs, inputs, constants, .. } = vector()?;
        let mut example = Example::new(inputs);
        example.attrs = attrs;
        example.constants = (0..constants.len()).filter(|&input| constants[input]).collect();
        let trial = Trial::new(&self.reference, op, example)?;
        // A call that the reference cannot run is the fault of the vectors, and not of the program.
        trial.expected()?;
        match with_standard_mode(|| grade(&trial, self.grade, case, outputs)) {
            Ok(errors) => {
                tally.cases += 1;
                tally.errors.merge(&errors);
            }
            Err(Miss::Declined(reason)) => tally.declines.add(&reason, || case.into()),
            Err(Miss::Failed(check, detail)) => {
                tally.failures += 1;
                tally.failure.get_or_insert_with(|| failure(check, detail).with_operands(&trial));
            }
        }
        Ok(())
    }

    /// The report. `level` and `seed` are those of the export. Each op in `required` fails if it has no answers.
    pub fn report(
        self,
        level: &str,
        seed: u64,
        selection: Selection,
        required: &[String],
    ) -> Report {
        let mut outcomes = Vec::new();
        for (op, OpTally { cases, declines, errors, mut failure, failures, unanswered }) in self.ops
        {
            if let Some(failure) = failure.as_mut().filter(|_| failures > 1) {
                failure.detail += &format!("; {failures} cases fail, and {cases} pass");
            }
            let must_answer = cases > 0 || declines.count() > 0 || required.contains(&op);
            let status = match failure.or(unanswered.filter(|_| must_answer)) {
                Some(failure) => Status::Failed(Box::new(failure)),
                None if cases > 0 => Status::Passed,
                None => Status::Skipped(
                    declines.first_reason().unwrap_or("no case of it has outputs").into(),
                ),
            };
            outcomes.push(Outcome {
                op: Some(op.clone()),
                grade: self.grade,
                cases,
                declined: declines.count(),
                declines,
                errors: (errors.elements() > 0).then_some(errors),
                ..Outcome::new(DEVICE, &op, status)
            });
        }
        let certificate = Certificate { level: level.into(), seed, selection, plugins: Vec::new() };
        let description = "another program, on a device that isobit did not see".into();
        let device = DeviceEntry { name: DEVICE.into(), description, details: Vec::new() };
        Report::new(certificate, vec![device], outcomes, Vec::new())
    }
}

/// Gives a bounded answer's errors on ordinary data.
fn grade(trial: &Trial<'_>, grade: Grade, case: &str, outputs: Vec<Tensor>) -> Verdict<Errors> {
    let expected = trial.expected()?;
    let got = typed_like(outputs, expected)?;
    if case.split('/').nth(1) == Some(CALL_VARIANT) {
        call::judge(trial, grade, &got, expected)?;
    } else {
        trial.judge(grade, "bits", &got)?;
    }
    Ok(match grade {
        Grade::Bounded(precision) if is_ordinary(case) => {
            Errors::between(precision.output, &got, expected.iter().map(numbers))
        }
        _ => Errors::default(),
    })
}

/// Another program's outputs in the types of the expected ones, or a failure if they are not of such types.
pub(crate) fn typed_like(outputs: Vec<Tensor>, expected: &[Tensor]) -> Verdict<Vec<Tensor>> {
    if outputs.len() != expected.len() {
        return Err(Miss::Failed(
            "output",
            format!("there are {} outputs, not {}", outputs.len(), expected.len()),
        ));
    }
    let mut got = Vec::new();
    for (number, (output, expected)) in outputs.into_iter().zip(expected).enumerate() {
        let output = converted(output, expected.dtype())?;
        if output.ty() != expected.ty() {
            return Err(Miss::Failed(
                "output",
                format!("output {number} is {}, not {}", output.ty(), expected.ty()),
            ));
        }
        got.push(output);
    }
    Ok(got)
}

/// A float tensor in the float type that is wanted, if that holds all its values.
fn converted(output: Tensor, wanted: DType) -> Result<Tensor> {
    let is_float = |dtype| [DType::F32, DType::F16, DType::BF16].contains(&dtype);
    if !is_float(output.dtype()) || !is_float(wanted) {
        return Ok(output);
    }
    let converted = output.to_dtype(wanted)?;
    Ok(if converted.to_dtype(output.dtype())? == output { converted } else { output })
}
