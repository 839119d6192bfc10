//! A driver for tests. It runs the kernels' own source on the host, and holds them to CUDA's and cuBLAS's rules.

use std::ffi::{CStr, CString, c_char};
use std::process::Command;
use std::sync::{Arc, LazyLock, Mutex};

use candle_core::{CpuStorage, DType, Device, Result, Shape, Storage, Tensor, bail};
use half::{bf16, f16};
use libloading::Library;

use super::driver::{Driver, Gemm, Launch, Operand, SHARED_BYTES, Word};
use crate::kernels::{Graph, Precision};

/// The lock is for the library's global state.
static LIBRARY: LazyLock<Mutex<Library>> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    let library = folder.path().join("kernels.so");
    let status = Command::new(std::env::var_os("CXX").unwrap_or("c++".into()))
        .args(["-std=c++17", "-O2", "-ffp-contract=off", "-fno-strict-aliasing", "-shared", "-fPIC", "-o"])
        .arg(&library)
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/src/kernels/gpu/source/emulator.cpp"))
        .status();
    assert!(status.expect("these tests need a C++ compiler: `c++`, or the one in `CXX`").success());
    // SAFETY: the library is the one just built.
    Mutex::new(unsafe { Library::new(&library) }.unwrap())
});

#[derive(Clone)]
enum Work {
    Launch(Launch),
    Gemm(Gemm),
    /// Memory that a graph owns.
    Hold(#[expect(dead_code)] Tensor),
}

#[derive(Clone, Default)]
pub struct Emulator {
    /// The order of a block's threads between barriers.
    pub reversed: bool,
    /// A kernel that is never run, as if it had been miscompiled; or `capture`, which then fails.
    pub faulty: Option<&'static str>,
    pub state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    /// A larger allocation fails.
    pub most_bytes: Option<usize>,

