//! Running each task in a process of its own, so that a kernel that crashes or hangs fails alone.
//!
//! A worker reads one request from stdin. It writes a line before each case, and a last one with its result. When it
//! dies or falls silent, its latest line names the culprit, and the task starts again without that.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use isobit_core::{Error, ErrorKind, Grade, Result};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Event, Observer, Progress, Run, Suite, Task, run_all};
use crate::report::wire::{self, Sent};
use crate::report::{DeviceEntry, PluginEntry};
use crate::{Failure, Outcome, Report, Status};

/// Starts the lines that are ours, since a plug-in may print too.
const MARK: &str = "\u{1}isobit ";
/// How many times the timeout a check gets that is hundreds of steps under one name.
const LONG: u32 = 20;

const SETTING_UP: &str = "loading, opening or closing";

/// What a worker is about to run.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Doing {
    pub(super) device: String,
    pub(super) row: String,
    pub(super) op: Option<String>,
    /// Its id.
    pub(super) kernel: Option<String>,
    #[serde(with = "wire::grade")]
    pub(super) grade: Grade,
    pub(super) case: String,
    pub(super) call: Option<String>,
    pub(super) replay: String,
    pub(super) is_long: bool,
}

impl Doing {
    /// A row that is about a whole device.
    pub(super) fn whole(device: &str, row: &str, case: &str, replay: String) -> Self {
        Self {
            device: device.into(),
            row: row.into(),
            op: None,
            kernel: None,
            grade: Grade::Exact,
            case: case.into(),
            call: None,
            replay,
            is_long: true,
        }
    }

    /// Loading, opening and closing, which no task can do without.
    fn setting_up() -> Self {
        Self { is_long: false, ..Self::whole("plug-in", SETTING_UP, "", String::new()) }
    }

    fn failed(&self, check: &str, detail: String) -> Outcome {
        let failure = Failure::new(&self.case, check, detail, self.replay.clone());
        let outcome = Outcome::failed(
            &self.device,
            &self.row,
            Failure { call: self.call.clone(), ..failure },
        );
        Outcome { op: self.op.clone(), grade: self.grade, ..outcome }
    }
}

#[derive(Serialize, Deserialize)]
struct Request {
    /// With none, the worker only opens the devices and lists the tasks.
    task: Option<Task>,
    culprits: Vec<Doing>,
}

#[derive(Default, Serialize, Deserialize)]
struct Reply {
    outcomes: Vec<Sent>,
    devices: Vec<DeviceEntry>,
    tasks: Vec<Task>,
    plugins: Vec<PluginEntry>,
}

#[derive(Serialize, Deserialize)]
enum Line {
    Doing(Doing),
    Done(Result<Reply, String>),
}

fn say(line: &Line) {
    let said = serde_json::to_string(line).map_err(std::io::Error::from);
    if said.and_then(|text| writeln!(std::io::stdout(), "{MARK}{text}")).is_err() {
        // Whoever asked has gone.
        std::process::exit(2);
    }
}

impl Run<'_> {
    /// Whether a row has crashed or hung before.
    pub(super) fn is_culprit(&self, device: &str, row: &str) -> bool {
        self.culprits
            .into_iter()
            .flatten()
            .any(|culprit| culprit.device == device && culprit.row == row)
    }

    pub(super) fn announce(&self, doing: impl FnOnce() -> Doing) {
        if self.culprits.is_some() {
            say(&Line::Doing(doing()));
        }
    }
}

impl Suite {
    /// The whole life of a worker. `make` loads the plug-ins, and gives the suite that was asked for.
    #[doc(hidden)]
    pub fn serve(make: impl FnOnce() -> Result<Self>) {
        let work = || {
            let request = serde_json::from_str(
                &std::io::stdin().lines().next().and_then(Result::ok).unwrap_or_default(),
            );
            // Stdin closes when whoever asked has gone, which a kernel that hangs would not notice.
            std::thread::spawn(|| {
                std::io::stdin().lines().for_each(drop);
                std::process::exit(2)
            });
            let Request { task, culprits } =
                request.map_err(|error| Error::invalid(format!("not a request: {error}")))?;
            let suite = make()?;
            let mut registry = suite.ungated()?;
            registry.retain_kernels(|kernel| {
                culprits.iter().all(|culprit| culprit.kernel != Some(kernel.id()))
            });
            let (run, opening) = Run::open(&suite, &registry)?;
            let run = Run { culprits: Some(&culprits), ..run };
            let reply = match task {
                Some(task) => {
                    // A device may fail its self-test only now and then.
                    let failures =
                        opening.into_iter().filter(|outcome| outcome.failure().is_some());
                    let outcomes = failures.chain(run.perform(&task)?).map(Sent).collect();
                    Reply { outcomes, devices: run.devices(), ..Reply::default() }
                }
                None => run.check_names().map(|()| Reply {
                    outcomes: opening.into_iter().map(Sent).collect(),
                    devices: run.devices(),
                    tasks: run.tasks(),
                    plugins: PluginEntry::all(&registry),
                })?,
            };
            run.announce(Doing::setting_up);
            Ok(reply)
        };
        say(&Line::Done(work().map_err(|error: Error| error.to_string())));
    }

