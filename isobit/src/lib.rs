//! A tensor runtime whose backends all compute the same bits.
//!
//! Build a [`Graph`] with the methods of [`Ops`], compile it for a [`Device`], and run it:
//!
//! ```
//! use isobit::{DType, Device, Graph, Ops, Tensor};
//!
//! let mut g = Graph::new();
//! let x = g.input("x", DType::F32, [2, 3])?;
//! let y = g.softmax(x, -1)?;
//! g.output("y", y)?;
//!
//! let x = Tensor::new([2, 3], &[1.0, 2.0, 3.0, -1.0, 0.0, 1.0])?;
//! let run = |backend| Device::open(backend)?.compile(&g)?.run(&[("x", &x)]);
//! assert_eq!(run("cpu")?, run("reference")?);
//! # Ok::<(), isobit::Error>(())
//! ```
//!
//! | Module | Cargo feature | For |
//! |---|---|---|
//! | the root | `cpu`, `wgpu`, `cuda` and `ane` add those backends | Graphs, devices and traces |
//! | [`models`] | `models`, `hub` to download, and `json-schema` | Language models |
//! | [`onnx`] | `onnx` | Any model, from an ONNX file |
//! | [`train`] | `models` adds the trainer | Optimisers and fine-tuning |
//! | [`formats`] | `formats` | Safetensors and `.npy` files |
//! | [`energy`] | `wgpu` and `cuda` add NVIDIA's meter | Joules and timelines |
//! | [`conformance`] | `conformance` | Checking kernels against the reference |
//! | `ane` | `ane` | Folders of Core ML shards |
//! | `plugins` | `plugins` | Loading kernels and backends from shared libraries |
//! | [`extend`] | | Writing an op, a kernel or a backend |

// Linking a backend is what registers it.
#[cfg(feature = "cpu")]
use isobit_backend_cpu as _;
#[cfg(feature = "cuda")]
use isobit_backend_cuda as _;
use isobit_backend_reference as _;
#[cfg(feature = "wgpu")]
use isobit_backend_wgpu as _;
pub use isobit_core::{
    Artifact, Attr, Attrs, CONTRACT_VERSION, Constant, Cost, DType, DeviceInfo, DeviceOptions,
    Element, Error, ErrorKind, Graph, Hash, Reason, Result, Tensor, TensorType, Value,
};
pub use isobit_ops::host::{Random, RopeTable, random_key};
pub use isobit_ops::{Ops, Sampling, Window};
pub use isobit_runtime::{
    CompileOptions, Device, DeviceStatus, Instance, NodeTrace, OpTime, Plan, Program, State, Trace,
};

#[cfg(not(feature = "ane"))]
isobit_core::register_entry!(Absent, *"ane");
#[cfg(not(feature = "cpu"))]
isobit_core::register_entry!(Absent, *"cpu");
#[cfg(not(feature = "cuda"))]
isobit_core::register_entry!(Absent, *"cuda");
#[cfg(not(feature = "wgpu"))]
isobit_core::register_entry!(Absent, *"wgpu");

#[cfg(feature = "plugins")]
mod admission;
#[cfg(all(feature = "ane", feature = "models"))]
mod coreml_decoder;
#[cfg(feature = "plugins")]
pub mod plugins;

/// Language models: load a [`Model`](models::Model), and stream from its conversations.
#[cfg(feature = "models")]
pub mod models {
    pub use isobit_hub::Download;
    pub use isobit_lm::{
        Activations, Batch, BatchStatus, Cancel, Choice, Completion, Conversation, EmbedOptions,
        Embedder, EncodedText, GenerateOptions, Generation, LineResponse, LineResponses, Lora,
        Model, ModelOptions, PhaseEnergy, PlainText, RawJson, Request, Response, ResponseOptions,
        ResponseStream, SaveOptions, Score, ScoreTotal, Scorer, Stop, TextFile, TextRecord,
        Timings, Token, TopLogprob,
    };
    pub use isobit_receipts::{
        Cause, FileVerification, NotChecked, Receipt, ReceiptFolder, Verdict, Verification,
        Verifications, VerifyOptions,
    };
    pub use isobit_text::{Chat, Message, Prompt, ToolCall};
}

