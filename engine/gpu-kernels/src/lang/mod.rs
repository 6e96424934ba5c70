//! The embedded language that kernels are written in: Rust code that records a shader as it runs.
//!
//! Rust's own types and control flow act while the shader is recorded, and this module's act on the device:
//!
//! | While recording | On the device |
//! |---|---|
//! | `u32`, `usize`, `bool`: constants that specialise the shader | [`U32`], [`Bool`], `F32`: registers |
//! | `if`: only the branch that is taken is recorded | [`if_then`] |
//! | `for`: the loop is unrolled | [`for_range`], [`fold_range`] |
//! | `let mut` | [`Var`] |
//!
//! A `u32` that is mixed with a [`U32`] becomes an immediate in the shader's text. Sizes go through [`param`] instead,
//! so that one compiled shader serves every shape.
//!
//! Each operation is appended to the shader when Rust evaluates it. There is constant folding, but no elimination of
//! common subexpressions or dead code, which is left to the driver's compiler. So reordering or hoisting expressions
//! in a kernel changes the shader's text. The recorder is thread-local, so values can be `Copy` and have operators.

mod divisor;
mod memory;
mod recorder;
mod value;

pub(crate) use divisor::Divisor;
pub(crate) use memory::{GlobalArray, SharedArray};
use recorder::{Bounds, Work};
pub(crate) use recorder::{record_dispatch, record_routine, with_recorder};
pub(crate) use value::{Bool, I32, U32, Var, Word};

use crate::Target;
use crate::ir::{Opcode, RegisterType, Scalar, Statement};

/// The thread's index in its workgroup.
pub(crate) fn thread_id() -> U32 {
    U32(Scalar::ThreadId)
}

/// The workgroup's index in the grid.
pub(crate) fn workgroup_id() -> U32 {
    U32(Scalar::WorkgroupId) + U32(Scalar::Param(0))
}

/// The threads in a workgroup of the shader that is being recorded.
pub(crate) fn workgroup_size() -> u32 {
    with_recorder(|r| r.shader.workgroup_size)
}

/// The device that the shader is being recorded for.
pub(crate) fn target() -> Target {
    with_recorder(|r| r.target)
}

/// Adds a parameter (a uniform) to the dispatch, so that `value` is no part of the shader's text.
pub(crate) fn param(value: usize) -> U32 {
    U32(with_recorder(|r| r.add_param(value)))
}

/// A lookup table among the parameters of the dispatch.
#[derive(Clone, Copy)]
pub(crate) struct ParamTable {
    start: U32,
}

impl ParamTable {
    pub(crate) fn new(values: &[usize]) -> Self {
        Self { start: U32(with_recorder(|r| r.add_table(values))) }
    }

    pub(crate) fn load(self, index: U32) -> U32 {
        U32::emit(Opcode::LoadParam, &[(self.start + index).0])
    }
}

/// A workgroup barrier, CUDA's `__syncthreads`. Every thread of the workgroup must reach it.
pub(crate) fn barrier() {
    with_recorder(|r| r.push(Statement::Barrier));
}

/// `value` as lane `lane ^ mask` of this warp has it. Every lane must take part.
pub(crate) fn shuffle_xor<T: Word>(value: T, mask: U32) -> T {
    T::from_bits(U32::emit(Opcode::ShuffleXor, &[value.bits().0, mask.0]))
}

/// A warp's tile of 16 × 8 sums of products of signed bytes, each plus `addend`. Every lane must take part.
///
/// The operands are PTX's fragments. Lane `4 * g + t` has word `t` of each 16 bytes along K: in `a`, that of row `g` and
/// then of row `g + 8`, and in `b`, that of column `g`. It gets columns `2 * t` and `2 * t + 1` of those two rows.
pub(crate) fn matrix_product(a: &[U32], b: &[U32], addend: U32) -> [U32; 4] {
    let [a, b] = [a, b].map(|fragment| fragment.iter().map(|word| word.0).collect());
    with_recorder(|r| {
        let to = std::array::from_fn(|_| r.new_register(RegisterType::Word, Bounds::ANY));
        r.push(Statement::MatrixProduct { to, a, b, addend: addend.0 });
        to.map(|register| U32(Scalar::Register(register)))
    })
}

/// Records `if (condition) { body }`.
pub(crate) fn if_then(condition: Bool, body: impl FnOnce()) {
    branch(condition, false, body);
}

