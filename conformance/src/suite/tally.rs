//! A row of the report as it fills up.

use isobit_core::{Grade, Kernel, Op};

use super::isolation::Doing;
use super::{Run, Target};
use crate::checks::layouts::Layouts;
use crate::report::Declines;
use crate::{Errors, Failure, Outcome, Status};

/// What a row is about.
#[derive(Clone, Copy)]
pub(super) enum Row {
    Kernel(&'static dyn Kernel),
    /// The op on the reference, against f64.
    Reference,
    /// The op on a device's primitives alone.
    Decomposed,
}

pub(super) struct Tally<'a> {
    /// The index of the device among the run's.
    pub(super) place: usize,
    pub(super) target: &'a Target,
    pub(super) op: &'static dyn Op,
    pub(super) row: Row,
    /// Whether it is of a kernel that is not built in.
    pub(super) is_outside: bool,
    pub(super) cases: usize,
    pub(super) declines: Declines,
    pub(super) errors: Errors,
    pub(super) layouts: Layouts,
    pub(super) failure: Option<Failure>,
}

impl Run<'_> {
    /// The kernels for an op that were asked for on a device.
    pub(super) fn kernel_rows(&self, target: &Target, op: &dyn Op) -> Vec<Row> {
        let wanted = &self.suite.kernels;
        let kernels = self.registry.kernels_for(target.device.backend(), op.name()).iter();
        let kernels = kernels.filter(|kernel| wanted.is_empty() || wanted.contains(&kernel.id()));
        kernels.map(|&kernel| Row::Kernel(kernel)).collect()
    }

    /// An empty tally for each of the `rows` of each device, unless it has crashed or hung before.
    pub(super) fn tallies(
        &self,
        op: &'static dyn Op,
        rows: impl Fn(&Target) -> Vec<Row>,
    ) -> Vec<Tally<'_>> {
        let mut tallies = Vec::new();
        for (place, target) in self.targets.iter().enumerate() {
            for row in rows(target) {
                tallies.push(Tally {
                    place,
                    target,
                    op,
                    row,
                    is_outside: matches!(row, Row::Kernel(kernel) if !kernel.is_built_in()),
                    cases: 0,
                    declines: Declines::default(),
                    errors: Errors::default(),
                    layouts: Layouts::default(),
                    failure: None,
                });
            }
        }
        tallies.retain(|tally| !self.is_culprit(&tally.target.name, &tally.name()));
        tallies
    }

    /// The command that runs a row again on `selection`.
    pub(super) fn replay_row(&self, tally: &Tally<'_>, selection: &[&str]) -> String {
        self.replay(tally.target, tally.kernel_id().as_deref(), selection)
    }
}

impl Tally<'_> {
    pub(super) fn name(&self) -> String {
        match self.row {
            Row::Kernel(kernel) => kernel.name().into(),
            Row::Reference => self.op.name().into(),
            Row::Decomposed => format!("{} (decomposed)", self.op.name()),
        }
    }

    pub(super) fn kernel(&self) -> Option<&'static dyn Kernel> {
        if let Row::Kernel(kernel) = self.row { Some(kernel) } else { None }
    }

    pub(super) fn kernel_id(&self) -> Option<String> {
        self.kernel().map(|kernel| kernel.id())
    }

    fn grade(&self) -> Grade {
        self.kernel().map_or(Grade::Exact, |kernel| kernel.grade())
    }

    /// Notes a case that was not taken. The row has the kernel's name already, so the reason loses it.
    pub(super) fn decline(&mut self, reason: &str, case: impl FnOnce() -> String) {
        let prefix = self.kernel_id().map(|id| id + ": ").unwrap_or_default();
        self.declines.add(reason.strip_prefix(&prefix).unwrap_or(reason), case);
    }

    /// The row at work on a case, for a worker to announce.
    pub(super) fn doing(&self, case: String, replay: String) -> Doing {
        Doing {
            op: Some(self.op.name().into()),
            kernel: self.kernel_id(),
            grade: self.grade(),
            is_long: false,
            ..Doing::whole(&self.target.name, &self.name(), &case, replay)
        }
    }

    pub(super) fn outcome(&self, status: Status) -> Outcome {
        Outcome {
            op: Some(self.op.name().into()),
            grade: self.grade(),
            cases: self.cases,
            declined: self.declines.count(),
            declines: self.declines.clone(),
            optional: self.kernel().is_some(),
            errors: (self.errors.elements() > 0).then(|| self.errors.clone()),
            ..Outcome::new(&self.target.name, &self.name(), status)
        }
    }
}
