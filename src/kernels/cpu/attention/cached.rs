//! Keys or values as the KV cache holds them: in f32 or in bf16.

use std::ops::Range;

use candle_core::{CpuStorage, Layout, Result, Storage, StorageRef, Tensor, bail};

use crate::kernels::cpu::arch;

/// A read lock on them.
pub struct Cached<'a> {
    storage: StorageRef<'a>,
    layout: &'a Layout,
}

impl<'a> Cached<'a> {
    pub fn of(tensor: &'a Tensor) -> Result<Self> {
        let (storage, layout) = tensor.storage_and_layout();
        if !tensor.is_contiguous() || !matches!(*storage, Storage::Cpu(CpuStorage::F32(_) | CpuStorage::BF16(_))) {
            bail!("the CPU kernels take contiguous keys and values in f32 or bf16")
        }
        Ok(Self { storage, layout })
    }

    /// One head's rows lie far apart, which the hardware does not foresee.
    #[inline(always)]
    pub fn prefetch(&self, rows: Range<usize>, cols: Range<usize>) {
        let (start, size): (*const u8, _) = match &*self.storage {
            Storage::Cpu(CpuStorage::F32(all)) => (all.as_ptr().cast(), 4),
            Storage::Cpu(CpuStorage::BF16(all)) => (all.as_ptr().cast(), 2),
            _ => unreachable!("checked when locked"),
        };
        for row in rows {
            let first =
                start.wrapping_add(size * (self.layout.start_offset() + row * self.layout.dims()[1] + cols.start));
            for line in 0..(first.addr() % 64 + size * cols.len()).div_ceil(64) {
                arch::prefetch(first.wrapping_add(64 * line).cast());
            }
        }
    }

    /// Copies a block into rows of `out` that lie `step` apart.
    #[inline(always)]
    pub fn widen(&self, rows: Range<usize>, cols: Range<usize>, out: &mut [f32], step: usize) {
        match &*self.storage {
            Storage::Cpu(CpuStorage::F32(all)) => self.copy(all, rows, cols, out, step, |value| value),
            Storage::Cpu(CpuStorage::BF16(all)) => {
                self.copy(all, rows, cols, out, step, |value| f32::from_bits(u32::from(value.to_bits()) << 16))
            }
            _ => unreachable!("checked when locked"),
        }
    }

    #[inline(always)]
    fn copy<T: Copy>(
        &self,
        all: &[T],
        rows: Range<usize>,
        cols: Range<usize>,
        out: &mut [f32],
        step: usize,
        widen: impl Fn(T) -> f32,
    ) {
        let width = self.layout.dims()[1];
        for (row, out) in rows.zip(out.chunks_mut(step)) {
            let values = &all[self.layout.start_offset() + row * width..][cols.clone()];
            for (out, value) in out.iter_mut().zip(values) {
                *out = widen(*value);
            }
        }
    }
}
