//! Tries a run before it is started: trains its warm start, samples the first steps after that, and writes nothing.

mod advice;
mod figures;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result};
use indexmap::IndexMap;
use serde::Serialize;

pub use self::figures::Figures;
use crate::base::math::stats::mean;
use crate::base::system::progress::{Progress, Unit};
use crate::config::Loaded;
use crate::plan::{Options, PhasePlan, Plan, Purpose};
use crate::run::{Job, LoadedModel};
use crate::store::Phase;
use crate::training::rollout::{Episode, OomBackoff};
use crate::training::trainer::{Trainer, TrainerState};

/// The probe makes no further step that would take it past this share of the run's time.
const TIME_SHARE: f64 = 0.085;
/// A warm start may take this long on top, or this share of the run's time if that is more.
const WARM_START_SECS: f64 = 120.0;
const WARM_START_SHARE: f64 = 0.1;
/// The share of all evaluation that is played to time it.
const EVALUATED_SHARE: f64 = 0.05;
const MOST_EVALUATED: usize = 64;
const ENOUGH_GROUPS: usize = 64;

#[derive(Serialize)]
pub struct Probe {
    /// The phase that the figures are of: GRPO, or else the first that samples.
    pub phase: Option<Phase>,
    /// The steps of earlier phases that were trained before its groups were sampled. The run may make more.
    pub warm_start_steps: usize,
    /// Of the groups that the phase draws first, which with a curriculum are those of its first stage.
    #[serde(flatten)]
    pub first: Option<Figures>,
    /// Of all groups, by task source.
    pub sources: BTreeMap<String, Figures>,
    pub estimated_run_secs: f64,
    /// The parts of that.
    pub estimated_secs: IndexMap<String, f64>,
    pub elapsed_secs: f64,
    /// The reasons why the run cannot learn.
    pub warnings: Vec<String>,
    pub advice: Vec<String>,
}

/// Plans as a run does, but for no tracker and no upload.
pub fn plan_probe(mut loaded: Loaded, progress: &Progress) -> Result<Job> {
    (loaded.experiment.export.push, loaded.experiment.log.report_to) = (None, Vec::new());
    Job::new(loaded, Options { may_audit: true, ..Options::new(Purpose::Train) }, progress)
}

struct Prober<'a> {
    job: &'a Job,
    model: LoadedModel,
    backoff: OomBackoff,
    began: Instant,
    warm_start_secs: f64,
    estimated_secs: IndexMap<String, f64>,
}

/// `began` is when planning began. `groups` replaces the limits on time.
pub fn probe(job: &Job, began: Instant, groups: Option<usize>, progress: &Progress) -> Result<Probe> {
    let plan = &job.plan;
    let model = job.load(Path::new("runs"), progress)?;
    crate::base::system::interrupt::listen()?;
    let estimated_secs = [("start".to_owned(), began.elapsed().as_secs_f64())].into();
    let mut prober = Prober { job, model, backoff: OomBackoff::default(), began, warm_start_secs: 0.0, estimated_secs };
    let sampling = || plan.phases.iter().filter(|phase| phase.method.sampling().is_some());
    let probed = sampling().find(|phase| phase.phase() == Phase::Grpo).or(sampling().next());

    prober.time_evaluation()?;
    let is_earlier = |phase: &PhasePlan| probed.is_some_and(|probed| phase.start < probed.start);
    let mut warm_start_steps = 0;
    for phase in plan.phases.iter().filter(|phase| is_earlier(phase)) {
        warm_start_steps += prober.warm_up(phase, groups.is_some(), progress)?;
    }
    progress.note("trying the first steps, with a learning rate of 0");
    for phase in plan.phases.iter().filter(|phase| probed.is_none_or(|probed| phase.start > probed.start)) {
        // The first step also pays for its memory, so a cheap one is made again.
        prober.try_phase(phase, |_, steps, _| steps < 2 && phase.steps >= 50)?;
    }
    let goes_on = |sampled: usize, _, has_time: bool| {
        groups.map_or(has_time && sampled < ENOUGH_GROUPS, |groups| sampled < groups)
    };
    let draws = probed.map(|phase| prober.try_phase(phase, goes_on)).transpose()?.unwrap_or_default();

    let groups_of = |is_counted: &dyn Fn(usize, &Episode) -> bool| {
        let groups = draws.iter().flat_map(|(stage, episodes)| {
            let groups = episodes.chunk_by(|one, other| one.group == other.group);
            groups.filter(move |group| is_counted(*stage, &group[0]))
        });
        Figures::of(&Vec::from_iter(groups), probed?.phase(), &job.scorer)
    };
    let of_source =
        |name: &String| Some((name.clone(), groups_of(&|_, episode| episode.example.task.source == *name)?));
    let mut probe = Probe {
        phase: probed.map(PhasePlan::phase),
        warm_start_steps,
        first: groups_of(&|stage, _| stage == 0),
        sources: plan.sources.keys().filter_map(of_source).collect(),
        estimated_run_secs: prober.estimated_secs.values().sum(),
        estimated_secs: prober.estimated_secs,
        elapsed_secs: began.elapsed().as_secs_f64(),
        warnings: Vec::new(),
        advice: Vec::new(),
    };
    let all = groups_of(&|_, _| true);
    (probe.warnings, probe.advice) = advice::advise(plan, probed, warm_start_steps, all.as_ref(), &probe.sources);
    Ok(probe)
}

