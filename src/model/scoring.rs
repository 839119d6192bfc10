//! The log-probs of given completions, and the gradient of any sum over them.
//!
//! Each prompt is computed once, however its completions are split into micro-batches. Its last
//! token opens each completion instead, so the head sees completion rows only, a chunk at a time.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use candle_core::Tensor;

use super::decoder::{Goal, Keep, Pass, Policy};
use super::params::Grads;
use super::trace::{Spot, Trace, Traced};
use crate::kernels::{TokenGrads, TokenStats};
use crate::math::seed::Seed;

/// The most logits that exist at once.
const HEAD_VALUES: usize = 1 << 24;

/// A prompt and its completions. None of them is empty.
pub struct Family<'a> {
    pub prompt: &'a [u32],
    pub completions: Vec<&'a [u32]>,
    /// Switches the adapter's dropout on.
    pub dropout: Option<Seed>,
    /// The rollout that made the completions with these very weights, and their numbers in it. All families have one, or none.
    pub rollout: Option<(&'a Trace, Vec<usize>)>,
}

#[derive(Clone, Copy)]
pub struct Position {
    pub family: usize,
    pub completion: usize,
    pub token: usize,
}

#[derive(Clone, Copy)]
pub struct Scoring {
    pub temperature: f32,
    /// The most completions in one pass.
    pub micro_batch_size: usize,
    /// The most completions in a family. As many families as fit in a micro-batch go together.
    pub group_size: usize,
    pub checkpointing: bool,
}

/// The rows in one chunk of logits.
pub fn head_rows(vocab_size: usize) -> usize {
    HEAD_VALUES.div_ceil(vocab_size)
}

/// The prompts whose groups share a batch of `batch_size` completions. A larger group is split.
pub fn prompts_together(batch_size: usize, group_size: usize) -> usize {
    (batch_size / group_size).max(1)
}

/// Is told each token's log-prob and entropy, and answers with the loss's derivatives by them.
type Visit<'a> = &'a mut dyn FnMut(Position, &TokenStats) -> TokenGrads;

