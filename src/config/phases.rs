//! An experiment's training phases, as one list in the order in which they run.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Author, Distill, Experiment, Grpo, Rft, Sampling, Sft, Training};

/// These run in this order unless `phases` gives another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PhaseName {
    Sft,
    Rft,
    Distill,
    Grpo,
}

/// A phase's table.
#[derive(Clone)]
pub enum Method {
    Sft(Sft),
    Rft(Rft),
    Distill(Distill),
    Grpo(Grpo),
}

/// What a phase asks of the teacher.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Teaching {
    Answers,
    Logprobs,
}

impl Method {
    pub fn name(&self) -> PhaseName {
        match self {
            Self::Sft(_) => PhaseName::Sft,
            Self::Rft(_) => PhaseName::Rft,
            Self::Distill(_) => PhaseName::Distill,
            Self::Grpo(_) => PhaseName::Grpo,
        }
    }

    /// The table's name, or one of its dotted keys.
    pub fn key(&self, key: &str) -> String {
        format!("{}.{key}", super::name_of(&self.name())).trim_end_matches('.').to_owned()
    }

    pub fn training(&self) -> &Training {
        let (Self::Sft(Sft { training, .. })
        | Self::Rft(Rft { training, .. })
        | Self::Distill(Distill { training, .. })
        | Self::Grpo(Grpo { training, .. })) = self;
        training
    }

    pub fn learning_rate(&self) -> f64 {
        let (Self::Sft(Sft { learning_rate, .. })
        | Self::Rft(Rft { learning_rate, .. })
        | Self::Distill(Distill { learning_rate, .. })
        | Self::Grpo(Grpo { learning_rate, .. })) = self;
        *learning_rate
    }

    pub fn prompts_per_step(&self) -> usize {
        let (Self::Sft(Sft { prompts_per_step, .. })
        | Self::Rft(Rft { prompts_per_step, .. })
        | Self::Distill(Distill { prompts_per_step, .. })
        | Self::Grpo(Grpo { prompts_per_step, .. })) = self;
        *prompts_per_step
    }

    /// With the size of a group. `None` if the phase samples nothing.
    pub fn sampling(&self) -> Option<(Sampling, usize)> {
        match self {
            Self::Sft(_) => None,
            Self::Rft(Rft { sampling, num_generations, .. })
            | Self::Distill(Distill { sampling, num_generations, .. })
            | Self::Grpo(Grpo { sampling, num_generations, .. }) => Some((*sampling, *num_generations)),
        }
    }

    pub fn teaching(&self) -> Option<Teaching> {
        match self {
            Self::Rft(Rft { answers_from: Author::Teacher, .. }) => Some(Teaching::Answers),
            Self::Distill(_) => Some(Teaching::Logprobs),
            Self::Sft(_) | Self::Rft(_) | Self::Grpo(_) => None,
        }
    }
}

impl Experiment {
    pub fn methods(&self) -> Vec<Method> {
        let tables = [
            self.sft.clone().map(Method::Sft),
            self.rft.clone().map(Method::Rft),
            self.distill.clone().map(Method::Distill),
            self.grpo.clone().map(Method::Grpo),
        ];
        let mut methods = Vec::from_iter(tables.into_iter().flatten());
        methods.sort_by_key(|method| self.phases.iter().flatten().position(|name| *name == method.name()));
        methods
    }

    /// Each phase's shared keys and its `prompts_per_step`, in no particular order.
    pub fn trainings_mut(&mut self) -> impl Iterator<Item = (PhaseName, &mut Training, &mut usize)> {
        let tables = [
            self.sft.as_mut().map(|table| (PhaseName::Sft, &mut table.training, &mut table.prompts_per_step)),
            self.rft.as_mut().map(|table| (PhaseName::Rft, &mut table.training, &mut table.prompts_per_step)),
            self.distill.as_mut().map(|table| (PhaseName::Distill, &mut table.training, &mut table.prompts_per_step)),
            self.grpo.as_mut().map(|table| (PhaseName::Grpo, &mut table.training, &mut table.prompts_per_step)),
        ];
        tables.into_iter().flatten()
    }

    pub fn set_learning_rate(&mut self, phase: PhaseName, rate: f64) {
        let own = match phase {
            PhaseName::Sft => self.sft.as_mut().map(|table| &mut table.learning_rate),
            PhaseName::Rft => self.rft.as_mut().map(|table| &mut table.learning_rate),
            PhaseName::Distill => self.distill.as_mut().map(|table| &mut table.learning_rate),
            PhaseName::Grpo => self.grpo.as_mut().map(|table| &mut table.learning_rate),
        };
        if let Some(own) = own {
            *own = rate;
        }
    }

    /// That of the last phase that samples. Evaluation and generation take their lengths from it.
    pub fn last_sampling(&self) -> Option<Sampling> {
        self.methods().iter().rev().find_map(|method| Some(method.sampling()?.0))
    }

    pub fn remove_phases(&mut self) {
        (self.sft, self.rft, self.distill, self.grpo) = (None, None, None, None);
        (self.phases, self.teacher, self.curriculum) = (None, None, None);
    }
}
