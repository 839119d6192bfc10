//! The loop over phases and steps. Where it stands is wholly in [`RunState`], so a resume enters it anywhere.
//!
//! `evaluating.rs` has its evaluations, and `recording.rs` all that it writes.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::checkpoint::RunState;
use super::{Finished, Job, LoadedModel};
use crate::base::error::Interrupted;
use crate::base::system::progress::{Progress, Unit};
use crate::base::system::secrets::hide;
use crate::config::{Method, Which, name_of};
use crate::plan::scripts::DataFiles;
use crate::plan::{PhasePlan, Plan, Purpose};
use crate::results::track::Trackers;
use crate::store::{Label, Phase, RunDir, RunFiles, Status};
use crate::training::rollout::OomBackoff;
use crate::training::trainer::{Trainer, idle_step, unrewarded};

/// The most work that a kill may undo, unless one step takes longer.
const MOST_UNSAVED: Duration = Duration::from_secs(300);

pub struct RunLoop<'a> {
    pub(super) job: &'a Job,
    pub(super) plan: &'a Plan,
    pub(super) model: LoadedModel,
    /// Only rank 0 has one. The others go through the same steps, and write nothing.
    pub(super) directory: Option<RunDir>,
    pub(super) state: RunState,
    pub(super) progress: &'a Progress,
    pub(super) backoff: OomBackoff,
    /// When `summary.elapsed_secs` was last brought up to date.
    pub(super) last_timed: Instant,
    pub(super) last_saved: Instant,
    /// The logs hold a part of a step or an evaluation, and so fit no checkpoint.
    pub(super) is_recording: bool,
    pub(super) trackers: Option<Trackers>,
    /// As `plan.json` has it, once this process has looked.
    pub(super) scoring_data: Option<DataFiles>,
}

impl<'a> RunLoop<'a> {
    pub fn new(
        job: &'a Job,
        model: LoadedModel,
        directory: Option<RunDir>,
        state: RunState,
        progress: &'a Progress,
    ) -> Self {
        let trackers = directory.as_ref().map(|directory| super::start_trackers(&job.plan, directory));
        Self {
            job,
            plan: &job.plan,
            model,
            directory,
            state,
            progress,
            backoff: OomBackoff::default(),
            last_timed: Instant::now(),
            last_saved: Instant::now(),
            is_recording: false,
            trackers,
            scoring_data: None,
        }
    }

    /// Runs to the end, however it ends. `trainer` is one restored from a checkpoint, for the phase of the last update.
    pub fn finish(mut self, trainer: Option<Trainer<'a>>) -> Result<Option<Finished>> {
        let ranks = self.job.ranks;
        let Some(directory) = &self.directory else {
            ranks.settle(self.run_phases(trainer))?;
            return Ok(None);
        };
        let files = directory.files.clone();
        let claim = directory.claim.clone();
        self.progress.note(&format!("writing to {}", files.root.display()));
        self.warn(self.plan.warnings.clone());
        self.warn(self.job.scorer.warning());
        let result = ranks.settle(self.write_summary().and_then(|()| self.run_phases(trainer)));
        // A file that the scoring writes as it exits is no part of its data.
        self.job.scorer.finish();
        let result = result.and_then(|status| {
            self.write_summary()?;
            super::push::after_training(self.plan, &files, self.progress)?;
            Ok(status)
        });
        self.progress.end();
        let summary = &mut self.state.summary;
        (summary.status, summary.error) = match result {
            Ok(status) => (status, None),
            Err(error) if error.is::<Interrupted>() => (Status::Interrupted, None),
            Err(error) => (Status::Failed, Some(hide(&format!("{error:#}")))),
        };
        claim.check()?;
        self.conclude(&files);
        match self.write_summary() {
            // On a full disk, the first error is the one to report.
            Err(error) if self.state.summary.error.is_none() => Err(error),
            _ => Ok(Some(Finished { files, summary: self.state.summary })),
        }
    }

    /// Lets the trackers finish, and writes the report. Neither can fail the run.
    fn conclude(&mut self, files: &RunFiles) {
        let waiting = Instant::now();
        if let Some(trackers) = &mut self.trackers {
            let warnings = trackers.finish(self.state.summary.status);
            self.warn(warnings);
        }
        self.last_timed += waiting.elapsed();
        if let Err(error) = crate::results::report::write_page(files, &self.state.summary) {
            self.warn([format!("there is no report: {error:#}")]);
        }
    }

    pub(super) fn steps(&self) -> usize {
        self.state.summary.steps
    }

