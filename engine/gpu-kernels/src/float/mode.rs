//! Whether a float operation is recorded as a native instruction or as soft float.

use super::{F32, RangeTracker, Role, exact_region, is_guarded};
use crate::Arithmetic;
use crate::ir::{FloatOp, Opcode, Routine};
use crate::lang::{U32, Word, with_recorder};

/// How float operations are recorded in the current region of a shader.
#[derive(Clone, Copy, Default)]
pub(crate) enum FloatMode {
    /// Native instructions, which the driver's compiler may fold, contract and reassociate.
    Unfenced,
    /// Native instructions, which the driver's compiler must leave as they are.
    Fenced,
    /// Guarded arithmetic inside [`exact_region`]: fenced instructions, whose operands this tracker sees.
    Tracked(RangeTracker),
    /// Guarded arithmetic outside [`exact_region`]: each operation gets a range check and a fallback of its own.
    GuardEach,
    /// Soft float.
    #[default]
    Soft,
}

impl FloatMode {
    /// The mode in which a shader starts.
    pub(crate) fn initial(arithmetic: Arithmetic) -> Self {
        match arithmetic {
            // A relaxed kernel's error bound assumes the operations as written, so it too needs fences.
            Arithmetic::Ieee | Arithmetic::Relaxed => Self::Fenced,
            Arithmetic::Guarded => Self::GuardEach,
            Arithmetic::Integer => Self::Soft,
        }
    }

    pub(super) fn current() -> Self {
        with_recorder(|r| r.float.mode)
    }
}

/// The part of the recorder's state that concerns floats.
#[derive(Default)]
pub(crate) struct FloatState {
    mode: FloatMode,
    /// The operands that trackers have been given so far. A region that adds none needs no fallback.
    pub(super) tracked_operands: usize,
    /// The parameter that holds the sign bit for negations, once a negation has needed it.
    pub(super) opaque_sign_bit: Option<U32>,
}

impl FloatState {
    pub(crate) fn new(mode: FloatMode) -> Self {
        Self { mode, ..Self::default() }
    }
}

/// Records `body` in `mode`, and then restores the enclosing mode.
pub(crate) fn in_mode<T>(mode: FloatMode, body: impl FnOnce() -> T) -> T {
    let outer = with_recorder(|r| std::mem::replace(&mut r.float.mode, mode));
    let result = body();
    with_recorder(|r| r.float.mode = outer);
    result
}

/// Records `body` with integer instructions alone.
pub(crate) fn in_soft_float<T>(body: impl FnOnce() -> T) -> T {
    in_mode(FloatMode::Soft, body)
}

/// Records a call of a soft-float routine.
pub(super) fn call_routine(routine: Routine, args: &[U32]) -> F32 {
    let args: Vec<_> = args.iter().map(|arg| arg.0).collect();
    F32::from_bits(U32::emit(Opcode::Call(routine), &args))
}

/// Records one operation of rule 1 (arithmetic) in the current mode.
pub(super) fn emit_float<const N: usize>(op: FloatOp, operands: [F32; N]) -> F32 {
    let args = operands.map(F32::bits);
    let native =
        |fenced| F32::from_bits(U32::emit(Opcode::Float { op, fenced }, &args.map(|arg| arg.0)));
    let (routine, roles): (_, &[Role]) = match op {
        FloatOp::Add => (Routine::Add, &[Role::Addend, Role::Addend]),
        FloatOp::Mul => (Routine::Mul, &[Role::LeftFactor, Role::RightFactor]),
        FloatOp::Fma => (Routine::Fma, &[Role::LeftFactor, Role::RightFactor, Role::Addend]),
        FloatOp::Div => (Routine::Div, &[]),
        FloatOp::Sqrt => (Routine::Sqrt, &[]),
    };
    // No shading language promises to round a quotient or a root correctly, and no probe can show that a device does.
    let needs_soft_float = is_guarded() && matches!(op, FloatOp::Div | FloatOp::Sqrt);
    match FloatMode::current() {
        FloatMode::Unfenced => native(false),
        FloatMode::Soft => call_routine(routine, &args),
        _ if needs_soft_float => call_routine(routine, &args),
        FloatMode::Fenced => native(true),
        FloatMode::Tracked(tracker) => {
            for (&role, operand) in roles.iter().zip(operands) {
                tracker.track(role, operand);
            }
            native(true)
        }
        FloatMode::GuardEach => exact_region(|| emit_float(op, operands)),
    }
}
