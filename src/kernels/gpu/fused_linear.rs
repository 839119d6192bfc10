//! Linear layers on few rows, in two launches for all that share an input, with the norm or gate before them.

use std::any::Any;

use candle_core::{DType, Result, Tensor};

use super::launch::{Argument, arguments, require_floats};
use super::projection::require_terms;
use super::{GpuKernels, products};
use crate::kernels::device_weight::Codes;
use crate::kernels::{Gate, Input, Precision, Projection, Weight};

/// As in `fused_linear.cuh`.
const MOST_LAYERS: usize = 4;
const INPUT_STRETCH: usize = 512;
const ROWS: usize = 32;
const COLS: usize = 16;
const DEPTH: usize = 64;
/// With more rows than this, cuBLAS takes over: for a 16-bit weight, and for one that has to be converted for it.
const MOST_ROWS: [usize; 2] = [64, 128];

/// A weight as the kernel reads it.
struct Stored<'a> {
    values: &'a Tensor,
    codes: Option<&'a Codes>,
    /// The ending of the kernel's name.
    storage: &'static str,
    precision: Precision,
    shape: (usize, usize),
}

impl<'a> Stored<'a> {
    fn of(weight: Weight<'a>) -> Option<Self> {
        match weight {
            Weight::Trained(values, precision) => {
                let shape = values.dims2().ok().filter(|_| values.dtype() == DType::F32)?;
                Some(Self { values, codes: None, storage: "floats", precision, shape })
            }
            Weight::Frozen(weight) => {
                let products::Weight { matrix, precision, .. } = (weight as &dyn Any).downcast_ref()?;
                let (values, codes) = (&matrix.values, matrix.codes.as_ref());
                let storage = codes.map_or("halves", |codes| if codes.table.dims()[1] == 1 { "int8" } else { "nf4" });
                Some(Self { values, codes, storage, precision: *precision, shape: (matrix.rows, matrix.cols) })
            }
        }
    }
}

impl GpuKernels {
    /// `None` if the fused kernels do not apply.
    pub(super) fn project_fused(
        &self,
        input: Input,
        projections: &[Projection],
        residual: Option<&Tensor>,
    ) -> Result<Option<Vec<Tensor>>> {
        let (x, norm, up, gate) = match input {
            Input::Plain(x) => (x, None, None, Gate::Silu),
            Input::Normalized(x, norm) => (x, Some(norm), None, Gate::Silu),
            Input::Gated(kind, gate, up) => (gate, None, Some(up), kind),
        };
        let ((rows, depth), weights) = (x.dims2()?, projections.iter().map(|projection| Stored::of(projection.weight)));
        let Some(weights) = weights.collect::<Option<Vec<_>>>() else { return Ok(None) };
        let Stored { storage, precision, .. } = weights[0];
        let applies = precision != Precision::F32
            && rows <= MOST_ROWS[usize::from(storage != "halves")]
            && depth.is_multiple_of(DEPTH)
            && weights.len() <= MOST_LAYERS
            && weights
                .iter()
                .all(|weight| (weight.storage, weight.precision, weight.shape.1) == (storage, precision, depth))
            && projections.iter().flat_map(|projection| &projection.adapter).all(|adapter| adapter.masked.is_none())
            && norm.is_none_or(|norm| norm.weight.elem_count() == depth);
        if !applies {
            return Ok(None);
        }
        require_floats(rows * depth, up.into_iter().chain([x]))
            .and(require_floats(depth, norm.map(|norm| norm.weight)))?;

        let (stretches, mut buffers) = (depth.div_ceil(INPUT_STRETCH), Vec::new());
        for (weight, projection) in weights.iter().zip(projections) {
            let rank = require_terms(projection, residual, [rows, depth, weight.shape.0])?;
            let lows = (rank > 0).then(|| self.floats((stretches, rows, rank))).transpose()?;
            buffers.push((self.floats((rows, weight.shape.0))?, lows, rank));
        }
        // The places past the last layer repeat it, and are not read.
        let layer = |index: usize| {
            let index = index.min(weights.len() - 1);
            let (weight, Projection { bias, adapter, .. }, (y, lows, rank)) =
                (&weights[index], &projections[index], &buffers[index]);
            let (a, b) = adapter.as_ref().map(|adapter| (adapter.a, adapter.b)).unzip();
            let (codes, scale) =
                (products::codes(weight.codes), adapter.as_ref().map_or(0.0, |adapter| adapter.scale as f32));
            Argument::Struct(arguments![
                weight.values,
                codes,
                *bias,
                a,
                b,
                lows.as_ref(),
                y,
                weight.shape.0,
                *rank,
                scale
            ])
        };
        let (layers, rounded) =
            (Argument::Struct((0..MOST_LAYERS).map(layer).collect()), self.empty(x.shape(), precision.dtype())?);

        let (offset, epsilon) = norm.map_or((0.0, 0.0), |norm| (norm.offset, norm.epsilon));
        let with_adapters = buffers.iter().rposition(|(_, lows, _)| lows.is_some()).map_or(1, |last| last + 1);
        let mut arguments = arguments![x, depth, norm.map(|norm| norm.weight), offset, epsilon, up, gate as usize];
        arguments.extend(arguments![layers.clone(), &rounded, precision]);
        self.launch("fused_input", [rows, stretches, with_adapters], 0, arguments)?;

        let blocks = [rows.div_ceil(ROWS), weights.iter().map(|weight| weight.shape.0.div_ceil(COLS)).sum(), 1];
        let kernel = format!("fused_product_{}_{storage}", precision.dtype().as_str());
        self.launch(&kernel, blocks, 0, arguments![&rounded, rows, depth, layers, residual])?;
        Ok(Some(buffers.into_iter().map(|(y, ..)| y).collect()))
    }
}