/// [`if_then`] for a fallback, which the estimate of a thread's instructions leaves out.
pub(crate) fn if_rarely(condition: Bool, body: impl FnOnce()) {
    branch(condition, true, body);
}

fn branch(condition: Bool, is_rare: bool, body: impl FnOnce()) {
    match condition.0 {
        Scalar::Bool(true) => body(),
        Scalar::Bool(false) => {}
        condition => {
            with_recorder(|r| r.begin_block());
            body();
            with_recorder(|r| {
                let (body, work) = r.end_block();
                r.add_work(if is_rare { Work { instructions: 0, ..work } } else { work }, 1);
                r.push(Statement::If { condition, body });
            });
        }
    }
}

/// The words that `load` gives where `condition` holds, and zeros elsewhere, where it does not run.
pub(crate) fn load_or_zeros(
    condition: Bool,
    len: usize,
    load: impl FnOnce() -> Vec<U32>,
) -> Vec<U32> {
    let registers: Vec<_> = (0..len).map(|_| Var::new(U32::ZERO)).collect();
    if_then(condition, || {
        for (register, word) in registers.iter().zip(load()) {
            register.set(word);
        }
    });
    registers.into_iter().map(Var::get).collect()
}

/// Records `for (i = start; i < end; i += step) { body(i) }`.
///
/// The recorder bounds the trip count by interval analysis, to refuse a shader that could reach
/// [`Target::loop_cap`]. So `end` must derive from parameters and constants alone, or be a minimum with a value that
/// does. That is the reason for some of the kernels' calls of `min` that look redundant.
pub(crate) fn for_range(
    start: impl Into<U32>,
    end: impl Into<U32>,
    step: impl Into<U32>,
    body: impl FnOnce(U32),
) {
    let start = start.into().0;
    let end = end.into().0;
    let step = step.into().0;
    let max_end = with_recorder(|r| r.bounds(end).max);
    let min_step = with_recorder(|r| r.bounds(step).min.max(1));
    // A software driver that runs threads as SIMD lanes passes through the body once more, with every lane masked off.
    let max_trips = u64::from(max_end.div_ceil(min_step)) + 1;

    let counter = with_recorder(|r| r.new_register(RegisterType::Word, Bounds::up_to(max_end)));
    with_recorder(|r| r.begin_block());
    body(U32(Scalar::Register(counter)));
    with_recorder(|r| {
        let (body, work) = r.end_block();
        r.add_work(work, max_trips - 1);
        r.add_work(Work { instructions: 0, ..work }, 1);
        r.add_work(Work { iterations: 1, instructions: 2 }, max_trips);
        r.push(Statement::For { counter, start, end, step, body });
    });
}

/// Records a [`for_range`] loop with an accumulator, which starts at `init` and becomes `next(accumulator, i)`.
pub(crate) fn fold_range<T: Word>(
    start: impl Into<U32>,
    end: impl Into<U32>,
    step: impl Into<U32>,
    init: T,
    next: impl FnOnce(T, U32) -> T,
) -> T {
    let accumulator = Var::new(init);
    for_range(start, end, step, |i| accumulator.set(next(accumulator.get(), i)));
    accumulator.get()
}

/// Runs `body(i)` for each `i` below both `count` and `most`. If it `is_unrolled`, each `i` is a constant.
pub(crate) fn repeat(count: U32, most: u32, is_unrolled: bool, body: impl Fn(U32)) {
    if is_unrolled {
        (0..most).for_each(|i| if_then(count.gt(i), || body(i.into())));
    } else {
        for_range(0, count.min(most), 1, body);
    }
}

/// Run number `index` of `len` consecutive values, for an index that may be known only on the device. Registers cannot
/// be indexed, so this is a chain of selects.
pub(crate) fn select_run<T: Word>(values: &[T], len: usize, index: U32) -> Vec<T> {
    let mut selected = values[..len].to_vec();
    for (i, run) in (0..).zip(values.chunks(len)).skip(1) {
        let is_wanted = index.eq(i);
        for (selected, &value) in selected.iter_mut().zip(run) {
            *selected = is_wanted.select(value, *selected);
        }
    }
    selected
}

/// `values[index]`, as [`select_run`] finds it.
pub(crate) fn select_element<T: Word>(values: &[T], index: U32) -> T {
    select_run(values, 1, index)[0]
}
