//! Answering JSON Lines: requests are read as they come, decoded in a batch, and answered in their order.

use std::collections::{BTreeSet, VecDeque};
use std::io::Read;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::time::Instant;

use isobit_core::{Error, ErrorKind, Result};
use isobit_energy::MeanEnergy;
use isobit_formats::text::Lines;
use isobit_runtime::{Detail, Recording};
use serde::{Deserialize, Serialize};

use crate::response::to_json_line;
use crate::{Batch, Choice, Completion, Model, RawJson, Request, Response, ResponseOptions};

/// The most lines that wait for an earlier line's answer. Past this, reading pauses.
const MAX_PENDING: usize = 4096;
const READ_AHEAD_LINES: usize = 8;

/// The answer to one line, or one of its `n` answers.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LineResponse {
    /// The line's number, from 1.
    pub line: usize,
    /// The request's `id`, which is kept even if the rest of the line is wrong.
    pub id: Option<RawJson>,
    /// The response, or why this line has none.
    pub result: Result<Response>,
    /// `None` if the line got an error.
    answered: Option<(Request, Completion)>,
}

impl LineResponse {
    /// If the line was answered, its request with the defaults filled in.
    pub fn request(&self) -> Option<&Request> {
        self.answered.as_ref().map(|(request, _)| request)
    }

    /// If the line was answered, what it generated. A receipt is made from this and the request.
    pub fn completion(&self) -> Option<&Completion> {
        self.answered.as_ref().map(|(_, completion)| completion)
    }

    /// One line of JSON: the response, or the `id`, the `error` and the `line`.
    pub fn to_json(&self) -> String {
        #[derive(Serialize)]
        struct Failure<'a> {
            #[serde(skip_serializing_if = "Option::is_none")]
            id: &'a Option<RawJson>,
            error: String,
            line: usize,
        }
        match &self.result {
            Ok(response) => response.to_json(),
            Err(error) => {
                to_json_line(&Failure { id: &self.id, error: error.to_string(), line: self.line })
            }
        }
    }
}

/// An iterator over the answers to JSON Lines, in their order. Blank lines are skipped.
///
/// A bad line spoils only its own [answer](LineResponse::result). An `Err` means that the input could not be read any
/// further, and comes after the answers to all the lines before it.
pub struct LineResponses {
    defaults: Request,
    options: ResponseOptions,
    /// `None` once the input has ended.
    input: Option<Receiver<Result<InputLine>>>,
    input_error: Option<Error>,
    batch: Batch,
    width: usize,
    pending: VecDeque<PendingLine>,
    /// The numbers in the batch of the prompts that have not ended.
    running: BTreeSet<usize>,
    start: Instant,
    recording: Option<Recording>,
    tokens: usize,
}

struct InputLine {
    number: usize,
    /// An error if the line is not text.
    text: Result<String>,
}

/// A line that has been read and not yet answered.
struct PendingLine {
    line: usize,
    id: Option<RawJson>,
    /// Its place in the batch, or why it is not there.
    choice: Result<Choice>,
}

impl Model {
    /// Answers each line of `input`, which [`Request::from_json`] reads, decoding up to `width` at a time.
    ///
    /// A line takes the settings that it leaves out from `defaults`. The input is read on a thread of its own, so waiting
    /// for a line holds up no answer.
    pub fn respond_to_lines(
        &self,
        input: impl Read + Send + 'static,
        defaults: &Request,
        width: usize,
        options: ResponseOptions,
    ) -> Result<LineResponses> {
        let batch = self.batch(width)?;
        let recording = options.energy.then(|| self.device().record(Detail::Totals)).transpose()?;
        Ok(LineResponses {
            defaults: defaults.clone(),
            options,
            input: Some(spawn_reader(input)?),
            input_error: None,
            batch,
            width,
            pending: VecDeque::new(),
            running: BTreeSet::new(),
            start: Instant::now(),
            recording,
            tokens: 0,
        })
    }
}

fn spawn_reader(input: impl Read + Send + 'static) -> Result<Receiver<Result<InputLine>>> {
    let (sender, receiver) = mpsc::sync_channel(READ_AHEAD_LINES);
    let read = move || {
        let mut lines = Lines::new(input);
        for number in 1.. {
            let line = match lines.read() {
                Ok(None) => break,
                Ok(Some(Ok(text))) if text.trim().is_empty() => continue,
                Ok(Some(text)) => Ok(InputLine { number, text }),
                Err(error) => Err(error.about(format_args!("line {number}"))),
            };
            let is_last = line.is_err();
            if sender.send(line).is_err() || is_last {
                break;
            }
        }
    };
    std::thread::Builder::new().spawn(read).map_err(|error| {
        Error::new(ErrorKind::Io, format!("cannot start a thread: {error}")).with_source(error)
    })?;
    Ok(receiver)
}

