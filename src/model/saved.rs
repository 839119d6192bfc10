//! A rollout's activations, saved so that training on it needs no forward pass of its own.
//!
//! Decoding computes a token of many sequences at a time, and the backward pass wants whole sequences. So each pass is
//! saved as it comes, and a sequence is a list of rows in those.

use std::sync::Arc;

use candle_core::{DType, Result, Tensor};

use super::Policy;
use super::blocks::{Activation, Activations};
use crate::kernels::Precision;

pub(super) struct SavedPass {
    pub blocks: Vec<Activations>,
    /// The last block's output. A prefill has none.
    pub hidden: Option<Tensor>,
}

/// With bf16 products, what only feeds such products or a norm's gradient is kept in bf16, as PyTorch keeps it.
pub(super) fn save(policy: Policy, activations: &Activations) -> Result<Activations> {
    activations.map(|activation, tensor| match policy.decoder.precision {
        Precision::Bf16 if !activation.is_exact => policy.kernels().cast(tensor, DType::BF16),
        _ => Ok(tensor.clone()),
    })
}

/// One token's activations. Its pass's memory is freed with the last of its rows.
#[derive(Clone)]
pub struct SavedRow {
    pub(super) pass: Arc<SavedPass>,
    pub(super) row: usize,
}

/// The rows of one training pass. They are all of prompts, or all of completions.
pub(super) struct SavedRows<'a>(pub Vec<&'a SavedRow>);

impl SavedRows<'_> {
    fn pick(&self, policy: Policy, tensor: impl Fn(&SavedPass) -> &Tensor) -> Result<Tensor> {
        policy.kernels().gather(&Vec::from_iter(self.0.iter().map(|saved| (tensor(&saved.pass), saved.row))))
    }

    pub fn hidden(&self, policy: Policy) -> Result<Tensor> {
        self.pick(policy, |pass| pass.hidden.as_ref().expect("completions are decoded"))
    }

    pub fn gather(&self, policy: Policy, block: usize, activation: Activation) -> Result<Tensor> {
        self.pick(policy, |pass| &pass.blocks[block][activation])
    }

    pub fn of_block(&self, policy: Policy, block: usize) -> Result<Activations> {
        self.0[0].pass.blocks[block].map(|activation, _| self.gather(policy, block, activation))
    }
}