    pub replays: usize,
    capturing: Option<Vec<Work>>,
}

impl Emulator {
    fn queue(&self, work: Work) -> Result<()> {
        if let Some(captured) = &mut self.state.lock().unwrap().capturing {
            captured.push(work);
            return Ok(());
        }
        // SAFETY: promised by whoever queued the work.
        match work {
            Work::Launch(launch) if self.faulty != Some(launch.kernel) => unsafe { run(&launch, self.reversed) },
            Work::Gemm(gemm) => unsafe { multiply(gemm) },
            Work::Launch(_) | Work::Hold(_) => Ok(()),
        }
    }
}

unsafe fn run(Launch { kernel, blocks, shared_bytes, arguments }: &Launch, reversed: bool) -> Result<()> {
    type Entry = unsafe extern "C" fn(
        *const c_char,
        *const c_char,
        *const u64,
        *const u32,
        u32,
        bool,
        extern "C" fn(f32) -> u16,
        extern "C" fn(u16) -> f32,
    ) -> *const c_char;
    extern "C" fn narrow(value: f32) -> u16 {
        f16::from_f32(value).to_bits()
    }
    extern "C" fn widen(bits: u16) -> f32 {
        f16::from_bits(bits).to_f32()
    }
    assert!(*shared_bytes as usize <= SHARED_BYTES);
    let letter = |word: &Word| match word {
        Word::Address(_) => b'p',
        Word::Count(_) => b'u',
        Word::Float(_) => b'f',
    };
    let (name, letters) = (CString::new(*kernel).unwrap(), Vec::from_iter(arguments.iter().map(letter).chain([0])));
    let (words, library) = (Vec::from_iter(arguments.iter().map(|word| word.bits())), LIBRARY.lock().unwrap());

    unsafe {
        let (entry, letters) = (library.get::<Entry>(b"launch").unwrap(), letters.as_ptr().cast());
        let problem =
            entry(name.as_ptr(), letters, words.as_ptr(), blocks.as_ptr(), *shared_bytes, reversed, narrow, widen);
        if !problem.is_null() {
            bail!("{kernel}: {}", CStr::from_ptr(problem).to_string_lossy())
        }
    }
    Ok(())
}

unsafe fn multiply(Gemm { m, n, k, precision, alpha, a, b, beta, c }: Gemm) -> Result<()> {
    let stored_rows = |operand: Operand, rows, cols| if operand.transposed { cols } else { rows };
    if a.leading < stored_rows(a, m, k) || b.leading < stored_rows(b, k, n) {
        bail!("CUBLAS_STATUS_INVALID_VALUE")
    }
    // The operand's `count` lines along the summed dimension.
    let lines = |operand: Operand, count: usize, is_along_columns: bool| {
        let place =
            |i: usize| if is_along_columns { i / k * operand.leading + i % k } else { i % k * operand.leading + i / k };
        let value = |index| unsafe {
            match precision {
                Precision::F32 => *(operand.address as *const f32).add(index),
                Precision::Bf16 => (*(operand.address as *const bf16).add(index)).to_f32(),
                Precision::F16 => (*(operand.address as *const f16).add(index)).to_f32(),
            }
        };
        Vec::from_iter((0..count * k).map(place).map(value))
    };
    let (rows, cols) = (lines(a, m, a.transposed), lines(b, n, !b.transposed));
    for (index, out) in unsafe { std::slice::from_raw_parts_mut(c as *mut f32, m * n) }.iter_mut().enumerate() {
        let sum: f32 = rows[index % m * k..][..k].iter().zip(&cols[index / m * k..]).map(|(a, b)| a * b).sum();
        *out = alpha * sum + if beta == 0.0 { 0.0 } else { beta * *out };
    }
    Ok(())
}

impl Graph for (Emulator, Vec<Work>) {
    fn replay(&self) -> Result<()> {
        self.0.state.lock().unwrap().replays += 1;
        self.1.iter().try_for_each(|work| self.0.queue(work.clone()))
    }
}

impl Driver for Emulator {
    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn empty(&self, shape: Shape, dtype: DType) -> Result<Tensor> {
        let (bytes, mut state) = (shape.elem_count() * dtype.size_in_bytes(), self.state.lock().unwrap());
        if state.most_bytes.is_some_and(|most| bytes > most) {
            bail!("DriverError(CUDA_ERROR_OUT_OF_MEMORY, \"out of memory\")")
        }

        // All ones is NaN in every float type, so a value that is never written shows.
        let tensor = Tensor::from_raw_buffer(&vec![0xff; bytes], dtype, shape.dims(), &Device::Cpu)?;
        state.capturing.iter_mut().for_each(|captured| captured.push(Work::Hold(tensor.clone())));
        Ok(tensor)
    }

    fn base_address(&self, tensor: &Tensor) -> Result<u64> {
        Ok(match &*tensor.storage_and_layout().0 {
            Storage::Cpu(CpuStorage::U8(values)) => values.as_ptr() as u64,
            Storage::Cpu(CpuStorage::U32(values)) => values.as_ptr() as u64,
            Storage::Cpu(CpuStorage::I64(values)) => values.as_ptr() as u64,
            Storage::Cpu(CpuStorage::BF16(values)) => values.as_ptr() as u64,
            Storage::Cpu(CpuStorage::F16(values)) => values.as_ptr() as u64,
            Storage::Cpu(CpuStorage::F32(values)) => values.as_ptr() as u64,
            Storage::Cpu(CpuStorage::F64(values)) => values.as_ptr() as u64,
            _ => bail!("no kernel takes {:?}", tensor.dtype()),
        })
    }

    unsafe fn launch(&self, launch: Launch) -> Result<()> {
        self.queue(Work::Launch(launch))
    }

    unsafe fn gemm(&self, gemm: Gemm) -> Result<()> {
        self.queue(Work::Gemm(gemm))
    }

    fn capture(&self, work: &dyn Fn() -> Result<()>) -> Result<Box<dyn Graph>> {
        if self.faulty == Some("capture") {
            bail!("CUDA_ERROR_STREAM_CAPTURE_INVALIDATED")
        }
        self.state.lock().unwrap().capturing = Some(Vec::new());
        let queued = work();
        let captured = self.state.lock().unwrap().capturing.take().unwrap();
        queued.map(|()| Box::new((self.clone(), captured)) as Box<dyn Graph>)
    }

    fn peak_memory_bytes(&self) -> Result<u64> {
        bail!("the emulator does not see memory being freed")
    }
}
