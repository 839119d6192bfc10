//! The stack of layers, forward and backward, over sequences packed without padding.
//!
//! A prompt is a pass of its own that ends in keys and values. Completions attend to those as their
//! prefix, and what flows back into them adds up before the prompt's one backward pass.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{Result, Tensor};

use super::layer::{Context, Layer, Mixed, Projected};
use super::linear::{Matrix, Norm};
use super::params::{Grads, Params};
use super::trace::Traced;
use super::{Shape, rope};
use crate::kernels::{Attended, Attention, Kernels, Kv, Precision, Rotation, Segment};
use crate::math::seed::Seed;

pub struct Decoder {
    pub shape: Shape,
    pub kernels: Arc<dyn Kernels>,
    pub(super) precision: Precision,
    pub(super) frequencies: Tensor,
    pub(super) embed_tokens: Matrix,
    pub(super) layers: Vec<Layer>,
    pub(super) norm: Norm,
    /// `None` if it is tied to the embedding.
    pub(super) lm_head: Option<Matrix>,
}

impl Decoder {
    /// See [`Kernels::free_rows`].
    pub fn free_rows(&self) -> usize {
        self.kernels.free_rows(self.precision)
    }
}

/// A decoder with one set of trained weights.
#[derive(Clone, Copy)]
pub struct Policy<'a> {
    pub decoder: &'a Decoder,
    pub params: &'a Params,
}

/// The tokens that go through the layers together.
#[derive(Default)]
pub struct Pass {
    pub(super) tokens: Vec<u32>,
    positions: Vec<usize>,
    pub(super) segments: Vec<Segment>,
    /// One per token, or none at all.
    seeds: Vec<Seed>,
}

impl Pass {
    /// Adds a sequence's newest `tokens`. Its keys, those included, are the rows `own`, and follow the rows `prefix`.
    pub fn push(&mut self, tokens: &[u32], own: Range<usize>, prefix: Range<usize>) {
        if !tokens.is_empty() {
            let end = prefix.len() + own.len();
            self.tokens.extend(tokens);
            self.positions.extend(end - tokens.len()..end);
            self.segments.push(Segment { queries: tokens.len(), own, prefix });
        }
    }

    /// Adds a sequence whose keys are this pass's own, and returns its rows. A seed switches dropout on.
    pub(super) fn push_whole(&mut self, tokens: &[u32], prefix: Range<usize>, seed: Option<Seed>) -> Range<usize> {
        let rows = self.tokens.len()..self.tokens.len() + tokens.len();
        self.push(tokens, rows.clone(), prefix);
        self.seeds.extend(seed.iter().flat_map(|seed| (0..tokens.len()).map(|index| seed.at(index))));
        rows
    }

    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    pub fn is_empty(&self) -> bool {
        self.tokens.is_empty()
    }

    pub(super) fn dropout(&self) -> Option<&[Seed]> {
        (!self.seeds.is_empty()).then_some(&self.seeds)
    }
}

/// A pass on the device.
pub(super) struct Embedded {
    pub x: Tensor,
    pub rotation: Rotation,
    pub spans: Option<Tensor>,
}

/// What a forward pass keeps for the backward pass.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keep {
    Nothing,
    /// Gradient checkpointing: each layer is computed again from its input.
    Inputs,
    Everything,
}

/// Where a pass ends.
#[derive(Clone, Copy)]
pub enum Goal<'a> {
    /// In each layer's keys and values, so the last layer's second half is not run.
    Keys,
    /// In the last layer's output. `prefix` is a `Keys` pass's result, or empty.
    Hidden { prefix: &'a [Kv] },
}

pub(super) struct Activations {
    pub projected: Projected,
    pub second_half: Option<(Attended, Mixed)>,
}

/// A finished forward pass.
pub struct Tape<'a> {
    policy: Policy<'a>,
    pass: &'a Pass,
    goal: Goal<'a>,
    rotation: Rotation,
    spans: Option<Tensor>,
    layers: Vec<(Tensor, Option<Activations>)>,
    /// Takes the place of `layers`.
    traced: Option<Traced<'a>>,
    /// Before the final norm. Only for [`Goal::Hidden`].
    pub hidden: Option<Tensor>,
    /// By layer. Only for [`Goal::Keys`].
    pub kv: Vec<Kv>,
}

