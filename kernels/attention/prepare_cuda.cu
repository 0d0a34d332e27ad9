// The pre-pass of INT8 attention, as `prepare_ref`, in two launches: the factors of q and k from a sample of their
// tokens, then the codes. Only v needs its true peaks, and the blocks that round it find them by themselves.
//
// With FOLDED, q and k come from prepare_folded.cuh. Both builds must give the same bits, so a product that is added to
// something is either fused by hand or kept from it.
//
// Macros: IN, WIDTH, HALF_PV, UNSIGNED_V, FOLDED, TINY, SAMPLE, LEAST_PEAK, SAMPLERS and THREADS (in a block of each launch).

// One head of q, k or v. `index` counts the heads of its tensor over the batch.
struct Head {
    const IN::Bits* first;
    i64 stride;
    const float* bias;
    int index, tokens;

    DEVICE const float* bias_of(const Params& p, int item) { return p.bias ? p.bias + (i64)item * padded(p.keys) : nullptr; }
#if FOLDED  // which never reads them through a Head
    DEVICE Head of_q(const Params& p, u32 index) { return {nullptr, 0, nullptr, (int)index, p.queries}; }
    DEVICE Head of_k(const Params& p, u32 index) { return {nullptr, 0, bias_of(p, index / p.kv_heads), (int)index, p.keys}; }
#else
    DEVICE Head of_q(const Params& p, u32 index) {
        return {p.q + index / p.heads * p.q_item_stride + index % p.heads * p.q_head_stride, p.q_token_stride, nullptr, (int)index, p.queries};
    }
    DEVICE Head of_k(const Params& p, u32 index) {
        const u32 item = index / p.kv_heads;
        return {p.k + item * p.k_item_stride + index % p.kv_heads * p.k_head_stride, p.k_token_stride, bias_of(p, item), (int)index, p.keys};
    }
#endif
    DEVICE Head of_v(const Params& p, u32 index) {
        const u32 item = index / p.kv_heads;
        return {p.v + item * p.v_item_stride + index % p.kv_heads * p.v_head_stride, p.v_token_stride, bias_of(p, item), (int)index, p.keys};
    }

    // Both read past L1, so they are safe in a block that has not waited for the launch before it.
    __device__ bool keeps(int token) const { return token < tokens && !(bias && __ldcg(bias + token) == -infinity()); }
    __device__ Octet<IN> read(int token, int channel, bool wanted) const {
        Octet<IN> octet{};
        if (wanted) UNROLLED(i, IN::BYTES / 2) octet.part[i] = __ldcg((const uint4*)(first + token * stride + channel) + i);
        return octet;
    }
};

DEVICE float inverse(float peak) { return peak > (float)TINY ? 1 / peak : 0; }

// ---- A channel's statistics ----

struct __align__(16) Range {
    float sum = 0, least = infinity(), greatest = -infinity(), count = 0;

    __device__ void add(const Range& other) {
        sum += other.sum, least = fminf(least, other.least), greatest = fmaxf(greatest, other.greatest), count += other.count;
    }
    __device__ float mean() const { return sum / fmaxf(count, 1); }
    __device__ float peak(float centre) const { return fmaxf(fmaxf(greatest - centre, centre - least), 0); }
};

