//! The pieces that hold weights, each with its backward pass. Only trained weights get a gradient.

use candle_core::{Result, Tensor};

use super::decoder::Policy;
use super::params::{Grads, ParamId};
use crate::kernels::{Frozen, LowRank, Precision, Projection, Weight};
use crate::math::seed::Seed;

/// `[outputs, inputs]`
pub enum Matrix {
    Frozen(Box<dyn Frozen>),
    Trained(ParamId),
}

impl Matrix {
    fn get<'a>(&'a self, policy: Policy<'a>) -> Weight<'a> {
        match self {
            Self::Frozen(weight) => Weight::Frozen(&**weight),
            Self::Trained(id) => Weight::Trained(&policy.params[*id], policy.decoder.precision),
        }
    }

    pub fn forward(&self, policy: Policy, x: &Tensor) -> Result<Tensor> {
        self.get(policy).forward(policy.kernels(), x)
    }

    /// Returns `onto` plus the gradient of `x`.
    pub fn backward(
        &self,
        policy: Policy,
        x: &Tensor,
        dy: &Tensor,
        onto: Option<Tensor>,
        grads: &mut Grads,
    ) -> Result<Tensor> {
        match self {
            Self::Frozen(weight) => weight.backward(dy, onto),
            Self::Trained(id) => {
                grads.update(*id, |sum| policy.kernels().matmul(&dy.t()?, x, policy.decoder.precision, sum))?;
                policy.kernels().matmul(dy, &policy.params[*id], policy.decoder.precision, onto)
            }
        }
    }

    pub fn look_up(&self, policy: Policy, tokens: &[u32]) -> Result<Tensor> {
        match self {
            Self::Frozen(weight) => weight.rows(tokens),
            Self::Trained(id) => policy.params[*id].index_select(&Tensor::new(tokens, policy.params[*id].device())?, 0),
        }
    }

    pub fn look_up_backward(&self, policy: Policy, tokens: &[u32], dy: &Tensor, grads: &mut Grads) -> Result<()> {
        let Self::Trained(id) = self else { return Ok(()) };
        let rows = Tensor::new(tokens, dy.device())?.unsqueeze(1)?.broadcast_as(dy.shape())?.contiguous()?;
        grads.update(*id, |sum| {
            let sum = sum.map_or_else(|| policy.params[*id].zeros_like(), Ok)?;
            sum.scatter_add_set(&rows, dy, 0).map(|()| sum)
        })
    }
}

pub enum Vector {
    Frozen(Tensor),
    Trained(ParamId),
}

impl Vector {
    fn get<'a>(&'a self, policy: Policy<'a>) -> &'a Tensor {
        match self {
            Self::Frozen(tensor) => tensor,
            Self::Trained(id) => &policy.params[*id],
        }
    }

    /// If the vector is trained, adds up `contributions`, a stretch of its length at a time.
    fn accumulate(
        &self,
        policy: Policy,
        grads: &mut Grads,
        contributions: impl FnOnce() -> Result<Tensor>,
    ) -> Result<()> {
        let Self::Trained(id) = self else { return Ok(()) };
        let rows = contributions()?.reshape(((), policy.params[*id].elem_count()))?;
        let ones = Tensor::ones((1, rows.dim(0)?), rows.dtype(), rows.device())?;
        grads.update(*id, |sum| {
            let sum = sum.map(|sum| sum.unsqueeze(0)).transpose()?;
            policy.kernels().matmul(&ones, &rows, Precision::F32, sum)?.squeeze(0)
        })
    }
}

pub struct Norm(pub Vector);

impl Norm {
    pub fn forward(&self, policy: Policy, x: &Tensor) -> Result<Tensor> {
        policy.kernels().rms_norm(x, self.0.get(policy), policy.decoder.shape.rms_norm_eps)
    }

