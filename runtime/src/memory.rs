//! Aligned memory, on huge pages where that pays.

use graphc_heuristics::tuning::memory::{HUGE_FROM, TRIM_FROM, TRIM_RATIO};
use graphc_ir::{DType, Result, Tensor, error};
use memmap2::MmapMut;

const HUGE_PAGE: usize = 2 << 20;

#[derive(Debug, Default)]
enum Backing {
    #[default]
    None,
    Heap(Tensor),
    Mapped {
        map: MmapMut,
        start: usize,
    },
}

/// Bytes that start on a cache line, and are zero at first.
#[derive(Debug, Default)]
pub struct Memory {
    backing: Backing,
    len: usize,
    /// The most that has been reserved since the last trim.
    peak: usize,
}

impl Memory {
    /// Allocates `len` bytes.
    pub fn new(len: usize) -> Result<Self> {
        if len < HUGE_FROM {
            return Ok(Self {
                backing: Backing::Heap(Tensor::zeros(DType::U8, &[len])?),
                len,
                peak: len,
            });
        }
        let map =
            (len.checked_add(2 * HUGE_PAGE).and_then(|padded| MmapMut::map_anon(padded).ok()))
                .ok_or_else(|| error!(Limit, "out of memory for {len} bytes"))?;
        // Only advice: without huge pages everything is just a little slower.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        let start = map.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
        Ok(Self { backing: Backing::Mapped { map, start }, len, peak: len })
    }

    /// Makes sure that there are at least `len` bytes. Their contents may be lost.
    pub fn reserve(&mut self, len: usize) -> Result<()> {
        if len > self.len {
            let old = std::mem::take(self).len;
            *self = Self::after(old, len)?;
        }
        self.peak = self.peak.max(len);
        Ok(())
    }

    /// As [`reserve`](Self::reserve), but returns the old memory if there is new.
    pub(crate) fn reserve_anew(&mut self, len: usize) -> Result<Option<Self>> {
        let new = (len > self.len).then(|| Self::after(self.len, len)).transpose()?;
        self.peak = self.peak.max(len);
        Ok(new.map(|new| std::mem::replace(self, new)))
    }

    /// A need that creeps up, as a decoder's does, must not allocate at every call.
    fn after(old: usize, len: usize) -> Result<Self> {
        let memory = Self::new(len.max(2 * old)).or_else(|_| Self::new(len))?;
        Ok(Self { peak: len, ..memory })
    }

    /// Frees it all, if it is large and little of it has been reserved since the last trim.
    pub(crate) fn trim(&mut self) {
        if self.len >= TRIM_FROM && self.len / TRIM_RATIO > self.peak {
            *self = Self::default();
        }
        self.peak = 0;
    }

    /// The first `len` bytes, once there are that many. They hold anything.
    pub fn reserved(&mut self, len: usize) -> Result<&mut [u8]> {
        self.reserve(len)?;
        Ok(&mut self.bytes_mut()[..len])
    }

    /// All the bytes.
    pub fn bytes(&self) -> &[u8] {
        match &self.backing {
            Backing::None => empty(),
            Backing::Heap(tensor) => tensor.bytes(),
            Backing::Mapped { map, start } => &map[*start..][..self.len],
        }
    }

    /// All the bytes, for writing.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        match &mut self.backing {
            Backing::None => empty(),
            Backing::Heap(tensor) => tensor.bytes_mut().expect("the tensor is never shared"),
            Backing::Mapped { map, start } => &mut map[*start..][..self.len],
        }
    }
}

/// No bytes, at an address that suits any element type.
fn empty() -> &'static mut [u8] {
    bytemuck::cast_slice_mut::<u64, u8>(&mut [])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_aligned_and_zero() {
        for len in [1, HUGE_FROM, HUGE_PAGE + 1] {
            let memory = Memory::new(len).unwrap();
            assert_eq!((memory.bytes().as_ptr().addr() % 64, memory.bytes().len()), (0, len));
            assert!(memory.bytes().iter().all(|&byte| byte == 0));
        }
    }

    #[test]
    fn an_impossible_size_is_an_error() {
        for len in [usize::MAX, usize::MAX / 4] {
            assert_eq!(Memory::new(len).unwrap_err().kind(), graphc_ir::ErrorKind::Limit);
        }
    }
}
