//! A suite's cases as test vectors, for kernels that isobit cannot call.

use std::collections::BTreeMap;

use isobit_core::float::with_standard_mode;
use isobit_core::{Op, OpKind, Result, Source, Tensor};

use super::op_checks::reaches_kernels;
use super::{Run, Suite};
use crate::Vector;
use crate::checks::Trial;
use crate::report::Selection;
use crate::user_call::UserCall;
use crate::vectors::CALL_VARIANT;

/// Unless the suite is thorough, a built-in case with a larger tensor is left out, and a user's call with one gets only
/// its first example.
const LARGEST: usize = 1 << 20;

type Sink<'a> = dyn FnMut(&Vector, &[Tensor]) -> Result<()> + 'a;

impl Suite {
    /// What the suite is limited to.
    #[doc(hidden)]
    pub fn selection(&self) -> Selection {
        Selection {
            backends: self.backends.clone(),
            ops: self.ops.clone(),
            kernels: self.kernels.clone(),
            cases: self.cases.clone(),
            source: self.source.clone(),
        }
    }

    /// Gives `sink` each case that reaches a kernel, with the reference's outputs.
    #[doc(hidden)]
    pub fn vectors(&self, sink: &mut Sink<'_>) -> Result<()> {
        let registry = self.ungated()?;
        let run = Run::new(self, &registry, Vec::new())?;
        run.check_names()?;
        let has_kernels = |op: &dyn Op| matches!(op.kind(), OpKind::Primitive | OpKind::Composite);
        with_standard_mode(|| {
            for op in registry.ops().filter(|&op| has_kernels(op) && run.wants_op(op)) {
                if self.graphs.is_empty() {
                    run.export_cases(op, sink)?
                } else {
                    run.export_calls(op, sink)?
                }
            }
            Ok(())
        })
    }
}

impl Run<'_> {
    fn export_cases(&self, op: &'static dyn Op, sink: &mut Sink<'_>) -> Result<()> {
        let takes_any_size = self.suite.thorough || !self.suite.cases.is_empty();
        let mut names = std::collections::HashSet::new();
        for case in self.cases(op).into_iter().filter(|case| !case.is_extended) {
            let trial = Trial::new(&self.reference, op, case.example(self.suite.seed)?)?;
            if (takes_any_size || trial.size() <= LARGEST) && names.insert(case.to_string()) {
                export(case.to_string(), &trial, sink)?;
            }
        }
        Ok(())
    }

    /// With no device to plan them, the calls are the graphs' own nodes.
    fn export_calls(&self, op: &'static dyn Op, sink: &mut Sink<'_>) -> Result<()> {
        let mut calls = BTreeMap::new();
        for graph in &self.suite.graphs {
            for node in graph.nodes().iter().filter(|node| node.call().op().name() == op.name()) {
                let is_constant = |&input| matches!(graph.source(input), Ok(Source::Constant(_)));
                let constants = node.inputs().iter().map(is_constant).collect();
                let user_call = UserCall { call: node.call().clone(), constants };
                calls.insert(user_call.arguments(), user_call);
            }
        }
        for (number, user_call) in calls.values().enumerate() {
            for round in user_call.series(self.suite.seed, self.suite.thorough)? {
                let trial = Trial::new(&self.reference, op, round.example)?;
                export(
                    format!("{}/{CALL_VARIANT}/{number}/{}", op.name(), round.name),
                    &trial,
                    sink,
                )?;
                if trial.size() > LARGEST && !self.suite.thorough {
                    break;
                }
            }
        }
        Ok(())
    }
}

fn export(name: String, trial: &Trial<'_>, sink: &mut Sink<'_>) -> Result<()> {
    if !reaches_kernels(trial) {
        return Ok(());
    }
    let (inputs, constants) = trial.operands()?.into_iter().unzip();
    let attrs = trial.graph.nodes()[0].call().attrs().clone();
    let vector = Vector { name, op: trial.op.name().into(), attrs, inputs, constants };
    sink(&vector, trial.expected()?)
}
