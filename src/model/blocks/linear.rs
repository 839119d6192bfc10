//! The pieces that hold weights, each with its backward pass. Only trained weights get a gradient.

use candle_core::{Result, Tensor};

use super::Context;
use crate::kernels::{Input, LowRank, Precision, Projection, RmsNorm, Weight};
use crate::model::architecture::TensorId;
use crate::model::decoder::{Held, Policy};
use crate::model::params::{Grads, ParamId};

/// `[outputs, inputs]`
#[derive(Clone, Copy)]
pub struct Matrix(pub TensorId);

impl Matrix {
    fn get(self, policy: Policy<'_>) -> Weight<'_> {
        match policy.held(self.0) {
            Held::Matrix(weight) => Weight::Frozen(&**weight),
            _ => Weight::Trained(policy.tensor(self.0), policy.decoder.precision),
        }
    }

    pub fn forward(self, policy: Policy, x: &Tensor) -> Result<Tensor> {
        match self.get(policy) {
            Weight::Frozen(weight) => weight.forward(x),
            // As a projection of few rows, a GPU reads it without rounding it first.
            weight => {
                let projection = Projection { weight, bias: None, adapter: None };
                Ok(policy.kernels().project(Input::Plain(x), &[projection], None)?.remove(0))
            }
        }
    }

    /// Returns `onto` plus the gradient of `x`.
    pub fn backward(
        self,
        policy: Policy,
        x: &Tensor,
        dy: &Tensor,
        onto: Option<Tensor>,
        grads: &mut Grads,
    ) -> Result<Tensor> {
        if let Some(id) = policy.trained(self.0) {
            grads.update(id, |sum| policy.kernels().matmul(&dy.t()?, x, policy.decoder.precision, sum))?;
        }
        match self.get(policy) {
            Weight::Frozen(weight) => weight.backward(dy, onto),
            Weight::Trained(weight, precision) => policy.kernels().matmul(dy, weight, precision, onto),
        }
    }

    pub fn look_up(self, policy: Policy, tokens: &Tensor) -> Result<Tensor> {
        match self.get(policy) {
            Weight::Frozen(weight) => weight.rows(tokens),
            Weight::Trained(weight, _) => policy.kernels().select_rows(weight, tokens),
        }
    }

    pub fn look_up_backward(self, policy: Policy, tokens: &Tensor, dy: &Tensor, grads: &mut Grads) -> Result<()> {
        let Some(id) = policy.trained(self.0) else { return Ok(()) };
        let rows = tokens.unsqueeze(1)?.broadcast_as(dy.shape())?.contiguous()?;
        let dy = &match policy.architecture().padding_idx {
            Some(padding) => rows.ne(padding)?.where_cond(dy, &dy.zeros_like()?)?,
            None => dy.clone(),
        };
        grads.update(id, |sum| {
            let sum = sum.map_or_else(|| policy.params[id].zeros_like(), Ok)?;
            sum.scatter_add_set(&rows, dy, 0).map(|()| sum)
        })
    }
}

#[derive(Clone, Copy)]
pub struct Vector(pub TensorId);

impl Vector {
    pub fn get(self, policy: Policy<'_>) -> &Tensor {
        policy.tensor(self.0)
    }

