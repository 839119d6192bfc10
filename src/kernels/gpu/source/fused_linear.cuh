// Linear layers that share an input of few rows, in two launches. Decoding is bound by launches and by reading the
// weights, so each weight is read once, as it is stored, straight into the tensor cores.

struct Layer {
    const void* weight;
    Codes codes;
    // `a` and `b` are the adapter's, if `rank` is not 0. `lows` is `x · aᵀ`, a part for each stretch of the inputs.
    const float *bias, *a, *b;
    float *lows, *y;
    u32 cols, rank;
    float scale;
};
struct Layers { Layer each[4]; };

constexpr u32 INPUT_STRETCH = 512;

// Computes the input, rounds it, and takes it onto the adapters' ranks. The input is `x`, normalized if there is a
// `norm`, or the gate of `up` if that is there. The grid is rows, stretches and layers.
KERNEL fused_input(const float* x, u32 depth, const float* norm, float offset, float epsilon, const float* up, u32 gate,
                   GRID_CONSTANT Layers layers, u16* rounded, u32 kind) {
    __shared__ float4 inputs[INPUT_STRETCH / 4];
    size_t row = (size_t)blockIdx.x * depth;
    u32 start = blockIdx.y * INPUT_STRETCH, length = min(INPUT_STRETCH, depth - start);
    float factor = norm ? inverse_rms(x + row, depth, epsilon) : 1;
    for (u32 i = threadIdx.x; i < length; i += THREADS) {
        float value = x[row + start + i];
        if (norm) value = value * factor * (offset + norm[start + i]);
        if (up) value = activate(gate, value).value * up[row + start + i];
        ((float*)inputs)[i] = value;
        if (blockIdx.z == 0) rounded[row + start + i] = narrowed(value, kind);
    }
    __syncthreads();
    const Layer& layer = layers.each[blockIdx.z];
    for (u32 rank = warp(); rank < layer.rank; rank += WARPS) {
        const float4* a = (const float4*)(layer.a + (size_t)rank * depth + start);
        float sum = 0;
        UNROLL for (u32 j = 0; j < INPUT_STRETCH / 4; j += WARP) if (j + lane() < length / 4) sum = add_dot(inputs[j + lane()], a[j + lane()], sum);
        sum = warp_sum(sum);
        if (lane() == 0) layer.lows[((size_t)blockIdx.y * gridDim.x + blockIdx.x) * layer.rank + rank] = sum;
    }
}

enum Storage : u32 { HALVES, FLOATS, INT8, NF4 };
// A block's share of the outputs, and the inputs that a warp takes at a time, which are one NF4 block.
constexpr u32 FUSED_ROWS = 32, FUSED_COLS = 16, FUSED_DEPTH = 64;

// The 16 values from number `at` on, which are in the weight's row `col`.
template <u32 KIND, u32 STORAGE> DEVICE void load_sixteen(const Layer& layer, u32 col, size_t at, const float* nf4, uint4 (&out)[2]) {
    if (STORAGE == HALVES) {
        UNROLL for (u32 i = 0; i < 2; i++) out[i] = ((const uint4*)layer.weight)[at / 8 + i];
    } else if (STORAGE == FLOATS) {
        const float4* floats = (const float4*)layer.weight + at / 4;
        UNROLL for (u32 i = 0; i < 2; i++) out[i] = narrowed_eight(floats[2 * i], floats[2 * i + 1], KIND);
    } else if (STORAGE == INT8) {
        float scale = layer.codes.scale(col);
        uint4 bytes = ((const uint4*)layer.weight)[at / 16];
        auto four = [&](u32 word) {
            auto one = [&](u32 shift) { return (signed char)(word >> shift) * scale; };
            return float4{one(0), one(8), one(16), one(24)};
        };
        out[0] = narrowed_eight(four(bytes.x), four(bytes.y), KIND);
        out[1] = narrowed_eight(four(bytes.z), four(bytes.w), KIND);
    } else {
        float scale = layer.codes.scale(at / FUSED_DEPTH);
        uint2 bytes = ((const uint2*)layer.weight)[at / 16];
        auto four = [&](u32 word) {
            auto one = [&](u32 shift) { return nf4[word >> shift & 15] * scale; };
            return float4{one(4), one(0), one(12), one(8)};
        };
        out[0] = narrowed_eight(four(bytes.x), four(bytes.x >> 16), KIND);
        out[1] = narrowed_eight(four(bytes.y), four(bytes.y >> 16), KIND);
    }
}

