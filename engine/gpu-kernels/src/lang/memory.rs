//! Tensors in device memory, and a group's shared memory.

use std::marker::PhantomData;

use isobit_core::DType;

use super::recorder::{Recorder, Span};
use super::{U32, Word, param, with};
use crate::Operand;
use crate::float::F32;
use crate::ir::{Kind, Memory, Place, Statement, Value};

fn memory(recorder: &mut Recorder, place: Place) -> &mut Memory {
    match place {
        Place::Buffer(i) => &mut recorder.shader.buffers[i],
        Place::Shared(i) => &mut recorder.shader.shared[i],
    }
}

fn load<const N: usize>(from: Place, index: U32) -> [U32; N] {
    with(|r| {
        memory(r, from).has_quads |= N == 4;
        let to = [(); N].map(|()| r.register(Kind::Word, Span::ANY));
        r.push(Statement::Load { to: to.into(), from, index: index.0 });
        to.map(|register| U32(Value::Register(register)))
    })
}

fn store(to: Place, index: U32, value: U32) {
    with(|r| {
        memory(r, to).written = true;
        r.push(Statement::Store { to, index: index.0, value: value.0 });
    });
}

/// The elements of an operand, or of a part of the scratch memory.
///
/// Buffers hold words, since not every device can address less. Narrow elements share them.
#[derive(Clone, Copy)]
pub(crate) struct Array {
    pub(crate) operand: Operand,
    /// The first word, a multiple of 4. Only scratch has one that is not 0.
    pub(crate) start: usize,
    pub(crate) dtype: DType,
    pub(crate) len: usize,
}

impl Array {
    pub(crate) fn per_word(self) -> u32 {
        4 / self.dtype.size() as u32
    }

    fn locate(self, index: U32, words: usize) -> (Place, U32) {
        let place = Place::Buffer(with(|r| r.buffer(self.operand)));
        let in_scratch = self.operand == Operand::Scratch;
        (place, if in_scratch { index + param(self.start / words) } else { index })
    }

    pub(crate) fn word(self, index: U32) -> U32 {
        let (place, index) = self.locate(index, 1);
        load::<1>(place, index)[0]
    }

    /// Words `4 * index` and the next three, in one access.
    pub(crate) fn quad(self, index: U32) -> [U32; 4] {
        let (place, index) = self.locate(index, 4);
        load(place, index)
    }

    pub(crate) fn set_word(self, index: U32, value: impl Word) {
        let (place, index) = self.locate(index, 1);
        store(place, index, value.bits());
    }

    /// An element's bits, with zeros above them.
    pub(crate) fn element(self, index: U32) -> U32 {
        if self.per_word() == 1 {
            return self.word(index);
        }
        let ((word, place), bits) = (index.div_rem(self.per_word()), 32 / self.per_word());
        (self.word(word) >> (place * bits)) & ((1 << bits) - 1)
    }

    /// A float element, widened.
    pub(crate) fn float(self, index: U32) -> F32 {
        F32::widen(self.dtype, self.element(index))
    }
}

/// An array that a group's threads share.
#[derive(Clone, Copy)]
pub(crate) struct Shared<T>(Place, PhantomData<T>);

impl<T: Word> Shared<T> {
    pub(crate) fn new(words: u32) -> Self {
        with(|r| {
            r.shader.shared.push(Memory { words, ..Memory::default() });
            Self(Place::Shared(r.shader.shared.len() - 1), PhantomData)
        })
    }

    pub(crate) fn get(self, index: impl Into<U32>) -> T {
        T::from_bits(load::<1>(self.0, index.into())[0])
    }

    /// Element `4 * index` and the next three, in one access.
    pub(crate) fn quad(self, index: U32) -> [T; 4] {
        load(self.0, index).map(T::from_bits)
    }

    pub(crate) fn set(self, index: impl Into<U32>, value: T) {
        store(self.0, index.into(), value.bits());
    }
}
