//! The CPU's floating-point mode, which each thread has for itself.

/// How a thread rounds, and whether it flushes denormals: MXCSR on x86-64, and FPCR on AArch64.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct FloatMode(u64);

impl FloatMode {
    /// The mode of this thread.
    pub fn current() -> Self {
        Self(register::read())
    }

    /// Makes it the mode of this thread.
    pub fn adopt(self) {
        if self != Self::current() {
            // SAFETY: the bits were read from this register, on a thread that runs the same code.
            unsafe { register::write(self.0) };
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    /// These bits record past exceptions, and control nothing.
    const FLAGS: u32 = 0x3f;

    pub fn read() -> u64 {
        let mut bits = 0_u32;
        // SAFETY: it only stores four bytes to `bits`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut bits, options(nostack, preserves_flags)) };
        (bits & !FLAGS).into()
    }

    /// # Safety
    /// No reserved bit is set.
    pub unsafe fn write(bits: u64) {
        // SAFETY: it only loads the low four bytes of `bits`, which the caller vouches for.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const bits, options(nostack, readonly)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub fn read() -> u64 {
        let bits;
        // SAFETY: it only reads a register that every program may read.
        unsafe { asm!("mrs {}, fpcr", out(reg) bits, options(nostack, preserves_flags)) };
        bits
    }

    /// # Safety
    /// No reserved bit is set.
    pub unsafe fn write(bits: u64) {
        // SAFETY: every program may write this register, and the caller vouches for the bits.
        unsafe { asm!("msr fpcr, {}", in(reg) bits, options(nostack, preserves_flags)) };
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub fn read() -> u64 {
        0
    }

    /// # Safety
    /// It does nothing.
    pub unsafe fn write(_: u64) {}
}

#[cfg(all(test, any(target_arch = "x86_64", target_arch = "aarch64")))]
mod tests {
    use std::hint::black_box;
    use std::sync::{Barrier, Mutex};

    use super::FloatMode;
    use crate::Pool;

    const FLUSH_TO_ZERO: u64 = if cfg!(target_arch = "x86_64") { 1 << 15 } else { 1 << 24 };

    #[test]
    fn workers_flush_denormals_exactly_when_their_caller_does() {
        let (pool, usual) = (Pool::apart(2, 2), FloatMode::current());
        for (mode, bits) in [(FloatMode(usual.0 | FLUSH_TO_ZERO), 0), (usual, 0x0040_0000)] {
            // Only two threads at once can pass the barrier.
            let (barrier, halves) = (Barrier::new(2), Mutex::new(Vec::new()));
            mode.adopt();
            pool.run(2, 1, &|_, _| {
                barrier.wait();
                halves.lock().unwrap().push((black_box(f32::MIN_POSITIVE) * 0.5).to_bits());
            });
            assert_eq!(halves.into_inner().unwrap(), [bits; 2]);
        }
    }
}
