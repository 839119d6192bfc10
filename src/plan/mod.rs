//! Resolves an experiment, with the model's config, the tasks and this machine, into a [`Plan`].
//!
//! On the way it makes a [`Workbench`] of the tasks and their scorer, and a [`ModelSpec`]. Each is of use without the
//! other. Whatever can be refused is refused here, before any weights load.

mod batching;
mod columns;
mod defaults;
mod device;
mod examples;
mod fitting;
mod heads;
mod identity;
mod kwargs;
mod likeness;
mod lineage;
mod memory;
mod methods;
pub mod migrate;
mod model;
mod phases;
mod picked;
mod planner;
mod reopen;
pub mod scripts;
mod sides;
mod spec;
mod split;
mod suites;
mod teacher;
mod workbench;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use self::batching::Limit;
pub use self::batching::gigabytes;
pub use self::device::{Compute, Gpus, fallback_warnings};
pub use self::examples::Example;
pub use self::identity::{Identity, Part, portable};
pub use self::lineage::{Marks, PICKED_ON, TRAINED_ON};
use self::memory::Estimate;
pub use self::model::{ModelRequest, ModelSpec, WeightFiles};
pub use self::phases::PhasePlan;
pub use self::planner::Options;
pub use self::reopen::{keep_choices, open_run, run_around};
use self::scripts::Scripts;
pub use self::sides::Sides;
pub use self::spec::{PLANNER, RunSpec};
pub use self::suites::SuitePlan;
pub use self::teacher::TeacherSpec;
pub use self::workbench::Workbench;
use crate::base::math::seed::Seed;
use crate::base::system::machine::Hardware;
use crate::config::{Experiment, Loaded, Method};
use crate::model::{Mode, Tokenizer};
use crate::store::{Phase, PhaseLength, Phases};
use crate::tasks::{BugRecord, Cursor, SourceRecord, Stage, Task};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    Train,
    Evaluate,
    /// Answers tasks, and writes no run.
    Generate,
}

/// Plain data. It holds no process, connection or device.
pub struct Plan {
    /// The experiment as the user wrote it.
    written: Experiment,
    /// The same with every default and every choice of the planner's filled in.
    pub loaded: Loaded,
    pub purpose: Purpose,
    pub created_at: jiff::ZonedDateTime,
    pub template_date: jiff::ZonedDateTime,
    pub model: ModelSpec,
    /// The keys of the weights whose head is not the embedding, although their config says so.
    pub untied: Vec<String>,
    pub tokenizer: Tokenizer,
    /// `None` also if the plan trains nothing.
    pub teacher: Option<TeacherSpec>,
    pub sources: BTreeMap<String, SourceRecord>,
    pub sides: Sides,
    pub bugs: BugRecord,
    pub scripts: Scripts,
    /// The ids of the tasks that failed the audit.
    pub left_out: Vec<String>,
    /// What the weights that it starts from were trained on.
    inherited: Marks,
    pub training_examples: Vec<Example>,
    /// Their tasks as they were read, where `prompt.shorten` may have changed them.
    unshortened: Vec<Arc<Task>>,
    pub phases: Vec<PhasePlan>,
    /// GRPO's curriculum. Empty if it has none.
    pub stages: Vec<Stage>,
    pub suites: Vec<SuitePlan>,
    pub checkpointing: bool,
    pub rollout_batch_size: usize,
    /// Whether episodes keep their part of the KV cache between turns.
    pub keeps_cache: bool,
    pub estimate: Estimate,
    pub limit: Limit,
    pub hardware: Hardware,
    pub rank_count: usize,
    pub warnings: Vec<String>,
}

impl Plan {
    pub fn experiment(&self) -> &Experiment {
        &self.loaded.experiment
    }

    pub fn seed(&self) -> Seed {
        Seed::new(self.experiment().seed as u64)
    }

    pub fn stage(&self, phase: &PhasePlan, cursor: &Cursor) -> Option<&Stage> {
        if phase.phase() == Phase::Grpo { self.stages.get(cursor.index) } else { None }
    }

    pub fn phase_lengths(&self) -> Phases {
        Phases(self.phases.iter().map(|phase| PhaseLength { phase: phase.phase(), steps: phase.steps }).collect())
    }

    pub fn total_steps(&self) -> usize {
        self.phases.last().map_or(0, PhasePlan::end)
    }

    /// Whether the KL reference needs weights of its own. A new adapter's reference is the bare model.
    pub fn copies_reference(&self, phase: &PhasePlan) -> bool {
        let starts_bare =
            matches!(self.model.blueprint.mode, Mode::Adapter(_)) && self.model.adapter.is_none() && phase.start == 0;
        matches!(&phase.method, Method::Grpo(grpo) if grpo.beta > 0.0 && !starts_bare)
    }

    /// What its weights will have been trained on.
    pub fn trained_on(&self) -> Marks {
        let tasks = self.training_examples.iter().map(|example| &example.task).chain(&self.unshortened);
        self.inherited.clone().with(&Vec::from_iter(tasks.map(|task| &**task)))
    }
}
