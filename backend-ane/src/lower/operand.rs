//! A graph's values as a program's, in the layout that each op wants.

use half::f16;
use half::slice::HalfFloatSliceExt;
use isobit_core::{Constant, DType, Error, Result, Tensor};

use super::Feed;
use crate::mil::{Arg, Builder, Element, Var};

/// Any float tensor in fp16.
pub(crate) fn halves(tensor: &Tensor) -> Result<Vec<f16>> {
    let wide = tensor.to_dtype(DType::F32)?;
    let mut narrow = vec![f16::ZERO; wide.ty().len()];
    narrow.convert_from_f32_slice(wide.values()?);
    Ok(narrow)
}

#[derive(Clone)]
pub(crate) struct Operand {
    /// As the graph sees it.
    pub(super) shape: Vec<usize>,
    pub(super) form: Form,
}

#[derive(Clone)]
pub(super) enum Form {
    /// Row-major, in any shape.
    Plain(Var),
    /// `[1, C, 1, S]`, for a matrix `[S, C]`.
    Channels(Var),
    Constant(Constant),
    /// The host has it, under this number.
    Host(usize),
}

impl Operand {
    pub(crate) fn plain(var: Var) -> Self {
        Self { shape: var.shape.clone(), form: Form::Plain(var) }
    }

    pub(crate) fn channels(var: Var) -> Self {
        Self { shape: vec![var.shape[3], var.shape[1]], form: Form::Channels(var) }
    }

    pub(crate) fn constant(constant: &Constant) -> Self {
        Self { shape: constant.ty().shape().into(), form: Form::Constant(constant.clone()) }
    }

    pub(crate) fn host(source: usize, shape: &[usize]) -> Self {
        Self { shape: shape.into(), form: Form::Host(source) }
    }

    pub(super) fn has_channels(&self) -> bool {
        matches!(self.form, Form::Channels(_))
    }
}

#[derive(Default)]
pub(crate) struct Lowerer {
    pub(crate) mil: Builder,
    /// Each input that the host prepares: from which of its tensors, and how.
    pub(crate) feeds: Vec<(usize, Feed, Var)>,
    /// Whether every value is taken to be finite, as in a model's shards. A weight that is not is then an error, and masks
    /// are applied by arithmetic, which is surer than a selection to stay on the Neural Engine.
    pub(crate) is_finite: bool,
}

impl Lowerer {
    /// The same elements in another shape.
    pub(crate) fn view(&mut self, x: &Operand, shape: &[usize]) -> Operand {
        // A program has no scalar inputs or outputs.
        let shape = if shape.is_empty() { &[1] } else { shape };
        let form = match &x.form {
            Form::Channels(var) if x.shape != shape => Form::Plain(self.rows_first(var)),
            form => form.clone(),
        };
        Operand { shape: shape.into(), form }
    }

    fn rows_first(&mut self, channels: &Var) -> Var {
        self.transpose(channels, &[0, 3, 2, 1])
    }

    pub(crate) fn plain(&mut self, x: &Operand) -> Result<Var> {
        self.shaped(x, &x.shape)
    }

    /// Row-major, in a shape with as many elements.
    pub(super) fn shaped(&mut self, x: &Operand, shape: &[usize]) -> Result<Var> {
        let var = match &x.form {
            Form::Plain(var) => var.clone(),
            Form::Channels(var) => self.rows_first(var),
            Form::Constant(constant) => {
                let values = self.weights(constant)?;
                self.mil.constant(&values, shape)
            }
            Form::Host(_) => self.feed(x, Feed::Floats, shape)?,
        };
        Ok(self.mil.reshape(&var, shape))
    }

    /// A matrix, or a row, as `[1, C, 1, S]`.
    pub(crate) fn channels(&mut self, x: &Operand) -> Result<Var> {
        let (width, len) = (x.shape[x.shape.len() - 1], x.shape.iter().product::<usize>());
        match &x.form {
            Form::Channels(var) => Ok(var.clone()),
            _ if len == width => self.shaped(x, &[1, width, 1, 1]),
            _ => self
                .shaped(x, &[1, len / width, 1, width])
                .map(|rows| self.transpose(&rows, &[0, 3, 2, 1])),
        }
    }

    pub(crate) fn weights(&self, constant: &Constant) -> Result<Vec<f16>> {
        let values = halves(&constant.load()?)?;
        if self.is_finite && values.iter().any(|value| !value.is_finite()) {
            return Err(Error::unsupported(format!(
                "a weight in {} is not finite in fp16",
                constant.ty()
            )));
        }
        Ok(values)
    }

    /// An input that the host makes from `x`. Ops that want the same one share it.
    pub(super) fn feed(&mut self, x: &Operand, feed: Feed, shape: &[usize]) -> Result<Var> {
        let Form::Host(source) = x.form else {
            return Err(Error::unsupported("its indices must be an input or a constant"));
        };
        if let Some((.., var)) = self
            .feeds
            .iter()
            .find(|known| (known.0, known.1, &known.2.shape[..]) == (source, feed, shape))
        {
            return Ok(var.clone());
        }
        let (word, element) = match feed {
            Feed::Floats => ("values", Element::Half),
            Feed::Rows(_) => ("rows", Element::Int),
            Feed::Seen { .. } => ("seen", Element::Half),
            Feed::OneHot => ("slot", Element::Half),
        };
        let var = self.mil.input(&format!("{word}_{}", self.feeds.len()), element, shape);
        self.feeds.push((source, feed, var.clone()));
        Ok(var)
    }

    /// One that moves only axes of size 1 is a reshape.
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
    pub(super) fn others(&mut self, flags: &Var) -> Var {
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
