//! GRPO's gradient: sample a round of episodes, or replay the last one, and differentiate its loss.

mod advantage;
mod loss;
mod report;
mod survey;

use std::iter::repeat_n;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use self::loss::{Token, token_loss};
use super::{Gradient, Step};
use crate::config::{Grpo, LossType};
use crate::engine::Decoding;
use crate::kernels::{TokenGrads, TokenStats};
use crate::math::seed::Seed;
use crate::model::{Family, Grads, Params, Policy, Position, Scoring, Trace};
use crate::rollout::{Episode, Rollouts, Stop, Turn, cheat_rates};
use crate::store::Metrics;

/// One batch of episodes as the loss sees it: tokens and advantages, never text.
#[derive(Clone, Serialize, Deserialize)]
pub struct Round {
    /// Without the completions that cannot affect the gradient.
    groups: Vec<Group>,
    /// The tokens that the loss covers. Those of completions that were left out still count.
    token_count: usize,
    metrics: Metrics,
}

#[derive(Clone, Serialize, Deserialize)]
struct Group {
    prompt: Vec<u32>,
    samples: Vec<Sample>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Sample {
    /// Its episode's number in the rollout. Only the step that sampled it needs that.
    #[serde(skip)]
    number: usize,
    /// Every turn, with the feedback between them.
    tokens: Vec<u32>,
    /// Which of them the loss covers: the model's own.
    covered: Vec<bool>,
    advantage: f64,
    /// Empty at β 0.
    reference: Vec<f32>,
    /// Filled by the round's first training pass, which is made with the policy that sampled.
    old: Vec<f32>,
}

impl Round {
    fn new(episodes: &[Episode], settings: &Grpo) -> Self {
        let covered = |episode: &Episode| {
            let turns = episode.turns.iter().flat_map(|Turn { completion, feedback_tokens, .. }| {
                let counts =
                    episode.stop != Some(Stop::Error) && (completion.stopped || !settings.mask_truncated_completions);
                repeat_n(counts, completion.tokens.len()).chain(repeat_n(false, feedback_tokens.len()))
            });
            Vec::from_iter(turns)
        };
        let sample = |(number, episode): (usize, &Episode)| {
            let all_count = settings.beta > 0.0 || settings.entropy_coef != 0.0 || settings.top_entropy_quantile < 1.0;
            let advantage = episode.advantage.filter(|advantage| *advantage != 0.0 || all_count)?;
            let tokens = episode.transcript(episode.turns.len()).split_off(episode.example.prompt.len());
            let sample =
                Sample { number, tokens, covered: covered(episode), advantage, reference: Vec::new(), old: Vec::new() };
            sample.covered.contains(&true).then_some(sample)
        };
        let groups = episodes.chunks(settings.num_generations).enumerate().map(|(index, group)| Group {
            prompt: group[0].example.prompt.to_vec(),
            samples: (index * group.len()..).zip(group).filter_map(sample).collect(),
        });
        Self {
            groups: groups.filter(|group| !group.samples.is_empty()).collect(),
            token_count: episodes.iter().flat_map(covered).map(usize::from).sum(),
            metrics: report::describe(episodes, settings),
        }
    }

    fn families<'a>(&'a self, dropout: Option<Seed>, trace: Option<&'a Trace>) -> Vec<Family<'a>> {
        let families = self.groups.iter().enumerate().map(|(index, group)| Family {
            prompt: &group.prompt,
            completions: group.samples.iter().map(|sample| &sample.tokens[..]).collect(),
            dropout: dropout.map(|seed| seed.at(index)),
            rollout: trace.map(|trace| (trace, group.samples.iter().map(|sample| sample.number).collect())),
        });
        families.collect()
    }

