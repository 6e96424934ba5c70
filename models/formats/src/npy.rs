//! NumPy's `.npy` files.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use isobit::extend::shape::IndexMap;
use isobit::{DType, Error, Result, Tensor, TensorType};
use isobit_formats::Drafts;
use npyz::{NpyFile, NpyHeader, Order, TypeChar, WriterBuilder};

use crate::model_files::expect_replaceable;
use crate::output;
use crate::paths::OutputFile;

/// The header of a plain array takes about 128 bytes, and NumPy refuses one of over 10,000.
const MAX_HEADER: usize = 1 << 16;

/// Reads a file in either order and endianness. Floats wider than f32 round, with a note, and
/// integers of any width become i32, if they fit.
///
/// It reads only the data that the header declares, and converts it as it comes, so it needs no memory but the tensor's.
pub(crate) fn read(path: &Path) -> Result<Tensor> {
    let file = File::open(path).map_err(|error| Error::file(path, error))?;
    parse(&file, path).map_err(|error| error.in_file(path))
}

fn parse(file: &File, path: &Path) -> Result<Tensor> {
    let mut data = BufReader::new(file);
    let (header, header_len) = header(&mut data)?;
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
    // A regular file shows that it is too short before any memory is taken.
    let metadata = file.metadata().map_err(unreadable)?;
    let found = metadata.len().saturating_sub(header_len);
    if metadata.is_file() && found < needed {
        return Err(Error::invalid(format!(
            "is cut off: it has {found} of {needed} bytes of data"
        )));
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
    if !read_up_to(&mut data, 1)?.is_empty() {
        return Err(Error::invalid(format!(
            "goes on after the {needed} bytes of data that its header declares; save one array in each file"
        )));
    }
    if rounded > 0 {
        output::note(format_args!(
            "note: {}: {rounded} of {} float64 values were rounded to f32",
            path.display(),
            ty.len()
        ));
    }
    if is_fortran { to_row_major(&tensor) } else { Ok(tensor) }
}

fn unreadable(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => Error::invalid("is cut off inside its data"),
        io::ErrorKind::InvalidData => Error::invalid(error.to_string()),
        _ => Error::new(isobit::ErrorKind::Io, error.to_string()),
    }
}

fn read_up_to(data: &mut impl Read, len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    data.take(len as u64).read_to_end(&mut bytes).map_err(unreadable)?;
    Ok(bytes)
}

/// The header and its length in bytes. This checks the sizes that the parser would trust: the header's own, and the
/// product of the shape.
fn header(data: &mut impl Read) -> Result<(NpyHeader, u64)> {
    let mut bytes = read_up_to(data, 12)?;
    let (start, len) = match *bytes {
        [0x93, b'N', b'U', b'M', b'P', b'Y', 1, _, a, b, ..] => {
            (10, u16::from_le_bytes([a, b]).into())
        }
        [0x93, b'N', b'U', b'M', b'P', b'Y', _, _, a, b, c, d] => {
            (12, u32::from_le_bytes([a, b, c, d]) as usize)
        }
        [b'P', b'K', ..] => {
            return Err(Error::invalid("is an .npz archive; save one array with numpy.save"));
        }
        _ => return Err(Error::invalid("is not an .npy file")),
    };
    if len > MAX_HEADER {
        return Err(Error::invalid(format!(
            "its header claims {len} bytes, and the limit is {MAX_HEADER}; save it again with numpy.save"
        )));
    }
    let rest = read_up_to(data, (start + len).saturating_sub(bytes.len()))?;
    bytes.extend(rest);
    let text =
        bytes[start..].get(..len).ok_or_else(|| Error::invalid("is cut off inside its header"))?;
    if text.iter().filter(|byte| b"([{".contains(byte)).count() > 2 {
        return Err(Error::unsupported("structured and date arrays are not supported"));
    }
    let text = String::from_utf8_lossy(text);
    let sizes =
        text.split(['(', ')']).nth(1).unwrap_or_default().split(|c: char| !c.is_ascii_digit());
    let sizes: Vec<usize> = sizes
        .filter(|size| !size.is_empty())
        .map(|size| size.parse().unwrap_or(usize::MAX))
        .collect();
    TensorType::new(DType::F32, sizes)?;
    let header = NpyHeader::from_reader(bytes.as_slice())
        .map_err(|error| Error::invalid(format!("has a damaged header: {error}")))?;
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

fn to_row_major(tensor: &Tensor) -> Result<Tensor> {
    let (shape, size) = (tensor.shape(), tensor.dtype().size());
    let map =
        IndexMap::new((0..shape.len()).map(|axis| (shape[axis], shape[..axis].iter().product())));
    Tensor::filled_by(tensor.ty().clone(), |bytes| {
        for (index, element) in bytes.chunks_mut(size).enumerate() {
            element.copy_from_slice(&tensor.bytes()[map.offset(index) * size..][..size]);
        }
        Ok(())
    })
}

pub(crate) fn write(file: &OutputFile, tensor: &Tensor) -> Result<()> {
    let mut drafts = Drafts::default();
    draft(&mut drafts, file.path(), tensor).and_then(|()| drafts.commit())
}

/// NumPy has no bf16 and no blocks, so those are written as the f32 values that they widen to.
pub(crate) fn draft(drafts: &mut Drafts, path: &Path, tensor: &Tensor) -> Result<()> {
    fn typed<T: npyz::AutoSerialize>(
        out: &mut dyn Write,
        shape: &[u64],
        values: impl Iterator<Item = T>,
    ) -> std::io::Result<()> {
        let mut writer =
            npyz::WriteOptions::new().default_dtype().shape(shape).writer(out).begin_nd()?;
        writer.extend(values)?;
        writer.finish()
    }
    expect_replaceable(path)?;
    let stored = if tensor.dtype() == DType::F16 { DType::F16 } else { tensor.dtype().widened() };
    let tensor = tensor.to_dtype(stored)?;
    let (shape, bytes): (Vec<u64>, _) =
        (tensor.shape().iter().map(|&size| size as u64).collect(), tensor.bytes());
    drafts.file(path, |out| match tensor.dtype() {
        DType::F16 => typed(
            out,
            &shape,
            bytes.as_chunks().0.iter().map(|&bits| half::f16::from_le_bytes(bits)),
        ),
        DType::I32 => {
            typed(out, &shape, bytes.as_chunks().0.iter().map(|&bits| i32::from_le_bytes(bits)))
        }
        DType::Bool => typed(out, &shape, bytes.iter().map(|&byte| byte != 0)),
        _ => typed(out, &shape, bytes.as_chunks().0.iter().map(|&bits| f32::from_le_bytes(bits))),
    })
}
