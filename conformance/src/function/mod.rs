//! The kit's cases for a function that the caller runs, such as a kernel in Python.
//!
//! | Module | Job |
//! |---|---|
//! | `interface` | Fitting a case to what the function can be told |
//! | `invariance` | Rows alone and in chunks, against the whole batch |

mod interface;
mod invariance;

use std::cell::RefCell;

use isobit_core::float::with_standard_mode;
use isobit_core::{Attrs, DType, Error, Grade, Graph, Op, Registry, Result, Tensor, ensure};
use isobit_runtime::{CompileOptions, Device};

pub use self::interface::{Interface, Visibility};
use crate::case::Case;
use crate::checks::{Miss, Trial, Verdict, call, expect_bits};
use crate::draw::Data;
use crate::report::Declines;
use crate::shrink::shrink;
use crate::vectors::typed_like;
use crate::{Answer, Cases, Example, Failure, REFERENCE, cases};

/// The most elements in an input of a shape that is given, for it to get every kind of data.
const SMALL: usize = 1 << 20;

/// Runs the function on some inputs. An error ends the whole check.
pub type Function<'a> = dyn Fn(&[Tensor], &Attrs) -> Result<Answer> + 'a;

/// What to check a function for.
#[derive(Clone, Debug)]
pub struct FunctionCheck {
    /// The op that it computes.
    pub op: String,
    /// The oracle. With none, it need only give each row the bits that it gives that row in any other batch.
    pub grade: Option<Grade>,
    /// What it can be told.
    pub interface: Interface,
    /// Which cases it gets.
    pub selection: CaseSelection,
    /// Whether to leave out the cases that have an infinity or a NaN among their inputs or outputs.
    pub is_finite: bool,
    /// Seeds the data, and some of the sizes.
    pub seed: u64,
}

/// Which cases a function gets.
#[derive(Clone, Debug)]
pub enum CaseSelection {
    /// A few sizes of each family.
    Sample,
    /// What any kernel that is not built in gets.
    Quick,
    /// Every kind of data at every size.
    Thorough,
    /// The case of this name.
    Named(String),
    /// Seeded data for float inputs of these shapes.
    Shapes(Vec<Vec<usize>>),
}

/// What a check found. It ends at the first failure.
#[derive(Debug, Default)]
pub struct Findings {
    /// How many cases passed.
    pub cases: usize,
    /// A sentence for each reason why cases were left out.
    pub declined: Vec<String>,
    /// The smallest failing case that was found, and its attributes.
    pub failure: Option<(Failure, Attrs)>,
}

impl FunctionCheck {
    /// An error means that the check could not run as asked. The function's faults are in the findings.
    pub fn run(&self, function: &Function<'_>) -> Result<Findings> {
        let op = Registry::linked()?.op(&self.op)?;
        self.interface.check(op)?;
        let reference = Device::open(REFERENCE)?;
        let shortcut = Device::open("cpu").unwrap_or_else(|_| reference.clone());
        let runner =
            Runner { check: self, op, function, reference, shortcut, halt: RefCell::default() };
        runner.run()
    }

    fn families(&self, op: &'static dyn Op) -> Result<Vec<Cases>> {
        let mut families = cases::built_in();
        families.retain(|family| family.op == self.op);
        // Libraries add integers in more bits than we do, so an op that has floats is checked on those.
        let has_floats = |family: &Cases| {
            let first = family.list(0, false).first().and_then(|case| case.example(0).ok());
            first.is_none_or(|example| {
                example.inputs.iter().any(|input| input.dtype().widened() == DType::F32)
            })
        };
        if with_standard_mode(|| families.iter().any(has_floats)) {
            with_standard_mode(|| families.retain(has_floats));
        }
        Ok(match &self.selection {
            CaseSelection::Sample => families.iter().map(Cases::sample).collect(),
            CaseSelection::Shapes(shapes) => self.families_of(op, shapes)?,
            _ => families,
        })
    }

