//! A graph's values as variables of a program, converted on demand to the layout that each op wants.

use half::f16;
use half::slice::HalfFloatSliceExt;
use isobit_core::{Constant, DType, Error, Result, Tensor};

use super::{HostInput, HostInputKind};
use crate::mil::{Arg, Builder, Element, Var};

/// Any float tensor in fp16.
pub(crate) fn to_f16(tensor: &Tensor) -> Result<Vec<f16>> {
    let wide = tensor.to_dtype(DType::F32)?;
    let mut narrow = vec![f16::ZERO; wide.ty().len()];
    narrow.convert_from_f32_slice(wide.values()?);
    Ok(narrow)
}

/// A value of the graph, as the program has it.
#[derive(Clone)]
pub(crate) struct LoweredValue {
    /// The shape in the graph.
    pub(super) shape: Vec<usize>,
    pub(super) repr: Repr,
}

#[derive(Clone)]
pub(super) enum Repr {
    /// Row-major, in any shape.
    RowMajor(Var),
    /// `[1, C, 1, S]`, for a matrix `[S, C]`.
    ChannelsFirst(Var),
    Constant(Constant),
    /// A tensor of the host, with the number that the caller gave it. The program reads it through a [`HostInput`].
    Host(usize),
}

impl LoweredValue {
    pub(crate) fn row_major(var: Var) -> Self {
        Self { shape: var.shape.clone(), repr: Repr::RowMajor(var) }
    }

    pub(crate) fn channels_first(var: Var) -> Self {
        Self { shape: vec![var.shape[3], var.shape[1]], repr: Repr::ChannelsFirst(var) }
    }

    pub(crate) fn constant(constant: &Constant) -> Self {
        Self { shape: constant.ty().shape().into(), repr: Repr::Constant(constant.clone()) }
    }

    pub(crate) fn host(source: usize, shape: &[usize]) -> Self {
        Self { shape: shape.into(), repr: Repr::Host(source) }
    }

    pub(super) fn is_channels_first(&self) -> bool {
        matches!(self.repr, Repr::ChannelsFirst(_))
    }
}

/// A program under construction.
#[derive(Default)]
pub(crate) struct Lowerer {
    pub(crate) mil: Builder,
    pub(crate) host_inputs: Vec<HostInput>,
    /// Whether every value is taken to be finite, as in a model's shards. If so, an infinite weight is an error, and
    /// masks are applied by arithmetic, which is more likely than `select` to stay on the Neural Engine.
    pub(crate) assumes_finite: bool,
}

impl Lowerer {
    /// The same elements in another shape.
    pub(crate) fn view(&mut self, x: &LoweredValue, shape: &[usize]) -> LoweredValue {
        // A program has no scalar inputs or outputs.
        let shape = if shape.is_empty() { &[1] } else { shape };
        let repr = match &x.repr {
            Repr::ChannelsFirst(var) if x.shape != shape => {
                Repr::RowMajor(self.transpose_channels(var))
            }
            repr => repr.clone(),
        };
        LoweredValue { shape: shape.into(), repr }
    }

    fn transpose_channels(&mut self, channels: &Var) -> Var {
        self.transpose(channels, &[0, 3, 2, 1])
    }

    pub(crate) fn row_major(&mut self, x: &LoweredValue) -> Result<Var> {
        self.shaped(x, &x.shape)
    }

    /// The value in row-major order, reshaped to `shape`.
    pub(super) fn shaped(&mut self, x: &LoweredValue, shape: &[usize]) -> Result<Var> {
        let var = match &x.repr {
            Repr::RowMajor(var) => var.clone(),
            Repr::ChannelsFirst(var) => self.transpose_channels(var),
            Repr::Constant(constant) => {
                let values = self.weights(constant)?;
                self.mil.constant(&values, shape)
            }
            Repr::Host(_) => self.host_input(x, HostInputKind::Floats, shape)?,
        };
        Ok(self.mil.reshape(&var, shape))
    }

