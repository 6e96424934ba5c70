//! The checks.
//!
//! | Module | Checks |
//! |---|---|
//! | `kernel` | One kernel on one case, by its grade's oracle, and its invariance |
//! | `reference` | The reference on one case, against f64 |
//! | `graphs` | Random graphs and a KV cache, through the whole compiler |
//! | `overlap` | Two threads on one device |
//! | `known`, `pinned` | Answers known in advance, and the hashes of the contract |
//! | `gradients` | Each op's gradient, against f64 differences and its pinned hash |
//! | `training`, `statistics` | Optimisers and statistics on small problems |

pub(crate) mod gradients;
pub(crate) mod graphs;
pub(crate) mod kernel;
pub(crate) mod known;
pub(crate) mod overlap;
pub(crate) mod pinned;
pub(crate) mod reference;
pub(crate) mod statistics;
pub(crate) mod training;

use std::cell::OnceCell;

use isobit_core::{Error, ErrorKind, Graph, Op, Precision, Result, Tensor};
use isobit_runtime::{CompileOptions, Device, Instance, Program};

use crate::Example;
use crate::oracle::{Enclosure, Mismatch, enclose};

/// Why a check did not pass.
pub(crate) enum Miss {
    /// The device or the kernel does not take this, for a reason.
    Declined(String),
    /// The name of the check that failed, and what it saw.
    Failed(&'static str, String),
}

/// What a check gives.
pub(crate) type Verdict<T = ()> = std::result::Result<T, Miss>;

impl From<Error> for Miss {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::Unsupported => Miss::Declined(error.to_string()),
            _ => Miss::Failed("running", error.to_string()),
        }
    }
}

pub(crate) fn expect_bits(check: &'static str, got: &[Tensor], expected: &[Tensor]) -> Verdict {
    Mismatch::first(got, expected)
        .map_or(Ok(()), |mismatch| Err(Miss::Failed(check, mismatch.to_string())))
}

/// An example with its graph and, once needed, the reference's answer.
pub(crate) struct Trial<'a> {
    pub(crate) op: &'static dyn Op,
    pub(crate) example: Example,
    pub(crate) graph: Graph,
    pub(crate) reference: &'a Device,
    expected: OnceCell<Result<Vec<Tensor>>>,
}

impl<'a> Trial<'a> {
    pub(crate) fn new(
        reference: &'a Device,
        op: &'static dyn Op,
        example: Example,
    ) -> Result<Self> {
        Ok(Self { op, graph: example.graph(op)?, example, reference, expected: OnceCell::new() })
    }

    pub(crate) fn expected(&self) -> Result<&[Tensor]> {
        let expected =
            self.expected.get_or_init(|| self.run(self.reference, &CompileOptions::new()));
        expected
            .as_deref()
            .map_err(|error| Error::invalid(format!("the reference failed: {error}")))
    }

    pub(crate) fn enclosures(&self, precision: Precision) -> Result<Vec<Enclosure>> {
        let feeds: std::collections::HashMap<_, _> = self.example.feeds().collect();
        enclose(self.reference, &self.graph, &|name| feeds[name].clone(), precision)
    }

    pub(crate) fn instance(&self, program: &Program) -> Result<Instance> {
        let mut instance = program.instance()?;
        self.example.feeds().try_for_each(|(name, tensor)| instance.set(&name, tensor))?;
        Ok(instance)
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
