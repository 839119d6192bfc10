// Attention over a shared prefix and a sequence's own keys, a tile of scores at a time.
//
// `blockIdx.y` is the key head. The query heads that share it are lines of one list, row after row. A block keeps TILE
// lines (or keys) and streams tiles of the other side past them, with LANES threads to a line. Where that gives too
// few blocks, `gridDim.z` of them share the stream and `merge` joins their results.

constexpr u32 TILE = 32, LANES = THREADS / TILE, PER_LANE = TILE / LANES;
// A lane's share of a head, in fours, so heads have at most 128 values.
constexpr u32 QUADS = 4;

struct Range { u32 start, end; };
enum Part : u32 { PREFIX, OWN };
// The keys that one query row sees, by `Part`. A row that pads a batch sees none.
struct Span { Range parts[2]; };

// Shared memory: `count` tiles of vectors, and then one of weights. Each pitch is odd, to spread the banks.
struct Tiles {
    u32 quads, count, line, lane;

    DEVICE Tiles(u32 dim, u32 count) : quads(dim / 4), count(count), line(threadIdx.x / LANES), lane(threadIdx.x % LANES) {}
    DEVICE float4* vector(u32 tile, u32 index) const { return shared_tiles + (tile * TILE + index) * (quads + 1); }
    DEVICE float* weights() const { return (float*)vector(count, 0) + line * (TILE + 1); }
    // Which line of the streamed tile this thread's `j`th score is for.
    DEVICE u32 other(u32 j) const { return lane + j * LANES; }

    // This thread's line takes vector number `index` of `from`, or zeros.
    DEVICE void load(u32 tile, const float* from, size_t index, bool exists) const {
        for (u32 c = lane; c < quads; c += LANES) {
            vector(tile, line)[c] = exists ? ((const float4*)from)[index * quads + c] : float4{0, 0, 0, 0};
        }
    }

    // The products of this line of `kept` with its share of the streamed tile, which is tile 0.
    DEVICE void dots(u32 kept, float (&out)[PER_LANE]) const {
        UNROLL for (u32 j = 0; j < PER_LANE; j++) out[j] = 0;
        for (u32 c = 0; c < quads; c++) {
            float4 a = vector(kept, line)[c];
            UNROLL for (u32 j = 0; j < PER_LANE; j++) out[j] = add_dot(a, vector(0, other(j))[c], out[j]);
        }
    }

    // Adds the streamed vectors, each times this line's weight for it. Returns the weights' sum.
    DEVICE float accumulate(float4 (&sum)[QUADS]) const {
        float total = 0;
        for (u32 k = 0; k < TILE; k++) {
            float weight = weights()[k];
            total += weight;
            UNROLL for (u32 j = 0; j < QUADS; j++) {
                if (lane + j * LANES >= quads) continue;
                float4 v = vector(0, k)[lane + j * LANES], s = sum[j];
                sum[j] = {fmaf(weight, v.x, s.x), fmaf(weight, v.y, s.y), fmaf(weight, v.z, s.z), fmaf(weight, v.w, s.w)};
            }
        }
        return total;
    }

    DEVICE void save(const float4 (&sum)[QUADS], float* to, size_t index) const {
        UNROLL for (u32 j = 0; j < QUADS; j++) {
            if (lane + j * LANES < quads) ((float4*)to)[index * quads + lane + j * LANES] = sum[j];
        }
    }
};

DEVICE void multiply(float4 (&sum)[QUADS], float by) {
    UNROLL for (u32 j = 0; j < QUADS; j++) sum[j] = {sum[j].x * by, sum[j].y * by, sum[j].z * by, sum[j].w * by};
}

// Where a line's vector is among all queries, and where a key's is among all keys.
DEVICE size_t query_slot(u32 line, u32 group) { return ((size_t)(line / group) * gridDim.y + blockIdx.y) * group + line % group; }
DEVICE size_t key_slot(u32 key) { return (size_t)key * gridDim.y + blockIdx.y; }

// Calls `visit(part, key, exists, seen)` in step for each tile of keys that one of `lines` sees. `key` is the one for
// this thread to load, and its own line sees the tile's first `seen`. Rows whose keys start together share the tiles.
template <class Visit> DEVICE void each_key_tile(const Span* spans, Range lines, u32 group, Visit visit) {
    u32 offset = threadIdx.x / LANES, line = lines.start + offset, last = (lines.end - 1) / group, turn = 0;
    for (u32 part = PREFIX; part <= OWN; part++) {
        for (u32 row = lines.start / group; row <= last;) {
            Range keys = spans[row].parts[part];
            u32 first = row;
            while (++row <= last && spans[row].parts[part].start == keys.start) keys.end = max(keys.end, spans[row].parts[part].end);
            bool takes_part = line < lines.end && line / group >= first && line / group < row;
            u32 end = takes_part ? spans[line / group].parts[part].end : 0;
            for (u32 key = keys.start; key < keys.end; key += TILE) {
                if (turn++ % gridDim.z == blockIdx.z) visit(part, key + offset, key + offset < keys.end, end > key ? end - key : 0);
            }
        }
    }
}

