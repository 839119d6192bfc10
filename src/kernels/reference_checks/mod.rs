//! Compares fast kernels with the portable reference on the CPU: briefly at start-up, and thoroughly in tests.

mod cases;

use candle_core::{Device, Result, Tensor, bail};
use serde::Serialize;

use self::cases::{FLOATS, On, QUANTIZED, Results};
use super::portable::Portable;
use super::{Kernels, Precision, Stored};

/// Tensor cores do not round their sums to nearest, so this is looser than the tests' bound.
const TOLERANCE: f32 = 2e-4;
/// candle lets cuBLAS round the operands of a portable f32 product to ten bits.
const FALLBACK_TOLERANCE: f32 = 2e-3;

/// What is checked as one, and falls back as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    Products,
    Dequantize,
    Add,
    Projections,
    RmsNorm,
    Rope,
    Glu,
    Attention,
    Dropout,
    Logprobs,
    Sampling,
    SumOfSquares,
    Adamw,
    #[serde(rename = "adamw_8bit")]
    Adamw8bit,
    Graphs,
}

impl Operation {
    /// Each after those that its case relies on.
    pub const ALL: [Self; 15] = [
        Self::Products,
        Self::Dequantize,
        Self::Add,
        Self::Projections,
        Self::RmsNorm,
        Self::Rope,
        Self::Glu,
        Self::Attention,
        Self::Dropout,
        Self::Logprobs,
        Self::Sampling,
        Self::SumOfSquares,
        Self::Adamw,
        Self::Adamw8bit,
        Self::Graphs,
    ];
    /// Those that a recorded decoding step consists of.
    #[cfg(any(feature = "cuda", test))]
    pub const IN_GRAPHS: &[Self] = Self::ALL.split_at(8).0;
}

/// One operation on small inputs that still cross every tile's edge.
pub fn check(kernels: &dyn Kernels, operation: Operation, precision: Precision, head_dim: usize) -> Result<()> {
    let (rows, heads, sides) = ((3, 5, 70), (6, 2, head_dim), [11, 128, 40]);
    let all = |results: &mut dyn Iterator<Item = Results>| Ok(results.collect::<Result<Vec<_>>>()?.concat());
    let case = |on: On| match operation {
        Operation::Products => all(&mut FLOATS
            .iter()
            .map(|encode| on.frozen(sides, precision, *encode))
            .chain([on.products(sides, precision)])),
        Operation::Dequantize => all(&mut QUANTIZED.iter().map(|encode| on.frozen(sides, precision, *encode))),
        Operation::Add => on.add(rows),
        Operation::Projections => on.projections([35, 192, 70, 18], precision, Stored::to_bf16),
        Operation::RmsNorm => on.rms_norm(rows),
        Operation::Rope => on.rope(rows),
        Operation::Glu => on.glu(rows),
        Operation::Attention => Ok([
            on.attention(heads, &[(2, 0..40), (33, 0..40), (3, 40..41)], Some(50))?,
            on.cached_attention(heads, 2, 0, None)?,
        ]
        .concat()),
        Operation::Dropout => on.dropout(rows),
        Operation::Logprobs => on.logprobs(600),
        Operation::Sampling => on.sampling(600),
        Operation::SumOfSquares => on.sum_of_squares((9, 5, 70)),
        Operation::Adamw => on.adamw(rows),
        Operation::Adamw8bit => on.adamw_8bit(rows),
        Operation::Graphs => on.graph(precision),
    };
    agree(kernels, &case, if kernels.fallbacks().is_empty() { TOLERANCE } else { FALLBACK_TOLERANCE })
}

fn agree(kernels: &dyn Kernels, case: &dyn Fn(On) -> Results, tolerance: f32) -> Result<()> {
    for (index, (got, want)) in case(On(kernels))?.iter().zip(case(On(&Portable::CPU))?).enumerate() {
        let size = |x: &Tensor| x.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>();
        let error = size(&(got.to_device(&Device::Cpu)? - &want)?)? / size(&want)?.max(1e-20);
        if error.is_nan() || error > tolerance {
            bail!("its result {index} differs from the portable backend's by {error:e}")
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests;
