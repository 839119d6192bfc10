//! The contents of `summary.json`, and the rows of `metrics.jsonl`.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::config::{PhaseName, Split};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Sft,
    Rft,
    Distill,
    Grpo,
    Eval,
}

impl Phase {
    pub fn in_words(self) -> &'static str {
        match self {
            Self::Sft => "SFT",
            Self::Rft => "RFT",
            Self::Distill => "distillation",
            Self::Grpo => "GRPO",
            Self::Eval => "evaluation",
        }
    }
}

impl From<PhaseName> for Phase {
    fn from(name: PhaseName) -> Self {
        match name {
            PhaseName::Sft => Self::Sft,
            PhaseName::Rft => Self::Rft,
            PhaseName::Distill => Self::Distill,
            PhaseName::Grpo => Self::Grpo,
        }
    }
}

/// A run's training phases in order, as `plan.json` lists them.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Phases(pub Vec<PhaseLength>);

#[derive(Clone, Serialize, Deserialize)]
pub struct PhaseLength {
    pub phase: Phase,
    pub steps: usize,
}

impl Phases {
    /// The updates that a row of this phase does not count in its `step`. An evaluation counts them all.
    pub fn start(&self, phase: Phase) -> usize {
        let earlier = self.0.iter().position(|length| length.phase == phase).unwrap_or(0);
        self.0[..earlier].iter().map(|length| length.steps).sum()
    }
}

/// Where in the run a row of a log belongs.
#[derive(Clone, Copy, Serialize)]
pub struct Label<'a> {
    pub phase: Phase,
    pub step: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub suite: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stage: Option<&'a str>,
}

#[derive(Serialize)]
pub struct MetricsRow<'a> {
    #[serde(flatten)]
    pub label: Label<'a>,
    #[serde(flatten)]
    pub metrics: Metrics,
}

/// Figures by name. One that does not exist at a step, such as the mean of nothing, is null.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Metrics(pub IndexMap<String, serde_json::Value>);

impl Metrics {
    pub fn set(&mut self, name: impl Into<String>, value: impl Into<serde_json::Value>) {
        self.0.insert(name.into(), value.into());
    }

    pub fn get(&self, name: &str) -> Option<f64> {
        self.0.get(name)?.as_f64()
    }
}

/// The state and the results of a run. It is rewritten after every step.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Summary {
    /// The version of the run directory's formats.
    pub format_version: u32,
    /// The experiment's name.
    pub name: String,
    /// A run that was killed outright stays `running`.
    pub status: Status,
    /// Why the run failed.
    pub error: Option<String>,
    /// Updates made, over all training phases.
    pub steps: usize,
    /// Episodes that could not be scored, in training and evaluation.
    pub errors: usize,
    /// Tasks that failed the audit, and were neither trained on nor evaluated.
    #[serde(default)]
    pub left_out: usize,
    /// Time spent training and evaluating, without what a resume had to redo.
    pub elapsed_secs: f64,
    /// The most memory that the training process had resident. Null except on Linux.
    pub peak_memory_bytes: Option<u64>,
    /// The most GPU memory that was set aside for tensors, without the driver's own. Null on a CPU.
    pub peak_gpu_memory_bytes: Option<u64>,
    /// The planner's estimate of the peak on the run's device. On a GPU it includes an allowance for the driver.
    pub estimated_memory_bytes: Option<u64>,
    /// Every warning that the run printed.
    pub warnings: Vec<String>,
    /// Evaluation results, by suite.
    pub suites: BTreeMap<String, SuiteSummary>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Running,
    Completed,
    StoppedEarly,
    Interrupted,
    Failed,
}

impl Status {
    pub fn is_finished(self) -> bool {
        matches!(self, Self::Completed | Self::StoppedEarly)
    }
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct SuiteSummary {
    /// Whether the tasks were held out or trained on.
    pub split: Split,
    /// Set in an evaluation of a run's `best/` on the tasks that picked it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub picked: Option<Picked>,
    /// Before any update.
    pub baseline: Option<SuiteResult>,
    /// After SFT, if another phase follows it.
    pub after_sft: Option<SuiteResult>,
    /// After rejection fine-tuning, if another phase follows it.
    pub after_rft: Option<SuiteResult>,
    /// After distillation, if another phase follows it.
    pub after_distill: Option<SuiteResult>,
    /// After GRPO, if another phase follows it.
    pub after_grpo: Option<SuiteResult>,
    /// Its `step` is that of `best/`: the first evaluation with the highest `eval.metric`, the baseline included. Its
    /// figures are cross-fitted: each half of the families is scored at the step that the other half picks.
    pub best: Option<SuiteResult>,
    /// False in a run that an earlier release began, and with a single family. The figures of `best` are then those that
    /// it was picked for, and too high.
    #[serde(default)]
    pub is_best_cross_fitted: bool,
    /// For the weights in `final/`.
    pub r#final: Option<SuiteResult>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Picked {
    /// The figures are that run's cross-fitted ones, and not those of the episodes.
    CrossFitted,
    /// That run has no figure for these settings. The tasks do not count as held out.
    AsMeasured,
}

impl SuiteSummary {
    pub fn after_mut(&mut self, phase: PhaseName) -> &mut Option<SuiteResult> {
        match phase {
            PhaseName::Sft => &mut self.after_sft,
            PhaseName::Rft => &mut self.after_rft,
            PhaseName::Distill => &mut self.after_distill,
            PhaseName::Grpo => &mut self.after_grpo,
        }
    }

