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

/// Runs code that is not ours in the standard mode, and restores the thread's own mode whatever that code does. Also
/// gives whether the code left the mode changed.
#[doc(hidden)]
pub fn with_watched_mode<T>(work: impl FnOnce() -> T) -> (T, bool) {
    let outer = register::get();
    let standard = outer & !register::OURS | register::STANDARD;
    if outer & !register::FLAGS != standard {
        return with_standard_mode(|| with_watched_mode(work));
    }
    // The usual case writes no register, which is slow.
    let result = work();
    let is_changed = register::get() & !register::FLAGS != standard;
    if is_changed {
        register::set(outer);
    }
    (result, is_changed)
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
    let outer = Restore(register::get());
    register::set(outer.0 & !register::OURS | wanted);
    opaque(work)
}

#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    /// MXCSR with every exception masked.
    pub(super) const STANDARD: u64 = 0x1f80;
    /// Adds flush-to-zero (bit 15), rounding toward zero (bits 13 and 14) and denormals-are-zero (bit 6).
    pub(super) const HOSTILE: u64 = STANDARD | 0xe040;

    /// The low half of a mode is MXCSR. The high half is the x87 control word, which only C's `long double` obeys but
    /// `fesetround` sets too. It is restored and never chosen, since each system has its own default.
    pub(super) const OURS: u64 = 0xffff_ffff;
    /// The sticky exception flags, which any arithmetic may set.
    pub(super) const FLAGS: u64 = 0x3f;

    pub(super) fn get() -> u64 {
        let mut mxcsr = 0u32;
        let mut x87 = 0u16;
        // SAFETY: stores four bytes and two bytes to locals of those sizes.
        unsafe {
            asm!("stmxcsr [{}]", in(reg) &raw mut mxcsr, options(nostack));
            asm!("fnstcw [{}]", in(reg) &raw mut x87, options(nostack));
        }
        u64::from(x87) << 32 | u64::from(mxcsr)
    }

    pub(super) fn set(mode: u64) {
        let mxcsr = mode as u32;
        let x87 = (mode >> 32) as u16;
        // SAFETY: each value is a constant above or came from `get`, so no reserved bit is set.
        unsafe {
            asm!("ldmxcsr [{}]", in(reg) &raw const mxcsr, options(nostack));
            asm!("fldcw [{}]", in(reg) &raw const x87, options(nostack));
        }
    }
}

#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    /// FPCR as a process starts.
    pub(super) const STANDARD: u64 = 0;
    /// Flush-to-zero (bit 24) and rounding toward zero (bits 22 and 23).
    pub(super) const HOSTILE: u64 = 0x01c0_0000;
    pub(super) const OURS: u64 = u64::MAX;
    /// The exception flags have a register of their own.
    pub(super) const FLAGS: u64 = 0;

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
    pub(super) const OURS: u64 = u64::MAX;
    pub(super) const FLAGS: u64 = 0;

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

    #[test]
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    fn a_change_of_mode_is_seen_and_undone_but_an_inexact_result_is_none() {
        let halve = || (black_box(f32::MIN_POSITIVE) * black_box(0.5)).to_bits();
        let spoil = || register::set(register::get() & !register::OURS | register::HOSTILE);
        assert!(with_watched_mode(spoil).1);
        assert_eq!(halve(), 0x0040_0000);
        assert!(!with_watched_mode(|| black_box(black_box(1.0f32) / 3.0)).1);
        assert_eq!(with_hostile_mode(|| with_watched_mode(halve)), (0x0040_0000, false));
    }
}
