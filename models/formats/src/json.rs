//! JSON as the user wrote it, and how results write hashes and floats.
//!
//! A chat template prints tools and their arguments, so the order of keys and the digits of a long integer decide
//! tokens. `serde_json::Value` keeps neither unless features are turned on for the user's whole program.

use std::collections::{BTreeMap, HashSet};

use isobit_core::{Error, Hash, Result, ensure};
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

const MAX_DEPTH: usize = 64;
/// A value takes some 80 bytes, however short its text.
const MAX_VALUES: usize = 4_000_000;

/// A JSON value that keeps the order of its keys and the digits of its numbers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the variants are JSON's own")]
pub enum Json {
    Null,
    Bool(bool),
    /// The number's own text.
    Number(Box<str>),
    String(String),
    Array(Vec<Json>),
    Object(Object),
}

/// The fields of an object in their order. No name is there twice.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Object(pub Vec<(String, Json)>);

/// For `serialize_with`: writes a hash, or an optional one, as hexadecimal text.
pub fn as_hex<S: Serializer>(
    hash: &(impl Into<Option<Hash>> + Copy),
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let hash: Option<Hash> = (*hash).into();
    hash.map(|hash| hash.to_string()).serialize(serializer)
}

/// For `serialize_with`: most readers of JSON parse into an f64, which then holds each value exactly.
pub fn as_f64<S: Serializer>(values: &[f32], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(values.iter().map(|&value| f64::from(value)))
}

/// A JSON object in which a repeated key is an error, where a plain map would keep only its last value.
pub struct UniqueMap<K, V>(pub BTreeMap<K, V>);

impl<'de, K, V> Deserialize<'de> for UniqueMap<K, V>
where
    K: Deserialize<'de> + Ord + std::fmt::Debug,
    V: Deserialize<'de>,
{
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(Self(BTreeMap::new()))
    }
}

impl<'de, K, V> Visitor<'de> for UniqueMap<K, V>
where
    K: Deserialize<'de> + Ord + std::fmt::Debug,
    V: Deserialize<'de>,
{
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = entries.next_entry()? {
            if self.0.contains_key(&key) {
                return Err(serde::de::Error::custom(format!("duplicate key {key:?}")));
            }
            self.0.insert(key, value);
        }
        Ok(self)
    }
}

/// A value that prints with its keys sorted, even if another crate turns on serde_json's `preserve_order`. Receipts
/// hold the hashes of files that are written this way.
pub fn sorted(mut value: serde_json::Value) -> serde_json::Value {
    value.sort_all_objects();
    value
}

impl Json {
    /// Parses a text. A key that is given twice is an error.
    pub fn parse(text: &str) -> Result<Self> {
        let raw = serde_json::from_str(text)
            .map_err(|error| Error::invalid(format!("is not JSON: {error}")))?;
        Self::from_raw(raw)
    }

    /// Builds the value of a text whose syntax has been checked.
    pub fn from_raw(raw: &RawValue) -> Result<Self> {
        let text = raw.get();
        ensure!(
            text.len() < MAX_VALUES || count_commas(text) < MAX_VALUES,
            "its JSON has more than {MAX_VALUES} values"
        );
        Self::nested(text, 0)
    }

    /// `text` is one well-formed value.
    fn nested(text: &str, depth: usize) -> Result<Self> {
        ensure!(depth <= MAX_DEPTH, "its JSON is nested more than {MAX_DEPTH} deep");
        // The syntax has been checked, but not that each escape stands for a character.
        let broken = |_| Error::invalid("a string has a `\\u` escape that is half of a character");
        let inner = |raw: &RawValue| Self::nested(raw.get(), depth + 1);
        Ok(match text.as_bytes().first() {
            Some(b'n') => Self::Null,
            Some(b't') => Self::Bool(true),
            Some(b'f') => Self::Bool(false),
            Some(b'"') => Self::String(serde_json::from_str(text).map_err(broken)?),
            Some(b'[') => {
                let items: Vec<&RawValue> = serde_json::from_str(text).map_err(broken)?;
                Self::Array(items.into_iter().map(inner).collect::<Result<_>>()?)
            }
            Some(b'{') => {
                let mut reader = serde_json::Deserializer::from_str(text);
                let fields = reader.deserialize_map(RawFields).map_err(broken)?;
                let mut names = HashSet::new();
                for (name, _) in &fields {
                    ensure!(names.insert(name), "`{name}` is given twice");
                }
                let fields = fields.into_iter().map(|(name, raw)| Ok((name, inner(raw)?)));
                Self::Object(Object(fields.collect::<Result<_>>()?))
            }
            _ => Self::Number(text.into()),
        })
    }

    /// The text, if this is a string.
    pub fn as_str(&self) -> Option<&str> {
        if let Self::String(text) = self { Some(text) } else { None }
    }

    /// The value of a field.
    pub fn get(&self, name: &str) -> Option<&Self> {
        if let Self::Object(fields) = self { fields.get(name) } else { None }
    }

    /// The value of a field, to change.
    pub fn get_mut(&mut self, name: &str) -> Option<&mut Self> {
        if let Self::Object(fields) = self { fields.get_mut(name) } else { None }
    }

    /// The items, if this is an array.
    pub fn as_list_mut(&mut self) -> Option<&mut Vec<Self>> {
        if let Self::Array(items) = self { Some(items) } else { None }
    }

