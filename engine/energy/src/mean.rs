//! The energy of some tokens, steps or calls, and the mean for one.

use std::fmt;

use serde::{Serialize, Serializer};
use serde_json::json;

use crate::{Energy, Joules};

/// The energy of `count` units of work, such as tokens. It prints as the mean, and then a line for each part.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MeanEnergy {
    /// The energy of them all.
    pub energy: Energy,
    /// What was counted, in the singular: `token`, `step` or `call`.
    pub unit: &'static str,
    /// How many there were.
    pub count: usize,
    /// The mean for one.
    pub each: Joules,
}

impl MeanEnergy {
    /// `None` if `count` is 0.
    pub fn new(energy: Energy, count: usize, unit: &'static str) -> Option<Self> {
        let each = energy.total.per(count)?;
        Some(Self { energy, unit, count, each })
    }
}

/// The fields of [`Energy`], with the count and the mean named for the unit, as in `tokens` and `per_token`.
impl Serialize for MeanEnergy {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = json!(self.energy);
        object[format!("{}s", self.unit)] = json!(self.count);
        object[format!("per_{}", self.unit)] = json!(self.each);
        object.serialize(serializer)
    }
}

impl fmt::Display for MeanEnergy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} a {}", self.each, self.unit)?;
        let mut mean = self.energy.clone();
        for part in mean.parts.iter_mut().chain(&mut mean.apart) {
            part.joules = part.joules.per(self.count).unwrap_or(part.joules);
        }
        // The first line is the total.
        for line in mean.to_string().lines().skip(1) {
            write!(f, "\n{line}")?;
        }
        Ok(())
    }
}
