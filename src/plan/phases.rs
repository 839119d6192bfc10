//! A run's training phases: their order, their steps, and what a step of each holds.

use super::checked;
use super::memory::Workload;
use crate::config::{Grpo, Loaded, Sft, Training};
use crate::error::Refusal;
use crate::rollout::Example;
use crate::store::Phase;

pub struct PhasePlan {
    pub method: Method,
    /// Updates made by earlier phases.
    pub start: usize,
    pub steps: usize,
    pub work: Workload,
    pub micro_batch_size: usize,
}

pub enum Method {
    Sft(Sft),
    Grpo(Grpo),
}

impl PhasePlan {
    pub fn phase(&self) -> Phase {
        match self.method {
            Method::Sft(_) => Phase::Sft,
            Method::Grpo(_) => Phase::Grpo,
        }
    }

    pub fn training(&self) -> &Training {
        let (Method::Sft(Sft { training, .. }) | Method::Grpo(Grpo { training, .. })) = &self.method;
        training
    }

    pub fn learning_rate(&self) -> f64 {
        let (Method::Sft(Sft { learning_rate, .. }) | Method::Grpo(Grpo { learning_rate, .. })) = &self.method;
        *learning_rate
    }

    pub fn prompts_per_step(&self) -> usize {
        let (Method::Sft(Sft { prompts_per_step, .. }) | Method::Grpo(Grpo { prompts_per_step, .. })) = &self.method;
        *prompts_per_step
    }

    /// Updates made with each draw of prompts.
    pub fn iterations(&self) -> usize {
        if let Method::Grpo(grpo) = &self.method { grpo.num_iterations } else { 1 }
    }

    /// The one at which log-probs are taken.
    pub fn temperature(&self) -> f32 {
        if let Method::Grpo(grpo) = &self.method { grpo.temperature as f32 } else { 1.0 }
    }

    pub fn end(&self) -> usize {
        self.start + self.steps
    }
}

/// What a step holds at the most.
fn workload(method: &Method, examples: &[Example]) -> Workload {
    match method {
        Method::Sft(sft) => Workload {
            prompts: sft.prompts_per_step,
            group_size: 1,
            prompt_tokens: longest(examples, |example| example.labelled.prompt.len()),
            completion_tokens: longest(examples, |example| example.labelled.completion.len()),
            turns: 1,
        },
        Method::Grpo(grpo) => Workload {
            prompts: grpo.prompts_per_step,
            group_size: grpo.num_generations,
            prompt_tokens: longest(examples, |example| example.prompt.len()),
            completion_tokens: grpo.max_completion_length,
            turns: 1,
        }
        .in_turns(grpo.max_turns),
    }
}

pub fn longest(examples: &[Example], length: fn(&Example) -> usize) -> usize {
    examples.iter().map(length).max().unwrap_or(0)
}

pub fn plan_phases(
    Loaded { experiment, origins, .. }: &Loaded,
    examples: &[Example],
) -> Result<Vec<PhasePlan>, Refusal> {
    let epoch_length: usize = examples.iter().map(|example| example.task.repeat).sum();
    if epoch_length == 0 {
        return Err(
            origins.refuse("tasks", "no task is left to train on: each is held out, too long, or has a `repeat` of 0")
        );
    }
    let mut start = 0;
    let methods = experiment.sft.clone().map(Method::Sft).into_iter().chain(experiment.grpo.clone().map(Method::Grpo));
    let phases = methods.map(|method| {
        let mut phase = PhasePlan { work: workload(&method, examples), method, start, steps: 0, micro_batch_size: 1 };
        phase.steps =
            checked::count_steps(phase.training(), phase.prompts_per_step(), phase.iterations(), epoch_length);
        start = phase.end();
        phase
    });
    Ok(phases.collect())
}
