//! Compiles and runs the Rust blocks of today's manual, and of each released one, as doctests. Each page has an item of
//! its own, so that a failure names the right file and line. A released page is left out while today's has all its blocks,
//! which `scripts/check_released.py` checks.
#![cfg(all(feature = "cpu", feature = "models", feature = "formats", feature = "conformance"))]

/// Today's pages.
mod current {
    #[doc = include_str!("../../README.md")]
    struct Readme;
    #[doc = include_str!("../../docs/adapters.md")]
    struct Adapters;
    #[cfg(feature = "ane")]
    #[doc = include_str!("../../docs/ane.md")]
    struct Ane;
    #[doc = include_str!("../../docs/chats.md")]
    struct Chats;
    #[doc = include_str!("../../docs/conformance.md")]
    struct Conformance;
    #[doc = include_str!("../../docs/energy.md")]
    struct Energy;
    #[doc = include_str!("../../docs/extending.md")]
    struct Extending;
    #[doc = include_str!("../../docs/graphs.md")]
    struct Graphs;
    #[doc = include_str!("../../docs/models.md")]
    struct Models;
    #[cfg(feature = "onnx")]
    #[doc = include_str!("../../docs/onnx.md")]
    struct Onnx;
    #[doc = include_str!("../../docs/receipts.md")]
    struct Receipts;
    #[doc = include_str!("../../docs/texts.md")]
    struct Texts;
    #[doc = include_str!("../../docs/training.md")]
    struct Training;
    #[cfg(feature = "wgpu")]
    #[doc = include_str!("../../docs/wgpu.md")]
    struct Wgpu;
}

/// The first release's programs, which must keep working unchanged. See `docs/stability.md`.
mod v1 {
    #[doc = include_str!("../../conformance/released/v1/manual/README.md")]
    struct Readme;
    #[cfg(feature = "ane")]
    #[doc = include_str!("../../conformance/released/v1/manual/ane.md")]
    struct Ane;
    #[doc = include_str!("../../conformance/released/v1/manual/conformance.md")]
    struct Conformance;
    #[doc = include_str!("../../conformance/released/v1/manual/energy.md")]
    struct Energy;
    #[doc = include_str!("../../conformance/released/v1/manual/extending.md")]
    struct Extending;
    #[doc = include_str!("../../conformance/released/v1/manual/graphs.md")]
    struct Graphs;
    #[doc = include_str!("../../conformance/released/v1/manual/models.md")]
    struct Models;
    #[doc = include_str!("../../conformance/released/v1/manual/receipts.md")]
    struct Receipts;
    #[doc = include_str!("../../conformance/released/v1/manual/training.md")]
    struct Training;
    #[cfg(feature = "wgpu")]
    #[doc = include_str!("../../conformance/released/v1/manual/wgpu.md")]
    struct Wgpu;
}
