//! The `isobit` command.

fn main() -> std::process::ExitCode {
    isobit_cli::main(std::env::args_os().skip(1).collect(), None)
}
