//! Loads and stores: tensors in global memory, and arrays in a workgroup's shared memory.

use std::marker::PhantomData;

use isobit_core::DType;

use super::recorder::{Bounds, Recorder};
use super::{U32, Word, with_recorder};
use crate::LaunchBuffer;
use crate::float::F32;
use crate::ir::{ArrayId, ArrayUsage, RegisterType, Scalar, Statement};

/// A tensor in global memory: an input, an output, or a part of the scratch memory.
///
/// Every access is to whole 32-bit words, since not every device can address anything smaller. A word holds two f16 or
/// bf16 elements, or four bools.
#[derive(Clone, Copy)]
pub(crate) struct GlobalArray {
    pub(crate) buffer: LaunchBuffer,
    /// Where the array starts in its buffer: a multiple of 4 in the scratch memory, and otherwise 0.
    pub(crate) first_word: usize,
    /// Which of the scratch memory's arrays this is, in the order in which they were reserved.
    pub(crate) number: usize,
    pub(crate) dtype: DType,
    /// The number of elements.
    pub(crate) len: usize,
}

impl GlobalArray {
    pub(crate) fn elements_per_word(self) -> u32 {
        4 / self.dtype.size() as u32
    }

    /// Binds the buffer, and turns an index in this array into one in the buffer. Both count units of `unit_words`.
    fn address(self, index: U32, unit_words: usize) -> (ArrayId, U32) {
        let array = with_recorder(|r| r.bind(self.buffer));
        if self.buffer == LaunchBuffer::Scratch {
            let first_word = U32(with_recorder(|r| r.scratch_start(self.number, self.first_word)));
            (array, index + (first_word >> unit_words.ilog2()))
        } else {
            (array, index)
        }
    }

    /// Loads the word at `index`.
    pub(crate) fn load(self, index: U32) -> U32 {
        let (array, index) = self.address(index, 1);
        let [word] = load(array, index, 0);
        word
    }

    /// Loads the four words from `4 * index` as one 128-bit vector.
    pub(crate) fn load_vec4(self, index: U32) -> [U32; 4] {
        let (array, index) = self.address(index, 4);
        load(array, index, 0)
    }

    /// Loads the vectors at constant offsets from `index`, which then need only one address. Gives all their words.
    pub(crate) fn load_vectors(
        self,
        index: U32,
        offsets: impl IntoIterator<Item = u32>,
    ) -> Vec<U32> {
        let (array, index) = self.address(index, 4);
        offsets.into_iter().flat_map(|offset| load::<4>(array, index, offset)).collect()
    }

    /// Loads the bits of the element at `index`, zero-extended to a word.
    pub(crate) fn load_element(self, index: U32) -> U32 {
        let per_word = self.elements_per_word();
        if per_word == 1 {
            return self.load(index);
        }
        let element_bits = 32 / per_word;
        let (word, position) = index.div_rem(per_word);
        (self.load(word) >> (position * element_bits)) & ((1 << element_bits) - 1)
    }

    /// Loads the float element at `index`, widened to f32.
    pub(crate) fn load_f32(self, index: U32) -> F32 {
        F32::widen(self.dtype, self.load_element(index))
    }

    /// Stores the word at `index`.
    pub(crate) fn store(self, index: U32, value: impl Word) {
        let (array, index) = self.address(index, 1);
        store(array, index, &[value]);
    }

    /// Stores the four words from `4 * index` as one 128-bit vector.
    pub(crate) fn store_vec4(self, index: U32, values: [impl Word; 4]) {
        let (array, index) = self.address(index, 4);
        store(array, index, &values);
    }
}

/// An array of 32-bit values in shared memory.
#[derive(Clone, Copy)]
pub(crate) struct SharedArray<T> {
    array: ArrayId,
    element: PhantomData<T>,
}

impl<T: Word> SharedArray<T> {
    /// Declares an uninitialised array. Every call takes more shared memory, since arrays never overlap.
    pub(crate) fn new(len: u32) -> Self {
        with_recorder(|r| {
            let array = ArrayId::Shared(r.shader.shared.len());
            r.shader.shared.push(ArrayUsage { words: len, ..ArrayUsage::default() });
            Self { array, element: PhantomData }
        })
    }

    pub(crate) fn load(self, index: impl Into<U32>) -> T {
        let [word] = load(self.array, index.into(), 0);
        T::from_bits(word)
    }

    /// Loads the four elements from `4 * index` as one 128-bit vector.
    pub(crate) fn load_vec4(self, index: U32) -> [T; 4] {
        load(self.array, index, 0).map(T::from_bits)
    }

    pub(crate) fn store(self, index: impl Into<U32>, value: T) {
        store(self.array, index.into(), &[value]);
    }

    /// Stores the four elements from `4 * index` as one 128-bit vector. WGSL loads vectors only from an array that has no
    /// other kind of store.
    pub(crate) fn store_vec4(self, index: U32, values: [T; 4]) {
        store(self.array, index, &values);
    }
}

fn usage(recorder: &mut Recorder, array: ArrayId) -> &mut ArrayUsage {
    match array {
        ArrayId::Buffer(i) => &mut recorder.shader.buffers[i],
        ArrayId::Shared(i) => &mut recorder.shader.shared[i],
    }
}

fn load<const N: usize>(from: ArrayId, index: U32, offset: u32) -> [U32; N] {
    with_recorder(|r| {
        usage(r, from).has_vectors |= N == 4;
        let to: [u32; N] = std::array::from_fn(|_| r.new_register(RegisterType::Word, Bounds::ANY));
        r.push(Statement::Load { to: to.into(), from, index: index.0, offset });
        to.map(|register| U32(Scalar::Register(register)))
    })
}

fn store(to: ArrayId, index: U32, values: &[impl Word]) {
    with_recorder(|r| {
        let usage = usage(r, to);
        usage.written = true;
        usage.has_word_stores |= values.len() == 1;
        usage.has_vectors |= values.len() == 4;
        let values = values.iter().map(|value| value.bits().0).collect();
        r.push(Statement::Store { to, index: index.0, values });
    });
}
