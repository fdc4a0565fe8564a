//! The scales and zero points that start each group of a scaled panel.

use graphc_plan::machine::{Groups, ScaleType, ZeroType};
use half::{bf16, f16};

use super::microkernel::MAX_VECTORS;
use crate::simd::Simd;

/// One group's header in f32, for each vector of columns.
#[derive(Clone, Copy)]
pub struct Header<S: Simd> {
    pub scales: [S::Vector; MAX_VECTORS],
    pub zeros: [S::Vector; MAX_VECTORS],
}

impl<S: Simd> Header<S> {
    /// What a panel without headers has.
    #[inline(always)]
    pub fn blank(s: S) -> Self {
        Self { scales: [s.zero(); MAX_VECTORS], zeros: [s.zero(); MAX_VECTORS] }
    }

    /// Reads the header at `at`, in a panel of so many vectors, and moves `at` past it.
    ///
    /// # Safety
    /// It can be read.
    #[inline(always)]
    pub unsafe fn read(s: S, groups: Groups, at: &mut *const u8, vectors: usize) -> Self {
        let (mut header, width) = (Self::blank(s), vectors * S::LANES);
        let (scales, zeros) = (*at, at.wrapping_add(width * groups.scale_bytes()));
        let base = s.splat(groups.zero_base as f32);
        macro_rules! each {
            ($row:ident: $type:ty, |$stored:ident| $value:expr) => {
                unrolled!(for vector in 0..MAX_VECTORS => if vector < vectors {
                    // SAFETY: the caller vouches for the header.
                    let $stored = unsafe { s.load($row.cast::<$type>().add(vector * S::LANES), S::LANES) };
                    header.$row[vector] = $value;
                })
            };
        }
        match groups.scales {
            ScaleType::F32 => each!(scales: f32, |scale| scale),
            ScaleType::F16 => each!(scales: f16, |scale| scale),
            ScaleType::BF16 => each!(scales: bf16, |scale| scale),
        }
        match groups.zeros {
            ZeroType::Uniform => header.zeros = [base; MAX_VECTORS],
            ZeroType::U8 => each!(zeros: u8, |zero| s.add(s.int_to_float(zero), base)),
            ZeroType::F32 => each!(zeros: f32, |zero| s.add(zero, base)),
        }
        *at = at.wrapping_add(width * groups.header_bytes());
        header
    }

    /// The reverse of [`read`](Self::read).
    ///
    /// # Safety
    /// The header can be written.
    #[inline(always)]
    pub unsafe fn write(&self, s: S, groups: Groups, at: &mut *mut u8, vectors: usize) {
        let (width, base) = (vectors * S::LANES, s.splat(groups.zero_base as f32));
        let (scales, zeros) = (*at, at.wrapping_add(width * groups.scale_bytes()));
        for vector in 0..vectors.min(MAX_VECTORS) {
            let (column, scale) = (vector * S::LANES, self.scales[vector]);
            let zero = s.sub(self.zeros[vector], base);
            // SAFETY: the caller vouches for the header.
            unsafe {
                match groups.scales {
                    ScaleType::F32 => s.store(scales.cast::<f32>().add(column), S::LANES, scale),
                    ScaleType::F16 => s.store(scales.cast::<f16>().add(column), S::LANES, scale),
                    ScaleType::BF16 => s.store(scales.cast::<bf16>().add(column), S::LANES, scale),
                }
                match groups.zeros {
                    ZeroType::Uniform => {}
                    ZeroType::U8 => s.store(zeros.add(column), S::LANES, s.truncate_to_int(zero)),
                    ZeroType::F32 => s.store(zeros.cast::<f32>().add(column), S::LANES, zero),
                }
            }
        }
        *at = at.wrapping_add(width * groups.header_bytes());
    }
}
