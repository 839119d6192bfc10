//! A run's training phases: their order, their steps, and what a step of each holds.

use super::Example;
use super::memory::Workload;
use super::{TeacherSpec, workbench};
use crate::base::error::Refusal;
use crate::config::{Experiment, Loaded, Method, Training};
use crate::model::engine::Decoding;
use crate::store::Phase;

pub struct PhasePlan {
    pub method: Method,
    /// Updates made by earlier phases.
    pub start: usize,
    pub steps: usize,
    /// How often an epoch draws each of the plan's training examples.
    pub repeats: Vec<usize>,
    pub work: Workload,
    pub micro_batch_size: usize,
}

impl PhasePlan {
    pub fn phase(&self) -> Phase {
        self.method.name().into()
    }

    pub fn training(&self) -> &Training {
        self.method.training()
    }

    pub fn prompts_per_step(&self) -> usize {
        self.method.prompts_per_step()
    }

    /// With the most turns. `None` if the phase samples nothing.
    pub fn decoding(&self) -> Option<(Decoding, usize)> {
        let (sampling, group_size) = self.method.sampling()?;
        Some((Decoding::new(&sampling, group_size), sampling.max_turns))
    }

    /// Updates made with each draw of prompts.
    pub fn iterations(&self) -> usize {
        if let Method::Grpo(grpo) = &self.method { grpo.num_iterations } else { 1 }
    }

    /// The one at which log-probs are taken.
    pub fn temperature(&self) -> f32 {
        match &self.method {
            Method::Sft(_) | Method::Rft(_) => 1.0,
            Method::Distill(distill) => distill.sampling.temperature as f32,
            Method::Grpo(grpo) => grpo.sampling.temperature as f32,
        }
    }

    /// Passes over the phase's tasks that its first `steps` steps amount to.
    pub fn epoch(&self, steps: usize, extra_draws: usize) -> f64 {
        let draws = steps.div_ceil(self.iterations()) * self.prompts_per_step() + extra_draws;
        draws as f64 / self.repeats.iter().sum::<usize>() as f64
    }

    pub fn end(&self) -> usize {
        self.start + self.steps
    }
}

/// What a step holds at the most.
fn workload(
    experiment: &Experiment,
    method: &Method,
    examples: &[Example],
    teacher: Option<&TeacherSpec>,
    rank_count: usize,
) -> Workload {
    let labelled = Workload {
        prompts: method.prompts_per_step().div_ceil(rank_count),
        group_size: 1,
        prompt_tokens: longest(examples, |example| example.labelled.prompt.len()),
        completion_tokens: longest(examples, |example| example.labelled.completion.len()),
        turns: 1,
        teaching: method.teaching(),
    };
    let Some((sampling, group_size)) = method.sampling() else { return labelled };
    let teacher = method.teaching().and(teacher);
    let teachers = teacher.iter().flat_map(|teacher| teacher.examples.values());
    let prompt_tokens = examples.iter().chain(teachers).map(|example| example.prompt.len()).max().unwrap_or(0);
    Workload { group_size, prompt_tokens, completion_tokens: sampling.max_completion_length, ..labelled }
        .in_turns(sampling.max_turns, experiment)
}

/// A warning for each phase that has too few groups to give every rank one.
pub fn idle_ranks(phases: &[PhasePlan], count: usize) -> Vec<String> {
    let warning = |phase: &PhasePlan| {
        let key = phase.method.key("prompts_per_step");
        let prompts = phase.prompts_per_step();
        format!("`{key}` = {prompts} is for all ranks together, so {} of the {count} have no work", count - prompts)
    };
    phases.iter().filter(|phase| phase.prompts_per_step() < count).map(warning).collect()
}

pub fn longest(examples: &[Example], length: fn(&Example) -> usize) -> usize {
    examples.iter().map(length).max().unwrap_or(0)
}

pub fn plan(
    Loaded { experiment, origins, .. }: &Loaded,
    examples: &[Example],
    teacher: Option<&TeacherSpec>,
    rank_count: usize,
) -> Result<Vec<PhasePlan>, Refusal> {
    if examples.iter().all(|example| example.task.repeat == 0) {
        return Err(
            origins.refuse("tasks", "no task is left to train on: each is held out, too long, or has a `repeat` of 0")
        );
    }
    let mut phases = Vec::<PhasePlan>::new();
    for method in experiment.methods() {
        let is_drawn = |example: &Example| example.is_taught || !matches!(method, Method::Sft(_));
        let repeats =
            Vec::from_iter(examples.iter().map(|example| if is_drawn(example) { example.task.repeat } else { 0 }));
        let epoch_length = repeats.iter().sum();
        if epoch_length == 0 {
            return Err(origins.refuse("sft.filter", "`sft.filter` is true for no task that is trained on"));
        }
        let mut phase = PhasePlan {
            work: workload(experiment, &method, examples, teacher, rank_count),
            method,
            start: phases.last().map_or(0, PhasePlan::end),
            steps: 0,
            repeats,
            micro_batch_size: 1,
        };
        phase.steps =
            workbench::count_steps(phase.training(), phase.prompts_per_step(), phase.iterations(), epoch_length);
        phases.push(phase);
    }
    Ok(phases)
}