// `per_block` is at most TILE. Outputs and logsumexps are written for each `blockIdx.z`.
KERNEL attention(const float* queries, const float* prefix_keys, const float* prefix_values, const float* own_keys,
                 const float* own_values, const Span* spans, u32 line_count, u32 group, u32 dim, float scale, u32 per_block,
                 float* outputs, float* logsumexp) {
    Tiles tiles(dim, 2);
    Range lines = {blockIdx.x * per_block, min(line_count, (blockIdx.x + 1) * per_block)};
    bool is_mine = lines.start + tiles.line < lines.end;
    size_t slot = query_slot(lines.start + tiles.line, group);
    float top = -INFINITY, total = 0, *weights = tiles.weights();
    float4 sum[QUADS] = {};
    tiles.load(1, queries, slot, is_mine);
    each_key_tile(spans, lines, group, [&](u32 part, u32 key, bool exists, u32 seen) {
        float scores[PER_LANE] = {}, new_top = top;
        __syncthreads();
        tiles.load(0, part == OWN ? own_keys : prefix_keys, key_slot(key), exists);
        __syncthreads();
        if (seen) {
            tiles.dots(1, scores);
            UNROLL for (u32 j = 0; j < PER_LANE; j++) {
                weights[tiles.other(j)] = scores[j] = tiles.other(j) < seen ? scores[j] * scale : -INFINITY;
            }
        }
        __syncthreads();
        tiles.load(0, part == OWN ? own_values : prefix_values, key_slot(key), exists);
        if (seen) for (u32 k = 0; k < TILE; k++) new_top = fmaxf(new_top, weights[k]);
        __syncthreads();
        if (seen) {
            UNROLL for (u32 j = 0; j < PER_LANE; j++) weights[tiles.other(j)] = expf(scores[j] - new_top);
        }
        __syncthreads();
        if (seen) {
            float shrink = expf(top - new_top);
            multiply(sum, shrink);
            total = total * shrink + tiles.accumulate(sum);
            top = new_top;
        }
    });
    if (!is_mine) return;
    slot += (size_t)blockIdx.z * line_count * gridDim.y;
    multiply(sum, total == 0 ? 0 : 1 / total);
    tiles.save(sum, outputs, slot);
    if (tiles.lane == 0) logsumexp[slot] = top + logf(total);
}

// Joins `splits` partial results: by their softmax mass if they have logsumexps, and otherwise as a plain sum.
KERNEL merge(const float* parts, const float* part_logsumexp, u32 splits, u32 dim, float* whole, float* logsumexp, u32 count) {
    u32 i = element();
    if (i >= count) return;
    float sum = 0;
    if (!part_logsumexp) {
        for (u32 split = 0; split < splits; split++) sum += parts[(size_t)split * count + i];
        whole[i] = sum;
        return;
    }
    u32 slot = i / dim, slots = count / dim;
    float top = -3e38f, total = 0;
    for (u32 split = 0; split < splits; split++) top = fmaxf(top, part_logsumexp[split * slots + slot]);
    for (u32 split = 0; split < splits; split++) {
        float weight = expf(part_logsumexp[split * slots + slot] - top);
        total += weight;
        sum += weight * parts[(size_t)split * count + i];
    }
    whole[i] = total == 0 ? 0 : sum / total;
    if (i % dim == 0) logsumexp[slot] = top + logf(total);
}