// Those of a thread's eight channels, in a block whose every LANES neighbouring threads read one token.
template <int LANES> struct Ranges {
    Range of[8];

    __device__ void add(const Octet<IN>& octet, bool kept) {
        float x[8];
        octet.widen(x);
        if (kept) UNROLLED(c, 8) of[c].add({x[c], x[c], x[c], 1});
    }

    // Enough for `peak(0)`, in a third of the registers.
    __device__ void add_sizes(const Octet<IN>& octet) {
        float x[8];
        octet.widen(x);
        UNROLLED(c, 8) of[c].greatest = fmaxf(of[c].greatest, fabsf(x[c]));
    }

    // Over the whole block, and always in the same order. Thread c gets that of channel c.
    template <int WARPS> __device__ Range total(Range* room) {
        UNROLLED(c, 8) {
            UNROLLED(bit, 5) if (1 << bit >= LANES) {
                auto other = [&](float x) { return __shfl_xor_sync(EVERY_LANE, x, 1 << bit); };
                of[c].add({other(of[c].sum), other(of[c].least), other(of[c].greatest), other(of[c].count)});
            }
        }
        if (threadIdx.x % 32 < LANES) UNROLLED(c, 8) room[(threadIdx.x / 32 * 8 + c) * LANES + threadIdx.x % 32] = of[c];
        __syncthreads();
        Range all;
        if (threadIdx.x < 8 * LANES) UNROLLED(warp, WARPS) all.add(room[(warp * 8 + threadIdx.x % 8) * LANES + threadIdx.x / 8]);
        __syncthreads();
        return all;
    }
};

// ---- Factors: [kv head, 3, WIDTH] ----

enum Factor { Q_GAIN, K_GAIN, K_MEAN };

DEVICE float* factors(const Params& p, int kv_index, Factor which) { return p.factors + ((i64)kv_index * 3 + which) * WIDTH; }
DEVICE int sampled(u32 n, u32 tokens) { return (tokens - 1) / (SAMPLE - 1) * n + (tokens - 1) % (SAMPLE - 1) * n / (SAMPLE - 1); }

extern "C" __global__ void __launch_bounds__(SAMPLERS, 1) w8a8_attention_factors(const __grid_constant__ Params p) {
    constexpr int LANES = WIDTH / 8, ROWS = SAMPLERS / LANES, AHEAD = FOLDED ? 2 : 8 / IN::BYTES;
    extern __shared__ __align__(16) u8 shared[];
    grid_dependency_wait();
    grid_dependency_release();  // in this order, so that the next launch's inputs are complete when it starts
    for (int i = blockIdx.x * SAMPLERS + threadIdx.x; i < p.flag_count; i += gridDim.x * SAMPLERS) p.flags[i] = 0;

    const u32 group = p.heads / p.kv_heads, channel = threadIdx.x % LANES * 8;
    const Head q = Head::of_q(p, blockIdx.x * group), k = Head::of_k(p, blockIdx.x);
    Ranges<LANES> of_q, of_k;
#pragma unroll 1
    for (u32 first = threadIdx.x / LANES; first < SAMPLE; first += AHEAD * ROWS) {
        bool kept[AHEAD];
        Octet<IN> queries[AHEAD], keys[AHEAD];
        UNROLLED(i, AHEAD) {
            const u32 n = first + i * ROWS;
#if FOLDED
            const u32 kv_head = blockIdx.x % p.kv_heads;
            read_both(p, blockIdx.x / p.kv_heads, sampled(n, p.keys), kv_head * group + n % group, kv_head, channel, queries[i], keys[i]);
#else
            Head own = q;
            own.first += n % group * p.q_head_stride;
            queries[i] = own.read(sampled(n, p.queries), channel, channel < p.head_dim);
            keys[i] = k.read(sampled(n, p.keys), channel, channel < p.head_dim);
#endif
            kept[i] = k.keeps(sampled(n, p.keys));
        }
        UNROLLED(i, AHEAD) of_q.add_sizes(queries[i]), of_k.add(keys[i], kept[i]);
    }
    const Range q_range = of_q.total<SAMPLERS / 32>((Range*)shared), k_range = of_k.total<SAMPLERS / 32>((Range*)shared);
    const float mean = k_range.mean(), q_peak = q_range.peak(0), k_peak = k_range.peak(mean);

    float2* const sums = (float2*)shared;
    const float2 of_warp = make_float2(sum_lanes(q_peak), sum_lanes(k_peak));
    if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = of_warp;
    __syncthreads();
    if (threadIdx.x >= WIDTH) return;
    float q_least = 0, k_least = 0;
    UNROLLED(warp, WIDTH / 32) q_least += sums[warp].x, k_least += sums[warp].y;
    q_least *= (float)LEAST_PEAK / p.head_dim, k_least *= (float)LEAST_PEAK / p.head_dim;
    float gain = fminf(q_least, k_least) > (float)TINY ? sqrtf(fmaxf(k_peak, k_least)) / sqrtf(fmaxf(q_peak, q_least)) : 1;
    if (__popc(threadIdx.x & threadIdx.x >> 1) % 2) gain = -gain;  // the rotation's sign
    factors(p, blockIdx.x, Q_GAIN)[threadIdx.x] = gain * p.scale;
    factors(p, blockIdx.x, K_GAIN)[threadIdx.x] = 1 / gain;
    factors(p, blockIdx.x, K_MEAN)[threadIdx.x] = mean;
}

