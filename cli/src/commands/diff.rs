use std::process::ExitCode;

use isobit::Result;
use isobit::conformance::first_divergence;
use serde_json::json;

use crate::options::{ModelArgs, TokenArgs};
use crate::output;

const DEFAULT_TEXT: &str = "Why is the sky blue?";

/// Name the first node of a model at which two backends differ
#[derive(clap::Args)]
#[command(
    after_help = "Without a text or --tokens, a short prompt is used.\n\nExample:\n  isobit diff --backend cpu --against reference"
)]
pub(crate) struct Diff {
    #[command(flatten)]
    prompt: TokenArgs,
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
        let against = self.model.device.open_other(&self.against)?;
        let model = self.model.load()?;
        let tokens = if self.prompt.is_given() {
            self.prompt.ids(&model)?
        } else {
            model.encode(DEFAULT_TEXT)?
        };
        let (graph, inputs) = model.logits_graph(&tokens)?;
        let device = model.device();
        let nodes = graph.nodes().len();
        let divergence =
            first_divergence(&graph, &inputs, device, &self.model.device.compile(), &against)?;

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
            output::print_line(format_args!(
                "{device} and {against} give the same bits at all {nodes} nodes, for {} tokens",
                tokens.len()
            ))?;
        }
        Ok(ExitCode::from(u8::from(divergence.is_some())))
    }
}
