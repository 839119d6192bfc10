// The decoder's operations on single values and rows.

// `x` repeats after `period` values.
KERNEL add(float* onto, const float* x, u32 period, u32 count) {
    u32 i = element();
    if (i < count) onto[i] += x[i % period];
}

KERNEL scale(float* x, float factor, u32 count) {
    u32 i = element();
    if (i < count) x[i] *= factor;
}

// Copies `width` columns from `start` on.
KERNEL columns(const float* from, u32 from_width, u32 start, float* to, u32 width, u32 count) {
    u32 i = element();
    if (i < count) to[i] = from[(size_t)(i / width) * from_width + start + i % width];
}

// Each row of `to` is the sum of some of `from`: those that `sources` lists between the row's start and the next one's.
KERNEL sum_rows(const float* from, const u32* starts, const u32* sources, u32 width, float* to, u32 count) {
    u32 i = element();
    if (i >= count) return;
    float sum = 0;
    for (u32 at = starts[i / width]; at < starts[i / width + 1]; at++) sum += from[(size_t)sources[at] * width + i % width];
    to[i] = sum;
}

DEVICE float inverse_rms(const float* x, u32 width, float epsilon) {
    float squares = 0;
    for (u32 i = threadIdx.x; i < width; i += THREADS) squares += x[i] * x[i];
    return 1 / sqrtf(block_sum(squares) / width + epsilon);
}

// A block for each row, here and in the backward pass.
KERNEL rms_norm(const float* x, const float* weight, float offset, u32 width, float epsilon, float* y) {
    size_t start = (size_t)blockIdx.x * width;
    float factor = inverse_rms(x + start, width, epsilon);
    for (u32 i = threadIdx.x; i < width; i += THREADS) y[start + i] = x[start + i] * factor * (offset + weight[i]);
}

KERNEL rms_norm_backward(const float* x, const float* weight, float offset, u32 width, float epsilon, float* dy) {
    x += (size_t)blockIdx.x * width;
    dy += (size_t)blockIdx.x * width;
    float factor = inverse_rms(x, width, epsilon), along = 0;
    for (u32 i = threadIdx.x; i < width; i += THREADS) along += dy[i] * (offset + weight[i]) * x[i] * factor;
    along = block_sum(along) / width;
    for (u32 i = threadIdx.x; i < width; i += THREADS) dy[i] = (dy[i] * (offset + weight[i]) - x[i] * factor * along) * factor;
}

KERNEL rotation(const u32* positions, const float* frequencies, u32 pairs, float scale, float* cosines, float* sines, u32 count) {
    u32 i = element();
    if (i >= count) return;
    float angle = positions[i / pairs] * frequencies[i % pairs];
    cosines[i] = cosf(angle) * scale;
    sines[i] = sinf(angle) * scale;
}

DEVICE void rotate(float& a, float& b, float cosine, float sine) {
    float first = a * cosine - b * sine;
    b = b * cosine + a * sine;
    a = first;
}

// A thread for each pair of values that rotate together.
KERNEL rope(float* x, const float* cosines, const float* sines, u32 pairs, u32 dim, u32 heads, float direction, u32 count) {
    u32 i = element();
    if (i >= count) return;
    u32 head = i / pairs, angle = head / heads * pairs + i % pairs;
    float* pair = x + (size_t)head * dim + i % pairs;
    rotate(pair[0], pair[pairs], cosines[angle], direction * sines[angle]);
}

DEVICE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

enum Gate : u32 { SILU, GELU, SIGMOID };
struct Activated { float value, derivative; };

DEVICE Activated activate(u32 kind, float x) {
    float linear = kind == GELU ? 1.595769f : 1, cubic = kind == GELU ? 0.071354814f * x * x : 0;
    float opening = sigmoid(x * (linear + cubic)), derivative = opening * (1 - opening) * (linear + 3 * cubic);
    return kind == SIGMOID ? Activated{opening, derivative} : Activated{x * opening, opening + x * derivative};
}

KERNEL glu(u32 kind, const float* gate, const float* up, float* y, u32 count) {
    u32 i = element();
    if (i < count) y[i] = activate(kind, gate[i]).value * up[i];
}

// Overwrites `gate` and `up` with their gradients.
KERNEL glu_backward(u32 kind, float* gate, float* up, const float* dy, u32 count) {
    u32 i = element();
    if (i >= count) return;
    Activated activated = activate(kind, gate[i]);
    gate[i] = dy[i] * up[i] * activated.derivative;
    up[i] = dy[i] * activated.value;
}

// `Seed::at`
DEVICE u64 seed_at(u64 seed, u64 index) {
    u64 bits = seed + (index + 1) * 0x9e3779b97f4a7c15ull;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
    return bits ^ bits >> 31;
}

KERNEL dropout_mask(const u64* seeds, u32 width, u32 threshold, float kept, float* mask, u32 count) {
    u32 i = element();
    if (i >= count) return;
    u32 col = i % width, draw = seed_at(seeds[i / width], col / 2) >> col % 2 * 32;
    mask[i] = draw < threshold ? 0 : kept;
}
