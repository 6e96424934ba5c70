//! Any graph of lowered ops as one package. Its buffers are the host's, and are copied in and out at each step.

use std::collections::BTreeMap;
use std::sync::Arc;

use half::slice::HalfFloatSliceExt;
use isobit_core::{
    Backend, Binding, Buffer, Constant, DType, DeviceInfo, DeviceOptions, Driver, Error,
    Executable, Kernel, Launch, Result, RunContext, Tensor, TensorType, Usage, register_backend,
};
use parking_lot::RwLock;

use crate::engine::{self, Array, Engine, Session};
use crate::lower::{Feed, Lowerer, Operand, RULES, Rule};

struct Ane;

register_backend!(Ane);

impl Backend for Ane {
    fn name(&self) -> &str {
        crate::NAME
    }

    fn open(&self, options: &DeviceOptions) -> Result<Arc<dyn Driver>> {
        Ok(Arc::new(Opened(engine::open(options)?)))
    }

    fn kernels(&self) -> Vec<&'static dyn Kernel> {
        RULES.iter().map(|rule| rule as &dyn Kernel).collect()
    }
}

struct Opened(Arc<dyn Engine>);

struct Memory {
    bytes: RwLock<Vec<u8>>,
    usage: Usage,
}

impl Buffer for Memory {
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
struct Place {
    memory: Arc<Memory>,
    offset: usize,
    ty: TensorType,
}

impl Place {
    fn new(binding: &Binding, ty: &TensorType) -> Result<Self> {
        Ok(Self { memory: binding.buffer()?, offset: binding.offset(), ty: ty.clone() })
    }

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

impl Driver for Opened {
    fn info(&self) -> DeviceInfo {
        self.0.info()
    }

    fn allocate(&self, bytes: usize, usage: Usage) -> Result<Arc<dyn Buffer>> {
        let zeros = bytemuck::allocation::try_zeroed_vec(bytes)
            .map_err(|()| Error::out_of_memory(bytes))?;
        Ok(Arc::new(Memory { bytes: RwLock::new(zeros), usage }))
    }

    fn link(&self, launches: Vec<Launch>) -> Result<Box<dyn Executable>> {
        let is_input = |binding: &Binding| {
            binding
                .buffer::<Memory>()
                .is_ok_and(|memory| matches!(memory.usage, Usage::Input | Usage::State))
        };
        // A program needs an input, so if there is none the constants stand in.
        let keeps_constants = launches.iter().flat_map(|launch| &launch.inputs).any(is_input);

        let (mut lowerer, mut sources, mut held, mut written) =
            (Lowerer::default(), Vec::new(), BTreeMap::new(), Vec::<Place>::new());
        for launch in &launches {
            let mut inputs = Vec::new();
            for (binding, ty) in launch.inputs.iter().zip(launch.call.inputs()) {
                let place = Place::new(binding, ty)?;
                let is_weight = keeps_constants
                    && place.memory.usage == Usage::Constant
                    && ty.dtype() != DType::I32;
                inputs.push(match held.get(&place.key()) {
                    Some(operand) => Operand::clone(operand),
                    None if is_weight => Operand::constant(&Constant::from(place.get()?)),
                    None => {
                        sources.push(place.clone());
                        held.entry(place.key())
                            .or_insert(Operand::host(sources.len() - 1, ty.shape()))
                            .clone()
                    }
                });
            }
            let place = Place::new(&launch.outputs[0], &launch.call.outputs()[0])?;
            held.insert(
                place.key(),
                Rule::of(&launch.call)?.apply(&mut lowerer, &launch.call, &inputs)?,
            );
            written.retain(|earlier| earlier.key() != place.key());
            written.extend(Some(place).filter(|place| place.memory.usage != Usage::Intermediate));
        }

        let mut step = Step { session: None, inputs: Vec::new(), outputs: Vec::new() };
        for place in written {
            let (name, var) =
                (format!("result_{}", step.outputs.len()), lowerer.plain(&held[&place.key()])?);
            lowerer.mil.output(&name, &var);
            step.outputs.push((place, Array::new(&name, &var.shape, false)?));
        }
        let package = lowerer.mil.finish();
        for (source, feed, var) in
            lowerer.feeds.into_iter().filter(|(.., var)| package.takes(&var.name))
        {
            step.inputs.push((
                sources[source].clone(),
                feed,
                Array::new(&var.name, &var.shape, matches!(feed, Feed::Rows(_)))?,
            ));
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

struct Step {
    /// There is none if nothing is computed.
    session: Option<Box<dyn Session>>,
    inputs: Vec<(Place, Feed, Array)>,
    outputs: Vec<(Place, Array)>,
}

impl Executable for Step {
    /// Core ML does not time single operations, so launches get no times.
    unsafe fn run(&mut self, _: &mut RunContext<'_>) -> Result<()> {
        let Some(session) = &mut self.session else { return Ok(()) };
        self.inputs
            .iter_mut()
            .try_for_each(|(place, feed, array)| feed.fill(&place.get()?, array))?;
        let inputs: Vec<_> = self.inputs.iter().map(|(.., array)| array).collect();
        session.predict(
            &inputs,
            &mut self.outputs.iter_mut().map(|(_, array)| array).collect::<Vec<_>>(),
        )?;
        self.outputs.iter().try_for_each(|(place, array)| place.set(array))
    }
}
