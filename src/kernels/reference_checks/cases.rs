//! Each operation on fixed inputs of a given size, with every result as a tensor.

use candle_core::{Result, Tensor};

use crate::kernels::{
    AdamStep, Attention, Draws, Gate, Kernels, Kv, LowRank, Moments8bit, Precision, Projection, RmsNorm, Rotation,
    Sampling, Segment, Stored, TokenGrads, Weight,
};
#[cfg(test)]
use crate::kernels::{CausalConv, DeltaHeads, DeltaRule, Run};
use crate::math::seed::Seed;

pub type Results = Result<Vec<Tensor>>;
pub type Encode = fn(&Stored) -> Stored;
/// Rows, heads, and the values in a head.
pub type Rows = (usize, usize, usize);
/// Query heads, key heads, and the values in a head.
pub type Heads = (usize, usize, usize);

pub const FLOATS: [Encode; 2] = [|w| Stored::from_f32(w.rows, w.cols, &w.to_bf16().to_f32()), Stored::to_bf16];
/// All but the first need rows of whole blocks.
pub const QUANTIZED: [Encode; 3] = [Stored::to_int8, |w| w.to_nf4(false), |w| w.to_nf4(true)];

const STEP: AdamStep = AdamStep {
    gradient_scale: 0.7,
    beta1: 0.9,
    beta2: 0.99,
    epsilon: 1e-3,
    shrink: 0.98,
    step_size: 0.3,
    root_correction: 2.0,
};

/// Runs the cases on one backend.
#[derive(Clone, Copy)]
pub struct On<'a>(pub &'a dyn Kernels);

