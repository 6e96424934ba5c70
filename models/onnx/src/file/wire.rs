//! The wire format of protocol buffers.
//!
//! A generated decoder would copy every weight, and would build whatever a file lists before any limit could be checked.
//! This one gives slices of the file, and counts the values that it gives.

use std::cell::Cell;

use isobit_core::{Error, Result, ensure};

/// The most fields and list items that are read from a file, apart from the elements of tensors.
const MAX_ITEMS: usize = 1 << 23;

fn damaged() -> Error {
    Error::invalid("is not an ONNX model, or is damaged or cut off")
}

/// Counts what has been read from one file.
#[derive(Default)]
pub(super) struct Budget(Cell<usize>);

impl Budget {
    pub(super) fn spend(&self, items: usize) -> Result<()> {
        self.0.set(self.0.get().saturating_add(items));
        ensure!(self.0.get() <= MAX_ITEMS, "has more than {MAX_ITEMS} fields, which is the limit");
        Ok(())
    }
}

/// The value of one field.
#[derive(Clone, Copy)]
pub(super) enum Field<'a> {
    Varint(u64),
    /// Four or eight bytes.
    Fixed(&'a [u8]),
    Delimited(&'a [u8]),
}

fn varint(bytes: &mut &[u8]) -> Result<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let &byte = bytes.split_off_first().ok_or_else(damaged)?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(value);
        }
    }
    Err(damaged())
}

/// Calls `visit` with the number and the value of each field of a message.
pub(super) fn for_each_field<'a>(
    mut message: &'a [u8],
    mut visit: impl FnMut(u64, Field<'a>) -> Result<()>,
) -> Result<()> {
    let take = |bytes: &mut &'a [u8], len: u64| {
        usize::try_from(len).ok().and_then(|len| bytes.split_off(..len)).ok_or_else(damaged)
    };
    while !message.is_empty() {
        let key = varint(&mut message)?;
        let field = match key & 7 {
            _ if key >> 3 == 0 => return Err(damaged()),
            0 => Field::Varint(varint(&mut message)?),
            1 => Field::Fixed(take(&mut message, 8)?),
            2 => {
                let len = varint(&mut message)?;
                Field::Delimited(take(&mut message, len)?)
            }
            5 => Field::Fixed(take(&mut message, 4)?),
            _ => return Err(damaged()),
        };
        visit(key >> 3, field)?;
    }
    Ok(())
}

impl<'a> Field<'a> {
    pub(super) fn integer(self) -> Result<i64> {
        match self {
            Self::Varint(value) => Ok(value as i64),
            _ => Err(damaged()),
        }
    }

    pub(super) fn bytes(self) -> Result<&'a [u8]> {
        match self {
            Self::Delimited(bytes) => Ok(bytes),
            _ => Err(damaged()),
        }
    }

    pub(super) fn text(self) -> Result<String> {
        Ok(str::from_utf8(self.bytes()?).map_err(|_| damaged())?.into())
    }

    /// Calls `visit` with each value of a repeated integer field, which may be packed.
    pub(super) fn for_each_integer(self, mut visit: impl FnMut(i64) -> Result<()>) -> Result<()> {
        let Self::Delimited(mut packed) = self else { return visit(self.integer()?) };
        while !packed.is_empty() {
            visit(varint(&mut packed)? as i64)?;
        }
        Ok(())
    }

    /// The bytes of each value of a float field, which may be repeated and packed.
    pub(super) fn floats<const BYTES: usize>(self) -> Result<&'a [[u8; BYTES]]> {
        match self {
            Self::Fixed(bytes) if bytes.len() == BYTES => Ok(bytes.as_chunks().0),
            Self::Delimited(bytes) if bytes.len().is_multiple_of(BYTES) => Ok(bytes.as_chunks().0),
            _ => Err(damaged()),
        }
    }
}
