//! Tensors from and to NumPy. Both ways copy.

use isobit::{DType, Error, Tensor, TensorType};
use pyo3::buffer::PyUntypedBuffer;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyByteArray, PyTuple, PyType};

use crate::calls::exception;

fn ndarray(py: Python<'_>) -> PyResult<&Bound<'_, PyType>> {
    static NDARRAY: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    NDARRAY.import(py, "numpy", "ndarray")
}

/// Reads anything that `isobit._arrays.flatten` does. With `wants_floats`, Python's integers become floats.
pub(crate) fn to_tensor(object: &Bound<'_, PyAny>, wants_floats: bool) -> PyResult<Tensor> {
    let py = object.py();
    // The usual array needs no Python code.
    if object.is_exact_instance(ndarray(py)?)
        && let Ok(buffer) = PyUntypedBuffer::get(object)
        && let Some(tensor) = read(&buffer, buffer.shape(), false)
    {
        return tensor.map_err(exception);
    }
    let flattened = py.import("isobit._arrays")?.call_method1("flatten", (object, wants_floats))?;
    let (flat, shape, is_bf16): (Bound<'_, PyAny>, Vec<usize>, bool) = flattened.extract()?;
    let tensor = read(&PyUntypedBuffer::get(&flat)?, &shape, is_bf16);
    tensor.unwrap_or_else(|| Err(Error::invalid("the array cannot be read"))).map_err(exception)
}

/// `None` unless the buffer is row-major, in this machine's byte order, and of one of a few types.
fn read(
    buffer: &PyUntypedBuffer,
    shape: &[usize],
    is_bf16: bool,
) -> Option<isobit::Result<Tensor>> {
    let dtype = match (buffer.format().to_bytes(), buffer.item_size()) {
        (b"f", 4) if is_bf16 => DType::BF16,
        (b"f", 4) => DType::F32,
        (b"e", 2) => DType::F16,
        (b"?", 1) => DType::Bool,
        (b"i" | b"l" | b"q", 4 | 8) => DType::I32,
        _ => return None,
    };
    if !buffer.is_c_contiguous() {
        return None;
    }
    let bytes = match buffer.len_bytes() {
        0 => &[],
        // SAFETY: a contiguous buffer has this many bytes, and keeps them until it is released.
        len => unsafe { std::slice::from_raw_parts(buffer.buf_ptr().cast::<u8>(), len) },
    };
    let tensor = |dtype| Tensor::from_bytes(TensorType::new(dtype, shape)?, bytes);
    Some(match dtype {
        DType::BF16 => tensor(DType::F32).and_then(|wide| wide.to_dtype(dtype)),
        DType::I32 if buffer.item_size() == 8 => narrowed(shape, bytes),
        _ => tensor(dtype),
    })
}

fn narrowed(shape: &[usize], bytes: &[u8]) -> isobit::Result<Tensor> {
    Tensor::filled_by(TensorType::new(DType::I32, shape)?, |narrow| {
        for (narrow, &wide) in narrow.as_chunks_mut().0.iter_mut().zip(bytes.as_chunks().0) {
            let value = i64::from_ne_bytes(wide);
            let too_large =
                |_| Error::invalid(format!("the integer {value} does not fit in 32 bits"));
            *narrow = i32::try_from(value).map_err(too_large)?.to_le_bytes();
        }
        Ok(())
    })
}

/// NumPy's or PyTorch's name for a type.
pub(crate) fn dtype_name(dtype: DType) -> &'static str {
    match dtype {
        DType::F16 => "float16",
        DType::BF16 => "bfloat16",
        DType::I32 => "int32",
        DType::Bool => "bool",
        _ => "float32",
    }
}

/// A new array. NumPy has no bfloat16, so that is widened.
pub(crate) fn to_array<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyAny>> {
    if tensor.dtype() == DType::BF16 {
        return to_array(py, &tensor.to_dtype(DType::F32).map_err(exception)?);
    }
    let bytes = PyByteArray::new_with(py, tensor.bytes().len(), |bytes| {
        bytes.copy_from_slice(tensor.bytes());
        Ok(())
    })?;
    ndarray(py)?.call1((PyTuple::new(py, tensor.shape())?, dtype_name(tensor.dtype()), bytes))
}

pub(crate) fn to_arrays<'py>(
    py: Python<'py>,
    tensors: &[Tensor],
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    tensors.iter().map(|tensor| to_array(py, tensor)).collect()
}

/// Reads a mapping from inputs' names to arrays. An error has a note of the name.
pub(crate) fn to_inputs(
    feed: &Bound<'_, pyo3::types::PyDict>,
    wants_floats: impl Fn(&str) -> bool,
) -> PyResult<Vec<(String, Tensor)>> {
    let mut inputs = Vec::new();
    // Reading an array may run Python code, and another thread may then change the mapping.
    for (name, object) in feed.copy()? {
        let name: String = name.extract()?;
        let tensor = to_tensor(&object, wants_floats(&name)).inspect_err(|error| {
            let _ = error.add_note(feed.py(), format!("in the input {name:?}"));
        })?;
        inputs.push((name, tensor));
    }
    Ok(inputs)
}
