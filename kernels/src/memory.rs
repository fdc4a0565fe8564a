//! Accesses to memory that need no vectors.

/// A level of the data cache.
#[derive(Clone, Copy)]
pub enum Cache {
    L1,
    L2,
}

/// Asks for a cache line. The address need not be valid.
#[inline(always)]
pub fn prefetch(address: *const u8, level: Cache) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction, and it cannot fault.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        match level {
            Cache::L1 => _mm_prefetch::<_MM_HINT_T0>(address.cast()),
            Cache::L2 => _mm_prefetch::<_MM_HINT_T1>(address.cast()),
        }
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: every AArch64 has the instruction, and it cannot fault.
    unsafe {
        let address = address.addr();
        match level {
            Cache::L1 => {
                std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nomem, nostack, preserves_flags))
            }
            Cache::L2 => {
                std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nomem, nostack, preserves_flags))
            }
        }
    }
    let _ = (address, level);
}

/// Asks for one line of the `window` that holds `position`, a power of two of bytes. While `position`
/// passes over the window, its four quarters are fetched side by side. One core reads memory up to a
/// fifth faster in four streams than in one.
#[inline(always)]
pub fn prefetch_in_streams(position: *const u8, window: usize) {
    let within = position.addr() & (window - 1);
    let (stream, along) = (within / 64 % 4, within / 256 * 64);
    prefetch(position.wrapping_sub(within).wrapping_add(stream * (window / 4) + along), Cache::L2);
}

/// The same address, which the compiler can no longer tell to be the same.
#[inline(always)]
pub fn disguised(address: *const u8) -> *const u8 {
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_mut))]
    let mut bits = address.expose_provenance();
    #[cfg(target_arch = "x86_64")]
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("/* {} */", inout(reg) bits, options(pure, nomem, nostack, preserves_flags))
    };
    std::ptr::with_exposed_provenance(bits)
}

/// Reads up to 16 bytes, for instruction sets that have no masked load of them.
///
/// # Safety
/// The bytes can be read.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline(always)]
pub unsafe fn read_bytes(from: *const u8, count: usize) -> u128 {
    // Two pieces, which may overlap, cover any count up to twice their size.
    macro_rules! ends {
        ($piece:ty) => {{
            let last = count - size_of::<$piece>();
            let piece = |offset| u128::from(from.add(offset).cast::<$piece>().read_unaligned());
            piece(0) | piece(last) << (8 * last)
        }};
    }
    // SAFETY: each piece lies within `count` bytes.
    unsafe {
        match count {
            16.. => from.cast::<u128>().read_unaligned(),
            8.. => ends!(u64),
            4.. => ends!(u32),
            2.. => ends!(u16),
            1 => ends!(u8),
            0 => 0,
        }
    }
}

/// The reverse of [`read_bytes`].
///
/// # Safety
/// The bytes can be written.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline(always)]
pub unsafe fn write_bytes(to: *mut u8, count: usize, bytes: u128) {
    macro_rules! ends {
        ($piece:ty) => {{
            let last = count - size_of::<$piece>();
            to.cast::<$piece>().write_unaligned(bytes as $piece);
            to.add(last).cast::<$piece>().write_unaligned((bytes >> (8 * last)) as $piece);
        }};
    }
    // SAFETY: each piece lies within `count` bytes.
    unsafe {
        match count {
            16.. => to.cast::<u128>().write_unaligned(bytes),
            8.. => ends!(u64),
            4.. => ends!(u32),
            2.. => ends!(u16),
            1 => ends!(u8),
            0 => {}
        }
    }
}