// `y = x · weightᵀ + scale · lows · bᵀ + bias + residual`. `blockIdx.y` counts the column tiles of all the layers, and
// the block's warps share out the inputs.
template <u32 KIND, u32 STORAGE> DEVICE void fused_product(const u16* x, u32 rows, u32 depth, const Layers& layers, const float* residual) {
    __shared__ float nf4[16], parts[WARPS][FUSED_ROWS][FUSED_COLS + 4], lows[FUSED_ROWS][RANKS + 1];
    u32 index = 0, first_col = blockIdx.y * FUSED_COLS, first_row = blockIdx.x * FUSED_ROWS;
    while (first_col >= layers.each[index].cols) first_col -= (layers.each[index++].cols + FUSED_COLS - 1) / FUSED_COLS * FUSED_COLS;
    const Layer& layer = layers.each[index];
    if (STORAGE == NF4) {
        if (threadIdx.x < 16) nf4[threadIdx.x] = layer.codes.table[2 * threadIdx.x + 1];
        __syncthreads();
    }
    float sums[FUSED_ROWS / 8][4] = {};
    _Pragma("unroll 3") for (u32 k = warp() * FUSED_DEPTH + 16 * in_quad(); k < depth; k += WARPS * FUSED_DEPTH) {
        uint4 weights[2][2];
        UNROLL for (u32 half = 0; half < 2; half++) {
            u32 col = min(first_col + quad() + 8 * half, layer.cols - 1);
            load_sixteen<KIND, STORAGE>(layer, col, (size_t)col * depth + k, nf4, weights[half]);
        }
        UNROLL for (u32 n = 0; n < FUSED_ROWS / 8; n++) {
            const uint4* inputs = (const uint4*)(x + (size_t)min(first_row + 8 * n + quad(), rows - 1) * depth + k);
            UNROLL for (u32 i = 0; i < 2; i++) mma_of_eights(KIND, sums[n], weights[0][i], weights[1][i], inputs[i]);
        }
    }
    UNROLL for (u32 i = 0; i < FUSED_ROWS / 2; i++) parts[warp()][streamed_at(i / 4, i % 2)][quad() + 8 * (i / 2 % 2)] = sums[i / 4][i % 4];
    __syncthreads();

    // From here on, a thread has one column of two rows.
    static_assert(RANKS == FUSED_COLS && 2 * THREADS == FUSED_ROWS * FUSED_COLS, "it also loads one rank of those rows");
    u32 within = threadIdx.x % FUSED_COLS, col = min(first_col + within, layer.cols - 1);
    auto row = [&](u32 j) { return threadIdx.x / FUSED_COLS + j * (FUSED_ROWS / 2); };
    float outputs[2] = {};
    UNROLL for (u32 i = 0; i < 2 * WARPS; i++) outputs[i % 2] += parts[i / 2][row(i % 2)][within];
    for (u32 first_rank = 0; first_rank < layer.rank; first_rank += RANKS) {
        u32 rank = min(first_rank + within, layer.rank - 1);
        float low[2] = {};
        _Pragma("unroll 6") for (u32 stretch = 0; stretch * INPUT_STRETCH < depth; stretch++) {
            UNROLL for (u32 j = 0; j < 2; j++) low[j] += layer.lows[((size_t)stretch * rows + min(first_row + row(j), rows - 1)) * layer.rank + rank];
        }
        __syncthreads();
        UNROLL for (u32 j = 0; j < 2; j++) lows[row(j)][within] = low[j] * layer.scale;
        __syncthreads();
        UNROLL for (u32 i = 0; i < RANKS; i++) {
            float b = first_rank + i < layer.rank ? layer.b[(size_t)col * layer.rank + first_rank + i] : 0;
            UNROLL for (u32 j = 0; j < 2; j++) outputs[j] = fmaf(lows[row(j)][i], b, outputs[j]);
        }
    }
    UNROLL for (u32 j = 0; j < 2; j++) {
        if (first_row + row(j) >= rows || first_col + within >= layer.cols) continue;
        size_t at = (size_t)(first_row + row(j)) * layer.cols + col;
        layer.y[at] = outputs[j] + (layer.bias ? layer.bias[col] : 0) + (residual ? residual[at] : 0);
    }
}

#define FUSED_PRODUCT(name, KIND, stored, STORAGE)                                                                               \
    KERNEL fused_product_##name##_##stored(const u16* x, u32 rows, u32 depth, GRID_CONSTANT Layers layers, const float* residual) { \
        if constexpr (is_compiled(KIND)) fused_product<KIND, STORAGE>(x, rows, depth, layers, residual);                         \
    }

#define EACH_STORAGE(DO, name, KIND) DO(name, KIND, halves, HALVES) DO(name, KIND, floats, FLOATS) DO(name, KIND, int8, INT8) DO(name, KIND, nf4, NF4)
EACH_STORAGE(FUSED_PRODUCT, bf16, BF16)
EACH_STORAGE(FUSED_PRODUCT, f16, F16)
