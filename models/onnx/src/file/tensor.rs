//! `TensorProto`: a tensor whose elements are raw bytes, a list of numbers, or part of another file.

use isobit_core::{Constant, Error, Result, Tensor, TensorType, ensure};

use super::storage::Bytes;
use super::wire::{Field, for_each_field};
use super::{MAX_RANK, Parser, Supported, supported};
use crate::element::FLOAT64;
use crate::translate::{Doubles, MAX_HOST_ELEMENTS, OnnxValue, Operand, narrow};
use crate::{ElementType, quote};

/// A tensor of up to this many bytes is read at once and kept.
const MAX_KEPT_BYTES: usize = 1 << 10;

#[derive(Default)]
struct TensorFields<'a> {
    name: String,
    dims: Vec<i64>,
    code: i64,
    raw: Option<&'a [u8]>,
    /// The number of the field that lists the elements, and its bytes as `raw_data` would hold them.
    listed: Option<(u64, Vec<u8>)>,
    is_external: bool,
    location: Option<String>,
    offset: Option<String>,
    length: Option<String>,
    checksum: Option<String>,
}

const FLOAT_DATA: u64 = 4;
const INT32_DATA: u64 = 5;
const INT64_DATA: u64 = 7;
const DOUBLE_DATA: u64 = 10;
/// Small tensors and float64 ones are read at once, so this many of their elements count as one of the file's fields.
const KEPT_ELEMENTS_PER_FIELD: usize = 16;

impl<'a> Parser<'a> {
    /// A tensor's name, and the tensor.
    pub(super) fn tensor(&self, message: Field<'a>) -> Result<(String, Supported<OnnxValue>)> {
        let mut fields = TensorFields::default();
        for_each_field(message.bytes()?, |number, field| {
            if matches!(number, FLOAT_DATA | INT32_DATA | INT64_DATA | DOUBLE_DATA) {
                return fields.list(number, field);
            }
            self.budget.spend(1)?;
            match number {
                1 => self.push_integers(field, &mut fields.dims)?,
                2 => fields.code = field.integer()?,
                3 => return Err(Error::invalid("a tensor is in segments, which is not supported")),
                8 => fields.name = field.text()?,
                9 => fields.raw = Some(field.bytes()?),
                13 => self.external_entry(field, &mut fields)?,
                14 => fields.is_external = field.integer()? == 1,
                _ => {}
            }
            Ok(())
        })?;
        let name = std::mem::take(&mut fields.name);
        let operand = supported(self.operand(fields));
        let operand =
            operand.map_err(|error| error.about(format_args!("tensor {}", quote(&name))))?;
        Ok((name, operand))
    }

    fn external_entry(&self, message: Field<'a>, fields: &mut TensorFields<'a>) -> Result<()> {
        let mut key = String::new();
        let mut value = String::new();
        self.fields(message, |number, field| {
            match number {
                1 => key = field.text()?,
                2 => value = field.text()?,
                _ => {}
            }
            Ok(())
        })?;
        match key.as_str() {
            "location" => fields.location = Some(value),
            "offset" => fields.offset = Some(value),
            "length" => fields.length = Some(value),
            "checksum" => fields.checksum = Some(value),
            _ => {}
        }
        Ok(())
    }

    fn operand(&self, fields: TensorFields<'a>) -> Result<OnnxValue> {
        // A float64 is stored as an int64 is, but for the field that lists it.
        let is_float64 = fields.code == FLOAT64;
        let element =
            if is_float64 { ElementType::I64 } else { ElementType::from_code(fields.code)? };
        ensure!(
            fields.dims.len() <= MAX_RANK,
            "it has more than {MAX_RANK} axes, which is the limit"
        );
        let shape: Option<Vec<usize>> =
            fields.dims.iter().map(|&size| size.try_into().ok()).collect();
        let shape =
            shape.ok_or_else(|| Error::invalid(format!("{:?} is not a shape", fields.dims)))?;
        let ty = TensorType::new(element.dtype(), shape)?;
        let len = ty.len() * element.size();

        let (bytes, offset, found) = if fields.is_external {
            self.external_range(&fields, len)?
        } else if let Some(raw) = fields.raw.filter(|raw| !raw.is_empty()) {
            let offset = raw.as_ptr().addr() - self.bytes.as_ptr().addr();
            (self.storage.main.clone(), offset as u64, raw.len())
        } else {
            let listed = fields.listed_bytes(element)?;
            let found = listed.len();
            (Bytes::Memory(listed.into()), 0, found)
        };
        ensure!(found == len, "the shape {:?} takes {len} bytes, but it has {found}", ty.shape());
        if is_float64 || ty.len() <= MAX_HOST_ELEMENTS {
            self.budget.spend(ty.len() / KEPT_ELEMENTS_PER_FIELD)?;
        }
        if !is_float64 {
            return stored_operand(element, ty, bytes, offset).map(OnnxValue::Tensor);
        }
        let mut raw = vec![0; len];
        bytes.read(offset, &mut raw)?;
        let values = raw.as_chunks().0.iter().copied().map(f64::from_le_bytes).collect();
        Ok(OnnxValue::Float64(Doubles { shape: ty.shape().into(), values }))
    }

