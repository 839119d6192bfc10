//! A rollout's activations, kept so that training on it needs no forward pass of its own.
//!
//! Decoding computes a token of many sequences at a time, and the backward pass wants whole sequences. So each pass is
//! stowed as it comes, and a sequence is a list of rows in those. With bf16 products, what only feeds such products or
//! a norm's gradient is kept in bf16, as PyTorch keeps it.

use std::collections::HashMap;
use std::ops::Range;

use candle_core::{DType, Result, Tensor};

use super::decoder::{Activations, Policy};
use super::layer::{Mixed, Projected};
use crate::kernels::{Attended, Kv, Precision, Segment};

/// A row of a stowed pass.
#[derive(Clone, Copy, Default)]
pub(super) struct Spot {
    pass: usize,
    row: usize,
}

/// Tensors side by side.
pub(super) struct Shelf {
    tensor: Tensor,
    columns: Vec<Range<usize>>,
}

impl Shelf {
    fn new<'t>(policy: Policy, parts: impl Iterator<Item = &'t Tensor>, dtype: DType) -> Result<Self> {
        let (parts, mut columns, mut start) = (Vec::from_iter(parts), Vec::new(), 0);
        for part in &parts {
            columns.push(start..start + part.dim(1)?);
            start += part.dim(1)?;
        }
        Ok(Self { tensor: policy.kernels().stow(&parts, dtype)?, columns })
    }
}

/// One layer of one pass. A softmax is rebuilt from `exact`, and would not sum to 1 if that were rounded.
pub(super) struct Stowed {
    exact: Shelf,
    rounded: Shelf,
}

impl Stowed {
    pub fn new(policy: Policy, x: &Tensor, Activations { projected, second_half }: &Activations) -> Result<Self> {
        let exact = [&projected.kv.keys, &projected.kv.values, &projected.queries];
        let exact = exact.into_iter().chain(second_half.iter().map(|(attended, _)| &attended.logsumexp));
        let later =
            second_half.iter().flat_map(|(attended, mixed)| [&attended.output, &mixed.middle, &mixed.gate, &mixed.up]);
        let rounded = [x].into_iter().chain(projected.unnormalized.iter().flatten()).chain(later);
        let dtype = if policy.decoder.precision == Precision::Bf16 { DType::BF16 } else { DType::F32 };
        Ok(Self { exact: Shelf::new(policy, exact, DType::F32)?, rounded: Shelf::new(policy, rounded, dtype)? })
    }
}

#[derive(Default)]
pub struct Trace {
    /// Each pass's layers, and the last one's output.
    passes: Vec<(Vec<Stowed>, Tensor)>,
    /// Where each row of the cache was last computed.
    cached: Vec<Spot>,
    /// The prompt's rows and its own, for each finished completion.
    sequences: HashMap<usize, [Vec<Spot>; 2]>,
}

impl Trace {
    pub(super) fn add_pass(&mut self, segments: &[Segment], layers: Vec<Stowed>, output: Tensor) {
        let rows = segments.iter().flat_map(|segment| segment.own.end - segment.queries..segment.own.end);
        for (row, cache_row) in rows.enumerate() {
            self.cached.resize(self.cached.len().max(cache_row + 1), Spot::default());
            self.cached[cache_row] = Spot { pass: self.passes.len(), row };
        }
        self.passes.push((layers, output));
    }

    pub(super) fn add_sequence(&mut self, number: usize, cache_rows: [Range<usize>; 2]) {
        self.sequences.insert(number, cache_rows.map(|rows| rows.map(|row| self.cached[row]).collect()));
    }

    pub(super) fn prompt(&self, number: usize) -> &[Spot] {
        &self.sequences[&number][0]
    }

    pub(super) fn completion(&self, number: usize) -> &[Spot] {
        &self.sequences[&number][1]
    }
}

/// The rows of one training pass. They are all of prompts, or all of completions.
pub(super) struct Traced<'a> {
    pub trace: &'a Trace,
    pub spots: Vec<Spot>,
}

impl Traced<'_> {
    pub fn hidden(&self, policy: Policy) -> Result<Tensor> {
        let rows = Vec::from_iter(self.spots.iter().map(|spot| (&self.trace.passes[spot.pass].1, spot.row)));
        policy.kernels().fetch(&rows, 0..policy.decoder.shape.hidden_size)
    }

    pub fn kv(&self, policy: Policy, layer: usize) -> Result<Kv> {
        let mut exact = self.parts(policy, layer, |stowed| &stowed.exact);
        Ok(Kv { keys: exact()?, values: exact()? })
    }

    /// The layer's input, and what it made of it.
    pub fn layer(&self, policy: Policy, layer: usize, has_second_half: bool) -> Result<(Tensor, Activations)> {
        let mut exact = self.parts(policy, layer, |stowed| &stowed.exact);
        let mut rounded = self.parts(policy, layer, |stowed| &stowed.rounded);
        let (x, kv, queries) = (rounded()?, Kv { keys: exact()?, values: exact()? }, exact()?);
        let has_norms = policy.decoder.shape.normalizes_heads();
        let unnormalized = if has_norms { [Some(rounded()?), Some(rounded()?)] } else { [None, None] };
        let mut second_half = None;
        if has_second_half {
            let attended = Attended { output: rounded()?, logsumexp: exact()? };
            second_half = Some((attended, Mixed { middle: rounded()?, gate: rounded()?, up: rounded()? }));
        }
        Ok((x, Activations { projected: Projected { queries, kv, unnormalized }, second_half }))
    }

    /// Each call fetches the next part of a shelf.
    fn parts(&self, policy: Policy, layer: usize, pick: fn(&Stowed) -> &Shelf) -> impl FnMut() -> Result<Tensor> {
        let shelf = |spot: &Spot| pick(&self.trace.passes[spot.pass].0[layer]);
        let rows = Vec::from_iter(self.spots.iter().map(|spot| (&shelf(spot).tensor, spot.row)));
        let mut columns = shelf(&self.spots[0]).columns.iter().cloned();
        move || policy.kernels().fetch(&rows, columns.next().expect("parts are fetched as they were stowed"))
    }
}
