//! The backend for an NVIDIA GPU: cuBLAS for products, and the kernels in `source/` for the rest.
//!
//! Each operation is checked when the GPU is opened. One that fails runs on the portable backend, on the same GPU.

mod attention;
#[cfg(feature = "cuda")]
pub mod cuda;
mod driver;
#[cfg(test)]
pub mod emulator;
mod launch;
mod products;
mod projection;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use candle_core::{DType, Device, Result, Tensor, bail};

use self::driver::{Driver, THREADS};
use self::launch::{Argument, arguments};
use super::device_weight::DeviceWeight;
use super::portable::{self, Portable};
use super::projection::{frozen_as, in_parts};
use super::quant::{SIGNED, UNSIGNED};
use super::reference_checks::{self, Operation};
use super::sampling::repeat_rows;
use super::{
    AdamStep, Attended, Attention, AttentionGrads, Draws, Encoding, Frozen, Gate, Graph, Kernels, Moments8bit,
    Precision, Projection, RmsNorm, Rotation, Sampling, Segment, Stored, TokenGrads, TokenStats,
};
use crate::math::seed::Seed;

#[derive(Clone)]
pub struct GpuKernels {
    driver: Arc<dyn Driver>,
    portable: Portable,
    /// The signed and the unsigned 8-bit code book.
    books: Tensor,
    /// The operations that run on the portable backend, and why.
    fallbacks: Arc<Mutex<BTreeMap<Operation, String>>>,
}

/// Returns the portable backend's result, if the operation has fallen back on that.
macro_rules! unless_portable {
    ($gpu:ident, $operation:ident, $($call:tt)*) => {
        if $gpu.replaced().contains_key(&Operation::$operation) {
            return $gpu.portable.$($call)*;
        }
    };
}

impl GpuKernels {
    pub fn unchecked(driver: impl Driver + 'static) -> Result<Self> {
        let books = Tensor::from_iter(SIGNED.values().iter().chain(UNSIGNED.values()).copied(), driver.device())?;
        let portable = Portable { device: driver.device().clone() };
        Ok(Self { driver: Arc::new(driver), portable, books, fallbacks: Arc::default() })
    }

    /// Checks each operation for a model with these products and heads. Fails if the portable backend is wrong too.
    pub fn checked(self, precision: Precision, head_dim: usize) -> Result<Self> {
        for operation in Operation::ALL {
            let problem = match operation {
                Operation::Attention if !attention::takes(head_dim) => {
                    Some(format!("its kernel does not take heads of {head_dim} values"))
                }
                // The portable backend bakes shapes into its launches.
                Operation::Graphs if Operation::IN_GRAPHS.iter().any(|used| self.replaced().contains_key(used)) => {
                    Some("decoding uses the portable backend".into())
                }
                _ => {
                    reference_checks::check(&self, operation, precision, head_dim).err().map(|error| error.to_string())
                }
            };
            if let Some(problem) = problem {
                self.replaced().insert(operation, problem.clone());
                if let Err(error) = reference_checks::check(&self, operation, precision, head_dim) {
                    bail!("{operation:?} failed its check ({problem}), and so did the portable backend ({error})")
                }
            }
        }
        Ok(self)
    }

    fn replaced(&self) -> MutexGuard<'_, BTreeMap<Operation, String>> {
        self.fallbacks.lock().expect("no holder panics")
    }

    fn upload<T: candle_core::WithDType>(&self, values: impl IntoIterator<Item = T>) -> Result<Tensor> {
        Tensor::from_iter(values, self.device())
    }
}

fn adam_scalars<'a>(step: AdamStep) -> Vec<Argument<'a>> {
    let AdamStep { gradient_scale, beta1, beta2, epsilon, shrink, step_size, root_correction } = step;
    let [beta1, rest1, beta2, rest2] = [beta1, 1.0 - beta1, beta2, 1.0 - beta2].map(|value| value as f32);
    arguments![gradient_scale, beta1, rest1, beta2, rest2, epsilon, shrink, step_size, root_correction]
}

