//! Predicts a run's peak memory from shapes alone, with every prompt and completion at its longest.
//!
//! The sums mirror what `model` and `engine` allocate. `benches/memory.py` checks them against real runs.

use serde::Serialize;

use super::ModelPlan;
use crate::config::Quantization;
use crate::engine::PREFILL_TOKENS;
use crate::kernels::Precision;
use crate::model::{Blueprint, Keep, Mode, ParamInfo, TensorFiles, Tokenizer, head_rows, prompts_together};

const FLOAT: usize = 4;
/// The program itself, and the tokenizer's tables for each token.
const PROGRAM_BYTES: usize = 24 << 20;
const TOKEN_BYTES: usize = 600;
/// An episode's verdict, what templates see of it, and its row in the log.
const EPISODE_BYTES: usize = 5000;
/// A token's id, log-probs and text, in all their copies. A prompt's text is copied for reward functions.
const SAMPLED_TOKEN_BYTES: usize = 48;
const PROMPT_TOKEN_BYTES: usize = 12;
/// What is allowed for the driver's context, cuBLAS and a graph.
const GPU_RUNTIME_BYTES: usize = 600 << 20;
/// What is allowed for the text between two turns, whose length is not known beforehand.
const FEEDBACK_TOKENS: usize = 256;

/// Prompts that are handled together, and their completions.
#[derive(Clone, Copy)]
pub struct Workload {
    pub prompts: usize,
    pub group_size: usize,
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
}

impl Workload {
    pub fn completions(&self) -> usize {
        self.prompts * self.group_size
    }

    fn earlier_turns(&self, turns: usize) -> usize {
        (turns - 1) * (self.completion_tokens + FEEDBACK_TOKENS)
    }

    /// For training, where all of an episode's turns follow its prompt as one sequence.
    pub fn joined(self, turns: usize) -> Self {
        Self { completion_tokens: self.earlier_turns(turns) + self.completion_tokens, ..self }
    }

    /// For sampling. In a later turn, each episode has a prompt of its own.
    pub fn first_and_last(self, turns: usize) -> Vec<Self> {
        let last = Self {
            prompts: self.completions(),
            group_size: 1,
            prompt_tokens: self.prompt_tokens + self.earlier_turns(turns),
            ..self
        };
        if turns > 1 { vec![self, last] } else { vec![self] }
    }

    /// The prompt tokens, and the completions, in one batch.
    fn batch(&self, size: usize) -> (usize, usize) {
        let prompts = prompts_together(size, self.group_size).min(self.prompts);
        (prompts * self.prompt_tokens, size.min(prompts * self.group_size))
    }
}

/// Sampling and training take turns, so the peak is less than the sum of the parts.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Estimate {
    pub peak_memory_bytes: usize,
    /// The program and its tokenizer. On a GPU, the driver and the one weight that is expanded or rounded for a product.
    pub runtime_bytes: usize,
    /// The frozen weights.
    pub weights_bytes: usize,
    /// The trained weights, their gradients and moments, and the reference's copy.
    pub adapter_and_optimizer_bytes: usize,
    pub kv_cache_bytes: usize,
    pub activations_bytes: usize,
    /// One chunk of logits.
    pub head_bytes: usize,
    /// The tokens, texts and outcomes of one step's or one evaluation's episodes. They are never on a GPU.
    pub episodes_bytes: usize,
}

impl Estimate {
    /// The larger of each part.
    pub fn or(self, other: Self) -> Self {
        Self {
            peak_memory_bytes: self.peak_memory_bytes.max(other.peak_memory_bytes),
            runtime_bytes: self.runtime_bytes.max(other.runtime_bytes),
            weights_bytes: self.weights_bytes.max(other.weights_bytes),
            adapter_and_optimizer_bytes: self.adapter_and_optimizer_bytes.max(other.adapter_and_optimizer_bytes),
            kv_cache_bytes: self.kv_cache_bytes.max(other.kv_cache_bytes),
            activations_bytes: self.activations_bytes.max(other.activations_bytes),
            head_bytes: self.head_bytes.max(other.head_bytes),
            episodes_bytes: self.episodes_bytes.max(other.episodes_bytes),
        }
    }

    fn totalled(self) -> Self {
        let held = self.runtime_bytes + self.weights_bytes + self.adapter_and_optimizer_bytes + self.episodes_bytes;
        Self { peak_memory_bytes: held + self.kv_cache_bytes + self.activations_bytes + self.head_bytes, ..self }
    }
}

pub struct Estimator<'a> {
    blueprint: &'a Blueprint,
    /// What is held all the time.
    idle: Estimate,
    loading_bytes: usize,
    trained_bytes: usize,
    on_gpu: bool,
    /// Guesses may fill a decoding pass up to this.
    free_rows: usize,
}

impl<'a> Estimator<'a> {
    /// `state_share` is the optimizer's and the reference's memory, as a multiple of the trained weights'.
    pub fn new(model: &'a ModelPlan, tokenizer: &Tokenizer, state_share: f64, on_gpu: bool) -> Self {
        let blueprint = &model.blueprint;
        let (weights_bytes, loading_bytes) =
            blueprint.frozen_bytes(&TensorFiles::headers_at_hand(&model.repository), on_gpu);
        let trained_bytes = FLOAT * blueprint.trainable().iter().map(ParamInfo::count).sum::<usize>();
        let (shape, storage) = (&blueprint.shape, blueprint.storage);
        // A graph keeps memory of its own, so a quantized weight has two places to be expanded into.
        let converted_rows = match blueprint.mode {
            Mode::Full => 2 * shape.vocab_size,
            _ => 2 * shape.intermediate_size * usize::from(storage.quantization != Quantization::None),
        };
        let runtime_bytes = match on_gpu {
            true => GPU_RUNTIME_BYTES + converted_rows * shape.hidden_size * storage.precision.dtype().size_in_bytes(),
            false => PROGRAM_BYTES + TOKEN_BYTES * tokenizer.vocabulary_size(),
        };
        let idle = Estimate {
            runtime_bytes,
            weights_bytes,
            adapter_and_optimizer_bytes: (trained_bytes as f64 * (1.0 + state_share)) as usize,
            ..Estimate::default()
        };
        let free_rows = model.compute.free_rows;
        Self { blueprint, idle, loading_bytes, trained_bytes, on_gpu, free_rows }
    }

