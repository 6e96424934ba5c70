//! What the `isobit` command, its server, the Python package and the benchmarks share, and users are not promised. It may change in any release.
//!
//! | Module | Job |
//! |---|---|
//! | `model_bench`, `op_bench` | Timing a model's prefill and decode, and one op in turn with its peers |
//! | `onnx_bench` | Timing an ONNX model |
//! | `calibration` | Fitting the energy estimate to a meter |
//! | `export`, `stale_exports` | Writing a backend's code into a folder |
//! | `failures` | Saving the cases that a conformance run failed |
//! | `torchrun` | What a process is told when it is one of several workers |
//! | `vectors` | Conformance cases as files, and judging another program's outputs |

mod calibration;
mod export;
mod failures;
mod model_bench;
#[cfg(feature = "onnx")]
mod onnx_bench;
mod op_bench;
mod stale_exports;
mod torchrun;
mod vectors;

pub use calibration::{Calibration, calibrate};
pub use export::Export;
pub use failures::save_failures;
pub use isobit_conformance::{
    Answer, Event, FUNCTIONS, LiveTable, Workload, function, set_program, support_table, sweep,
    workloads,
};
pub use isobit_core::interrupt;
pub use isobit_energy::{Activity, Window};
pub use isobit_formats as files;
#[cfg(feature = "onnx")]
pub use isobit_onnx::{arrays as onnx_arrays, op_table as onnx_op_table};
pub use isobit_text::{CallFormat, CallParser};
pub use model_bench::{ModelBench, Phase, PhaseResult};
#[cfg(feature = "onnx")]
pub use onnx_bench::OnnxBench;
pub use op_bench::{OpGraph, OpInput, Runner, TimeRange, random_tensor, time_interleaved};
pub use torchrun::{is_one_of_several, share_machine};
pub use vectors::{Judging, export_vectors, judge_vectors};
