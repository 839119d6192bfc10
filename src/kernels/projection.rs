//! A linear layer with all its terms. Layers that share an input are computed together.

use std::any::Any;

use candle_core::{Result, Tensor};

use super::{Frozen, Gate, Kernels, Precision, RmsNorm};

/// What goes into linear layers. A backend may fuse the norm or the gate with them.
#[derive(Clone, Copy)]
pub enum Input<'a> {
    Plain(&'a Tensor),
    Normalized(&'a Tensor, RmsNorm<'a>),
    /// As in [`Kernels::glu`].
    Gated(Gate, &'a Tensor, &'a Tensor),
}

impl Input<'_> {
    pub fn value(self, kernels: &(impl Kernels + ?Sized)) -> Result<Tensor> {
        match self {
            Self::Plain(x) => Ok(x.clone()),
            Self::Normalized(x, norm) => kernels.rms_norm(x, norm),
            Self::Gated(kind, gate, up) => kernels.glu(kind, gate, up),
        }
    }
}

/// `x · Wᵀ + bias + adapter`
pub struct Projection<'a> {
    pub weight: Weight<'a>,
    pub bias: Option<&'a Tensor>,
    pub adapter: Option<LowRank<'a>>,
}

#[derive(Clone, Copy)]
pub enum Weight<'a> {
    Frozen(&'a dyn Frozen),
    Trained(&'a Tensor, Precision),
}

/// `scale · x · Aᵀ · Bᵀ`, in f32.
pub struct LowRank<'a> {
    pub a: &'a Tensor,
    pub b: &'a Tensor,
    pub scale: f64,
    /// Under dropout, what takes the place of `x`.
    pub masked: Option<Tensor>,
}

impl Weight<'_> {
    /// `x · Wᵀ`
    fn forward(self, kernels: &(impl Kernels + ?Sized), x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Frozen(weight) => weight.forward(x),
            Self::Trained(weight, precision) => kernels.matmul(x, &weight.t()?, precision, None),
        }
    }
}

/// The weights, if each is frozen as a `T`.
pub fn frozen_as<'a, T: Frozen>(projections: &[Projection<'a>]) -> Option<Vec<&'a T>> {
    let one = |projection: &Projection<'a>| match projection.weight {
        Weight::Frozen(weight) => (weight as &dyn Any).downcast_ref(),
        Weight::Trained(..) => None,
    };
    projections.iter().map(one).collect()
}

/// [`Kernels::project`], one term at a time.
pub fn in_parts(
    kernels: &(impl Kernels + ?Sized),
    x: &Tensor,
    projections: &[Projection],
    residual: Option<&Tensor>,
) -> Result<Vec<Tensor>> {
    let one = |Projection { weight, bias, adapter }: &Projection| {
        let mut y = bias.iter().try_fold(weight.forward(kernels, x)?, |y, bias| kernels.add(y, bias))?;
        if let Some(LowRank { a, b, scale, masked }) = adapter {
            let low = kernels.scaled_matmul(masked.as_ref().unwrap_or(x), &a.t()?, *scale)?;
            y = kernels.matmul(&low, &b.t()?, Precision::F32, Some(y))?;
        }
        residual.iter().try_fold(y, |y, residual| kernels.add(y, residual))
    };
    projections.iter().map(one).collect()
}
