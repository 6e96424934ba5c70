//! `--prompts`: reading lines as they come, and answering each in its turn.

use std::collections::{BTreeSet, VecDeque};
use std::io::Read;
use std::path::Path;
use std::process::ExitCode;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::time::Instant;

use isobit::energy::Recording;
use isobit::internal::input::Lines;
use isobit::models::{Batch, Model, Stop};
use isobit::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{Generate, describe};
use crate::metering::Spent;
use crate::output;

/// The most lines that wait for an earlier one's answer to be printed.
const MAX_WAITING: usize = 4096;

/// A line that is not blank, with its number. An outer error is the last thing that the input gives.
type Line = Result<(usize, Result<String>)>;

/// A line whose answer has not been printed yet.
struct Pending {
    line: usize,
    id: Option<Box<RawValue>>,
    /// Its number in the batch.
    number: Result<usize>,
}

struct Answers<'a> {
    command: &'a Generate,
    path: &'a Path,
    model: &'a Model,
    batch: Batch,
    pending: VecDeque<Pending>,
    /// The batch's numbers of those that have not ended.
    running: BTreeSet<usize>,
    lines: usize,
    failures: usize,
    tokens: usize,
}

impl Generate {
    pub(super) fn run_many(&self, path: &Path) -> Result<ExitCode> {
        let input = read_lines(path)?;
        let model = self.load()?;
        let mut answers = Answers {
            command: self,
            path,
            model: &model,
            batch: model.batch(self.batch)?,
            pending: VecDeque::new(),
            running: BTreeSet::new(),
            lines: 0,
            failures: 0,
            tokens: 0,
        };
        let device = model.device();
        let trace = self.meter.trace(device)?;
        let recording = self.meter.record(device)?;
        let start = Instant::now();
        if !answers.run(&input, trace.is_some())? {
            return Ok(ExitCode::SUCCESS);
        }

        let Answers { lines, failures, tokens, .. } = answers;
        if lines == 0 {
            return Err(Error::io(path, "has no prompts"));
        }
        let rate = tokens as f64 / start.elapsed().as_secs_f64();
        output::note(format_args!("{device}: wrote {tokens} tokens in all at {rate:.1} tokens/s"));
        if let Some(spent) = Spent::of(recording, tokens, "token") {
            output::note(format_args!("energy, prompts included: {spent}"));
        }
        self.meter.write_trace(trace.map(Recording::finish))?;
        if failures > 0 {
            return Err(Error::io(
                path,
                format_args!("{failures} of {lines} lines got an error and no answer"),
            ));
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Reads on a thread of its own, so that waiting for a line holds up no answer.
fn read_lines(path: &Path) -> Result<Receiver<Line>> {
    let input: Box<dyn Read + Send> = if path == "-" {
        Box::new(std::io::stdin())
    } else {
        Box::new(std::fs::File::open(path).map_err(|error| Error::file(path, error))?)
    };
    let (sender, receiver) = mpsc::sync_channel(8);
    let name = path.display().to_string();
    let read = move || {
        let mut lines = Lines::new(input);
        for number in 1.. {
            let line = match lines.read() {
                Ok(None) => break,
                Ok(Some(Ok(text))) if text.trim().is_empty() => continue,
                Ok(Some(text)) => Ok((number, text)),
                Err(error) => Err(error.about(format_args!("{name}: line {number}"))),
            };
            let is_last = line.is_err();
            if sender.send(line).is_err() || is_last {
                break;
            }
        }
    };
    std::thread::Builder::new().spawn(read).map_err(|error| Error::file(path, error))?;
    Ok(receiver)
}

impl Answers<'_> {
    /// Gives false if it stopped because the reader of the answers had gone, which it does unless `must_finish`.
    fn run(&mut self, input: &Receiver<Line>, must_finish: bool) -> Result<bool> {
        let mut ending = None;
        while ending.is_none() || !self.pending.is_empty() {
            let has_room =
                self.running.len() < self.command.batch && self.pending.len() < MAX_WAITING;
            let next = if ending.is_some() || !has_room {
                Err(TryRecvError::Empty)
            } else if self.pending.is_empty() {
                input.recv().map_err(TryRecvError::from)
            } else {
                input.try_recv()
            };
            match next {
                Ok(Ok((line, text))) => self.add(line, text),
                Ok(Err(error)) => ending = Some(Err(error)),
                Err(TryRecvError::Disconnected) => ending = Some(Ok(true)),
                Err(TryRecvError::Empty) => self.advance(),
            }
            if !self.print_finished()? && !must_finish {
                return Ok(false);
            }
        }
        ending.unwrap_or(Ok(true))
    }

    fn add(&mut self, line: usize, text: Result<String>) {
        #[derive(Deserialize)]
        struct WithId {
            id: Option<Box<RawValue>>,
        }
        let object = text.as_deref().ok().filter(|text| text.trim_start().starts_with('{'));
        let id = object.and_then(|text| serde_json::from_str::<WithId>(text).ok()?.id);
        let number = text.and_then(|text| {
            let request = self.command.request.with_line(&text)?;
            let (_, prompt) = request.encode(self.model)?;
            self.batch.add(&prompt, &request.options().hash(!self.command.no_hash))
        });
        self.running.extend(number.iter().filter(|&&number| !has_ended(&self.batch, number)));
        self.pending.push_back(Pending { line, id, number });
        self.lines += 1;
    }

    fn advance(&mut self) {
        let Some((number, token)) = self.batch.next() else { return };
        if let Err(error) = token {
            self.batch.remove(number);
            if let Some(failed) = self.pending.iter_mut().find(|line| line.number == Ok(number)) {
                failed.number = Err(error);
            }
        }
        if has_ended(&self.batch, number) {
            self.running.remove(&number);
        }
    }

    /// Prints the answers whose turn has come. Gives false if their reader has gone.
    fn print_finished(&mut self) -> Result<bool> {
        #[derive(Serialize)]
        struct Answer {
            #[serde(skip_serializing_if = "Option::is_none")]
            id: Option<Box<RawValue>>,
            #[serde(flatten)]
            fields: Value,
        }
        let mut is_read = true;
        let is_running =
            |line: &Pending| line.number.as_ref().is_ok_and(|number| self.running.contains(number));
        while let Some(Pending { line, id, number }) =
            self.pending.pop_front_if(|line| !is_running(line))
        {
            let fields = match number.map(|number| self.batch.remove(number)) {
                Ok(Some(completion)) => {
                    self.tokens += completion.tokens().len();
                    describe(&completion, self.model)
                }
                Ok(None) => continue,
                Err(error) => {
                    self.failures += 1;
                    output::note(format_args!(
                        "error: {}: line {line}: {error}",
                        self.path.display()
                    ));
                    json!({ "line": line, "error": error.to_string() })
                }
            };
            let answer = serde_json::to_string(&Answer { id, fields });
            let answer = answer.map_err(|error| Error::invalid(error.to_string()))?;
            is_read &= output::print(format_args!("{answer}\n"))?;
        }
        Ok(is_read)
    }
}

/// One that failed has not ended until the batch has given its error.
fn has_ended(batch: &Batch, number: usize) -> bool {
    let completion = batch.completion(number);
    completion.is_none_or(|completion| completion.stop().is_some_and(|stop| stop != Stop::Failed))
}
