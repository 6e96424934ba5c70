//! Retrying transient failures, with exponential back-off.

use std::time::Duration;

use isobit_core::{Error, Result};
use ureq::http::StatusCode;

use super::http::Reply;

/// Why one attempt failed.
pub(super) enum Failure {
    /// Another attempt may succeed. The server may have said how long to wait for it.
    Transient {
        error: Error,
        retry_after: Option<Duration>,
    },
    Permanent(Error),
}

impl Failure {
    pub(super) fn transient(error: Error) -> Self {
        Self::Transient { error, retry_after: None }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Permanent(error)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Backoff {
    pub(super) retries: u32,
    /// The wait before the first retry. It doubles for each later one, up to 8 times this.
    pub(super) first_wait: Duration,
    /// The most that all waits for one request may add up to.
    pub(super) total_wait: Duration,
}

impl Backoff {
    pub(super) const STANDARD: Self = Self {
        retries: 5,
        first_wait: Duration::from_secs(1),
        total_wait: Duration::from_secs(90),
    };
    pub(super) const NONE: Self = Self { retries: 0, ..Self::STANDARD };

    /// Calls `attempt` until it succeeds, fails permanently, or has used up the retries or the time.
    pub(super) fn run<T>(self, mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T> {
        let mut retries = 0;
        let mut time_left = self.total_wait;
        loop {
            let (error, retry_after) = match attempt() {
                Ok(value) => return Ok(value),
                Err(Failure::Permanent(error)) => return Err(error),
                Err(Failure::Transient { error, retry_after }) => (error, retry_after),
            };
            if retries == self.retries {
                return Err(error);
            }
            let backoff = self.first_wait * (1 << retries.min(3));
            let wait = backoff.max(retry_after.unwrap_or_default());
            if wait > time_left {
                let remedy = format!("the next try is due in {} seconds", wait.as_secs());
                return Err(error.with_remedy(remedy));
            }
            sleep(wait)?;
            time_left -= wait;
            retries += 1;
        }
    }
}

/// Sleeps in short spells, between which it can be interrupted.
fn sleep(mut time: Duration) -> Result<()> {
    while !time.is_zero() {
        isobit_core::interrupt::poll()?;
        let spell = time.min(Duration::from_millis(100));
        std::thread::sleep(spell);
        time -= spell;
    }
    Ok(())
}

/// Whether the same request may get a better reply later.
pub(super) fn is_transient(reply: &Reply) -> bool {
    let status = reply.status().as_u16();
    // 501 and 505 say that the server does not implement the request, which waiting cannot mend.
    matches!(status, 408 | 429 | 500 | 502..=504 | 506..=599)
        && reply.header("x-error-code") != Some("EgressLimitReached")
}

/// How long the server asks us to wait. A `Retry-After` that is a date is ignored, and the usual back-off applies.
pub(super) fn retry_after(reply: &Reply) -> Option<Duration> {
    if reply.status() == StatusCode::TOO_MANY_REQUESTS
        && let Some(reset) = reply.header("ratelimit").and_then(rate_limit_reset)
    {
        // The server rounds down to whole seconds.
        return Some(Duration::from_secs(reset.saturating_add(1)));
    }
    reply.number("retry-after").map(Duration::from_secs)
}

/// The seconds until a spent quota is renewed, from a header such as `"resolvers";r=0;t=55`.
fn rate_limit_reset(header: &str) -> Option<u64> {
    let field = |name: &str| {
        let mut fields = header.split([';', ',']).filter_map(|field| field.split_once('='));
        let (_, value) = fields.find(|(key, _)| key.trim() == name)?;
        value.trim().parse::<u64>().ok()
    };
    let remaining = field("r")?;
    if remaining == 0 { field("t") } else { None }
}
