//! What the GPU kernels need from a device. CUDA provides it, and for tests an emulator does.

use candle_core::{DType, Device, Result, Shape, Tensor};

use crate::kernels::Precision;

/// In each block of every kernel.
pub const THREADS: usize = 256;
/// Enough to occupy the largest GPU.
pub const AMPLE_BLOCKS: usize = 264;
/// The most shared memory that a launch may ask for. A T4 has 64 KiB, of which kernels declare a little themselves.
pub const SHARED_BYTES: usize = 60 << 10;

/// The memory of one tensor, which starts `offset` bytes into the allocation at `base`.
#[derive(Clone, Copy)]
pub struct Region {
    pub base: u64,
    pub offset: usize,
    #[cfg_attr(not(any(test, feature = "emulator")), allow(dead_code, reason = "only the emulator checks bounds"))]
    pub bytes: usize,
}

impl Region {
    pub fn address(self) -> u64 {
        self.base + self.offset as u64
    }
}

/// A kernel's parameter, or a field of one.
#[derive(Clone)]
pub enum Word {
    /// `None` is a null pointer.
    Pointer(Option<Region>),
    Count(u32),
    Float(f32),
    /// It has a pointer among its fields, and so is aligned to 8 bytes.
    Struct(Vec<Word>),
    /// A pointer to these words, which have been uploaded.
    #[cfg_attr(not(any(test, feature = "emulator")), allow(dead_code, reason = "only the emulator reads them back"))]
    Table(Region, Vec<Word>),
}

/// The words as C lays them out one after the other, with each region at its `address`.
pub fn lay_out(words: &[Word], address: &dyn Fn(Region) -> u64) -> Vec<u8> {
    let mut all = Vec::new();
    for word in words {
        let (alignment, mut bytes) = match word {
            Word::Pointer(region) => (8, region.map_or(0, address).to_le_bytes().to_vec()),
            Word::Table(region, _) => (8, address(*region).to_le_bytes().to_vec()),
            Word::Count(count) => (4, count.to_le_bytes().to_vec()),
            Word::Float(value) => (4, value.to_le_bytes().to_vec()),
            Word::Struct(fields) => (8, lay_out(fields, address)),
        };
        bytes.resize(bytes.len().next_multiple_of(alignment), 0);
        all.resize(all.len().next_multiple_of(alignment), 0);
        all.extend(bytes);
    }
    all
}

#[derive(Clone)]
pub struct Launch {
    pub kernel: String,
    pub blocks: [u32; 3],
    pub shared_bytes: u32,
    pub arguments: Vec<Word>,
}

impl Launch {
    /// Whether the kernel calls `wait_for_inputs`, so that a graph may start it before the one before it has ended.
    pub fn waits_for_inputs(&self) -> bool {
        ["fused_", "flash_decoding_"].iter().any(|start| self.kernel.starts_with(start))
            || ["add", "scale", "columns", "rms_norm", "rotate_and_store"].contains(&&*self.kernel)
    }

    /// Each parameter's bytes.
    pub fn parameters(&self, address: &dyn Fn(Region) -> u64) -> Vec<Vec<u8>> {
        self.arguments.chunks(1).map(|word| lay_out(word, address)).collect()
    }
}

/// A column-major matrix, as cuBLAS takes it.
#[derive(Clone, Copy)]
pub struct Operand {
    pub memory: Region,
    pub transposed: bool,
    pub leading: usize,
}

/// `c = alpha · a · b + beta · c`, as `cublasGemmEx` defines it. `c` is `[m, n]`, and the sums are in f32.
#[derive(Clone, Copy)]
pub struct Gemm {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub precision: Precision,
    pub alpha: f32,
    pub a: Operand,
    pub b: Operand,
    pub beta: f32,
    pub c: Region,
    /// f32, or the operands' precision.
    pub c_precision: Precision,
}

#[derive(Clone)]
pub enum Work {
    Launch(Launch),
    Gemm(Gemm),
}

/// Queues all the work of a capture again.
pub type Replay = Box<dyn Fn() -> Result<()>>;

/// Work is queued in order, and a tensor that is dropped stays valid for the work queued before.
pub trait Driver: Send + Sync {
    fn device(&self) -> &Device;
    /// Its values are undefined.
    fn empty(&self, shape: Shape, dtype: DType) -> Result<Tensor>;
    /// Where the memory behind a tensor starts, before its offset.
    fn base_address(&self, tensor: &Tensor) -> Result<u64>;
    /// # Safety
    /// The regions must be of live tensors that are as large as the counts say.
    unsafe fn queue(&self, work: Work) -> Result<()>;
    /// # Safety
    /// `to` must be of a live tensor, and as long as `bytes`.
    unsafe fn write(&self, to: Region, bytes: &[u8]) -> Result<()>;
    /// Waits for the work that is queued.
    ///
    /// # Safety
    /// As for [`Self::write`].
    unsafe fn read(&self, from: Region, bytes: &mut [u8]) -> Result<()>;
    fn synchronize(&self) -> Result<()>;
    /// Makes a graph of this work, and runs none of it.
    ///
    /// # Safety
    /// As for [`Self::queue`], for as long as the graph is replayed.
    unsafe fn capture(&self, work: Vec<Work>) -> Result<Replay>;
    /// The most that has been set aside for tensors.
    fn peak_memory_bytes(&self) -> Result<u64>;
}
