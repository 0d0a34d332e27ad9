// out = x W^T + bias for a few tokens of 16-bit floats, with W in any weight-only format (see packing.py).
//
// Time goes to reading W, so every byte of it travels once, straight into the registers that the tensor cores read.
// A block owns 32 channels and 16 tokens. Its warps split K between them and add their sums up in a fixed order, so
// there is no workspace and no atomic, and results repeat exactly. Other warps hide a warp's wait for memory: on an
// H100, prefetching into registers, shared memory or L2 was slower.
//
// A sum over K may be taken in any order. So each of the four lanes that share a row takes SPAN consecutive columns
// of both W and x, and hands them to the instruction as if they were the scattered ones that it asks for.
//
// Macros: HALF (bf16, f16), BITS (4, 5, 6, 8), GROUP (columns to a scale; 0 for the whole row), SPARSE, K, ROW_BYTES,
// GROUPS (scales in a row), GAIN (a factor for the product), WARPS, and MIN_BLOCKS (on a multiprocessor).

constexpr bool BRAIN = HALF::ONES == bf16::ONES;
constexpr int MANTISSA = BRAIN ? 7 : 10;
constexpr int CHANNELS = 32;
constexpr int TOKENS = 16;
constexpr int SPAN = 32;
constexpr int STEP = 4 * SPAN;
constexpr int WORDS = (SPARSE ? SPAN / 2 : SPAN) * (BITS == 8 ? 8 : 4) / 32;
// Where a whole step shares a scale, scaling its sums takes a quarter of the instructions that scaling weights does.
// The 2:4 kernel has no registers to spare for the second set of sums.
constexpr bool SCALE_SUMS = GROUP >= STEP && !SPARSE;

// What a lane holds of one row during one step.
struct Span {
    u32 words[WORDS];
    u32 signs, tops;  // the bit planes of FP5 and FP6
    uint4 meta;       // of all four lanes
    u32 scale, zero;
};

// One warp's shared memory: a step of x, and in the end its sums. Read straight from L1 in the order that the lanes
// want it, x costs more than the weights do.
union __align__(256) Scratch {
    uint4 x[TOKENS][STEP / 8];
    float sums[TOKENS][CHANNELS + 4];  // padded, to keep the stores in different banks
};

DEVICE constexpr u32 both(u32 half) { return half * 0x10001u; }
DEVICE u32 add2(u32 a, u32 b) { return HALF::fma2(a, HALF::ONES, b); }
DEVICE u32 multiply2(u32 a, u32 b) { return HALF::fma2(a, b, both(0x8000)); }
DEVICE u32 shift_left(u32 value, int by) { return by >= 0 ? value << by : value >> -by; }

// (value & mask) | bits. Written in C++, it becomes two instructions when both are constants.
DEVICE u32 merge(u32 value, u32 mask, u32 bits) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(value) : "r"(mask), "r"(bits));
    return value;
}

// ---- Unpacking: stored values 2i and 2i + 1 as two floats, with no conversion instruction ----

// The power of two whose last place is worth 1. An integer written into its mantissa is added to it.
constexpr u32 UNIT = both(BRAIN ? 0x4300 : 0x6400);
constexpr u32 MINUS_UNIT = UNIT | both(0x8000);

DEVICE u32 unpack(const Span& span, int i) {
    u32 pair;
    if constexpr (BITS == 4) {
        pair = add2(merge(span.words[i / 4] >> i % 4 * 4, both(15), UNIT), MINUS_UNIT + both(span.zero));
    } else if constexpr (BITS == 8 && BRAIN) {
        // Only seven bits fit. The eighth, worth -128, lands in the exponent of what is taken away and doubles it.
        const u32 bytes = __byte_perm(span.words[i / 2], 0, i % 2 ? 0x4342 : 0x4140);
        pair = add2(merge(bytes, both(0x7f), UNIT), merge(bytes, both(0x80), MINUS_UNIT));
    } else if constexpr (BITS == 8) {
        pair = add2(__byte_perm(span.words[i / 2] ^ 0x80808080u, UNIT, i % 2 ? 0x5352 : 0x5150), MINUS_UNIT + both(128));
    } else {
        // The fields go where HALF has its own, which leaves only the exponent's bias to put right.
        constexpr int AT = MANTISSA - 2, BIAS = BRAIN ? 127 : 15;
        // The product repeats the odd columns' bits 16 places above the even columns'.
        const auto plane = [&](u32 bits, int to) { return __byte_perm(bits, 0, 0x4440 + i / 4) * (0x8001u << (to - i % 4 * 2)); };
        pair = shift_left(span.words[i / 4], AT - i % 4 * 4) & both(15 << AT);
        pair = merge(plane(span.signs, 15), both(0x8000), pair);
        if (BITS == 6) pair = merge(plane(span.tops, AT + 4), both(16 << AT), pair);
        pair = multiply2(pair, both((2 * BIAS - (BITS == 6 ? 3 : 1)) << MANTISSA));
    }
    if (!GROUP || SCALE_SUMS) return pair;
    const float scale = __uint_as_float(span.scale << 16);
    return multiply2(pair, BRAIN ? both(span.scale) : HALF::pack(scale, scale));
}

