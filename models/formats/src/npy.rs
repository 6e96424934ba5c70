//! NumPy's `.npy` files.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use isobit_core::{DType, Error, ErrorKind, Result, Storage, Tensor, TensorType, ensure};
use npyz::{NpyFile, NpyHeader, Order, TypeChar, WriterBuilder};

use crate::Transaction;

/// The header of a plain array takes about 128 bytes, and NumPy refuses one of over 10,000.
const MAX_HEADER_BYTES: u64 = 1 << 16;

/// Reads a `.npy` file in either order and endianness, with no value changed.
///
/// Integers of any width become i32, and float64 becomes f32. A value that would not survive that is an error.
pub fn read(path: impl AsRef<Path>) -> Result<Tensor> {
    let (tensor, rounded) = read_rounding(&path)?;
    if rounded > 0 {
        let problem = format!("{rounded} of its float64 values are not exact in f32");
        let remedy = "save it as float32, or use `read_rounding`";
        return Err(Error::unsupported(problem).with_remedy(remedy).in_file(path.as_ref()));
    }
    Ok(tensor)
}

/// Reads as [`read`] does, but rounds float64 to the nearest f32. Also gives how many values that changed.
pub fn read_rounding(path: impl AsRef<Path>) -> Result<(Tensor, usize)> {
    let path = path.as_ref();
    let file = File::open(path).map_err(|error| Error::file(path, error))?;
    let metadata = file.metadata().map_err(|error| Error::file(path, error))?;
    parse(file, metadata.is_file().then_some(metadata.len())).map_err(|error| error.in_file(path))
}

/// Converts the data as it is read, so that it needs no memory but the tensor's.
pub(crate) fn parse(file: impl Read, len: Option<u64>) -> Result<(Tensor, usize)> {
    let mut data = BufReader::new(file);
    let (header, header_len) = read_header(&mut data)?;
    let npyz::DType::Plain(stored) = header.dtype() else {
        return Err(Error::unsupported("structured arrays are not supported"));
    };
    let dtype = match (stored.type_char(), stored.size_field()) {
        (TypeChar::Float, 2) => DType::F16,
        (TypeChar::Float, 4 | 8) => DType::F32,
        (TypeChar::Int | TypeChar::Uint, _) => DType::I32,
        (TypeChar::Bool, _) => DType::Bool,
        _ => {
            return Err(Error::unsupported(format!(
                "type {stored} is not supported; use float16, float32, float64, integers or bool"
            )));
        }
    };
    let shape: Vec<usize> =
        header.shape().iter().map(|&size| size.try_into().unwrap_or(usize::MAX)).collect();
    let ty = TensorType::new(dtype, shape)?;
    let is_fortran = header.order() == Order::Fortran;
    let needed = ty.len() as u64 * stored.size_field();
    // A file of known length shows that it is too short before any memory is taken.
    if let Some(found) = len.map(|len| len.saturating_sub(header_len)) {
        ensure!(found >= needed, "is cut off: it has {found} of {needed} bytes of data");
    }

    let array = NpyFile::with_header(header, &mut data);
    let mut rounded = 0;
    let tensor = match (stored.type_char(), stored.size_field()) {
        (TypeChar::Float, 2) => convert(array, &ty, |x: half::f16| Ok(x.to_le_bytes())),
        (TypeChar::Float, 4) => convert(array, &ty, |x: f32| Ok(x.to_le_bytes())),
        (TypeChar::Float, _) => convert(array, &ty, |x| narrow_float(x, &mut rounded)),
        (TypeChar::Bool, _) => convert(array, &ty, |x: bool| Ok([u8::from(x)])),
        (TypeChar::Int, 1) => convert(array, &ty, narrow_integer::<i8>),
        (TypeChar::Int, 2) => convert(array, &ty, narrow_integer::<i16>),
        (TypeChar::Int, 4) => convert(array, &ty, narrow_integer::<i32>),
        (TypeChar::Int, _) => convert(array, &ty, narrow_integer::<i64>),
        (_, 1) => convert(array, &ty, narrow_integer::<u8>),
        (_, 2) => convert(array, &ty, narrow_integer::<u16>),
        (_, 4) => convert(array, &ty, narrow_integer::<u32>),
        _ => convert(array, &ty, narrow_integer::<u64>),
    }?;
    ensure!(
        read_at_most(&mut data, 1)?.is_empty(),
        "goes on after the {needed} bytes of data that its header declares; save one array in each file"
    );
    let tensor = if is_fortran { to_row_major(&tensor)? } else { tensor };
    Ok((tensor, rounded))
}

