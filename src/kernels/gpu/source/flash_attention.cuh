// FlashAttention on the tensor cores, over 16-bit keys and values. It takes the arguments of `attention.cuh`'s kernels,
// except that the backward pass gets its queries and `dy` in 16 bits too.
//
// A warp keeps a tile of lines (or keys) in registers, and streams tiles of the other side past them. The warps of a
// block are neighbours, so they find each other's reads in the L1 cache. A head is CHUNKS stretches of 32 values.

// A lane's share of a tile of scores: `[n][2 * half + e]` is of the kept vector `quad() + 8 * half` and the streamed
// vector `streamed_at(n, e)`.
typedef float Scores[2][4];
DEVICE u32 streamed_at(u32 n, u32 e) { return 8 * n + 2 * in_quad() + e; }

// A lane's share of its two kept vectors. Without HELD they stay in memory, for lack of registers.
template <u32 CHUNKS, bool HELD> struct Kept {
    uint4 held[2][CHUNKS];
    const uint4* from[2];

    DEVICE void load(u32 half, const u16* vector) {
        from[half] = (const uint4*)vector + in_quad();
        if (HELD) UNROLL for (u32 c = 0; c < CHUNKS; c++) held[half][c] = from[half][4 * c];
    }

    // With each streamed vector. `streamed(i)` is the address of number `i`.
    template <class Streamed> DEVICE void dots(u32 kind, Streamed streamed, Scores& scores) const {
        const uint4* columns[2] = {(const uint4*)streamed(quad()) + in_quad(), (const uint4*)streamed(quad() + 8) + in_quad()};
        auto add = [&](u32 c, uint4 upper, uint4 lower) {
            UNROLL for (u32 n = 0; n < 2; n++) mma_of_eights(kind, scores[n], upper, lower, columns[n][4 * c]);
        };
        if (HELD) UNROLL for (u32 c = 0; c < CHUNKS; c++) add(c, held[0][c], held[1][c]);
        else _Pragma("unroll 2") for (u32 c = 0; c < CHUNKS; c++) add(c, reread(from[0] + 4 * c), reread(from[1] + 4 * c));
    }
};

// For each kept vector, a weighted sum of streamed ones.
template <u32 CHUNKS> struct Sums {
    // `[c][j][2 * half + e]` is value number `32 * c + 8 * in_quad() + 4 * e + j`.
    float values[CHUNKS][4][4] = {};

    template <class Streamed> DEVICE void add(u32 kind, const Scores& weights, Streamed streamed) {
        uint4 left = narrowed_eight({weights[0][0], weights[0][1], weights[0][2], weights[0][3]},
                                    {weights[1][0], weights[1][1], weights[1][2], weights[1][3]}, kind);
        const uint2* from[4];
        UNROLL for (u32 i = 0; i < 4; i++) from[i] = (const uint2*)streamed(streamed_at(i / 2, i % 2)) + quad();
        UNROLL for (u32 c = 0; c < CHUNKS; c++) {
            uint2 fours[4];
            UNROLL for (u32 i = 0; i < 4; i++) fours[i] = from[i][8 * c];
            UNROLL for (u32 j = 0; j < 4; j++) {
                // Value `j` of two vectors, side by side.
                auto pair = [&](uint2 a, uint2 b) { return __byte_perm(j < 2 ? a.x : a.y, j < 2 ? b.x : b.y, j % 2 ? 0x7632 : 0x5410); };
                mma(kind, values[c][j], left, {pair(fours[0], fours[1]), pair(fours[2], fours[3])});
            }
        }
    }

    DEVICE void multiply(u32 half, float by) {
        UNROLL for (u32 i = 0; i < 8 * CHUNKS; i++) values[i / 8][i % 4][2 * half + i / 4 % 2] *= by;
    }

    DEVICE void save(u32 half, float by, float* vector) {
        multiply(half, by);
        UNROLL for (u32 i = 0; i < 2 * CHUNKS; i++) {
            const float(&chunk)[4][4] = values[i / 2];
            u32 at = 2 * half + i % 2;
            ((float4*)vector)[i / 2 * 8 + 2 * in_quad() + i % 2] = {chunk[0][at], chunk[1][at], chunk[2][at], chunk[3][at]};
        }
    }
};

