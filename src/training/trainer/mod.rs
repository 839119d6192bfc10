//! One training phase, a step at a time: draw tasks, get a gradient by the phase's method, and update the weights.
//!
//! A step changes nothing until its update, which cannot be interrupted. So an interrupted step can
//! be dropped, and a resume repeats it exactly.

mod distill;
mod draws;
mod figures;
mod grpo;
mod logprob_check;
mod monitor;
mod optimizer;
mod rft;
mod scale;
mod schedule;
mod sft;
mod shard;
mod signal;
mod step;
mod teacher;

use std::cell::Cell;
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::Device;
use serde::{Deserialize, Serialize};

use self::draws::{DrawHistory, Draws};
pub use self::grpo::has_signal;
pub use self::monitor::{CheatMonitor, LearningMonitor, idle_step, unrewarded};
use self::optimizer::AdamW;
use self::scale::LossScale;
pub use self::signal::SignalMonitor;
use self::step::{Gradient, Step};
pub use self::teacher::Teacher;
use crate::base::math::seed::Seed;
use crate::config::{Method, TaskSampling, name_of};
use crate::kernels::Precision;
use crate::model::{Decoder, Params, Policy, TensorFiles, write_tensors};
use crate::plan::{PhasePlan, Plan};
use crate::store::Metrics;
use crate::tasks::{Cursor, Order};
use crate::training::rollout::{Episode, Rollouts};

const REFERENCE_FILE: &str = "reference.safetensors";

/// What one step hands to the next, besides weights and moments.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct TrainerState {
    num_tokens: usize,
    /// Present while `num_iterations` has replays of it left.
    #[serde(rename = "round")]
    batch: Option<grpo::RolloutBatch>,
    /// The curriculum stage of the last step.
    pub cursor: Cursor,
    #[serde(default)]
    draws: DrawHistory,
    /// Present once a step has been made in f16.
    loss_scale: Option<LossScale>,
}

pub struct Trainer<'a> {
    plan: &'a Plan,
    phase: &'a PhasePlan,
    seed: Seed,
    /// With the index of the stage that it is for.
    order: Option<(usize, Order)>,
    optimizer: AdamW<'a>,
    /// The weights as GRPO began. Empty if that is the bare model, or if there is no KL.
    reference: Params,
    pub peak_learning_rate: f64,
}

impl<'a> Trainer<'a> {
    /// Starts the phase from `params`, or continues from what [`Self::save`] wrote into `saved`.
    pub fn new(
        plan: &'a Plan,
        phase: &'a PhasePlan,
        device: &Device,
        params: &Params,
        saved: Option<&Path>,
    ) -> Result<Self> {
        let seed = plan.seed().of(&name_of(&phase.phase()));
        let layout = plan.model.blueprint.trainable();
        let reference = match saved {
            _ if !plan.copies_reference(phase) => Params::default(),
            Some(folder) => Params::read(&TensorFiles::open(&folder.join(REFERENCE_FILE))?, &layout, device)?,
            None => params.snapshot()?,
        };
        Ok(Self {
            plan,
            phase,
            seed,
            order: None,
            optimizer: AdamW::new(phase.training(), layout, saved, device)?,
            reference,
            peak_learning_rate: phase.method.learning_rate(),
        })
    }

    /// Whether the weights and the optimizer are those of the last whole step.
    pub fn is_sound(&self) -> bool {
        !self.optimizer.is_midway
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        if !self.reference.0.is_empty() {
            write_tensors(&folder.join(REFERENCE_FILE), self.reference.named(&self.plan.model.blueprint.trainable()))?;
        }
        self.optimizer.save(folder)
    }

    /// The stage for the step after `done` updates of this phase. It changes only when prompts are drawn anew.
    pub fn cursor(&self, state: &TrainerState, done: usize) -> Cursor {
        match self.phase.method {
            Method::Grpo(_) if done.is_multiple_of(self.phase.iterations()) => state.cursor.at(&self.plan.stages, done),
            _ => state.cursor.clone(),
        }
    }

    /// Where the step after `done` updates takes its tasks from.
    fn draws<'d>(&'d mut self, cursor: &Cursor, done: usize, history: &'d DrawHistory) -> Draws<'d> {
        let Self { plan, phase, .. } = *self;
        let seed = self.seed.of("order");
        self.order.take_if(|(index, _)| *index != cursor.index);
        let (_, order) = self.order.get_or_insert_with(|| {
            let repeats = Vec::from_iter(phase.repeats.iter().map(|repeat| *repeat as f64));
            let (weights, seed) =
                plan.stage(phase, cursor).map_or((&repeats, seed), |stage| (&stage.weights, seed.of(&stage.name)));
            let pool =
                repeats.iter().zip(weights).filter(|(_, weight)| **weight > 0.0).map(|(repeat, _)| *repeat as usize);
            (cursor.index, Order::new(weights, pool.sum(), phase.training().shuffle_dataset.then_some(seed)))
        });
        let (place, history) = match &phase.method {
            Method::Grpo(grpo) => (
                (done - cursor.since) / grpo.num_iterations * grpo.prompts_per_step + history.extra
                    - history.extra_before_stage,
                (grpo.task_sampling == TaskSampling::BySolveRate).then_some((history, grpo.num_generations)),
            ),
            _ => (done * phase.prompts_per_step(), None),
        };
        Draws { examples: &plan.training_examples, order, place, seed: self.seed.at(done + 1), taken: 0, history }
    }

