//! CUDA graphs with no allocation in them. The work runs once as usual, on buffers that the graph then keeps, and its
//! launches are noted on the way.

use candle_core::{DType, Result, Shape, Tensor};

use super::GpuKernels;
use super::driver::{Driver, Replay, Work};
use crate::kernels::{Graph, Operation, Recordable};

/// The rows of the smallest graph.
const LEAST_ROWS: usize = if cfg!(test) { 8 } else { 32 };
/// The most rows that the fused linear kernels take. Guesses fill no larger graph, and those come in multiples of this.
pub const MOST_FUSED_ROWS: usize = 128;

/// The rows of the graph that takes a decoding pass of so many.
pub fn graph_rows(rows: usize) -> usize {
    rows.max(LEAST_ROWS).next_power_of_two().min(rows.next_multiple_of(MOST_FUSED_ROWS))
}

/// The time that a graph of so many rows takes, as a multiple of what reading the weights takes.
pub fn graph_time(rows: usize) -> f64 {
    1.0 + rows as f64 / 75.0
}

#[derive(Default)]
pub struct Recording {
    pub work: Vec<Work>,
    /// An operation that ran on the portable backend, whose launches cannot be noted.
    pub spoiled_by: Option<Operation>,
    /// Every tensor that the work uses.
    held: Vec<Tensor>,
    /// The buffers of the current block and of the one before it, and those of earlier blocks, which are free again.
    /// What is made before the first block is in none of these.
    recent: Option<[Vec<Tensor>; 2]>,
    free: Vec<Tensor>,
}

impl Recording {
    pub fn begin_block(&mut self) {
        let [current, before] = self.recent.get_or_insert_default();
        self.free.extend(std::mem::replace(before, std::mem::take(current)));
    }

    pub fn buffer(&mut self, driver: &dyn Driver, shape: Shape, dtype: DType) -> Result<Tensor> {
        let buffer = match self.free.iter().position(|free| (free.shape(), free.dtype()) == (&shape, dtype)) {
            Some(index) => self.free.swap_remove(index),
            None => driver.empty(shape, dtype)?,
        };
        self.recent.iter_mut().for_each(|[current, _]| current.push(buffer.clone()));
        Ok(buffer)
    }

    pub fn hold(&mut self, tensor: &Tensor) {
        self.held.push(tensor.clone());
    }
}

struct Recorded {
    replay: Replay,
    gpu: GpuKernels,
    inputs: Tensor,
    result: Tensor,
    _held: Vec<Tensor>,
}

impl Graph for Recorded {
    fn replay(&self, inputs: &[u32]) -> Result<Tensor> {
        self.gpu.write(self.inputs.clone(), inputs)?;
        (self.replay)().map(|()| self.result.clone())
    }
}

impl GpuKernels {
    pub(super) fn record_graph(&self, inputs: &[u32], compute: Recordable) -> Result<(Tensor, Option<Box<dyn Graph>>)> {
        let inputs = self.upload(inputs)?;
        *self.recording() = Some(Recording::default());
        let result = compute(&inputs);
        let Recording { work, spoiled_by, held, .. } = self.recording().take().expect("it was just set");
        let result = result?;
        let replay = match spoiled_by {
            Some(operation) => Err(format!("{operation:?} runs on the portable backend")),
            // SAFETY: this work has just been queued as it is, and the graph holds its tensors.
            None => unsafe { self.driver.capture(work) }.map_err(|error| error.to_string()),
        };
        // The work can be done without a graph, so a capture that fails costs only speed.
        let graph = replay.map_err(|cause| self.replaced().insert(Operation::Graphs, cause)).ok().map(|replay| {
            Box::new(Recorded { replay, gpu: self.clone(), inputs, result: result.clone(), _held: held }) as _
        });
        Ok((result, graph))
    }
}
