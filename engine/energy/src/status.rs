//! Whether a meter works.

use std::time::Duration;

use isobit_core::Result;

use crate::{Processor, Source};

/// Whether one of a device's meters works.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MeterStatus {
    /// What it covers.
    pub covers: Vec<Processor>,
    /// The label of its figures over a long enough time.
    pub source: Source,
    /// Its name and its zones, or why it is unavailable and the remedy.
    pub description: Result<String>,
    /// The time between its counter's steps.
    pub period: Option<Duration>,
}

impl std::fmt::Display for MeterStatus {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let covers: Vec<_> = self.covers.iter().map(|processor| processor.name()).collect();
        write!(f, "{}: {}", covers.join(" and "), self.source)?;
        match (&self.description, self.period.unwrap_or_default()) {
            (Ok(meter), period) => write!(f, " by {meter}, which steps every {period:.1?}"),
            (Err(reason), _) => write!(f, "; meter unavailable: {reason}"),
        }
    }
}

impl serde::Serialize for MeterStatus {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let object = serde_json::json!({
            "covers": self.covers.iter().map(|processor| processor.name()).collect::<Vec<_>>(),
            "source": self.source,
            "meter": self.description.as_ref().ok(),
            "period_seconds": self.period.map(|period| period.as_secs_f64()),
            "unavailable": self.description.as_ref().err().map(ToString::to_string),
        });
        object.serialize(to)
    }
}
