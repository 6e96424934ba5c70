//! What a run found.

mod certificate;
mod declines;
mod energy;
mod errors;
mod markup;
mod table;
pub(crate) mod wire;

use std::collections::BTreeMap;

pub(crate) use certificate::{Certificate, PluginEntry};
pub use certificate::{DeviceEntry, Selection, set_program};
pub(crate) use declines::Declines;
pub use energy::{Benchmark, DeviceEnergy, Spread};
pub use errors::Errors;
use isobit_core::{Grade, Tensor};
use serde_json::{Value, json};
pub use table::LiveTable;

use crate::checks::Trial;
use crate::example::sole_call;

/// The outcomes of a run. It prints as a table, followed by what was declined, each skip and each failure.
#[derive(Clone, Debug)]
pub struct Report {
    certificate: Certificate,
    devices: Vec<DeviceEntry>,
    outcomes: Vec<Outcome>,
    energy: Vec<DeviceEnergy>,
}

/// One kernel or check on one device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The backend, and which of its devices.
    pub device: String,
    /// The kernel's name, or the check's.
    pub name: String,
    /// The op, unless the check is of the whole device.
    pub op: Option<String>,
    /// The oracle that judged it.
    pub grade: Grade,
    /// The verdict.
    pub status: Status,
    /// How many cases it passed.
    pub cases: usize,
    /// How many more it was offered and did not take.
    pub declined: usize,
    pub(crate) declines: Declines,
    /// On ordinary data: a bounded kernel's distance from the reference, or the reference's from f64.
    #[doc(hidden)]
    pub errors: Option<Errors>,
    /// Whether skipping it leaves the device complete. A primitive that lacks a kernel has its own row.
    pub(crate) optional: bool,
}

/// A verdict.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Status {
    /// Every case that it took was right.
    Passed,
    /// It did not run, for this reason. A skip is not a pass.
    Skipped(String),
    /// A case was wrong.
    Failed(Box<Failure>),
}

/// The smallest failing case that was found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Failure {
    /// The case's name, for [`Suite::case`](crate::Suite::case). Empty if no case is to blame.
    pub case: String,
    /// The op with its types and attributes.
    pub call: Option<String>,
    /// Which check failed, such as `bits`, `bound`, `repeat`, `threads`, `together`, `self-test` or `crash`.
    pub check: String,
    /// What it saw.
    pub detail: String,
    /// The command that runs the case again.
    pub replay: String,
    /// The case's inputs.
    pub inputs: Vec<Tensor>,
    /// The reference's outputs.
    pub expected: Vec<Tensor>,
}

impl Failure {
    /// Whether the kernel took no case, so that nothing is known of it.
    #[doc(hidden)]
    pub fn is_unreached(&self) -> bool {
        self.check == "reach"
    }

    pub(crate) fn new(case: &str, check: &str, detail: String, replay: String) -> Self {
        Self {
            case: case.into(),
            call: None,
            check: check.into(),
            detail,
            replay,
            inputs: Vec::new(),
            expected: Vec::new(),
        }
    }

    /// Adds a trial's call, its inputs and the reference's outputs.
    pub(crate) fn with_operands(self, trial: &Trial<'_>) -> Self {
        Self {
            call: sole_call(&trial.graph, trial.op.name()).map(ToString::to_string),
            inputs: trial.operands().into_iter().flatten().map(|(tensor, _)| tensor).collect(),
            expected: trial.expected().map(<[_]>::to_vec).unwrap_or_default(),
            ..self
        }
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}: {}", self.check, self.detail.trim_end())?;
        let lines = [
            ("case", self.case.as_str()),
            ("call", self.call.as_deref().unwrap_or_default()),
            ("replay", &self.replay),
        ];
        lines
            .iter()
            .filter(|(_, text)| !text.is_empty())
            .try_for_each(|(label, text)| write!(f, "\n{label}: {text}"))
    }
}

impl Outcome {
    pub(crate) fn new(device: &str, name: &str, status: Status) -> Self {
        Self {
            device: device.into(),
            name: name.into(),
            op: None,
            grade: Grade::Exact,
            status,
            cases: 0,
            declined: 0,
            declines: Declines::default(),
            errors: None,
            optional: false,
        }
    }

    pub(crate) fn failed(device: &str, name: &str, failure: Failure) -> Self {
        Self::new(device, name, Status::Failed(Box::new(failure)))
    }

    /// The failure, if it failed.
    pub fn failure(&self) -> Option<&Failure> {
        if let Status::Failed(failure) = &self.status { Some(failure) } else { None }
    }

    fn is_about_device(&self) -> bool {
        self.name == "device" && self.op.is_none()
    }

    fn skip(&self) -> Option<&str> {
        if let Status::Skipped(reason) = &self.status { Some(reason) } else { None }
    }