    /// Small shapes get every kind of data, and large ones two.
    fn families_of(&self, op: &'static dyn Op, shapes: &[Vec<usize>]) -> Result<Vec<Cases>> {
        let mut graph = Graph::new();
        let mut inputs = Vec::new();
        for (number, shape) in shapes.iter().enumerate() {
            inputs.push(graph.input(&number.to_string(), DType::F32, &shape[..])?);
        }
        graph.apply(op, &inputs, &self.interface.fixed)?;
        let is_small = shapes.iter().all(|shape| shape.iter().product::<usize>() <= SMALL);

        let mut variants = vec![("shapes", self.interface.fixed.clone())];
        if self.op == "attention" && self.interface.visibility != Visibility::All {
            variants.push(("causal-shapes", self.interface.fixed.clone().with("causal", true)));
        }
        let family = |(variant, attrs): (&str, Attrs)| {
            let shapes = shapes.to_vec();
            let family = Cases::new(&self.op, variant, move |[]: [usize; 0], draw| {
                let inputs: Result<Vec<_>> =
                    shapes.iter().map(|shape| draw.floats(shape)).collect();
                let mut example = Example::new(inputs?);
                example.attrs = attrs.clone();
                Ok(example)
            });
            if is_small { family.sizes([[]]) } else { family.model_shapes([[]]) }
        };
        Ok(variants.into_iter().map(family).collect())
    }
}

/// The name of a check that failed, and what it saw.
type Fault = (&'static str, String);

struct Runner<'a> {
    check: &'a FunctionCheck,
    op: &'static dyn Op,
    function: &'a Function<'a>,
    reference: Device,
    /// A fast exact device. The reference decides wherever the function differs from it.
    shortcut: Device,
    /// The error that ends the check.
    halt: RefCell<Option<Error>>,
}

