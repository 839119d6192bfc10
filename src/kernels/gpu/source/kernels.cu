// Every CUDA kernel. Blocks have THREADS threads and no kernel uses atomics or warp operations, so sums have
// one order, and `emulator.cpp` can run this same source on the host. Multiply-adds fuse only where `fmaf` says so.

#include <math.h>
#include <stddef.h>

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 THREADS = 256;

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
extern __shared__ float4 shared_tiles[];
DEVICE u16 to_half(float value) { return __half_as_ushort(__float2half_rn(value)); }
DEVICE float from_half(u16 bits) { return __half2float(__ushort_as_half(bits)); }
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

#include "attention.cuh"
#include "optimizer.cuh"
#include "rows.cuh"
#include "vocabulary.cuh"
#include "weights.cuh"
// It uses those before it.
#include "adapters.cuh"
