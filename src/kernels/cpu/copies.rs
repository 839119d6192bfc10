//! Saves activations in bf16, and gathers rows of many saved tensors.

use std::mem::MaybeUninit;

use candle_core::{CpuStorage, Result, Storage, Tensor};
use half::bf16;

use super::convert::bf16_bits;
use super::view::{Floats, fresh};
use crate::kernels::thread_pool;

/// The rows in one task of a gather, and the values in one of a conversion.
const BAND: usize = 8;
const TASK: usize = 1 << 14;

#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,fma"))]
pub fn to_bf16(x: &Tensor) -> Result<Tensor> {
    let values = Floats::of(x)?;
    let write = |(out, values): (&mut [MaybeUninit<bf16>], &[f32])| {
        for (out, value) in out.iter_mut().zip(values) {
            out.write(bf16::from_bits((bf16_bits(*value) >> 16) as u16));
        }
    };
    // SAFETY: the result is as long as `values`.
    unsafe { fresh(x.shape(), |out| thread_pool::each(out.chunks_mut(TASK).zip(values.chunks(TASK)), write)) }
}

#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,fma"))]
pub fn gather(rows: &[(&Tensor, usize)]) -> Result<Tensor> {
    let width = rows[0].0.dim(1)?;
    let write = |(rows, out): (&[(&Tensor, usize)], &mut [MaybeUninit<f32>])| {
        for ((tensor, row), out) in rows.iter().zip(out.chunks_mut(width)) {
            let (storage, layout) = tensor.storage_and_layout();
            let start = layout.start_offset() + row * layout.stride()[0];
            match &*storage {
                Storage::Cpu(CpuStorage::F32(values)) => {
                    out.write_copy_of_slice(&values[start..][..width]);
                }
                Storage::Cpu(CpuStorage::BF16(values)) => {
                    for (out, value) in out.iter_mut().zip(&values[start..][..width]) {
                        out.write(f32::from_bits(u32::from(value.to_bits()) << 16));
                    }
                }
                _ => unreachable!("activations are saved in f32 or bf16"),
            }
        }
    };
    // SAFETY: each row is written whole.
    unsafe {
        fresh((rows.len(), width), |out| thread_pool::each(rows.chunks(BAND).zip(out.chunks_mut(BAND * width)), write))
    }
}