impl Runner<'_> {
    fn run(&self) -> Result<Findings> {
        let FunctionCheck { selection, seed, .. } = self.check;
        let families = self.check.families(self.op)?;
        let mut cases = Vec::new();
        for family in &families {
            match selection {
                CaseSelection::Named(name) => cases.extend(family.parse(name)),
                CaseSelection::Thorough => cases.extend(family.list(*seed, true)),
                _ => cases.extend(family.list(*seed, false)),
            }
        }
        if let CaseSelection::Named(name) = selection {
            ensure!(!cases.is_empty(), "`{}` has no case named {name:?}", self.op.name());
        }
        // A function has no constants, so these would repeat ordinary data.
        cases.retain(|case| !matches!(case.data, Data::Constant | Data::Packed | Data::Aliased));

        let mut findings = Findings::default();
        let mut declines = Declines::default();
        for case in cases {
            let verdict = self.check_case(&case);
            self.expect_running()?;
            match verdict {
                Ok(has_run) => findings.cases += usize::from(has_run),
                Err(Miss::Declined(reason)) => declines.add(&reason, || case.to_string()),
                Err(Miss::Failed(check, detail)) => {
                    findings.failure = Some(self.shrunk_failure(case, (check, detail))?);
                    break;
                }
            }
        }
        Ok(Findings { declined: declines.lines(), ..findings })
    }

    /// An interruption is an error wherever it comes, and must not be taken for the function's fault.
    fn expect_running(&self) -> Result<()> {
        isobit_core::interrupt::poll()?;
        self.halt.borrow().clone().map_or(Ok(()), Err)
    }

    /// False if the case does not apply.
    fn check_case(&self, case: &Case<'_>) -> Verdict<bool> {
        self.expect_running().map_err(Miss::failed)?;
        // A family refuses some of the sizes that shrinking tries.
        let Ok(example) = with_standard_mode(|| case.example(self.check.seed)) else {
            return Ok(false);
        };
        let Some(trial) = self.fitted(example)? else { return Ok(false) };
        let exact = self.exact(&trial).map_err(|error| Miss::Declined(error.to_string()))?;
        if self.check.is_finite && !(is_finite(&trial.example.inputs) && is_finite(&exact)) {
            return Ok(false);
        }
        if exact.iter().all(|output| output.ty().is_empty()) {
            return Ok(false);
        }
        let parts = match self.check.grade {
            Some(Grade::Bounded(_)) => Vec::new(),
            _ => with_standard_mode(|| self.parts(&trial, &exact, case.data == Data::Ordinary))?,
        };
        if self.check.grade.is_none() && parts.is_empty() {
            return Ok(false);
        }

        // A function that keeps anything from a call on zeros, or leaves that call's outputs unwritten, is then wrong.
        let zeros = |tensor: &Tensor| match tensor.dtype() {
            DType::I32 => Ok(tensor.clone()),
            _ => Tensor::zeros(tensor.ty().clone()),
        };
        let decoys = trial.example.inputs.iter().map(zeros).collect::<Result<Vec<_>>>()?;
        self.ask(&decoys, &trial.example.attrs)?;

        let first = self.outputs(&trial.example, &exact)?;
        self.judge(&trial, &first, &exact)?;
        let second = self.outputs(&trial.example, &exact)?;
        let repeated = match self.check.grade {
            Some(Grade::Bounded(_)) if second != first => self.judge(&trial, &second, &exact),
            _ => expect_bits("repeat", &second, &first),
        };
        repeated.map_err(|miss| miss.during("on a second call with the same inputs"))?;
        for part in parts {
            part.check(self, &first)?;
        }

        // The kit's own cases include short sums, whose bound is tight in any format. A user's shapes may have none.
        if let (CaseSelection::Shapes(_), Some(Grade::Bounded(_))) =
            (&self.check.selection, self.check.grade)
        {
            let zeros = exact
                .iter()
                .map(|output| Tensor::zeros(output.ty().clone()))
                .collect::<Result<Vec<_>>>()?;
            if self.judge(&trial, &zeros, &exact).is_ok() || !is_finite(&exact) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The example as the function can take it.
    fn fitted(&self, example: Example) -> Verdict<Option<Trial<'_>>> {
        let trial = with_standard_mode(|| {
            let example = self.check.interface.fit(self.op, example, &self.reference)?;
            example.map(|example| Trial::new(&self.reference, self.op, example)).transpose()
        });
        trial.map_err(|error| Miss::Declined(error.to_string()))
    }

    fn exact(&self, trial: &Trial<'_>) -> Result<Vec<Tensor>> {
        trial.run(&self.shortcut, &CompileOptions::new())
    }

    fn ask(&self, inputs: &[Tensor], attrs: &Attrs) -> Verdict<Answer> {
        (self.function)(inputs, attrs).map_err(|error| {
            self.halt.replace(Some(error.clone()));
            Miss::failed(error)
        })
    }

    /// The function's outputs, in the types of `like`.
    fn outputs(&self, example: &Example, like: &[Tensor]) -> Verdict<Vec<Tensor>> {
        match self.ask(&example.inputs, &example.attrs)? {
            Answer::Outputs(outputs) => with_standard_mode(|| typed_like(outputs, like)),
            Answer::Declined(reason) => Err(Miss::Declined(reason)),
            Answer::Missing(detail) => Err(Miss::Failed("running", detail)),
            Answer::Unreadable(detail) => Err(Miss::Failed("output", detail)),
        }
    }

    fn judge(&self, trial: &Trial<'_>, got: &[Tensor], exact: &[Tensor]) -> Verdict {
        let interface = &self.check.interface;
        with_standard_mode(|| match self.check.grade {
            Some(grade @ Grade::Bounded(_)) => call::judge(trial, grade, got, exact),
            Some(_) if got != interface.rounded(exact)? => {
                expect_bits("bits", got, &interface.rounded(trial.expected()?)?)
            }
            _ => Ok(()),
        })
    }

    fn shrunk_failure(&self, case: Case<'_>, fault: Fault) -> Result<(Failure, Attrs)> {
        let fails = |smaller: &Case<'_>| match self.check_case(smaller) {
            Err(Miss::Failed(check, detail)) => Some((check, detail)),
            _ => None,
        };
        let (case, (check, detail)) = shrink(case, fault, fails);
        self.expect_running()?;
        let mut failure = Failure::new(&case.to_string(), check, detail, String::new());
        let example = with_standard_mode(|| case.example(self.check.seed))?;
        let Ok(Some(trial)) = self.fitted(example) else { return Ok((failure, Attrs::new())) };
        failure.expected = self.exact(&trial)?;
        failure.inputs = trial.example.inputs;
        Ok((failure, trial.example.attrs))
    }
}

fn is_finite(tensors: &[Tensor]) -> bool {
    tensors
        .iter()
        .flat_map(|tensor| tensor.values::<f32>())
        .flatten()
        .all(|value| value.is_finite())
}
