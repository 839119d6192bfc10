//! An experiment's tasks with their scorer, and every check made that needs no model.
//!
//! It has its own copy of the experiment, which it completes with the defaults that depend on the tasks.

use std::collections::HashSet;

use anyhow::Result;

use super::sides::KeptSplit;
use super::suites::{self, Members};
use super::{Example, Purpose, RunSpec, columns, defaults, likeness, methods, migrate, split};
use crate::base::error::Refusal;
use crate::base::parallel::map_in_order;
use crate::base::system::progress::Progress;
use crate::base::template::Template;
use crate::config::{AnswerFormat, BeforeRun, Environment, Experiment, Loaded, Tracker, Training};
use crate::scoring::audit::{Audit, Auditor};
use crate::scoring::reward::Scorer;
use crate::scoring::tools::Tools;
use crate::store::RunFiles;
use crate::tasks::{BugRecord, Prompter, Stage, Task, TaskSet, plan_stages};

pub struct Workbench {
    pub loaded: Loaded,
    pub tasks: TaskSet,
    pub scorer: Scorer,
    pub auditor: Auditor,
    pub members: Members,
    /// The ids of the tasks that `[sft]` trains on.
    pub taught: HashSet<String>,
    pub warnings: Vec<String>,
    /// Why most training tasks cannot be trained on, if that is so.
    pub shortage: Option<String>,
    /// The tasks are those of a run, on the sides that it gave them.
    pub keeps_split: bool,
}

/// A phase's updates, if an epoch has `epoch_length` tasks and each draw of prompts gives `iterations` updates.
pub fn count_steps(training: &Training, prompts_per_step: usize, iterations: usize, epoch_length: usize) -> usize {
    let draws = training.num_train_epochs * epoch_length as f64 / prompts_per_step as f64;
    // The margin keeps 0.1 epochs of 30 tasks from rounding up to 4.
    training.max_steps.unwrap_or(((draws - 1e-9).ceil() as usize).max(1) * iterations)
}

/// Refuses a limit of the sandbox beside an environment that runs outside it, unless a run has recorded that limit.
fn check_sandbox_limits(loaded: &Loaded) -> Result<(), Refusal> {
    let Loaded { experiment, origins, .. } = loaded;
    if !matches!(experiment.env, Environment::Command { .. } | Environment::Openenv { .. }) {
        return Ok(());
    }
    for (key, is_set) in experiment.sandbox.limits() {
        let is_recorded = origins.get(key).is_some_and(|origin| {
            let run = RunFiles::new(&origin.folder);
            origin.typed.is_none() && run.holds_a_run()
        });
        if is_set && !is_recorded && !loaded.may_be_idle(key) {
            let problem = origins.refuse(key, format!("`{key}` does not limit a command or a server"));
            return Err(
                problem.help("remove it; they run outside the sandbox, and `env.timeout_secs` limits their time")
            );
        }
    }
    Ok(())
}

/// The training tasks that `[sft]` takes.
fn taught_tasks<'t>(Loaded { experiment, origins, .. }: &Loaded, tasks: &'t TaskSet) -> Result<Vec<&'t Task>, Refusal> {
    let Some(sft) = &experiment.sft else { return Ok(Vec::new()) };
    let filter =
        sft.filter.as_ref().map(|filter| Template::expression(filter, origins.site("sft.filter"))).transpose()?;
    let mut taught = Vec::new();
    for task in tasks.tasks.iter().filter(|task| !task.held_out) {
        if filter.as_ref().map_or(Ok(true), |filter| filter.holds(&task.scope()))? {
            taught.push(&**task);
        }
    }
    Ok(taught)
}

impl Workbench {
    /// Checks what scoring needs, and every template.
    pub fn new(loaded: Loaded, progress: &Progress) -> Result<Self> {
        Self::of_run(loaded, None, progress)
    }

