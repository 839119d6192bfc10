//! A run's state apart from its tensors, and the checkpoints that hold both.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Job, LoadedModel};
use crate::base::error::{Refusal, quoted_list, refusal};
use crate::base::system::progress::Progress;
use crate::config::Which;
use crate::plan::Plan;
use crate::store::{self, FORMAT_VERSION, LogLengths, RunDir, RunFiles, Status, SuiteResult, SuiteSummary, Summary};
use crate::training::eval::Selection;
use crate::training::trainer::{CheatMonitor, LearningMonitor, SignalMonitor, Trainer, TrainerState};

const STATE_FILE: &str = "state.json";
const BEST_FOLDER: &str = "best";

/// Randomness and the task order follow from `summary.steps`, so they are not here.
#[derive(Serialize, Deserialize)]
pub struct RunState {
    format_version: u32,
    pub summary: Summary,
    pub logs: LogLengths,
    /// Each suite's latest result.
    pub latest: BTreeMap<String, SuiteResult>,
    /// Evaluations in this phase since the best one.
    pub stale_evaluations: usize,
    #[serde(default)]
    pub selection: Selection,
    #[serde(rename = "carried")]
    pub trainer_state: TrainerState,
    #[serde(rename = "watch")]
    pub learning: LearningMonitor,
    #[serde(default)]
    pub cheats: CheatMonitor,
    #[serde(default)]
    pub signal: SignalMonitor,
    /// The checkpoint was saved only because of the time, and the next one replaces it.
    #[serde(default)]
    pub is_timed: bool,
}

impl RunState {
    pub fn new(plan: &Plan) -> Self {
        let suites = plan.suites.iter().map(|suite| {
            (
                suite.name.clone(),
                SuiteSummary { split: suite.settings.split, picked: suite.picked, ..SuiteSummary::default() },
            )
        });
        let summary = Summary {
            format_version: FORMAT_VERSION,
            name: plan.experiment().name.clone(),
            status: Status::Running,
            error: None,
            steps: 0,
            errors: 0,
            left_out: plan.left_out.len(),
            elapsed_secs: 0.0,
            peak_memory_bytes: None,
            peak_gpu_memory_bytes: None,
            estimated_memory_bytes: None,
            warnings: Vec::new(),
            suites: suites.collect(),
        };
        Self {
            format_version: FORMAT_VERSION,
            summary,
            logs: LogLengths::default(),
            latest: BTreeMap::new(),
            stale_evaluations: 0,
            selection: Selection::default(),
            trainer_state: TrainerState::default(),
            learning: LearningMonitor::default(),
            signal: SignalMonitor::default(),
            cheats: CheatMonitor::default(),
            is_timed: false,
        }
    }

    pub fn read(checkpoint: &Path) -> Result<Self, Refusal> {
        let mut state: Self = RunFiles::read(&checkpoint.join(STATE_FILE))?;
        state.format_version = FORMAT_VERSION;
        state.summary.format_version = FORMAT_VERSION;
        Ok(state)
    }
}

/// The checkpoint after `from` updates, or else the last one that is whole. `None` is the start of the run.
pub fn choose(files: &RunFiles, from: Option<usize>, progress: &Progress) -> Result<Option<PathBuf>, Refusal> {
    let saved = files.checkpoints();
    let whole =
        |step: usize| store::check_folder(&files.checkpoint(step), STATE_FILE).map(|()| Some(files.checkpoint(step)));
    match from {
        Some(0) => return Ok(None),
        Some(step) if saved.contains(&step) => return whole(step),
        Some(step) => {
            let steps = if saved.is_empty() { "none".into() } else { quoted_list(saved.iter().map(usize::to_string)) };
            let problem = format!("{} has no checkpoint at step {step}", files.root.display());
            return Err(refusal(problem).help(format!("it has {steps}")));
        }
        None => {}
    }
    for (index, step) in saved.iter().enumerate().rev() {
        match whole(*step) {
            Err(damage) if index > 0 => progress.warn(&format!("{damage}; going back to the checkpoint before")),
            Err(damage) => {
                let restart = format!("`runner resume {} --from 0` starts the run again", files.root.display());
                return Err(damage.help(format!("no checkpoint is whole; {restart}")));
            }
            chosen => return chosen,
        }
    }
    Ok(None)
}

/// Saves a checkpoint, unless this step has one: that is just as good to resume from.
pub fn save(
    job: &Job,
    directory: &RunDir,
    state: &mut RunState,
    model: &LoadedModel,
    trainer: &Trainer,
    limit: Option<usize>,
) -> Result<()> {
    let files = &directory.files;
    let folder = files.checkpoint(state.summary.steps);
    if folder.exists() {
        return Ok(());
    }
    state.logs = directory.sync_logs()?;
    store::publish_folder(&folder, |folder| {
        job.save(model, folder)?;
        trainer.save(folder)?;
        if files.weights(Which::Best).exists() {
            store::copy_folder(&files.weights(Which::Best), &folder.join(BEST_FOLDER))?;
        }
        store::write_json(&folder.join(STATE_FILE), state)?;
        store::seal_folder(folder).and_then(|()| directory.claim.check())
    })?;
    let before = files.checkpoints().into_iter().rev().nth(1).map(|step| files.checkpoint(step));
    let timed = before.filter(|before| RunState::read(before).is_ok_and(|state| state.is_timed));
    timed.iter().try_for_each(|folder| store::remove_folder(folder))?;
    let kept = limit.unwrap_or(usize::MAX).saturating_add(state.is_timed.into());
    let stale = files.checkpoints().into_iter().rev().skip(kept);
    stale.into_iter().try_for_each(|step| store::remove_folder(&files.checkpoint(step)))
}

/// Puts the directory back as it was when `state` was saved, or as it began.
pub fn rewind(directory: &RunDir, state: &RunState, checkpoint: Option<&Path>) -> Result<()> {
    let files = &directory.files;
    // The summary goes first and the logs last, so that a kill in between leaves a run that resumes.
    store::write_json(&files.summary(), &state.summary)?;
    store::close_fill(&files.root)?;
    [files.root.clone(), files.checkpoint_folder()].iter().try_for_each(|folder| store::remove_unfinished(folder))?;
    let later =
        files.checkpoints().into_iter().rev().filter(|step| checkpoint.is_none() || *step > state.summary.steps);
    later.into_iter().try_for_each(|step| store::remove_folder(&files.checkpoint(step)))?;
    store::remove_folder(&files.weights(Which::Final))?;
    // Failing means that there is none, and the run's end replaces it in any case.
    let _ = std::fs::remove_file(files.report());
    match checkpoint.map(|folder| folder.join(BEST_FOLDER)).filter(|best| best.exists()) {
        Some(best) => store::publish_folder(&files.weights(Which::Best), |folder| store::copy_folder(&best, folder))?,
        None => store::remove_folder(&files.weights(Which::Best))?,
    }
    directory.cut_logs(state.logs)
}