    /// [`Self::run_observed`], in processes that `worker` starts and that call [`Self::serve`]. A case that takes
    /// longer than `timeout` has hung. Only benchmarks, of kernels that passed, run in this process.
    #[doc(hidden)]
    pub fn run_isolated(
        &self,
        worker: impl Fn() -> Command + Sync,
        timeout: Duration,
        observer: &Observer<'_>,
    ) -> Result<Report> {
        let listing = Request { task: None, culprits: Vec::new() };
        let Reply { outcomes, devices, tasks, plugins } = match ask(worker(), &listing, timeout)? {
            Ok(reply) => reply,
            Err(lost) => {
                return Ok(Report::new(
                    self.certificate(Vec::new()),
                    Vec::new(),
                    vec![lost.1],
                    Vec::new(),
                ));
            }
        };
        let mut outcomes = received(outcomes);
        observer(Event::Opened(&devices));
        observer(Event::Finished(&outcomes));

        let known = Mutex::new(Known { devices: devices.clone(), opening: outcomes.clone() });
        let culprits = Mutex::new(Vec::new());
        let perform = |task: &Task| {
            let mut failures = Vec::new();
            loop {
                let request =
                    Request { task: Some(task.clone()), culprits: culprits.lock().clone() };
                let (doing, failure) = match ask(worker(), &request, timeout)? {
                    Ok(reply) => return Ok([failures, known.lock().news(reply)].concat()),
                    Err(lost) => *lost,
                };
                failures.push(failure);
                failures.extend(skips_elsewhere(&doing, &devices));
                if doing.row == SETTING_UP {
                    return Ok(failures);
                }
                culprits.lock().push(doing);
            }
        };
        // Later stages run on the kernels of earlier ones, so they wait until the culprits among those are known.
        let mut before = 0;
        for stage in tasks.chunk_by(|a, b| std::mem::discriminant(a) == std::mem::discriminant(b)) {
            let observer = |event: Event<'_>| match event {
                Event::Started(own) => {
                    observer(Event::Started(Progress {
                        done: before + own.done,
                        total: tasks.len(),
                        ..own
                    }));
                }
                other => observer(other),
            };
            outcomes.extend(run_all(stage, &perform, &observer)?);
            before += stage.len();
        }
        if !tasks.iter().any(|task| matches!(task, Task::Device(_))) {
            let unchecked = unchecked(&plugins, &outcomes);
            outcomes.extend(unchecked);
        }

        let mut energy = Vec::new();
        if self.energy {
            let registry = self.ungated()?;
            energy = Run::open(self, &registry)?.0.benchmark(&mut outcomes, observer)?;
        }
        Ok(Report::new(self.certificate(plugins), known.into_inner().devices, outcomes, energy))
    }
}

/// What the workers have said of the devices, which each of them opens again.
struct Known {
    devices: Vec<DeviceEntry>,
    /// The outcomes of opening them, which are reported once.
    opening: Vec<Outcome>,
}

impl Known {
    /// A task's outcomes, with a failure for each device that it did not find, less what has been reported.
    fn news(&mut self, reply: Reply) -> Vec<Outcome> {
        let mut outcomes = received(reply.outcomes);
        for known in &mut self.devices {
            let Some(device) = reply.devices.iter().find(|device| device.name == known.name) else {
                let detail = "it opened as the run began, and later did not".into();
                outcomes.push(Outcome::failed(
                    &known.name,
                    "opening",
                    Failure::new("", "device", detail, String::new()),
                ));
                continue;
            };
            for detail in &device.details {
                if !known.details.contains(detail) {
                    known.details.push(detail.clone());
                }
            }
        }
        outcomes.retain(|outcome| {
            if outcome.op.is_some() || outcome.failure().is_none() {
                return true;
            }
            let is_same = |known: &Outcome| {
                known.device == outcome.device
                    && known.name == outcome.name
                    && known.failure().is_some()
            };
            let is_new = !self.opening.iter().any(is_same);
            self.opening.push(outcome.clone());
            is_new
        });
        outcomes
    }
}