    /// The same with the generated bugs and the split of `run`, if these are its tasks.
    pub fn of_run(mut loaded: Loaded, run: Option<&RunSpec>, progress: &Progress) -> Result<Self> {
        check_sandbox_limits(&loaded)?;
        crate::tasks::pin_datasets(&mut loaded, progress)?;
        let mut scorer = Scorer::new(&loaded, progress)?;
        let bugs = match run {
            Some(run) if loaded.is_reopened || migrate::generates_alike(&run.experiment, &loaded.experiment) => {
                run.bugs()?
            }
            _ => BugRecord::default(),
        };
        let mut tasks = TaskSet::load(&loaded, &scorer.executor.services, &scorer.executor, &bugs)?;
        let mut warnings = run.map(|run| migrate::stand_in_bugs(run, &loaded, &mut tasks)).unwrap_or_default();
        columns::fill_in(&mut loaded, &tasks)?;
        let experiment = &loaded.experiment;
        crate::repository::rows::add_context(experiment, &mut tasks, &scorer.executor)?;
        let tools = scorer.tools.as_ref().map(Tools::schemas);
        scorer.executor.prompter =
            experiment.prompt.as_ref().map(|prompt| Prompter::new(prompt, &loaded, &tasks, tools)).transpose()?;
        let edits_nothing =
            matches!(experiment.answer, AnswerFormat::Edits { .. }) && scorer.executor.env.repository().is_none();
        if edits_nothing && !matches!(experiment.env, Environment::None) {
            return Err(loaded.origins.refuse("answer.type", "`edits` needs an [env] of type `repository`").into());
        }
        likeness::describe(&mut tasks, &loaded, &scorer.executor)?;
        let kept = run.and_then(|run| KeptSplit::of(run, &tasks, &loaded, progress));
        let mut shortage = split::join_families(&mut tasks, &loaded);
        if let Some(kept) = &kept {
            warnings.extend(kept.restore(&mut tasks));
            shortage = None;
        }
        let taught = taught_tasks(&loaded, &tasks)?;
        if let Some(prompter) = &scorer.executor.prompter {
            map_in_order(&taught, |task| prompter.with_completion(task, str::to_owned).map(drop))?;
        }
        let taught = taught.iter().map(|task| task.id.clone()).collect();
        scorer.check(&tasks)?;
        let unheld = experiment
            .tasks
            .iter()
            .filter(|(name, source)| source.options().holdout > 0.0 && tasks.sources[*name].holdout == 0);
        warnings.extend(unheld.map(|(name, _)| split::unheld(&tasks, &loaded, name)));
        let auditor = Auditor::new(&loaded, &tasks)?;
        Ok(Self {
            auditor,
            loaded,
            tasks,
            scorer,
            members: Members::new(),
            taught,
            warnings,
            shortage,
            keeps_split: kept.is_some(),
        })
    }

    /// Fills in the defaults that depend on other keys, and checks the keys of training and evaluation against each other.
    pub fn resolve_for(mut self, purpose: Purpose) -> Result<Self, Refusal> {
        let experiment = &mut self.loaded.experiment;
        if experiment.methods().is_empty() && purpose != Purpose::Generate {
            experiment.grpo.get_or_insert_default();
        }
        if let Some(grpo) = &mut experiment.grpo {
            grpo.epsilon_high.get_or_insert(grpo.epsilon);
        }
        if experiment.lora.is_some() || experiment.model.as_ref().is_some_and(|model| model.adapter.is_some()) {
            defaults::choose_batch(&mut self.loaded);
        }
        methods::check(&self.loaded)?;
        self.members = suites::resolve(&mut self.loaded, &self.tasks, purpose)?;
        self.check_turns()?;
        self.check_advances()?;
        if purpose == Purpose::Train {
            self.warnings.extend(self.overlap());
        }
        Ok(self)
    }

    /// Says how many tasks are left out of training as another source's held-out problems.
    pub fn overlap(&self) -> Option<String> {
        split::overlap(&self.tasks, &self.loaded)
    }

    /// Refuses to train on what little the held-out side has left.
    pub fn check_training_side(&self) -> Result<(), Refusal> {
        let help = "take the repeated problems out of one source, or hold out a share of a single one; if their \
                    prompts differ and that is meant, set `eval.allow_shared_answers = true`";
        let refuse = |cause: &String| Err(self.loaded.origins.refuse("tasks", cause).help(help));
        self.shortage.as_ref().map_or(Ok(()), refuse)
    }

    fn check_turns(&self) -> Result<(), Refusal> {
        let Loaded { experiment, origins, .. } = &self.loaded;
        let suites = experiment
            .eval
            .suites
            .iter()
            .map(|(name, suite)| (format!("eval.suites.{name}.max_turns"), suite.max_turns));
        let phases = experiment.methods().into_iter();
        let mut all =
            phases.filter_map(|method| Some((method.key("max_turns"), method.sampling()?.0.max_turns))).chain(suites);
        if self.scorer.tools.is_some() {
            return all.find(|(_, turns)| *turns == 1).map_or(Ok(()), |(key, _)| {
                Err(origins
                    .refuse(&key, format!("`{key}` is 1, which leaves no turn for calling a tool"))
                    .help("each round of calls takes a turn, and so does the answer"))
            });
        }
        match all.find(|(_, turns)| *turns > 1 && self.scorer.feedback.is_none()) {
            Some((key, _)) => Err(origins
                .refuse(&key, format!("`{key}` is above 1, but there is no `prompt.feedback` to open a later turn"))
                .help("for example: prompt.feedback = \"Not fixed yet: {{ outcome.feedback }}\"")),
            None => Ok(()),
        }
    }

