//! A choice of rows, with its inverse, so that the backward pass can add up without atomics.

use candle_core::{Device, Result, Tensor, bail};

pub struct RowIndex {
    indices: Tensor,
    /// The places in `indices`, sorted by the row that they choose, and where each row's start among them.
    pub(super) places: Tensor,
    pub(super) starts: Tensor,
}

impl RowIndex {
    /// `indices` choose among `source_rows` rows, any number of times each.
    pub fn new(indices: &[u32], source_rows: usize, device: &Device) -> Result<Self> {
        if let Some(index) = indices.iter().find(|&&index| index as usize >= source_rows) {
            bail!("there is no row {index} among {source_rows}")
        }
        let mut places = Vec::from_iter(0..indices.len() as u32);
        places.sort_by_key(|&place| indices[place as usize]);
        let start = |row| places.partition_point(|&place| indices[place as usize] < row) as u32;
        Ok(Self {
            indices: Tensor::new(indices, device)?,
            starts: Tensor::from_iter((0..=source_rows as u32).map(start), device)?,
            places: Tensor::new(places, device)?,
        })
    }

    pub fn indices(&self) -> &Tensor {
        &self.indices
    }

    pub fn source_rows(&self) -> usize {
        self.starts.elem_count() - 1
    }
}