// The 2:4 positions of rows `upper` and `lower` as instructions 2 * half and 2 * half + 1 take them. Lanes 0 and 1
// serve the first and lanes 2 and 3 the second; even lanes give everyone's earlier group of four, odd ones the later.
DEVICE u32 positions(const Span& upper, const Span& lower, int half, int lane) {
    const u32 byte = 0x40 + 0x11 * (2 * half + lane / 2);
    const auto gather = [&](uint4 meta) {
        const u32 bytes = __byte_perm(__byte_perm(meta.x, meta.y, byte), __byte_perm(meta.z, meta.w, byte), 0x5410);
        const u32 nibbles = bytes >> lane % 2 * 4 & 0x0f0f0f0fu;
        return nibbles | nibbles >> 4;
    };
    return __byte_perm(gather(upper.meta), gather(lower.meta), 0x6420);
}

// ---- Loads ----

template <typename T> DEVICE T read(const void* base, i64 bytes) { return *(const T*)((const u8*)base + bytes); }

DEVICE void stream(u32 (&to)[2], const u8* from) {
    asm volatile("ld.global.L1::no_allocate.v2.b32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(from));
}

#if TURING
#define WHOLE_LINES ".L2::128B"
#else
#define WHOLE_LINES ".L2::256B"
#endif

DEVICE void stream(u32 (&to)[4], const u8* from) {
    asm volatile("ld.global.L1::no_allocate" WHOLE_LINES ".v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(from));
}

// These two loads share their sectors, so the second has to find them in L1.
DEVICE void stream(u32 (&to)[8], const u8* from) {
#pragma unroll
    for (int i = 0; i < 8; i += 4)
        asm volatile("ld.global.L1::evict_first.v4.b32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[i]), "=r"(to[i + 1]), "=r"(to[i + 2]), "=r"(to[i + 3]) : "l"(from + 4 * i));
}

DEVICE Span load_span(const Params& p, i64 channel, u32 column) {
    Span span;
    const u8* row = p.codes + channel * ROW_BYTES;
    stream(span.words, row + column / SPAN * WORDS * 4);
    if (BITS == 5 || BITS == 6) span.signs = read<u32>(row + column / 8, ROW_BYTES / BITS * 4);
    if (BITS == 6) span.tops = read<u32>(row + column / 8, ROW_BYTES / BITS * 5);
    if (SPARSE) span.meta = read<uint4>(p.meta, channel * (K / 8) + column / STEP * 16);
    const i64 group = channel * GROUPS + (GROUP ? column / (GROUP ? GROUP : 1) : 0);
    if (GROUP) span.scale = read<u16>(p.scale, group * 2);
    span.zero = BITS == 4 && !SPARSE ? read<u8>(p.zero, group) : 8;
    return span;
}

// Where eight columns of a token lie: moved about within their span, so that no eight lanes meet in a bank.
DEVICE u32 place(const Scratch& scratch, u32 token, u32 octet) {
    return shared_address(&scratch.x[token][octet ^ octet / 8 * 2 ^ token % 2]);
}

// The B operand for octet j of every span and for tokens 8h to 8h + 7. `first` is the place of this lane's octet 0.
DEVICE uint4 load_tokens(u32 first, int j, int h, int lane) {
    const u32 rows = 8 * h * STEP * 2;
    const uint4 a = load_shared((first ^ 16 * j) + rows);
    if (!SPARSE) return a;
    // Two lanes share each group of four here, whereas one lane holds both of its weights.
    const uint4 b = load_shared((first ^ 16 * (j ^ 2)) + rows + STEP);
    return lane % 2 ? uint4{a.y, b.y, a.w, b.w} : uint4{a.x, b.x, a.z, b.z};
}

// ---- Tensor cores: d [16 channels, 8 tokens] += a b ----

DEVICE uint4 operand(const Span& upper, const Span& lower, int i) {
    return uint4{unpack(upper, i), unpack(lower, i), unpack(upper, i + 1), unpack(lower, i + 1)};
}

// One step. spans[r] is of channel 8r + row, and sums[t][h] of channels from 16t and tokens from 8h.
DEVICE void multiply(u32 (&sums)[2][2][4], const Span (&spans)[4], u32 first, int lane) {
    u32 unscaled[2][2][4] = {};
    auto& d = SCALE_SUMS ? unscaled : sums;
#pragma unroll
    for (int i = 0; i < SPAN / 8 * 2; ++i) {
        const int j = i / 2, h = i % 2;
        const uint4 b = load_tokens(first, j, h, lane);
#pragma unroll
        for (int t = 0; t < 2; ++t) {
            const Span &upper = spans[2 * t], &lower = spans[2 * t + 1];
            if constexpr (SPARSE) {
                const uint4 a = operand(upper, lower, 2 * j);
                const u32 meta = positions(upper, lower, j / 2, lane);
                if (j % 2) mma_sparse_half<HALF, 1>(d[t][h], a, b, meta); else mma_sparse_half<HALF, 0>(d[t][h], a, b, meta);
            } else {
                mma_half<HALF>(d[t][h], operand(upper, lower, 4 * j), b.x, b.y);
                mma_half<HALF>(d[t][h], operand(upper, lower, 4 * j + 2), b.z, b.w);
            }
        }
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) {
        const int t = i / 8, h = i / 4 % 2, e = i % 4;
        const float scale = __uint_as_float(spans[2 * t + e / 2].scale << 16);
        if (SCALE_SUMS) sums[t][h][e] = __float_as_uint(fmaf(__uint_as_float(d[t][h][e]), scale, __uint_as_float(sums[t][h][e])));
    }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, MIN_BLOCKS) w8a8_weight_only(const Params p) {
    extern __shared__ Scratch scratch[];
    const u32 warp = threadIdx.x / 32, row = threadIdx.x % 32 / 4, lane = threadIdx.x % 4;
    // Blocks that share weights are neighbours, so that all but one of them find the weights in L2.
    const u32 token_blocks = (p.m + TOKENS - 1) / TOKENS, first_token = blockIdx.x % token_blocks * TOKENS;
    const u32 tokens = min(p.m - first_token, TOKENS);
    // The last block steps back to stay inside W. It and its neighbour then write the same values to some channels.
    const u32 first_channel = min(blockIdx.x / token_blocks * CHANNELS, p.n - CHANNELS);

    // A thread copies one octet of every other token. Tokens that are not there stay undefined, as do only their sums.
    const u32 octet = threadIdx.x % 16, odd = threadIdx.x / 16 % 2;
    const u8* x = p.x + (first_token + odd) * p.x_stride + 16 * octet;
    int rows = tokens - odd;
    u32 copy_to = place(scratch[warp], odd, octet), first = place(scratch[warp], row, 4 * (SPARSE ? lane / 2 : lane));
    asm("" : "+l"(x), "+r"(rows), "+r"(copy_to), "+r"(first));  // else they are worked out anew in every step

    u32 sums[2][2][4] = {};
#pragma unroll 1
    for (u32 start = warp * STEP; start < K; start += WARPS * STEP) {
        // Past the end of a row, a lane reads weights that exist and meets zeros for x.
        const auto inside = [&](u32 column) { return K % STEP == 0 || start + column < K; };
        Span spans[4];
#pragma unroll
        for (int r = 0; r < 4; ++r)
            spans[r] = load_span(p, (i64)(first_channel + row) + 8 * r, start + inside(lane * SPAN) * lane * SPAN);
        const u8* from = inside(8 * octet) ? x + 2 * start : p.x;
#pragma unroll
        for (int i = 0; i < TOKENS; i += 2, from += 2 * p.x_stride)
            if (i < rows) copy_async(copy_to + i * STEP * 2, from, true, inside(8 * octet));  // as `wanted` it spills on sm_120
        commit_copies();
        __syncwarp();  // keeps ptxas from putting off the weights' loads until after the wait
        await_copies<0>();
        __syncwarp();
        multiply(sums, spans, first, lane);
        __syncwarp();
    }

#pragma unroll
    for (int i = 0; i < 16; ++i) {
        const int t = i / 8, h = i / 4 % 2, e = i % 4;
        scratch[warp].sums[8 * h + 2 * lane + e % 2][16 * t + e / 2 * 8 + row] = __uint_as_float(sums[t][h][e]);
    }
    const u32 offset = threadIdx.x % CHANNELS, channel = first_channel + offset;
    const float scale = GAIN * (GROUP ? 1 : ((const float*)p.scale)[p.per_channel ? channel : 0]);
    const float bias = p.bias ? HALF::unpack(p.bias[channel]).x : 0;
    __syncthreads();
    for (u32 token = warp; token < tokens; token += WARPS) {
        float y = 0;
        for (int w = 0; w < WARPS; ++w) y += scratch[w].sums[token][offset];
        y = y * scale + bias;
        p.out[(i64)(first_token + token) * p.n + channel] = (u16)HALF::pack(y, y);
    }
}