    /// Gives each sample its log-probs, from a list by group and sample.
    fn fill(&mut self, logprobs: Vec<Vec<Vec<f32>>>, field: fn(&mut Sample) -> &mut Vec<f32>) {
        let samples = self.groups.iter_mut().flat_map(|group| &mut group.samples);
        samples.zip(logprobs.into_iter().flatten()).for_each(|(sample, logprobs)| *field(sample) = logprobs);
    }
}

pub fn gradient(
    step: &Step,
    settings: &Grpo,
    (rollouts, reference): (Rollouts, &Params),
    replayed: Option<&Round>,
) -> Result<Gradient> {
    let mut trace = (settings.reuse_activations == Some(true) && replayed.is_none()).then(Trace::default);
    let (mut round, episodes, times) = match replayed {
        Some(round) => (round.clone(), Vec::new(), Metrics::default()),
        None => sample(step, settings, (rollouts, reference), trace.as_mut())?,
    };
    let mut metrics = round.metrics.clone();
    metrics.0.extend(times.0);
    let (grads, loss) = step
        .differentiate((settings.temperature as f32, settings.num_generations), |scoring, scale| {
            differentiate(step, settings, (scoring, scale), (&mut round, trace.as_ref()), &mut metrics)
        })?;
    let tokens = episodes.iter().map(|episode| episode.transcript(episode.turns.len()).len()).sum();
    let round = (!step.number.is_multiple_of(settings.num_iterations)).then_some(round);
    Ok(Gradient { grads, loss, metrics, episodes, tokens, round })
}

fn sample(
    step: &Step,
    settings: &Grpo,
    (rollouts, reference): (Rollouts, &Params),
    trace: Option<&mut Trace>,
) -> Result<(Round, Vec<Episode>, Metrics)> {
    let decoding = Decoding {
        group_size: settings.num_generations,
        temperature: settings.temperature as f32,
        top_k: settings.top_k,
        top_p: settings.top_p,
        min_p: settings.min_p as f32,
        repetition_penalty: settings.repetition_penalty,
        min_length: settings.min_completion_length,
        max_length: settings.max_completion_length,
    };
    let (mut episodes, mut times) = rollouts.play(step.policy, &step.examples, decoding, settings.max_turns, trace)?;
    let rewards: Vec<Option<f64>> = episodes.iter().map(|episode| episode.reward).collect();
    let advantages = advantage::advantages(&rewards, settings.num_generations, settings.scale_rewards.scaling());
    for (episode, advantage) in episodes.iter_mut().zip(advantages) {
        episode.advantage = (episode.stop != Some(Stop::Error)).then_some(advantage);
    }

    let mut round = Round::new(&episodes, settings);
    cheat_rates(&episodes, rollouts.scorer).into_iter().for_each(|(name, rate)| round.metrics.set(name, rate));
    if settings.beta > 0.0 {
        let (started, policy) = (Instant::now(), Policy { params: reference, ..step.policy });
        let stats = step.passes((decoding.temperature, decoding.group_size), |scoring| {
            policy.token_stats(&round.families(None, None), scoring)
        })?;
        let logprobs = |tokens: &Vec<TokenStats>| Vec::from_iter(tokens.iter().map(|token| token.logprob));
        round.fill(stats.iter().map(|group| group.iter().map(logprobs).collect()).collect(), |sample| {
            &mut sample.reference
        });
        times.set("time/reference", started.elapsed().as_secs_f64());
    }
    Ok((round, episodes, times))
}

/// Returns the gradient times `loss_scale`, and the loss.
fn differentiate(
    step: &Step,
    settings: &Grpo,
    (scoring, loss_scale): (Scoring, f64),
    (round, trace): (&mut Round, Option<&Trace>),
    metrics: &mut Metrics,
) -> Result<(Grads, f64)> {
    let (completions, tokens) = (settings.prompts_per_step * settings.num_generations, round.token_count.max(1) as f64);
    let (started, mut grads) = (Instant::now(), Grads::zero(step.policy.params));
    let (mut loss, mut kl, mut clipped) = (0.0, 0.0, [0.0; 2]);
    let mut olds: Vec<_> = round.groups.iter().map(|group| vec![Vec::new(); group.samples.len()]).collect();
    let families = round.families(Some(step.seed.of("dropout")), trace);
    let surveys = survey::survey(round, settings, || step.policy.token_stats(&families, scoring))?;
    let kept = surveys.iter().flatten().flat_map(|survey| &survey.entropy_mask).filter(|is_kept| **is_kept).count();
    let mut visit = |at: Position, &TokenStats { logprob, entropy, .. }: &TokenStats| {
        let (sample, survey) = (&round.groups[at.family].samples[at.completion], &surveys[at.family][at.completion]);
        let old = sample.old.get(at.token).copied().unwrap_or(logprob);
        olds[at.family][at.completion].push(old);
        if !sample.covered[at.token] {
            return TokenGrads::default();
        }
        let token = Token {
            logprob: logprob.into(),
            old: old.into(),
            reference: sample.reference.get(at.token).map(|&reference| reference.into()),
            advantage: sample.advantage,
            in_entropy_mask: survey.entropy_mask[at.token],
            sequence: survey.sequence,
        };
        let by_entropy = if token.in_entropy_mask { -settings.entropy_coef / kept as f64 } else { 0.0 };
        let (token, by_sequence) = (token_loss(token, settings), (completions * survey.length) as f64);
        let divisor = match settings.loss_type {
            LossType::Dapo => tokens,
            LossType::Grpo => by_sequence,
            LossType::DrGrpo => (completions * settings.max_completion_length) as f64,
        };
        loss += token.loss / divisor + by_entropy * f64::from(entropy);
        kl += token.kl / tokens;
        let ratios = if survey.sequence.is_some() { by_sequence } else { tokens };
        clipped.iter_mut().zip(token.clipped).for_each(|(share, is_clipped)| *share += f64::from(is_clipped) / ratios);
        TokenGrads { logprob: (loss_scale * token.slope / divisor) as f32, entropy: (loss_scale * by_entropy) as f32 }
    };
    let backward = step.policy.backpropagate(&families, scoring, &mut visit, &mut grads)?;
    round.fill(olds, |sample| &mut sample.old);

    ensure!((kl as f32).is_finite(), "the KL is not finite");
    if settings.beta > 0.0 {
        metrics.set("kl", (round.token_count > 0).then_some(kl));
    }
    for (name, share) in [("low", clipped[0]), ("high", clipped[1]), ("region", clipped[0] + clipped[1])] {
        metrics.set(format!("clip_ratio/{name}_mean"), share);
    }
    super::note_pass_times(metrics, started, backward);
    Ok((grads, loss))
}