    /// Counts episodes that are all held at once.
    pub fn hold_episodes(&mut self, together: impl IntoIterator<Item = Workload>) {
        let bytes = |work: Workload| {
            work.completions()
                * (EPISODE_BYTES
                    + PROMPT_TOKEN_BYTES * work.prompt_tokens
                    + SAMPLED_TOKEN_BYTES * work.completion_tokens)
        };
        let held = together.into_iter().filter(|_| !self.on_gpu).map(bytes).sum();
        self.idle.episodes_bytes = self.idle.episodes_bytes.max(held);
    }

    pub fn loading(&self) -> Estimate {
        Estimate { peak_memory_bytes: self.idle.runtime_bytes + self.loading_bytes, ..self.idle }
            .or(self.idle.totalled())
    }

    /// Bytes per token: what one layer keeps for its backward pass, and what it needs on top while it runs.
    fn layer_bytes(&self) -> (usize, usize) {
        let shape = &self.blueprint.shape;
        let (hidden, wide, queries, keys) =
            (shape.hidden_size, shape.intermediate_size, shape.query_width(), shape.kv_width());
        let kept = 2 * (hidden + queries + keys + wide) + if shape.normalizes_heads() { queries + keys } else { 0 };
        let has_dropout = matches!(&self.blueprint.mode, Mode::Adapter(lora) if lora.dropout > 0.0);
        let rounded = usize::from(self.on_gpu) * 2 * wide;
        (FLOAT * kept, FLOAT * (4 * hidden + wide * if has_dropout { 6 } else { 3 }) + rounded)
    }

    fn kv_bytes(&self, tokens: usize) -> usize {
        tokens * self.blueprint.shape.num_hidden_layers * 2 * self.blueprint.shape.kv_width() * FLOAT
    }

    pub fn sampling(&self, work: Workload, batch_size: usize) -> Estimate {
        let ((prompt_tokens, rows), (kept, working)) = (work.batch(batch_size), self.layer_bytes());
        Estimate {
            kv_cache_bytes: self.kv_bytes(prompt_tokens + rows * work.completion_tokens),
            activations_bytes: prompt_tokens.min(PREFILL_TOKENS).max(rows) * (kept + working / 2),
            // A GPU also holds them inside its graph, and as the sampler's weights.
            head_bytes: rows * self.blueprint.shape.vocab_size * FLOAT * if self.on_gpu { 3 } else { 1 },
            ..self.idle
        }
        .totalled()
    }

    pub fn training(&self, work: Workload, micro_batch_size: usize, checkpointing: bool) -> Estimate {
        self.passes(work, micro_batch_size, if checkpointing { Keep::Inputs } else { Keep::Everything })
    }

    /// Sampling and training, if the one's activations are kept for the other.
    pub fn reusing(&self, work: Workload, (rollout, micro): (usize, usize)) -> Estimate {
        let (shape, (kept, _)) = (&self.blueprint.shape, self.layer_bytes());
        let exact = FLOAT * (shape.query_width() + 2 * shape.kv_width());
        let rounded = (kept - exact) >> usize::from(self.blueprint.storage.precision == Precision::Bf16);
        let tokens =
            work.prompts * work.prompt_tokens + work.completions().max(self.free_rows) * work.completion_tokens;
        let trace = tokens * (shape.num_hidden_layers * (exact + rounded) + FLOAT * shape.hidden_size);
        let with_trace =
            |part: Estimate| Estimate { activations_bytes: part.activations_bytes + trace, ..part }.totalled();
        with_trace(self.sampling(work, rollout)).or(with_trace(self.passes(work, micro, Keep::Nothing)))
    }

    fn passes(&self, work: Workload, micro_batch_size: usize, keeping: Keep) -> Estimate {
        let (shape, (kept, working)) = (&self.blueprint.shape, self.layer_bytes());
        let (prompt_tokens, rows) = work.batch(micro_batch_size);
        let completion_tokens = rows * work.completion_tokens;
        let (all, most) = (prompt_tokens + completion_tokens, prompt_tokens.max(completion_tokens));
        let one_layer = self.kv_bytes(prompt_tokens) + most * kept;
        let stored = match keeping {
            Keep::Nothing => one_layer,
            Keep::Inputs => all * shape.num_hidden_layers * shape.hidden_size * FLOAT + one_layer,
            Keep::Everything => all * shape.num_hidden_layers * kept,
        };
        let chunk_rows = completion_tokens.div_ceil(completion_tokens.div_ceil(head_rows(shape.vocab_size)));
        // The backward product copies the chunk if it has to round or transpose it.
        let is_copied = self.blueprint.storage.precision != Precision::F32 || matches!(self.blueprint.mode, Mode::Full);
        Estimate {
            adapter_and_optimizer_bytes: self.idle.adapter_and_optimizer_bytes + self.trained_bytes,
            activations_bytes: stored + self.kv_bytes(prompt_tokens) + most * working,
            head_bytes: chunk_rows * shape.vocab_size * FLOAT * (1 + usize::from(is_copied)),
            ..self.idle
        }
        .totalled()
    }
}