// The lines that a warp keeps. Those past the end repeat the last one, see nothing and are not saved.
struct KeptLines {
    Range all;
    u32 group;

    DEVICE KeptLines(u32 per_tile, u32 line_count, u32 group) : group(group) {
        all.start = (blockIdx.x * WARPS + warp()) * per_tile;
        all.end = min(line_count, all.start + per_tile);
    }
    DEVICE u32 line(u32 half) const { return all.start + quad() + 8 * half; }
    DEVICE bool has(u32 half) const { return line(half) < all.end; }
    DEVICE size_t slot(u32 half) const { return query_slot(min(line(half), all.end - 1), group); }

    // Calls `visit(part, slot, sees)` for each tile of keys that a line sees. `slot(i)` is where the tile's key number
    // `i` is, and `sees(half, i)` is the mask. Rows whose keys overlap share the tiles.
    template <class Visit> DEVICE void each_key_tile(const Span* spans, Visit visit) const {
        u32 last = (all.end - 1) / group;
        _Pragma("unroll 1") for (u32 part = PREFIX; part <= OWN; part++) {
            for (u32 row = all.start / group; row <= last;) {
                Range keys = spans[row].parts[part], seen[2];
                u32 first = row;
                for (row++; row <= last; row++) {
                    Range next = spans[row].parts[part];
                    if (next.start < keys.start || next.start > keys.end) break;
                    keys.end = max(keys.end, next.end);
                }
                UNROLL for (u32 half = 0; half < 2; half++) {
                    u32 mine = line(half) / group;
                    seen[half] = has(half) && mine >= first && mine < row ? spans[mine].parts[part] : Range{0, 0};
                }
                _Pragma("unroll 1") for (u32 key = keys.start + blockIdx.z * TILE; key < keys.end; key += gridDim.z * TILE) {
                    visit(part, [&](u32 i) { return key_slot(min(key + i, keys.end - 1)); },
                          [&](u32 half, u32 i) { return key + i >= seen[half].start && key + i < seen[half].end; });
                }
            }
        }
    }
};

// Wide heads take two turns, each for half of the values, since their sums would not fit in the registers.
#define at_once(chunks) (chunks <= 4 ? chunks : chunks / 2)

template <u32 KIND, u32 CHUNKS> DEVICE void flash_attention(const float* queries, Keys kv, u32 per_tile, float* outputs, float* logsumexp) {
    constexpr u32 DIM = 32 * CHUNKS, AT_ONCE = at_once(CHUNKS);
    KeptLines lines(per_tile, kv.line_count, kv.group);
    if (lines.all.start >= kv.line_count) return;
    Kept<CHUNKS, true> kept;
    UNROLL for (u32 half = 0; half < 2; half++) {
        const float4* query = (const float4*)(queries + lines.slot(half) * DIM) + 2 * in_quad();
        UNROLL for (u32 c = 0; c < CHUNKS; c++) kept.held[half][c] = narrowed_eight(query[8 * c], query[8 * c + 1], KIND);
    }
    _Pragma("unroll 1") for (u32 offset = 0; offset < DIM; offset += 32 * AT_ONCE) {
        Sums<AT_ONCE> sums;
        float top[2] = {-1e30f, -1e30f}, total[2] = {};
        lines.each_key_tile(kv.spans, [&](u32 part, auto slot, auto sees) {
            Scores scores = {};
            kept.dots(KIND, [&](u32 i) { return (const u16*)kv.keys(part) + slot(i) * DIM; }, scores);
            float new_top[2] = {top[0], top[1]};
            UNROLL for (u32 i = 0; i < 8; i++) {
                float& score = scores[i / 4][i % 4];
                score = sees(i / 2 % 2, streamed_at(i / 4, i % 2)) ? score * kv.scale : -INFINITY;
                new_top[i / 2 % 2] = fmaxf(new_top[i / 2 % 2], score);
            }
            max_lanes<4>(new_top);
            UNROLL for (u32 half = 0; half < 2; half++) {
                if (new_top[half] == top[half]) continue;
                float shrink = fast_exp(top[half] - new_top[half]);
                sums.multiply(half, shrink);
                total[half] *= shrink;
                top[half] = new_top[half];
            }
            UNROLL for (u32 i = 0; i < 8; i++) total[i / 2 % 2] += scores[i / 4][i % 4] = fast_exp(scores[i / 4][i % 4] - top[i / 2 % 2]);
            sums.add(KIND, scores, [&](u32 i) { return (const u16*)kv.values(part) + slot(i) * DIM + offset; });
        });
        sum_lanes<4>(total);
        UNROLL for (u32 half = 0; half < 2; half++) {
            if (!lines.has(half)) continue;
            size_t slot = lines.slot(half) + (size_t)blockIdx.z * kv.line_count * gridDim.y;
            sums.save(half, total[half] == 0 ? 0 : 1 / total[half], outputs + slot * DIM + offset);
            if (in_quad() == 0) logsumexp[slot] = top[half] + logf(total[half]);
        }
    }
}

