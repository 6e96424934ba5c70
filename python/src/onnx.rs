//! ONNX sessions.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;

use isobit::DType;
use isobit::internal::onnx_arrays::borrowed;
use isobit::onnx::{Dimension, ElementType, OnnxModel, SessionOptions, TensorInfo};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyDict;

use crate::arrays::{to_array, to_inputs};
use crate::calls::detached;
use crate::device::Device;
use crate::forks::OnDevice;
use crate::receipts::Receipt;

#[pyclass(frozen, module = "isobit._native")]
pub(crate) struct Session {
    session: OnDevice<isobit::onnx::Session>,
    model: OnnxModel,
    float_inputs: HashSet<String>,
}

#[derive(FromPyObject)]
enum BytesOrPath {
    Bytes(PyBackedBytes),
    Path(PathBuf),
}

#[derive(IntoPyObject)]
enum Size {
    Fixed(usize),
    Named(Option<String>),
}

/// A tensor's name, the name of its type, its shape, and whether it is optional.
type Info = (String, &'static str, Vec<Size>, bool);

fn describe(infos: &[TensorInfo]) -> Vec<Info> {
    let size = |dimension: &Dimension| match dimension {
        Dimension::Fixed(size) => Size::Fixed(*size),
        Dimension::Variable(name) => {
            Size::Named(Some(name.clone()).filter(|name| !name.is_empty()))
        }
    };
    let info = |info: &TensorInfo| {
        let shape = info.shape.iter().flatten().map(size).collect();
        (info.name.clone(), info.element.name(), shape, info.is_optional)
    };
    infos.iter().map(info).collect()
}

#[pymethods]
impl Session {
    #[new]
    fn new(py: Python<'_>, source: BytesOrPath, device: &Device) -> PyResult<Self> {
        detached(py, || {
            let model = match &source {
                BytesOrPath::Bytes(bytes) => OnnxModel::from_bytes(&bytes[..])?,
                BytesOrPath::Path(path) => OnnxModel::open(path)?,
            };
            let options = SessionOptions::new().compile(device.compile.clone());
            let session = isobit::onnx::Session::new(&model, device.device.get()?, &options);
            let floats =
                model.inputs().iter().filter(|input| input.element.dtype().widened() == DType::F32);
            let float_inputs = floats.map(|input| input.name.clone()).collect();
            Ok(Self { session: device.device.with(session), model, float_inputs })
        })
    }

    fn inputs(&self) -> Vec<Info> {
        describe(self.model.inputs())
    }

    fn outputs(&self) -> Vec<Info> {
        describe(self.model.outputs())
    }

    /// In the order of `isobit.ModelMetadata`'s fields.
    fn metadata(&self) -> (&str, &str, i64, &str, &str, &str, &BTreeMap<String, String>) {
        let own = self.model.metadata();
        (
            &own.producer_name,
            &own.domain,
            own.version,
            &own.description,
            &own.graph_name,
            &own.graph_description,
            &own.properties,
        )
    }

    /// Every output, in the model's own types.
    fn run<'py>(
        &self,
        feed: &Bound<'py, PyDict>,
        wants_receipt: bool,
    ) -> PyResult<(Vec<Bound<'py, PyAny>>, Option<Receipt>)> {
        let py = feed.py();
        let inputs = to_inputs(feed, |name| self.float_inputs.contains(name))?;
        let (outputs, receipt) = detached(py, || {
            let session = self.session.get()?;
            let inputs = borrowed(&inputs);
            let outputs = session.run(&inputs)?;
            let receipt =
                wants_receipt.then(|| isobit::models::Receipt::of_onnx(session, &inputs, &outputs));
            Ok((outputs, receipt.transpose()?.map(Receipt)))
        })?;

        let mut arrays = Vec::new();
        for (tensor, info) in outputs.iter().zip(self.model.outputs()) {
            let mut array = to_array(py, tensor)?;
            if tensor.dtype() == DType::I32 && info.element != ElementType::I32 {
                array = array.call_method1("astype", (info.element.name(),))?;
            }
            arrays.push(array);
        }
        Ok((arrays, receipt))
    }
}
