//! The operations that the decoder, the sampler and the optimizer are written in.
//!
//! [`Kernels`] has a portable form in plain candle operations, which is the reference, and fast forms for the CPU and
//! for CUDA. Activations are contiguous f32 `[rows, width]` tensors on the form's device. A tensor passed by value may
//! be overwritten, so the caller must hold no clone of it. No result depends on the thread count.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod cpu;
mod device_weight;
#[cfg(any(feature = "cuda", test))]
pub mod gpu;
mod gpu_info;
mod portable;
mod projection;
pub mod quant;
mod reference_checks;
mod sampling;
mod stored;
mod thread_pool;

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor};

pub use self::gpu_info::{Gpu, NoGpu};
pub use self::portable::moments_8bit::Moments8bit;
pub use self::projection::{LowRank, Projection, Weight};
pub use self::reference_checks::{Operation, check};
pub use self::sampling::{Draw, Sampling};
pub use self::stored::{Encoding, Stored};
use crate::math::seed::Seed;

/// How the operands of a matrix product are rounded. Sums are always f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    F32,
    Bf16,
    /// The fast CPU forms do not have it.
    F16,
}

impl Precision {
    pub fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::Bf16 => DType::BF16,
            Self::F16 => DType::F16,
        }
    }
}

/// A weight `[outputs, inputs]` that is never trained, in whatever layout its kernels prefer.
pub trait Frozen: Any + Send + Sync {
    /// `x · Wᵀ`
    fn forward(&self, x: &Tensor) -> Result<Tensor>;
    /// `onto + dy · W`
    fn backward(&self, dy: &Tensor, onto: Option<Tensor>) -> Result<Tensor>;
    /// An embedding look-up.
    fn rows(&self, ids: &[u32]) -> Result<Tensor>;
}

/// Keys and values, each `[rows, kv_heads * head_dim]`.
#[derive(Clone)]
pub struct Kv {
    pub keys: Tensor,
    pub values: Tensor,
}

/// One sequence's share of an attention call. Segments own consecutive query rows, in order.
#[derive(Clone, Debug)]
pub struct Segment {
    pub queries: usize,
    /// The sequence's rows of [`Attention::own`], attended causally. The queries are the last of them.
    pub own: Range<usize>,
    /// Rows of [`Attention::prefix`] that every query sees. Segments may share them.
    pub prefix: Range<usize>,
}

pub struct Attention<'a> {
    /// `[rows, heads * head_dim]`
    pub queries: &'a Tensor,
    pub own: &'a Kv,
    pub prefix: Option<&'a Kv>,
    pub segments: &'a [Segment],
    /// What [`Kernels::spans`] made of the segments.
    #[cfg_attr(not(any(feature = "cuda", test)), expect(dead_code))]
    pub spans: Option<&'a Tensor>,
    pub head_dim: usize,
}

pub struct Attended {
    pub output: Tensor,
    /// The log of each softmax's divisor, `[rows, heads]`, from which the backward pass rebuilds it.
    pub logsumexp: Tensor,
}

pub struct AttentionGrads {
    pub queries: Tensor,
    pub own: Kv,
    pub prefix: Option<Kv>,
}

/// Rotary angles, each `[rows, head_dim / 2]`.
pub struct Rotation {
    pub cos: Tensor,
    pub sin: Tensor,
}

/// What one row of `softmax(logits / temperature)` says about one token.
#[derive(Clone, Copy, Debug)]
pub struct TokenStats {
    pub token: u32,
    pub logprob: f32,
    pub entropy: f32,
    pub logsumexp: f32,
}

/// A loss's derivatives by one row's log-prob and by its entropy.
#[derive(Clone, Copy, Default)]
pub struct TokenGrads {
    pub logprob: f32,
    pub entropy: f32,
}

/// The scalars of one AdamW update.
#[derive(Clone, Copy, Debug)]
pub struct AdamStep {
    pub gradient_scale: f32,
    pub beta1: f64,
    pub beta2: f64,
    pub epsilon: f32,
    /// `1 - learning_rate * weight_decay`
    pub shrink: f32,
    /// `learning_rate / (1 - beta1^t)`
    pub step_size: f32,
    /// `1 / sqrt(1 - beta2^t)`
    pub root_correction: f32,
}

/// Recorded work, which runs again on whatever its input tensors hold by then.
pub trait Graph {
    fn replay(&self) -> Result<()>;
}

/// A method with a body is the portable form.
pub trait Kernels: Send + Sync {
    fn name(&self) -> &'static str;
    fn device(&self) -> &Device {
        &Device::Cpu
    }
    /// Whether a CPU form multiplies faster in bf16.
    fn has_fast_bf16(&self) -> bool {
        false
    }
    /// Up to this many rows, a decoding pass takes little longer than for one, since it waits for the weights.
    fn free_rows(&self, _precision: Precision) -> usize {
        1
    }
    /// The operations that failed their check and run in their portable form, with the cause.
    fn fallbacks(&self) -> BTreeMap<Operation, String> {
        BTreeMap::new()
    }
    fn peak_gpu_memory_bytes(&self) -> Option<u64> {
        None
    }