    /// A whole number, which pandas may have written as `3.0`.
    pub fn as_whole(&self) -> Option<i64> {
        let Self::Number(text) = self else { return None };
        let number: f64 = text.parse().ok()?;
        (number.fract() == 0.0 && number.abs() < 1e15).then_some(number as i64)
    }

    /// A boolean, 0 or 1.
    pub fn as_flag(&self) -> Option<bool> {
        match (self, self.as_whole()) {
            (Self::Bool(flag), _) => Some(*flag),
            (_, Some(number @ (0 | 1))) => Some(number == 1),
            _ => None,
        }
    }

    /// Whether it says nothing, as the cells of a table's unused column do.
    pub fn is_blank(&self) -> bool {
        match self {
            Self::Null => true,
            Self::String(text) => text.is_empty(),
            Self::Array(items) => items.is_empty(),
            Self::Object(fields) => fields.0.is_empty(),
            Self::Bool(_) | Self::Number(_) => false,
        }
    }

    /// Calls `visit` with every string in it, the names of fields included.
    pub fn each_string<'a>(&'a self, visit: &mut dyn FnMut(&'a str)) {
        match self {
            Self::String(text) => visit(text),
            Self::Array(items) => items.iter().for_each(|item| item.each_string(visit)),
            Self::Object(fields) => {
                for (name, value) in &fields.0 {
                    visit(name);
                    value.each_string(visit);
                }
            }
            Self::Null | Self::Bool(_) | Self::Number(_) => {}
        }
    }
}

impl From<&str> for Json {
    fn from(text: &str) -> Self {
        Self::String(text.into())
    }
}

impl Object {
    /// An object with these fields.
    pub fn of<const N: usize>(fields: [(&str, Json); N]) -> Self {
        Self(fields.map(|(name, value)| (name.into(), value)).into())
    }

    /// The value of a field.
    pub fn get(&self, name: &str) -> Option<&Json> {
        self.0.iter().find(|(own, _)| own == name).map(|(_, value)| value)
    }

    /// The value of a field, to change.
    pub fn get_mut(&mut self, name: &str) -> Option<&mut Json> {
        self.0.iter_mut().find(|(own, _)| own == name).map(|(_, value)| value)
    }

    /// Replaces a field where it stands, or adds it at the end.
    pub fn set(&mut self, name: &str, value: Json) {
        match self.get_mut(name) {
            Some(old) => *old = value,
            None => self.0.push((name.into(), value)),
        }
    }

    /// Removes a field, and gives its value.
    pub fn take(&mut self, name: &str) -> Option<Json> {
        let place = self.0.iter().position(|(own, _)| own == name)?;
        Some(self.0.remove(place).1)
    }

    /// Removes a field, which must be a string.
    pub fn take_string(&mut self, name: &str) -> Result<Option<String>> {
        match self.take(name) {
            None => Ok(None),
            Some(Json::String(text)) => Ok(Some(text)),
            Some(_) => Err(Error::invalid(format!("`{name}` must be a string"))),
        }
    }

    /// Drops the fields that are null.
    pub fn without_nulls(mut self) -> Self {
        self.0.retain(|(_, value)| *value != Json::Null);
        self
    }
}

/// What a parser's error says, without the position that it appends. The caller may count lines from another start.
pub fn problem_of(error: &serde_json::Error) -> String {
    let message = error.to_string();
    let position = format!(" at line {} column {}", error.line(), error.column());
    message.strip_suffix(&position).unwrap_or(&message).into()
}

/// The commas that are outside strings, which is one for nearly every value.
fn count_commas(json: &str) -> usize {
    let mut bytes = json.bytes();
    let mut is_in_string = false;
    let mut commas = 0;
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => drop(bytes.next()),
            b'"' => is_in_string = !is_in_string,
            b',' if !is_in_string => commas += 1,
            _ => {}
        }
    }
    commas
}

struct RawFields;

impl<'de> Visitor<'de> for RawFields {
    type Value = Vec<(String, &'de RawValue)>;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect()
    }
}

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw = Box::<RawValue>::deserialize(deserializer)?;
        Self::from_raw(&raw).map_err(serde::de::Error::custom)
    }
}

impl Serialize for Json {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Null => serializer.serialize_unit(),
            Self::Bool(flag) => serializer.serialize_bool(*flag),
            Self::Number(text) => {
                let raw: &RawValue =
                    serde_json::from_str(text).map_err(serde::ser::Error::custom)?;
                raw.serialize(serializer)
            }
            Self::String(text) => serializer.serialize_str(text),
            Self::Array(items) => serializer.collect_seq(items),
            Self::Object(fields) => {
                serializer.collect_map(fields.0.iter().map(|(name, value)| (name, value)))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn order_and_digits_come_back_as_they_were_written() {
        let text =
            r#"{"z":[123456789012345678901234567890123456789012,1.50],"a":{"y":null,"x":"é"}}"#;
        assert_eq!(serde_json::to_string(&Json::parse(text).unwrap()).unwrap(), text);
    }

    #[test]
    fn what_two_readers_could_read_differently_is_refused() {
        let deep = "[".repeat(100_000) + &"]".repeat(100_000);
        for (text, words) in [
            (r#"[{"a": 1, "a": 2}]"#, "`a` is given twice"),
            (r#""\ud83d""#, "half of a character"),
            (&format!("[{}1]", "1,".repeat(MAX_VALUES)), "more than 4000000 values"),
            (&deep, "nested more than 64 deep"),
        ] {
            assert!(Json::parse(text).unwrap_err().to_string().contains(words), "{words}");
        }
    }
}