/// ONNX models: load a [`Session`](onnx::Session), and run it at any input shapes.
#[cfg(feature = "onnx")]
pub mod onnx {
    pub use isobit_onnx::{
        Dimension, ElementType, MAPPING_VERSION, Metadata, OnnxModel, Session, SessionOptions,
        TensorInfo,
    };
}

/// Tensors in files: [`safetensors`](formats::safetensors) and NumPy's [`npy`](formats::npy).
#[cfg(feature = "formats")]
pub mod formats {
    /// Safetensors files, which hold named tensors of f32, f16, bf16, i32 or bool.
    pub mod safetensors {
        pub use isobit_formats::safetensors::{SafetensorsFile, read, write};
    }

    /// NumPy's `.npy` files, which hold one array each.
    pub mod npy {
        pub use isobit_formats::npy::{read, read_rounding, write};
    }
}

/// Training: an [`Optimizer`](train::Optimizer) for any graph, and a trainer and whole runs for language models.
pub mod train {
    pub use isobit_ops::optim::{Clip, Init, Optimizer, Update};
    #[cfg(feature = "models")]
    pub use isobit_train::{
        Checkpoint, Dataset, Forward, GroupStatistics, Run, RunMessage, RunOptions, RunSummary,
        Sequence, StepReport, TrainOptions, Trainer, ValidationLoss, Workers,
    };
}

/// Apple's Neural Engine: a [`Chain`](ane::Chain) runs the shards that `Model::export_coreml` writes.
#[cfg(feature = "ane")]
pub mod ane {
    pub use isobit_backend_ane::{Chain, ChainInput, ChainStep, Placement};
}

/// Joules, each figure with its source: [record](Device::record) a device's steps, or read its [meter](Device::meter).
pub mod energy {
    pub use isobit_energy::{
        Coefficients, Energy, EnergyModel, Joules, MeanEnergy, Meter, MeterOptions, MeterStatus,
        Part, Power, Processor, Source, Watts,
    };
    pub use isobit_runtime::{Detail, Profile, Recording};
}

/// Checks kernels against the reference: run a [`Suite`](conformance::Suite).
#[cfg(feature = "conformance")]
pub mod conformance {
    pub use isobit_conformance::{
        Cases, Divergence, Draw, Example, Failure, Outcome, Progress, Report, Status, Suite,
        first_divergence,
    };
}

/// The traits and the registry, for writing an op, a kernel or a backend.
pub mod extend {
    pub use isobit_core::{
        AttrKind, AttrSpec, Backend, Backward, Binding, Buffer, Call, Driver, EnergyCounter,
        Executable, FloatFormat, FromAttr, Grade, Hardware, IndexRange, Kernel, Launch, Layout,
        Lowering, Node, Op, OpKind, Precision, Registry, RunContext, Site, Source, Usage,
        register_backend, register_kernel, register_op,
    };
    pub use isobit_plugin::{
        ABI_VERSION as PLUGIN_ABI_VERSION, HEADER as PLUGIN_HEADER, export_plugin,
    };

    /// The dimensions of a call, for kernels.
    pub mod shape {
        pub use isobit_ops::shape::{
            AttentionShape, IndexMap, MatmulShape, SliceRange, around, axis, axis_of, broadcast,
            permutation, strides,
        };
    }

    /// The contract's functions, for exact kernels. The platform's own give other bits.
    pub mod math {
        pub use isobit_backend_reference::sum;
        pub use isobit_ops::functions::math::{cos, erf, exp, fma, log, sigmoid, sin, tanh};
    }

    /// What a kernel of the `cuda` or `wgpu` backend lowers to.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub mod gpu {
        pub use isobit_gpu_kernels::Code;
    }

    /// What a kernel of the `cpu` backend lowers to.
    #[cfg(feature = "cpu")]
    pub mod cpu {
        pub use isobit_backend_cpu::{Task, Work};
    }
}

#[cfg(all(feature = "conformance", feature = "formats", feature = "models"))]
#[doc(hidden)]
pub mod internal;

#[cfg(doctest)]
mod manual;
