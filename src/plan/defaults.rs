//! The defaults that depend on the run: an adapter's learning rate and batch, and the suite that samples.
//!
//! TRL's values suit a whole model. With them an adapter learns nothing in a run of usual length.

use super::workbench::count_steps;
use crate::config::{Experiment, Loaded, Lora, Method, PhaseName, Suite};
use crate::tasks::TaskSet;

/// GRPO's rate for a model of this width, with an adapter of this `alpha`.
const RATE: f64 = 3e-4;
const WIDTH: f64 = 576.0;
const ALPHA: f64 = 32.0;
/// The gradient of given answers is less noisy than GRPO's.
const SUPERVISED_FACTOR: f64 = 2.0;
const COMPLETIONS_PER_STEP: usize = 32;

/// The default suite that samples plays at most this share of the episodes that training does. An episode costs it about
/// half as much, since there is no backward pass.
const SAMPLED_SHARE: f64 = 0.2;
const SAMPLES: usize = 4;
/// Fewer tasks than the least of these would show nothing. There are few, so that runs of like length have the same suite.
const SAMPLED_TASKS: [usize; 5] = [512, 256, 128, 64, 32];

/// Adam moves each of the `r` columns by about the rate, so a step changes a layer's output by `scale × r` times that,
/// in each of its dimensions.
fn adapter_rate(phase: PhaseName, lora: &Lora, hidden_size: usize) -> f64 {
    let factor = if phase == PhaseName::Grpo { 1.0 } else { SUPERVISED_FACTOR };
    let rate = factor * RATE * ALPHA / (lora.scale() * lora.r as f64) * WIDTH / hidden_size as f64;
    format!("{rate:.1e}").parse().expect("a number as Rust prints it")
}

/// Gives each phase that has no `learning_rate` one for the adapter.
pub fn choose_rates(loaded: &mut Loaded, lora: &Lora, hidden_size: usize) {
    if loaded.reading.keeps_trl_defaults {
        return;
    }
    let Loaded { experiment, origins, .. } = loaded;
    for method in experiment.methods() {
        if !origins.is_written(&method.key("learning_rate")) {
            experiment.set_learning_rate(method.name(), adapter_rate(method.name(), lora, hidden_size));
        }
    }
}

/// For a run that trains an adapter.
pub fn choose_batch(loaded: &mut Loaded) {
    if let Some(grpo) = &mut loaded.experiment.grpo
        && !loaded.origins.is_written("grpo.prompts_per_step")
        && !loaded.reading.keeps_trl_defaults
    {
        grpo.prompts_per_step = COMPLETIONS_PER_STEP.div_ceil(grpo.num_generations);
    }
}

/// A suite that samples held-out tasks as training does. `None` if the run is too short to pay for one.
pub fn sampled_suite(experiment: &Experiment, tasks: &TaskSet) -> Option<Suite> {
    let sampling = experiment.last_sampling().filter(|_| experiment.can_solve())?;
    let held_out = tasks.tasks.iter().filter(|task| task.held_out).count();
    let epoch_length = tasks.tasks.iter().filter(|task| !task.held_out).map(|task| task.repeat).sum();
    let mut episodes = 0;
    let mut evaluations = 1;
    for method in experiment.methods() {
        let iterations = if let Method::Grpo(grpo) = &method { grpo.num_iterations } else { 1 };
        let steps = count_steps(method.training(), method.prompts_per_step(), iterations, epoch_length);
        let group_size = method.sampling().map_or(0, |(_, group_size)| group_size);
        episodes += steps.div_ceil(iterations) * method.prompts_per_step() * group_size;
        evaluations += experiment.eval.every_steps.map_or(1, |every| steps.div_ceil(every));
    }
    if let Some(curriculum) = experiment.curriculum.as_ref().filter(|_| experiment.eval.at_stage_ends) {
        evaluations += curriculum.stages.len().saturating_sub(1);
    }
    let affordable = SAMPLED_SHARE * episodes as f64 / (evaluations * SAMPLES) as f64;
    let limit = SAMPLED_TASKS.into_iter().find(|limit| held_out.min(*limit) as f64 <= affordable)?;
    Some(Suite {
        limit: Some(limit),
        pass_at: vec![1, SAMPLES],
        temperature: sampling.temperature,
        top_p: sampling.top_p,
        top_k: sampling.top_k,
        min_p: sampling.min_p,
        repetition_penalty: sampling.repetition_penalty,
        ..Suite::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_falls_with_alpha_and_width_and_not_with_the_rank() {
        let lora = |r, alpha, use_rslora| Lora { r, alpha, use_rslora, ..Lora::default() };
        let rate = |lora, width| adapter_rate(PhaseName::Grpo, &lora, width);
        assert_eq!(rate(lora(16, 32.0, false), 576), 3e-4);
        assert_eq!(rate(lora(4, 32.0, false), 576), 3e-4);
        assert_eq!(rate(lora(16, 64.0, false), 576), 1.5e-4);
        assert_eq!(rate(lora(16, 16.0, true), 576), 1.5e-4);
        assert_eq!(rate(lora(16, 32.0, false), 2048), 8.4e-5);
        assert_eq!(adapter_rate(PhaseName::Sft, &lora(16, 32.0, false), 576), 6e-4);
    }
}