    /// A matrix, or a row, as `[1, C, 1, S]`.
    pub(crate) fn channels_first(&mut self, x: &LoweredValue) -> Result<Var> {
        let width = x.shape[x.shape.len() - 1];
        let len = x.shape.iter().product::<usize>();
        match &x.repr {
            Repr::ChannelsFirst(var) => Ok(var.clone()),
            _ if len == width => self.shaped(x, &[1, width, 1, 1]),
            _ => self
                .shaped(x, &[1, len / width, 1, width])
                .map(|rows| self.transpose(&rows, &[0, 3, 2, 1])),
        }
    }

    pub(crate) fn weights(&self, constant: &Constant) -> Result<Vec<f16>> {
        let values = to_f16(&constant.load()?)?;
        if self.assumes_finite && values.iter().any(|value| !value.is_finite()) {
            return Err(Error::unsupported(format!(
                "a weight in {} is not finite in fp16",
                constant.ty()
            )));
        }
        Ok(values)
    }

    /// An input that the host makes from `x`. Ops that want the same one share it.
    pub(super) fn host_input(
        &mut self,
        x: &LoweredValue,
        kind: HostInputKind,
        shape: &[usize],
    ) -> Result<Var> {
        let Repr::Host(source) = x.repr else {
            return Err(Error::unsupported("its indices must be an input or a constant"));
        };
        for known in &self.host_inputs {
            if known.source == source && known.kind == kind && known.var.shape == shape {
                return Ok(known.var.clone());
            }
        }
        let (prefix, element) = match kind {
            HostInputKind::Floats => ("values", Element::Half),
            HostInputKind::Rows(_) => ("rows", Element::Int),
            HostInputKind::AttentionMask { .. } => ("seen", Element::Half),
            HostInputKind::OneHot => ("slot", Element::Half),
        };
        let var = self.mil.input(&format!("{prefix}_{}", self.host_inputs.len()), element, shape);
        self.host_inputs.push(HostInput { source, kind, var: var.clone() });
        Ok(var)
    }

    /// A transpose that moves only axes of size 1 becomes a reshape.
    pub(super) fn transpose(&mut self, x: &Var, axes: &[usize]) -> Var {
        let shape: Vec<usize> = axes.iter().map(|&axis| x.shape[axis]).collect();
        if axes.iter().filter(|&&axis| x.shape[axis] > 1).is_sorted() {
            return self.mil.reshape(x, &shape);
        }
        self.mil.op("transpose", &[("x", Arg::Var(x)), ("perm", Arg::Ints(axes))], &shape)
    }

    pub(super) fn unary(&mut self, kind: &str, x: &Var) -> Var {
        self.mil.op(kind, &[("x", Arg::Var(x))], &x.shape)
    }

    pub(super) fn binary(&mut self, kind: &str, x: &Var, y: &Var) -> Result<Var> {
        let shape = isobit_ops::shape::broadcast([&x.shape[..], &y.shape])?;
        Ok(self.mil.op(kind, &[("x", Arg::Var(x)), ("y", Arg::Var(y))], &shape))
    }

    /// `1 - flags`.
    pub(super) fn complement(&mut self, flags: &Var) -> Var {
        self.mil.op("sub", &[("x", Arg::Number(1.0)), ("y", Arg::Var(flags))], &flags.shape)
    }

    /// `a` where `flags` is 1, and elsewhere `b`, whatever `a` holds there.
    pub(super) fn select(&mut self, flags: &Var, a: Arg<'_>, b: Arg<'_>, shape: &[usize]) -> Var {
        let condition = self.mil.typed(
            "greater",
            &[("x", Arg::Var(flags)), ("y", Arg::Number(0.5))],
            Element::Bool,
            &flags.shape,
        );
        self.mil.op("select", &[("cond", Arg::Var(&condition)), ("a", a), ("b", b)], shape)
    }
}
