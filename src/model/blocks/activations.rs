//! The activations that a block saves for its backward pass, by name.

use candle_core::{Result, Tensor};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Activation {
    name: &'static str,
    /// Whether it stays in f32 when a rollout's activations are kept in bf16.
    pub is_exact: bool,
}

impl Activation {
    pub const fn exact(name: &'static str) -> Self {
        Self { name, is_exact: true }
    }

    pub const fn rounded(name: &'static str) -> Self {
        Self { name, is_exact: false }
    }
}

/// Each has a row for each of a pass's tokens.
#[derive(Default)]
pub struct Activations(Vec<(Activation, Tensor)>);

impl Activations {
    pub fn of(all: impl IntoIterator<Item = (Activation, Tensor)>) -> Self {
        Self(all.into_iter().collect())
    }

    pub fn put(&mut self, activation: Activation, tensor: Tensor) {
        self.0.push((activation, tensor));
    }

    pub fn get(&self, activation: Activation) -> Option<&Tensor> {
        self.0.iter().find(|(other, _)| *other == activation).map(|(_, tensor)| tensor)
    }

    /// Removes it, so that a kernel may overwrite it.
    pub fn take(&mut self, activation: Activation) -> Tensor {
        self.0.swap_remove(self.0.iter().position(|(other, _)| *other == activation).expect("it was saved")).1
    }

    /// The same activations, with other tensors.
    pub fn map(&self, change: impl Fn(Activation, &Tensor) -> Result<Tensor>) -> Result<Self> {
        self.0
            .iter()
            .map(|(activation, tensor)| Ok((*activation, change(*activation, tensor)?)))
            .collect::<Result<_>>()
            .map(Self)
    }

    /// Whether these are all, and have these widths.
    pub fn are(&self, declared: &[(Activation, usize)]) -> bool {
        let is_there = |(activation, width): &(Activation, usize)| {
            self.get(*activation).is_some_and(|tensor| tensor.dims()[1] == *width)
        };
        self.0.len() == declared.len() && declared.iter().all(is_there)
    }
}

impl std::ops::Index<Activation> for Activations {
    type Output = Tensor;

    fn index(&self, activation: Activation) -> &Tensor {
        self.get(activation).expect("it was saved")
    }
}