// The queries' gradient. Also writes `means`: each line's weighted mean of its weights' gradients.
KERNEL attention_backward_queries(const float* queries, const float* prefix_keys, const float* prefix_values,
                                  const float* own_keys, const float* own_values, const Span* spans, u32 line_count,
                                  u32 group, u32 dim, float scale, const float* outputs, const float* logsumexp, const float* dy,
                                  float* d_queries, float* means) {
    Tiles tiles(dim, 3);
    Range lines = {blockIdx.x * TILE, min(line_count, (blockIdx.x + 1) * TILE)};
    bool is_mine = lines.start + tiles.line < lines.end;
    size_t slot = query_slot(lines.start + tiles.line, group);
    float line_logsumexp = is_mine ? logsumexp[slot] : 0, mean = 0;
    if (is_mine) for (u32 c = 0; c < dim; c++) mean = fmaf(dy[slot * dim + c], outputs[slot * dim + c], mean);
    float4 sum[QUADS] = {};
    tiles.load(1, queries, slot, is_mine);
    tiles.load(2, dy, slot, is_mine);
    each_key_tile(spans, lines, group, [&](u32 part, u32 key, bool exists, u32 seen) {
        float scores[PER_LANE] = {}, d_weights[PER_LANE] = {};
        __syncthreads();
        tiles.load(0, part == OWN ? own_values : prefix_values, key_slot(key), exists);
        __syncthreads();
        if (seen) tiles.dots(2, d_weights);
        __syncthreads();
        tiles.load(0, part == OWN ? own_keys : prefix_keys, key_slot(key), exists);
        __syncthreads();
        if (seen) {
            tiles.dots(1, scores);
            UNROLL for (u32 j = 0; j < PER_LANE; j++) {
                float weight = tiles.other(j) < seen ? expf(scores[j] * scale - line_logsumexp) : 0;
                tiles.weights()[tiles.other(j)] = weight * (d_weights[j] - mean) * scale;
            }
        }
        __syncthreads();
        if (seen) tiles.accumulate(sum);
    });
    if (!is_mine) return;
    tiles.save(sum, d_queries, slot);
    if (tiles.lane == 0) means[slot] = mean;
}

// The gradients of one part's keys and values, for each `blockIdx.z`.
KERNEL attention_backward_keys(const float* queries, const float* keys, const float* values, u32 key_count, u32 part,
                               const Span* spans, u32 line_count, u32 group, u32 dim, float scale, const float* logsumexp,
                               const float* dy, const float* means, float* d_keys, float* d_values) {
    Tiles tiles(dim, 3);
    u32 first_key = blockIdx.x * TILE, key = first_key + tiles.line;
    Range lines = {line_count, 0};
    for (u32 row = threadIdx.x; row < line_count / group; row += THREADS) {
        Range seen = spans[row].parts[part];
        if (max(seen.start, first_key) < min(seen.end, first_key + TILE)) lines = {min(lines.start, row * group), (row + 1) * group};
    }
    lines.start = block_min(lines.start);
    lines.end = block_max(lines.end);

    float4 d_key[QUADS] = {}, d_value[QUADS] = {};
    tiles.load(1, keys, key_slot(key), key < key_count);
    tiles.load(2, values, key_slot(key), key < key_count);
    for (u32 first = lines.start + blockIdx.z * TILE; first < lines.end; first += gridDim.z * TILE) {
        auto stream = [&](const float* from) {
            tiles.load(0, from, query_slot(first + tiles.line, group), first + tiles.line < lines.end);
        };
        float weights[PER_LANE], d_weights[PER_LANE];
        __syncthreads();
        stream(queries);
        __syncthreads();
        tiles.dots(1, weights);
        UNROLL for (u32 j = 0; j < PER_LANE; j++) {
            u32 line = first + tiles.other(j);
            Range seen = line < lines.end ? spans[line / group].parts[part] : Range{0, 0};
            weights[j] = key >= seen.start && key < seen.end ? expf(weights[j] * scale - logsumexp[query_slot(line, group)]) : 0;
            tiles.weights()[tiles.other(j)] = weights[j];
        }
        __syncthreads();
        stream(dy);
        __syncthreads();
        tiles.dots(2, d_weights);
        tiles.accumulate(d_value);
        __syncthreads();
        stream(queries);
        UNROLL for (u32 j = 0; j < PER_LANE; j++) {
            u32 line = min(first + tiles.other(j), lines.end - 1);
            tiles.weights()[tiles.other(j)] = weights[j] * (d_weights[j] - means[query_slot(line, group)]) * scale;
        }
        __syncthreads();
        tiles.accumulate(d_key);
    }
    if (key >= key_count) return;
    size_t slot = key_slot(blockIdx.z * key_count + key);
    tiles.save(d_key, d_keys, slot);
    tiles.save(d_value, d_values, slot);
}

// Puts each new row into the cache, as the last key that its query sees.
KERNEL store(const float* rows, const Span* spans, u32 width, float* cache, u32 count) {
    u32 i = element();
    if (i >= count) return;
    u32 end = spans[i / width].parts[OWN].end;
    if (end > 0) cache[(size_t)(end - 1) * width + i % width] = rows[i];
}
