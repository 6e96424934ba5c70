//! The checks.
//!
//! | Module | Checks |
//! |---|---|
//! | `kernel` | One kernel on one case, by its grade's oracle, and its invariance |
//! | `together` | One kernel on several cases at once, for many steps |
//! | `layouts` | Packed constants with equal keys have equal bytes |
//! | `call` | One kernel on a call of a user's graph |
//! | `reference` | The reference on one case, against f64 |
//! | `graphs` | Random graphs and a KV cache, through the whole compiler |
//! | `overlap` | Two threads on one device |
//! | `known`, `pinned` | Answers known in advance, and the hashes of the contract |
//! | `gradients` | Each op's gradient, against f64 differences and its pinned hash |
//! | `training`, `statistics` | Optimisers and statistics on small problems |

pub(crate) mod call;
pub(crate) mod gradients;
pub(crate) mod graphs;
pub(crate) mod kernel;
pub(crate) mod known;
pub(crate) mod layouts;
pub(crate) mod overlap;
pub(crate) mod pinned;
pub(crate) mod reference;
pub(crate) mod statistics;
pub(crate) mod together;
pub(crate) mod training;

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use isobit_core::{Error, ErrorKind, Grade, Graph, Op, Precision, Reason, Result, Source, Tensor};
use isobit_ops::bound::Interval;
use isobit_runtime::{CompileOptions, Device, Instance, Program};

use crate::Example;
use crate::oracle::{Enclosure, Mismatch, enclose, number};

/// Why a check did not pass.
pub(crate) enum Miss {
    /// The device or the kernel does not take this, for a reason.
    Declined(String),
    /// The name of the check that failed, and what it saw.
    Failed(&'static str, String),
}

/// The checks that fail through no fault of the kernel, and the reason of the error that each stands for.
pub(crate) const MISHAPS: [(&str, Reason); 2] =
    [("memory", Reason::OutOfMemory), ("device", Reason::DeviceLost)];

impl Miss {
    pub(crate) fn failed(error: Error) -> Self {
        let mishap = MISHAPS.iter().find(|(_, reason)| error.reason() == Some(reason));
        Self::Failed(mishap.map_or("running", |&(check, _)| check), error.to_string())
    }

    /// Says in which circumstances a failure came.
    pub(crate) fn during(self, circumstances: impl std::fmt::Display) -> Self {
        match self {
            Self::Failed(check, detail) => {
                Self::Failed(check, format!("{circumstances}: {detail}"))
            }
            declined => declined,
        }
    }
}

/// What a check gives.
pub(crate) type Verdict<T = ()> = std::result::Result<T, Miss>;

impl From<Error> for Miss {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::Unsupported => Miss::Declined(error.to_string()),
            _ => Miss::failed(error),
        }
    }
}

pub(crate) fn expect_bits(check: &'static str, got: &[Tensor], expected: &[Tensor]) -> Verdict {
    Mismatch::first(got, expected)
        .map_or(Ok(()), |mismatch| Err(Miss::Failed(check, mismatch.to_string())))
}

pub(crate) fn expect_within(
    got: &[Tensor],
    expected: &[Tensor],
    enclosures: &[Enclosure],
) -> Verdict {
    for (output, enclosure) in enclosures.iter().enumerate() {
        expect_elements_within(output, got, expected, enclosure.iter().copied().enumerate())?;
    }
    Ok(())
}

/// Checks the elements of one output that `allowed` gives an index and an interval for.
pub(crate) fn expect_elements_within(
    output: usize,
    got: &[Tensor],
    expected: &[Tensor],
    allowed: impl Iterator<Item = (usize, Interval)>,
) -> Verdict {
    for (index, interval) in allowed {
        if !interval.contains(number(&got[output], index)) {
            let mismatch =
                Mismatch { output, index, got: &got[output], expected: &expected[output] };
            return Err(Miss::Failed("bound", format!("{mismatch}; the bound allows {interval}")));
        }
    }
    Ok(())
}