// ---- Codes of q or k. A warp takes one group of one head's tokens ----

// Eight lanes hold a token, an octet of each 64 channels. `read(i, o, kept)` is the oth octet of a lane's ith token.
template <bool KEYS, class Read> DEVICE void rotate_and_round(const Params& p, const Head& head, int kv_index, int group, Read read) {
    constexpr int OCTETS = WIDTH / 64;
    const int lane = threadIdx.x % 32, channel = lane % 8 * 8, token = token_of(group, lane / 8);
    bool kept[4];
    float x[4][OCTETS][8];
    UNROLLED(i, 4) kept[i] = head.keeps(token + 16 * i);
    UNROLLED(o, OCTETS) {
        Octet<IN> octets[4];
        UNROLLED(i, 4) octets[i] = read(i, o, kept[i]);
        float gain[8], mean[8];
        Octet<f32>::at(factors(p, kv_index, KEYS ? K_GAIN : Q_GAIN) + channel + 64 * o).widen(gain);
        if (KEYS) Octet<f32>::at(factors(p, kv_index, K_MEAN) + channel + 64 * o).widen(mean);
        UNROLLED(i, 4) {
            octets[i].widen(x[i][o]);
            UNROLLED(c, 8) x[i][o][c] = __fmul_rn(!KEYS ? x[i][o][c] : kept[i] ? x[i][o][c] - mean[c] : 0, gain[c]);
        }
    }

    u32 peaks[4] = {};  // as bits, which order as the magnitudes do and let a NaN win
    UNROLLED(i, 4) {
        auto at = [&](int n) -> float& { return x[i][n / 8][n % 8]; };
        UNROLLED(bit, 5) UNROLLED(n, 8 * OCTETS) if (n >> bit & 1) {
            const float first = at(n ^ 1 << bit), second = at(n);
            at(n ^ 1 << bit) = first + second, at(n) = first - second;
        }
        UNROLLED(bit, 3) UNROLLED(n, 8 * OCTETS) at(n) = fmaf(at(n), lane >> bit & 1 ? -1.f : 1.f, __shfl_xor_sync(EVERY_LANE, at(n), 1 << bit));
        float peak = fabsf(at(0));  // the rotation spreads a NaN to every channel, so it survives fmaxf
        UNROLLED(n, 8 * OCTETS) peak = fmaxf(peak, fabsf(at(n)));
        peaks[KEYS ? 0 : i] = max(peaks[KEYS ? 0 : i], __float_as_uint(peak));
    }
    UNROLLED(i, KEYS ? 1 : 4) UNROLLED(bit, KEYS ? 5 : 3) peaks[i] = max(peaks[i], __shfl_xor_sync(EVERY_LANE, peaks[i], 1 << bit));

    const i64 row = (i64)head.index * padded(head.tokens) + token;
    UNROLLED(i, 4) {
        const float peak = __uint_as_float(peaks[KEYS ? 0 : i]), factor = 127 * inverse(peak);
        if (KEYS && i == 0 && lane == 0) p.k_scale[row / TILE * 4 + group % 4] = peak * (1.f / 127);
        if (!KEYS && lane % 8 == 0) p.q_scale[row + 16 * i] = peak * (1.f / 127);
        UNROLLED(o, OCTETS) {
            const float* const y = x[i][o];
            *(uint2*)((KEYS ? p.k_codes : p.q_codes) + (row + 16 * i) * WIDTH + channel + 64 * o) =
                make_uint2(round_to_bytes(y[0], y[1], y[2], y[3], factor), round_to_bytes(y[4], y[5], y[6], y[7], factor));
        }
    }
}