impl LineResponses {
    /// The tokens generated in all the answers so far.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// Those tokens over the time since the start, with prefill and any waiting for input included.
    pub fn tokens_per_second(&self) -> f64 {
        self.tokens as f64 / self.start.elapsed().as_secs_f64()
    }

    /// Ends the metering, and gives the energy a generated token, with prefill included.
    pub fn into_energy(self) -> Option<MeanEnergy> {
        MeanEnergy::new(self.recording?.finish().energy, self.tokens, "token")
    }

    /// Admits a line if there is one and room for it. It waits for input only when there is nothing else to do.
    fn admit_line(&mut self) -> bool {
        let has_room = self.running.len() < self.width && self.pending.len() < MAX_PENDING;
        let Some(input) = self.input.as_ref().filter(|_| has_room) else { return false };
        let received = if self.pending.is_empty() {
            input.recv().map_err(TryRecvError::from)
        } else {
            input.try_recv()
        };
        match received {
            Ok(Ok(line)) => self.add(line),
            Ok(Err(error)) => self.input_error = Some(error),
            Err(TryRecvError::Disconnected) => self.input = None,
            Err(TryRecvError::Empty) => return false,
        }
        true
    }

    fn add(&mut self, line: InputLine) {
        let id = line.text.as_deref().ok().and_then(read_id);
        let choices = line.text.and_then(|text| {
            let request = Request::from_json(&text)?.with_defaults(&self.defaults)?;
            self.batch.add_request(&request, self.options.hash)
        });
        let pending = |choice| PendingLine { line: line.number, id: id.clone(), choice };
        match choices {
            Ok(choices) => {
                self.running.extend(choices.iter().map(|choice| choice.number));
                self.running.retain(|&number| !has_ended(&self.batch, number));
                self.pending.extend(choices.into_iter().map(Ok).map(pending));
            }
            Err(error) => self.pending.push_back(pending(Err(error))),
        }
    }

    fn advance(&mut self) {
        for (number, token) in self.batch.step() {
            if let Err(error) = token {
                self.batch.remove(number);
                let mut lines = self.pending.iter_mut();
                if let Some(failed) = lines.find(|line| line.number() == Some(number)) {
                    failed.choice = Err(error);
                }
            }
        }
        self.running.retain(|&number| !has_ended(&self.batch, number));
    }

    /// The answer to the oldest line, if it is ready.
    fn take_answer(&mut self) -> Option<LineResponse> {
        let is_running =
            |line: &PendingLine| line.number().is_some_and(|n| self.running.contains(&n));
        let PendingLine { line, id, choice } =
            self.pending.pop_front_if(|line| !is_running(line))?;
        let choice = match choice {
            Ok(choice) => choice,
            Err(error) => {
                return Some(LineResponse { line, id, result: Err(error), answered: None });
            }
        };
        let completion = self.batch.remove(choice.number)?;
        self.tokens += completion.tokens().len();
        let result = Ok(choice.response(&completion));
        Some(LineResponse { line, id, result, answered: Some((choice.request, completion)) })
    }
}

impl PendingLine {
    fn number(&self) -> Option<usize> {
        self.choice.as_ref().ok().map(|choice| choice.number)
    }
}

fn has_ended(batch: &Batch, number: usize) -> bool {
    batch.completion(number).is_none_or(|completion| completion.stop().is_some())
}

/// The `id` of a line, read on its own so that a line with a wrong field still has it.
fn read_id(line: &str) -> Option<RawJson> {
    #[derive(Deserialize)]
    struct WithId {
        id: Option<RawJson>,
    }
    // Serde would also take an array for a struct.
    if !line.trim_start().starts_with('{') {
        return None;
    }
    serde_json::from_str::<WithId>(line).ok()?.id
}

impl Iterator for LineResponses {
    type Item = Result<LineResponse>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            if let Some(answer) = self.take_answer() {
                return Some(Ok(answer));
            }
            if self.input.is_none() && self.pending.is_empty() {
                return self.input_error.take().map(Err);
            }
            if !self.admit_line() {
                self.advance();
            }
        }
    }
}

impl std::fmt::Debug for LineResponses {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "LineResponses({} lines pending)", self.pending.len())
    }
}
