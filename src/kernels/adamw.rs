//! The operands of an AdamW update.

use candle_core::{Result, Tensor};

use super::Moments8bit;

/// The scalars of one update.
#[derive(Clone, Copy, Debug)]
pub struct AdamStep {
    pub gradient_scale: f32,
    pub beta1: f64,
    pub beta2: f64,
    pub epsilon: f32,
    /// `learning_rate / (1 - beta1^t)`
    pub step_size: f32,
    /// `1 / sqrt(1 - beta2^t)`
    pub root_correction: f32,
}

/// The first and the second moment.
pub enum Moments {
    Wide([Tensor; 2]),
    EightBit([Moments8bit; 2]),
}

/// One tensor's share of an update.
pub struct Update<'a> {
    pub weight: &'a mut Tensor,
    pub gradient: Tensor,
    pub moments: &'a mut Moments,
    /// `1 - learning_rate * weight_decay`
    pub shrink: f32,
}

impl Update<'_> {
    /// Lets `update` change the weight and the moments, which it gets in 32 bits.
    pub(super) fn widened(
        self,
        update: impl FnOnce(&mut Tensor, &Tensor, &mut [Tensor; 2]) -> Result<()>,
    ) -> Result<()> {
        match self.moments {
            Moments::Wide(wide) => update(self.weight, &self.gradient, wide),
            Moments::EightBit(narrow) => {
                let mut wide = Moments8bit::widen(narrow, self.weight)?;
                update(self.weight, &self.gradient, &mut wide)?;
                Moments8bit::of(&wide).map(|rounded| *narrow = rounded)
            }
        }
    }
}