// ---- Codes of v, for all keys of 32 channels ----

DEVICE int add_bytes(u32 four, int sum) {
    asm("dp4a.s32.s32 %0, %1, 0x01010101, %0;" : "+r"(sum) : "r"(four));
    return sum;
}

// A warp takes a tile of keys at a time. A thread has eight keys by eight channels, and turns them in its registers.
DEVICE void transpose_and_round(const Params& p, const Head& head, int first_channel, u8* shared) {
    constexpr int WARPS = THREADS / 32;
    const int lane = threadIdx.x % 32, place = lane / 4 * 8, channel = first_channel + lane % 4 * 8, tiles = padded(p.keys) / TILE;
    bool kept[8];
    Octet<IN> octets[8];
    auto prefetch = [&](int tile) {
        UNROLLED(i, 2) {
            const u32 key = tile * TILE + 32 * i + lane;
            if (key < p.keys && first_channel < p.head_dim) prefetch_l2(head.first + key * head.stride + first_channel);
        }
    };
    auto read = [&](int tile) {
        auto key = [&](int i) { return tile * TILE + (HALF_PV ? place + i : (place & ~15) + (place & 8) / 2 + (i & 1) + (i & 2) * 4 + (i & 4) / 2); };
        UNROLLED(i, 8) kept[i] = head.keeps(key(i));
        UNROLLED(i, 8) octets[i] = head.read(key(i), channel, kept[i] && channel < p.head_dim);
    };

    Ranges<4> ranges;
#pragma unroll 1
    for (int tile = threadIdx.x / 32; tile < tiles; tile += WARPS) {
        prefetch(tile + WARPS);
        read(tile);
        UNROLLED(i, 8) ranges.add(octets[i], kept[i]);
    }
    const Range range = ranges.total<WARPS>((Range*)shared);
    const float own_mean = range.mean(), peak = range.peak(own_mean);
    float2* const mean_and_gain = (float2*)shared;
    int *const code_sums = (int*)shared + 64, sums[8] = {};
    if (threadIdx.x < 32) mean_and_gain[lane] = make_float2(own_mean, 127 * inverse(peak)), code_sums[lane] = 0;
    __syncthreads();

#pragma unroll 1
    for (int tile = tiles - 1 - threadIdx.x / 32; tile >= 0; tile -= WARPS) {  // backwards, to start on what is still in L2
        prefetch(tile - WARPS);
        read(tile);
        const i64 start = ((i64)head.index * tiles + tile / 2 * 2) * TILE * WIDTH + (first_channel + lane % 4 * 2) * BLOCK + tile % 2 * TILE + place;
        UNROLLED(c, 8) {
            const i64 to = start + (c / 2 * 8 + c % 2) * BLOCK;
            float y[8];
            const float2 both = mean_and_gain[lane % 4 * 8 + c];
            const float mean = both.x, gain = both.y;
            UNROLLED(i, 8) {
                float x[8];
                octets[i].widen(x);
                y[i] = (kept[i] ? x[c] - mean : 0) * (HALF_PV ? gain : 1);
            }
            if (HALF_PV) {
                Octet<f16>::of(y).store((u16*)p.v_codes + to);
            } else {
                constexpr u32 FLIP = UNSIGNED_V ? 0x80808080 : 0;
                const u32 low = round_to_bytes(y[0], y[1], y[2], y[3], gain), high = round_to_bytes(y[4], y[5], y[6], y[7], gain);
                *(uint2*)(p.v_codes + to) = make_uint2(low ^ FLIP, high ^ FLIP);
                sums[c] = add_bytes(low, add_bytes(high, sums[c]));
            }
        }
    }
    if (!HALF_PV) UNROLLED(c, 8) {
        UNROLLED(bit, 3) sums[c] += __shfl_xor_sync(EVERY_LANE, sums[c], 4 << bit);
        if (lane < 4) atomicAdd(code_sums + 8 * lane + c, sums[c]);
    }
    __syncthreads();
    if (threadIdx.x < 32) {
        const i64 to = (i64)head.index * WIDTH + first_channel + lane;
        p.v_scale[to] = peak / 127, p.v_mean[to] = fmaf(-code_sums[lane], peak / 127 / fmaxf(range.count, 1), own_mean);
    }
}