impl Prober<'_> {
    /// Plays a few tasks of each suite. Only their time is looked at.
    fn time_evaluation(&mut self) -> Result<()> {
        let plan = &self.job.plan;
        for suite in &plan.suites {
            let all = suite.examples.len();
            let played = suite.examples.len() * evaluation_count(plan);
            let count = ((EVALUATED_SHARE * played as f64) as usize).clamp(1, all.min(MOST_EVALUATED));
            let examples =
                Vec::from_iter((0..count).map(|index| (&suite.examples[index * all / count], plan.seed().at(index))));
            let began = Instant::now();
            let rollouts = self.job.rollouts(&self.backoff, 0);
            rollouts.play(self.model.policy(), &examples, suite.decoding, suite.settings.max_turns, false)?;
            *self.estimated_secs.entry("eval".into()).or_default() +=
                began.elapsed().as_secs_f64() * played as f64 / count as f64;
        }
        Ok(())
    }

    /// Trains the phase as the run does, to its end or until the time for that is spent. Returns the steps made.
    fn warm_up(&mut self, phase: &PhasePlan, is_unlimited: bool, progress: &Progress) -> Result<usize> {
        let plan = &self.job.plan;
        let name = phase.method.key("");
        let mut trainer = Trainer::new(plan, phase, self.job.kernels.device(), &self.model.params, None)?;
        let mut state = TrainerState::default();
        let began = Instant::now();
        let mut done = 0;
        progress.begin(&name, Unit::Steps, 0, phase.steps as u64);
        while done < phase.steps {
            let rollouts = self.job.rollouts(&self.backoff, phase.start + done);
            done += 1;
            let step = self.model.step(plan, &mut trainer, done, rollouts, &mut state);
            step.with_context(|| format!("{name} step {done}"))?;
            progress.advance(done as u64, "");
            let secs = began.elapsed().as_secs_f64();
            self.estimated_secs.insert(name.clone(), secs * phase.steps as f64 / done as f64);
            let allowed = WARM_START_SECS.max(WARM_START_SHARE * self.estimated_secs.values().sum::<f64>());
            if !is_unlimited && self.warm_start_secs + secs > allowed {
                break;
            }
        }
        progress.end();
        self.warm_start_secs += began.elapsed().as_secs_f64();
        Ok(done)
    }

    /// Returns each draw's episodes, with its stage. Every other draw is of the first stage, and the later ones take turns.
    /// `goes_on` gets the groups and the draws so far, and whether there is time for another.
    fn try_phase(
        &mut self,
        phase: &PhasePlan,
        goes_on: impl Fn(usize, usize, bool) -> bool,
    ) -> Result<Vec<(usize, Vec<Episode>)>> {
        let plan = &self.job.plan;
        let name = phase.method.key("");
        let mut trainer = Trainer::new(plan, phase, self.job.kernels.device(), &self.model.params, None)?;
        trainer.peak_learning_rate = 0.0;
        let starts = plan.stages.iter().filter(|_| phase.phase() == Phase::Grpo).skip(1).map(|stage| stage.start_step);
        let starts = [0].into_iter().chain(starts.map(|start| start.next_multiple_of(phase.iterations())));
        let mut stages = Vec::from_iter(starts.map(|start| (start, TrainerState::default())));
        let mut draws = Vec::new();
        let mut times = Vec::new();
        let mut groups = 0;
        loop {
            let stage =
                if draws.len() % 2 == 0 || stages.len() == 1 { 0 } else { 1 + draws.len() / 2 % (stages.len() - 1) };
            let (done, carried) = &mut stages[stage];
            let began = Instant::now();
            let mut episodes = Vec::new();
            for _ in 0..phase.iterations() {
                let rollouts = self.job.rollouts(&self.backoff, phase.start + (*done).min(phase.steps - 1));
                *done += 1;
                let step = self.model.step(plan, &mut trainer, *done, rollouts, carried);
                episodes.extend(step.with_context(|| format!("{name} step {done}"))?.1);
            }
            times.push(began.elapsed().as_secs_f64());
            groups += episodes.last().map_or(0, |episode| episode.group + 1);
            draws.push((carried.cursor.index, episodes));

            let each = mean(times.iter().copied().skip(usize::from(times.len() > 1))).expect("there is one");
            self.estimated_secs.insert(name.clone(), each * phase.steps as f64 / phase.iterations() as f64);
            let allowed = self.warm_start_secs + TIME_SHARE * self.estimated_secs.values().sum::<f64>();
            if !goes_on(groups, draws.len(), self.began.elapsed().as_secs_f64() + each <= allowed) {
                return Ok(draws);
            }
        }
    }
}

/// How often the run evaluates, if no stage ends early.
fn evaluation_count(plan: &Plan) -> usize {
    let eval = &plan.experiment().eval;
    let within = |phase: &PhasePlan| {
        let periodic = eval.every_steps.into_iter().flat_map(|every| (every..phase.steps).step_by(every));
        let stages = plan.stages.iter().skip(1).filter(|_| eval.at_stage_ends && phase.phase() == Phase::Grpo);
        let ends =
            stages.map(|stage| stage.start_step).filter(|step| eval.every_steps.is_none_or(|every| step % every != 0));
        1 + periodic.count() + ends.count()
    };
    1 + plan.phases.iter().map(within).sum::<usize>()
}
