// out = x W^T + bias for a few tokens of 16-bit floats, with W in any weight-only format (see packing.py).
//
// Time goes to reading W, so every byte of it travels once, straight into the registers that the tensor cores read.
// A block owns 16 * TILES channels and 16 tokens. Its warps split K between them and add their sums up in a fixed
// order, so there is no workspace and no atomic, and results repeat exactly.
//
// A sum over K may be taken in any order. So each of the four lanes that share a row takes SPAN consecutive columns
// of both W and x, and hands them to the instruction as if they were the scattered ones that it asks for.
//
// Macros: HALF (bf16, f16), BITS (4, 5, 6, 8), GROUP (columns to a scale, or 0 for the whole row), SPARSE, TILES.

constexpr bool BRAIN = HALF::ONES == bf16::ONES;
constexpr int MANTISSA = BRAIN ? 7 : 10;
constexpr int SPAN = BITS == 8 && !SPARSE ? 16 : 32;
constexpr int STORED = SPARSE ? SPAN / 2 : SPAN;           // values that a lane reads of a row in one step
constexpr int WORDS = STORED * (BITS == 8 ? 8 : 4) / 32;
constexpr int CHANNELS = 16 * TILES;
constexpr int TOKENS = 16;
constexpr int PITCH = CHANNELS + 4;                        // keeps the accumulators' stores in different banks

struct Params {
    const u8* x;       // [M, K]
    const u8* codes;   // [N, row_bytes]
    const void* scale; // bf16 [N, ceil(K / GROUP)], or float [N] or [1]
    const u8* zero;    // like the groups' scales; dense INT4 only
    const u8* meta;    // [N, K / 8]
    const u16* bias;   // [N] or null
    u16* out;          // [M, N]
    i64 x_stride;      // in bytes
    int m, n, k, row_bytes, scale_stride;
};

