//! The weights being trained, kept apart from the decoder so that one decoder serves the policy and its reference.

use candle_core::{Device, Result, Tensor};

use super::TensorFiles;
use crate::kernels::Kernels;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ParamId(pub(super) usize);

#[derive(Clone, Debug)]
pub struct ParamInfo {
    /// Its name in a saved adapter or model.
    pub name: String,
    pub shape: Vec<usize>,
}

impl ParamInfo {
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }
}

/// f32 tensors, in the order of [`super::Blueprint::trainable`]. An empty set switches the adapter off.
#[derive(Default)]
pub struct Params(pub Vec<Tensor>);

impl Params {
    pub fn read(files: &TensorFiles, layout: &[ParamInfo], device: &Device) -> anyhow::Result<Self> {
        layout.iter().map(|info| files.tensor(&info.name, &info.shape, device)).collect::<anyhow::Result<_>>().map(Self)
    }

    pub fn named<'a>(&'a self, layout: &'a [ParamInfo]) -> impl Iterator<Item = (String, &'a Tensor)> {
        layout.iter().map(|info| info.name.clone()).zip(&self.0)
    }

    /// Shares no memory with `self`, which the optimizer overwrites.
    pub fn snapshot(&self) -> Result<Self> {
        self.0.iter().map(Tensor::copy).collect::<Result<_>>().map(Self)
    }
}

impl std::ops::Index<ParamId> for Params {
    type Output = Tensor;

    fn index(&self, id: ParamId) -> &Tensor {
        &self.0[id.0]
    }
}

/// A sum of gradients for each parameter. `None` is zero.
pub struct Grads(pub Vec<Option<Tensor>>);

impl Grads {
    pub fn zero(params: &Params) -> Self {
        Self(vec![None; params.0.len()])
    }

    pub fn norm(&self, kernels: &dyn Kernels) -> Result<f64> {
        Ok(kernels
            .sums_of_squares(&Vec::from_iter(self.0.iter().flatten()))?
            .iter()
            .fold(0.0, |sum, squares| sum + squares)
            .sqrt())
    }

    /// Replaces a sum with what `add` makes of it.
    pub(super) fn update(&mut self, id: ParamId, add: impl FnOnce(Option<Tensor>) -> Result<Tensor>) -> Result<()> {
        self.0[id.0] = Some(add(self.0[id.0].take())?);
        Ok(())
    }
}
