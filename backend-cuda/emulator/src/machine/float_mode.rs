//! Independence from the calling thread's rounding and flushing, on x86-64.

#[cfg(target_arch = "x86_64")]
use std::arch::asm;

/// While this lives, the thread rounds to nearest, keeps subnormals and traps on nothing.
pub(super) struct Standard {
    #[cfg(target_arch = "x86_64")]
    callers: u32,
}

#[cfg(target_arch = "x86_64")]
impl Standard {
    const MXCSR: u32 = 0x1f80;

    pub(super) fn enter() -> Self {
        let mut callers = 0;
        // SAFETY: both pointers are to live `u32`s, and the new mode is the one that Rust assumes.
        unsafe {
            asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut callers, in(reg) &Self::MXCSR, options(nostack))
        };
        Self { callers }
    }
}

#[cfg(target_arch = "x86_64")]
impl Drop for Standard {
    fn drop(&mut self) {
        // SAFETY: this is the mode that the caller came with, and no arithmetic of ours follows.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &self.callers, options(nostack)) };
    }
}

#[cfg(not(target_arch = "x86_64"))]
impl Standard {
    pub(super) fn enter() -> Self {
        Self {}
    }
}