impl Policy<'_> {
    /// By family, completion and token.
    pub fn token_stats(self, families: &[Family], scoring: Scoring) -> Result<Vec<Vec<Vec<TokenStats>>>> {
        let mut all: Vec<_> = families.iter().map(|family| vec![Vec::new(); family.completions.len()]).collect();
        let mut note = |at: Position, token: &TokenStats| {
            all[at.family][at.completion].push(*token);
            TokenGrads::default()
        };
        self.score(families, scoring, &mut note, None)?;
        Ok(all)
    }

    /// Adds the loss's gradient to `grads`. Returns the time spent in the layers' backward passes.
    pub fn backpropagate(
        self,
        families: &[Family],
        scoring: Scoring,
        visit: Visit,
        grads: &mut Grads,
    ) -> Result<Duration> {
        self.score(families, scoring, visit, Some(grads))
    }

    fn score(
        self,
        families: &[Family],
        scoring: Scoring,
        visit: Visit,
        mut grads: Option<&mut Grads>,
    ) -> Result<Duration> {
        let keep = match grads {
            None => Keep::Nothing,
            Some(_) if scoring.checkpointing => Keep::Inputs,
            Some(_) => Keep::Everything,
        };
        let mut backward_time = Duration::ZERO;
        let together = prompts_together(scoring.micro_batch_size, scoring.group_size);
        for first in (0..families.len()).step_by(together) {
            let (mut prompts, mut members, mut spots) = (Pass::default(), Vec::new(), Vec::new());
            for (index, Family { prompt, completions, dropout, rollout }) in
                families.iter().enumerate().skip(first).take(together)
            {
                let rows = prompts.push_whole(&prompt[..prompt.len() - 1], 0..0, dropout.map(|seed| seed.of("prompt")));
                members.extend((0..completions.len()).map(|completion| (index, completion, rows.clone())));
                spots.extend(rollout.iter().flat_map(|(trace, numbers)| trace.prompt(numbers[0])));
            }
            let trace = families[first].rollout.as_ref().map(|(trace, _)| *trace);
            let traced = |spots| trace.map(|trace| Traced { trace, spots });
            let prompt_tape =
                (!prompts.is_empty()).then(|| self.forward(&prompts, Goal::Keys, keep, traced(spots))).transpose()?;
            let prefix = prompt_tape.as_ref().map_or(&[][..], |tape| &tape.kv);
            let mut d_prefix = vec![None; self.decoder.layers.len()];

            for batch in members.chunks(scoring.micro_batch_size) {
                let (pass, targets, spots) = completion_pass(families, batch);
                let mut tape = self.forward(&pass, Goal::Hidden { prefix }, keep, traced(spots))?;
                let hidden = tape.hidden.take().expect("the pass's goal");
                let d_hidden = self.apply_head(&hidden, &targets, scoring.temperature, visit, grads.as_deref_mut())?;
                if let Some(grads) = &mut grads {
                    backward_time += self.timed(|| tape.backward(d_hidden, &mut d_prefix, grads))?;
                }
            }
            if let Some((tape, grads)) = prompt_tape.zip(grads.as_deref_mut()) {
                backward_time += self.timed(|| tape.backward(None, &mut d_prefix, grads))?;
            }
        }
        Ok(backward_time)
    }

    /// A GPU works behind the host, so this waits for it on both sides.
    pub fn timed(self, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
        let started = self.kernels().device().synchronize().map(|()| Instant::now())?;
        work()?;
        Ok(self.kernels().device().synchronize().map(|()| started.elapsed())?)
    }

    /// With `grads`, returns the gradient of `hidden`.
    fn apply_head(
        self,
        hidden: &Tensor,
        targets: &[(Position, u32)],
        temperature: f32,
        visit: Visit,
        mut grads: Option<&mut Grads>,
    ) -> Result<Option<Tensor>> {
        let normalized = self.decoder.norm.forward(self, hidden)?;
        let rows = targets.len().div_ceil(targets.len().div_ceil(head_rows(self.decoder.shape.vocab_size)));
        let mut d_chunks = Vec::new();
        for (index, targets) in targets.chunks(rows).enumerate() {
            let chunk = normalized.narrow(0, index * rows, targets.len())?;
            let logits = self.head().forward(self, &chunk)?;
            let tokens: Vec<u32> = targets.iter().map(|(_, token)| *token).collect();
            let stats = self.kernels().token_stats(&logits, &tokens, temperature)?;
            let slopes: Vec<TokenGrads> = targets.iter().zip(&stats).map(|((at, _), row)| visit(*at, row)).collect();
            if let Some(grads) = &mut grads {
                let d_logits = self.kernels().logits_backward(logits, &stats, &slopes, temperature)?;
                d_chunks.push(self.head().backward(self, &chunk, &d_logits, None, grads)?);
            }
        }
        let backward = |grads| self.decoder.norm.backward(self, hidden, Tensor::cat(&d_chunks, 0)?, grads);
        Ok(grads.map(backward).transpose()?)
    }
}

/// The pass for some `(family, completion, prompt rows)`, the token that each of its rows predicts, and the row in a rollout.
fn completion_pass(
    families: &[Family],
    batch: &[(usize, usize, Range<usize>)],
) -> (Pass, Vec<(Position, u32)>, Vec<Spot>) {
    let (mut pass, mut targets, mut spots) = (Pass::default(), Vec::new(), Vec::new());
    for (family, completion, prefix) in batch.iter().cloned() {
        let Family { prompt, completions, dropout, rollout } = &families[family];
        spots.extend(rollout.iter().flat_map(|(trace, numbers)| trace.completion(numbers[completion])));
        let tokens = completions[completion];
        let inputs = [&prompt[prompt.len() - 1..], &tokens[..tokens.len() - 1]].concat();
        pass.push_whole(&inputs, prefix, dropout.map(|seed| seed.at(completion)));
        targets.extend(tokens.iter().enumerate().map(|(token, &id)| (Position { family, completion, token }, id)));
    }
    (pass, targets, spots)
}
