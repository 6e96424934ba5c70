//! One op at given shapes, in place of a model.

use isobit::internal::{OpGraph, OpInput};
use isobit::{Error, Result, Tensor, TensorType};

use crate::options::AttrArgs;

#[derive(clap::Args)]
pub(crate) struct SingleOp {
    /// One op instead of a model
    #[arg(long, value_name = "NAME", requires = "shape", conflicts_with_all = ["model", "context", "activations"])]
    op: Option<String>,
    /// An input of the op, such as 4x8, 4x8:bf16, 4x8:f32:constant or scalar:i32; repeat for each
    #[arg(long, requires = "op")]
    shape: Vec<String>,
    #[command(flatten)]
    settings: AttrArgs,
}

/// `SIZES[:TYPE][:constant]`.
pub(crate) fn parse_operand(text: &str) -> Result<OpInput> {
    let typed = text.strip_suffix(":constant");
    let is_constant = typed.is_some();
    let typed = typed.unwrap_or(text);
    let (sizes, dtype) = typed.split_once(':').unwrap_or((typed, "f32"));
    let mut shape = Vec::new();
    if sizes != "scalar" {
        for size in sizes.split(['x', ',']) {
            shape.push(size.trim().parse().map_err(|_| {
                Error::invalid(format!("--shape takes sizes such as 4x8 or 4x8:bf16, not `{text}`"))
            })?);
        }
    }
    Ok(OpInput { ty: TensorType::new(dtype.parse()?, shape)?, is_constant })
}

impl SingleOp {
    /// A graph with this many copies of the op, if an op was given.
    pub(crate) fn graph(
        &self,
        copies: u32,
        constant: fn(TensorType, usize) -> Result<Tensor>,
    ) -> Result<Option<OpGraph>> {
        let attrs = self.settings.attrs()?;
        let Some(op) = &self.op else {
            if attrs.iter().next().is_some() {
                return Err(Error::invalid("--set goes with --op"));
            }
            return Ok(None);
        };
        let operands =
            self.shape.iter().map(|text| parse_operand(text)).collect::<Result<Vec<_>>>()?;
        OpGraph::new(op, &operands, &attrs, copies, constant).map(Some)
    }
}
