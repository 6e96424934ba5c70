//! The estimate that stands in for a meter.

use std::path::Path;
use std::time::Duration;

use isobit_core::{Cost, Error, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// What a device did.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Activity {
    /// The time spent in steps.
    pub busy: Duration,
    /// Their work.
    pub cost: Cost,
}

impl Activity {
    /// This much work, in this much time.
    pub fn new(busy: Duration, cost: Cost) -> Self {
        Self { busy, cost }
    }
}

impl std::ops::AddAssign for Activity {
    fn add_assign(&mut self, other: Self) {
        *self = Self::new(self.busy + other.busy, self.cost + other.cost);
    }
}

/// A kind of chip, which has coefficients of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Processor {
    /// The host's processor and its memory.
    Cpu,
    /// A GPU, or any other accelerator.
    Gpu,
    /// Apple's Neural Engine.
    Ane,
}

impl Processor {
    const ALL: [Self; 3] = [Self::Cpu, Self::Gpu, Self::Ane];

    /// `cpu`, `gpu` or `ane`.
    pub fn name(self) -> &'static str {
        ["cpu", "gpu", "ane"][self as usize]
    }
}

/// The terms of one processor's estimate, which are added.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Coefficients {
    /// Drawn all the time.
    pub idle_watts: f64,
    /// Drawn during steps, by each thread of a CPU or by a whole accelerator.
    pub busy_watts: f64,
    /// For each arithmetic operation.
    pub picojoules_per_operation: f64,
    /// For each byte read or written.
    pub picojoules_per_byte: f64,
}

impl Coefficients {
    pub(crate) fn from_array(terms: [f64; 4]) -> Self {
        let [idle_watts, busy_watts, picojoules_per_operation, picojoules_per_byte] = terms;
        Self { idle_watts, busy_watts, picojoules_per_operation, picojoules_per_byte }
    }

    fn to_array(self) -> [f64; 4] {
        [self.idle_watts, self.busy_watts, self.picojoules_per_operation, self.picojoules_per_byte]
    }

    pub(crate) fn joules(self, terms: [f64; 4]) -> f64 {
        self.to_array().iter().zip(terms).map(|(coefficient, term)| coefficient * term).sum()
    }
}

/// What each coefficient multiplies.
pub(crate) fn terms(time: Duration, threads: usize, activity: &Activity) -> [f64; 4] {
    let (busy, cost) = (activity.busy.min(time).as_secs_f64(), activity.cost);
    [time.as_secs_f64(), threads as f64 * busy, 1e-12 * cost.operations, 1e-12 * cost.bytes]
}

/// Coefficients for each kind of processor. The defaults are round figures that were fitted to no machine.
#[derive(Clone, Debug, PartialEq)]
pub struct EnergyModel([Coefficients; 3]);

impl Default for EnergyModel {
    fn default() -> Self {
        let rows = [[10.0, 4.0, 40.0, 100.0], [30.0, 60.0, 5.0, 60.0], [0.0, 1.0, 0.5, 40.0]];
        Self(rows.map(Coefficients::from_array))
    }
}

impl EnergyModel {
    const VERSION: u64 = 1;
    /// A gigawatt, or a millijoule for one operation. Below it no estimate overflows.
    const LARGEST: f64 = 1e9;

    /// One processor's coefficients.
    pub fn get(&self, processor: Processor) -> Coefficients {
        self.0[processor as usize]
    }

    /// Replaces them. Each must be from 0 to 10⁹.
    pub fn set(&mut self, processor: Processor, coefficients: Coefficients) -> Result<()> {
        for value in coefficients.to_array() {
            let (name, most) = (processor.name(), Self::LARGEST);
            ensure!((0.0..=most).contains(&value), "`{name}`: {value} is not from 0 to {most:e}");
        }
        self.0[processor as usize] = coefficients;
        Ok(())
    }

    /// Reads a file of JSON, of up to 1 MiB.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let text = crate::small_file::read(path).map_err(|error| {
            Error::io(path, format_args!("cannot read the energy model: {error}"))
        })?;
        Self::from_json(&text).map_err(|error| error.in_file(path))
    }

    /// Parses what [`Self::to_json`] writes. Whatever is left out keeps its default.
    pub fn from_json(text: &str) -> Result<Self> {
        let wrong =
            |error: serde_json::Error| Error::invalid(format!("not an energy model: {error}"));
        let mut given: Map<String, Value> =
            serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(wrong)?;
        let version = given.remove("version").unwrap_or(Self::VERSION.into());
        ensure!(
            version == Self::VERSION,
            "its version is {version}, and this build reads {}",
            Self::VERSION
        );
        given.remove("note");
        let mut model = Self::default();
        for processor in Processor::ALL {
            let Some(own) = given.remove(processor.name()) else { continue };
            let mut merged = serde_json::to_value(model.get(processor)).map_err(wrong)?;
            for (name, value) in serde_json::from_value::<Map<_, _>>(own).map_err(wrong)? {
                merged[name] = value;
            }
            model.set(processor, serde_json::from_value(merged).map_err(wrong)?)?;
        }
        let unknown =
            |name| Err(Error::invalid(format!("`{name}` is not cpu, gpu, ane, version or note")));
        given.keys().next().map_or(Ok(model), unknown)
    }

    /// As JSON, without the processors that have their defaults. `note` says where the rest came from.
    pub fn to_json(&self, note: &str) -> String {
        let mut object = serde_json::json!({ "version": Self::VERSION, "note": note });
        for processor in
            Processor::ALL.into_iter().filter(|&own| self.get(own) != Self::default().get(own))
        {
            object[processor.name()] = serde_json::json!(self.get(processor));
        }
        format!("{object:#}\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_changes_only_what_it_names() {
        let model = EnergyModel::from_json("\u{feff}{\"gpu\": {\"idle_watts\": 7}}\r\n").unwrap();
        assert_eq!(model.get(Processor::Gpu).to_array(), [7.0, 60.0, 5.0, 60.0]);
        assert_eq!(model.get(Processor::Cpu), EnergyModel::default().get(Processor::Cpu));
        assert_eq!(EnergyModel::from_json(&model.to_json("mine")).unwrap(), model);
        assert!(!model.to_json("mine").contains("cpu"));
    }

    #[test]
    fn a_wrong_file_is_refused_by_name() {
        for (text, words) in [
            (r#"{"tpu": {}}"#, "`tpu` is not"),
            (r#"{"cpu": {"idle": 1}}"#, "unknown field `idle`"),
            (r#"{"cpu": {"idle_watts": -1}}"#, "-1 is not from 0"),
            (r#"{"cpu": {"idle_watts": "1"}}"#, "expected f64"),
            (r#"{"cpu": 3}"#, "expected a map"),
            (r#"{"version": 2}"#, "its version is 2"),
            ("", "not an energy model"),
        ] {
            let error = EnergyModel::from_json(text).unwrap_err().to_string();
            assert!(error.contains(words), "{text}: {error}");
        }
    }
}