    fn freeze(&self, weight: Stored, precision: Precision) -> Result<Box<dyn Frozen>>;
    /// `onto + a · b`. Either operand may be a transposed view.
    fn matmul(&self, a: &Tensor, b: &Tensor, precision: Precision, onto: Option<Tensor>) -> Result<Tensor>;
    /// `scale · a · b`, in f32.
    fn scaled_matmul(&self, a: &Tensor, b: &Tensor, scale: f64) -> Result<Tensor> {
        self.matmul(a, b, Precision::F32, None)? * scale
    }
    /// Each projection of `x`, plus the `residual`.
    fn project(&self, x: &Tensor, projections: &[Projection], residual: Option<&Tensor>) -> Result<Vec<Tensor>> {
        projection::in_parts(self, x, projections, residual)
    }
    /// `onto + x`, where `x` has the same shape or is one row.
    fn add(&self, onto: Tensor, x: &Tensor) -> Result<Tensor>;
    /// Normalizes each stretch of `weight`'s length, so it serves whole rows and single heads.
    fn rms_norm(&self, x: &Tensor, weight: &Tensor, epsilon: f32) -> Result<Tensor>;
    fn rms_norm_backward(&self, x: &Tensor, weight: &Tensor, epsilon: f32, dy: Tensor) -> Result<Tensor>;
    /// Rotates each head's two halves. The inverse rotation is also the backward pass.
    fn rope(&self, x: Tensor, rotation: &Rotation, inverse: bool) -> Result<Tensor>;
    fn swiglu(&self, gate: &Tensor, up: &Tensor) -> Result<Tensor>;
    /// Returns the gradients of `gate` and `up`.
    fn swiglu_backward(&self, gate: Tensor, up: Tensor, dy: &Tensor) -> Result<(Tensor, Tensor)>;
    /// A row for each seed: 0 where an input is dropped, and elsewhere the factor that keeps the mean.
    fn dropout_mask(&self, rows: &[Seed], width: usize, probability: f64) -> Result<Tensor> {
        portable::dropout::mask(rows, width, probability, self.device())
    }
    /// The segments as a tensor with a row for each query, for a form that reads them from there. A row of zeros is a
    /// query that sees and stores nothing.
    fn spans(&self, _segments: &[Segment]) -> Result<Option<Tensor>> {
        Ok(None)
    }
    /// Writes each query's row into `cache`, at the end of its segment's own rows.
    fn store(&self, cache: &Tensor, rows: &Tensor, segments: &[Segment], _spans: Option<&Tensor>) -> Result<()> {
        portable::attention::store(cache, rows, segments)
    }
    /// The parts side by side, in f32 or bf16.
    fn stow(&self, parts: &[&Tensor], dtype: DType) -> Result<Tensor> {
        Tensor::cat(parts, 1)?.to_dtype(dtype)
    }
    /// Some columns of a row from each stowed tensor, in f32.
    fn fetch(&self, rows: &[(&Tensor, usize)], columns: Range<usize>) -> Result<Tensor> {
        let rows = rows.iter().map(|(shelf, row)| shelf.narrow(0, *row, 1)?.narrow(1, columns.start, columns.len()));
        Tensor::cat(&rows.collect::<Result<Vec<_>>>()?, 0)?.to_dtype(DType::F32)?.force_contiguous()
    }
    fn attention(&self, input: &Attention) -> Result<Attended>;
    /// Every row of `input.own` must be a query.
    fn attention_backward(&self, input: &Attention, attended: &Attended, dy: &Tensor) -> Result<AttentionGrads>;
    fn token_stats(&self, logits: &Tensor, tokens: &[u32], temperature: f32) -> Result<Vec<TokenStats>>;
    /// The gradient of the logits, for a loss with these slopes.
    fn logits_backward(
        &self,
        logits: Tensor,
        stats: &[TokenStats],
        slopes: &[TokenGrads],
        temperature: f32,
    ) -> Result<Tensor>;
    fn sample(&self, logits: &Tensor, rule: &Sampling, draws: &[Draw]) -> Result<Vec<u32>>;
    fn sum_of_squares(&self, x: &Tensor) -> Result<f64>;
    fn adamw(&self, weight: &mut Tensor, gradient: &Tensor, moments: &mut [Tensor; 2], step: AdamStep) -> Result<()>;
    fn adamw_8bit(
        &self,
        weight: &mut Tensor,
        gradient: &Tensor,
        moments: &mut [Moments8bit; 2],
        step: AdamStep,
    ) -> Result<()> {
        let mut wide = Moments8bit::widen(moments, weight)?;
        self.adamw(weight, gradient, &mut wide, step)?;
        *moments = Moments8bit::of(&wide)?;
        Ok(())
    }
    /// Records `compute`, with its result going `into` that tensor, if this form gains by it. `compute` may use the
    /// [`Operation::IN_GRAPHS`] and nothing else, and the tensors that it reads must outlive the graph.
    fn record(&self, _compute: &dyn Fn() -> Result<Tensor>, _into: &Tensor) -> Result<Option<Box<dyn Graph>>> {
        Ok(None)
    }
}

/// Every form that this CPU can run, fastest first. The last is the portable one.
pub fn available() -> Vec<Arc<dyn Kernels>> {
    let mut all: Vec<Arc<dyn Kernels>> = Vec::new();
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    all.extend(cpu::available().map(|cpu| Arc::new(cpu) as Arc<dyn Kernels>));
    all.push(Arc::new(portable::Portable::CPU));
    all
}
