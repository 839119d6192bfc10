//! Turns tensors and numbers into a kernel's arguments, and queues it.

use candle_core::{DType, Result, Shape, Tensor, bail};

use super::GpuKernels;
use super::driver::{Launch, THREADS, Word};
use crate::kernels::Precision;

pub enum Argument<'a> {
    /// `None` is a null pointer.
    Memory(Option<&'a Tensor>),
    Count(usize),
    Float(f32),
}

impl<'a> From<&'a Tensor> for Argument<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self::Memory(Some(tensor))
    }
}

impl<'a> From<Option<&'a Tensor>> for Argument<'a> {
    fn from(tensor: Option<&'a Tensor>) -> Self {
        Self::Memory(tensor)
    }
}

impl From<usize> for Argument<'_> {
    fn from(count: usize) -> Self {
        Self::Count(count)
    }
}

impl From<f32> for Argument<'_> {
    fn from(value: f32) -> Self {
        Self::Float(value)
    }
}

impl From<Precision> for Argument<'_> {
    fn from(precision: Precision) -> Self {
        Self::Count(precision as usize)
    }
}

macro_rules! arguments {
    ($($argument:expr),* $(,)?) => { vec![$($crate::kernels::gpu::launch::Argument::from($argument)),*] };
}
pub(super) use arguments;

impl GpuKernels {
    pub(super) fn floats(&self, shape: impl Into<Shape>) -> Result<Tensor> {
        self.driver.empty(shape.into(), DType::F32)
    }

    pub(super) fn address(&self, tensor: &Tensor) -> Result<u64> {
        if !tensor.is_contiguous() {
            bail!("the GPU kernels take contiguous tensors")
        }
        Ok(self.driver.base_address(tensor)? + (tensor.layout().start_offset() * tensor.dtype().size_in_bytes()) as u64)
    }

    pub(super) fn launch(
        &self,
        kernel: &'static str,
        blocks: [usize; 3],
        shared_bytes: usize,
        arguments: Vec<Argument>,
    ) -> Result<()> {
        let word = |argument: Argument| match argument {
            Argument::Memory(tensor) => tensor.map_or(Ok(0), |tensor| self.address(tensor)).map(Word::Address),
            Argument::Count(count) => Ok(Word::Count(count.try_into()?)),
            Argument::Float(value) => Ok(Word::Float(value)),
        };
        let arguments = arguments.into_iter().map(word).collect::<Result<_>>()?;
        let launch = Launch { kernel, blocks: blocks.map(|n| n as u32), shared_bytes: shared_bytes as u32, arguments };
        // SAFETY: callers are in this module, and take every count from the shapes that `Kernels` prescribes.
        unsafe { self.driver.launch(launch) }
    }

    /// For a kernel with a thread for each of `count` values. The count is its last parameter.
    pub(super) fn each_value(&self, kernel: &'static str, count: usize, mut arguments: Vec<Argument>) -> Result<()> {
        arguments.push(count.into());
        self.launch(kernel, [count.div_ceil(THREADS), 1, 1], 0, arguments)
    }

    /// For a kernel with a block for each row.
    pub(super) fn each_row(&self, kernel: &'static str, rows: usize, arguments: Vec<Argument>) -> Result<()> {
        self.launch(kernel, [rows, 1, 1], 0, arguments)
    }
}
