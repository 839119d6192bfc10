//! AdamW's moments in 8 bits, and the portable way in and out of them, which goes through the host.

use candle_core::{Device, Result, Tensor};

use crate::kernels::quant::{BYTE_BLOCK, Blockwise, SIGNED, UNSIGNED};

/// One moment, as [`Blockwise`] holds it. The first uses the signed code book, and the second the unsigned one.
pub struct Moments8bit {
    pub codes: Tensor,
    pub scales: Tensor,
}

impl Moments8bit {
    fn new(codes: Vec<u8>, scales: Vec<f32>, device: &Device) -> Result<Self> {
        Ok(Self { codes: Tensor::new(codes, device)?, scales: Tensor::new(scales, device)? })
    }

    pub fn zeros(count: usize, device: &Device) -> Result<[Self; 2]> {
        let zeros = |code| Self::new(vec![code; count], vec![0.0; count.div_ceil(BYTE_BLOCK)], device);
        Ok([zeros(SIGNED.nearest(0.0))?, zeros(UNSIGNED.nearest(0.0))?])
    }

    pub(in crate::kernels) fn of([first, second]: &[Tensor; 2]) -> Result<[Self; 2]> {
        let signed = Blockwise::encode(&first.flatten_all()?.to_vec1()?, &SIGNED, |value| SIGNED.nearest(value));
        // A second moment that rounded to zero would turn the next small gradient into a huge step.
        let never_zero = |value: f32| UNSIGNED.nearest(value).max(u8::from(value > 0.0));
        let unsigned = Blockwise::encode(&second.flatten_all()?.to_vec1()?, &UNSIGNED, never_zero);
        let device = first.device();
        Ok([Self::new(signed.codes, signed.scales, device)?, Self::new(unsigned.codes, unsigned.scales, device)?])
    }

    pub(in crate::kernels) fn widen([first, second]: &[Self; 2], like: &Tensor) -> Result<[Tensor; 2]> {
        let widen = |Self { codes, scales }: &Self, book| {
            let values = Blockwise { book, codes: codes.to_vec1()?, scales: scales.to_vec1()? }.decode();
            Tensor::from_vec(values, like.shape(), like.device())
        };
        Ok([widen(first, &SIGNED)?, widen(second, &UNSIGNED)?])
    }
}