    /// If the vector is trained, adds up `contributions`, a stretch of its length at a time.
    pub fn accumulate(
        self,
        policy: Policy,
        grads: &mut Grads,
        contributions: impl FnOnce() -> Result<Tensor>,
    ) -> Result<()> {
        let Some(id) = policy.trained(self.0) else { return Ok(()) };
        let rows = contributions()?.reshape(((), policy.params[id].elem_count()))?;
        let ones = Tensor::ones((1, rows.dim(0)?), rows.dtype(), rows.device())?;
        grads.update(id, |sum| {
            let sum = sum.map(|sum| sum.reshape((1, ()))).transpose()?;
            policy.kernels().matmul(&ones, &rows, Precision::F32, sum)?.reshape(policy.params[id].shape())
        })
    }
}

/// An RMSNorm.
#[derive(Clone, Copy)]
pub struct Norm {
    pub weight: Vector,
    pub offset: f32,
    pub epsilon: f32,
}

impl Norm {
    pub fn get(self, policy: Policy<'_>) -> RmsNorm<'_> {
        RmsNorm { weight: self.weight.get(policy), offset: self.offset, epsilon: self.epsilon }
    }

    pub fn forward(self, policy: Policy, x: &Tensor) -> Result<Tensor> {
        policy.kernels().rms_norm(x, self.get(policy))
    }

    pub fn backward(self, policy: Policy, x: &Tensor, dy: Tensor, grads: &mut Grads) -> Result<Tensor> {
        let norm = self.get(policy);
        self.weight.accumulate(policy, grads, || {
            policy.kernels().rms_norm(x, RmsNorm { weight: &norm.weight.zeros_like()?, offset: 1.0, ..norm })? * &dy
        })?;
        policy.kernels().rms_norm_backward(x, norm, dy)
    }
}

/// LoRA: adds `scale · x Aᵀ Bᵀ`, always in f32.
pub struct Adapter {
    pub a: ParamId,
    pub b: ParamId,
    pub scale: f64,
    pub dropout: f64,
}

impl Adapter {
    /// Under dropout, the mask and the masked input.
    fn masked(&self, context: Context, x: &Tensor) -> Result<Option<(Tensor, Tensor)>> {
        let Some(tokens) = context.pass.dropout().filter(|_| self.dropout > 0.0) else { return Ok(None) };
        let seeds = Vec::from_iter(tokens.iter().map(|token| token.at(self.a.0)));
        let mask = context.kernels().dropout_mask(&seeds, x.dim(1)?, self.dropout)?;
        (x * &mask).map(|masked| Some((mask, masked)))
    }
}

#[derive(Clone, Copy)]
pub struct Linear {
    pub weight: Matrix,
    pub bias: Option<Vector>,
}

impl Linear {
    /// The outputs of layers that share an input, each plus the `residual`.
    pub fn together<const N: usize>(
        layers: [Self; N],
        context: Context,
        x: Input,
        residual: Option<&Tensor>,
    ) -> Result<[Tensor; N]> {
        let policy = context.policy;
        // Dropout needs the input's values.
        let plain = context.pass.dropout().map(|_| x.value(policy.kernels())).transpose()?;
        let x = plain.as_ref().map_or(x, Input::Plain);
        let low_rank = |adapter: &Adapter| -> Result<_> {
            let masked = plain.as_ref().map_or(Ok(None), |x| adapter.masked(context, x))?.map(|(_, masked)| masked);
            Ok(LowRank { a: &policy.params[adapter.a], b: &policy.params[adapter.b], scale: adapter.scale, masked })
        };
        let projections = layers.into_iter().map(|Self { weight, bias }| {
            let adapter = policy.adapter(weight.0).map(low_rank).transpose()?;
            Ok(Projection { weight: weight.get(policy), bias: bias.map(|bias| bias.get(policy)), adapter })
        });
        let outputs = policy.kernels().project(x, &projections.collect::<Result<Vec<_>>>()?, residual)?;
        Ok(outputs.try_into().expect("each projection has an output"))
    }

    pub fn forward(self, context: Context, x: Input, residual: Option<&Tensor>) -> Result<Tensor> {
        Self::together([self], context, x, residual).map(|[y]| y)
    }

    /// Takes layers that share the input `x`, each with its output's gradient. Returns the gradient of `x`.
    pub fn backward_together(
        layers: &[(Self, &Tensor)],
        context: Context,
        x: &Tensor,
        grads: &mut Grads,
    ) -> Result<Tensor> {
        let mut dx = None;
        for (layer, dy) in layers {
            dx = Some(layer.backward_onto(context, x, dy, dx, grads)?);
        }
        Ok(dx.expect("there is a layer"))
    }

    pub fn backward(self, context: Context, x: &Tensor, dy: &Tensor, grads: &mut Grads) -> Result<Tensor> {
        Self::backward_together(&[(self, dy)], context, x, grads)
    }

    fn backward_onto(
        self,
        context: Context,
        x: &Tensor,
        dy: &Tensor,
        onto: Option<Tensor>,
        grads: &mut Grads,
    ) -> Result<Tensor> {
        let (policy, kernels) = (context.policy, context.kernels());
        let dx = self.weight.backward(policy, x, dy, onto, grads)?;
        self.bias.iter().try_for_each(|bias| bias.accumulate(policy, grads, || Ok(dy.clone())))?;
        let Some(adapter) = policy.adapter(self.weight.0) else { return Ok(dx) };
        let matmul = |a: &Tensor, b: &Tensor, onto| kernels.matmul(a, b, Precision::F32, onto);
        let (mask, masked) = adapter.masked(context, x)?.unzip();
        let x = masked.as_ref().unwrap_or(x);
        let low = kernels.scaled_matmul(x, &policy.params[adapter.a].t()?, adapter.scale)?;
        let d_low = kernels.scaled_matmul(dy, &policy.params[adapter.b], adapter.scale)?;
        grads.update(adapter.b, |sum| matmul(&dy.t()?, &low, sum))?;
        grads.update(adapter.a, |sum| matmul(&d_low.t()?, x, sum))?;
        match mask {
            Some(mask) => kernels.add(dx, &(matmul(&d_low, &policy.params[adapter.a], None)? * mask)?),
            None => matmul(&d_low, &policy.params[adapter.a], Some(dx)),
        }
    }
}
