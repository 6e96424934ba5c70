//! The reference device. It uses no raw pointers, so a fault here is a panic, not a wrong number.

use std::sync::Arc;

use bytemuck::Pod;
use isobit_core::{
    Backend, Binding, Buffer, Call, DType, DeviceInfo, DeviceOptions, Driver, Error, Executable,
    Hardware, Kernel, Launch, Lowering, Result, RunContext, Site, Storage, Usage, float,
    register_backend,
};
use parking_lot::RwLock;

const NAME: &str = "reference";

/// The kernel of the op with this name.
#[derive(Clone, Copy)]
pub(crate) struct Primitive(
    pub(crate) &'static str,
    pub(crate) fn(&mut Operands<'_>) -> Result<()>,
);

impl Kernel for Primitive {
    fn name(&self) -> &str {
        self.0
    }

    fn backend(&self) -> &str {
        NAME
    }

    fn op(&self) -> &str {
        self.0
    }

    fn priority(&self) -> i32 {
        0
    }

    fn is_built_in(&self) -> bool {
        true
    }

    fn lower(&self, _: &Site<'_>) -> Result<Lowering> {
        Ok(Lowering::new(*self))
    }
}

/// A call and its memory.
pub(crate) struct Operands<'a> {
    pub(crate) call: &'a Call,
    inputs: Vec<&'a [u8]>,
    outputs: Vec<&'a mut [u8]>,
}

impl<'a> Operands<'a> {
    pub(crate) fn input<T: Pod>(&self, index: usize) -> &'a [T] {
        bytemuck::cast_slice(self.inputs[index])
    }

    pub(crate) fn output<T: Pod>(&mut self, index: usize) -> &mut [T] {
        bytemuck::cast_slice_mut(self.outputs[index])
    }

    /// Sets each element of the first output from its index.
    #[inline(always)]
    pub(crate) fn fill<T: Pod>(&mut self, mut element: impl FnMut(usize) -> T) -> Result<()> {
        self.output(0).iter_mut().enumerate().for_each(|(index, out)| *out = element(index));
        Ok(())
    }

    pub(crate) fn dtype(&self, index: usize) -> DType {
        self.call.inputs()[index].dtype()
    }

    /// Reads the elements of a float input as f32, by rule 2 (storage types).
    pub(crate) fn widened(&self, index: usize) -> impl Fn(usize) -> f32 + use<'a> {
        let dtype = self.dtype(index);
        let bytes = self.inputs[index];
        move |i| match dtype.storage() {
            Storage::F32 => f32::from_le_bytes(bytes.as_chunks().0[i]),
            Storage::F16 => float::widen_f16(u16::from_le_bytes(bytes.as_chunks().0[i])),
            Storage::BF16 => float::widen_bf16(u16::from_le_bytes(bytes.as_chunks().0[i])),
            Storage::Block(format) => format.element_of_tensor(bytes, i),
            Storage::I32 | Storage::Bool => unreachable!("{dtype} is not a float type"),
        }
    }
}

struct Reference;

register_backend!(Reference);

impl Backend for Reference {
    fn name(&self) -> &str {
        NAME
    }

    fn open(&self, options: &DeviceOptions) -> Result<Arc<dyn Driver>> {
        options.expect_only(&[])?;
        Ok(Arc::new(Reference))
    }
}

impl Driver for Reference {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new("plain loops, 1 thread").on(Hardware::cpu(1))
    }

    fn allocate(&self, bytes: usize, _: Usage) -> Result<Arc<dyn Buffer>> {
        let words = bytemuck::allocation::try_zeroed_vec(bytes.div_ceil(4));
        Ok(Arc::new(Memory(RwLock::new(words.map_err(|()| Error::out_of_memory(bytes))?))))
    }

    fn link(&self, launches: Vec<Launch>) -> Result<Box<dyn Executable>> {
        Ok(Box::new(ReferenceExecutable(launches)))
    }
}

struct Memory(RwLock<Vec<u32>>);

impl Memory {
    fn shared(&self) -> parking_lot::RwLockReadGuard<'_, Vec<u32>> {
        self.0.read()
    }

    fn exclusive(&self) -> parking_lot::RwLockWriteGuard<'_, Vec<u32>> {
        self.0.write()
    }
}

impl Buffer for Memory {
    unsafe fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        bytemuck::cast_slice_mut(&mut self.exclusive())[offset..][..bytes.len()]
            .copy_from_slice(bytes);
        Ok(())
    }

    unsafe fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(&bytemuck::cast_slice(&self.shared())[offset..][..bytes.len()]);
        Ok(())
    }
}

struct ReferenceExecutable(Vec<Launch>);

impl Executable for ReferenceExecutable {
    unsafe fn run(&mut self, context: &mut RunContext<'_>) -> Result<()> {
        self.0
            .iter()
            .enumerate()
            .try_for_each(|(index, launch)| context.time(index, || run(launch)))
    }
}

fn run(launch: &Launch) -> Result<()> {
    let memories = |bindings: &[Binding]| {
        bindings.iter().map(Binding::buffer::<Memory>).collect::<Result<Vec<_>>>()
    };
    // An input that is changed in place is reached through the output, and is empty here.
    let skipped = launch.call.op().in_place();
    let (inputs, outputs) = (memories(&launch.inputs[skipped..])?, memories(&launch.outputs)?);
    let inputs: Vec<_> = inputs.iter().map(|memory| memory.shared()).collect();
    let mut outputs: Vec<_> = outputs.iter().map(|memory| memory.exclusive()).collect();

    let range = |binding: &Binding| binding.offset()..binding.offset() + binding.byte_len();
    let inputs = inputs
        .iter()
        .zip(&launch.inputs[skipped..])
        .map(|(words, at)| &bytemuck::cast_slice(words)[range(at)]);
    let outputs = outputs
        .iter_mut()
        .zip(&launch.outputs)
        .map(|(words, at)| &mut bytemuck::cast_slice_mut(words)[range(at)]);
    let inputs = std::iter::repeat_n(&[][..], skipped).chain(inputs).collect();
    launch.lowering.payload::<Primitive>()?.1(&mut Operands {
        call: &launch.call,
        inputs,
        outputs: outputs.collect(),
    })
}
