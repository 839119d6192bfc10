//! A linear layer on many rows, in three launches: onto the adapter's ranks, the base product, and the remaining terms.

use candle_core::{Result, Tensor};

use super::GpuKernels;
use super::launch::{arguments, require_floats};
use super::products::Weight;
use crate::kernels::{Frozen, LowRank, Precision, Projection};

/// As in `adapters.cuh`.
const ROWS: usize = 32;
const RANKS: usize = 16;
const CHUNK: usize = 128;
const COLUMNS: usize = 64;
/// With fewer blocks than this, several share a row's inputs.
const AMPLE_BLOCKS: usize = if cfg!(test) { 8 } else { 256 };
const MOST_SPLITS: usize = 24;

/// Makes sure that a projection's other terms go with a product of these sides. Returns the adapter's rank, or 0.
pub fn require_terms(
    projection: &Projection,
    residual: Option<&Tensor>,
    [rows, depth, cols]: [usize; 3],
) -> Result<usize> {
    require_floats(cols, projection.bias).and(require_floats(rows * cols, residual))?;
    let Some(LowRank { a, b, masked, .. }) = &projection.adapter else { return Ok(0) };
    let rank = a.dim(0)?;
    require_floats(rank * depth, [*a])
        .and(require_floats(rank * cols, [*b]))
        .and(require_floats(rows * depth, masked))?;
    Ok(rank)
}

impl GpuKernels {
    /// `weights` are those of the `projections`, and share a precision.
    pub(super) fn project_frozen(
        &self,
        x: &Tensor,
        weights: &[&Weight],
        projections: &[Projection],
        residual: Option<&Tensor>,
    ) -> Result<Vec<Tensor>> {
        let (precision, (rows, depth)) = (weights[0].precision, x.dims2()?);
        require_floats(rows * depth, [x])?;
        for (weight, projection) in weights.iter().zip(projections) {
            require_terms(projection, residual, [rows, depth, weight.matrix.rows])?;
        }
        let rounded = if precision == Precision::F32 { x.clone() } else { self.empty(x.shape(), precision.dtype())? };
        let (mut unwritten, mut lows) = ((precision != Precision::F32).then_some(&rounded), Vec::new());
        for Projection { adapter, .. } in projections {
            let low = adapter.as_ref().map(|LowRank { a, masked, .. }| match masked {
                Some(masked) => self.to_ranks(masked, a, None, precision),
                None => self.to_ranks(x, a, unwritten.take(), precision),
            });
            lows.push(low.transpose()?);
        }
        unwritten.iter().try_for_each(|rounded| self.convert(x, None, rounded))?;

        let finish = |((weight, Projection { bias, adapter, .. }), low): ((&&Weight, &Projection), Option<Tensor>)| {
            let y = weight.forward(&rounded)?;
            if bias.is_some() || adapter.is_some() || residual.is_some() {
                let (cols, (splits, _, rank)) = (y.dim(1)?, low.as_ref().map_or(Ok((0, 0, 0)), Tensor::dims3)?);
                let (b, scale) =
                    adapter.as_ref().map_or((None, 0.0), |adapter| (Some(adapter.b), adapter.scale as f32));
                let arguments = arguments![&y, rows, cols, *bias, residual, low.as_ref(), splits, b, rank, scale];
                self.launch("add_terms", [rows.div_ceil(ROWS), cols.div_ceil(COLUMNS), 1], 0, arguments)?;
            }
            Ok(y)
        };
        weights.iter().zip(projections).zip(lows).map(finish).collect()
    }

    /// `x · aᵀ`, as parts that are yet to be added up.
    fn to_ranks(&self, x: &Tensor, a: &Tensor, rounded: Option<&Tensor>, precision: Precision) -> Result<Tensor> {
        let ((rows, depth), rank) = (x.dims2()?, a.dim(0)?);
        let (down, across) = (rows.div_ceil(ROWS), rank.div_ceil(RANKS));
        let splits = (AMPLE_BLOCKS / (down * across)).clamp(1, MOST_SPLITS).min(depth.div_ceil(CHUNK));
        let parts = self.floats((splits, rows, rank))?;
        let arguments = arguments![x, a, rows, depth, rank, &parts, rounded, precision];
        self.launch("to_ranks", [down, across, splits], 0, arguments).map(|()| parts)
    }
}
