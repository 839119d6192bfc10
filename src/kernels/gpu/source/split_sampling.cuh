// Sampling with no filter, with several blocks to a row: each sums up a stretch of the vocabulary, and then one block
// finds the stretch that the draw falls in, and the token.

constexpr u32 PER_THREAD = 8, STRETCH = PER_THREAD * THREADS;

// Masses are relative to the stretch's own top. `drawn` is of the logits that are drawn from, and `plain` of those
// whose figures are reported.
struct Summary { float drawn_top, drawn_mass, plain_top, plain_mass, plain_weighted; };

// Logits, and the penalized ones. `draws` is as in `sample`.
struct Sampler {
    const float *plain, *drawn;
    const double* draws;
    const u32* stops;
    u32 stop_count, vocab;
    float temperature;

    DEVICE float coldness() const { return temperature == 0 ? 1 : 1 / temperature; }

    // Minus infinity for a token that cannot be drawn.
    DEVICE float logit(u32 token) const {
        if (token >= vocab) return -INFINITY;
        if (draws[2 * blockIdx.x + 1] == 0) for (u32 i = 0; i < stop_count; i++) if (stops[i] == token) return -INFINITY;
        return drawn[(size_t)blockIdx.x * vocab + token];
    }
};

// The grid is rows and stretches.
KERNEL summarize_logits(Sampler sampler, Summary* summaries) {
    float drawn[PER_THREAD], plain[PER_THREAD], coldness = sampler.coldness();
    Summary all = {-3e38f, 0, -3e38f, 0, 0};
    auto token = [&](u32 j) { return blockIdx.y * STRETCH + j * THREADS + threadIdx.x; };
    UNROLL for (u32 j = 0; j < PER_THREAD; j++) {
        drawn[j] = sampler.logit(token(j));
        plain[j] = token(j) < sampler.vocab ? sampler.plain[(size_t)blockIdx.x * sampler.vocab + token(j)] : -INFINITY;
        all.drawn_top = fmaxf(all.drawn_top, drawn[j]);
        all.plain_top = fmaxf(all.plain_top, plain[j]);
    }
    all.drawn_top = block_max(all.drawn_top);
    all.plain_top = block_max(all.plain_top);
    UNROLL for (u32 j = 0; j < PER_THREAD; j++) {
        if (token(j) >= sampler.vocab) continue;
        float gap = (plain[j] - all.plain_top) * coldness, weight = expf(gap);
        all.drawn_mass += expf((drawn[j] - all.drawn_top) * coldness);
        all.plain_mass += weight;
        all.plain_weighted += weight * gap;
    }
    all = {all.drawn_top, block_sum(all.drawn_mass), all.plain_top, block_sum(all.plain_mass), block_sum(all.plain_weighted)};
    if (threadIdx.x == 0) summaries[blockIdx.x * gridDim.y + blockIdx.y] = all;
}

// A block for each row, with a thread for each of its `stretches`.
KERNEL draw_token(Sampler sampler, const Summary* summaries, u32 stretches, TokenStats* stats) {
    __shared__ double masses[THREADS], left;
    __shared__ u32 start;
    bool is_mine = threadIdx.x < stretches, is_greedy = sampler.temperature == 0;
    Summary mine = is_mine ? summaries[blockIdx.x * stretches + threadIdx.x] : Summary{-3e38f, 0, -3e38f, 0, 0};
    float coldness = sampler.coldness(), top = block_max(mine.drawn_top), plain_top = block_max(mine.plain_top);
    float gap = is_mine ? (mine.plain_top - plain_top) * coldness : 0, shrink = expf(gap);
    float mass = block_sum(mine.plain_mass * shrink), weighted = block_sum((mine.plain_weighted + mine.plain_mass * gap) * shrink);
    // Greedy decoding draws 0 from among the likeliest tokens.
    auto weight = [&](float logit) { return is_greedy ? (float)(logit == top) : expf((logit - top) * coldness); };

    masses[threadIdx.x] = mine.drawn_mass * weight(mine.drawn_top);
    double total = block_sum(masses[threadIdx.x]);
    if (threadIdx.x == 0) {
        left = is_greedy ? 0 : sampler.draws[2 * blockIdx.x] * total;
        start = walk(masses, stretches, left) * STRETCH;
    }
    __syncthreads();
    double own = 0;
    UNROLL for (u32 j = 0; j < PER_THREAD; j++) own += weight(sampler.logit(start + threadIdx.x * PER_THREAD + j));
    masses[threadIdx.x] = own;
    __syncthreads();
    if (threadIdx.x > 0) return;
    u32 token = start + walk(masses, THREADS, left) * PER_THREAD;
    UNROLL for (u32 j = 0; j < PER_THREAD; j++) masses[j] = weight(sampler.logit(token + j));
    token += walk(masses, PER_THREAD, left);
    stats[blockIdx.x] = stats_of(token, sampler.plain[(size_t)blockIdx.x * sampler.vocab + token], plain_top, coldness, mass, weighted);
}
