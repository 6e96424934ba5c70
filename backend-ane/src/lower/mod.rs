//! Each op as operations of an ML Program.
//!
//! The Neural Engine is built for `[1, C, 1, S]`, so a matrix `[S, C]` is kept so from one product, sum or norm to the
//! next. It has no integers, so the host turns indices into masks.
//!
//! | Module | Holds |
//! |---|---|
//! | `operand`, `feed` | A value in either layout, and the inputs that the host prepares |
//! | `elementwise`, `norm`, `matmul`, `attention`, `movement` | The lowerings |

mod attention;
mod elementwise;
mod feed;
mod matmul;
mod movement;
mod norm;
mod operand;

pub(crate) use feed::Feed;
use isobit_core::{
    Call, DType, Error, FloatFormat, Grade, Kernel, Lowering, Precision, Result, Site,
};
pub(crate) use operand::{Lowerer, Operand, halves};

type Lower = fn(&mut Lowerer, &Call, &[Operand]) -> Result<Operand>;

/// An op's lowering, and its reason if it does not take a call.
pub(crate) struct Rule {
    op: &'static str,
    lower: Lower,
    objection: fn(&Call) -> Option<&'static str>,
}

const fn rule(op: &'static str, lower: Lower) -> Rule {
    Rule { op, lower, objection: |_| None }
}

pub(crate) static RULES: &[Rule] = &[
    rule("add", elementwise::binary),
    rule("sub", elementwise::binary),
    rule("mul", elementwise::binary),
    rule("div", elementwise::binary),
    rule("exp", elementwise::unary),
    rule("tanh", elementwise::unary),
    rule("sigmoid", elementwise::unary),
    rule("silu", elementwise::unary),
    rule("gelu", elementwise::unary),
    rule("rope", elementwise::rope),
    rule("softmax", norm::softmax),
    rule("rms_norm", norm::norm),
    rule("layer_norm", norm::norm),
    rule("matmul", matmul::lower),
    Rule { objection: attention::objection, ..rule("attention", attention::lower) },
    rule("cast", movement::keep),
    rule("copy", movement::keep),
    rule("transpose", movement::transpose),
    rule("slice", movement::slice),
    rule("concat", movement::concat),
    rule("gather", movement::gather),
    Rule { objection: movement::write_objection, ..rule("write", movement::write) },
];

impl Rule {
    /// The rule that takes a call. The error names the op.
    pub(crate) fn of(call: &Call) -> Result<&'static Self> {
        let rule = RULES.iter().find(|rule| rule.op == call.op().name());
        let rule = rule.ok_or_else(|| Error::unsupported("it has no lowering"));
        rule.and_then(|rule| rule.check(call).map(|()| rule))
            .map_err(|error| error.about(format_args!("ane cannot run {call}")))
    }

    fn check(&self, call: &Call) -> Result<()> {
        let all = || call.inputs().iter().chain(call.outputs());
        let objection = if !matches!(call.outputs()[0].dtype(), DType::F32 | DType::F16)
            || call.inputs()[0].dtype().widened() != DType::F32
        {
            Some("it takes floats, and gives f32 or f16")
        } else if all().any(|ty| ty.is_empty() || ty.rank() > 4) {
            Some("it takes tensors of up to 4 axes that are not empty")
        } else {
            (self.objection)(call)
        };
        objection.map_or(Ok(()), |reason| Err(Error::unsupported(reason)))
    }

    pub(crate) fn apply(
        &self,
        lowerer: &mut Lowerer,
        call: &Call,
        inputs: &[Operand],
    ) -> Result<Operand> {
        let seen =
            inputs.iter().zip(call.inputs()).map(|(input, ty)| lowerer.view(input, ty.shape()));
        let inputs: Vec<_> = seen.collect();
        (self.lower)(lowerer, call, &inputs).map_err(|error| error.about(self.op))
    }
}

impl Kernel for Rule {
    fn name(&self) -> &str {
        self.op
    }

    fn backend(&self) -> &str {
        crate::NAME
    }

    fn op(&self) -> &str {
        self.op
    }

    /// Chips differ in their accumulators and their subnormals, so this claims the least.
    fn priority(&self) -> i32 {
        0
    }

    fn grade(&self) -> Grade {
        Grade::Bounded(Precision::uniform(FloatFormat::F16).flushing())
    }

    /// The whole step becomes one program when it is linked.
    fn lower(&self, site: &Site<'_>) -> Result<Lowering> {
        self.check(site.call()).map(|()| Lowering::new(()))
    }
}
