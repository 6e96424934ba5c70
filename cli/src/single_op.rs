//! One op at given shapes, in place of a model.

use isobit::{Error, Graph, Result, Tensor, TensorType};

use crate::options::Settings;

#[derive(clap::Args)]
pub(crate) struct SingleOp {
    /// One op instead of a model
    #[arg(long, value_name = "NAME", requires = "shape", conflicts_with_all = ["model", "context"])]
    op: Option<String>,
    /// An input of the op, such as 4x8, 4x8:bf16, 4x8:f32:constant or scalar:i32; repeat for each
    #[arg(long, requires = "op")]
    shape: Vec<String>,
    #[command(flatten)]
    settings: Settings,
}

pub(crate) struct Workload {
    pub(crate) graph: Graph,
    pub(crate) inputs: Vec<(String, TensorType)>,
}

/// `SIZES[:TYPE][:constant]`.
fn parse(text: &str) -> Result<(TensorType, bool)> {
    let (typed, constant) =
        text.strip_suffix(":constant").map_or((text, false), |rest| (rest, true));
    let (sizes, dtype) = typed.split_once(':').unwrap_or((typed, "f32"));
    let shape =
        sizes.split(['x', ',']).filter(|_| sizes != "scalar").map(|size| size.trim().parse());
    let wrong =
        |_| Error::invalid(format!("--shape takes sizes such as 4x8 or 4x8:bf16, not `{text}`"));
    let shape: Vec<usize> = shape.collect::<Result<_, _>>().map_err(wrong)?;
    Ok((TensorType::new(dtype.parse()?, shape)?, constant))
}

impl SingleOp {
    /// A graph with this many copies of the op, each on its own operands, if an op was given.
    pub(crate) fn workload(
        &self,
        copies: u32,
        constant: fn(TensorType) -> Result<Tensor>,
    ) -> Result<Option<Workload>> {
        let attrs = self.settings.attrs()?;
        let Some(op) = &self.op else {
            return attrs
                .iter()
                .next()
                .map_or(Ok(None), |_| Err(Error::invalid("--set goes with --op")));
        };
        let (mut graph, mut inputs) = (Graph::new(), Vec::new());
        for copy in 0..copies {
            let mut operands = Vec::new();
            for text in &self.shape {
                let ((ty, is_constant), name) = (parse(text)?, inputs.len().to_string());
                operands.push(if is_constant {
                    graph.constant(isobit::Constant::lazy(ty.clone(), move || constant(ty.clone())))
                } else {
                    inputs.push((name.clone(), ty.clone()));
                    graph.input(&name, ty.dtype(), ty.shape())?
                });
            }
            for (i, output) in graph.apply_named(op, &operands, &attrs)?.into_iter().enumerate() {
                graph.output(&format!("{copy}.{i}"), output)?;
            }
        }
        Ok(Some(Workload { graph, inputs }))
    }
}
