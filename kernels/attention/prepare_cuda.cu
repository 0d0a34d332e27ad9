// The pre-pass of INT8 attention, as `prepare_ref`, in four launches: each channel's statistics over a part of the
// tokens, the factors that follow from them, the codes, and for an INT8 v the mending of its mean.
//
// Macros: IN, WIDTH, HALF_PV, TINY.

constexpr int THREADS = 256;

// A head of q, k or v. An item's heads are numbered in that order.
struct Head {
    enum Kind { Q, K, V } kind;
    int index, kv_index, tokens;  // `index` counts the heads of its own tensor over the batch
    const IN::Bits* first;
    i64 stride;
    const float* bias;

    __device__ Head(const Params& p, int number) {
        const int item = number / (p.heads + 2 * p.kv_heads), slot = number % (p.heads + 2 * p.kv_heads);
        kind = slot < p.heads ? Q : slot < p.heads + p.kv_heads ? K : V;
        const int head = kind == Q ? slot : (slot - p.heads) % p.kv_heads;
        kv_index = item * p.kv_heads + (kind == Q ? head / (p.heads / p.kv_heads) : head);
        index = kind == Q ? item * p.heads + head : kv_index;
        tokens = kind == Q ? p.queries : p.keys;
        first = kind == Q   ? p.q + item * p.q_item_stride + head * p.q_head_stride
                : kind == K ? p.k + item * p.k_item_stride + head * p.k_head_stride
                            : p.v + item * p.v_item_stride + head * p.v_head_stride;
        stride = kind == Q ? p.q_token_stride : kind == K ? p.k_token_stride : p.v_token_stride;
        bias = kind != Q && p.bias ? p.bias + (i64)item * padded(p.keys) : nullptr;
    }

    __device__ bool keeps(int token) const { return token < tokens && !(bias && bias[token] == -infinity()); }

    __device__ Octet<IN> read(int token, int channel, bool wanted) const {
        return wanted ? Octet<IN>::at(first + token * stride + channel) : Octet<IN>{};
    }
};

// ---- Statistics: [head, part, 3, WIDTH], each channel's sum, least and greatest ----

struct Range {
    float sum = 0, least = infinity(), greatest = -infinity();

    __device__ void add(float more, float low, float high) { sum += more, least = fminf(least, low), greatest = fmaxf(greatest, high); }
    __device__ void store(float* to) const { to[0] = sum, to[WIDTH] = least, to[2 * WIDTH] = greatest; }
    __device__ float peak(float mean) const { return fmaxf(fmaxf(greatest - mean, mean - least), 0); }

