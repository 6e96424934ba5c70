//! Compiles and runs the Rust blocks of the manual as doctests.

#[cfg(all(feature = "cpu", feature = "models", feature = "conformance"))]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/models.md")]
#[doc = include_str!("../../docs/chats.md")]
#[doc = include_str!("../../docs/receipts.md")]
#[doc = include_str!("../../docs/training.md")]
#[doc = include_str!("../../docs/conformance.md")]
#[doc = include_str!("../../docs/energy.md")]
#[doc = include_str!("../../docs/graphs.md")]
#[doc = include_str!("../../docs/extending.md")]
struct Manual;

#[cfg(feature = "wgpu")]
#[doc = include_str!("../../docs/wgpu.md")]
struct WgpuManual;

#[cfg(all(feature = "ane", feature = "models"))]
#[doc = include_str!("../../docs/ane.md")]
struct AneManual;
