//! Supervised training: the mean negative log-prob of the tokens that a step's loss masks cover.

use std::time::Instant;

use anyhow::Result;

use super::{Gradient, Step};
use crate::kernels::{TokenGrads, TokenStats};
use crate::model::{Family, Grads, Position};
use crate::store::Metrics;

pub fn gradient(step: &Step) -> Result<Gradient> {
    let labelled = Vec::from_iter(step.examples.iter().map(|(example, _)| &example.labelled));
    let families = Vec::from_iter(step.examples.iter().map(|(example, seed)| Family {
        prompt: &example.labelled.prompt,
        completions: vec![&example.labelled.completion],
        dropout: Some(seed.of("dropout")),
        rollout: None,
    }));
    let covered = labelled.iter().flat_map(|text| &text.loss_mask).filter(|is_covered| **is_covered).count();
    let mut metrics = Metrics::default();
    let (grads, loss) = step.differentiate((1.0, 1), |scoring, loss_scale| {
        let (started, mut grads, mut loss) = (Instant::now(), Grads::zero(step.policy.params), 0.0);
        let mut visit = |at: Position, token: &TokenStats| {
            if !labelled[at.family].loss_mask[at.token] {
                return TokenGrads::default();
            }
            loss -= f64::from(token.logprob) / covered as f64;
            TokenGrads { logprob: -(loss_scale as f32) / covered as f32, entropy: 0.0 }
        };
        let backward = step.policy.backpropagate(&families, scoring, &mut visit, &mut grads)?;
        super::note_pass_times(&mut metrics, started, backward);
        Ok((grads, loss))
    })?;
    let tokens = labelled.iter().map(|text| text.prompt.len() + text.completion.len()).sum();
    Ok(Gradient { grads, loss, metrics, episodes: Vec::new(), tokens, round: None })
}