    fn json(&self) -> Value {
        let failure = |failure: &Failure| {
            let Failure { case, call, check, detail, replay, .. } = failure;
            json!({ "case": case, "call": call, "check": check, "detail": detail, "replay": replay, "text": failure.to_string() })
        };
        json!({
            "device": self.device,
            "name": self.name,
            "op": self.op,
            "grade": self.grade.to_string(),
            "precision": precision(self.grade),
            "status": if self.failure().is_some() { "failed" } else if self.skip().is_some() { "skipped" } else { "passed" },
            "cases": self.cases,
            "declined": self.declined,
            "declined_for": self.declines,
            "reason": self.skip(),
            "failure": self.failure().map(failure),
            "worst_ulps": self.errors.as_ref().map(Errors::worst_ulps),
            "ulp_histogram": self.errors.as_ref().map(Errors::histogram),
        })
    }
}

/// A bounded kernel's formats, as `--precision` takes them.
fn precision(grade: Grade) -> Option<String> {
    let Grade::Bounded(precision) = grade else { return None };
    let formats =
        format!("{:?},{:?},{:?}", precision.input, precision.accumulator, precision.output);
    Some(formats.to_lowercase() + if precision.flushes { ",flush" } else { "" })
}

/// A name and, for each device, the index of its outcome.
type Row<'a> = (&'a str, Vec<Option<usize>>);

impl Report {
    pub(crate) fn new(
        certificate: Certificate,
        devices: Vec<DeviceEntry>,
        outcomes: Vec<Outcome>,
        energy: Vec<DeviceEnergy>,
    ) -> Self {
        Self { certificate, devices, outcomes, energy }
    }

    /// Each device's benchmarks, if [they were asked for](crate::Suite::energy).
    #[doc(hidden)]
    pub fn energy(&self) -> &[DeviceEnergy] {
        &self.energy
    }

    /// Every outcome.
    pub fn outcomes(&self) -> &[Outcome] {
        &self.outcomes
    }

    /// How many passed.
    pub fn passed(&self) -> usize {
        self.outcomes.len() - self.failed() - self.skipped()
    }

    /// How many failed.
    pub fn failed(&self) -> usize {
        self.outcomes.iter().filter_map(Outcome::failure).count()
    }

    /// How many were skipped.
    pub fn skipped(&self) -> usize {
        self.outcomes.iter().filter_map(Outcome::skip).count()
    }

    /// Whether nothing failed and something passed. Skips alone are not a pass.
    pub fn is_pass(&self) -> bool {
        self.failed() == 0 && self.passed() > 0
    }

    /// Whether it is a pass in which nothing was skipped, apart from devices that this machine lacks
    /// and kernels that are meant for other devices.
    /// For a run of every op, this means that the backends are complete.
    pub fn is_complete_pass(&self) -> bool {
        let is_gap = |outcome: &Outcome| {
            outcome.skip().is_some() && !outcome.is_about_device() && !outcome.optional
        };
        self.is_pass() && !self.outcomes.iter().any(is_gap)
    }

    /// What was checked, by which release and on what, the counts, and every result, as JSON.
    pub fn to_json(&self) -> String {
        self.json().to_string()
    }

    fn json(&self) -> Value {
        let descriptions: BTreeMap<_, _> =
            self.devices.iter().map(|device| (&device.name, &device.description)).collect();
        let details: BTreeMap<_, _> =
            self.devices.iter().map(|device| (&device.name, &device.details)).collect();
        let mut json = self.certificate.json();
        json["devices"] = json!(descriptions);
        json["device_details"] = json!(details);
        json["passed"] = self.passed().into();
        json["failed"] = self.failed().into();
        json["skipped"] = self.skipped().into();
        json["results"] = self.outcomes.iter().map(Outcome::json).collect();
        json["energy"] = self.energy.iter().map(DeviceEnergy::json).collect();
        json
    }

    /// The devices that ran anything, and a row for each kernel or check.
    fn matrix(&self) -> (Vec<&str>, Vec<Row<'_>>) {
        let mut devices: Vec<&str> = Vec::new();
        for outcome in self.outcomes.iter().filter(|outcome| !outcome.is_about_device()) {
            if !devices.contains(&outcome.device.as_str()) {
                devices.push(&outcome.device);
            }
        }
        let rows = rows(&self.outcomes, &devices);
        (devices, rows)
    }
}

/// Outcomes by op and name, with a column for each of `devices`.
fn rows<'a>(outcomes: &'a [Outcome], devices: &[&str]) -> Vec<Row<'a>> {
    let mut rows = BTreeMap::new();
    for (index, outcome) in
        outcomes.iter().enumerate().filter(|(_, outcome)| !outcome.is_about_device())
    {
        if let Some(column) = devices.iter().position(|&device| device == outcome.device) {
            let key = (outcome.op.is_none(), outcome.op.as_deref(), outcome.name.as_str());
            rows.entry(key).or_insert_with(|| vec![None; devices.len()])[column] = Some(index);
        }
    }
    rows.into_iter().map(|((.., name), cells)| (name, cells)).collect()
}

/// Names come from plug-ins. Control characters would steer a terminal, and XML cannot hold them.
fn printable(text: &str) -> String {
    let is_unsafe = |c: char| c.is_control() && c != '\n' || matches!(c, '\u{fffe}' | '\u{ffff}');
    text.replace(is_unsafe, "\u{fffd}")
}