/// A kernel that was lost on one device is not tried on its backend's others.
fn skips_elsewhere(lost: &Doing, devices: &[DeviceEntry]) -> Vec<Outcome> {
    let mut skips = Vec::new();
    for DeviceEntry { name, .. } in devices {
        if lost.kernel.is_some()
            && *name != lost.device
            && backend_of(name) == backend_of(&lost.device)
        {
            let reason = Status::Skipped(format!("it was lost on {}", lost.device));
            skips.push(Outcome { op: lost.op.clone(), ..Outcome::new(name, &lost.row, reason) });
        }
    }
    skips
}

/// A failure, if nothing has failed and no kernel of the plug-ins has passed. The built-in kernels' passes must not
/// stand for theirs.
fn unchecked(plugins: &[PluginEntry], outcomes: &[Outcome]) -> Option<Outcome> {
    if outcomes.iter().any(|outcome| outcome.failure().is_some()) {
        return None;
    }
    let ids: Vec<&str> =
        plugins.iter().flat_map(|plugin| &plugin.kernels).map(String::as_str).collect();
    for outcome in outcomes.iter().filter(|outcome| !matches!(outcome.status, Status::Skipped(_))) {
        if ids.contains(&format!("{}/{}", backend_of(&outcome.device), outcome.name).as_str()) {
            return None;
        }
    }
    let detail = format!("this run checks none of its kernels, which are {}", ids.join(", "));
    Some(Doing::whole("plug-in", "kernels", "", String::new()).failed("reach", detail))
}

fn received(outcomes: Vec<Sent>) -> Vec<Outcome> {
    outcomes.into_iter().map(|sent| sent.0).collect()
}

/// A device's name starts with its backend's.
fn backend_of(device: &str) -> &str {
    device.split(' ').next().unwrap_or(device)
}

/// A worker's reply, or what it was doing when it was lost, and that as a failure.
fn ask(
    mut command: Command,
    request: &Request,
    timeout: Duration,
) -> Result<Result<Reply, Box<(Doing, Outcome)>>> {
    let cannot = |error: std::io::Error| {
        Error::new(ErrorKind::Io, format!("cannot run a worker process: {error}"))
    };
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().map_err(cannot)?;
    // A worker that has died already is found out below.
    let mut stdin = child.stdin.take();
    let _ = stdin
        .as_mut()
        .map(|stdin| writeln!(stdin, "{}", serde_json::to_string(request).unwrap_or_default()));
    let (send, lines) = mpsc::channel();
    let stdout = child.stdout.take();
    std::thread::spawn(move || {
        let texts = stdout
            .into_iter()
            .flat_map(|stdout| BufReader::new(stdout).split(b'\n').map_while(Result::ok));
        let mut ours = texts.filter_map(|text| {
            serde_json::from_str::<Line>(String::from_utf8_lossy(&text).split_once(MARK)?.1).ok()
        });
        ours.try_for_each(|line| send.send(line).ok())
    });

    let mut doing = Doing::setting_up();
    let mut reply = None;
    let silence = loop {
        let limit = timeout.saturating_mul(if doing.is_long { LONG } else { 1 });
        match lines.recv_timeout(limit) {
            Ok(Line::Doing(next)) => doing = next,
            Ok(Line::Done(result)) => reply = Some(result),
            Err(error) => break (error == RecvTimeoutError::Timeout).then_some(limit),
        }
    };
    // A process that has closed stdout is ending, or has already.
    let deadline = Instant::now() + if silence.is_some() { Duration::ZERO } else { timeout };
    while child.try_wait().map_err(cannot)?.is_none() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
    let status = child.kill().and_then(|()| child.wait()).map_err(cannot)?;
    let failure = match (reply, silence) {
        (Some(Err(error)), _) => return Err(Error::invalid(error)),
        (Some(Ok(reply)), None) if status.success() => return Ok(Ok(reply)),
        (_, Some(limit)) => doing.failed("hang", format!("it had not finished after {limit:?}")),
        (_, None) => doing.failed("crash", format!("its process ended with {status}")),
    };
    Ok(Err(Box::new((doing, failure))))
}
