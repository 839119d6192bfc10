//! One decoder layer, in the two halves on either side of attention. The decoder runs attention
//! between them, since it knows where the keys are.

use candle_core::{Result, Tensor};

use super::decoder::{Pass, Policy};
use super::linear::{Linear, Norm};
use super::params::Grads;
use crate::kernels::{Kv, Rotation};

pub struct Layer {
    pub input_layernorm: Norm,
    pub q_proj: Linear,
    pub k_proj: Linear,
    pub v_proj: Linear,
    pub q_norm: Option<Norm>,
    pub k_norm: Option<Norm>,
    pub o_proj: Linear,
    pub post_attention_layernorm: Norm,
    pub gate_proj: Linear,
    pub up_proj: Linear,
    pub down_proj: Linear,
}

/// What every layer of one pass works with.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub policy: Policy<'a>,
    pub pass: &'a Pass,
    pub rotation: &'a Rotation,
}

/// The first half's results. Whatever is cheap to recompute, such as a norm's output, is not kept.
pub struct Projected {
    pub queries: Tensor,
    pub kv: Kv,
    /// Queries and keys before their own norms, if the model has those.
    pub unnormalized: [Option<Tensor>; 2],
}

/// What the second half's backward pass needs.
pub struct Mixed {
    /// The residual stream between attention and the MLP.
    pub middle: Tensor,
    pub gate: Tensor,
    pub up: Tensor,
}

impl Layer {
    pub fn project(&self, Context { policy, pass, rotation }: Context, x: &Tensor) -> Result<Projected> {
        let x = self.input_layernorm.forward(policy, x)?;
        let [queries, keys, values] =
            Linear::forward([&self.q_proj, &self.k_proj, &self.v_proj], policy, (&x, pass.dropout()), None)?;
        let rotated = |raw: Tensor, norm: &Option<Norm>| {
            let (heads, raw) =
                if let Some(norm) = norm { (norm.forward(policy, &raw)?, Some(raw)) } else { (raw, None) };
            Ok::<_, candle_core::Error>((policy.kernels().rope(heads, rotation, false)?, raw))
        };
        let (queries, raw_queries) = rotated(queries, &self.q_norm)?;
        let (keys, raw_keys) = rotated(keys, &self.k_norm)?;

        Ok(Projected { queries, kv: Kv { keys, values }, unnormalized: [raw_queries, raw_keys] })
    }

    /// Returns the gradient of `x` through this half alone.
    pub fn project_backward(
        &self,
        Context { policy, pass, rotation }: Context,
        (x, projected): (&Tensor, Projected),
        (d_queries, d_kv): (Option<Tensor>, Kv),
        grads: &mut Grads,
    ) -> Result<Tensor> {
        let input = (&self.input_layernorm.forward(policy, x)?, pass.dropout());
        let mut dx = self.v_proj.backward(policy, input, &d_kv.values, None, grads)?;
        let paths = [(&self.q_proj, &self.q_norm, d_queries), (&self.k_proj, &self.k_norm, Some(d_kv.keys))];
        for ((projection, norm, gradient), raw) in paths.into_iter().zip(projected.unnormalized) {
            let Some(gradient) = gradient else { continue };
            let mut gradient = policy.kernels().rope(gradient, rotation, true)?;
            if let Some((norm, raw)) = norm.as_ref().zip(raw) {
                gradient = norm.backward(policy, &raw, gradient, grads)?;
            }
            dx = projection.backward(policy, input, &gradient, Some(dx), grads)?;
        }
        self.input_layernorm.backward(policy, x, dx, grads)
    }

    /// The second half up to its last projection, which the backward pass does not need repeated.
    pub fn mix(&self, Context { policy, pass, .. }: Context, x: &Tensor, attended: &Tensor) -> Result<Mixed> {
        let [middle] = Linear::forward([&self.o_proj], policy, (attended, pass.dropout()), Some(x))?;
        let normalized = self.post_attention_layernorm.forward(policy, &middle)?;
        let [gate, up] =
            Linear::forward([&self.gate_proj, &self.up_proj], policy, (&normalized, pass.dropout()), None)?;
        Ok(Mixed { middle, gate, up })
    }

    pub fn output(&self, Context { policy, pass, .. }: Context, mixed: &Mixed) -> Result<Tensor> {
        let activated = policy.kernels().swiglu(&mixed.gate, &mixed.up)?;
        let [y] = Linear::forward([&self.down_proj], policy, (&activated, pass.dropout()), Some(&mixed.middle))?;
        Ok(y)
    }

    /// Returns the gradients of the residual stream before attention, and of `attended`.
    pub fn mix_backward(
        &self,
        Context { policy, pass, .. }: Context,
        (attended, Mixed { middle, gate, up }): (&Tensor, Mixed),
        dy: Tensor,
        grads: &mut Grads,
    ) -> Result<(Tensor, Tensor)> {
        let (kernels, dropout) = (policy.kernels(), pass.dropout());
        let d_activated = self.down_proj.backward(policy, (&kernels.swiglu(&gate, &up)?, dropout), &dy, None, grads)?;
        let (d_gate, d_up) = kernels.swiglu_backward(gate, up, &d_activated)?;
        drop(d_activated);
        let input = (&self.post_attention_layernorm.forward(policy, &middle)?, dropout);
        let d_normalized = self.gate_proj.backward(policy, input, &d_gate, None, grads)?;
        let d_normalized = self.up_proj.backward(policy, input, &d_up, Some(d_normalized), grads)?;
        let d_middle =
            kernels.add(dy, &self.post_attention_layernorm.backward(policy, &middle, d_normalized, grads)?)?;
        let d_attended = self.o_proj.backward(policy, (attended, dropout), &d_middle, None, grads)?;
        Ok((d_middle, d_attended))
    }
}
