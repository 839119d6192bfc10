//! Takes the place of cuRAND at link time, so that the GPU build starts without that library.
//!
//! candle opens a generator with every device. We never draw from it, since all randomness derives from the run's seed,
//! and PyTorch does not always install cuRAND. So opening one does nothing, and drawing from it is an error.

use std::ffi::{c_uint, c_void};
use std::ptr::NonNull;

type Generator = *mut c_void;

const SUCCESS: c_uint = 0;
const NOT_INITIALIZED: c_uint = 101;

#[unsafe(no_mangle)]
unsafe extern "C" fn curandCreateGenerator(generator: *mut Generator, _kind: c_uint) -> c_uint {
    // SAFETY: the caller passes a place for the handle, which nothing dereferences.
    unsafe { generator.write(NonNull::dangling().as_ptr()) };
    SUCCESS
}

macro_rules! returning {
    ($($status:ident: $name:ident($($parameter:ty),*);)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(_: Generator, $(_: $parameter),*) -> c_uint {
            $status
        }
    )*};
}

returning! {
    SUCCESS: curandSetPseudoRandomGeneratorSeed(u64);
    SUCCESS: curandSetStream(*mut c_void);
    SUCCESS: curandDestroyGenerator();
    NOT_INITIALIZED: curandGenerateUniform(*mut f32, usize);
    NOT_INITIALIZED: curandGenerateUniformDouble(*mut f64, usize);
    NOT_INITIALIZED: curandGenerateNormal(*mut f32, usize, f32, f32);
    NOT_INITIALIZED: curandGenerateNormalDouble(*mut f64, usize, f64, f64);
}
