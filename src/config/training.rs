//! A table for each training phase. Names and defaults are TRL 1.20's wherever the meaning is, but for those that
//! `plan/defaults.rs` derives.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::whole;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(deny_unknown_fields)]
pub struct Grpo {
    /// Groups in one update. For an adapter, the default is as many as give 32 completions.
    #[schemars(range(min = 1, max = 65536))]
    pub prompts_per_step: usize,
    /// Completions in a group.
    #[schemars(range(min = 2, max = 65536))]
    pub num_generations: usize,
    /// Updates made with each batch of completions. All of them count as steps.
    #[schemars(range(min = 1))]
    pub num_iterations: usize,
    /// The most tokens in a prompt. See `prompt.overlong`.
    #[schemars(range(min = 1))]
    pub max_prompt_length: Option<usize>,
    #[serde(flatten)]
    pub sampling: Sampling,
    /// Replaces groups whose rewards are all equal with groups of new tasks, as DAPO does, up to this many times in a step.
    /// 0 is off.
    #[schemars(range(max = 100))]
    pub dynamic_sampling: usize,
    /// `by_solve_rate` mostly passes over tasks that were lately always solved or never solved.
    pub task_sampling: TaskSampling,
    /// Whether the probability ratio is each token's own, or its sequence's geometric mean, as in GSPO.
    pub importance_sampling_level: ImportanceSampling,
    /// The policy loss covers only this share of a step's tokens, those with the highest entropy.
    #[schemars(range(min = 0, max = 1))]
    pub top_entropy_quantile: f64,
    /// The weight of a bonus for the mean entropy of the tokens that the policy loss covers.
    pub entropy_coef: f64,
    /// What the summed token losses are divided by.
    pub loss_type: LossType,
    /// The weight of the KL penalty. At 0 there is no reference pass.
    #[schemars(range(min = 0))]
    pub beta: f64,
    /// Multiplies each token's KL by its probability ratio.
    pub use_bias_correction_kl: bool,
    /// Clips the probability ratio below at `1 - epsilon`. It matters only with `num_iterations` above 1.
    #[schemars(range(min = 0))]
    pub epsilon: f64,
    /// Clips the ratio above at `1 + epsilon_high`. The default is `epsilon`.
    #[schemars(range(min = 0))]
    pub epsilon_high: Option<f64>,
    /// Whose standard deviation divides the advantages. `true` is `group` and `false` is `none`.
    pub scale_rewards: ScaleRewards,
    /// Leaves completions that were cut off out of the loss. Their rewards still count in their group.
    pub mask_truncated_completions: bool,
    /// Keeps the activations of sampling, which spares training its forward pass. It changes time and memory, and the
    /// result by rounding only. The planner decides by default.
    pub reuse_activations: Option<bool>,
    /// The peak learning rate. For an adapter, the planner derives the default from its `alpha` and the model's width.
    #[schemars(range(min = 0))]
    pub learning_rate: f64,
    #[serde(flatten)]
    pub training: Training,
}

