//! Puts activations away in one tensor, and gathers rows of many such tensors.

use std::mem::MaybeUninit;
use std::ops::Range;

use candle_core::{CpuStorage, DType, Result, Storage, Tensor, WithDType, bail};
use half::bf16;

use super::convert::bf16_bits;
use super::view::{Floats, View, fresh};
use crate::kernels::thread_pool;

/// The rows in one task.
const BAND: usize = 8;

#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,fma"))]
pub fn stow(parts: &[&Tensor], dtype: DType) -> Result<Tensor> {
    let locks = parts.iter().map(|part| Floats::of(part)).collect::<Result<Vec<_>>>()?;
    let parts = locks.iter().map(Floats::view).collect::<Result<Vec<_>>>()?;
    match dtype {
        DType::BF16 => side_by_side(&parts, |value| bf16::from_bits((bf16_bits(value) >> 16) as u16)),
        DType::F32 => side_by_side(&parts, |value| value),
        _ => bail!("the CPU kernels do not stow {dtype:?}"),
    }
}

#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,fma"))]
fn side_by_side<T: WithDType>(parts: &[View], narrow: impl Fn(f32) -> T + Sync) -> Result<Tensor> {
    let width: usize = parts.iter().map(|part| part.cols).sum();
    let write = |(band, out): (usize, &mut [MaybeUninit<T>])| {
        for (row, mut out) in (band * BAND..).zip(out.chunks_mut(width)) {
            for part in parts {
                for (out, value) in out.iter_mut().zip(part.row(row)) {
                    out.write(narrow(*value));
                }
                out = &mut out[part.cols..];
            }
        }
    };
    // SAFETY: the parts' widths add up to a row's.
    unsafe { fresh((parts[0].rows, width), |out| thread_pool::each(out.chunks_mut(BAND * width).enumerate(), write)) }
}

#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,fma"))]
pub fn fetch(rows: &[(&Tensor, usize)], columns: Range<usize>) -> Result<Tensor> {
    let width = columns.len();
    let write = |(rows, out): (&[(&Tensor, usize)], &mut [MaybeUninit<f32>])| {
        for ((shelf, row), out) in rows.iter().zip(out.chunks_mut(width)) {
            let (storage, layout) = shelf.storage_and_layout();
            let start = layout.start_offset() + row * layout.stride()[0] + columns.start;
            match &*storage {
                Storage::Cpu(CpuStorage::F32(values)) => {
                    out.write_copy_of_slice(&values[start..][..width]);
                }
                Storage::Cpu(CpuStorage::BF16(values)) => {
                    for (out, value) in out.iter_mut().zip(&values[start..][..width]) {
                        out.write(f32::from_bits(u32::from(value.to_bits()) << 16));
                    }
                }
                _ => unreachable!("`stow` makes no others"),
            }
        }
    };
    // SAFETY: each row is written whole.
    unsafe {
        fresh((rows.len(), width), |out| thread_pool::each(rows.chunks(BAND).zip(out.chunks_mut(BAND * width)), write))
    }
}
