//! What a meter found over a stretch of time.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Serialize, Serializer};

use crate::{Activity, Joules, Watts};

/// The energy of a stretch of time. It prints as the total, and then a line for each part.
///
/// Counters cover whole chips, so their figures include idle power and other programs.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Energy {
    /// The sum of the parts, with the weakest one's label.
    pub total: Joules,
    /// Parts that do not overlap.
    pub parts: Vec<Part>,
    /// Counters that contain the parts, and so are not added: RAPL's `psys`.
    pub apart: Vec<Part>,
    /// When it began. In JSON, seconds since 1970.
    #[serde(serialize_with = "unix_time")]
    pub started: SystemTime,
    /// How long it lasted.
    #[serde(rename = "seconds", serialize_with = "seconds")]
    pub time: Duration,
    /// What the device did meanwhile.
    #[serde(skip)]
    #[doc(hidden)]
    pub activity: Activity,
}

/// The energy of one chip or zone.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Part {
    /// A counter's name, such as `package-0`, or what was estimated: `cpu`, `gpu` or `ane`.
    pub name: String,
    /// Its energy.
    #[serde(flatten)]
    pub joules: Joules,
    /// The meter that gave it, such as `RAPL`, or `None` for our own estimate.
    pub meter: Option<String>,
    /// Why the meter was not used, with the remedy.
    pub unavailable: Option<String>,
}

/// A mean power. It prints as the total, with any parts that are better known.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Power {
    /// The sum of the parts, with the weakest one's label.
    #[serde(flatten)]
    pub total: Watts,
    /// By the name of each [`Part`].
    pub parts: BTreeMap<String, Watts>,
}

impl Energy {
    /// Its mean power.
    pub fn power(&self) -> Power {
        let mut parts = BTreeMap::new();
        for Part { name, .. } in &self.parts {
            // A backend's counter may have the name of another part.
            let named = self.parts.iter().filter(|part| part.name == *name);
            let joules: Joules = named.map(|part| part.joules).sum();
            parts.insert(name.clone(), joules.over(self.time));
        }
        Power { total: self.total.over(self.time), parts }
    }
}

impl fmt::Display for Power {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.total.fmt(f)?;
        let mut better =
            self.parts.iter().filter(|(_, watts)| watts.source() > self.total.source());
        better.try_for_each(|(name, watts)| write!(f, " ({name}: {watts})"))
    }
}

fn seconds<S: Serializer>(time: &Duration, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_f64(time.as_secs_f64())
}

fn unix_time<S: Serializer>(time: &SystemTime, to: S) -> Result<S::Ok, S::Error> {
    seconds(&time.duration_since(UNIX_EPOCH).unwrap_or_default(), to)
}

impl fmt::Display for Energy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.total)?;
        self.parts.iter().try_for_each(|part| write!(f, "\n  {part}"))?;
        self.apart
            .iter()
            .try_for_each(|part| write!(f, "\n  {part}; not added, since it holds the rest"))
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.name, self.joules)?;
        self.meter.iter().try_for_each(|meter| write!(f, " by {meter}"))?;
        self.unavailable.iter().try_for_each(|reason| write!(f, "; meter unavailable: {reason}"))
    }
}
