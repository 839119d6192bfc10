// An adapter's two products, for which cuBLAS has no good kernel. They also do what lies on either side of the base
// product.

// A block's share: so many rows, and so many ranks at a time.
constexpr u32 ADAPTER_ROWS = 32, RANKS = 16;
// The inputs that `to_ranks` takes at a time, and the columns in a block of `add_terms`.
constexpr u32 CHUNK = 128, COLUMNS = 64;

// `parts[blockIdx.z] = x · aᵀ` over every `gridDim.z`th chunk. With `rounded`, it also writes `x` there.
KERNEL to_ranks(const float* x, const float* a, u32 rows, u32 depth, u32 rank, float* parts, void* rounded, u32 kind) {
    __shared__ float4 xs[ADAPTER_ROWS][CHUNK / 4 + 1], as[RANKS][CHUNK / 4 + 1];
    constexpr u32 APART = THREADS / CHUNK, HALF = RANKS / 2;
    u32 first_row = blockIdx.x * ADAPTER_ROWS, first_rank = blockIdx.y * RANKS;
    u32 row = threadIdx.x / HALF, lane = threadIdx.x % HALF, top = threadIdx.x / CHUNK, within = threadIdx.x % CHUNK;
    float sums[2] = {};
    for (u32 start = blockIdx.z * CHUNK; start < depth; start += gridDim.z * CHUNK) {
        auto place = [&](u32 first, u32 j) { return (size_t)(first + top + j * APART) * depth + start + within; };
        auto exists = [&](u32 first, u32 j, u32 end) { return first + top + j * APART < end && start + within < depth; };
        // All loads go out before the first is waited for.
        float x_values[ADAPTER_ROWS / APART], a_values[RANKS / APART];
        UNROLL for (u32 j = 0; j < ADAPTER_ROWS / APART; j++) x_values[j] = exists(first_row, j, rows) ? x[place(first_row, j)] : 0;
        UNROLL for (u32 j = 0; j < RANKS / APART; j++) a_values[j] = exists(first_rank, j, rank) ? a[place(first_rank, j)] : 0;
        __syncthreads();
        UNROLL for (u32 j = 0; j < ADAPTER_ROWS / APART; j++) {
            ((float*)xs[top + j * APART])[within] = x_values[j];
            if (rounded && blockIdx.y == 0 && exists(first_row, j, rows)) write_as(rounded, kind, place(first_row, j), x_values[j]);
        }
        UNROLL for (u32 j = 0; j < RANKS / APART; j++) ((float*)as[top + j * APART])[within] = a_values[j];
        __syncthreads();
        UNROLL for (u32 c = 0; c < CHUNK / 4; c++) {
            UNROLL for (u32 j = 0; j < 2; j++) sums[j] = add_dot(xs[row][c], as[lane + j * HALF][c], sums[j]);
        }
    }
    UNROLL for (u32 j = 0; j < 2; j++) {
        u32 at = first_rank + lane + j * HALF;
        if (first_row + row < rows && at < rank) parts[((size_t)blockIdx.z * rows + first_row + row) * rank + at] = sums[j];
    }
}

// `y += bias + scale · Σ parts · bᵀ + residual`. Without an adapter `rank` is 0, and the other two may be null.
KERNEL add_terms(float* y, u32 rows, u32 cols, const float* bias, const float* residual, const float* parts, u32 splits,
             const float* b, u32 rank, float scale) {
    __shared__ float4 lows[ADAPTER_ROWS][RANKS / 4], bs[COLUMNS][RANKS / 4 + 1];
    constexpr u32 APART = THREADS / COLUMNS, EACH = ADAPTER_ROWS / APART, LINES = THREADS / RANKS;
    u32 first_row = blockIdx.x * ADAPTER_ROWS, first_col = blockIdx.y * COLUMNS;
    u32 top = threadIdx.x / COLUMNS, col = first_col + threadIdx.x % COLUMNS;
    auto place = [&](u32 j) { return (size_t)(first_row + top + j * APART) * cols + col; };
    auto exists = [&](u32 j) { return first_row + top + j * APART < rows && col < cols; };
    float sums[EACH], later[EACH], offset = bias && col < cols ? bias[col] : 0;
    UNROLL for (u32 j = 0; j < EACH; j++) {
        sums[j] = exists(j) ? y[place(j)] : 0;
        later[j] = residual && exists(j) ? residual[place(j)] : 0;
    }
    for (u32 first_rank = 0; first_rank < rank; first_rank += RANKS) {
        u32 line = threadIdx.x / RANKS, within = threadIdx.x % RANKS, at = first_rank + within;
        float b_values[COLUMNS / LINES], low[ADAPTER_ROWS / LINES] = {};
        UNROLL for (u32 j = 0; j < COLUMNS / LINES; j++) {
            u32 of = first_col + line + j * LINES;
            b_values[j] = of < cols && at < rank ? b[(size_t)of * rank + at] : 0;
        }
        _Pragma("unroll 8") for (u32 split = 0; split < splits; split++) {
            UNROLL for (u32 j = 0; j < ADAPTER_ROWS / LINES; j++) {
                u32 row = first_row + line + j * LINES;
                low[j] += row < rows && at < rank ? parts[((size_t)split * rows + row) * rank + at] : 0;
            }
        }
        __syncthreads();
        UNROLL for (u32 j = 0; j < COLUMNS / LINES; j++) ((float*)bs[line + j * LINES])[within] = b_values[j];
        UNROLL for (u32 j = 0; j < ADAPTER_ROWS / LINES; j++) ((float*)lows[line + j * LINES])[within] = low[j] * scale;
        __syncthreads();
        UNROLL for (u32 c = 0; c < RANKS / 4; c++) {
            UNROLL for (u32 j = 0; j < EACH; j++) sums[j] = add_dot(lows[top + j * APART][c], bs[col - first_col][c], sums[j]);
        }
    }
    UNROLL for (u32 j = 0; j < EACH; j++) if (exists(j)) y[place(j)] = sums[j] + offset + later[j];
}
