//! The native module of the Python package. The package in `python/isobit` is its only caller, and has the public names.
//!
//! | Module | Job |
//! |---|---|
//! | `calls` | Releasing the GIL, Ctrl-C, and errors as exceptions |
//! | `forks` | What a forked child may use |
//! | `workers` | The other processes of a run |
//! | `arrays` | Tensors from and to NumPy |
//! | `device`, `graph`, `model`, `trainer`, `onnx`, `receipts`, `conformance` | The library's types of those names |
#![cfg(feature = "extension")]

mod arrays;
mod calls;
mod conformance;
mod device;
mod forks;
mod graph;
mod model;
mod onnx;
mod receipts;
mod trainer;
mod workers;

use pyo3::prelude::*;

#[pymodule(gil_used = true)]
mod _native {
    use std::ffi::OsString;
    use std::path::PathBuf;
    use std::process::ExitCode;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::conformance::check_function;
    #[pymodule_export]
    use crate::device::{Device, list_devices};
    #[pymodule_export]
    use crate::forks::after_fork;
    #[pymodule_export]
    use crate::graph::{Graph, Node, Program, list_ops};
    #[pymodule_export]
    use crate::model::{Encoder, LanguageModel, Stream, expect_adapter, output_file};
    #[pymodule_export]
    use crate::onnx::Session;
    #[pymodule_export]
    use crate::receipts::{Receipt, verify};
    #[pymodule_export]
    use crate::trainer::Trainer;
    #[pymodule_export]
    use crate::workers::is_one_of_several;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Runs the command, and gives its exit code. `library` is this module's own file.
    #[pyfunction]
    fn main(
        py: Python<'_>,
        arguments: Vec<OsString>,
        launcher: Vec<OsString>,
        library: PathBuf,
    ) -> u8 {
        isobit::internal::set_program(library);
        let host = isobit_cli::Host { launcher, connect: crate::workers::connect };
        let code = py.detach(|| isobit_cli::main(arguments, Some(host)));
        (0..=u8::MAX).find(|&number| ExitCode::from(number) == code).unwrap_or(2)
    }
}
