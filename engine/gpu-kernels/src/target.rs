//! The properties of a device that change what a kernel records.

/// How a shader computes with floats. The `float` module explains each choice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Arithmetic {
    /// Native instructions, in a language that defines them as IEEE 754 and rule 1 (arithmetic) do, as PTX does.
    Ieee,
    /// Native `add`, `mul` and `fma` where a check of their operands' exponents shows the result to be exact, and soft
    /// float elsewhere. The device must fuse `fma` and round to nearest even.
    Guarded,
    /// Soft float: every float operation is emulated with integer instructions.
    #[default]
    Integer,
    /// Native instructions, whatever they do. The results are bounded, not exact.
    Relaxed,
}

/// A device, as kernels see it. The default is the least that WebGPU guarantees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    /// The arithmetic of the exact kernels.
    pub arithmetic: Arithmetic,
    /// Whether the device has warps of 32 threads, with shuffles between their lanes.
    pub warp_shuffles: bool,
    /// Whether a thread has the registers for the 128 accumulators of the largest matmul tile.
    pub large_tiles: bool,
    /// Whether one instruction permutes the bytes of two words.
    pub byte_permute: bool,
    /// Whether tensor cores multiply matrices of signed bytes, as NVIDIA's do in tiles of 16 × 8 from sm_80.
    pub int8_mma: bool,
    /// The bindings that one shader may have.
    pub max_bindings: u32,
    /// The most bytes in a binding. A larger buffer is bound as several pages, whose size is a power of two.
    pub binding_bytes: u64,
    /// The scratch memory that a kernel which can work in passes keeps within. Every instance of a program has its own.
    pub pass_bytes: usize,
    /// The shared memory that one workgroup may use.
    pub shared_bytes: u32,
    /// The total loop iterations after which the driver silently ends a thread's loops, as lavapipe 22.3 does.
    pub loop_cap: Option<u32>,
}

impl Default for Target {
    fn default() -> Self {
        Self {
            arithmetic: Arithmetic::Integer,
            warp_shuffles: false,
            large_tiles: false,
            byte_permute: false,
            int8_mma: false,
            max_bindings: 8,
            binding_bytes: 128 << 20,
            pass_bytes: 80 << 20,
            shared_bytes: 16 << 10,
            loop_cap: None,
        }
    }
}
