//! Typed access to the settings of a `config.json` or of GGUF metadata.

use isobit_core::{Error, Result, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};

/// A JSON object of settings, in which null means absent. Errors name the setting.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct ConfigMap(pub Map<String, Value>);

impl ConfigMap {
    /// The names of the settings.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// Whether a setting is there, if only as null.
    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// An optional setting.
    pub fn get<'a, T: Deserialize<'a>>(&'a self, name: &str) -> Result<Option<T>> {
        match self.0.get(name) {
            None | Some(Value::Null) => Ok(None),
            Some(value) => T::deserialize(value)
                .map(Some)
                .map_err(|error| Error::invalid(format!("`{name}`: {error}")).with_source(error)),
        }
    }

    /// A setting that must be there.
    pub fn require<'a, T: Deserialize<'a>>(&'a self, name: &str) -> Result<T> {
        self.get(name)?.ok_or_else(|| Error::invalid(format!("`{name}` is missing")))
    }

    /// A positive size that fits an i32. Without a default it must be there.
    pub fn size(&self, name: &str, default: Option<usize>) -> Result<usize> {
        let size = match default {
            Some(default) => self.get(name)?.unwrap_or(default),
            None => self.require(name)?,
        };
        ensure!((1..=i32::MAX as usize).contains(&size), "`{name}` cannot be {size}");
        Ok(size)
    }

    /// Refuses a setting unless it is absent or has the value that we implement. 1 and 1.0 are the same.
    pub fn expect(&self, name: &str, implemented: Value) -> Result<()> {
        let Some(value) = self.get::<Value>(name)? else { return Ok(()) };
        let is_same_number = value.is_number() && value.as_f64() == implemented.as_f64();
        if value == implemented || is_same_number {
            return Ok(());
        }
        Err(Error::unsupported(format!("`{name}` is {value}, but only {implemented} is supported")))
    }

    /// Refuses a setting unless it is absent or one of these synonyms.
    pub fn expect_any(&self, name: &str, synonyms: &[&str]) -> Result<()> {
        match self.get::<&str>(name)? {
            Some(given) if synonyms.contains(&given) => Ok(()),
            _ => self.expect(name, synonyms[0].into()),
        }
    }
}
