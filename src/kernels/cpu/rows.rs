//! The operations that treat each row, or each value, alone.

use std::mem::MaybeUninit;

use super::math::{add_scaled, dot, exp, largest, sigmoid};
use crate::kernels::{AdamStep, Draw, Sampling, TokenGrads, TokenStats, sampling, thread_pool};

/// The fewest values worth handing to another thread.
const TASK: usize = 1 << 13;

/// Runs `task` on each row, with its index.
#[inline]
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,fma"))]
fn each_row<T: Send>(values: &mut [T], width: usize, task: impl Fn(usize, &mut [T]) + Sync) {
    let rows = TASK.div_ceil(width);
    thread_pool::each(values.chunks_mut(rows * width).enumerate(), |(band, values)| {
        for (row, values) in (band * rows..).zip(values.chunks_mut(width)) {
            task(row, values);
        }
    });
}

#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,fma"))]
pub fn add(onto: &mut [f32], x: &[f32], width: usize) {
    each_row(onto, width, |row, onto| add_scaled(onto, &x[row * width % x.len()..], 1.0));
}

#[inline(always)]
fn inverse_rms(x: &[f32], epsilon: f32) -> f32 {
    (dot(x, x) / x.len() as f32 + epsilon).sqrt().recip()
}

#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,fma"))]
pub fn rms_norm(x: &[f32], weight: &[f32], epsilon: f32, out: &mut [MaybeUninit<f32>]) {
    let width = weight.len();
    each_row(out, width, |row, out| {
        let x = &x[row * width..][..width];
        let factor = inverse_rms(x, epsilon);
        for ((out, x), weight) in out.iter_mut().zip(x).zip(weight) {
            out.write(x * factor * weight);
        }
    });
}

#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,fma"))]
pub fn rms_norm_backward(x: &[f32], weight: &[f32], epsilon: f32, gradient: &mut [f32]) {
    let width = weight.len();
    each_row(gradient, width, |row, gradient| {
        let x = &x[row * width..][..width];
        let factor = inverse_rms(x, epsilon);
        gradient.iter_mut().zip(weight).for_each(|(gradient, weight)| *gradient *= weight * factor);
        let along = dot(gradient, x) * factor * factor / width as f32;
        add_scaled(gradient, x, -along);
    });
}

#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,fma"))]
pub fn rope(x: &mut [f32], cos: &[f32], sin: &[f32], half: usize, sign: f32) {
    let width = x.len() / (cos.len() / half);
    each_row(x, width, |row, x| {
        let (cos, sin) = (&cos[row * half..][..half], &sin[row * half..][..half]);
        for head in x.chunks_mut(2 * half) {
            let (first, second) = head.split_at_mut(half);
            for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(cos.iter().zip(sin)) {
                (*a, *b) = (*a * cos - *b * sin * sign, *b * cos + *a * sin * sign);
            }
        }
    });
}

#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,fma"))]
pub fn swiglu(gate: &[f32], up: &[f32], out: &mut [MaybeUninit<f32>]) {
    assert!(gate.len() == out.len() && up.len() == out.len());
    each_row(out, TASK, |part, out| {
        for ((out, gate), up) in out.iter_mut().zip(&gate[part * TASK..]).zip(&up[part * TASK..]) {
            out.write(gate * sigmoid(*gate) * up);
        }
    });
}

/// Overwrites `gate` and `up` with their gradients.
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,fma"))]
pub fn swiglu_backward(gate: &mut [f32], up: &mut [f32], dy: &[f32]) {
    thread_pool::each(gate.chunks_mut(TASK).zip(up.chunks_mut(TASK)).zip(dy.chunks(TASK)), |((gate, up), dy)| {
        for ((gate, up), dy) in gate.iter_mut().zip(up).zip(dy) {
            let sigmoid = sigmoid(*gate);
            let silu = *gate * sigmoid;
            (*gate, *up) = (dy * *up * silu.mul_add(1.0 - sigmoid, sigmoid), dy * silu);
        }
    });
}

#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,fma"))]
pub fn token_stats(logits: &[f32], tokens: &[u32], temperature: f32) -> Vec<TokenStats> {
    const STRETCH: usize = 1024;
    let coldness = temperature.recip();
    let row_stats = |(logits, &token): (&[f32], &u32)| {
        let top = largest(logits);
        let (mut gaps, mut weights, ones) = ([0.0; STRETCH], [0.0; STRETCH], [1.0; STRETCH]);
        let (mut mass, mut weighted_gap) = (0.0, 0.0);
        for stretch in logits.chunks(STRETCH) {
            let count = stretch.len();
            for ((gap, weight), logit) in gaps.iter_mut().zip(&mut weights).zip(stretch) {
                *gap = (logit - top) * coldness;
                *weight = exp(*gap);
            }
            mass += f64::from(dot(&weights[..count], &ones[..count]));
            weighted_gap += f64::from(dot(&weights[..count], &gaps[..count]));
        }
        TokenStats {
            token,
            logprob: (logits[token as usize] - top) * coldness - mass.ln() as f32,
            entropy: (mass.ln() - weighted_gap / mass) as f32,
            logsumexp: top * coldness + mass.ln() as f32,
        }
    };
    thread_pool::map(logits.chunks(logits.len() / tokens.len()).zip(tokens), row_stats)
}

#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,fma"))]
pub fn logits_backward(logits: &mut [f32], stats: &[TokenStats], slopes: &[TokenGrads], temperature: f32) {
    let (width, coldness) = (logits.len() / stats.len(), temperature.recip());
    each_row(logits, width, |row, logits| {
        let (slope, by_entropy) = (slopes[row].logprob * coldness, slopes[row].entropy * coldness);
        let TokenStats { logsumexp, entropy, .. } = stats[row];
        for logit in logits.iter_mut() {
            let logprob = logit.mul_add(coldness, -logsumexp);
            *logit = -by_entropy.mul_add(logprob + entropy, slope) * exp(logprob);
        }
        logits[stats[row].token as usize] += slope;
    });
}

#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,fma"))]
pub fn sample(logits: &[f32], rule: &Sampling, draws: &[Draw]) -> Vec<u32> {
    let rows = logits.chunks(logits.len() / draws.len());
    thread_pool::map(rows.zip(draws), |(logits, draw)| sampling::choose(logits, rule, *draw, exp))
}

#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,fma"))]
pub fn sum_of_squares(x: &[f32]) -> f64 {
    x.chunks(TASK).map(|x| f64::from(dot(x, x))).sum()
}

#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,fma"))]
pub fn adamw(weight: &mut [f32], gradient: &[f32], first: &mut [f32], second: &mut [f32], step: AdamStep) {
    let [keep1, take1, keep2, take2] = [step.beta1, 1.0 - step.beta1, step.beta2, 1.0 - step.beta2].map(|x| x as f32);
    let parts =
        weight.chunks_mut(TASK).zip(gradient.chunks(TASK)).zip(first.chunks_mut(TASK).zip(second.chunks_mut(TASK)));
    thread_pool::each(parts, |((weight, gradient), (first, second))| {
        for ((weight, gradient), (first, second)) in weight.iter_mut().zip(gradient).zip(first.iter_mut().zip(second)) {
            let gradient = gradient * step.gradient_scale;
            *first = *first * keep1 + gradient * take1;
            *second = *second * keep2 + gradient * gradient * take2;
            let divisor = second.sqrt() * step.root_correction + step.epsilon;
            *weight = *weight * step.shrink - step.step_size * (*first / divisor);
        }
    });
}
