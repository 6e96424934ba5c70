//! The thread's floating-point mode: its rounding direction, and whether it flushes subnormals to zero.

/// Runs `work` rounding to nearest with subnormals kept, then restores the thread's own mode.
///
/// Audio libraries and code built with fast-math leave flush-to-zero on. Every entry point that
/// computes passes through here, so a caller's mode changes nothing.
pub fn with_standard_mode<T>(work: impl FnOnce() -> T) -> T {
    with_mode(register::STANDARD, work)
}

/// Runs `work` flushing subnormals and rounding toward zero. Tests use it to play a caller with the worst mode.
#[doc(hidden)]
pub fn with_hostile_mode<T>(work: impl FnOnce() -> T) -> T {
    with_mode(register::HOSTILE, work)
}

fn with_mode<T>(wanted: u64, work: impl FnOnce() -> T) -> T {
    struct Restore(u64);
    impl Drop for Restore {
        fn drop(&mut self) {
            register::set(self.0);
        }
    }
    // The compiler does not know that arithmetic depends on the mode, and would move it across
    // the switch if it could see both.
    #[inline(never)]
    fn opaque<T>(work: impl FnOnce() -> T) -> T {
        std::hint::black_box(std::hint::black_box(work)())
    }
    let _restore = Restore(register::get());
    register::set(wanted);
    opaque(work)
}

#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    /// MXCSR with every exception masked.
    pub(super) const STANDARD: u64 = 0x1f80;
    /// Adds flush-to-zero (bit 15), rounding toward zero (bits 13 and 14) and denormals-are-zero (bit 6).
    pub(super) const HOSTILE: u64 = STANDARD | 0xe040;

    pub(super) fn get() -> u64 {
        let mut mxcsr = 0u32;
        // SAFETY: stores four bytes to a local.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut mxcsr, options(nostack)) };
        mxcsr.into()
    }

    pub(super) fn set(mode: u64) {
        let mxcsr = mode as u32;
        // SAFETY: the value is a constant above or came from `get`, so no reserved bit is set.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const mxcsr, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    /// FPCR as a process starts.
    pub(super) const STANDARD: u64 = 0;
    /// Flush-to-zero (bit 24) and rounding toward zero (bits 22 and 23).
    pub(super) const HOSTILE: u64 = 0x01c0_0000;

    pub(super) fn get() -> u64 {
        let fpcr;
        // SAFETY: reads a register that every thread may read.
        unsafe { asm!("mrs {}, fpcr", out(reg) fpcr, options(nostack)) };
        fpcr
    }

    pub(super) fn set(fpcr: u64) {
        // SAFETY: the value is a constant above or came from `get`, so no reserved bit is set.
        unsafe { asm!("msr fpcr, {}", in(reg) fpcr, options(nostack)) };
    }
}

/// Other processors are taken to be in their default mode.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub(super) const STANDARD: u64 = 0;
    pub(super) const HOSTILE: u64 = 0;

    pub(super) fn get() -> u64 {
        0
    }

    pub(super) fn set(_: u64) {}
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[test]
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    fn the_standard_mode_keeps_subnormals_and_restores_the_callers() {
        let halve = || (black_box(f32::MIN_POSITIVE) * black_box(0.5)).to_bits();
        let seen = with_hostile_mode(|| [halve(), with_standard_mode(halve), halve()]);
        assert_eq!(seen, [0, 0x0040_0000, 0]);
    }
}