fn unreadable(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => Error::invalid("is cut off inside its data"),
        io::ErrorKind::InvalidData => Error::invalid(error.to_string()),
        _ => Error::new(ErrorKind::Io, error.to_string()).with_source(error),
    }
}

fn read_at_most(data: &mut impl Read, len: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    data.take(len).read_to_end(&mut bytes).map_err(unreadable)?;
    Ok(bytes)
}

/// The header, and its length in bytes.
///
/// `npyz` allocates whatever length the file claims, takes exponential time on nested brackets, and overflows on a huge
/// shape, so it is given only a header that is within limits.
fn read_header(data: &mut impl Read) -> Result<(NpyHeader, u64)> {
    let mut bytes = read_at_most(data, 12)?;
    let (start, len) = match *bytes {
        [0x93, b'N', b'U', b'M', b'P', b'Y', 1, _, a, b, ..] => {
            (10, u32::from_le_bytes([a, b, 0, 0]))
        }
        [0x93, b'N', b'U', b'M', b'P', b'Y', _, _, a, b, c, d] => {
            (12, u32::from_le_bytes([a, b, c, d]))
        }
        [b'P', b'K', ..] => {
            return Err(Error::invalid("is an .npz archive; save one array with numpy.save"));
        }
        _ => return Err(Error::invalid("is not an .npy file")),
    };
    ensure!(
        u64::from(len) <= MAX_HEADER_BYTES,
        "its header claims {len} bytes, and the limit is {MAX_HEADER_BYTES}; save it again with numpy.save"
    );
    let end = start + len as usize;
    bytes.extend(read_at_most(data, end.saturating_sub(bytes.len()) as u64)?);
    ensure!(bytes.len() >= end, "is cut off inside its header");
    let text = &bytes[start..];
    if text.iter().filter(|byte| b"([{".contains(byte)).count() > 2 {
        return Err(Error::unsupported("structured and date arrays are not supported"));
    }
    // One digit is the type's, and sizes with 19 digits among them have a product that fits a u64.
    ensure!(
        text.iter().filter(|byte| byte.is_ascii_digit()).count() <= 20,
        "its shape is too large"
    );
    let header = NpyHeader::from_reader(bytes.as_slice()).map_err(|error| {
        Error::invalid(format!("has a damaged header: {error}")).with_source(error)
    })?;
    Ok((header, bytes.len() as u64))
}

/// A tensor whose elements are the `N` bytes that `element` makes of each of an array's values.
fn convert<T: npyz::Deserialize, const N: usize>(
    array: NpyFile<impl Read>,
    ty: &TensorType,
    mut element: impl FnMut(T) -> Result<[u8; N]>,
) -> Result<Tensor> {
    let values = array.data::<T>().map_err(|error| Error::invalid(error.to_string()))?;
    Tensor::filled_by(ty.clone(), |bytes| {
        for (place, value) in bytes.as_chunks_mut().0.iter_mut().zip(values) {
            *place = element(value.map_err(unreadable)?)?;
        }
        Ok(())
    })
}

