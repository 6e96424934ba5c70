//! Running a model on a device, at any input shapes.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use isobit_core::float::with_standard_mode;
use isobit_core::{Error, Result, Tensor, TensorType};
use isobit_runtime::{CompileOptions, Device, Instance, Program};
use parking_lot::Mutex;

use crate::OnnxModel;
use crate::translate::{Translation, translate};

/// The most bytes of working memory that are kept for programs other than the latest.
const MAX_IDLE_BYTES: usize = 64 << 20;

/// How a [`Session`] compiles a model.
#[derive(Clone, Debug)]
pub struct SessionOptions {
    compile: CompileOptions,
    max_programs: usize,
}

impl Default for SessionOptions {
    fn default() -> Self {
        Self { compile: CompileOptions::new(), max_programs: 32 }
    }
}

impl SessionOptions {
    /// The defaults: exact kernels, and up to 32 programs.
    pub fn new() -> Self {
        Self::default()
    }

    /// The compiler's options.
    #[must_use]
    pub fn compile(self, compile: CompileOptions) -> Self {
        Self { compile, ..self }
    }

    /// The most programs to keep, one for each set of input shapes. The latest is always kept.
    #[must_use]
    pub fn max_programs(self, max_programs: usize) -> Self {
        Self { max_programs, ..self }
    }
}

/// A model on a device. It compiles a program for each new set of input shapes, and all of them share one copy of the
/// weights. Threads can run it at the same time.
pub struct Session {
    model: OnnxModel,
    device: Device,
    options: SessionOptions,
    /// The least recently used comes first.
    cache: Mutex<Vec<Arc<Compiled>>>,
}

/// A program, and the inputs that it is right for.
struct Compiled {
    program: Program,
    types: Vec<(String, TensorType)>,
    /// The inputs whose values decided a shape, by their place in `types`.
    bound: Vec<(usize, Tensor)>,
    /// The node of each flag in the program's last output, which it has only if there are any.
    overflow_labels: Vec<String>,
    /// An instance that no thread is using.
    idle: Mutex<Option<Instance>>,
}

impl Compiled {
    fn fits(&self, inputs: &[(String, Tensor)]) -> bool {
        let types = inputs.iter().map(|(name, tensor)| (name, tensor.ty()));
        types.eq(self.types.iter().map(|(name, ty)| (name, ty)))
            && self.bound.iter().all(|(input, value)| inputs[*input].1 == *value)
    }

    fn run(&self, inputs: &[(String, Tensor)]) -> Result<Vec<Tensor>> {
        let idle = self.idle.lock().take();
        let mut instance = idle.map_or_else(|| self.program.instance(), Ok)?;
        let set = inputs.iter().try_for_each(|(name, tensor)| instance.set(name, tensor));
        let outputs = set.and_then(|()| instance.step()).and_then(|()| instance.outputs());
        *self.idle.lock() = Some(instance);
        let mut outputs = outputs?;

        if let Some(flags) = outputs.pop_if(|_| !self.overflow_labels.is_empty())
            && let Some(node) = flags.values::<i32>()?.iter().position(|&flag| flag != 0)
        {
            let error =
                Error::unsupported("an integer result does not fit in 32 bits, which is the limit");
            return Err(error.about(&self.overflow_labels[node]));
        }
        Ok(outputs)
    }
}

impl Session {
    /// [Opens](OnnxModel::open) a model's file, with the default options.
    pub fn load(path: impl AsRef<Path>, device: &Device) -> Result<Self> {
        Ok(Self::new(&OnnxModel::open(path)?, device, &SessionOptions::new()))
    }

    /// A session that has compiled nothing yet.
    pub fn new(model: &OnnxModel, device: &Device, options: &SessionOptions) -> Self {
        Self {
            model: model.clone(),
            device: device.clone(),
            options: options.clone(),
            cache: Mutex::default(),
        }
    }

    /// The model, which describes the inputs and the outputs.
    pub fn model(&self) -> &OnnxModel {
        &self.model
    }

    /// The device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Computes the outputs, in the [model's order](OnnxModel::outputs). Integers of every width are given and returned
    /// as i32.
    pub fn run(&self, inputs: &[(&str, &Tensor)]) -> Result<Vec<Tensor>> {
        let inputs = self.model.check_inputs(inputs)?;
        self.compiled(&inputs)?.run(&inputs).map_err(|error| self.with_hint(error, &inputs))
    }

    /// The program that [`Self::run`] uses for these inputs. Asking for it compiles it ahead of time.
    pub fn program(&self, inputs: &[(&str, &Tensor)]) -> Result<Program> {
        Ok(self.compiled(&self.model.check_inputs(inputs)?)?.program.clone())
    }

    fn compiled(&self, inputs: &[(String, Tensor)]) -> Result<Arc<Compiled>> {
        let known = self.cache.lock().iter().rev().find(|compiled| compiled.fits(inputs)).cloned();
        // Compiling holds no lock, so that a new shape does not stall the threads that have known ones.
        let compiled = match known {
            Some(compiled) => compiled,
            None => Arc::new(self.compile(inputs).map_err(|error| self.with_hint(error, inputs))?),
        };

        // Programs are dropped only now, since the new one shares its weights with them.
        let mut cache = self.cache.lock();
        cache.retain(|other| !other.fits(inputs));
        let excess = cache.len().saturating_sub(self.options.max_programs.saturating_sub(1));
        cache.drain(..excess);
        let mut idle_bytes = 0;
        for other in cache.iter().rev() {
            idle_bytes += other.program.plan().arena_bytes();
            if idle_bytes > MAX_IDLE_BYTES {
                *other.idle.lock() = None;
            }
        }
        cache.push(compiled.clone());
        Ok(compiled)
    }

    fn with_hint(&self, error: Error, inputs: &[(String, Tensor)]) -> Error {
        match crate::inputs::mismatched_axes(self.model.inputs(), inputs) {
            Some(hint) => error.with_remedy(&hint),
            None => error,
        }
    }

    fn compile(&self, inputs: &[(String, Tensor)]) -> Result<Compiled> {
        let Translation { graph, bound_inputs, overflow_labels } =
            with_standard_mode(|| translate(&self.model, inputs, Some(&self.device)))?;
        Ok(Compiled {
            program: self.device.compile_with(&graph, &self.options.compile)?,
            types: inputs
                .iter()
                .map(|(name, tensor)| (name.clone(), tensor.ty().clone()))
                .collect(),
            bound: bound_inputs.into_iter().map(|input| (input, inputs[input].1.clone())).collect(),
            overflow_labels,
            idle: Mutex::default(),
        })
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Session({} programs on {})", self.cache.lock().len(), self.device)
    }
}