/// An example with its graph and, once needed, the reference's answer.
pub(crate) struct Trial<'a> {
    pub(crate) op: &'static dyn Op,
    pub(crate) example: Example,
    pub(crate) graph: Graph,
    pub(crate) reference: &'a Device,
    expected: OnceCell<Result<Vec<Tensor>>>,
    /// Those that were last asked for, since the next device's kernel has the same precision.
    enclosures: RefCell<Option<(Precision, Rc<[Enclosure]>)>>,
}

impl<'a> Trial<'a> {
    pub(crate) fn new(
        reference: &'a Device,
        op: &'static dyn Op,
        example: Example,
    ) -> Result<Self> {
        let graph = example.graph(op)?;
        Ok(Self {
            op,
            graph,
            example,
            reference,
            expected: OnceCell::new(),
            enclosures: RefCell::default(),
        })
    }

    pub(crate) fn expected(&self) -> Result<&[Tensor]> {
        let expected =
            self.expected.get_or_init(|| self.run(self.reference, &CompileOptions::new()));
        expected
            .as_deref()
            .map_err(|error| Error::invalid(format!("the reference failed: {error}")))
    }

    pub(crate) fn enclosures(&self, precision: Precision) -> Result<Rc<[Enclosure]>> {
        let mut last = self.enclosures.borrow_mut();
        if let Some((_, enclosures)) = last.as_ref().filter(|(known, _)| *known == precision) {
            return Ok(enclosures.clone());
        }
        let feeds: HashMap<_, _> = self.example.feeds().collect();
        let enclosures =
            enclose(self.reference, &self.graph, &|name| feeds[name].clone(), precision)?;
        Ok(last.insert((precision, enclosures.into())).1.clone())
    }

    /// Judges outputs by the oracle of a grade. `check` names a failure of the exact one.
    pub(crate) fn judge(&self, grade: Grade, check: &'static str, got: &[Tensor]) -> Verdict {
        let expected = self.expected()?;
        match grade {
            Grade::Bounded(precision) => expect_within(got, expected, &self.enclosures(precision)?),
            _ => expect_bits(check, got, expected),
        }
    }

    pub(crate) fn instance(&self, program: &Program) -> Result<Instance> {
        let mut instance = program.instance()?;
        self.feed(&mut instance)?;
        Ok(instance)
    }

    pub(crate) fn feed(&self, instance: &mut Instance) -> Result<()> {
        for (name, tensor) in self.example.feeds() {
            instance.set(&name, tensor)?;
        }
        Ok(())
    }

    /// The inputs as a kernel gets them, each with whether it is a constant. The builder may have added one.
    pub(crate) fn operands(&self) -> Result<Vec<(Tensor, bool)>> {
        let [node] = self.graph.nodes() else {
            return Ok(self.example.inputs.iter().map(|input| (input.clone(), false)).collect());
        };
        let feeds: HashMap<_, _> = self.example.feeds().collect();
        let operand = |&value| match self.graph.source(value)? {
            Source::Constant(constant) => Ok((constant.load()?, true)),
            Source::Input(name) => Ok((feeds[name].clone(), false)),
            _ => Err(Error::invalid("a case's node has only inputs and constants")),
        };
        node.inputs().iter().map(operand).collect()
    }

    /// The arithmetic operations of one step.
    pub(crate) fn operations(&self) -> f64 {
        let costs =
            self.graph.nodes().iter().filter_map(|node| node.call().op().cost(node.call()).ok());
        costs.map(|cost| cost.operations).sum()
    }

    pub(crate) fn run(&self, device: &Device, options: &CompileOptions) -> Result<Vec<Tensor>> {
        let mut instance = self.instance(&device.compile_with(&self.graph, options)?)?;
        instance.step()?;
        instance.outputs()
    }

    /// The elements of its largest tensor.
    pub(crate) fn size(&self) -> usize {
        self.graph
            .values()
            .filter_map(|value| self.graph.ty(value).ok())
            .map(|ty| ty.len())
            .max()
            .unwrap_or(0)
    }
}
