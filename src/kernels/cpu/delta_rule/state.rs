//! A band of a recurrent state's columns, and the rank-one updates that the sweeps make to it.

use std::ops::Range;

use crate::kernels::cpu::math::add_scaled;

pub const LANES: usize = 32;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub struct Lanes(pub [f32; LANES]);

pub const ZEROS: Lanes = Lanes([0.0; LANES]);

impl Lanes {
    #[inline(always)]
    pub fn times(mut self, factor: f32) -> Self {
        self.0.iter_mut().for_each(|value| *value *= factor);
        self
    }

    /// `self + factor * other`
    #[inline(always)]
    pub fn plus(mut self, factor: f32, other: &Self) -> Self {
        add_scaled(&mut self.0, &other.0, factor);
        self
    }
}

/// A matrix whose rows are padded with zeros to whole [`Lanes`].
pub struct Rows {
    lanes: Vec<Lanes>,
    pub width: usize,
    pub blocks: usize,
}

impl Rows {
    pub fn zeros(rows: usize, width: usize) -> Self {
        Self { lanes: vec![ZEROS; rows * width.div_ceil(LANES)], width, blocks: width.div_ceil(LANES) }
    }

    /// These rows and columns of a matrix that is `step` wide.
    #[inline(always)]
    pub fn of(all: &[f32], step: usize, rows: Range<usize>, start: usize, width: usize) -> Self {
        let mut part = Self::zeros(rows.len(), width);
        rows.enumerate().for_each(|(at, row)| part.row_mut(at).copy_from_slice(&all[row * step + start..][..width]));
        part
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[f32] {
        &bytemuck::cast_slice(&self.lanes[row * self.blocks..])[..self.width]
    }

    #[inline(always)]
    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut bytemuck::cast_slice_mut(&mut self.lanes[row * self.blocks..])[..self.width]
    }

    #[inline(always)]
    pub fn at(&self, row: usize, block: usize) -> &Lanes {
        &self.lanes[row * self.blocks + block]
    }

    #[inline(always)]
    pub fn set(&mut self, row: usize, block: usize, lanes: Lanes) {
        self.lanes[row * self.blocks + block] = lanes;
    }
}

/// Some columns of a state, or of its transpose.
pub struct Block(pub Vec<Lanes>);

impl Block {
    /// `state` has `rows` rows. `None` is zeros.
    #[inline(always)]
    pub fn of(state: Option<&[f32]>, rows: usize, block: usize) -> Self {
        let Some(state) = state else { return Self(vec![ZEROS; rows]) };
        let lanes = |row: &[f32]| match row[block * LANES..].first_chunk() {
            Some(whole) => Lanes(*whole),
            None => Lanes(std::array::from_fn(|lane| row.get(block * LANES + lane).copied().unwrap_or(0.0))),
        };
        let mut all = Vec::with_capacity(rows);
        for row in state.chunks(state.len() / rows) {
            all.push(lanes(row));
        }
        Self(all)
    }

    /// The transpose of rows of a state that has `cols` columns.
    pub fn transposed(state: Option<&[f32]>, cols: usize, block: usize) -> Self {
        let mut all = vec![ZEROS; cols];
        for (lane, row) in state.unwrap_or_default().chunks(cols).skip(block * LANES).take(LANES).enumerate() {
            all.iter_mut().zip(row).for_each(|(lanes, value)| lanes.0[lane] = *value);
        }
        Self(all)
    }

    #[inline(always)]
    pub fn write(&self, state: &mut [f32], block: usize) {
        let cols = state.len() / self.0.len();
        for (lanes, row) in self.0.iter().zip(state.chunks_mut(cols)) {
            match row[block * LANES..].first_chunk_mut() {
                Some(whole) => *whole = lanes.0,
                None => row[block * LANES..].copy_from_slice(&lanes.0[..cols - block * LANES]),
            }
        }
    }

    /// `probe · block`
    #[inline(always)]
    pub fn probe(&self, probe: &[f32]) -> Lanes {
        let mut sum = ZEROS;
        for (row, factor) in self.0.iter().zip(probe) {
            sum = sum.plus(*factor, row);
        }
        sum
    }

    /// Multiplies the block by `decay` and adds each outer product. Returns each of the `probes` times the result.
    #[inline(always)]
    pub fn update<const U: usize, const P: usize>(
        &mut self,
        decay: f32,
        outer: [(&[f32], Lanes); U],
        probes: [&[f32]; P],
    ) -> [Lanes; P] {
        let (mut sums, rows) = ([ZEROS; P], self.0.len());
        assert!(outer.iter().all(|(left, _)| left.len() == rows) && probes.iter().all(|probe| probe.len() == rows));
        for index in 0..rows {
            let mut row = self.0[index].times(decay);
            for (left, right) in &outer {
                row = row.plus(left[index], right);
            }
            for (sum, probe) in sums.iter_mut().zip(probes) {
                *sum = sum.plus(probe[index], &row);
            }
            self.0[index] = row;
        }
        sums
    }
}
