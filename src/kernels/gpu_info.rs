//! Finds out whether there is a GPU to use, and opens it.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use candle_core::Result;
use serde::Serialize;

use super::{Kernels, Precision};

#[derive(Clone, Debug, Serialize)]
pub struct Gpu {
    /// Among those that `CUDA_VISIBLE_DEVICES` leaves visible.
    pub index: usize,
    pub name: String,
    pub capability: (u32, u32),
    pub memory_bytes: u64,
    /// When this process first looked.
    pub free_bytes: u64,
    /// The newest CUDA version that the driver supports.
    pub driver: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
pub enum NoGpu {
    NotBuilt { machine_has_one: bool },
    Absent { visible: usize },
    Broken(String),
}

impl NoGpu {
    /// Whether the user probably expected to compute on a GPU.
    pub fn is_surprising(&self) -> bool {
        matches!(self, Self::NotBuilt { machine_has_one: true } | Self::Broken(_))
    }

    #[cfg_attr(feature = "cuda", allow(dead_code))]
    fn not_built(root: &Path, visible: Option<&str>) -> Self {
        let is_hidden = visible.is_some_and(|list| matches!(list.trim(), "" | "-1"));
        Self::NotBuilt { machine_has_one: !is_hidden && root.join("dev/nvidiactl").exists() }
    }
}

impl fmt::Display for NoGpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotBuilt { machine_has_one } => {
                let opening = if *machine_has_one { "this machine has an NVIDIA GPU, but " } else { "" };
                write!(
                    f,
                    "{opening}this build is for CPUs only; `cargo install --path . --features cuda` makes the GPU build"
                )
            }
            Self::Absent { visible } => {
                write!(f, "the driver shows {visible} GPUs, numbered from 0")?;
                let list = std::env::var("CUDA_VISIBLE_DEVICES");
                list.iter().try_for_each(|list| write!(f, ", under CUDA_VISIBLE_DEVICES={list:?}"))
            }
            Self::Broken(cause) => f.write_str(cause),
        }
    }
}

impl Gpu {
    /// Asks the driver once, and holds nothing open afterwards.
    pub fn find(index: usize) -> std::result::Result<Self, NoGpu> {
        static SEEN: Mutex<BTreeMap<usize, std::result::Result<Gpu, NoGpu>>> = Mutex::new(BTreeMap::new());
        #[cfg(feature = "cuda")]
        let probe = || super::gpu::cuda::probe(index);
        #[cfg(not(feature = "cuda"))]
        let probe = || Err(NoGpu::not_built(Path::new("/"), std::env::var("CUDA_VISIBLE_DEVICES").ok().as_deref()));
        SEEN.lock().expect("no holder panics").entry(index).or_insert_with(probe).clone()
    }

    pub fn has_bf16(&self) -> bool {
        self.capability.0 >= 8
    }

    /// Our kernels, checked for a model with these products and heads; or, with `None`, the portable backend.
    #[cfg(feature = "cuda")]
    pub fn open(&self, checked_for: Option<(Precision, usize)>) -> Result<Arc<dyn Kernels>> {
        let gpu = super::gpu::GpuKernels::unchecked(super::gpu::cuda::Cuda::open(self.index)?)?;
        Ok(match checked_for {
            Some((precision, head_dim)) => Arc::new(gpu.checked(precision, head_dim)?),
            None => Arc::new(super::portable::Portable { device: gpu.device().clone() }),
        })
    }

    #[cfg(not(feature = "cuda"))]
    pub fn open(&self, _: Option<(Precision, usize)>) -> Result<Arc<dyn Kernels>> {
        candle_core::bail!("{}", NoGpu::NotBuilt { machine_has_one: true })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cpu_build_speaks_up_only_where_a_gpu_is_there_and_not_hidden() {
        let root = tempfile::tempdir().unwrap();
        assert!(!NoGpu::not_built(root.path(), None).is_surprising());
        std::fs::create_dir(root.path().join("dev")).unwrap();
        std::fs::write(root.path().join("dev/nvidiactl"), "").unwrap();
        for (visible, speaks) in [(None, true), (Some("1,2"), true), (Some(""), false), (Some("-1"), false)] {
            assert_eq!(NoGpu::not_built(root.path(), visible).is_surprising(), speaks, "{visible:?}");
        }
        assert!(NoGpu::not_built(root.path(), None).to_string().contains("--features cuda"));
    }
}
