//! What a device can do, as far as kernels care.

/// How a kernel computes with floats.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Arithmetic {
    /// The device's instructions, which its language defines to be those of rule 1.
    Ieee,
    /// The device's `add`, `mul` and `fma` where their operands show them to be exact, and integer
    /// operations elsewhere. It needs a fused `fma` and rounding to nearest even.
    Guarded,
    /// Integer operations alone.
    #[default]
    Integer,
    /// The device's instructions, whatever they do. It is not exact.
    Relaxed,
}

/// A device. The default is the least that WebGPU allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    /// How its exact kernels compute.
    pub arithmetic: Arithmetic,
    /// Whether groups of 32 threads can exchange words without memory.
    pub shuffles: bool,
    /// Whether a thread has the registers for 128 accumulators.
    pub large_tiles: bool,
    /// The memory that a group can share.
    pub shared_bytes: u32,
    /// The loop iterations after which the driver silently stops a thread's loops, if it does.
    pub loop_cap: Option<u32>,
}

impl Default for Target {
    fn default() -> Self {
        Self {
            arithmetic: Arithmetic::Integer,
            shuffles: false,
            large_tiles: false,
            shared_bytes: 16 << 10,
            loop_cap: None,
        }
    }
}
