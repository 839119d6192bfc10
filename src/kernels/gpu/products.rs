//! Matrix products on cuBLAS. Operands are rounded, or expanded from their codes, into memory that lasts one product.

use candle_core::{DType, Result, Tensor, bail};

use super::GpuKernels;
use super::driver::{Gemm, Operand};
use super::launch::arguments;
use crate::kernels::device_weight::{Codes, DeviceWeight};
use crate::kernels::{Frozen, Precision};

fn precision_of(tensor: &Tensor) -> Precision {
    match tensor.dtype() {
        DType::BF16 => Precision::Bf16,
        DType::F16 => Precision::F16,
        _ => Precision::F32,
    }
}

impl GpuKernels {
    /// Copies `from`, or those `rows` of it, into the type of `to`.
    pub(super) fn convert(&self, from: &Tensor, rows: Option<&Tensor>, to: &Tensor) -> Result<()> {
        let arguments = arguments![from, precision_of(from), rows, to.dim(1)?, to, precision_of(to)];
        self.each_value("convert", to.elem_count(), arguments)
    }

    /// cuBLAS reads our rows as columns, so it sees each matrix transposed. The tensor keeps the operand alive.
    fn operand(&self, matrix: &Tensor, precision: Precision) -> Result<(Operand, Tensor)> {
        let transposed = !matrix.is_contiguous();
        let mut memory = if transposed { matrix.t()?.contiguous()? } else { matrix.clone() };
        if precision_of(&memory) != precision {
            let rounded = self.driver.empty(memory.shape().clone(), precision.dtype())?;
            self.convert(&memory, None, &rounded)?;
            memory = rounded;
        }
        Ok((Operand { address: self.address(&memory)?, transposed, leading: memory.dim(1)? }, memory))
    }

    /// `onto + alpha · left · right`, which to cuBLAS is `rightᵀ · leftᵀ`.
    pub(super) fn product(
        &self,
        left: &Tensor,
        right: &Tensor,
        alpha: f32,
        precision: Precision,
        onto: Option<Tensor>,
    ) -> Result<Tensor> {
        let ((rows, depth), cols, beta) = (left.dims2()?, right.dim(1)?, f32::from(onto.is_some()));
        let out = onto.map_or_else(|| self.floats((rows, cols)), Ok)?;
        if right.dim(0)? != depth || out.dims() != [rows, cols] {
            bail!("cannot multiply {:?} by {:?} onto {:?}", left.shape(), right.shape(), out.shape())
        }
        let ((a, _right), (b, _left)) = (self.operand(right, precision)?, self.operand(left, precision)?);
        let gemm = Gemm { m: cols, n: rows, k: depth, precision, alpha, a, b, beta, c: self.address(&out)? };
        // SAFETY: the shapes were checked above.
        unsafe { self.driver.gemm(gemm) }.map(|()| out)
    }
}

pub struct Weight {
    pub gpu: GpuKernels,
    pub matrix: DeviceWeight,
    pub precision: Precision,
}

impl Weight {
    fn floats(&self) -> Result<Tensor> {
        let DeviceWeight { rows, cols, values, codes } = &self.matrix;
        let Some(Codes { table, per_row, scales, nested }) = codes else { return Ok(values.clone()) };
        let floats = self.gpu.driver.empty((*rows, *cols).into(), self.precision.dtype())?;
        let arguments = arguments![
            values,
            table,
            table.dim(1)?,
            values.dim(1)? / per_row,
            scales,
            nested.as_ref().map(|nested| &nested.codes),
            nested.as_ref().map(|nested| &nested.book),
            nested.as_ref().map_or(0.0, |nested| nested.offset),
            &floats,
            self.precision,
        ];
        self.gpu.each_value("dequantize", values.elem_count(), arguments).map(|()| floats)
    }
}

impl Frozen for Weight {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.gpu.product(x, &self.floats()?.t()?, 1.0, self.precision, None)
    }

    fn backward(&self, dy: &Tensor, onto: Option<Tensor>) -> Result<Tensor> {
        self.gpu.product(dy, &self.floats()?, 1.0, self.precision, onto)
    }

    fn rows(&self, ids: &[u32]) -> Result<Tensor> {
        if self.matrix.codes.is_some() {
            return self.matrix.rows(ids);
        }
        if let Some(id) = ids.iter().find(|&&id| id as usize >= self.matrix.rows) {
            bail!("the embedding has no token {id}")
        }
        let rows = self.gpu.floats((ids.len(), self.matrix.cols))?;
        self.gpu.convert(&self.matrix.values, Some(&Tensor::new(ids, rows.device())?), &rows).map(|()| rows)
    }
}
