//! GRPO's gradient in three stages: collect rollouts, select what to train on, and apply the objective.
//!
//! With `num_iterations` above 1, later steps replay the selected batch and make only the last stage.

mod advantage;
mod batch;
mod logprob_check;
mod loss;
mod objective;
mod report;

use std::time::Instant;

use anyhow::Result;

pub use self::batch::RolloutBatch;
use self::objective::{EntropyMask, GrpoObjective};
use super::step::{Gradient, Step};
use crate::config::Grpo;
use crate::engine::Decoding;
use crate::model::{Params, Policy, Reuse};
use crate::rollout::{Episode, Rollouts, Stop, cheat_rates};
use crate::store::Metrics;

pub fn gradient(
    step: &Step,
    settings: &Grpo,
    rollouts: Rollouts,
    reference: &Params,
    replayed: Option<&RolloutBatch>,
) -> Result<Gradient> {
    let reuses = settings.reuse_activations == Some(true) && replayed.is_none();
    let (mut episodes, mut own_metrics) =
        if replayed.is_some() { Default::default() } else { collect(step, settings, rollouts, reuses)? };
    let mut batch = match replayed {
        Some(batch) => batch.clone(),
        None => select(step, settings, &episodes, rollouts, reference, &mut own_metrics)?,
    };

    let groups = batch.groups(Some(step.seed.of("dropout")), &episodes);
    let reuse = if reuses { Reuse::Everything } else { Reuse::Nothing };
    let mask = EntropyMask::new(&batch, settings, || step.token_stats(step.policy, &groups, reuse))?;
    let (grads, objective, stats) =
        step.differentiate(&groups, reuse, || GrpoObjective::new(&batch, settings, mask), &mut own_metrics)?;
    let loss = objective.report(&mut own_metrics)?;
    if replayed.is_none() {
        let is_fresh = !reuses && !step.policy.decoder.has_dropout();
        logprob_check::check(step, &episodes, is_fresh.then_some((&batch, &stats)), &mut own_metrics)?;
        batch.fill(stats, |sample| &mut sample.old);
    }

    episodes.iter_mut().flat_map(|episode| &mut episode.turns).for_each(|turn| turn.completion.saved = Vec::new());
    let mut metrics = batch.metrics.clone();
    metrics.0.extend(own_metrics.0);
    let tokens = episodes.iter().map(|episode| episode.transcript(episode.turns.len()).len()).sum();
    let batch = (!step.number.is_multiple_of(settings.num_iterations)).then_some(batch);
    Ok(Gradient { grads, loss, metrics, episodes, tokens, batch })
}

/// Plays a group of episodes for each of the step's examples, and gives them their advantages.
fn collect(
    step: &Step,
    settings: &Grpo,
    rollouts: Rollouts,
    saves_activations: bool,
) -> Result<(Vec<Episode>, Metrics)> {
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
    let (mut episodes, times) =
        rollouts.play(step.policy, &step.examples, decoding, settings.max_turns, saves_activations)?;
    let rewards: Vec<Option<f64>> = episodes.iter().map(|episode| episode.reward).collect();
    let advantages = advantage::advantages(&rewards, settings.num_generations, settings.scale_rewards.scaling());
    for (episode, advantage) in episodes.iter_mut().zip(advantages) {
        episode.advantage = (episode.stop != Some(Stop::Error)).then_some(advantage);
    }
    Ok((episodes, times))
}

/// Keeps the episodes that can move the weights, and adds the reference's log-probs.
fn select(
    step: &Step,
    settings: &Grpo,
    episodes: &[Episode],
    rollouts: Rollouts,
    reference: &Params,
    times: &mut Metrics,
) -> Result<RolloutBatch> {
    let mut batch = RolloutBatch::select(episodes, settings, report::describe(episodes, settings));
    cheat_rates(episodes, rollouts.scorer).into_iter().for_each(|(name, rate)| batch.metrics.set(name, rate));
    if settings.beta > 0.0 {
        let (started, reference) = (Instant::now(), Policy { params: reference, ..step.policy });
        let stats = step.token_stats(reference, &batch.groups(None, &[]), Reuse::Nothing)?;
        batch.fill(stats, |sample| &mut sample.reference);
        times.set("time/reference", started.elapsed().as_secs_f64());
    }
    Ok(batch)
}
