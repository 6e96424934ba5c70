//! The thread that runs the model. It takes new answers between steps, and drops those whose client has left.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use isobit::models::{Batch, BatchStatus, Completion, Model, Token};
use isobit::{Error, ErrorKind, Reason, Result};
use parking_lot::Mutex;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::error::{ApiError, ApiResult};

/// Waking the HTTP thread takes a core from the model for a moment, so tokens wait this long to be sent together. An answer's
/// first token and its end do not.
const SEND_PERIOD: Duration = Duration::from_millis(50);
const STOPPED: &str = "the scheduler has stopped";

/// What happened to one of a request's answers.
pub(crate) enum Event {
    /// Only for a request that streams.
    Token(Token),
    Ended(Box<Completion>),
}

/// The events of a request, each with its answer's index. Dropping this cancels the request.
pub(crate) struct Events {
    receiver: UnboundedReceiver<Result<(usize, Event)>>,
    has_schema: bool,
}

impl Events {
    /// The caller stops after the last answer has ended.
    pub(crate) async fn next(&mut self) -> ApiResult<(usize, Event)> {
        match self.receiver.recv().await {
            // A schema can pass the limits on its work in the middle of an answer, and would do so again.
            Some(event) if self.has_schema => Ok(event?),
            Some(event) => event.map_err(ApiError::internal),
            None => Err(ApiError::internal(STOPPED)),
        }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Report {
    pub(crate) batch: BatchStatus,
    pub(crate) cancelled: u64,
    pub(crate) first_tokens: u64,
    /// From each answer's arrival to its first token.
    pub(crate) first_token_time: Duration,
    failure: Option<Error>,
}

pub(crate) struct Scheduler {
    requests: Sender<(Vec<Completion>, Client)>,
    report: Arc<Mutex<Report>>,
    thread: JoinHandle<()>,
}

#[derive(Clone)]
struct Client {
    events: UnboundedSender<Result<(usize, Event)>>,
    streams: bool,
    arrival: Instant,
}

impl Scheduler {
    pub(crate) fn start(model: &Model, width: usize) -> Result<Self> {
        let mut batch = model.batch(width)?;
        batch.keep_prefixes();
        batch.guard_prompts();
        batch.warm_up()?;
        let report = Arc::new(Mutex::new(Report { batch: batch.status(), ..Report::default() }));
        let (requests, receiver) = channel();
        let runner = Runner {
            batch,
            answers: BTreeMap::new(),
            unsent: Vec::new(),
            next_send: Instant::now(),
            report: report.clone(),
        };
        let thread =
            std::thread::Builder::new().name("scheduler".into()).stack_size(crate::STACK_BYTES);
        let thread = thread
            .spawn(move || runner.run(&receiver))
            .map_err(|error| crate::io_error("start a thread", error))?;
        Ok(Self { requests, report, thread })
    }

    pub(crate) fn submit(&self, completions: Vec<Completion>, streams: bool) -> Events {
        let has_schema = completions.iter().any(|own| own.options().json_schema.is_some());
        let (events, receiver) = unbounded_channel();
        // If the thread has stopped, the events end at once.
        let _ =
            self.requests.send((completions, Client { events, streams, arrival: Instant::now() }));
        Events { receiver, has_schema }
    }

    pub(crate) fn report(&self) -> Report {
        self.report.lock().clone()
    }

    pub(crate) fn failure(&self) -> Option<Error> {
        let stopped = || Error::new(ErrorKind::Device, STOPPED);
        self.thread.is_finished().then(|| self.report().failure.unwrap_or_else(stopped))
    }
}

struct Runner {
    batch: Batch,
    /// The client and the index of each answer, by its number in the batch.
    answers: BTreeMap<usize, (Client, usize)>,
    /// Tokens of streams, each with its answer's number.
    unsent: Vec<(usize, Token)>,
    next_send: Instant,
    report: Arc<Mutex<Report>>,
}

impl Runner {
    fn run(mut self, requests: &Receiver<(Vec<Completion>, Client)>) {
        while self.report.lock().failure.is_none() {
            if self.answers.is_empty() {
                let Ok(request) = requests.recv() else { return };
                self.add(request);
            }
            requests.try_iter().for_each(|request| self.add(request));
            self.drop_abandoned();
            let tokens = self.batch.step();
            // A client that has its answer must find it counted.
            self.report.lock().batch = self.batch.status();
            for (number, token) in tokens {
                self.deliver(number, token);
            }
            if Instant::now() >= self.next_send {
                self.send_tokens();
            }
            self.deliver_ended();
        }
    }

    fn add(&mut self, (completions, client): (Vec<Completion>, Client)) {
        for (index, completion) in completions.into_iter().enumerate() {
            self.answers.insert(self.batch.add_completion(completion), (client.clone(), index));
        }
    }

    fn drop_abandoned(&mut self) {
        for (number, _) in self.answers.extract_if(.., |_, (client, _)| client.events.is_closed()) {
            self.batch.remove(number);
            self.report.lock().cancelled += 1;
        }
    }

    fn deliver(&mut self, number: usize, token: Result<Token>) {
        let Some((client, _)) = self.answers.get(&number) else { return };
        match token {
            Ok(token) => {
                let completion = self.batch.completion(number);
                let is_first = completion.is_some_and(|own| own.tokens().len() == 1);
                if is_first {
                    let mut report = self.report.lock();
                    report.first_tokens += 1;
                    report.first_token_time += client.arrival.elapsed();
                }
                if client.streams {
                    self.unsent.push((number, token));
                    if is_first || completion.is_some_and(|own| own.stop().is_some()) {
                        self.next_send = Instant::now();
                    }
                }
            }
            Err(error) => {
                if error.reason() == Some(&Reason::DeviceLost) {
                    self.report.lock().failure = Some(error.clone());
                }
                let _ = client.events.send(Err(error));
                self.answers.remove(&number);
                self.batch.remove(number);
            }
        }
    }

    fn send_tokens(&mut self) {
        for (number, token) in self.unsent.drain(..) {
            if let Some((client, index)) = self.answers.get(&number) {
                // A client that has left is found before the next step.
                let _ = client.events.send(Ok((*index, Event::Token(token))));
            }
        }
        self.next_send = Instant::now() + SEND_PERIOD;
    }

    fn deliver_ended(&mut self) {
        self.answers.retain(|&number, (client, index)| {
            let has_ended = self.batch.completion(number).is_some_and(|own| own.stop().is_some());
            if has_ended && let Some(completion) = self.batch.remove(number) {
                let _ = client.events.send(Ok((*index, Event::Ended(Box::new(completion)))));
            }
            !has_ended
        });
    }
}
