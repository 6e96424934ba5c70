//! NumPy's `.npy` files.

use std::io::Write;
use std::path::Path;

use isobit::extend::shape::IndexMap;
use isobit::{DType, Error, Result, Tensor, TensorType};
use isobit_files::Drafts;
use npyz::{NpyFile, NpyHeader, Order, TypeChar, WriterBuilder};

use crate::output;
use crate::paths::OutputFile;

/// Reads a file in either order and endianness. Floats wider than f32 round, with a note, and
/// integers of any width become i32 if they fit.
pub(crate) fn read(path: &Path) -> Result<Tensor> {
    let bytes = std::fs::read(path).map_err(|error| Error::io(path, error))?;
    parse(&bytes, path).map_err(|error| error.about(path.display()))
}

fn parse(file: &[u8], path: &Path) -> Result<Tensor> {
    let mut data = file;
    let header = header(&mut data)?;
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
    let (ty, fortran) = (TensorType::new(dtype, shape)?, header.order() == Order::Fortran);
    let needed = ty.len() as u64 * stored.size_field();
    if (data.len() as u64) < needed {
        return Err(Error::invalid(format!(
            "is cut off: it has {} of {needed} bytes of data",
            data.len()
        )));
    }

    macro_rules! values {
        ($stored:ty) => {
            NpyFile::with_header(header, data)
                .into_vec::<$stored>()
                .map_err(|error| Error::invalid(error.to_string()))?
        };
    }
    let tensor = match (stored.type_char(), stored.size_field()) {
        (TypeChar::Float, 2) => Tensor::from_bytes(
            ty.clone(),
            &values!(half::f16).iter().flat_map(|x| x.to_le_bytes()).collect::<Vec<_>>(),
        ),
        (TypeChar::Float, 4) => Tensor::new(ty.shape(), &values!(f32)),
        (TypeChar::Float, _) => Tensor::new(ty.shape(), &rounded(&values!(f64), path)),
        (TypeChar::Bool, _) => Tensor::new(ty.shape(), &values!(bool)),
        (TypeChar::Int, 1) => integers(&ty, values!(i8)),
        (TypeChar::Int, 2) => integers(&ty, values!(i16)),
        (TypeChar::Int, 4) => integers(&ty, values!(i32)),
        (TypeChar::Int, _) => integers(&ty, values!(i64)),
        (_, 1) => integers(&ty, values!(u8)),
        (_, 2) => integers(&ty, values!(u16)),
        (_, 4) => integers(&ty, values!(u32)),
        _ => integers(&ty, values!(u64)),
    }?;
    if fortran { to_row_major(&tensor) } else { Ok(tensor) }
}

/// Checks the sizes that the parser would trust: the header's own, and the product of the shape.
fn header(data: &mut &[u8]) -> Result<NpyHeader> {
    let (start, len) = match **data {
        [0x93, b'N', b'U', b'M', b'P', b'Y', 1, _, a, b, ..] => {
            (10, u16::from_le_bytes([a, b]).into())
        }
        [0x93, b'N', b'U', b'M', b'P', b'Y', _, _, a, b, c, d, ..] => {
            (12, u32::from_le_bytes([a, b, c, d]) as usize)
        }
        [b'P', b'K', ..] => {
            return Err(Error::invalid("is an .npz archive; save one array with numpy.save"));
        }
        _ => return Err(Error::invalid("is not an .npy file")),
    };
    let text =
        data[start..].get(..len).ok_or_else(|| Error::invalid("is cut off inside its header"))?;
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
    NpyHeader::from_reader(data)
        .map_err(|error| Error::invalid(format!("has a damaged header: {error}")))
}

fn rounded(values: &[f64], path: &Path) -> Vec<f32> {
    let changed = values.iter().filter(|&&x| f64::from(x as f32) != x && !x.is_nan()).count();
    if changed > 0 {
        output::note(format_args!(
            "note: {}: {changed} of {} float64 values were rounded to f32",
            path.display(),
            values.len()
        ));
    }
    values.iter().map(|&x| x as f32).collect()
}

fn integers<T: TryInto<i32> + Copy + std::fmt::Display>(
    ty: &TensorType,
    values: Vec<T>,
) -> Result<Tensor> {
    let narrow = |&x: &T| {
        x.try_into().map_err(|_| {
            Error::invalid(format!(
                "the integer {x} does not fit in i32; for raw words, save a view as int32"
            ))
        })
    };
    Tensor::new(ty.shape(), &values.iter().map(narrow).collect::<Result<Vec<i32>>>()?)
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
