//! The `isobit` command, for its own executable and for the Python package. Results go to stdout and progress to stderr.
//!
//! | Module | Job |
//! |---|---|
//! | `commands` | One file for each command |
//! | `options`, `device_options`, `request_options`, `single_op`, `onnx_inputs` | The options that several commands share |
//! | `metering` | Joules and timelines |
//! | `vendor` | NVIDIA's own matmul and copy, as peers for `bench` |
//! | `output` | Standard output and standard error |
//! | `interrupt` | Ctrl-C |

mod commands;
mod device_options;
mod interrupt;
mod metering;
mod onnx_inputs;
mod options;
mod output;
mod request_options;
mod single_op;
#[cfg(feature = "cuda")]
mod vendor;

use std::ffi::OsString;
use std::process::ExitCode;
use std::sync::Arc;

use clap::{Parser, Subcommand};
use commands::{
    bench, chat, completions, conform, devices, diff, embed, energy, export, generate, logits,
    merge, op, run, score, train, verify,
};

use isobit::train::Workers;
pub use options::loading;

/// A tensor runtime whose backends all compute the same bits.
#[derive(Parser)]
#[command(
    name = "isobit",
    version,
    after_help = "Examples:\n  isobit generate \"Why is the sky blue?\"\n  isobit conform --backend cpu\n  isobit train --help\n\n\
Exit codes: 0 success; 1 a check failed; 2 bad usage, bad input or no such device."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Generate(generate::Generate),
    Chat(chat::Chat),
    #[cfg(feature = "server")]
    Serve(commands::serve::Serve),
    #[cfg(not(feature = "server"))]
    #[command(hide = true, disable_help_flag = true)]
    Serve {
        #[arg(allow_hyphen_values = true)]
        _arguments: Vec<OsString>,
    },
    Score(score::Score),
    Embed(embed::Embed),
    Logits(logits::Logits),
    Run(run::Run),
    Train(train::Train),
    Merge(merge::Merge),
    Verify(verify::Verify),
    Op(op::Op),
    Conform(conform::Conform),
    Diff(diff::Diff),
    Bench(bench::Bench),
    Energy(energy::Energy),
    Export(export::Export),
    #[cfg(feature = "ane")]
    Chain(commands::chain::Chain),
    Devices(devices::Devices),
    Completions(completions::Completions),
}

/// What the Python package gives the command.
pub struct Host {
    /// The program and the first arguments that start the command.
    pub launcher: Vec<OsString>,
    /// Joins the other processes that `torchrun` has started.
    pub connect: fn() -> isobit::Result<Arc<dyn Workers>>,
}

/// Runs the command with the arguments after its name. It takes over the process's signals.
pub fn main(arguments: Vec<OsString>, host: Option<Host>) -> ExitCode {
    interrupt::watch();
    run(&Invocation { arguments, host }).unwrap_or_else(|error| {
        output::note(format_args!("error: {error}"));
        ExitCode::from(2)
    })
}

struct Invocation {
    arguments: Vec<OsString>,
    host: Option<Host>,
}

impl Invocation {
    /// The words that start the command again, without its arguments.
    fn launcher(&self) -> isobit::Result<Vec<OsString>> {
        if let Some(host) = &self.host {
            return Ok(host.launcher.clone());
        }
        let program = std::env::current_exe();
        Ok(vec![program.map_err(|error| isobit::Error::file("isobit".as_ref(), error))?.into()])
    }
}

fn run(invocation: &Invocation) -> isobit::Result<ExitCode> {
    let name = OsString::from("isobit");
    let command = match Cli::try_parse_from([&name].into_iter().chain(&invocation.arguments)) {
        Ok(cli) => cli.command,
        Err(wrong) if wrong.use_stderr() => wrong.exit(),
        Err(help) => return output::is_read(help.print()).map(|_| ExitCode::SUCCESS),
    };
    match command {
        Command::Generate(command) => command.run(),
        Command::Chat(command) => command.run(),
        #[cfg(feature = "server")]
        Command::Serve(command) => command.run(),
        #[cfg(not(feature = "server"))]
        Command::Serve { .. } => Err(isobit::Error::unsupported(
            "`serve` was not built; turn on the command's cargo feature `server`",
        )),
        Command::Score(command) => command.run(),
        Command::Embed(command) => command.run(),
        Command::Logits(command) => command.run(),
        Command::Run(command) => command.run(),
        Command::Train(command) => command.run(invocation),
        Command::Merge(command) => command.run(),
        Command::Verify(command) => command.run(),
        Command::Op(command) => command.run(),
        Command::Conform(command) => command.run(invocation),
        Command::Diff(command) => command.run(),
        Command::Bench(command) => command.run(),
        Command::Energy(command) => command.run(),
        Command::Export(command) => command.run(),
        #[cfg(feature = "ane")]
        Command::Chain(command) => command.run(),
        Command::Devices(command) => command.run(),
        Command::Completions(command) => command.run(),
    }
}