    /// The step's gradient, and how many places in the order it used beyond `prompts_per_step`.
    fn gradient(
        &mut self,
        step: &Step,
        rollouts: Rollouts,
        teacher: Option<Teacher>,
        state: &TrainerState,
    ) -> Result<(Gradient, usize)> {
        let phase = self.phase;
        let count = phase.prompts_per_step();
        let reference = Params(self.reference.0.clone());
        let teacher = if phase.method.teaching().is_some() { teacher } else { None };
        let mut draws = self.draws(&state.cursor, step.number - 1, &state.draws);
        let planned_end = draws.place + count;
        let gradient = match &phase.method {
            Method::Sft(_) => {
                let texts = draws.take(count).into_iter().map(|(example, seed)| (&*example.labelled, seed));
                sft::gradient(step, &Vec::from_iter(texts))
            }
            Method::Rft(settings) => rft::gradient(step, settings, &draws.take(count), rollouts, teacher),
            Method::Distill(_) => {
                distill::gradient(step, &draws.take(count), rollouts, teacher.expect("the plan has one"))
            }
            Method::Grpo(settings) => {
                grpo::gradient(step, settings, &mut draws, rollouts, &reference, state.batch.as_ref())
            }
        }?;
        ensure!(gradient.loss.is_none_or(|loss| (loss as f32).is_finite()), "the loss is not finite");
        Ok((gradient, draws.place.saturating_sub(planned_end)))
    }

    /// Makes step `number`, counted from 1. Returns its metrics, and its episodes unless it replayed earlier ones.
    pub fn step(
        &mut self,
        number: usize,
        decoder: &Decoder,
        teacher: Option<Teacher>,
        rollouts: Rollouts,
        params: &mut Params,
        state: &mut TrainerState,
    ) -> Result<(Metrics, Vec<Episode>)> {
        let Self { plan, phase, .. } = *self;
        let ranks = rollouts.ranks;
        let started = Instant::now();
        let waited = ranks.time_waited();
        let mut next = TrainerState { cursor: self.cursor(state, number - 1), ..state.clone() };
        if next.cursor.index != state.cursor.index {
            next.draws.extra_before_stage = next.draws.extra;
        }
        let is_f16 = plan.model.compute.precision == Precision::F16;
        let step = Step {
            number,
            seed: self.seed.at(number),
            policy: Policy { decoder, params },
            phase,
            checkpointing: plan.checkpointing,
            backoff: rollouts.backoff,
            ranks,
            loss_scale: Cell::new(is_f16.then(|| state.loss_scale.unwrap_or_default())),
        };
        let (Gradient { grads, loss, metrics: mut own_metrics, episodes, tokens, batch }, extra_draws) =
            self.gradient(&step, rollouts, teacher, &next)?;

        let updating = Instant::now();
        let loss_scale = step.loss_scale.get();
        let factor = loss_scale.map_or(1.0, |scale| scale.factor);
        let learning_rate = self.peak_learning_rate * schedule::factor(phase.training(), number - 1, phase.steps);
        let grad_norm = self.optimizer.update(&*decoder.kernels, params, grads, factor, number, learning_rate)?;
        next.num_tokens += tokens;
        next.batch = batch;
        next.loss_scale = loss_scale;
        let mut epoch = phase.epoch(number, 0);
        if let Method::Grpo(settings) = &phase.method {
            next.draws.extra += extra_draws;
            epoch = phase.epoch(number, next.draws.extra);
            if settings.task_sampling == TaskSampling::BySolveRate {
                next.draws.observe(&episodes);
            }
            if !episodes.is_empty() {
                next.cursor.observe(&plan.stages, |name| own_metrics.get(name));
            }
            for (name, share) in figures::drawn_shares(plan, &next.cursor, &episodes) {
                next.batch.iter_mut().for_each(|batch| batch.metrics.set(&name, share));
                own_metrics.set(name, share);
            }
        }
        *state = next;

        let mut metrics = Metrics::default();
        metrics.set("loss", loss);
        metrics.set("grad_norm", grad_norm);
        metrics.set("learning_rate", learning_rate);
        metrics.set("epoch", epoch);
        metrics.set("num_tokens", state.num_tokens);
        if let Some(scale) = loss_scale {
            metrics.set("loss_scale", scale.factor);
        }
        for (name, value) in own_metrics.0 {
            metrics.0.entry(name).or_insert(value);
        }
        if ranks.count() > 1 {
            metrics.set("time/ranks", (ranks.time_waited() - waited).as_secs_f64());
        }
        metrics.set("time/update", updating.elapsed().as_secs_f64());
        metrics.set("step_time", started.elapsed().as_secs_f64());
        Ok((metrics, episodes))
    }
}