impl Default for Grpo {
    fn default() -> Self {
        Self {
            prompts_per_step: 1,
            num_generations: 8,
            num_iterations: 1,
            max_prompt_length: None,
            sampling: Sampling::default(),
            dynamic_sampling: 0,
            task_sampling: TaskSampling::Uniform,
            importance_sampling_level: ImportanceSampling::Token,
            top_entropy_quantile: 1.0,
            entropy_coef: 0.0,
            loss_type: LossType::Dapo,
            beta: 0.0,
            use_bias_correction_kl: true,
            epsilon: 0.2,
            epsilon_high: None,
            scale_rewards: ScaleRewards::By(Scaling::Group),
            mask_truncated_completions: false,
            reuse_activations: None,
            learning_rate: 1e-6,
            training: Training::default(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum TaskSampling {
    Uniform,
    BySolveRate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LossType {
    Dapo,
    Grpo,
    DrGrpo,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ImportanceSampling {
    Token,
    Sequence,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum ScaleRewards {
    By(Scaling),
    Switch(bool),
}

impl ScaleRewards {
    pub fn scaling(self) -> Scaling {
        match self {
            Self::By(scaling) => scaling,
            Self::Switch(true) => Scaling::Group,
            Self::Switch(false) => Scaling::None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Scaling {
    Group,
    Batch,
    None,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct Sft {
    /// The reply to learn: a template over `task` that gives text or messages. By default it is the column `completion`,
    /// or else the reply that ends `prompt.messages`.
    pub completion: Option<String>,
    /// Teaches only the training tasks for which this expression over `task` is true. The others need no completion.
    pub filter: Option<String>,
    /// Leaves the prompt out of the loss. The default is true if there is a `completion`.
    pub completion_only_loss: Option<bool>,
    /// Leaves all but the assistant's turns out of the loss.
    #[serde(default)]
    pub assistant_only_loss: bool,
    /// Tasks in one update.
    #[serde(default = "whole::<8>")]
    #[schemars(range(min = 1, max = 65536))]
    pub prompts_per_step: usize,
    /// The most tokens in a prompt and its completion together. See `prompt.overlong`.
    #[schemars(range(min = 1))]
    pub max_length: Option<usize>,
    /// The peak learning rate. For an adapter, the planner derives the default from its `alpha` and the model's width.
    #[serde(default = "sft_learning_rate")]
    #[schemars(range(min = 0))]
    pub learning_rate: f64,
    #[serde(flatten)]
    pub training: Training,
}

fn sft_learning_rate() -> f64 {
    2e-5
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct Rft {
    /// Who writes the answers: the model that is trained, or `[teacher]`.
    #[serde(default)]
    pub answers_from: Author,
    /// Groups in one update.
    #[serde(default = "whole::<8>")]
    #[schemars(range(min = 1, max = 65536))]
    pub prompts_per_step: usize,
    /// Completions in a group.
    #[serde(default = "whole::<8>")]
    #[schemars(range(min = 1, max = 65536))]
    pub num_generations: usize,
    /// The most solved answers of a group that are trained on. They differ, and have the highest rewards.
    #[serde(default = "whole::<2>")]
    #[schemars(range(min = 1))]
    pub max_accepted: usize,
    #[serde(flatten)]
    pub sampling: Sampling,
    /// The peak learning rate. For an adapter, the planner derives the default from its `alpha` and the model's width.
    #[serde(default = "sft_learning_rate")]
    #[schemars(range(min = 0))]
    pub learning_rate: f64,
    #[serde(flatten)]
    pub training: Training,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Author {
    #[default]
    Model,
    Teacher,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct Distill {
    /// Groups in one update.
    #[serde(default = "whole::<8>")]
    #[schemars(range(min = 1, max = 65536))]
    pub prompts_per_step: usize,
    /// Completions in a group.
    #[serde(default = "whole::<4>")]
    #[schemars(range(min = 1, max = 65536))]
    pub num_generations: usize,
    #[serde(flatten)]
    pub sampling: Sampling,
    /// The peak learning rate. For an adapter, the planner derives the default from its `alpha` and the model's width.
    #[serde(default = "sft_learning_rate")]
    #[schemars(range(min = 0))]
    pub learning_rate: f64,
    #[serde(flatten)]
    pub training: Training,
}

/// The keys of every phase that samples completions.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Sampling {
    /// The most turns in an episode. More than one needs `prompt.feedback`.
    #[schemars(range(min = 1, max = 100))]
    pub max_turns: usize,
    /// Stop tokens are suppressed until a completion has this many tokens.
    pub min_completion_length: usize,
    /// The most tokens in a completion, its stop token included.
    #[schemars(range(min = 1))]
    pub max_completion_length: usize,
    /// Divides the logits in sampling, and in the losses of GRPO and distillation.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub temperature: f64,
    /// Samples from the fewest tokens that hold this much probability.
    #[schemars(extend("exclusiveMinimum" = 0), range(max = 1))]
    pub top_p: f64,
    /// Samples from this many likeliest tokens. 0 is off.
    pub top_k: usize,
    /// Samples only tokens that have at least this share of the likeliest one's probability. 0 is off.
    #[schemars(range(min = 0, max = 1))]
    pub min_p: f64,
    /// Above 1, makes the tokens of the prompt and of the completion so far less likely to be sampled.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub repetition_penalty: f64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            max_turns: 1,
            min_completion_length: 0,
            max_completion_length: 512,
            temperature: 1.0,
            top_p: 1.0,
            top_k: 0,
            min_p: 0.0,
            repetition_penalty: 1.0,
        }
    }
}

/// The keys that every training phase has.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Training {
    /// Updates to make. It wins over `num_train_epochs`.
    #[schemars(range(min = 1, max = 1_000_000_000))]
    pub max_steps: Option<usize>,
    /// Passes over the training tasks, counting `repeat`. It may be fractional, and is rounded up to whole steps.
    #[schemars(extend("exclusiveMinimum" = 0), range(max = 1_000_000))]
    pub num_train_epochs: f64,
    /// Draws tasks in a new order each epoch.
    pub shuffle_dataset: bool,
    /// A forward and backward pass has room for this many completions at their longest. It changes memory, not the result. The planner picks by default.
    #[schemars(range(min = 1))]
    pub micro_batch_size: Option<usize>,
    /// How the learning rate falls after the warm-up.
    pub lr_scheduler_type: Schedule,
    /// Steps over which the learning rate rises from 0. Below 1, it is a share of all steps.
    #[schemars(range(min = 0))]
    pub warmup_steps: f64,
    /// The optimizer. `adamw_8bit` keeps its moments in a quarter of the memory.
    pub optim: Optim,
    /// The decay of AdamW's first moment.
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub adam_beta1: f64,
    /// The decay of AdamW's second moment.
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub adam_beta2: f64,
    /// Added to AdamW's divisor.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub adam_epsilon: f64,
    /// Decoupled weight decay. Norms and biases never decay.
    #[schemars(range(min = 0))]
    pub weight_decay: f64,
    /// Clips the gradient to this norm. 0 is off.
    #[schemars(range(min = 0))]
    pub max_grad_norm: f64,
    /// Saves a checkpoint after this many steps. A phase's last step always saves one.
    #[schemars(range(min = 1))]
    pub save_steps: usize,
    /// Keeps only this many of the newest checkpoints.
    #[schemars(range(min = 1))]
    pub save_total_limit: Option<usize>,
}

impl Default for Training {
    fn default() -> Self {
        Self {
            max_steps: None,
            num_train_epochs: 3.0,
            shuffle_dataset: true,
            micro_batch_size: None,
            lr_scheduler_type: Schedule::Linear,
            warmup_steps: 0.0,
            optim: Optim::Adamw,
            adam_beta1: 0.9,
            adam_beta2: 0.999,
            adam_epsilon: 1e-8,
            weight_decay: 0.0,
            max_grad_norm: 1.0,
            save_steps: 500,
            save_total_limit: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Schedule {
    Constant,
    ConstantWithWarmup,
    Linear,
    Cosine,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Optim {
    Adamw,
    AdamwTorch,
    AdamwTorchFused,
    #[serde(rename = "adamw_8bit")]
    Adamw8bit,
}