template <u32 KIND, u32 CHUNKS>
DEVICE void flash_backward_queries(const u16* queries, Keys kv, const float* outputs, const float* logsumexp, const u16* dy,
                                   float* d_queries, float* means) {
    constexpr u32 DIM = 32 * CHUNKS, AT_ONCE = at_once(CHUNKS);
    KeptLines lines(TILE, kv.line_count, kv.group);
    if (lines.all.start >= kv.line_count) return;
    Kept<CHUNKS, (CHUNKS <= 4)> kept_queries, kept_dy;
    float line_logsumexp[2], mean[2] = {};
    UNROLL for (u32 half = 0; half < 2; half++) {
        size_t slot = lines.slot(half);
        kept_queries.load(half, queries + slot * DIM);
        kept_dy.load(half, dy + slot * DIM);
        line_logsumexp[half] = logsumexp[slot];
        for (u32 c = in_quad(); c < DIM; c += 4) mean[half] = fmaf(read_as(dy, KIND, slot * DIM + c), outputs[slot * DIM + c], mean[half]);
    }
    sum_lanes<4>(mean);
    UNROLL for (u32 half = 0; half < 2; half++) if (lines.has(half) && in_quad() == 0) means[lines.slot(half)] = mean[half];
    _Pragma("unroll 1") for (u32 offset = 0; offset < DIM; offset += 32 * AT_ONCE) {
        Sums<AT_ONCE> sums;
        lines.each_key_tile(kv.spans, [&](u32 part, auto slot, auto sees) {
            auto key = [&](u32 i) { return (const u16*)kv.keys(part) + slot(i) * DIM; };
            Scores scores = {}, d_weights = {};
            kept_queries.dots(KIND, key, scores);
            kept_dy.dots(KIND, [&](u32 i) { return (const u16*)kv.values(part) + slot(i) * DIM; }, d_weights);
            UNROLL for (u32 i = 0; i < 8; i++) {
                u32 n = i / 4, at = i % 4, half = at / 2;
                float weight = fast_exp(scores[n][at] * kv.scale - line_logsumexp[half]);
                scores[n][at] = sees(half, streamed_at(n, i % 2)) ? weight * (d_weights[n][at] - mean[half]) : 0;
            }
            sums.add(KIND, scores, [&](u32 i) { return key(i) + offset; });
        });
        UNROLL for (u32 half = 0; half < 2; half++) if (lines.has(half)) sums.save(half, kv.scale, d_queries + lines.slot(half) * DIM + offset);
    }
}

