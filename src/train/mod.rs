//! One training phase, a step at a time: draw tasks, get a gradient from SFT or GRPO, and update the weights.
//!
//! A step changes nothing until its update, which cannot be interrupted. So an interrupted step can
//! be dropped, and a resume repeats it exactly.

mod grpo;
mod monitor;
mod optimizer;
mod scale;
mod schedule;
mod sft;
mod step;

use std::cell::Cell;
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::Device;
use serde::{Deserialize, Serialize};

pub use self::monitor::{CheatMonitor, LearningMonitor, unrewarded};
use self::optimizer::AdamW;
use self::scale::LossScale;
use self::step::Step;
use crate::config::spelling;
use crate::kernels::Precision;
use crate::math::seed::Seed;
use crate::model::{Decoder, Params, Policy, TensorFiles, write_tensors};
use crate::plan::{Method, PhasePlan, Plan};
use crate::rollout::{Episode, Rollouts};
use crate::store::Metrics;
use crate::task::{Cursor, Order};

const REFERENCE_FILE: &str = "reference.safetensors";

/// What one step hands to the next, besides weights and moments.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Carried {
    num_tokens: usize,
    /// Present while `num_iterations` has replays of it left.
    #[serde(rename = "round")]
    batch: Option<grpo::RolloutBatch>,
    /// The curriculum stage of the last step.
    pub cursor: Cursor,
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
        let (seed, layout) = (plan.seed().of(&spelling(&phase.phase())), plan.model.blueprint.trainable());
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
    pub fn cursor(&self, carried: &Carried, done: usize) -> Cursor {
        match self.phase.method {
            Method::Grpo(_) if done.is_multiple_of(self.phase.iterations()) => {
                carried.cursor.at(&self.plan.stages, done)
            }
            _ => carried.cursor.clone(),
        }
    }

    /// The indices of the examples for the step after `done` updates.
    fn draw(&mut self, cursor: &Cursor, done: usize) -> Vec<usize> {
        let (plan, phase, seed) = (self.plan, self.phase, self.seed.of("order"));
        self.order.take_if(|(index, _)| *index != cursor.index);
        let (_, order) = self.order.get_or_insert_with(|| {
            let repeats = Vec::from_iter(plan.training_examples.iter().map(|example| example.task.repeat as f64));
            let (weights, seed) =
                plan.stage(phase, cursor).map_or((&repeats, seed), |stage| (&stage.weights, seed.of(&stage.name)));
            let pool =
                repeats.iter().zip(weights).filter(|(_, weight)| **weight > 0.0).map(|(repeat, _)| *repeat as usize);
            (cursor.index, Order::new(weights, pool.sum(), phase.training().shuffle_dataset.then_some(seed)))
        });
        let first = (done - cursor.since) / phase.iterations() * phase.prompts_per_step();
        (first..first + phase.prompts_per_step()).map(|draw| order.task(draw)).collect()
    }

    /// Makes step `number`, counted from 1. Returns its metrics, and its episodes unless it replayed earlier ones.
    pub fn step(
        &mut self,
        number: usize,
        decoder: &Decoder,
        rollouts: Rollouts,
        params: &mut Params,
        carried: &mut Carried,
    ) -> Result<(Metrics, Vec<Episode>)> {
        let (started, phase, seed) = (Instant::now(), self.phase, self.seed.at(number));
        let (plan, mut cursor) = (self.plan, self.cursor(carried, number - 1));
        let drawn =
            Vec::from_iter(self.draw(&cursor, number - 1).into_iter().map(|index| &plan.training_examples[index]));
        let is_f16 = plan.model.compute.precision == Precision::F16;
        let step = Step {
            number,
            seed,
            policy: Policy { decoder, params },
            examples: drawn.iter().enumerate().map(|(slot, example)| (*example, seed.at(slot))).collect(),
            phase,
            checkpointing: plan.checkpointing,
            backoff: rollouts.backoff,
            loss_scale: Cell::new(is_f16.then(|| carried.loss_scale.unwrap_or_default())),
        };
        let gradient = match &phase.method {
            Method::Sft(_) => sft::gradient(&step)?,
            Method::Grpo(settings) => {
                grpo::gradient(&step, settings, rollouts, &self.reference, carried.batch.as_ref())?
            }
        };
        ensure!((gradient.loss as f32).is_finite(), "the loss is not finite");

        let (updating, loss_scale) = (Instant::now(), step.loss_scale.get());
        let factor = loss_scale.map_or(1.0, |scale| scale.factor);
        let learning_rate = phase.learning_rate() * schedule::factor(phase.training(), number - 1, phase.steps);
        let grad_norm =
            self.optimizer.update(&*decoder.kernels, params, gradient.grads, factor, number, learning_rate)?;
        cursor.observe(&plan.stages, |name| gradient.metrics.get(name).filter(|_| !gradient.episodes.is_empty()));
        *carried =
            Carried { num_tokens: carried.num_tokens + gradient.tokens, batch: gradient.batch, cursor, loss_scale };

        let mut metrics = Metrics::default();
        metrics.set("loss", gradient.loss);
        metrics.set("grad_norm", grad_norm);
        metrics.set("learning_rate", learning_rate);
        metrics.set("epoch", plan.epoch(phase, number));
        metrics.set("num_tokens", carried.num_tokens);
        loss_scale.iter().for_each(|scale| metrics.set("loss_scale", scale.factor));
        for (name, value) in gradient.metrics.0 {
            metrics.0.entry(name).or_insert(value);
        }
        if let Some((stage, curriculum)) = plan.stage(phase, &carried.cursor).zip(plan.experiment().curriculum.as_ref())
        {
            for label in stage.mix.keys() {
                let shares = drawn.iter().map(|example| (curriculum.label(&example.task) == *label).into());
                metrics.set(format!("drawn/{label}"), crate::math::stats::mean(shares));
            }
        }
        metrics.set("time/update", updating.elapsed().as_secs_f64());
        metrics.set("step_time", started.elapsed().as_secs_f64());
        Ok((metrics, gradient.episodes))
    }
}