    fn check_advances(&self) -> Result<(), Refusal> {
        let Loaded { experiment, origins, .. } = &self.loaded;
        let terms = experiment.reward.terms.keys().map(|term| format!("rewards/{term}/mean"));
        let trained =
            ["reward".to_owned()].into_iter().chain(experiment.can_solve().then(|| "solve_rate".into())).chain(terms);
        let trained = Vec::from_iter(trained);
        let evaluated = suites::metric_names(experiment);
        for (name, stage) in experiment.curriculum.iter().flat_map(|curriculum| &curriculum.stages) {
            let key = format!("curriculum.stages.{name}.advance.metric");
            match stage.advance.as_ref().map(|advance| &advance.metric).filter(|metric| !trained.contains(metric)) {
                Some(metric) if !evaluated.contains(metric) => {
                    let problem = origins.refuse(&key, format!("this experiment has no metric `{metric}`"));
                    return Err(problem.suggest(metric, trained.iter().chain(&evaluated)));
                }
                Some(metric) if experiment.eval.every_steps.is_none() => {
                    return Err(origins.refuse(&key, format!("advancing on `{metric}` needs `eval.every_steps`")));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// The curriculum over the `training` tasks. Empty if there is none.
    pub fn stages(&self, training: &[&Task]) -> Result<Vec<Stage>, Refusal> {
        let Loaded { experiment, origins, .. } = &self.loaded;
        let Some(curriculum) = &experiment.curriculum else { return Ok(Vec::new()) };
        let grpo = experiment
            .grpo
            .as_ref()
            .ok_or_else(|| origins.refuse("curriculum", "`curriculum` needs a [grpo] table"))?;
        let epoch_length = training.iter().map(|task| task.repeat).sum();
        let steps = count_steps(&grpo.training, grpo.prompts_per_step, grpo.num_iterations, epoch_length);
        plan_stages(curriculum, origins, &self.tasks, training, steps, grpo.num_iterations)
    }

    pub fn training_tasks(&self) -> Vec<&Task> {
        self.tasks.tasks.iter().filter(|task| !task.held_out).map(|task| &**task).collect()
    }

    pub fn audit(&self) -> Result<Audit> {
        self.scorer.start()?;
        self.auditor.run(&self.loaded, &self.tasks, &self.scorer)
    }

    /// The audit that `check.before_run` asks for. Returns the ids of the tasks to leave out.
    pub fn audit_before_run(&mut self, examples: &[Example]) -> Result<Vec<String>> {
        match self.loaded.experiment.check.before_run {
            BeforeRun::Filter if self.scorer.executor.env.is_sandboxed() => {
                self.scorer.start()?;
                let tasks = Vec::from_iter(examples.iter().map(|example| &*example.task));
                let (left_out, warning) = self.auditor.filter(&self.loaded, tasks, &self.scorer)?;
                self.warnings.extend(warning);
                return Ok(left_out);
            }
            BeforeRun::Filter | BeforeRun::Off => {}
            before_run => {
                let audit = self.audit()?;
                if before_run == BeforeRun::Refuse {
                    audit.verdict()?;
                }
                self.warnings.extend(audit.problems.into_iter().chain(audit.warnings));
            }
        }
        Ok(Vec::new())
    }

    /// Cuts every phase and suite to a few steps and tasks, gives each stage one draw, and sends nothing anywhere.
    pub fn cut_to_smoke_test(&mut self) -> Result<(), Refusal> {
        const STEPS: usize = 2;
        const PROMPTS: usize = 2;
        const TASKS: usize = 4;
        let stages = self.stages(&self.training_tasks())?;
        for (_, training, prompts_per_step) in self.loaded.experiment.trainings_mut() {
            training.max_steps = Some(training.max_steps.map_or(STEPS, |steps| steps.min(STEPS)));
            training.warmup_steps = training.warmup_steps.min(1.0);
            *prompts_per_step = PROMPTS.min(*prompts_per_step);
        }
        let Experiment { grpo, curriculum, eval, check, export, log, .. } = &mut self.loaded.experiment;
        export.push = None;
        log.report_to.retain(|tracker| *tracker == Tracker::Tensorboard);
        if let Some((grpo, curriculum)) = grpo.as_mut().zip(curriculum.as_mut()) {
            grpo.training.max_steps = grpo.training.max_steps.max(Some(stages.len() * grpo.num_iterations));
            for (index, Stage { name, .. }) in stages.iter().enumerate() {
                let stage = curriculum.stages.get_mut(name).expect("planned from these");
                (stage.start_step, stage.start_share) = (Some(index * grpo.num_iterations), None);
            }
        }
        eval.every_steps = eval.every_steps.and(Some(1));
        for limit in eval.suites.values_mut().map(|suite| &mut suite.limit).chain([&mut check.limit]) {
            *limit = Some(limit.map_or(TASKS, |limit| limit.min(TASKS)));
        }
        Ok(())
    }
}
