//! The backend's driver, which links a step's launches into one package. Buffers live on the host, and are copied in
//! and out at each step.

use std::collections::BTreeMap;
use std::sync::Arc;

use half::slice::HalfFloatSliceExt;
use isobit_core::{
    Backend, Binding, Buffer, Constant, DType, DeviceInfo, DeviceOptions, Driver, Error,
    Executable, Kernel, Launch, Result, RunContext, Tensor, TensorType, Usage, register_backend,
};
use parking_lot::RwLock;

use crate::engine::{self, Array, Engine, Session};
use crate::lower::{HostInput, HostInputKind, LOWERINGS, LoweredValue, Lowerer, OpLowering};

struct Ane;

register_backend!(Ane);

impl Backend for Ane {
    fn name(&self) -> &str {
        crate::NAME
    }

    fn open(&self, options: &DeviceOptions) -> Result<Arc<dyn Driver>> {
        Ok(Arc::new(AneDriver(engine::open(options)?)))
    }

    fn kernels(&self) -> Vec<&'static dyn Kernel> {
        LOWERINGS.iter().map(|lowering| lowering as &dyn Kernel).collect()
    }
}

struct AneDriver(Arc<dyn Engine>);

struct HostBuffer {
    bytes: RwLock<Vec<u8>>,
    usage: Usage,
}

impl Buffer for HostBuffer {
    unsafe fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.bytes.write()[offset..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    unsafe fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(&self.bytes.read()[offset..][..bytes.len()]);
        Ok(())
    }
}

/// A tensor in a buffer.
#[derive(Clone)]
struct BoundTensor {
    memory: Arc<HostBuffer>,
    offset: usize,
    ty: TensorType,
}

impl BoundTensor {
    fn new(binding: &Binding, ty: &TensorType) -> Result<Self> {
        Ok(Self { memory: binding.buffer()?, offset: binding.offset(), ty: ty.clone() })
    }

    /// Identifies the buffer.
    fn key(&self) -> usize {
        Arc::as_ptr(&self.memory).addr()
    }

    fn get(&self) -> Result<Tensor> {
        // SAFETY: the range is a binding's, and the memory has a lock of its own.
        Tensor::filled_by(self.ty.clone(), |bytes| unsafe { self.memory.read(self.offset, bytes) })
    }

    fn set(&self, array: &Array) -> Result<()> {
        let tensor = Tensor::new(self.ty.shape(), &array.halves().to_f32_vec())?
            .to_dtype(self.ty.dtype())?;
        // SAFETY: as above.
        unsafe { self.memory.write(self.offset, tensor.bytes()) }
    }
}

impl Driver for AneDriver {
    fn info(&self) -> DeviceInfo {
        self.0.info()
    }

    fn allocate(&self, bytes: usize, usage: Usage) -> Result<Arc<dyn Buffer>> {
        let zeros = bytemuck::allocation::try_zeroed_vec(bytes)
            .map_err(|()| Error::out_of_memory(bytes))?;
        Ok(Arc::new(HostBuffer { bytes: RwLock::new(zeros), usage }))
    }

    fn link(&self, launches: Vec<Launch>) -> Result<Box<dyn Executable>> {
        let is_input = |binding: &Binding| {
            binding
                .buffer::<HostBuffer>()
                .is_ok_and(|memory| matches!(memory.usage, Usage::Input | Usage::State))
        };
        // A program needs an input, so if the graph has none, its constants become inputs.
        let embeds_constants = launches.iter().flat_map(|launch| &launch.inputs).any(is_input);

        let mut lowerer = Lowerer::default();
        let mut sources = Vec::new();
        let mut values = BTreeMap::new();
        let mut written = Vec::<BoundTensor>::new();
        for launch in &launches {
            let mut inputs = Vec::new();
            for (binding, ty) in launch.inputs.iter().zip(launch.call.inputs()) {
                let tensor = BoundTensor::new(binding, ty)?;
                let is_weight = embeds_constants
                    && tensor.memory.usage == Usage::Constant
                    && ty.dtype() != DType::I32;
                inputs.push(match values.get(&tensor.key()) {
                    Some(value) => LoweredValue::clone(value),
                    None if is_weight => LoweredValue::constant(&Constant::from(tensor.get()?)),
                    None => {
                        sources.push(tensor.clone());
                        values
                            .entry(tensor.key())
                            .or_insert(LoweredValue::host(sources.len() - 1, ty.shape()))
                            .clone()
                    }
                });
            }
            let tensor = BoundTensor::new(&launch.outputs[0], &launch.call.outputs()[0])?;
            values.insert(
                tensor.key(),
                OpLowering::of(&launch.call)?.apply(&mut lowerer, &launch.call, &inputs)?,
            );
            written.retain(|earlier| earlier.key() != tensor.key());
            if tensor.memory.usage != Usage::Intermediate {
                written.push(tensor);
            }
        }

        let mut step = PackageExecutable { session: None, inputs: Vec::new(), outputs: Vec::new() };
        for tensor in written {
            let name = format!("result_{}", step.outputs.len());
            let var = lowerer.row_major(&values[&tensor.key()])?;
            lowerer.mil.output(&name, &var);
            step.outputs.push(PackageOutput {
                target: tensor,
                array: Array::new(&name, &var.shape, false)?,
            });
        }
        let package = lowerer.mil.finish();
        for HostInput { source, kind, var } in lowerer.host_inputs {
            if package.takes(&var.name) {
                let array =
                    Array::new(&var.name, &var.shape, matches!(kind, HostInputKind::Rows(_)))?;
                step.inputs.push(PackageInput { source: sources[source].clone(), kind, array });
            }
        }
        if !step.outputs.is_empty() {
            let folder = isobit_formats::Temporary::folder()?;
            let path = folder.path().join("step.mlpackage");
            package.write(&path)?;
            step.session = Some(self.0.load(&path, false)?.session()?);
        }
        Ok(Box::new(step))
    }
}

struct PackageExecutable {
    /// `None` if nothing is computed.
    session: Option<Box<dyn Session>>,
    inputs: Vec<PackageInput>,
    outputs: Vec<PackageOutput>,
}

struct PackageInput {
    source: BoundTensor,
    kind: HostInputKind,
    array: Array,
}

struct PackageOutput {
    target: BoundTensor,
    array: Array,
}

impl Executable for PackageExecutable {
    /// Core ML does not time single operations, so launches get no times.
    unsafe fn run(&mut self, _: &mut RunContext<'_>) -> Result<()> {
        let Some(session) = &mut self.session else { return Ok(()) };
        for input in &mut self.inputs {
            input.kind.fill(&input.source.get()?, &mut input.array)?;
        }
        let inputs: Vec<_> = self.inputs.iter().map(|input| &input.array).collect();
        let mut outputs: Vec<_> = self.outputs.iter_mut().map(|output| &mut output.array).collect();
        session.predict(&inputs, &mut outputs)?;
        for output in &self.outputs {
            output.target.set(&output.array)?;
        }
        Ok(())
    }
}
