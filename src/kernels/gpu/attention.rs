//! Launches the attention kernels. They learn which keys each row sees from a table in the GPU's memory, so that a
//! graph can replay them at any length.

use candle_core::{Result, Tensor};

use super::GpuKernels;
use super::launch::{Argument, arguments};
use crate::kernels::{Attended, Attention, AttentionGrads, Kv, Segment};

/// As in `attention.cuh`.
const TILE: usize = 32;
/// Enough to occupy the largest GPU. With fewer tiles than this, several blocks share each.
const AMPLE_BLOCKS: usize = if cfg!(test) { 24 } else { 512 };
const MOST_SPLITS: usize = 16;

/// Whether the kernels take heads of this size.
pub fn takes(head_dim: usize) -> bool {
    head_dim.is_multiple_of(4) && head_dim <= 128
}

/// For each query row: the start and the end of its prefix, and of its own keys.
pub fn spans(segments: &[Segment], window: Option<usize>) -> Vec<u32> {
    let rows =
        segments.iter().flat_map(|segment| (0..segment.queries).map(move |query| segment.visible(query, window)));
    rows.flatten().flat_map(|keys| [keys.start as u32, keys.end as u32]).collect()
}

pub struct Call<'a> {
    gpu: &'a GpuKernels,
    input: &'a Attention<'a>,
    spans: &'a Tensor,
    rows: usize,
    kv_heads: usize,
    /// Query heads for each key head.
    group: usize,
}

impl<'a> Call<'a> {
    pub fn new(gpu: &'a GpuKernels, input: &'a Attention<'a>, spans: &'a Tensor) -> Result<Self> {
        let ((rows, width), kv_width) = (input.queries.dims2()?, input.own.keys.dim(1)?);
        Ok(Self { gpu, input, spans, rows, kv_heads: kv_width / input.head_dim, group: width / kv_width })
    }

    fn splits(&self, tiles: usize) -> usize {
        (AMPLE_BLOCKS / (tiles * self.kv_heads)).clamp(1, MOST_SPLITS)
    }

    fn shared_bytes(&self, vector_tiles: usize) -> usize {
        size_of::<f32>() * TILE * (vector_tiles * (self.input.head_dim + 4) + TILE + 1)
    }

    /// What the two kernels that keep queries take first.
    fn operands(&self) -> Vec<Argument<'_>> {
        let Attention { queries, own, prefix, head_dim, scale, .. } = *self.input;
        let (keys, values, lines) = (prefix.map(|kv| &kv.keys), prefix.map(|kv| &kv.values), self.rows * self.group);
        arguments![queries, keys, values, &own.keys, &own.values, self.spans, lines, self.group, head_dim, scale]
    }

    /// Joins results whose first dimension is the split.
    fn merge(&self, parts: Tensor, logsumexp: Option<(&Tensor, &Tensor)>) -> Result<Tensor> {
        let ((splits, rows, width), (part_logsumexp, logsumexp)) = (parts.dims3()?, logsumexp.unzip());
        if splits == 1 {
            return parts.squeeze(0);
        }
        let whole = self.gpu.floats((rows, width))?;
        let arguments = arguments![&parts, part_logsumexp, splits, self.input.head_dim, &whole, logsumexp];
        self.gpu.each_value("merge", rows * width, arguments).map(|()| whole)
    }

    pub fn forward(&self) -> Result<Attended> {
        // In decoding, no two rows share their own keys, so each gets a block.
        let per_block = if self.input.segments.len() == self.rows { self.group.min(TILE) } else { TILE };
        let (tiles, heads) = ((self.rows * self.group).div_ceil(per_block), self.kv_heads * self.group);
        let splits = self.splits(tiles);
        let outputs = self.gpu.floats((splits, self.rows, heads * self.input.head_dim))?;
        let parts = self.gpu.floats((splits * self.rows, heads))?;
        let mut arguments = self.operands();
        arguments.extend(arguments![per_block, &outputs, &parts]);
        self.gpu.launch("attention", [tiles, self.kv_heads, splits], self.shared_bytes(2), arguments)?;
        let logsumexp = if splits == 1 { parts.clone() } else { self.gpu.floats((self.rows, heads))? };
        Ok(Attended { output: self.merge(outputs, Some((&parts, &logsumexp)))?, logsumexp })
    }

    pub fn backward(&self, Attended { output, logsumexp }: &Attended, dy: &Tensor) -> Result<AttentionGrads> {
        let (queries, means) = (self.gpu.floats(dy.shape())?, self.gpu.floats(logsumexp.shape())?);
        let (lines, shared_bytes, mut arguments) = (self.rows * self.group, self.shared_bytes(3), self.operands());
        arguments.extend(arguments![output, logsumexp, dy, &queries, &means]);
        let blocks = [lines.div_ceil(TILE), self.kv_heads, 1];
        self.gpu.launch("attention_backward_queries", blocks, shared_bytes, arguments)?;

        let of_part = |part: usize, Kv { keys, values }: &Kv| {
            let (count, width) = keys.dims2()?;
            let blocks @ [.., splits] = [count.div_ceil(TILE), self.kv_heads, self.splits(count.div_ceil(TILE))];
            let (d_keys, d_values) =
                (self.gpu.floats((splits, count, width))?, self.gpu.floats((splits, count, width))?);
            let mut arguments = arguments![self.input.queries, keys, values, count, part, self.spans, lines];
            arguments.extend(arguments![
                self.group,
                self.input.head_dim,
                self.input.scale,
                logsumexp,
                dy,
                &means,
                &d_keys,
                &d_values
            ]);
            self.gpu.launch("attention_backward_keys", blocks, shared_bytes, arguments)?;
            Ok::<_, candle_core::Error>(Kv { keys: self.merge(d_keys, None)?, values: self.merge(d_values, None)? })
        };
        let prefix = self.input.prefix.map(|kv| of_part(0, kv)).transpose()?;
        Ok(AttentionGrads { queries, own: of_part(1, self.input.own)?, prefix })
    }
}
