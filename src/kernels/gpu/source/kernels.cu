// Every CUDA kernel. Blocks have THREADS threads and no kernel uses atomics, so sums have one order. The emulator
// runs this same source on the host. Multiply-adds fuse only where `fmaf` says so.

#include <math.h>
#include <stddef.h>

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 THREADS = 256;
// Numbered as `Precision` is in Rust.
enum Kind : u32 { F32, BF16, F16 };

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
// For a kernel that needs so many registers that a multiprocessor holds only one block of it.
#define WIDE_KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 1)
#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define GRID_CONSTANT const __grid_constant__
extern __shared__ float4 shared_tiles[];
DEVICE u16 to_half(float value) { return __half_as_ushort(__float2half_rn(value)); }
DEVICE float from_half(u16 bits) { return __half2float(__ushort_as_half(bits)); }
DEVICE float fast_exp(float x) { return __expf(x); }
// A load that the compiler does not lift out of its loop.
DEVICE uint4 reread(const uint4* from) {
    uint4 to;
    asm volatile("ld.global.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w) : "l"(__cvta_generic_to_global(from)));
    return to;
}
#endif

// A T4 has no bf16, so its kernels for that are empty.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#define is_compiled(kind) (kind == F16)
#else
#define is_compiled(kind) true
#endif

// For kernels with a thread for each value.
DEVICE u32 element() { return blockIdx.x * THREADS + threadIdx.x; }

DEVICE float add_dot(float4 a, float4 b, float sum) { return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum)))); }

// Joins one value from each thread, and gives every thread the result.
template <class T, class Join> DEVICE T across_block(T value, Join join) {
    constexpr u32 SIDE = 16;
    __shared__ T values[THREADS], columns[SIDE];
    values[threadIdx.x] = value;
    __syncthreads();
    if (threadIdx.x < SIDE) {
        for (u32 i = threadIdx.x + SIDE; i < THREADS; i += SIDE) value = join(value, values[i]);
        columns[threadIdx.x] = value;
    }
    __syncthreads();
    value = columns[0];
    for (u32 i = 1; i < SIDE; i++) value = join(value, columns[i]);
    return value;
}

template <class T> DEVICE T block_sum(T value) { return across_block(value, [](T a, T b) { return a + b; }); }
template <class T> DEVICE T block_max(T value) { return across_block(value, [](T a, T b) { return a > b ? a : b; }); }
template <class T> DEVICE T block_min(T value) { return across_block(value, [](T a, T b) { return a < b ? a : b; }); }

// Each uses some of those before it.
#include "weights.cuh"
#include "warp.cuh"
#include "rows.cuh"
#include "optimizer.cuh"
#include "vocabulary.cuh"
#include "split_sampling.cuh"
#include "attention.cuh"
#include "flash_attention.cuh"
#include "adapters.cuh"
#include "fused_linear.cuh"
#include "causal_conv.cuh"
#include "delta_rule.cuh"
