//! The `[eval]` table.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Sampling;

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(deny_unknown_fields)]
pub struct Eval {
    /// Also evaluates after this many steps of a phase.
    #[schemars(range(min = 1))]
    pub every_steps: Option<usize>,
    /// Also evaluates when a curriculum stage ends.
    pub at_stage_ends: bool,
    /// `<suite>.<figure>`, such as `holdout.solve_rate`. Its highest value picks `best/` and drives `patience`.
    pub metric: Option<String>,
    /// Stops the last training phase after this many evaluations in a row without a new best.
    #[schemars(range(min = 1))]
    pub patience: Option<usize>,
    /// Lets a held-out task have the reference or the SFT target of a training task, as a new bug in a known function has.
    pub allow_shared_answers: bool,
    /// The suites, by name. If any task is held out, the default is `holdout`, and in a long enough run `sampled`.
    pub suites: BTreeMap<String, Suite>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(deny_unknown_fields)]
pub struct Suite {
    /// The tasks to evaluate on.
    pub split: Split,
    /// Takes only tasks from these sources. The default is all of them.
    #[schemars(length(min = 1))]
    pub tasks: Option<Vec<String>>,
    /// Takes only tasks for which this expression over `task` is true.
    pub filter: Option<String>,
    /// Takes at most this many tasks, picked by a hash of the id.
    #[schemars(range(min = 1))]
    pub limit: Option<usize>,
    /// The most turns in an episode. More than one needs `prompt.feedback` or `[tools]`. With those tools, the default is
    /// `grpo.max_turns`.
    #[schemars(range(min = 1, max = 100))]
    pub max_turns: usize,
    /// Episodes per task. The default is the largest of `pass_at`, or 1.
    #[schemars(range(min = 1, max = 1024))]
    pub num_generations: Option<usize>,
    /// Reports pass@k for each of these k.
    #[schemars(inner(range(min = 1, max = 1024)))]
    pub pass_at: Vec<usize>,
    /// 0 is greedy.
    #[schemars(range(min = 0))]
    pub temperature: f64,
    /// Samples from the fewest tokens that hold this much probability.
    #[schemars(extend("exclusiveMinimum" = 0), range(max = 1))]
    pub top_p: f64,
    /// Samples from this many likeliest tokens. 0 is off.
    pub top_k: usize,
    /// As `grpo.min_p`.
    #[schemars(range(min = 0, max = 1))]
    pub min_p: f64,
    /// As `grpo.repetition_penalty`.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub repetition_penalty: f64,
    /// The most tokens in a prompt. The default is `grpo.max_prompt_length`.
    #[schemars(range(min = 1))]
    pub max_prompt_length: Option<usize>,
    /// The default is `grpo.min_completion_length`.
    pub min_completion_length: Option<usize>,
    /// The default is `grpo.max_completion_length`.
    #[schemars(range(min = 1))]
    pub max_completion_length: Option<usize>,
    /// Task fields to break the results down by.
    pub by: Vec<String>,
    /// More figures, by name: the mean of an expression over the last turn's `task`, `answer`, `outcome` and `turn`.
    pub metrics: BTreeMap<String, String>,
}

impl Suite {
    /// How it samples, after a last phase that sampled by `trained`.
    pub fn sampling(&self, trained: &Sampling) -> Sampling {
        let max_completion_length = self.max_completion_length.unwrap_or(trained.max_completion_length);
        let usual_min = trained.min_completion_length.min(max_completion_length);
        Sampling {
            max_turns: self.max_turns,
            min_completion_length: self.min_completion_length.unwrap_or(usual_min),
            max_completion_length,
            temperature: self.temperature,
            top_p: self.top_p,
            top_k: self.top_k,
            min_p: self.min_p,
            repetition_penalty: self.repetition_penalty,
        }
    }

    pub fn group_size(&self) -> usize {
        self.num_generations.or(self.pass_at.iter().copied().max()).unwrap_or(1)
    }
}

impl Default for Suite {
    fn default() -> Self {
        Self {
            split: Split::Holdout,
            tasks: None,
            filter: None,
            limit: None,
            max_turns: 1,
            num_generations: None,
            pass_at: Vec::new(),
            temperature: 0.0,
            top_p: 1.0,
            top_k: 0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            max_prompt_length: None,
            min_completion_length: None,
            max_completion_length: None,
            by: Vec::new(),
            metrics: BTreeMap::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Split {
    #[default]
    Holdout,
    Train,
}
