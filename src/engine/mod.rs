//! Batched decoding, on tokens only. A prompt is prefilled once for its whole group, and as rows finish, others take
//! their place.
//!
//! When few rows are left, a pass has room for more tokens at little cost, and it is filled with guesses. Each position
//! has its own random draw, so a guess counts only if that very token is drawn. Guessing changes no completion.

mod penalty;
mod prompt_lookup;
mod scheduler;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use self::scheduler::{Row, Scheduler};
use crate::kernels::{Draw, Sampling};
use crate::math::seed::Seed;
use crate::model::{Cache, Pass, Policy, Trace};

/// The most prompt tokens in one prefill pass.
pub const PREFILL_TOKENS: usize = 768;

#[derive(Clone, Copy, Debug)]
pub struct Decoding {
    /// Completions per prompt.
    pub group_size: usize,
    /// 0 is greedy.
    pub temperature: f32,
    pub top_k: usize,
    pub top_p: f64,
    pub min_p: f32,
    pub repetition_penalty: f64,
    pub min_length: usize,
    pub max_length: usize,
}

pub struct Request<'a> {
    /// Not empty.
    pub prompt: &'a [u32],
    pub seed: Seed,
}

#[derive(Clone, Default)]
pub struct Completion {
    /// With the stop token, if one came.
    pub tokens: Vec<u32>,
    /// Under the whole distribution at the sampling temperature, or at 1 when greedy.
    pub logprobs: Vec<f32>,
    /// Summed over the tokens.
    pub entropy: f64,
    pub stopped: bool,
    /// The tokens that needed no pass of their own, because the one before them was guessed.
    pub drafted: usize,
}

pub struct Engine<'a> {
    pub policy: Policy<'a>,
    pub stop_tokens: &'a [u32],
    /// The most completions decoded at once.
    pub batch_size: usize,
}

pub struct Generated {
    /// Group after group.
    pub completions: Vec<Completion>,
    pub prefill_time: Duration,
    pub decode_time: Duration,
}

impl Engine<'_> {
    /// A `trace` gets the activations, with the completions numbered as they are returned.
    pub fn generate(&self, requests: &[Request], decoding: Decoding, trace: Option<&mut Trace>) -> Result<Generated> {
        let (mut scheduler, mut live) = (Scheduler::new(requests, decoding, self.batch_size), Vec::new());
        let mut cache = Cache::new(self.policy, scheduler.cache_rows(), trace)?;
        let mut completions = vec![Completion::default(); requests.len() * decoding.group_size];
        let (started, mut prefill_time) = (Instant::now(), Duration::ZERO);
        loop {
            for pass in scheduler.admit(&mut live) {
                prefill_time += self.policy.timed(|| cache.prefill(&pass))?;
            }
            if live.is_empty() {
                return Ok(Generated { completions, prefill_time, decode_time: started.elapsed() - prefill_time });
            }
            self.decode(&mut cache, &mut live, decoding)?;
            let is_over = |row: &mut Row| row.completion.stopped || row.completion.tokens.len() == decoding.max_length;
            for row in live.extract_if(.., is_over) {
                cache.finish(row.number, row.prefix.clone(), row.own(0));
                scheduler.release(&row);
                completions[row.number] = row.completion;
            }
        }
    }

    /// One pass, which gives each row at least one token.
    fn decode(&self, cache: &mut Cache, live: &mut [Row], decoding: Decoding) -> Result<()> {
        let Decoding { temperature, top_k, top_p, min_p, repetition_penalty, min_length, max_length, .. } = decoding;
        let (kernels, rule) =
            (self.policy.kernels(), Sampling { temperature, top_k, top_p, min_p, stop_tokens: self.stop_tokens });
        let (mut pass, mut draws, mut guesses) = (Pass::default(), Vec::new(), Vec::new());
        let mut spare = self.policy.decoder.free_rows().saturating_sub(live.len());
        for (index, row) in live.iter().enumerate() {
            let length = row.completion.tokens.len();
            let guess =
                prompt_lookup::draft(&row.history, spare.div_ceil(live.len() - index).min(max_length - length - 1));
            spare -= guess.len();
            let inputs = [&row.history[row.history.len() - 1..], guess].concat();
            pass.push(&inputs, row.own(inputs.len()), row.prefix.clone());
            let draw = |at: usize| Draw { uniform: row.seed.at(at).uniform(), may_stop: at >= min_length };
            draws.extend((length..length + inputs.len()).map(draw));
            guesses.push(guess.to_vec());
        }
        let logits = cache.decode(&pass)?;
        let histories = live
            .iter()
            .zip(&guesses)
            .flat_map(|(row, guess)| (0..=guess.len()).map(|guessed| row.history.iter().chain(&guess[..guessed])));
        let penalized = (repetition_penalty != 1.0).then(|| penalty::penalize(&logits, histories, repetition_penalty));
        let tokens = kernels.sample(penalized.transpose()?.as_ref().unwrap_or(&logits), &rule, &draws)?;
        let stats = kernels.token_stats(&logits, &tokens, if temperature > 0.0 { temperature } else { 1.0 })?;
        let mut stats = &stats[..];
        for (Row { history, completion, .. }, guess) in live.iter_mut().zip(guesses) {
            for (index, stats) in stats.split_off(..=guess.len()).expect("a row for each input").iter().enumerate() {
                ensure!(stats.logprob.is_finite(), "the model's logits are not finite");
                history.push(stats.token);
                completion.tokens.push(stats.token);
                completion.logprobs.push(stats.logprob);
                completion.entropy += f64::from(stats.entropy);
                completion.stopped = self.stop_tokens.contains(&stats.token);
                completion.drafted += usize::from(index > 0);
                if completion.stopped || guess.get(index) != Some(&stats.token) {
                    break;
                }
            }
        }
        Ok(())
    }
}