impl On<'_> {
    fn random(self, seed: u64, rows: usize, cols: usize) -> Result<Tensor> {
        Tensor::from_vec(Seed::new(seed).spread(rows * cols, 2.0), (rows, cols), self.0.device())
    }

    fn rows(self, seed: u64, (rows, heads, head_dim): Rows) -> Result<Tensor> {
        self.random(seed, rows, heads * head_dim)
    }

    fn kv(self, seed: u64, rows: Rows) -> Result<Kv> {
        Ok(Kv { keys: self.cached(seed, rows)?, values: self.cached(seed + 1, rows)? })
    }

    /// With an odd number of heads, in the type of a bf16 model's cache.
    fn cached(self, seed: u64, rows: Rows) -> Result<Tensor> {
        let (x, precision) = (self.rows(seed, rows)?, [Precision::F32, Precision::Bf16][rows.1 % 2]);
        x.to_dtype(precision.dtype())?.to_dtype(self.0.kv_dtype(precision))
    }

    fn scalars(self, values: impl IntoIterator<Item = f32>) -> Result<Tensor> {
        Tensor::from_iter(values, self.0.device())
    }

    pub fn frozen(self, [rows, inputs, outputs]: [usize; 3], precision: Precision, encode: Encode) -> Results {
        let stored = Stored::from_f32(outputs, inputs, &Seed::new(1).spread(outputs * inputs, 2.0));
        let weight = self.0.freeze(encode(&stored), precision)?;
        Ok(vec![
            weight.forward(&self.random(2, rows, inputs)?)?,
            weight.backward(&self.random(3, rows, outputs)?, None)?,
            weight.backward(&self.random(3, rows, outputs)?, Some(self.random(4, rows, inputs)?))?,
            weight.rows(&[outputs as u32 - 1, 0, outputs as u32 / 2])?,
        ])
    }

    pub fn products(self, [rows, depth, cols]: [usize; 3], precision: Precision) -> Results {
        let lefts = [self.random(1, rows + 1, depth)?.narrow(0, 1, rows)?, self.random(2, depth, rows)?.t()?];
        let rights = [self.random(3, depth, cols)?, self.random(4, cols, depth)?.t()?];
        let mut results = vec![
            self.0.matmul(&lefts[0], &rights[1], precision, Some(self.random(5, rows, cols)?))?,
            self.0.scaled_matmul(&lefts[0], &rights[1], 0.3)?,
        ];
        for (left, right) in lefts.iter().flat_map(|left| rights.iter().map(move |right| (left, right))) {
            results.push(self.0.matmul(left, right, precision, None)?);
        }
        Ok(results)
    }

    /// Three layers that share their input and have different terms, and then one with a residual.
    pub fn projections(
        self,
        [rows, inputs, outputs, rank]: [usize; 4],
        precision: Precision,
        encode: Encode,
    ) -> Results {
        let layer = |seed: u64, outputs: usize, rank: usize| {
            let stored = Stored::from_f32(outputs, inputs, &Seed::new(seed).spread(outputs * inputs, 2.0));
            let (a, b) = (self.random(seed + 1, rank, inputs)?, self.random(seed + 2, outputs, rank)?);
            let bias = self.random(seed + 3, 1, outputs)?.squeeze(0)?;
            self.0.freeze(encode(&stored), precision).map(|weight| (weight, bias, a, b))
        };
        let layers = [layer(10, outputs, rank)?, layer(20, outputs / 3 + 1, rank + 1)?, layer(30, outputs / 2 + 1, 1)?];
        let projection = |index: usize, has_bias: bool, adapter: Option<Option<Tensor>>| {
            let (weight, bias, a, b) = &layers[index];
            let adapter = adapter.map(|masked| LowRank { a, b, scale: 0.3, masked });
            Projection { weight: Weight::Frozen(&**weight), bias: has_bias.then_some(bias), adapter }
        };
        let (x, masked) = (self.random(1, rows, inputs)?, self.random(2, rows, inputs)?);
        let shared =
            [projection(0, true, Some(None)), projection(2, true, None), projection(1, false, Some(Some(masked)))];
        let mut results = self.0.project(&x, &shared, None)?;
        for adapter in [None, Some(None)] {
            results.extend(self.0.project(
                &x,
                &[projection(0, false, adapter)],
                Some(&self.random(3, rows, outputs)?),
            )?);
        }
        Ok(results)
    }

    pub fn add(self, rows: Rows) -> Results {
        let one = self.rows(1, (1, rows.1, rows.2))?.squeeze(0)?;
        let mut results = self.0.split(&self.rows(4, rows)?, &[2, 1, rows.1 * rows.2 - 3])?;
        results.push(self.0.join(&[&results[2], &results[0]])?);
        results
            .extend([self.0.add(self.rows(2, rows)?, &self.rows(3, rows)?)?, self.0.add(self.rows(2, rows)?, &one)?]);
        results.push(self.0.scale(self.rows(2, rows)?, 0.3)?);
        Ok(results)
    }

    pub fn rms_norm(self, rows: Rows) -> Results {
        let (x, mut results) = (self.rows(2, rows)?, Vec::new());
        for (width, offset) in [(rows.1 * rows.2, 0.0), (rows.2, 1.0)] {
            let weight = self.random(1, 1, width)?.squeeze(0)?;
            let norm = RmsNorm { weight: &weight, offset, epsilon: 0.1 };
            results.push(self.0.rms_norm(&x, norm)?);
            results.push(self.0.rms_norm_backward(&x, norm, self.rows(3, rows)?)?);
        }
        Ok(results)
    }

    pub fn rope(self, rows: Rows) -> Results {
        let rotate = |(pairs, inverse)| {
            let (cos, sin) = (self.random(1, rows.0, pairs)?, self.random(2, rows.0, pairs)?);
            self.0.rope(self.rows(3, rows)?, &Rotation { cos, sin, head_dim: rows.2 }, inverse)
        };
        [(rows.2 / 2, false), (rows.2 / 2, true), (rows.2 / 3, false)].into_iter().map(rotate).collect()
    }

    pub fn glu(self, rows: Rows) -> Results {
        let (x, mut results) = (|seed| self.rows(seed, rows), Vec::new());
        for kind in [Gate::Silu, Gate::Gelu, Gate::Sigmoid] {
            for size in [2f64, 60.0] {
                let (d_gate, d_up) = self.0.glu_backward(kind, (x(1)? * size.min(20.0))?, x(2)?, &x(3)?)?;
                results.extend([self.0.glu(kind, &(x(1)? * size)?, &x(2)?)?, d_gate, d_up]);
            }
        }
        Ok(results)
    }

    pub fn dropout(self, (rows, heads, head_dim): Rows) -> Results {
        let seeds = Vec::from_iter((0..rows).map(|row| Seed::new(1).at(row)));
        Ok(vec![self.0.dropout_mask(&seeds, heads * head_dim + 1, 0.3)?])
    }

    #[cfg(test)]
    pub fn saved_rows(self, rows: Rows) -> Results {
        let gather = |saved: [Tensor; 2]| {
            self.0.gather(&Vec::from_iter((0..19).map(|pick| (&saved[pick % 2], 7 * pick % rows.0))))
        };
        let exact = [self.rows(1, rows)?, self.rows(2, rows)?];
        Ok(vec![gather([self.0.to_bf16(&exact[0])?, self.0.to_bf16(&exact[1])?])?, gather(exact)?])
    }

    /// Runs that start anew, fork from one slot, go on in place and keep several states. Then those that have gradients.
    #[cfg(test)]
    pub fn recurrent(self, heads: DeltaHeads, taps: usize) -> Results {
        let run = |tokens, from, to: &[usize]| Run { tokens, from, to: to.to_vec() };
        let training = [run(40, None, &[1]), run(1, Some(0), &[]), run(9, Some(0), &[2]), run(2, Some(0), &[3])];
        let decoding = [run(1, Some(1), &[1]), run(3, Some(2), &[2, 3, 4]), run(48, None, &[0])];
        let (rows, channels, mut results) = (52, heads.widths().iter().sum(), Vec::new());
        let (x, weight) = (self.random(1, rows, channels)?, self.random(2, channels, taps)?.unsqueeze(1)?);
        let log_decay = (self.random(3, rows, heads.value_heads)?.sqr()? * -0.3)?;
        let beta = (self.random(4, rows, heads.value_heads)?.abs()? * 0.5)?;
        let states = |seed| {
            Ok::<_, candle_core::Error>([
                self.random(seed, 5, (taps - 1) * channels)?,
                self.random(seed, 5, heads.state_width())?,
            ])
        };
        let ([conv_states, rule_states], [d_conv_states, d_rule_states]) = (states(5)?, states(6)?);
        let conv = |runs| CausalConv { x: &x, weight: &weight, states: &conv_states, runs };
        let rule = |runs| DeltaRule { qkv: &x, log_decay: &log_decay, beta: &beta, states: &rule_states, runs, heads };
        results.extend(self.0.causal_conv_backward(
            &conv(&training),
            &self.random(7, rows, channels)?,
            &d_conv_states,
        )?);
        let dy = self.random(8, rows, heads.widths()[2])?;
        results.extend(self.0.delta_rule_backward(&rule(&training), &dy, &d_rule_states)?);
        for runs in [&training[..], &decoding] {
            results.extend([self.0.causal_conv(&conv(runs))?, self.0.delta_rule(&rule(runs))?]);
        }
        Ok([results, vec![conv_states, rule_states, d_conv_states, d_rule_states]].concat())
    }

    pub fn sum_of_squares(self, rows: Rows) -> Results {
        Ok(vec![self.scalars([self.0.sum_of_squares(&self.rows(1, rows)?)? as f32])?])
    }

    pub fn adamw(self, rows: Rows) -> Results {
        let x = |seed| self.rows(seed, rows);
        let (mut weight, mut moments) = (x(1)?, [x(2)?, x(3)?.sqr()?]);
        self.0.adamw(&mut weight, &x(4)?, &mut moments, STEP)?;
        Ok([weight].into_iter().chain(moments).collect())
    }

    /// The second update reads what the first one stored. Gradients span enough decades to round some moments to 0.
    pub fn adamw_8bit(self, rows: Rows) -> Results {
        let mut weight = self.rows(1, rows)?;
        let mut moments = Moments8bit::zeros(weight.elem_count(), self.0.device())?;
        for seed in [2, 3] {
            let gradient = self.rows(seed, rows)?.sqr()?.sqr()?.mul(&self.rows(4, rows)?)?;
            self.0.adamw_8bit(&mut weight, &gradient, &mut moments, STEP)?;
        }
        let [first, second] = moments;
        let codes = [first.codes, second.codes].map(|codes| codes.to_dtype(weight.dtype()));
        codes.into_iter().chain([weight, first.scales, second.scales].map(Ok)).collect()
    }

    pub fn logprobs(self, vocab: usize) -> Results {
        let logits = (self.random(1, 4, vocab)? * 6.0)?;
        let stats = self.0.token_stats(&logits, &[0, vocab as u32 - 1, 7, vocab as u32 / 2], 0.8)?;
        let figures = self.scalars(stats.iter().flat_map(|row| [row.logprob, row.entropy, row.logsumexp]))?;
        let grads = [(1.0, 0.0), (-0.5, 0.7), (0.0, -1.0), (2.0, 0.0)]
            .map(|(logprob, entropy)| TokenGrads { logprob, entropy });
        Ok(vec![figures, self.0.logits_backward(logits, &stats, &grads, 0.8)?])
    }

    pub fn sampling(self, vocab: usize) -> Results {
        let (logits, stop_tokens) = ((self.random(1, 4, vocab)? * 2.0)?, Vec::from_iter(0..vocab as u32 / 2));
        let draws = [&[0.1][..], &[0.4, 0.8], &[0.6], &[0.95]]
            .map(|all| Draws { uniforms: all.to_vec(), may_stop: all[0] > 0.5 });
        let pick = |(temperature, top_k, top_p, min_p)| {
            let tokens = self.0.sample(
                &logits,
                None,
                &Sampling { temperature, top_k, top_p, min_p, stop_tokens: &stop_tokens },
                &draws,
            )?;
            self.scalars(tokens.iter().flat_map(|drawn| [drawn.token as f32, drawn.logprob]))
        };
        [(0.0, 0, 1.0, 0.0), (1.0, 0, 1.0, 0.0), (0.8, 5, 1.0, 0.0), (0.8, vocab / 5, 0.9, 0.0), (1.0, 0, 1.0, 0.3)]
            .into_iter()
            .map(pick)
            .collect()
    }

    /// Whole sequences, each as `(rows, prefix)`, and their gradients.
    pub fn attention(
        self,
        (heads, kv_heads, head_dim): Heads,
        sequences: &[(usize, std::ops::Range<usize>)],
        window: Option<usize>,
    ) -> Results {
        let mut rows = 0;
        let segments = Vec::from_iter(sequences.iter().cloned().map(|(queries, prefix)| {
            rows += queries;
            Segment { queries, own: rows - queries..rows, prefix }
        }));
        let (own, prefix) = (self.kv(1, (rows, kv_heads, head_dim))?, self.kv(3, (75, kv_heads, head_dim))?);
        let (queries, spans) = (self.rows(5, (rows, heads, head_dim))?, self.0.spans(&segments, window)?);
        let (spans, segments) = (spans.as_ref(), &segments);
        let input = Attention {
            queries: &queries,
            own: &own,
            prefix: Some(&prefix),
            segments,
            spans,
            head_dim,
            scale: 0.9 / (head_dim as f32).sqrt(),
            window,
        };
        let attended = self.0.attention(&input)?;
        let grads = self.0.attention_backward(&input, &attended, &self.rows(6, (rows, heads, head_dim))?)?;
        let of_keys = [grads.own].into_iter().chain(grads.prefix).flat_map(|kv| [kv.keys, kv.values]);
        Ok([attended.output, attended.logsumexp, grads.queries].into_iter().chain(of_keys).collect())
    }

    /// `decoding` rows of one query each, and then a piece of a prompt if `prefill` is not 0.
    pub fn cached_attention(
        self,
        (heads, kv_heads, head_dim): Heads,
        decoding: usize,
        prefill: usize,
        window: Option<usize>,
    ) -> Results {
        let row =
            |row| Segment { queries: 1, own: 100 + row * 20..101 + row * 27, prefix: row / 9 * 80..80 + row / 9 * 5 };
        let piece = (prefill > 0).then_some(Segment { queries: prefill, own: 5..100, prefix: 0..0 });
        let (segments, rows) = (Vec::from_iter((0..decoding).map(row).chain(piece)), decoding + prefill);
        let (cache, spans) = (self.kv(1, (101 + 27 * decoding, kv_heads, head_dim))?, self.0.spans(&segments, window)?);
        let (queries, spans, segments) = (self.rows(3, (rows, heads, head_dim))?, spans.as_ref(), &segments);
        self.0.store(&cache.keys, &self.cached(4, (rows, kv_heads, head_dim))?, segments, spans)?;
        let input = Attention {
            queries: &queries,
            own: &cache,
            prefix: Some(&cache),
            segments,
            spans,
            head_dim,
            scale: 0.9 / (head_dim as f32).sqrt(),
            window,
        };
        Ok(vec![self.0.attention(&input)?.output, cache.keys.to_dtype(queries.dtype())?])
    }

    /// Records products and kernels that allocate, and replays them twice on new inputs.
    pub fn graph(self, precision: Precision) -> Results {
        let stored = Stored::from_f32(24, 64, &Seed::new(1).spread(24 * 64, 2.0)).to_nf4(true);
        let (weight, x, low) = (self.0.freeze(stored, precision)?, self.random(2, 3, 64)?, self.random(3, 64, 24)?);
        let compute = || self.0.glu(Gate::Silu, &weight.forward(&x)?, &self.0.scaled_matmul(&x, &low, 0.5)?);
        let result = compute()?;
        let graph = self.0.record(&compute, &result)?;
        let replay = |seed| {
            x.slice_set(&self.random(seed, 3, 64)?, 0, 0)?;
            graph.as_ref().map_or_else(compute, |graph| graph.replay().and_then(|()| result.copy()))
        };
        [4, 5].into_iter().map(replay).collect()
    }
}
