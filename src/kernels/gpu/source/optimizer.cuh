// AdamW, with moments in 32 or 8 bits, and the sum behind the gradient's norm. One launch takes every tensor.

static_assert(BYTE_BLOCK == THREADS, "a block of threads shares one 8-bit scale");

struct Values { const float* values; u32 count; };

// The grid is tensors and their shares. Each block writes one sum.
KERNEL sums_of_squares(const Values* tensors, double* sums) {
    Values x = tensors[blockIdx.x];
    double sum = 0;
    _Pragma("unroll 8") for (size_t i = blockIdx.y * THREADS + threadIdx.x; i < x.count; i += gridDim.y * THREADS) sum += x.values[i] * x.values[i];
    sum = block_sum(sum);
    if (threadIdx.x == 0) sums[blockIdx.x * gridDim.y + blockIdx.y] = sum;
}

// Stores the block's scale, and returns the code nearest to `value`, which is at least `least` if it is positive.
DEVICE u8 encode(float value, const float* book, u32 least, float* scale) {
    float largest = block_max(fabsf(value));
    if (threadIdx.x == 0) *scale = largest;
    value *= 1 / fmaxf(largest, 1.17549435e-38f);
    u32 code = 0;
    for (u32 step = 128; step > 0; step /= 2) {
        if ((book[code + step - 1] + book[code + step]) / 2 < value) code += step;
    }
    return value > 0 && code < least ? least : code;
}

// The moments are floats, or bytes if they have scales.
struct Update {
    float* weight;
    const float* gradient;
    void *first, *second;
    float *first_scales, *second_scales;
    u32 count, first_block;
    float shrink;
};

// `books` holds the signed code book and then the unsigned one. `rest1` and `rest2` are one minus each beta, which the
// host computes before rounding.
KERNEL adamw(const Update* updates, u32 update_count, const float* books, float gradient_scale, float beta1, float rest1,
             float beta2, float rest2, float epsilon, float step_size, float root_correction) {
    u32 index = 0;
    for (u32 step = 1u << 15; step > 0; step /= 2) {
        if (index + step < update_count && updates[index + step].first_block <= blockIdx.x) index += step;
    }
    Update update = updates[index];
    u32 block = blockIdx.x - update.first_block, i = block * THREADS + threadIdx.x;
    bool is_8bit = update.first_scales;
    float first = 0, second = 0;
    if (i < update.count) {
        first = is_8bit ? books[((u8*)update.first)[i]] * update.first_scales[block] : ((float*)update.first)[i];
        second = is_8bit ? books[256 + ((u8*)update.second)[i]] * update.second_scales[block] : ((float*)update.second)[i];
        float gradient = update.gradient[i] * gradient_scale;
        first = first * beta1 + gradient * rest1;
        second = second * beta2 + gradient * gradient * rest2;
        update.weight[i] = update.weight[i] * update.shrink - first / (sqrtf(second) * root_correction + epsilon) * step_size;
        if (!is_8bit) ((float*)update.first)[i] = first, ((float*)update.second)[i] = second;
    }
    if (!is_8bit) return;
    u8 first_code = encode(first, books, 0, update.first_scales + block);
    u8 second_code = encode(second, books + 256, 1, update.second_scales + block);
    if (i < update.count) ((u8*)update.first)[i] = first_code, ((u8*)update.second)[i] = second_code;
}
