//! Small messages to all the workers, and naming the one that disagrees.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use isobit_core::{Error, ErrorKind, Reason, Result, ensure};

use super::Workers;

/// The most bytes that one worker tells the others at once, other than gradients.
const MAX_MESSAGE_BYTES: u64 = 1 << 30;
/// The most characters that are shown of a value in which workers differ.
const SHOWN_CHARS: usize = 48;

/// Values that all workers must have, by the words that an error uses for them.
pub(crate) type Facts = BTreeMap<String, String>;

pub(crate) struct Peers {
    pub(crate) workers: Arc<dyn Workers>,
    /// Each worker's machine and device.
    pub(super) names: Vec<String>,
    /// The sequences that each worker runs at once.
    pub(super) groups: Vec<usize>,
    /// The memory of this worker's slice of the gradients' total.
    pub(super) totals: Vec<f32>,
    /// Whether the workers have compared their gradients since they joined.
    pub(super) is_cross_checked: bool,
    /// Set during a step. One that fails leaves the workers at different calls.
    pub(super) is_out_of_step: bool,
}

impl Peers {
    pub(super) fn new(workers: Arc<dyn Workers>) -> Result<Self> {
        let rank = workers.rank();
        let count = workers.count();
        ensure!(rank < count, "a worker cannot have rank {rank} among {count}");
        let names = vec![String::new(); count];
        Ok(Self {
            workers,
            names,
            groups: Vec::new(),
            totals: Vec::new(),
            is_cross_checked: false,
            is_out_of_step: false,
        })
    }

    /// Gives every worker's `message`, by rank. `topic` shows whether all are at the same call.
    pub(crate) fn gather(&self, topic: &str, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        ensure!(
            !self.is_out_of_step,
            "an earlier step failed between the workers; start them all again"
        );
        self.gather_in_step(topic, message)
    }

    pub(super) fn gather_in_step(&self, topic: &str, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        let message = [topic.as_bytes(), b"\n", message].concat();
        let length = (message.len() as u64).to_le_bytes();
        let mut lengths = Vec::new();
        for bytes in self.gather_sized(&length, &vec![length.len(); self.names.len()])? {
            let length = u64::from_le_bytes(bytes.as_chunks().0[0]);
            ensure!(
                length <= MAX_MESSAGE_BYTES,
                "the workers are out of step; start them all again"
            );
            lengths.push(length as usize);
        }
        let mut messages = self.gather_sized(&message, &lengths)?;
        for (rank, message) in messages.iter_mut().enumerate() {
            let found = message.split(|&byte| byte == b'\n').next().unwrap_or_default();
            ensure!(
                found == topic.as_bytes() && message.len() > topic.len(),
                "this worker is {topic}, but {} is {}; every worker must make the same calls",
                self.describe(&[rank]),
                clip(&String::from_utf8_lossy(found))
            );
            message.drain(..=topic.len());
        }
        Ok(messages)
    }

    fn gather_sized(&self, message: &[u8], lengths: &[usize]) -> Result<Vec<Vec<u8>>> {
        let rank = self.workers.rank();
        let mut messages: Vec<Vec<u8>> = lengths.iter().map(|&len| vec![0; len]).collect();
        let mut outgoing = vec![message; lengths.len()];
        outgoing[rank] = &[];
        messages[rank].clear();
        let mut incoming: Vec<&mut [u8]> = messages.iter_mut().map(Vec::as_mut_slice).collect();
        self.workers.exchange(&outgoing, &mut incoming)?;
        messages[rank] = message.into();
        Ok(messages)
    }

    /// Whether any worker's `flag` is true.
    pub(crate) fn is_any(&self, topic: &str, flag: bool) -> Result<bool> {
        Ok(self.gather(topic, &[flag.into()])?.iter().any(|answer| answer[..] != [0]))
    }

    /// Tells the others how this worker's work went. It is an error for all if any has failed.
    pub(crate) fn share_outcome<T>(&self, topic: &str, outcome: Result<T>) -> Result<T> {
        let own = outcome.as_ref().err().map(Error::to_string).unwrap_or_default();
        let errors = self.gather(topic, own.as_bytes());
        let value = outcome?;
        match errors?.iter().enumerate().find(|(_, error)| !error.is_empty()) {
            Some((rank, error)) => {
                let message = format!(
                    "{} failed: {}",
                    self.describe(&[rank]),
                    String::from_utf8_lossy(error)
                );
                Err(Error::new(ErrorKind::Unavailable, message))
            }
            None => Ok(value),
        }
    }

    /// An error that names the first of these in which the workers differ.
    pub(crate) fn expect_same_input(&self, facts: Facts) -> Result<()> {
        let json = serde_json::to_vec(&facts).unwrap_or_default();
        let mut all: Vec<Facts> = Vec::new();
        for message in self.gather("comparing inputs", &json)? {
            all.push(serde_json::from_slice(&message).unwrap_or_default());
        }
        let names: BTreeSet<&String> = all.iter().flat_map(Facts::keys).collect();
        for name in names {
            let values: Vec<&str> =
                all.iter().map(|facts| facts.get(name).map_or("none", String::as_str)).collect();
            if let Some(difference) = self.describe_difference(&values) {
                // A name may start with a number, which only sorts it.
                let name = name.trim_start_matches(|c: char| c.is_ascii_digit() || c == ' ');
                return Err(Error::invalid(format!(
                    "the workers differ in the {name}: {difference}"
                )));
            }
        }
        Ok(())
    }

    /// An error that names any worker that has computed another `value` than the rest.
    pub(crate) fn expect_same_result(&self, what: &str, value: String) -> Result<()> {
        let values = self.gather("comparing results", value.as_bytes())?;
        let values: Vec<_> = values.iter().map(|value| String::from_utf8_lossy(value)).collect();
        let values: Vec<&str> = values.iter().map(AsRef::as_ref).collect();
        let Some(difference) = self.describe_difference(&values) else { return Ok(()) };
        let message = format!("the workers differ in the {what}, so one is faulty: {difference}");
        Err(Error::new(ErrorKind::Device, message)
            .with_reason(Reason::WrongResults)
            .with_remedy("`isobit conform` checks a machine, and --resume goes on without it"))
    }

    /// A clause that names the minority first, or `None` if the values are all equal.
    fn describe_difference(&self, values: &[&str]) -> Option<String> {
        let mut ranks = BTreeMap::<&str, Vec<usize>>::new();
        for (rank, value) in values.iter().enumerate() {
            ranks.entry(value).or_default().push(rank);
        }
        let mut parties = Vec::from_iter(ranks);
        parties.sort_by_key(|(_, ranks)| (ranks.len(), ranks[0]));
        let clause = |(value, ranks): &(&str, Vec<usize>)| {
            let verb = if ranks.len() == 1 { "has" } else { "have" };
            format!("{} {verb} {}", self.describe(ranks), clip(value))
        };
        (parties.len() > 1).then(|| parties.iter().map(clause).collect::<Vec<_>>().join(", but "))
    }

    pub(super) fn describe(&self, ranks: &[usize]) -> String {
        match *ranks {
            [rank] if self.names[rank].is_empty() => format!("worker {rank}"),
            [rank] => format!("worker {rank} ({})", self.names[rank]),
            _ => {
                let numbers: Vec<String> = ranks.iter().map(ToString::to_string).collect();
                format!("workers {}", numbers.join(", "))
            }
        }
    }
}

fn clip(text: &str) -> String {
    match text.char_indices().nth(SHOWN_CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}