    /// The file, the offset and the length of a tensor's external data.
    fn external_range(&self, fields: &TensorFields<'_>, len: usize) -> Result<(Bytes, u64, usize)> {
        let number = |text: &Option<String>| -> Result<Option<u64>> {
            let Some(text) = text else { return Ok(None) };
            let wrong = |_| Error::invalid(format!("{} is not an offset or a length", quote(text)));
            text.parse().map(Some).map_err(wrong)
        };
        let location = fields.location.as_deref().filter(|location| !location.is_empty());
        let location =
            location.ok_or_else(|| Error::invalid("its external data has no location"))?;
        let file = self.storage.external(location)?;
        if let Some(checksum) = &fields.checksum {
            self.storage.expect_checksum(&file, checksum)?;
        }
        let offset = number(&fields.offset)?.unwrap_or(0);
        file.expect_len(offset.saturating_add(len as u64))?;
        let found = number(&fields.length)?.map_or(len, |length| length as usize);
        Ok((Bytes::File(file), offset, found))
    }
}

impl TensorFields<'_> {
    fn list(&mut self, number: u64, field: Field<'_>) -> Result<()> {
        let (list, bytes) = self.listed.get_or_insert((number, Vec::new()));
        ensure!(*list == number, "a tensor lists elements of two types");
        if number == FLOAT_DATA {
            bytes.extend(field.floats::<4>()?.as_flattened());
            return Ok(());
        }
        if number == DOUBLE_DATA {
            bytes.extend(field.floats::<8>()?.as_flattened());
            return Ok(());
        }
        let size = if number == INT64_DATA { 8 } else { 4 };
        field.for_each_integer(|value| {
            bytes.extend(&value.to_le_bytes()[..size]);
            Ok(())
        })
    }

    /// `int32_data` holds every type of fewer than 32 bits, one element in each value.
    fn listed_bytes(self, element: ElementType) -> Result<Vec<u8>> {
        let Some((list, bytes)) = self.listed else { return Ok(Vec::new()) };
        let expected = match element {
            _ if self.code == FLOAT64 => DOUBLE_DATA,
            ElementType::F32 => FLOAT_DATA,
            ElementType::I64 => INT64_DATA,
            _ => INT32_DATA,
        };
        ensure!(list == expected, "its elements are listed as another type");
        if element.size() >= 4 {
            return Ok(bytes);
        }
        Ok(bytes.chunks(4).flat_map(|word| &word[..element.size()]).copied().collect())
    }
}

/// The integers or bools that little-endian bytes hold.
fn integers(element: ElementType, raw: &[u8]) -> impl Iterator<Item = i64> {
    raw.chunks_exact(element.size()).map(move |bytes| {
        let mut word = [0; 8];
        word[..bytes.len()].copy_from_slice(bytes);
        element.wrap(i64::from_le_bytes(word))
    })
}

fn stored_operand(
    element: ElementType,
    ty: TensorType,
    bytes: Bytes,
    offset: u64,
) -> Result<Operand> {
    let raw_len = ty.len() * element.size();
    let read_raw = move |bytes: &Bytes| {
        let mut raw = vec![0; raw_len];
        bytes.read(offset, &mut raw).map(|()| raw)
    };
    if !element.is_float() && ty.len() <= MAX_HOST_ELEMENTS {
        return Ok(Operand::integers(
            element,
            ty.shape(),
            integers(element, &read_raw(&bytes)?).collect(),
        ));
    }
    let constant = if element.size() != ty.dtype().size() {
        let shape = ty.shape().to_vec();
        Constant::lazy(ty, move || narrow(&shape, integers(element, &read_raw(&bytes)?)))
    } else if raw_len <= MAX_KEPT_BYTES {
        Tensor::from_bytes(ty, &read_raw(&bytes)?)?.into()
    } else {
        let row_bytes = raw_len / ty.shape()[0];
        Constant::by_rows(ty, move |rows, out| {
            bytes.read(offset + (rows.start * row_bytes) as u64, out)
        })
    };
    Ok(Operand::constant(element, constant))
}