template <u32 KIND, u32 CHUNKS>
DEVICE void flash_backward_keys(const u16* queries, Keys kv, u32 part, u32 key_count, const float* logsumexp, const u16* dy,
                                const float* means, float* d_keys, float* d_values) {
    constexpr u32 DIM = 32 * CHUNKS, AT_ONCE = at_once(CHUNKS);
    u32 first_key = (blockIdx.x * WARPS + warp()) * TILE;
    if (first_key >= key_count) return;
    // Rows are far fewer than 2^24, so floats hold them exactly.
    Range rows = rows_that_see(kv, part, first_key, lane(), WARP);
    float ends[2] = {-(float)rows.start, (float)rows.end};
    max_lanes<WARP>(ends);
    Range lines = {(u32)-ends[0] * kv.group, (u32)ends[1] * kv.group};

    Kept<CHUNKS, (CHUNKS <= 3)> kept_keys, kept_values;
    UNROLL for (u32 half = 0; half < 2; half++) {
        size_t slot = key_slot(min(first_key + quad() + 8 * half, key_count - 1));
        kept_keys.load(half, (const u16*)kv.keys(part) + slot * DIM);
        kept_values.load(half, (const u16*)kv.values(part) + slot * DIM);
    }
    _Pragma("unroll 1") for (u32 offset = 0; offset < DIM; offset += 32 * AT_ONCE) {
        Sums<AT_ONCE> d_key, d_value;
        _Pragma("unroll 1") for (u32 first = lines.start + blockIdx.z * TILE; first < lines.end; first += gridDim.z * TILE) {
            auto slot = [&](u32 i) { return query_slot(min(first + i, lines.end - 1), kv.group); };
            Scores weights = {}, d_scores = {};
            kept_keys.dots(KIND, [&](u32 i) { return queries + slot(i) * DIM; }, weights);
            kept_values.dots(KIND, [&](u32 i) { return dy + slot(i) * DIM; }, d_scores);
            UNROLL for (u32 i = 0; i < 4; i++) {
                u32 n = i / 2, streamed = streamed_at(n, i % 2), line = first + streamed;
                Range seen = line < lines.end ? kv.spans[line / kv.group].parts[part] : Range{0, 0};
                float line_logsumexp = logsumexp[slot(streamed)], mean = means[slot(streamed)];
                UNROLL for (u32 half = 0; half < 2; half++) {
                    u32 key = first_key + quad() + 8 * half, at = 2 * half + i % 2;
                    weights[n][at] = key >= seen.start && key < seen.end ? fast_exp(weights[n][at] * kv.scale - line_logsumexp) : 0;
                    d_scores[n][at] = weights[n][at] * (d_scores[n][at] - mean);
                }
            }
            d_value.add(KIND, weights, [&](u32 i) { return dy + slot(i) * DIM + offset; });
            d_key.add(KIND, d_scores, [&](u32 i) { return queries + slot(i) * DIM + offset; });
        }
        UNROLL for (u32 half = 0; half < 2; half++) {
            u32 key = first_key + quad() + 8 * half;
            if (key >= key_count) continue;
            size_t start = key_slot(blockIdx.z * key_count + key) * DIM + offset;
            d_key.save(half, kv.scale, d_keys + start);
            d_value.save(half, 1, d_values + start);
        }
    }
}

#define FLASH_KERNELS(name, KIND, DIM)                                                                                        \
    WIDE_KERNEL attention_##name##_##DIM(const float* queries, Keys kv, u32 per_tile, float* outputs, float* logsumexp) {          \
        if constexpr (is_compiled(KIND)) flash_attention<KIND, DIM / 32>(queries, kv, per_tile, outputs, logsumexp);          \
    }                                                                                                                         \
    WIDE_KERNEL attention_backward_queries_##name##_##DIM(const u16* queries, Keys kv, const float* outputs,                       \
                                                     const float* logsumexp, const u16* dy, float* d_queries, float* means) { \
        if constexpr (is_compiled(KIND)) flash_backward_queries<KIND, DIM / 32>(queries, kv, outputs, logsumexp, dy, d_queries, means); \
    }                                                                                                                         \
    WIDE_KERNEL attention_backward_keys_##name##_##DIM(const u16* queries, Keys kv, u32 part, u32 key_count, const float* logsumexp, \
                                                  const u16* dy, const float* means, float* d_keys, float* d_values) {        \
        if constexpr (is_compiled(KIND)) flash_backward_keys<KIND, DIM / 32>(queries, kv, part, key_count, logsumexp, dy, means, d_keys, d_values); \
    }

#define EACH_HEAD_SIZE(DO, name, KIND) DO(name, KIND, 32) DO(name, KIND, 64) DO(name, KIND, 96) DO(name, KIND, 128) DO(name, KIND, 256)
EACH_HEAD_SIZE(FLASH_KERNELS, bf16, BF16)
EACH_HEAD_SIZE(FLASH_KERNELS, f16, F16)
