// Runs the CUDA kernels on the host, for tests. A block's threads are fibers that change over at each barrier.

// The fortified longjmp refuses to change stacks.
#undef _FORTIFY_SOURCE

#include <algorithm>
#include <csetjmp>
#include <cstring>
#include <functional>
#include <map>
#include <string>
#include <type_traits>
#include <ucontext.h>
#include <utility>
#include <vector>

using std::max;
using std::min;

struct alignas(16) float4 { float x, y, z, w; };
static struct { unsigned x, y, z; } threadIdx, blockIdx, gridDim;
static float4* shared_tiles;
static unsigned short (*to_half)(float);
static float (*from_half)(unsigned short);

template <class To, class From> To bits_as(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}
static unsigned __float_as_uint(float value) { return bits_as<unsigned>(value); }
static float __uint_as_float(unsigned bits) { return bits_as<float>(bits); }
static void __syncthreads();

#define __shared__ static
#define KERNEL static void
#define DEVICE inline
#define UNROLL
#include "kernels.cu"

// `setcontext` makes a system call, so it only starts a fiber. After that, fibers change over by `_longjmp`.
static struct Fiber {
    jmp_buf place;
    bool started, finished;
    char stack[1 << 15];
} fibers[THREADS];
static jmp_buf scheduler;
static std::function<void()> body;

__attribute__((noinline)) static void __syncthreads() {
    if (!_setjmp(fibers[threadIdx.x].place)) _longjmp(scheduler, 1);
}

static void run_bodies() {
    for (;;) {
        body();
        fibers[threadIdx.x].finished = true;
        __syncthreads();
    }
}

// Runs the current thread to its next barrier, or to the kernel's end.
__attribute__((noinline)) static void advance() {
    if (_setjmp(scheduler)) return;
    Fiber& fiber = fibers[threadIdx.x];
    fiber.finished = false;
    if (std::exchange(fiber.started, true)) _longjmp(fiber.place, 1);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
    makecontext(&context, run_bodies, 0);
    setcontext(&context);
}

// Between two barriers, threads run one after the other. A missing barrier makes the result depend on `reversed`.
// Returns whether every thread reached every barrier.
static bool run_block(bool reversed) {
    u32 finished = 0;
    while (finished == 0) {
        for (u32 turn = 0; turn < THREADS; turn++) {
            threadIdx.x = reversed ? THREADS - 1 - turn : turn;
            advance();
            finished += fibers[threadIdx.x].finished;
        }
    }
    if (finished < THREADS) for (Fiber& fiber : fibers) fiber.started = false;
    return finished == THREADS;
}

struct Kernel {
    // A letter for each parameter: pointer, float or u32.
    std::string signature;
    std::function<void(const u64*)> call;
    bool has_barriers;
};

template <class... Parameters, size_t... index>
void call(void (*kernel)(Parameters...), const u64* words, std::index_sequence<index...>) {
    kernel(bits_as<Parameters>(words[index])...);
}

template <class... Parameters> Kernel describe(void (*kernel)(Parameters...), bool has_barriers) {
    std::string signature = {(std::is_pointer_v<Parameters> ? 'p' : std::is_same_v<Parameters, float> ? 'f' : std::is_same_v<Parameters, u32> ? 'u' : '?')...};
    return {signature, [=](const u64* words) { call(kernel, words, std::index_sequence_for<Parameters...>()); }, has_barriers};
}

#define ALONE(name) {#name, describe(name, false)}
#define TOGETHER(name) {#name, describe(name, true)}
static const std::map<std::string, Kernel> kernels = {
    ALONE(convert), ALONE(dequantize), ALONE(add), ALONE(rope), ALONE(glu), ALONE(glu_backward), ALONE(dropout_mask),
    ALONE(scale), ALONE(columns),
    ALONE(adamw), ALONE(logits_backward), ALONE(merge), ALONE(store), TOGETHER(rms_norm), TOGETHER(rms_norm_backward),
    TOGETHER(sum_of_squares), TOGETHER(adamw_8bit), TOGETHER(token_stats), TOGETHER(sample), TOGETHER(attention),
    TOGETHER(attention_backward_queries), TOGETHER(attention_backward_keys), TOGETHER(to_ranks), TOGETHER(add_terms),
};

// Returns what went wrong, or null. Only one thread may call it at a time.
extern "C" const char* launch(const char* name, const char* signature, const u64* words, const u32* blocks, u32 shared_bytes,
                              bool reversed, u16 (*narrow)(float), float (*widen)(u16)) {
    auto found = kernels.find(name);
    if (found == kernels.end()) return "there is no such kernel";
    const Kernel& kernel = found->second;
    if (kernel.signature != signature) return "the arguments do not match the parameters";
    if (!blocks[0] || !blocks[1] || !blocks[2] || max(blocks[1], blocks[2]) > 65535) return "the grid is out of range";
    to_half = narrow, from_half = widen, gridDim = {blocks[0], blocks[1], blocks[2]};
    body = [&] { kernel.call(words); };
    // Shared memory starts as NaN, and is followed by as much again that must stay so.
    std::vector<float4> shared(2 * (shared_bytes / sizeof(float4) + 1));
    shared_tiles = shared.data();
    for (u32 block = 0; block < blocks[0] * blocks[1] * blocks[2]; block++) {
        blockIdx = {block % blocks[0], block / blocks[0] % blocks[1], block / blocks[0] / blocks[1]};
        u8 *start = (u8*)shared.data(), *end = (u8*)(shared.data() + shared.size());
        std::fill(start, end, 0xff);
        if (!kernel.has_barriers) {
            for (threadIdx.x = 0; threadIdx.x < THREADS; threadIdx.x++) body();
        } else if (!run_block(reversed)) {
            return "some threads missed a barrier";
        }
        if (std::any_of(start + shared_bytes, end, [](u8 byte) { return byte != 0xff; })) return "shared memory overflowed";
    }
    return nullptr;
}
