//! Supervised training: the mean negative log-prob of the tokens in a step's loss masks.

use anyhow::Result;

use super::step::{Gradient, Step};
use crate::kernels::{TokenGrads, TokenStats};
use crate::model::{Objective, PromptGroup, Reuse, Sequence};
use crate::store::Metrics;

struct CrossEntropy {
    token_count: usize,
    loss: f64,
}

impl Objective for CrossEntropy {
    fn differentiate(&mut self, _: usize, _: usize, tokens: &[TokenStats]) -> Vec<TokenGrads> {
        self.loss -= tokens.iter().map(|token| f64::from(token.logprob)).sum::<f64>() / self.token_count as f64;
        vec![TokenGrads { logprob: -1.0 / self.token_count as f32, entropy: 0.0 }; tokens.len()]
    }
}

pub fn gradient(step: &Step) -> Result<Gradient> {
    let labelled = Vec::from_iter(step.examples.iter().map(|(example, _)| &example.labelled));
    let groups = Vec::from_iter(labelled.iter().zip(&step.examples).map(|(text, (_, seed))| PromptGroup {
        prompt: &text.prompt,
        completions: vec![Sequence { tokens: &text.completion, loss_mask: &text.loss_mask, saved: &[] }],
        dropout: Some(seed.of("dropout")),
    }));
    let token_count = labelled.iter().flat_map(|text| &text.loss_mask).filter(|is_in| **is_in).count();
    let mut metrics = Metrics::default();
    let (grads, CrossEntropy { loss, .. }, _) =
        step.differentiate(&groups, Reuse::Nothing, || CrossEntropy { token_count, loss: 0.0 }, &mut metrics)?;
    let tokens = labelled.iter().map(|text| text.prompt.len() + text.completion.len()).sum();
    Ok(Gradient { grads, loss, metrics, episodes: Vec::new(), tokens, batch: None })
}
