//! The language that kernels are written in: Rust code that, as it runs, records a shader.
//!
//! `a + b` on two [`U32`] records an addition, and [`when`] and [`repeat`] record control flow. Plain
//! Rust loops unroll. The recorder belongs to the thread, so that values can be `Copy` and have operators.

mod memory;
mod recorder;
mod value;

pub(crate) use memory::{Array, Shared};
pub(crate) use recorder::{function, record, with};
pub(crate) use value::{Bool, I32, U32, Var, Word};

use crate::Target;
use crate::ir::{Kind, Op, Statement, Value};

/// The thread's number in its group.
pub(crate) fn thread() -> U32 {
    U32(Value::Thread)
}

/// The group's number.
pub(crate) fn group() -> U32 {
    U32(Value::Group)
}

/// The threads in a group.
pub(crate) fn threads() -> u32 {
    with(|r| r.shader.threads)
}

pub(crate) fn target() -> Target {
    with(|r| r.target)
}

/// A number that the launch supplies, so that it is no part of the shader.
pub(crate) fn param(value: usize) -> U32 {
    U32(with(|r| r.param(value)))
}

/// A list of numbers that the launch supplies. Gives a function that looks one up.
pub(crate) fn table(values: &[usize]) -> impl Fn(U32) -> U32 + use<> {
    let start = U32(with(|r| r.table(values)));
    move |index| U32::op(Op::Table, &[(start + index).0])
}

pub(crate) fn barrier() {
    with(|r| r.push(Statement::Barrier));
}

/// Records `body` to run where `condition` holds.
pub(crate) fn when(condition: Bool, body: impl FnOnce()) {
    if let Value::Bool(holds) = condition.0 {
        return if holds {
            body()
        };
    }
    with(|r| r.open());
    body();
    with(|r| {
        let body = r.close(1);
        r.push(Statement::If { condition: condition.0, body });
    });
}

/// Records a loop from `start`, by `step`, to before `end`.
///
/// The recorder bounds its length from the parameters, so `end` must derive from those alone, or be a
/// minimum with something that does.
pub(crate) fn repeat(
    start: impl Into<U32>,
    end: impl Into<U32>,
    step: impl Into<U32>,
    body: impl FnOnce(U32),
) {
    let (start, end, step) = (start.into().0, end.into().0, step.into().0);
    let (counter, trips) = with(|r| {
        r.open();
        let (last, stride) = (r.span(end).most, r.span(step).least.max(1));
        (r.register(Kind::Word, recorder::Span::up_to(last)), last.div_ceil(stride))
    });
    body(U32(Value::Register(counter)));
    with(|r| {
        // A driver that runs threads as vector lanes passes through the body once more, masked off.
        let body = r.close(u64::from(trips) + 1);
        r.count_iterations(u64::from(trips) + 1);
        r.push(Statement::For { counter, start, end, step, body });
    });
}

/// A loop that carries one value, from `first`.
pub(crate) fn fold<T: Word>(
    (start, end, step): (impl Into<U32>, impl Into<U32>, impl Into<U32>),
    first: T,
    next: impl FnOnce(T, U32) -> T,
) -> T {
    let carried = Var::new(first);
    repeat(start, end, step, |i| carried.set(next(carried.get(), i)));
    carried.get()
}