// What a lane holds of one row during one step.
struct Span {
    u32 words[WORDS];
    u32 signs, tops;   // the bit planes of FP5 and FP6
    uint4 meta;        // of all four lanes
    u32 scale, zero;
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
    if (!GROUP) return pair;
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

// Weights are read once: keeping them out of L1 leaves it to x, which every block reads.
DEVICE void stream(u32 (&to)[4], const u8* from) {
    asm volatile("ld.global.nc.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(from));
}

DEVICE void stream(u32 (&to)[2], const u8* from) {
    asm volatile("ld.global.nc.L1::no_allocate.v2.b32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(from));
}

template <typename T> DEVICE T read(const void* base, i64 bytes) { return __ldg((const T*)((const u8*)base + bytes)); }

DEVICE Span load_span(const Params& p, int channel, u32 column) {
    Span span;
    const u8* row = p.codes + (i64)channel * p.row_bytes;
    stream(span.words, row + column / SPAN * WORDS * 4);
#if PREFETCH
    if (column + blockDim.x / 8 * SPAN * PREFETCH < p.k) prefetch_l2(row + (column / SPAN + blockDim.x / 8 * PREFETCH) * WORDS * 4);
#endif
    if (BITS == 5 || BITS == 6) span.signs = read<u32>(row, p.row_bytes / BITS * 4 + column / 8);
    if (BITS == 6) span.tops = read<u32>(row, p.row_bytes / BITS * 5 + column / 8);
    if (SPARSE) span.meta = read<uint4>(p.meta, (i64)channel * (p.k / 8) + column / 128 * 16);
    const i64 group = (i64)channel * p.scale_stride + (GROUP ? column / GROUP : 0);
    if (GROUP) span.scale = read<u16>(p.scale, group * 2);
    span.zero = BITS == 4 && !SPARSE ? read<u8>(p.zero, group) : 8;
    return span;
}

// The B operand for eight columns of each lane's span, or zeros. `x` is at the first lane's eight.
DEVICE uint4 load_tokens(const u8* x, int lane, bool wanted) {
    if (!SPARSE && !wanted) return uint4{};
#if FAKE
    if (!SPARSE) return read<uint4>(x, lane * 16);
#endif
    if (!SPARSE) return read<uint4>(x, lane * SPAN * 2);
    // A group of four is shared by two lanes here, whereas one lane holds both of its weights.
    const uint4 a = read<uint4>(x, lane / 2 * SPAN * 2), b = read<uint4>(x, (2 + lane / 2) * SPAN * 2);
    return lane % 2 ? uint4{a.y, b.y, a.w, b.w} : uint4{a.x, b.x, a.z, b.z};
}

// ---- Tensor cores: d [16 channels, 8 tokens] += a b ----

#define TYPES(name) ".row.col.f32." name "." name ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
#define SUMS "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
#define DENSE(name) \
    asm("mma.sync.aligned.m16n8k16" TYPES(name) "{%8, %9}, {%0, %1, %2, %3};" \
        : SUMS : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
#define PRUNED(name) \
    asm("mma.sp::ordered_metadata.sync.aligned.m16n8k32" TYPES(name) "{%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;" \
        : SUMS : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(b.z), "r"(b.w), "r"(meta), "n"(SELECTOR))

DEVICE void mma(float (&d)[4], uint4 a, u32 b0, u32 b1) {
    if (BRAIN) DENSE("bf16"); else DENSE("f16");
}

template <int SELECTOR> DEVICE void mma_sparse(float (&d)[4], uint4 a, uint4 b, u32 meta) {
    if (BRAIN) PRUNED("bf16"); else PRUNED("f16");
}

DEVICE uint4 operand(const Span& upper, const Span& lower, int i) {
    return uint4{unpack(upper, i), unpack(lower, i), unpack(upper, i + 1), unpack(lower, i + 1)};
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS) weight_only(const Params p) {
    extern __shared__ float partial[];  // [warps, TOKENS, PITCH]
    const int warp = threadIdx.x / 32, warps = blockDim.x / 32, row = threadIdx.x % 32 / 4, lane = threadIdx.x % 4;
    // Blocks that share weights are neighbours, so that all but one of them find the weights in L2.
    const int token_blocks = (p.m + TOKENS - 1) / TOKENS;
    const int first_token = blockIdx.x % token_blocks * TOKENS, first_channel = blockIdx.x / token_blocks * CHANNELS;
    const int tokens = min(p.m - first_token, TOKENS);
    const u8* x[2];
    for (int h = 0; h < 2; ++h) x[h] = p.x + min(first_token + 8 * h + row, p.m - 1) * p.x_stride;

    float sums[TILES][2][4] = {};
#pragma unroll UNROLL
    for (int start = warp * 4 * SPAN; start < p.k; start += warps * 4 * SPAN) {
        // Past the edges of W, a lane reads weights that exist, and meets zeros in x or has its sums dropped.
        const int column = start + lane * SPAN;
        Span spans[TILES][2];
#pragma unroll
        for (int r = 0; r < 2 * TILES; ++r)
            spans[r / 2][r % 2] = load_span(p, min(first_channel + 8 * r + row, p.n - 1), min(column, p.k - SPAN));
#pragma unroll
        for (int j = 0; j < SPAN / 8; ++j) {
            uint4 b[2];
#pragma unroll
            for (int h = 0; h < 2; ++h)
                b[h] = load_tokens(x[h] + (start + (FAKE && !SPARSE ? 32 : 8) * j) * 2, lane, 8 * h + row < tokens && column < p.k);
#pragma unroll
            for (int t = 0; t < TILES; ++t) {
                const Span &upper = spans[t][0], &lower = spans[t][1];
                if constexpr (SPARSE) {
                    const uint4 a = operand(upper, lower, 2 * j);
                    const u32 meta = positions(upper, lower, j / 2, lane);
#pragma unroll
                    for (int h = 0; h < 2; ++h) (j % 2 ? mma_sparse<1> : mma_sparse<0>)(sums[t][h], a, b[h], meta);
                } else {
                    const uint4 early = operand(upper, lower, 4 * j), late = operand(upper, lower, 4 * j + 2);
#pragma unroll
                    for (int h = 0; h < 2; ++h) mma(sums[t][h], early, b[h].x, b[h].y), mma(sums[t][h], late, b[h].z, b[h].w);
                }
            }
        }
    }

#pragma unroll
    for (int i = 0; i < TILES * 8; ++i) {
        const int t = i / 8, h = i / 4 % 2, e = i % 4;
        partial[(warp * TOKENS + 8 * h + 2 * lane + e % 2) * PITCH + 16 * t + e / 2 * 8 + row] = sums[t][h][e];
    }
    __syncthreads();
    for (int i = threadIdx.x; i < tokens * CHANNELS; i += blockDim.x) {
        const int token = i / CHANNELS, channel = first_channel + i % CHANNELS;
        if (channel >= p.n) continue;
        float y = 0;
        for (int w = 0; w < warps; ++w) y += partial[(w * TOKENS + token) * PITCH + i % CHANNELS];
        if (!GROUP) y *= ((const float*)p.scale)[channel * p.scale_stride];
        if (p.bias) y += HALF::unpack(p.bias[channel]).x;
        p.out[(i64)(first_token + token) * p.n + channel] = (u16)HALF::pack(y, y);
    }
}
