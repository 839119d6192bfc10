//! The operands of the operations that mix tokens: attention, the causal convolution and the gated delta rule.
//!
//! Sequences are packed row after row with no padding, as in FlashAttention's variable-length interface.

use std::ops::Range;

use candle_core::Tensor;

/// Keys and values, each `[rows, kv_heads * head_dim]` in [`super::Kernels::kv_dtype`]. Their gradients are f32.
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
    /// The factor on each score.
    pub scale: f32,
    /// With a sliding window, the most keys that a query sees, its own included.
    pub window: Option<usize>,
}

pub struct Attended {
    pub output: Tensor,
    /// Of each softmax's scores, `[rows, heads]`, from which the backward pass rebuilds it.
    pub logsumexp: Tensor,
}

pub struct AttentionGrads {
    pub queries: Tensor,
    pub own: Kv,
    pub prefix: Option<Kv>,
}

impl Segment {
    /// The rows of the prefix and the own rows that query number `query` sees.
    pub fn visible(&self, query: usize, window: Option<usize>) -> [Range<usize>; 2] {
        let Self { queries, own, prefix } = self;
        let own = own.start..own.end + 1 + query - queries;
        let hidden = window.map_or(0, |window| (prefix.len() + own.len()).saturating_sub(window));
        [prefix.start + hidden.min(prefix.len())..prefix.end, own.start + hidden.saturating_sub(prefix.len())..own.end]
    }
}

/// One sequence's share of a recurrent operation. Runs own consecutive rows, in order.
///
/// A slot is a row of the states. Runs fork by reading one slot, and none writes a slot that another reads.
#[derive(Clone, Debug)]
pub struct Run {
    pub tokens: usize,
    /// The slot that it continues from. A sequence starts from zeros.
    pub from: Option<usize>,
    /// The slots that get the states after its last tokens, one each. With several, a sequence can roll back.
    pub to: Vec<usize>,
}

impl Run {
    /// Each run with its rows.
    pub fn with_rows(runs: &[Self]) -> impl Iterator<Item = (&Self, Range<usize>)> {
        runs.iter().scan(0, |end, run| {
            *end += run.tokens;
            Some((run, *end - run.tokens..*end))
        })
    }

    /// The slot for the state after token number `token`, if that is kept.
    pub fn slot_after(&self, token: usize) -> Option<usize> {
        Some(self.to[(token + self.to.len()).checked_sub(self.tokens)?])
    }
}

/// A depthwise convolution over each token and those before it, followed by SiLU.
pub struct CausalConv<'a> {
    /// `[rows, channels]`
    pub x: &'a Tensor,
    /// `[channels, 1, taps]`
    pub weight: &'a Tensor,
    /// `[slots, (taps - 1) * channels]`: the last inputs, oldest first. They are written in place.
    pub states: &'a Tensor,
    pub runs: &'a [Run],
}

#[derive(Clone, Copy, Debug)]
pub struct DeltaHeads {
    pub key_heads: usize,
    /// A multiple of `key_heads`.
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
}

impl DeltaHeads {
    /// Under the root in the L2 norm of queries and keys.
    pub const EPSILON: f32 = 1e-6;

    /// Of the queries, the keys and the values.
    pub fn widths(self) -> [usize; 3] {
        [self.key_heads * self.key_dim, self.key_heads * self.key_dim, self.value_heads * self.value_dim]
    }

    pub fn state_width(self) -> usize {
        self.value_heads * self.key_dim * self.value_dim
    }
}

/// Gated DeltaNet's recurrence. With `q` and `k` scaled to length 1, each token does this to each head's state `S`:
///
/// ```text
/// S *= exp(log_decay);  S += k ⊗ beta * (v - k · S);  output = q · S / sqrt(key_dim)
/// ```
pub struct DeltaRule<'a> {
    /// Queries, keys and values side by side.
    pub qkv: &'a Tensor,
    /// `[rows, value_heads]`, as `beta` is.
    pub log_decay: &'a Tensor,
    pub beta: &'a Tensor,
    /// `[slots, value_heads * key_dim * value_dim]`. They are written in place.
    pub states: &'a Tensor,
    pub runs: &'a [Run],
    pub heads: DeltaHeads,
}
