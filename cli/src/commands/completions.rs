use std::process::ExitCode;

use clap::CommandFactory;
use isobit::Result;

use crate::output;

/// Print a script that completes commands and options in a shell
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  source <(isobit completions bash)\n  \
isobit completions fish > ~/.config/fish/completions/isobit.fish")]
pub(crate) struct Completions {
    /// The shell
    shell: clap_complete::Shell,
}

impl Completions {
    pub(crate) fn run(self) -> Result<ExitCode> {
        // The generator panics if it cannot write, so it does not get stdout itself.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut crate::Cli::command(), "isobit", &mut script);
        output::print(String::from_utf8_lossy(&script)).map(|_| ExitCode::SUCCESS)
    }
}