    fn run_phases(&mut self, mut restored: Option<Trainer<'a>>) -> Result<Status> {
        if let Some(directory) = &self.directory {
            directory.sync_logs()?;
        }
        if self.plan.purpose == Purpose::Evaluate {
            self.evaluate()?;
        }
        let mut status = Status::Completed;
        for phase in &self.plan.phases {
            if self.steps() > phase.end() {
                continue;
            }
            let mut trainer = match restored.take() {
                Some(trainer) => trainer,
                None => Trainer::new(self.plan, phase, self.job.kernels.device(), &self.model.params, None)?,
            };
            status = match self.run_phase(phase, &mut trainer) {
                Err(error) if trainer.is_sound() && !self.is_recording => {
                    let saved = self.save_checkpoint(phase, &trainer, false);
                    // After a failure, that is the error to report.
                    if error.is::<Interrupted>() {
                        saved?;
                    }
                    return Err(error);
                }
                result => result?,
            };
        }
        if self.plan.purpose == Purpose::Train {
            self.save_weights(Which::Final)?;
        }
        for (name, suite) in &mut self.state.summary.suites {
            suite.r#final = self.state.latest.get(name).cloned();
        }
        Ok(status)
    }

    /// A step's checkpoint comes before its evaluation, so a run that is lengthened later owes nothing to its old last one.
    fn run_phase(&mut self, phase: &PhasePlan, trainer: &mut Trainer) -> Result<Status> {
        let name = name_of(&phase.phase());
        let mut is_bar_shown = false;
        let mut longest_round = Duration::ZERO;
        loop {
            let round = Instant::now();
            let done = self.steps() - phase.start;
            if self.is_evaluation_due(phase, trainer, done) && self.evaluate()? {
                is_bar_shown = false;
                self.show_results_to_curriculum(phase, done);
            }
            self.hear_other_ranks()?;
            if done == phase.steps {
                self.check_learning(phase);
                return Ok(Status::Completed);
            }
            if done == 0 {
                self.state.stale_evaluations = 0;
            }
            if self.is_out_of_patience(phase) {
                self.save_checkpoint(phase, trainer, false)?;
                return Ok(Status::StoppedEarly);
            }
            if !is_bar_shown {
                self.progress.begin(&name, Unit::Steps, done as u64, phase.steps as u64);
                is_bar_shown = true;
            }
            let number = done + 1;
            self.step(phase, trainer, number).with_context(|| format!("{name} step {number}"))?;
            // One slow round long ago must not make every later step a checkpoint.
            longest_round = longest_round.min(MOST_UNSAVED / 2).max(round.elapsed());
            let is_planned = number == phase.steps || number.is_multiple_of(phase.training().save_steps);
            if is_planned || self.last_saved.elapsed() + longest_round >= MOST_UNSAVED {
                self.save_checkpoint(phase, trainer, !is_planned)?;
            }
        }
    }

    fn step(&mut self, phase: &PhasePlan, trainer: &mut Trainer, number: usize) -> Result<()> {
        let plan = self.plan;
        let cursor = trainer.cursor(&self.state.trainer_state, number - 1);
        let stage = plan.stage(phase, &cursor).map(|stage| stage.name.as_str());
        if let Some(name) = stage
            && cursor.since + 1 == number
        {
            self.progress.note(&format!("stage `{name}` begins"));
        }
        let rollouts = self.job.rollouts(&self.backoff, self.steps());
        let (metrics, episodes) = self.model.step(plan, trainer, number, rollouts, &mut self.state.trainer_state)?;
        self.is_recording = true;
        self.state.summary.steps += 1;
        let shown = if phase.phase() == Phase::Grpo { "reward" } else { "loss" };
        let figure = metrics.get(shown).map_or(String::new(), |value| format!("{shown} {value:.3}"));
        self.progress.advance(number as u64, &figure);
        self.warn(idle_step(&phase.method, &metrics));
        if phase.phase() == Phase::Grpo {
            let cheating = self.state.cheats.observe(&metrics);
            self.warn(cheating);
            let running_out = self.state.signal.observe(&episodes, number, phase.epoch(number, 0));
            self.warn(running_out);
            self.warn(unrewarded(&episodes, &self.state.summary.warnings));
            if self.state.learning.observe(&metrics) {
                self.check_learning(phase);
            }
        }
        self.log(Label { phase: phase.phase(), step: number, suite: None, stage }, metrics, &episodes)?;
        self.is_recording = false;
        self.write_summary()
    }

    fn check_learning(&mut self, phase: &PhasePlan) {
        if let Method::Grpo(settings) = &phase.method {
            let warnings = self.state.learning.warnings(settings);
            self.warn(warnings);
        }
    }
}