#if FOLDED
// A block takes one group of tokens, for as many of the heads of q and then of k as it has warps.
DEVICE void round_q_and_k(const Params& p, u32 index, u8* shared) {
    constexpr int WARPS = THREADS / 32;
    const u32 warp = __shfl_sync(EVERY_LANE, threadIdx.x / 32, 0);  // tells the compiler that it is uniform
    const u32 heads = p.heads + p.kv_heads, blocks = (heads + WARPS - 1) / WARPS, groups = padded(p.keys) / GROUP;
    const u32 item = index / blocks / groups, group = index / blocks % groups, own = index % blocks * WARPS + warp;
    const bool of_k = own >= p.heads;
    const u32 head = of_k ? own - p.heads : own, q_index = item * p.heads + head, k_index = item * p.kv_heads + head;
    Group tokens{of_k, item, group, (uint4*)shared};
    tokens.load(p, head, own < heads);
    if (own >= heads) return;
    tokens.finish(p);
    auto read = [&](int i, int o, bool) { return tokens.octets[i][o]; };
    if (of_k) rotate_and_round<true>(p, Head::of_k(p, k_index), k_index, group, read);
    else rotate_and_round<false>(p, Head::of_q(p, q_index), q_index / (p.heads / p.kv_heads), group, read);
}
#else
// A block takes BLOCK tokens of one head. Each head of k follows its heads of q.
DEVICE void round_q_and_k(const Params& p, u32 index, u8*) {
    const u32 sharers = p.heads / p.kv_heads, q_blocks = padded(p.queries) / BLOCK, of_q = sharers * q_blocks;
    const u32 of_both = of_q + padded(p.keys) / BLOCK, kv_index = index / of_both, own = index % of_both;
    const Head head = own < of_q ? Head::of_q(p, kv_index * sharers + own / q_blocks) : Head::of_k(p, kv_index);
    const int group = (own < of_q ? own % q_blocks : own - of_q) * (BLOCK / GROUP) + threadIdx.x / 32;
    auto read = [&](int i, int o, bool kept) {
        const int channel = threadIdx.x % 8 * 8 + 64 * o;
        return head.read(token_of(group, threadIdx.x % 32 / 8) + 16 * i, channel, kept && channel < p.head_dim);
    };
    if (own < of_q) rotate_and_round<false>(p, head, kv_index, group, read);
    else rotate_and_round<true>(p, head, kv_index, group, read);
}
#endif

// The blocks of v come first. They take longest, and need no factors, so they run beside the launch before.
extern "C" __global__ void __launch_bounds__(THREADS, WIDTH > 128 || IN::BYTES > 2 ? 1 : 2) w8a8_attention_codes(const __grid_constant__ Params p) {
    extern __shared__ __align__(16) u8 shared[];
    grid_dependency_release();
    const u32 of_v = p.batch * p.kv_heads * (WIDTH / 32);
    if (blockIdx.x < of_v) return transpose_and_round(p, Head::of_v(p, blockIdx.x / (WIDTH / 32)), blockIdx.x % (WIDTH / 32) * 32, shared);
    grid_dependency_wait();
    round_q_and_k(p, gridDim.x - 1 - blockIdx.x, shared);  // the last first, so that what attention starts on is still in L2
}
