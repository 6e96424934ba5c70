//! Lowering each op to operations of an ML Program, Core ML's IR (MIL).
//!
//! The Neural Engine is built for the channels-first layout `[1, C, 1, S]`, so a matrix `[S, C]` stays in that layout
//! from one product, sum or norm to the next. The Neural Engine has no integers, so the host turns indices into masks.
//!
//! | Module | Holds |
//! |---|---|
//! | `lowerer` | A value in either layout, and the helpers that all lowerings share |
//! | `host_input` | The inputs that the host prepares before each run |
//! | `elementwise`, `norm`, `matmul`, `attention`, `movement` | The lowerings |

mod attention;
mod elementwise;
mod host_input;
mod lowerer;
mod matmul;
mod movement;
mod norm;

pub(crate) use host_input::{HostInput, HostInputKind};
use isobit_core::{
    Call, DType, Error, FloatFormat, Grade, Kernel, Lowering, Precision, Result, Site, Storage,
};
pub(crate) use lowerer::{LoweredValue, Lowerer, to_f16};

type Lower = fn(&mut Lowerer, &Call, &[LoweredValue]) -> Result<LoweredValue>;

/// One op's lowering, which is also its kernel.
pub(crate) struct OpLowering {
    op: &'static str,
    lower: Lower,
    /// The reason, if the lowering does not take a call that passes the common checks.
    why_unsupported: fn(&Call) -> Option<&'static str>,
}

const fn entry(op: &'static str, lower: Lower) -> OpLowering {
    OpLowering { op, lower, why_unsupported: |_| None }
}

pub(crate) static LOWERINGS: &[OpLowering] = &[
    entry("add", elementwise::binary),
    entry("sub", elementwise::binary),
    entry("mul", elementwise::binary),
    entry("div", elementwise::binary),
    entry("exp", elementwise::unary),
    entry("tanh", elementwise::unary),
    entry("sigmoid", elementwise::unary),
    entry("silu", elementwise::unary),
    entry("gelu", elementwise::unary),
    entry("rope", elementwise::rope),
    entry("softmax", norm::softmax),
    entry("rms_norm", norm::norm),
    entry("layer_norm", norm::norm),
    entry("matmul", matmul::lower),
    OpLowering {
        why_unsupported: attention::why_unsupported,
        ..entry("attention", attention::lower)
    },
    entry("cast", movement::identity),
    entry("copy", movement::identity),
    entry("transpose", movement::transpose),
    entry("slice", movement::slice),
    entry("concat", movement::concat),
    entry("gather", movement::gather),
    OpLowering {
        why_unsupported: movement::why_write_unsupported,
        ..entry("write", movement::write)
    },
];

impl OpLowering {
    /// The lowering that takes a call. The error names the op.
    pub(crate) fn of(call: &Call) -> Result<&'static Self> {
        let about_call = |error: Error| error.about(format_args!("ane cannot run {call}"));
        let Some(lowering) = LOWERINGS.iter().find(|lowering| lowering.op == call.op().name())
        else {
            return Err(about_call(Error::unsupported("it has no lowering")));
        };
        lowering.check(call).map_err(about_call)?;
        Ok(lowering)
    }

    fn check(&self, call: &Call) -> Result<()> {
        let takes_floats = call.inputs()[0].dtype().widened() == DType::F32;
        let can_store_output = match call.outputs()[0].dtype().storage() {
            Storage::F32 | Storage::F16 => true,
            Storage::BF16 | Storage::I32 | Storage::Bool | Storage::Block(_) => false,
        };
        if !takes_floats || !can_store_output {
            return Err(Error::unsupported("it takes floats, and gives f32 or f16"));
        }
        if call.inputs().iter().chain(call.outputs()).any(|ty| ty.is_empty() || ty.rank() > 4) {
            return Err(Error::unsupported("it takes tensors of up to 4 axes that are not empty"));
        }
        match (self.why_unsupported)(call) {
            Some(reason) => Err(Error::unsupported(reason)),
            None => Ok(()),
        }
    }

    pub(crate) fn apply(
        &self,
        lowerer: &mut Lowerer,
        call: &Call,
        inputs: &[LoweredValue],
    ) -> Result<LoweredValue> {
        let views =
            inputs.iter().zip(call.inputs()).map(|(input, ty)| lowerer.view(input, ty.shape()));
        let inputs: Vec<_> = views.collect();
        (self.lower)(lowerer, call, &inputs).map_err(|error| error.about(self.op))
    }
}

impl Kernel for OpLowering {
    fn name(&self) -> &str {
        self.op
    }

    fn backend(&self) -> &str {
        crate::NAME
    }

    fn op(&self) -> &str {
        self.op
    }

    fn priority(&self) -> i32 {
        0
    }

    /// Chips differ in their accumulators and their subnormals, so this claims the least precision.
    fn grade(&self) -> Grade {
        Grade::Bounded(Precision::uniform(FloatFormat::F16).flushing())
    }

    fn is_built_in(&self) -> bool {
        true
    }

    /// The whole step becomes one program when it is linked.
    fn lower(&self, site: &Site<'_>) -> Result<Lowering> {
        self.check(site.call())?;
        Ok(Lowering::new(()))
    }
}