    pub fn backward(&self, policy: Policy, x: &Tensor, dy: Tensor, grads: &mut Grads) -> Result<Tensor> {
        let (weight, epsilon) = (self.0.get(policy), policy.decoder.shape.rms_norm_eps);
        self.0.accumulate(policy, grads, || policy.kernels().rms_norm(x, &weight.ones_like()?, epsilon)? * &dy)?;
        policy.kernels().rms_norm_backward(x, weight, epsilon, dy)
    }
}

/// Adds `scale · x Aᵀ Bᵀ`, always in f32.
pub struct Adapter {
    pub a: ParamId,
    pub b: ParamId,
    pub scale: f64,
    pub dropout: f64,
}

impl Adapter {
    /// Under dropout, the mask and the masked input.
    fn masked(&self, policy: Policy, x: &Tensor, tokens: Option<&[Seed]>) -> Result<Option<(Tensor, Tensor)>> {
        let Some(tokens) = tokens.filter(|_| self.dropout > 0.0) else { return Ok(None) };
        let seeds = Vec::from_iter(tokens.iter().map(|token| token.at(self.a.0)));
        let mask = policy.kernels().dropout_mask(&seeds, x.dim(1)?, self.dropout)?;
        (x * &mask).map(|masked| Some((mask, masked)))
    }
}

pub struct Linear {
    pub weight: Matrix,
    pub bias: Option<Vector>,
    pub adapter: Option<Adapter>,
}

impl Linear {
    /// Each layer's output, plus the `residual`. `tokens` seeds the dropout. Without it there is none.
    pub fn forward<const N: usize>(
        layers: [&Self; N],
        policy: Policy,
        (x, tokens): (&Tensor, Option<&[Seed]>),
        residual: Option<&Tensor>,
    ) -> Result<[Tensor; N]> {
        let low_rank = |adapter: &Adapter| -> Result<_> {
            let masked = adapter.masked(policy, x, tokens)?.map(|(_, masked)| masked);
            Ok(LowRank { a: &policy.params[adapter.a], b: &policy.params[adapter.b], scale: adapter.scale, masked })
        };
        let projections = layers.into_iter().map(|Self { weight, bias, adapter }| {
            let adapter = adapter.as_ref().filter(|_| !policy.params.0.is_empty()).map(low_rank).transpose()?;
            Ok(Projection { weight: weight.get(policy), bias: bias.as_ref().map(|bias| bias.get(policy)), adapter })
        });
        let outputs = policy.kernels().project(x, &projections.collect::<Result<Vec<_>>>()?, residual)?;
        Ok(outputs.try_into().expect("each projection has an output"))
    }

    /// Returns `onto` plus the gradient of `x`.
    pub fn backward(
        &self,
        policy: Policy,
        (x, tokens): (&Tensor, Option<&[Seed]>),
        dy: &Tensor,
        onto: Option<Tensor>,
        grads: &mut Grads,
    ) -> Result<Tensor> {
        let dx = self.weight.backward(policy, x, dy, onto, grads)?;
        self.bias.iter().try_for_each(|bias| bias.accumulate(policy, grads, || Ok(dy.clone())))?;
        let Some(adapter) = &self.adapter else { return Ok(dx) };
        let matmul = |a: &Tensor, b: &Tensor, onto| policy.kernels().matmul(a, b, Precision::F32, onto);
        let (mask, masked) = adapter.masked(policy, x, tokens)?.unzip();
        let x = masked.as_ref().unwrap_or(x);
        let low = policy.kernels().scaled_matmul(x, &policy.params[adapter.a].t()?, adapter.scale)?;
        let d_low = policy.kernels().scaled_matmul(dy, &policy.params[adapter.b], adapter.scale)?;
        grads.update(adapter.b, |sum| matmul(&dy.t()?, &low, sum))?;
        grads.update(adapter.a, |sum| matmul(&d_low.t()?, x, sum))?;
        match mask {
            Some(mask) => policy.kernels().add(dx, &(matmul(&d_low, &policy.params[adapter.a], None)? * mask)?),
            None => matmul(&d_low, &policy.params[adapter.a], Some(dx)),
        }
    }
}
