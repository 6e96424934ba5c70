//! Running each task in a process of its own, so that a kernel that crashes or hangs fails alone.
//!
//! A worker reads one request from stdin. It writes a line before each case, and a last one with its result. When it
//! dies or falls silent, its latest line names the culprit, and the task starts again without that.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use isobit_core::{Error, ErrorKind, Grade, Registry, Result};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Progress, Run, Suite, Task, run_all};
use crate::report::wire::{self, Sent};
use crate::{Failure, Outcome, Report, Status};

/// Starts the lines that are ours, since a plug-in may print too.
const MARK: &str = "\u{1}isobit ";
/// A check of a whole device is hundreds of cases under one name.
const WHOLE_DEVICE: u32 = 20;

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
    pub(super) replay: String,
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
            replay,
        }
    }

    /// Loading, opening and closing, which no task can do without.
    fn setting_up() -> Self {
        Self::whole("plug-in", "loading, opening or closing", "", String::new())
    }

    fn failed(&self, check: &str, detail: String) -> Outcome {
        let failure = Failure::new(&self.case, check, detail, self.replay.clone());
        let outcome = Outcome::new(&self.device, &self.row, Status::Failed(Box::new(failure)));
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
    devices: Vec<(String, String)>,
    tasks: Vec<Task>,
    /// The backend and the name of each kernel that is not linked.
    loaded: Vec<[String; 2]>,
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
            let (targets, absent) = suite.open(&registry)?;
            let run = Run { culprits: Some(&culprits), ..Run::new(&suite, &registry, targets)? };
            let linked: Vec<_> =
                Registry::linked()?.kernels().iter().map(|kernel| kernel.id()).collect();
            let loaded = registry.kernels().iter().filter(|kernel| !linked.contains(&kernel.id()));
            let loaded =
                loaded.map(|kernel| [kernel.backend(), kernel.name()].map(String::from)).collect();
            let reply = match task {
                Some(task) => Reply {
                    outcomes: run.perform(&task)?.into_iter().map(Sent).collect(),
                    ..Reply::default()
                },
                None => run.check_names().map(|()| Reply {
                    outcomes: absent.into_iter().map(Sent).collect(),
                    devices: run.devices(),
                    tasks: run.tasks(),
                    loaded,
                })?,
            };
            run.announce(Doing::setting_up);
            Ok(reply)
        };
        say(&Line::Done(work().map_err(|error: Error| error.to_string())));
    }

    /// [`Self::run_with_progress`], in processes that `worker` starts and that call [`Self::serve`]. A case that takes
    /// longer than `timeout` has hung. Only benchmarks, of kernels that passed, run in this process.
    #[doc(hidden)]
    pub fn run_isolated(
        &self,
        worker: impl Fn() -> Command + Sync,
        timeout: Duration,
        progress: impl Fn(&Progress<'_>) + Sync,
    ) -> Result<Report> {
        let Reply { outcomes, devices, tasks, loaded } =
            match ask(worker(), &Request { task: None, culprits: Vec::new() }, timeout)? {
                Ok(reply) => reply,
                Err(lost) => {
                    return Ok(Report::new(self.seed, Vec::new(), vec![lost.1], Vec::new()));
                }
            };
        let mut outcomes = received(outcomes);
        let culprits = Mutex::new(Vec::<Doing>::new());
        let culprits = || culprits.lock();
        let perform = |task: &Task| {
            let mut failures = Vec::new();
            loop {
                let request = Request { task: Some(task.clone()), culprits: culprits().clone() };
                let (doing, failure) = match ask(worker(), &request, timeout)? {
                    Ok(reply) => return Ok([failures, received(reply.outcomes)].concat()),
                    Err(lost) => *lost,
                };
                failures.push(failure);
                let others = devices
                    .iter()
                    .map(|(name, _)| name)
                    .filter(|&name| *name != doing.device && doing.kernel.is_some());
                for other in others.filter(|other| backend_of(other) == backend_of(&doing.device)) {
                    let reason = Status::Skipped(format!("it was lost on {}", doing.device));
                    failures.push(Outcome {
                        op: doing.op.clone(),
                        ..Outcome::new(other, &doing.row, reason)
                    });
                }
                if doing.case.is_empty() {
                    return Ok(failures);
                }
                culprits().push(doing);
            }
        };
        // Later stages run on the kernels of earlier ones, so they wait until the culprits among those are known.
        let mut before = 0;
        for stage in tasks.chunk_by(|a, b| std::mem::discriminant(a) == std::mem::discriminant(b)) {
            let progress = |own: &Progress<'_>| {
                progress(&Progress { done: before + own.done, total: tasks.len(), ..*own })
            };
            outcomes.extend(run_all(stage, &perform, &progress)?);
            before += stage.len();
        }
        let is_loaded = |outcome: &Outcome| {
            loaded.iter().any(|[backend, name]| {
                backend == backend_of(&outcome.device) && *name == outcome.name
            })
        };
        if !outcomes.iter().any(is_loaded)
            && !tasks.iter().any(|task| matches!(task, Task::Device(_)))
        {
            let ids: Vec<_> = loaded.iter().map(|id| id.join("/")).collect();
            let detail =
                format!("this run checks none of its kernels, which are {}", ids.join(", "));
            outcomes.push(
                Doing::whole("plug-in", "kernels", "", String::new()).failed("reach", detail),
            );
        }
        let mut energy = Vec::new();
        if self.energy {
            let registry = self.ungated()?;
            energy = Run::new(self, &registry, self.open(&registry)?.0)?
                .benchmark(&mut outcomes, &progress)?;
        }
        Ok(Report::new(self.seed, devices, outcomes, energy))
    }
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
    let ((send, lines), stdout) = (mpsc::channel(), child.stdout.take());
    std::thread::spawn(move || {
        let texts = stdout
            .into_iter()
            .flat_map(|stdout| BufReader::new(stdout).split(b'\n').map_while(Result::ok));
        let mut ours = texts.filter_map(|text| {
            serde_json::from_str::<Line>(String::from_utf8_lossy(&text).split_once(MARK)?.1).ok()
        });
        ours.try_for_each(|line| send.send(line).ok())
    });

    let (mut doing, mut reply) = (Doing::setting_up(), None);
    let silence = loop {
        let is_whole_device = doing.op.is_none() && !doing.case.is_empty();
        let limit = timeout.saturating_mul(if is_whole_device { WHOLE_DEVICE } else { 1 });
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
