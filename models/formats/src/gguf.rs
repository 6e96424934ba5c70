//! The header of a GGUF file: its metadata, and where its tensors are.
//!
//! No size is trusted: each is checked against what is left of the file before anything is allocated.

use std::collections::BTreeMap;

use isobit_core::{Error, Result, ensure};
use serde_json::{Map, Value};

use crate::data_file::DataFile;

/// With a vocabulary of 256,000 tokens and its merges, a header takes about 15 MB.
const MAX_BYTES: u64 = 100_000_000;
const MAX_ENTRIES: u64 = 100_000;
/// In all the arrays together.
const MAX_ELEMENTS: u64 = 8_000_000;
const PIECE: u64 = 1 << 20;

pub(super) struct Header {
    pub(super) metadata: Map<String, Value>,
    pub(super) tensors: BTreeMap<String, Entry>,
}

pub(super) struct Entry {
    /// Outermost first, which is the reverse of the file's order.
    pub(super) shape: Vec<usize>,
    pub(super) kind: u32,
    /// From the start of the file.
    pub(super) offset: u64,
}

struct Reader<'a> {
    file: &'a DataFile,
    /// The start of the file, which grows as it is needed.
    bytes: Vec<u8>,
    at: usize,
    elements_left: u64,
}

impl Reader<'_> {
    fn take(&mut self, len: u64) -> Result<&[u8]> {
        let (end, held) = (len.saturating_add(self.at as u64), self.bytes.len());
        ensure!(end <= MAX_BYTES, "its header claims more than {MAX_BYTES} bytes");
        ensure!(end <= self.file.len(), "is cut off inside its header; download or copy it again");
        if end > held as u64 {
            self.bytes.resize((end + PIECE).min(self.file.len()) as usize, 0);
            self.file.read(held as u64, &mut self.bytes[held..])?;
        }
        let start = std::mem::replace(&mut self.at, end as usize);
        Ok(&self.bytes[start..self.at])
    }

    fn number(&mut self, len: u64) -> Result<u64> {
        Ok(self.take(len)?.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    fn text(&mut self) -> Result<String> {
        let len = self.number(8)?;
        Ok(String::from_utf8_lossy(self.take(len)?).into())
    }

    fn count(&mut self, what: &str) -> Result<u64> {
        let count = self.number(8)?;
        ensure!(
            count <= MAX_ENTRIES,
            "its header claims {count} {what}, and the limit is {MAX_ENTRIES}"
        );
        Ok(count)
    }

    fn value(&mut self, kind: u64, depth: u32) -> Result<Value> {
        Ok(match kind {
            0 => self.number(1)?.into(),
            1 => (self.number(1)? as i8).into(),
            2 => self.number(2)?.into(),
            3 => (self.number(2)? as i16).into(),
            4 => self.number(4)?.into(),
            5 => (self.number(4)? as i32).into(),
            6 => finite(f32::from_bits(self.number(4)? as u32).into()),
            7 => (self.number(1)? != 0).into(),
            8 => self.text()?.into(),
            9 if depth < 4 => {
                let (kind, count) = (self.number(4)?, self.number(8)?);
                ensure!(
                    count <= self.elements_left,
                    "its arrays claim more than {MAX_ELEMENTS} elements"
                );
                self.elements_left -= count;
                Value::Array(
                    (0..count).map(|_| self.value(kind, depth + 1)).collect::<Result<_>>()?,
                )
            }
            10 => self.number(8)?.into(),
            11 => (self.number(8)? as i64).into(),
            12 => finite(f64::from_bits(self.number(8)?)),
            _ => {
                return Err(Error::invalid(format!(
                    "its header has a value of type {kind} where none can be"
                )));
            }
        })
    }
}

/// JSON would make the others null, which reads as a setting that is absent.
fn finite(number: f64) -> Value {
    if number.is_finite() { number.into() } else { number.to_string().into() }
}

impl Header {
    pub(super) fn read(file: &DataFile) -> Result<Self> {
        let mut reader = Reader { file, bytes: Vec::new(), at: 0, elements_left: MAX_ELEMENTS };
        reader.take(4)?;
        match reader.number(4)? {
            2 | 3 => {}
            0x0200_0000 | 0x0300_0000 => {
                return Err(Error::unsupported("it is big-endian; convert it to little-endian"));
            }
            other => {
                return Err(Error::unsupported(format!(
                    "it is GGUF version {other}, but only 2 and 3 are supported"
                )));
            }
        }
        let (tensor_count, mut metadata) = (reader.count("tensors")?, Map::new());
        for _ in 0..reader.count("metadata entries")? {
            let (key, kind) = (reader.text()?, reader.number(4)?);
            ensure!(!metadata.contains_key(&key), "it has `{key}` twice");
            metadata.insert(key, reader.value(kind, 0)?);
        }
        let mut tensors = BTreeMap::new();
        for _ in 0..tensor_count {
            let (name, rank) = (reader.text()?, reader.number(4)?);
            ensure!(rank <= 4, "`{name}` claims {rank} axes");
            ensure!(!tensors.contains_key(&name), "it has `{name}` twice");
            let size = |_| Ok(reader.number(8)?.try_into().unwrap_or(usize::MAX));
            let mut shape = (0..rank).map(size).collect::<Result<Vec<usize>>>()?;
            shape.reverse();
            tensors.insert(
                name,
                Entry { shape, kind: reader.number(4)? as u32, offset: reader.number(8)? },
            );
        }
        let alignment = metadata.get("general.alignment").map_or(Some(32), Value::as_u64);
        let alignment =
            alignment.filter(|&alignment| alignment.is_power_of_two() && alignment <= PIECE);
        let start = (reader.at as u64)
            .next_multiple_of(alignment.ok_or_else(|| {
                Error::invalid("`general.alignment` is not a small power of two")
            })?);
        tensors.values_mut().for_each(|entry| entry.offset = entry.offset.saturating_add(start));
        Ok(Self { metadata, tensors })
    }
}