impl<'a> Policy<'a> {
    pub fn kernels(self) -> &'a dyn Kernels {
        &*self.decoder.kernels
    }

    pub(super) fn head(self) -> &'a Matrix {
        self.decoder.lm_head.as_ref().unwrap_or(&self.decoder.embed_tokens)
    }

    pub(super) fn embed(self, pass: &Pass) -> Result<Embedded> {
        Ok(Embedded {
            x: self.decoder.embed_tokens.look_up(self, &pass.tokens)?,
            rotation: rope::rotation(&self.decoder.frequencies, &pass.positions)?,
            spans: self.kernels().spans(&pass.segments)?,
        })
    }

    /// With `traced`, nothing is computed: the results come out of a rollout's passes.
    pub(super) fn forward(
        self,
        pass: &'a Pass,
        goal: Goal<'a>,
        keep: Keep,
        traced: Option<Traced<'a>>,
    ) -> anyhow::Result<Tape<'a>> {
        let (Embedded { x, rotation, spans }, layers, kv) = (self.embed(pass)?, Vec::new(), Vec::new());
        let mut tape = Tape { policy: self, pass, goal, rotation, spans, layers, traced, hidden: Some(x), kv };
        if let Some(traced) = &tape.traced {
            assert_eq!(pass.len(), traced.spots.len(), "the rollout made these tokens");
            let layers = 0..self.decoder.layers.len();
            match goal {
                Goal::Keys => tape.kv = layers.map(|layer| traced.kv(self, layer)).collect::<Result<_>>()?,
                Goal::Hidden { .. } => tape.hidden = Some(traced.hidden(self)?),
            }
            return Ok(tape);
        }
        for (index, layer) in self.decoder.layers.iter().enumerate() {
            crate::system::interrupt::check()?;
            let x = tape.hidden.take().expect("only the last layer may end early");
            let activations = tape.activate(index, &x)?;
            tape.hidden =
                activations.second_half.as_ref().map(|(_, mixed)| layer.output(tape.context(), mixed)).transpose()?;
            if let Goal::Keys = goal {
                tape.kv.push(activations.projected.kv.clone());
            }
            if keep != Keep::Nothing {
                tape.layers.push((x, (keep == Keep::Everything).then_some(activations)));
            }
        }
        Ok(tape)
    }
}

impl Tape<'_> {
    fn context(&self) -> Context<'_> {
        Context { policy: self.policy, pass: self.pass, rotation: &self.rotation }
    }

    fn attention<'s>(&'s self, index: usize, projected: &'s Projected) -> Attention<'s> {
        let prefix = if let Goal::Hidden { prefix } = self.goal { prefix.get(index) } else { None };
        let (segments, head_dim) = (&self.pass.segments, self.policy.decoder.shape.head_dim);
        Attention {
            queries: &projected.queries,
            own: &projected.kv,
            prefix,
            segments,
            spans: self.spans.as_ref(),
            head_dim,
        }
    }

    fn has_second_half(&self, index: usize) -> bool {
        !matches!(self.goal, Goal::Keys) || index + 1 < self.policy.decoder.layers.len()
    }

    /// The input and the activations of the last layer that is left.
    fn take_layer(&mut self, index: usize) -> Result<(Tensor, Activations)> {
        if let Some(traced) = &self.traced {
            return traced.layer(self.policy, index, self.has_second_half(index));
        }
        let (x, kept) = self.layers.pop().expect("the pass kept every layer");
        let activations = kept.map_or_else(|| self.activate(index, &x), Ok)?;
        Ok((x, activations))
    }

    fn activate(&self, index: usize, x: &Tensor) -> Result<Activations> {
        let layers = &self.policy.decoder.layers;
        let projected = layers[index].project(self.context(), x)?;
        if !self.has_second_half(index) {
            return Ok(Activations { projected, second_half: None });
        }
        let attended = self.policy.kernels().attention(&self.attention(index, &projected))?;
        let mixed = layers[index].mix(self.context(), x, &attended.output)?;
        Ok(Activations { projected, second_half: Some((attended, mixed)) })
    }

    /// `d_kv` holds the gradient of the prompt's keys and values, by layer. A [`Goal::Hidden`] pass
    /// adds to it, and a [`Goal::Keys`] pass uses it up.
    pub fn backward(
        mut self,
        mut dy: Option<Tensor>,
        d_kv: &mut [Option<Kv>],
        grads: &mut Grads,
    ) -> anyhow::Result<()> {
        let kernels = self.policy.kernels();
        let sum = |a: Option<Kv>, b: Option<Kv>| match (a, b) {
            (Some(a), Some(b)) => {
                Ok(Some(Kv { keys: kernels.add(a.keys, &b.keys)?, values: kernels.add(a.values, &b.values)? }))
            }
            (a, b) => Ok::<_, candle_core::Error>(a.or(b)),
        };
        for (index, layer) in self.policy.decoder.layers.iter().enumerate().rev() {
            crate::system::interrupt::check()?;
            let (x, Activations { projected, second_half }) = self.take_layer(index)?;
            let mut d_own = if let Goal::Keys = self.goal { d_kv[index].take() } else { None };
            let (mut d_queries, mut d_residual) = (None, None);
            if let Some(((attended, mixed), dy)) = second_half.zip(dy) {
                let (d_middle, d_attended) =
                    layer.mix_backward(self.context(), (&attended.output, mixed), dy, grads)?;
                let flow = kernels.attention_backward(&self.attention(index, &projected), &attended, &d_attended)?;
                d_kv[index] = sum(d_kv[index].take(), flow.prefix)?;
                (d_own, d_queries, d_residual) = (sum(d_own, Some(flow.own))?, Some(flow.queries), Some(d_middle));
            }
            let d_own = d_own.expect("a gradient reaches every layer's keys");
            let dx = layer.project_backward(self.context(), (&x, projected), (d_queries, d_own), grads)?;
            dy = Some(d_residual.iter().try_fold(dx, |dx, residual| kernels.add(dx, residual))?);
        }
        let dx = dy.expect("a decoder has layers");
        Ok(self.policy.decoder.embed_tokens.look_up_backward(self.policy, &self.pass.tokens, &dx, grads)?)
    }
}
