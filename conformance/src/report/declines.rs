//! Why a kernel did not take cases.

use serde::{Deserialize, Serialize};

/// A reason may quote a size, so that each case has its own. Past this many, they are counted together.
const MOST_REASONS: usize = 4;
const OTHER_REASONS: &str = "other reasons";

/// The reasons, in the order in which they were first given.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Declines(pub(super) Vec<Decline>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Decline {
    pub(super) reason: String,
    pub(super) count: usize,
    pub(super) first_case: String,
}

impl Declines {
    pub(crate) fn add(&mut self, reason: &str, case: impl FnOnce() -> String) {
        let is_listed = self.0.iter().any(|known| known.reason == reason);
        let reason = if is_listed || self.0.len() < MOST_REASONS { reason } else { OTHER_REASONS };
        match self.0.iter_mut().find(|known| known.reason == reason) {
            Some(known) => known.count += 1,
            None => self.0.push(Decline { reason: reason.into(), count: 1, first_case: case() }),
        }
    }

    pub(crate) fn count(&self) -> usize {
        self.0.iter().map(|decline| decline.count).sum()
    }

    /// A sentence for each reason.
    pub(crate) fn lines(&self) -> Vec<String> {
        let line = |Decline { reason, count, first_case }: &Decline| {
            format!("{count}, such as {first_case}: {reason}")
        };
        self.0.iter().map(line).collect()
    }

    pub(crate) fn first_reason(&self) -> Option<&str> {
        self.0.first().map(|decline| decline.reason.as_str())
    }
}