impl Kernels for GpuKernels {
    fn name(&self) -> &'static str {
        "cuda"
    }

    fn device(&self) -> &Device {
        self.driver.device()
    }

    fn kv_dtype(&self, _: Precision) -> DType {
        DType::F32
    }

    fn decodes_by_graph(&self) -> bool {
        !self.replaced().contains_key(&Operation::Graphs)
    }

    fn fallbacks(&self) -> BTreeMap<Operation, String> {
        self.replaced().clone()
    }

    fn peak_gpu_memory_bytes(&self) -> Option<u64> {
        self.driver.peak_memory_bytes().ok()
    }

    fn freeze(&self, weight: Stored, precision: Precision) -> Result<Box<dyn Frozen>> {
        unless_portable!(self, Products, freeze(weight, precision));
        if matches!(weight.encoding, Encoding::Int8(_) | Encoding::Nf4(_)) {
            unless_portable!(self, Dequantize, freeze(weight, precision));
        }
        let matrix = DeviceWeight::new(weight, Some(precision), self.device())?;
        Ok(Box::new(products::Weight { gpu: self.clone(), matrix, precision }))
    }

    fn matmul(&self, a: &Tensor, b: &Tensor, precision: Precision, onto: Option<Tensor>) -> Result<Tensor> {
        unless_portable!(self, Products, matmul(a, b, precision, onto));
        self.product(a, b, 1.0, precision, onto)
    }

    fn scaled_matmul(&self, a: &Tensor, b: &Tensor, scale: f64) -> Result<Tensor> {
        unless_portable!(self, Products, scaled_matmul(a, b, scale));
        self.product(a, b, scale as f32, Precision::F32, None)
    }

    fn project(&self, x: &Tensor, projections: &[Projection], residual: Option<&Tensor>) -> Result<Vec<Tensor>> {
        let is_sound = !self.replaced().contains_key(&Operation::Projections);
        match frozen_as::<products::Weight>(projections).filter(|_| is_sound) {
            Some(weights) => self.project_frozen(x, &weights, projections, residual),
            None => in_parts(self, x, projections, residual),
        }
    }

    fn add(&self, onto: Tensor, x: &Tensor) -> Result<Tensor> {
        unless_portable!(self, Add, add(onto, x));
        self.each_value("add", onto.elem_count(), arguments![&onto, x, x.elem_count()]).map(|()| onto)
    }

    fn scale(&self, x: Tensor, factor: f32) -> Result<Tensor> {
        unless_portable!(self, Add, scale(x, factor));
        self.each_value("scale", x.elem_count(), arguments![&x, factor]).map(|()| x)
    }

    fn split(&self, x: &Tensor, widths: &[usize]) -> Result<Vec<Tensor>> {
        unless_portable!(self, Add, split(x, widths));
        let part = |(index, &width): (usize, &usize)| {
            let (part, start): (_, usize) = (self.floats((x.dim(0)?, width))?, widths[..index].iter().sum());
            self.each_value("columns", part.elem_count(), arguments![x, x.dim(1)?, start, &part, width]).map(|()| part)
        };
        widths.iter().enumerate().map(part).collect()
    }

    fn rms_norm(&self, x: &Tensor, norm @ RmsNorm { weight, offset, epsilon }: RmsNorm) -> Result<Tensor> {
        unless_portable!(self, RmsNorm, rms_norm(x, norm));
        let (y, width) = (self.floats(x.shape())?, weight.elem_count());
        self.each_row("rms_norm", x.elem_count() / width, arguments![x, weight, offset, width, epsilon, &y]).map(|()| y)
    }

    fn rms_norm_backward(&self, x: &Tensor, norm: RmsNorm, dy: Tensor) -> Result<Tensor> {
        unless_portable!(self, RmsNorm, rms_norm_backward(x, norm, dy));
        let width = norm.weight.elem_count();
        let arguments = arguments![x, norm.weight, norm.offset, width, norm.epsilon, &dy];
        self.each_row("rms_norm_backward", x.elem_count() / width, arguments).map(|()| dy)
    }

    fn rope(&self, x: Tensor, rotation @ Rotation { cos, sin, head_dim }: &Rotation, inverse: bool) -> Result<Tensor> {
        unless_portable!(self, Rope, rope(x, rotation, inverse));
        let (half, direction) = (cos.dim(1)?, if inverse { -1f32 } else { 1.0 });
        let arguments = arguments![&x, cos, sin, half, *head_dim, x.dim(1)? / head_dim, direction];
        self.each_value("rope", x.elem_count() / head_dim * half, arguments).map(|()| x)
    }

    fn glu(&self, kind: Gate, gate: &Tensor, up: &Tensor) -> Result<Tensor> {
        unless_portable!(self, Glu, glu(kind, gate, up));
        let y = self.floats(gate.shape())?;
        self.each_value("glu", y.elem_count(), arguments![kind as usize, gate, up, &y]).map(|()| y)
    }

    fn glu_backward(&self, kind: Gate, gate: Tensor, up: Tensor, dy: &Tensor) -> Result<(Tensor, Tensor)> {
        unless_portable!(self, Glu, glu_backward(kind, gate, up, dy));
        self.each_value("glu_backward", dy.elem_count(), arguments![kind as usize, &gate, &up, dy]).map(|()| (gate, up))
    }

    fn dropout_mask(&self, rows: &[Seed], width: usize, probability: f64) -> Result<Tensor> {
        unless_portable!(self, Dropout, dropout_mask(rows, width, probability));
        let (seeds, mask) =
            (self.upload(rows.iter().map(|seed| seed.bits() as i64))?, self.floats((rows.len(), width))?);
        let (threshold, kept) = portable::dropout::rule(probability);
        self.each_value("dropout_mask", mask.elem_count(), arguments![&seeds, width, threshold as usize, kept, &mask])?;
        Ok(mask)
    }

    fn spans(&self, segments: &[Segment], window: Option<usize>) -> Result<Option<Tensor>> {
        unless_portable!(self, Attention, spans(segments, window));
        self.upload(attention::spans(segments, window))?.reshape(((), 4)).map(Some)
    }

    fn store(&self, cache: &Tensor, rows: &Tensor, segments: &[Segment], spans: Option<&Tensor>) -> Result<()> {
        let Some(spans) = spans else { return self.portable.store(cache, rows, segments, None) };
        self.each_value("store", rows.elem_count(), arguments![rows, spans, rows.dim(1)?, cache])
    }

    fn attention(&self, input: &Attention) -> Result<Attended> {
        let Some(spans) = input.spans else { return self.portable.attention(input) };
        attention::Call::new(self, input, spans)?.forward()
    }

    fn attention_backward(&self, input: &Attention, attended: &Attended, dy: &Tensor) -> Result<AttentionGrads> {
        let Some(spans) = input.spans else { return self.portable.attention_backward(input, attended, dy) };
        attention::Call::new(self, input, spans)?.backward(attended, dy)
    }

    fn token_stats(&self, logits: &Tensor, tokens: &[u32], temperature: f32) -> Result<Vec<TokenStats>> {
        unless_portable!(self, Logprobs, token_stats(logits, tokens, temperature));
        if let Some(token) = tokens.iter().find(|&&token| logits.dim(1).is_ok_and(|vocab| token as usize >= vocab)) {
            bail!("the vocabulary has no token {token}")
        }
        let (ids, stats) = (self.upload(tokens.iter().copied())?, self.floats(3 * tokens.len())?);
        self.each_row("token_stats", tokens.len(), arguments![logits, logits.dim(1)?, &ids, temperature, &stats])?;
        let row = |(&token, &[logprob, entropy, logsumexp]): (&u32, &[f32; 3])| TokenStats {
            token,
            logprob,
            entropy,
            logsumexp,
        };
        Ok(tokens.iter().zip(stats.to_vec1()?.as_chunks().0).map(row).collect())
    }

    fn logits_backward(
        &self,
        logits: Tensor,
        stats: &[TokenStats],
        grads: &[TokenGrads],
        temperature: f32,
    ) -> Result<Tensor> {
        unless_portable!(self, Logprobs, logits_backward(logits, stats, grads, temperature));
        let ids = self.upload(stats.iter().map(|row| row.token))?;
        let rows = self.upload(
            stats.iter().zip(grads).flat_map(|(row, grads)| [row.logsumexp, row.entropy, grads.logprob, grads.entropy]),
        )?;
        let arguments = arguments![&logits, logits.dim(1)?, &ids, &rows, temperature];
        self.each_value("logits_backward", logits.elem_count(), arguments).map(|()| logits)
    }

    fn sample(
        &self,
        logits: &Tensor,
        penalized: Option<&Tensor>,
        rule: &Sampling,
        draws: &[Draws],
    ) -> Result<Vec<TokenStats>> {
        unless_portable!(self, Sampling, sample(logits, penalized, rule, draws));
        let (plain, logits) = (repeat_rows(logits, draws)?, &repeat_rows(penalized.unwrap_or(logits), draws)?);
        let (&Sampling { temperature, top_k, top_p, min_p, stop_tokens }, (rows, vocab)) = (rule, logits.dims2()?);
        let stops = (!stop_tokens.is_empty()).then(|| self.upload(stop_tokens.iter().copied())).transpose()?;
        let draws = self.upload(
            draws.iter().flat_map(|row| row.uniforms.iter().flat_map(|uniform| [*uniform, row.may_stop.into()])),
        )?;
        let (scratch, chosen) = (self.floats(logits.shape())?, self.driver.empty(rows.into(), DType::U32)?);
        let mut arguments = arguments![logits, vocab, &draws, stops.as_ref(), stop_tokens.len(), temperature];
        arguments.extend(arguments![top_k.min(vocab), top_p as f32, min_p, &scratch, &chosen]);
        self.each_row("sample", rows, arguments)?;
        self.token_stats(&plain, &chosen.to_vec1()?, rule.logprob_temperature())
    }

    fn sum_of_squares(&self, x: &Tensor) -> Result<f64> {
        unless_portable!(self, SumOfSquares, sum_of_squares(x));
        let blocks = x.elem_count().div_ceil(8 * THREADS).min(256);
        let sums = self.driver.empty(blocks.into(), DType::F64)?;
        self.each_row("sum_of_squares", blocks, arguments![x, x.elem_count(), &sums])?;
        Ok(sums.to_vec1::<f64>()?.iter().sum())
    }

    fn adamw(&self, weight: &mut Tensor, gradient: &Tensor, moments: &mut [Tensor; 2], step: AdamStep) -> Result<()> {
        unless_portable!(self, Adamw, adamw(weight, gradient, moments, step));
        let mut arguments = arguments![&*weight, gradient, &moments[0], &moments[1]];
        arguments.extend(adam_scalars(step));
        self.each_value("adamw", weight.elem_count(), arguments)
    }

    fn adamw_8bit(
        &self,
        weight: &mut Tensor,
        gradient: &Tensor,
        moments: &mut [Moments8bit; 2],
        step: AdamStep,
    ) -> Result<()> {
        unless_portable!(self, Adamw8bit, adamw_8bit(weight, gradient, moments, step));
        let [first, second] = &*moments;
        let mut arguments =
            arguments![&*weight, gradient, &first.codes, &first.scales, &second.codes, &second.scales, &self.books];
        arguments.extend(adam_scalars(step));
        self.each_value("adamw_8bit", weight.elem_count(), arguments)
    }

    fn record(&self, compute: &dyn Fn() -> Result<Tensor>, into: &Tensor) -> Result<Option<Box<dyn Graph>>> {
        unless_portable!(self, Graphs, record(compute, into));
        // The work can be done without a graph, so a step that cannot be captured costs only speed.
        let graph = self.driver.capture(&|| self.convert(&compute()?, None, into));
        Ok(graph.map_err(|error| self.replaced().insert(Operation::Graphs, error.to_string())).ok())
    }
}
