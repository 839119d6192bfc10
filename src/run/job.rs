//! A plan, with the scorer, the device and the ranks that carry it out.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::loading::{Fingerprints, LoadedModel};
use crate::base::ranks::Ranks;
use crate::base::system::progress::Progress;
use crate::config::Loaded;
use crate::execution::sandbox::Sandbox;
use crate::kernels::Kernels;
use crate::model::{Mode, adapter, save};
use crate::plan::scripts::{self, DataFiles};
use crate::plan::{Identity, Marks, Options, Plan, Purpose, RunSpec, TRAINED_ON, gigabytes};
use crate::scoring::reward::{Scorer, TrainingProgress};
use crate::store::{RunFiles, write_file, write_json};
use crate::training::rollout::{OomBackoff, Rollouts};

const DEFAULT_DDP_TIMEOUT_SECS: usize = 1800;

pub struct Job {
    pub plan: Plan,
    pub scorer: Scorer,
    pub kernels: Arc<dyn Kernels>,
    pub ranks: Ranks,
    /// Those of the run whose weights are evaluated or asked.
    pub(super) expected_weights: Fingerprints,
    /// What the weights that it saves were trained on.
    pub(super) trained: Marks,
}

impl Job {
    /// Plans the experiment, and opens its GPU if it has one.
    pub fn new(loaded: Loaded, options: Options, progress: &Progress) -> Result<Self> {
        let options = Options { reads_weights: true, ..options };
        let (mut plan, scorer) = Plan::new(loaded, &options, progress)?;
        let mut head_dims = vec![plan.model.blueprint.config().head_dim];
        head_dims.extend(plan.teacher.iter().map(|teacher| teacher.blueprint.config().head_dim));
        head_dims.dedup();
        let kernels = plan.model.compute.open(&head_dims)?;
        let needed = plan.estimate.peak_memory_bytes;
        if let Some(gpu) = &plan.model.compute.gpu
            && needed as u64 > gpu.free_bytes
        {
            let [needed, free] = [needed, gpu.free_bytes as usize].map(gigabytes);
            plan.warnings.push(format!(
                "the run may need {needed}, and only {free} of the GPU is free; `model.max_memory_gb` plans for less"
            ));
        }
        let trained = if plan.purpose == Purpose::Train { plan.trained_on() } else { Marks::default() };
        let expected_weights = options.evaluated.map(|run| run.fingerprints).unwrap_or_default();
        Ok(Self { plan, scorer, kernels, ranks: options.ranks, expected_weights, trained })
    }

    /// Starts whatever could fail later, and then loads the model. `directory` is where results will go.
    pub fn load(&self, directory: &Path, progress: &Progress) -> Result<LoadedModel> {
        let Self { plan, scorer, kernels, .. } = self;
        if self.ranks.is_first() {
            crate::results::track::check(&plan.experiment().log.report_to)?;
            super::push::prepare(plan, directory, progress)?;
        }
        scorer.start()?;
        scorer.check_hidden(directory)?;
        let working_bytes = plan.estimate.peak_memory_bytes.saturating_sub(plan.estimate.weights_bytes);
        let model =
            LoadedModel::load(&plan.model, plan.teacher.as_ref(), kernels, plan.seed(), working_bytes, progress)?;
        model.check(&plan.model, &self.expected_weights, &plan.loaded.origins)?;
        Ok(model)
    }

    fn spec(&self, model: &LoadedModel) -> Result<RunSpec> {
        let mut spec = self.plan.spec()?;
        spec.fingerprints = model.fingerprints.clone();
        Ok(spec)
    }

    /// Refuses ranks that would not make the same run from here on. Until it returns, no rank writes.
    pub(super) fn agree(&self, model: &LoadedModel, steps: usize) -> Result<()> {
        if self.ranks.count() == 1 {
            return Ok(());
        }
        let mut facts = Identity::of(&self.spec(model)?).among_ranks();
        facts.push(("the step to start from".into(), steps.to_string()));
        self.ranks.agree(facts)?;
        let secs = self.plan.model.settings.ddp_timeout.unwrap_or(DEFAULT_DDP_TIMEOUT_SECS);
        self.ranks.set_timeout(Some(Duration::from_secs(secs as u64)));
        Ok(())
    }

    /// Writes `experiment.toml`, and then `plan.json`, which resuming compares it with. `root` is where the run will be.
    pub(super) fn describe(
        &self,
        model: &LoadedModel,
        files: &RunFiles,
        root: &Path,
        changes: &[String],
    ) -> Result<()> {
        let sandbox = self.scorer.executor.services.sandbox_if_started();
        let mut spec = self.spec(model)?;
        spec.directory = Some(std::path::absolute(root)?);
        spec.changes = changes.to_vec();
        spec.scoring_data = self.scoring_data()?;
        spec.details.insert("sandbox".into(), serde_json::to_value(sandbox.as_deref().map(Sandbox::layers))?);
        spec.details.insert("kernel_fallbacks".into(), serde_json::to_value(self.kernels.fallbacks())?);
        write_file(&files.experiment(), toml::to_string(&spec.experiment)?.as_bytes())?;
        self.plan.bugs.write(files)?;
        write_json(&files.plan(), &spec)
    }

    /// Writes the weights, with the tokenizer and a record of what they were trained on.
    pub(super) fn save(&self, model: &LoadedModel, folder: &Path) -> Result<()> {
        let spec = &self.plan.model;
        spec.blueprint.save(&spec.repository, &model.files, &model.params, folder)?;
        save::write_stop_tokens(&spec.repository, &self.plan.tokenizer.stop_tokens, folder)?;
        if let Mode::Adapter(_) = spec.blueprint.mode {
            adapter::write_base(folder, &model.fingerprints["model.name"])?;
        }
        self.trained.write(&folder.join(TRAINED_ON))
    }

    /// The project's files that the scoring has read so far.
    pub(super) fn scoring_data(&self) -> Result<DataFiles> {
        scripts::data(self.plan.experiment(), &self.plan.scripts, &self.scorer.executor.services)
    }

    /// A resumed run may never read again what it has read before.
    pub(super) fn inherit_scoring_data(&self, data: &DataFiles) {
        if let Some(folder) = scripts::data_folder(self.plan.experiment()) {
            self.scorer.executor.services.reads.inherit(data.keys().map(|name| scripts::data_path(&folder, name)));
        }
    }

    /// For after `steps` updates of the whole run.
    pub fn rollouts<'a>(&'a self, backoff: &'a OomBackoff, steps: usize) -> Rollouts<'a> {
        let plan = &self.plan;
        let progress = plan.phases.iter().rfind(|phase| phase.start <= steps).map(|phase| TrainingProgress {
            global_step: steps - phase.start,
            max_steps: phase.steps,
            epoch: phase.epoch(steps - phase.start, 0),
        });
        Rollouts {
            tokenizer: &plan.tokenizer,
            scorer: &self.scorer,
            batch_size: plan.rollout_batch_size,
            keeps_cache: plan.keeps_cache,
            backoff,
            progress: progress.unwrap_or_default(),
            ranks: self.ranks,
        }
    }
}
