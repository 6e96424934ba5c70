use std::process::ExitCode;

use isobit::Result;
use isobit::conformance::first_divergence;
use isobit::internal::onnx_arrays::borrowed;
use serde_json::json;

use crate::onnx_inputs::OnnxInputArgs;
use crate::options::{ModelArgs, TokenArgs};
use crate::output;

const DEFAULT_TEXT: &str = "Why is the sky blue?";

/// Name the first node of a model at which two backends differ
#[derive(clap::Args)]
#[command(
    after_help = "Without a text or --tokens, a short prompt is used.\n\nExamples:\n  isobit diff --backend cpu --against reference\n  isobit diff --model model.onnx --input inputs.npz --backend wgpu"
)]
pub(crate) struct Diff {
    #[command(flatten)]
    prompt: TokenArgs,
    #[command(flatten)]
    inputs: OnnxInputArgs,
    /// The backend to compare with, using only its exact kernels
    #[arg(long, value_name = "BACKEND", default_value = "reference")]
    against: String,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
}

impl Diff {
    pub(crate) fn run(self) -> Result<ExitCode> {
        if [&self.model.device.backend, &self.against].iter().any(|backend| *backend == "ane") {
            return Err(isobit::Error::invalid(
                "ane runs whole shards, whose nodes cannot be compared; use `isobit logits`, or `isobit chain --layers`",
            ));
        }
        let [device, against] = self.model.device.open_with(&self.against)?;
        let mut flags = self.model.source.language_flags();
        flags.push(("a text or --tokens", self.prompt.is_given()));
        let mut tokens = None;
        let (graph, inputs) = match self.inputs.open(Some(self.model.source.model()), &flags)? {
            Some(onnx) => onnx.model.graph(&borrowed(&onnx.inputs))?,
            None => {
                let model = self.model.load_on(&device, |options| options)?;
                let ids = if self.prompt.is_given() {
                    self.prompt.ids(&model)?
                } else {
                    model.encode(DEFAULT_TEXT)?
                };
                model.logits_graph(tokens.insert(ids))?
            }
        };
        let nodes = graph.nodes().len();
        let divergence =
            first_divergence(&graph, &inputs, &device, &self.model.device.compile(), &against)?;

        if self.json {
            let first = divergence.as_ref().map(
                |d| json!({ "node": d.node, "label": d.label, "call": d.call, "detail": d.detail }),
            );
            output::print_line(
                json!({ "same": divergence.is_none(), "nodes": nodes, "tokens": tokens, "first": first }),
            )?;
        } else if let Some(d) = &divergence {
            output::print_line(format_args!(
                "{device} first differs from {against} at node {} of {nodes}, in {}",
                d.node, d.label
            ))?;
            output::print_line(format_args!("  {}\n  {}", d.call, d.detail))?;
        } else {
            let extent =
                tokens.map_or(String::new(), |tokens| format!(", for {} tokens", tokens.len()));
            output::print_line(format_args!(
                "{device} and {against} give the same bits at all {nodes} nodes{extent}"
            ))?;
        }
        Ok(ExitCode::from(u8::from(divergence.is_some())))
    }
}
