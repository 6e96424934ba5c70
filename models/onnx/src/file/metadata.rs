//! What a file says about itself.

use std::collections::BTreeMap;

use isobit_core::Result;

use super::wire::{Budget, Field, for_each_field};

/// What a model's file says about itself. No result depends on it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Metadata {
    /// The tool that wrote the file.
    pub producer_name: String,
    /// The model's namespace.
    pub domain: String,
    /// The model's own version.
    pub version: i64,
    /// The model's `doc_string`.
    pub description: String,
    /// The main graph's name.
    pub graph_name: String,
    /// The main graph's `doc_string`.
    pub graph_description: String,
    /// The `metadata_props`, such as a classifier's labels.
    pub properties: BTreeMap<String, String>,
}

impl Metadata {
    /// Takes a field of `ModelProto`, if it is one of these.
    pub(super) fn read(&mut self, number: u64, field: Field<'_>, budget: &Budget) -> Result<()> {
        match number {
            2 => self.producer_name = text(field)?,
            4 => self.domain = text(field)?,
            5 => self.version = field.integer()?,
            6 => self.description = text(field)?,
            7 => [self.graph_name, self.graph_description] = texts(field, [2, 10])?,
            14 => {
                budget.spend(2)?;
                let [key, value] = texts(field, [1, 2])?;
                self.properties.insert(key, value);
            }
            _ => {}
        }
        Ok(())
    }
}

/// A description that is not UTF-8 is no reason to refuse a model.
fn text(field: Field<'_>) -> Result<String> {
    Ok(String::from_utf8_lossy(field.bytes()?).into())
}

/// The two texts of a message that have these field numbers.
fn texts(message: Field<'_>, numbers: [u64; 2]) -> Result<[String; 2]> {
    let mut texts = <[String; 2]>::default();
    for_each_field(message.bytes()?, |number, field| {
        if let Some(place) = numbers.iter().position(|&wanted| wanted == number) {
            texts[place] = text(field)?;
        }
        Ok(())
    })?;
    Ok(texts)
}