    /// The results between two phases, each with the phase that it follows, in the run's order.
    pub fn between_phases(&self) -> Vec<(Phase, &SuiteResult)> {
        let all = [
            (Phase::Sft, &self.after_sft),
            (Phase::Rft, &self.after_rft),
            (Phase::Distill, &self.after_distill),
            (Phase::Grpo, &self.after_grpo),
        ];
        let mut results = Vec::from_iter(all.into_iter().filter_map(|(phase, result)| Some((phase, result.as_ref()?))));
        results.sort_by_key(|(_, result)| result.step);
        results
    }

    /// What to call the tasks, so that no report passes training tasks off as held out.
    pub fn tasks_label(&self) -> &'static str {
        match self.split {
            Split::Holdout if self.picked == Some(Picked::AsMeasured) => "tasks that picked these weights",
            Split::Holdout => "held-out tasks",
            Split::Train => "training tasks",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SuiteResult {
    /// Updates made before this evaluation.
    pub step: usize,
    #[serde(flatten)]
    pub tally: Tally,
    /// Tasks evaluated.
    pub tasks: usize,
    /// Episodes that could not be scored. They count as unsolved, and in a mean as its lowest value or 0, if that is lower.
    pub errors: usize,
    /// False in results of the first release, whose other figures leave those episodes out.
    #[serde(default)]
    pub counts_errors: bool,
    /// Episodes solved at once, within two turns, and so on up to `max_turns`.
    pub solved_within: Vec<usize>,
    /// Tokens per completion.
    pub mean_length: f64,
    /// The share of completions that were cut off.
    pub clipped_ratio: f64,
    /// The mean of each reward term, before weighting.
    pub terms: BTreeMap<String, Option<f64>>,
    /// Each `pass@k`, the rates of cheats, and the suite's own `metrics`.
    pub metrics: BTreeMap<String, Option<f64>>,
    /// For each field in the suite's `by`, the results by its value.
    pub by: BTreeMap<String, BTreeMap<String, Tally>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Tally {
    /// Episodes: one per task, unless the suite has `num_generations`.
    pub count: usize,
    /// Episodes solved.
    pub solved: usize,
    /// `solved / count`. Null where nothing says what solved is.
    pub solve_rate: Option<f64>,
    /// Wilson's 95% interval, widened where episodes of one task or one family agree.
    pub solve_rate_interval: Option<[f64; 2]>,
    /// Over the episodes that have a reward.
    pub mean_reward: Option<f64>,
}

impl SuiteResult {
    const FIGURES: [&str; 10] = [
        "count",
        "solved",
        "solve_rate",
        "solve_rate_low",
        "solve_rate_high",
        "first_turn_solve_rate",
        "mean_reward",
        "mean_length",
        "clipped_ratio",
        "errors",
    ];

    /// Whether a row of `metrics.jsonl` has another use for the name.
    pub fn is_reserved(name: &str) -> bool {
        Self::FIGURES.contains(&name)
            || ["phase", "step", "suite", "eval_time"].contains(&name)
            || name.contains(['@', '/'])
    }

    /// Every figure under a flat name, as `metrics.jsonl` and `eval.metric` have them.
    pub fn figures(&self) -> Metrics {
        let Tally { count, solved, solve_rate, solve_rate_interval, mean_reward } = self.tally;
        let [low, high] = [0, 1].map(|end| solve_rate_interval.map(|interval| interval[end]));
        let at_once = solve_rate.and(self.solved_within.first()).map(|solved| *solved as f64 / count as f64);
        let values = json!([
            count,
            solved,
            solve_rate,
            low,
            high,
            at_once,
            mean_reward,
            self.mean_length,
            self.clipped_ratio,
            self.errors
        ]);
        let mut figures = Metrics::default();
        (0..).zip(Self::FIGURES).for_each(|(index, name): (usize, _)| figures.set(name, values[index].clone()));
        self.metrics.iter().for_each(|(name, value)| figures.set(name, *value));
        self.terms.iter().for_each(|(name, value)| figures.set(format!("rewards/{name}/mean"), *value));
        for (field, parts) in &self.by {
            parts.iter().for_each(|(value, part)| figures.set(format!("solve_rate/{field}/{value}"), part.solve_rate));
        }
        figures
    }
}