    DEVICE Range of(const float* from, int parts) {
        Range all;
#pragma unroll 8
        for (int part = 0; part < parts; ++part, from += 3 * WIDTH) all.add(from[0], from[WIDTH], from[2 * WIDTH]);
        return all;
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) w8a8_attention_statistics(const __grid_constant__ Params p) {
    constexpr int LANES = WIDTH / 8, ROWS = THREADS / LANES, AHEAD = 4;
    extern __shared__ __align__(16) u8 shared[];
    grid_dependency_release();
    grid_dependency_wait();
    const Head head(p, blockIdx.x / p.parts);
    const int row = threadIdx.x / LANES, channel = threadIdx.x % LANES * 8;
    const int share = (head.tokens + p.parts - 1) / p.parts, start = blockIdx.x % p.parts * share;
    Range ranges[8];
    for (int token = start + row; token < start + share; token += AHEAD * ROWS) {
        bool kept[AHEAD];
        Octet<IN> octets[AHEAD];
        UNROLLED(i, AHEAD) kept[i] = token + i * ROWS < start + share && head.keeps(token + i * ROWS);
        UNROLLED(i, AHEAD) octets[i] = head.read(token + i * ROWS, channel, kept[i] && channel < p.head_dim);
        UNROLLED(i, AHEAD) if (kept[i]) {
            float x[8];
            octets[i].widen(x);
            UNROLLED(c, 8) ranges[c].add(x[c], x[c], x[c]);
        }
    }
    // Channel 8 a + c waits in column c * LANES + a, so that neighbouring lanes use neighbouring banks.
    float* const rows = (float*)shared;
    UNROLLED(c, 8) ranges[c].store(rows + row * 3 * WIDTH + c * LANES + channel / 8);
    __syncthreads();
    if (threadIdx.x < WIDTH) Range::of(rows + threadIdx.x, ROWS).store(p.statistics + (i64)blockIdx.x * 3 * WIDTH + channel + row);
}

// ---- Factors: [kv head, 6, WIDTH] ----

enum Factor { Q_GAIN, K_GAIN, V_GAIN, K_MEAN, V_SUM, V_SHARE };  // V_SUM adds up v's codes, as integers

DEVICE float* factors(const Params& p, int kv_index, Factor which) { return p.factors + ((i64)kv_index * 6 + which) * WIDTH; }
DEVICE float inverse(float peak) { return peak > (float)TINY ? 1 / peak : 0; }

extern "C" __global__ void __launch_bounds__(WIDTH) w8a8_attention_factors(const __grid_constant__ Params p) {
    grid_dependency_release();
    grid_dependency_wait();
    const int item = blockIdx.x / p.kv_heads, kv_head = blockIdx.x % p.kv_heads, group = p.heads / p.kv_heads, channel = threadIdx.x;
    float kept = p.keys;
    if (p.bias) {  // every warp counts for itself
        kept = 0;
#pragma unroll 8
        for (int key = threadIdx.x % 32; key < p.keys; key += 32) kept += p.bias[(i64)item * padded(p.keys) + key] != -infinity();
        kept = fmaxf(sum_lanes(kept), 1);
    }
    auto range = [&](int slot, int heads) {
        return Range::of(p.statistics + ((i64)item * (p.heads + 2 * p.kv_heads) + slot) * p.parts * 3 * WIDTH + channel, heads * p.parts);
    };
    const Range q = range(kv_head * group, group), k = range(p.heads + kv_head, 1), v = range(p.heads + p.kv_heads + kv_head, 1);
    const float k_mean = k.sum / kept, v_mean = v.sum / kept;
    const float q_peak = q.peak(0), k_peak = k.peak(k_mean), v_peak = v.peak(v_mean);
    const float level = sqrtf(q_peak) * sqrtf(k_peak) * (__popc(channel & channel >> 1) % 2 ? -1 : 1);  // with the rotation's sign
    factors(p, blockIdx.x, Q_GAIN)[channel] = level * inverse(q_peak) * p.scale;
    factors(p, blockIdx.x, K_GAIN)[channel] = level * inverse(k_peak);
    factors(p, blockIdx.x, V_GAIN)[channel] = 127 * inverse(v_peak);
    factors(p, blockIdx.x, K_MEAN)[channel] = k_mean;
    factors(p, blockIdx.x, V_SUM)[channel] = 0;
    factors(p, blockIdx.x, V_SHARE)[channel] = v_peak / 127 / kept;
    p.v_scale[blockIdx.x * WIDTH + channel] = v_peak / 127;
    p.v_mean[blockIdx.x * WIDTH + channel] = v_mean;
}

// ---- Codes, for BLOCK tokens of one head ----

// Eight lanes hold a token, an octet of each 64 channels. A warp takes the 16 keys that share a scale.
template <bool KEYS> DEVICE void rotate_and_round(const Params& p, const Head& head, int start) {
    constexpr int OCTETS = WIDTH / 64;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, channel = lane % 8 * 8;
    const int token = start + warp / 4 * TILE + lane / 16 * 8 + warp % 4 * 2 + lane / 8 % 2;  // and every 16th after it
    bool kept[4];
    float x[4][OCTETS][8];
    UNROLLED(i, 4) kept[i] = head.keeps(token + 16 * i);
    UNROLLED(o, OCTETS) {
        Octet<IN> octets[4];
        UNROLLED(i, 4) octets[i] = head.read(token + 16 * i, channel + 64 * o, kept[i] && channel + 64 * o < p.head_dim);
        float gain[8], mean[8];
        Octet<f32>::at(factors(p, head.kv_index, KEYS ? K_GAIN : Q_GAIN) + channel + 64 * o).widen(gain);
        if (KEYS) Octet<f32>::at(factors(p, head.kv_index, K_MEAN) + channel + 64 * o).widen(mean);
        UNROLLED(i, 4) {
            octets[i].widen(x[i][o]);
            UNROLLED(c, 8) x[i][o][c] = (!KEYS ? x[i][o][c] : kept[i] ? x[i][o][c] - mean[c] : 0) * gain[c];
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
        if (KEYS && i == 0 && lane == 0) p.k_scale[row / TILE * 4 + warp % 4] = peak * (1.f / 127);
        if (!KEYS && lane % 8 == 0) p.q_scale[row + 16 * i] = peak * (1.f / 127);
        UNROLLED(o, OCTETS) {
            const float* const y = x[i][o];
            *(uint2*)((KEYS ? p.k_codes : p.q_codes) + (row + 16 * i) * WIDTH + channel + 64 * o) =
                make_uint2(round_to_bytes(y[0], y[1], y[2], y[3], factor), round_to_bytes(y[4], y[5], y[6], y[7], factor));
        }
    }
}

DEVICE int add_bytes(u32 four, int sum) {
    asm("dp4a.s32.s32 %0, %1, 0x01010101, %0;" : "+r"(sum) : "r"(four));
    return sum;
}

// A thread turns eight keys by eight channels in its registers, and a warp a tile of keys by 32 channels.
DEVICE void transpose_and_round(const Params& p, const Head& head, int start) {
    const int lane = threadIdx.x % 32;
#pragma unroll 1
    for (int piece = threadIdx.x / 32; piece < WIDTH / 16; piece += THREADS / 32) {
        const int place = piece % 2 * TILE + lane / 4 * 8, channel = piece / 2 * 32 + lane % 4 * 8;
        auto key = [&](int i) { return start + (HALF_PV ? place + i : (place & ~15) + (place & 8) / 2 + (i & 1) + (i & 2) * 4 + (i & 4) / 2); };
        bool kept[8];
        Octet<IN> octets[8];
        UNROLLED(i, 8) kept[i] = head.keeps(key(i));
        UNROLLED(i, 8) octets[i] = head.read(key(i), channel, kept[i] && channel < p.head_dim);
        float gain[8], mean[8], x[8][8];
        Octet<f32>::at(factors(p, head.index, V_GAIN) + channel).widen(gain);
        Octet<f32>::at(p.v_mean + head.index * WIDTH + channel).widen(mean);
        UNROLLED(i, 8) octets[i].widen(x[i]);
        int own_sum = 0;  // of channel `channel + lane / 4`
        UNROLLED(c, 8) {
            const int row = piece / 2 * 32 + c / 2 * 8 + lane % 4 * 2 + c % 2;
            const i64 to = ((i64)head.index * padded(p.keys) + start) * WIDTH + row * BLOCK + place;
            float y[8];
            UNROLLED(i, 8) y[i] = (kept[i] ? x[i][c] - mean[c] : 0) * (HALF_PV ? gain[c] : 1);
            if (HALF_PV) {
                Octet<f16>::of(y).store((u16*)p.v_codes + to);
            } else {
                const u32 low = round_to_bytes(y[0], y[1], y[2], y[3], gain[c]), high = round_to_bytes(y[4], y[5], y[6], y[7], gain[c]);
                *(uint2*)(p.v_codes + to) = make_uint2(low, high);
                int sum = add_bytes(low, add_bytes(high, 0));
                UNROLLED(bit, 3) sum += __shfl_xor_sync(EVERY_LANE, sum, 4 << bit);
                if (c == lane / 4) own_sum = sum;
            }
        }
        if (!HALF_PV) atomicAdd((int*)factors(p, head.index, V_SUM) + channel + lane / 4, own_sum);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, WIDTH > 128 ? 1 : 2) w8a8_attention_codes(const __grid_constant__ Params p) {
    grid_dependency_release();
    grid_dependency_wait();
    // Backwards, to start on what the statistics read last, which is still in L2.
    const int q_blocks = padded(p.queries) / BLOCK, k_blocks = padded(p.keys) / BLOCK, index = gridDim.x - 1 - blockIdx.x;
    const int of_q = p.heads * q_blocks, of_item = of_q + 2 * p.kv_heads * k_blocks, own = index % of_item;
    const int slot = own < of_q ? own / q_blocks : p.heads + (own - of_q) / k_blocks;
    const int start = (own < of_q ? own % q_blocks : (own - of_q) % k_blocks) * BLOCK;
    const Head head(p, index / of_item * (p.heads + 2 * p.kv_heads) + slot);
    if (head.kind == Head::Q) rotate_and_round<false>(p, head, start);
    else if (head.kind == Head::K) rotate_and_round<true>(p, head, start);
    else transpose_and_round(p, head, start);
}

// ---- The mean of v, less that of its codes ----

extern "C" __global__ void __launch_bounds__(WIDTH) w8a8_attention_means(const __grid_constant__ Params p) {
    grid_dependency_release();
    grid_dependency_wait();
    const int sum = ((const int*)factors(p, blockIdx.x, V_SUM))[threadIdx.x];
    p.v_mean[blockIdx.x * WIDTH + threadIdx.x] -= sum * factors(p, blockIdx.x, V_SHARE)[threadIdx.x];
}
