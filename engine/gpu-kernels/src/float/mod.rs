//! Floats with IEEE 754 results, on devices that do not promise them.
//!
//! WGSL lets a driver flush subnormals, split `fma`, reassociate, assume that there is no NaN or infinity, and divide
//! inexactly. So an [`F32`] is held as its bits, and comparisons and casts are integer code except in `Ieee`
//! arithmetic. What an arithmetic operation records depends on the target's [`Arithmetic`](crate::Arithmetic):
//!
//! | Arithmetic | `add`, `mul`, `fma` | `div`, `sqrt` |
//! |---|---|---|
//! | `Ieee`, `Relaxed` | Native | Native |
//! | `Guarded` | Native, redone in soft float if the operands' exponents are out of range | Soft float |
//! | `Integer` | Soft float | Soft float |
//!
//! Native instructions are *fenced*: the printer hides where their operands came from, so that the driver's compiler
//! cannot rewrite them. Kernels are written the same way for every target, and mark with [`exact_region`] the regions that
//! one range check should cover.
//!
//! | Module | Holds |
//! |---|---|
//! | `value` | [`F32`] and its operators |
//! | `mode` | The choice between a native instruction and soft float |
//! | `guard` | The range check of guarded arithmetic, and why it is enough |
//! | `soft`, `convert` | Soft float: arithmetic and casts in integer instructions |
//! | `functions` | Rule 6 (functions), such as `exp`, on these floats |

pub(crate) mod convert;
mod functions;
mod guard;
mod mode;
pub(crate) mod soft;
#[cfg(test)]
mod tests;
mod value;

pub(crate) use guard::{
    ExponentRange, RangeTracker, Role, exact_region, is_guarded, with_caller_range_check,
};
pub(crate) use mode::{FloatMode, FloatState, in_mode, in_soft_float};
pub(crate) use value::F32;

pub(crate) const SIGN_BIT: u32 = 0x8000_0000;
const INFINITY_BITS: u32 = 0x7f80_0000;