/// Adds 1 to `rounded` if the value changes.
fn narrow_float(wide: f64, rounded: &mut usize) -> Result<[u8; 4]> {
    let narrow = wide as f32;
    if narrow.is_infinite() && wide.is_finite() {
        return Err(Error::invalid(format!(
            "the value {wide:e} does not fit in f32, whose largest is {:e}; scale or clip the array",
            f32::MAX
        )));
    }
    if f64::from(narrow) != wide && !wide.is_nan() {
        *rounded += 1;
    }
    Ok(narrow.to_le_bytes())
}

fn narrow_integer<T: TryInto<i32> + Copy + std::fmt::Display>(wide: T) -> Result<[u8; 4]> {
    wide.try_into().map(i32::to_le_bytes).map_err(|_| {
        Error::invalid(format!(
            "the integer {wide} does not fit in i32; for raw words, save a view as int32"
        ))
    })
}

/// Reorders the elements of a tensor that were stored with the first axis fastest.
fn to_row_major(tensor: &Tensor) -> Result<Tensor> {
    let size = tensor.dtype().size();
    Tensor::filled_by(tensor.ty().clone(), |bytes| {
        for (index, element) in bytes.chunks_mut(size).enumerate() {
            let mut rest = index;
            let mut stored = 0;
            for &len in tensor.shape().iter().rev() {
                stored = stored * len + rest % len;
                rest /= len;
            }
            element.copy_from_slice(&tensor.bytes()[stored * size..][..size]);
        }
        Ok(())
    })
}

/// Writes a `.npy` file, whole or not at all.
///
/// NumPy has no bf16 and no quantised blocks, so those are written as the f32 values that they widen to.
pub fn write(path: impl AsRef<Path>, tensor: &Tensor) -> Result<()> {
    let mut transaction = Transaction::default();
    stage(&mut transaction, path.as_ref(), tensor)?;
    transaction.commit()
}

/// Adds the file that [`write()`] would write to a transaction.
pub fn stage(transaction: &mut Transaction, path: &Path, tensor: &Tensor) -> Result<()> {
    transaction.file(path, |out| encode(out, tensor))
}

/// Writes the bytes of that file.
pub fn encode(out: &mut dyn Write, tensor: &Tensor) -> io::Result<()> {
    let shape: Vec<u64> = tensor.shape().iter().map(|&size| size as u64).collect();
    let bytes = tensor.bytes();
    match tensor.dtype().storage() {
        Storage::F16 => encode_values(
            out,
            &shape,
            bytes.as_chunks().0.iter().copied().map(half::f16::from_le_bytes),
        ),
        Storage::I32 => {
            encode_values(out, &shape, bytes.as_chunks().0.iter().copied().map(i32::from_le_bytes))
        }
        Storage::Bool => encode_values(out, &shape, bytes.iter().map(|&byte| byte != 0)),
        Storage::F32 | Storage::BF16 | Storage::Block(_) => {
            let widened = tensor.to_dtype(DType::F32).map_err(io::Error::other)?;
            let words = widened.bytes().as_chunks().0;
            encode_values(out, &shape, words.iter().copied().map(f32::from_le_bytes))
        }
    }
}

/// Writes an i32 tensor as integers of another width, in which its values must fit.
pub fn encode_integers<T: npyz::AutoSerialize + TryFrom<i32>>(
    out: &mut dyn Write,
    tensor: &Tensor,
) -> io::Result<()> {
    let shape: Vec<u64> = tensor.shape().iter().map(|&size| size as u64).collect();
    let values = tensor.values::<i32>().map_err(io::Error::other)?;
    // The writer fails if it is given too few values.
    encode_values(out, &shape, values.iter().map_while(|&value| T::try_from(value).ok()))
}

fn encode_values<T: npyz::AutoSerialize>(
    out: &mut dyn Write,
    shape: &[u64],
    values: impl Iterator<Item = T>,
) -> io::Result<()> {
    let mut writer =
        npyz::WriteOptions::new().default_dtype().shape(shape).writer(out).begin_nd()?;
    writer.extend(values)?;
    writer.finish()
}
