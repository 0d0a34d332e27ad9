// The per-token quantizer: prologue, rotation, absmax and rounding in one pass. A token stays in
// registers; each warp takes SPANS spans of 256 features, 8 to a lane.
//
// Macros: IN and MOD (types of x and of scale and shift), K (features out), HEAD (how many of them come from `head`),
// WARPS (for a token), SPANS, TOKENS (in a block; 1 unless WARPS is), ACT and NORM (codes of prologue.py), GATED,
// SCALE, SHIFT, ROTATION, STATIC_SCALE, and CODES (0: IN, unscaled; 1: INT8; 2: E4M3).

struct Params {
    const u8 *x, *head, *scale, *shift;
    const float* static_scale;
    u8* codes;
    float* scales;
    i64 x_stride, head_stride, scale_stride, shift_stride;  // in elements
    int tokens, tokens_per_scale, tokens_per_shift;
    float eps, offset;
};

constexpr int OWN = K - HEAD;
// The MMA cuts its inputs to 10 bits of mantissa, which loses 0.035% on average at each step; 16-bit input that
// nothing was done to passes the first step whole. The loss is made up in the scale.
constexpr float GAIN = !ROTATION ? 1.f : ACT || NORM || SCALE || SHIFT ? 1.0007f : 1.00035f;

template <class T> DEVICE void widen(uint4 raw, float (&v)[8]) {
    const u32 pairs[4] = {raw.x, raw.y, raw.z, raw.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const float2 both = T::unpack(pairs[i]);
        v[2 * i] = both.x, v[2 * i + 1] = both.y;
    }
}

template <class T> DEVICE void load8(const u8* base, i64 index, float (&v)[8]) {
    if constexpr (T::BYTES == 2) {
        widen<T>(*(const uint4*)(base + 2 * index), v);
    } else {
        *(float4*)v = *(const float4*)(base + 4 * index);
        *(float4*)(v + 4) = *(const float4*)(base + 4 * index + 16);
    }
}

// Relative error 2^-11, near zero too: under half a step of either 16-bit type.
DEVICE float fast_tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float sigmoid(float x) {
    float y = x * -1.44269504f;
    asm("{ ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 0f3F800000; rcp.approx.ftz.f32 %0, %0; }" : "+f"(y));
    return y;
}

DEVICE float gelu(float x) { return 0.5f * x * (1.f + erff(x * 0.70710678f)); }

// `second` is the value in the second half of a gated input.
DEVICE float activate(float x, float second) {
    if (ACT == 1) return fmaf(0.5f * x, fast_tanh(x * fmaf(x * x, 0.0356774081f, 0.7978845608f)), 0.5f * x);
    if (ACT == 2) return x * sigmoid(x);
    if (ACT == 3) return gelu(x);
    if (ACT == 4) return x * sigmoid(x) * second;
    if (ACT == 5) return 100.f * fast_tanh(0.25f * second) * sigmoid(second) * fast_tanh(0.04f * x);
    if (ACT == 6) return x * gelu(second);
    return x;
}

// Unlike fmaxf it keeps a NaN, which then reaches the token's scale and its output.
DEVICE float max_nan(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

// The block's sum, or its maximum of values that are not negative. Each SLOT serves one call.
template <bool MAX, int SLOT> DEVICE float reduce(float value) {
    __shared__ float partial[WARPS];
    auto across_warp = [](float v) {
        // Such floats order as their bits do, with NaN on top.
        if (MAX) return __uint_as_float(__reduce_max_sync(0xffffffff, __float_as_uint(v)));
#pragma unroll
        for (int distance = 16; distance; distance /= 2) v += __shfl_xor_sync(0xffffffff, v, distance);
        return v;
    };
    value = across_warp(value);
    if (WARPS == 1) return value;
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
    __syncthreads();
    return across_warp(threadIdx.x % 32 < WARPS ? partial[threadIdx.x % 32] : 0.f);
}

// The rotation applies the 4x4 matrix to each base-4 digit of a feature's index. One Mixer step is a TF32 matrix
// product over two digits, a value's place among four registers and (if BOTH) its lane's place in a quad. The
// product comes out transposed, which puts the other two digits in those places; a second step restores the order.
template <bool BOTH> struct Mixer {
    u32 matrix[2][4];

    __device__ Mixer() {
        const int lane = threadIdx.x % 32;
        auto entry = [](int difference) { return difference == 3 ? -0.5f : 0.5f; };
        const int quad = lane / 8 ^ lane % 4;
        const float outer = BOTH ? entry(quad) : quad == 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) matrix[i / 4][i % 4] = __float_as_uint(outer * entry((lane / 4 % 2 + i % 2 * 2) ^ i / 2));
    }

    __device__ void step(float (&v)[8]) const {
        float d[2][4] = {};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const u32* a = matrix[i % 2];
            float* c = d[i / 2];
            asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(__float_as_uint(v[2 * i])), "r"(__float_as_uint(v[2 * i + 1])));
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) v[i] = d[i / 2 % 2][i / 4 * 2 + i % 2];
    }
};

DEVICE u32 four_codes(const float* v, float inverse) {
#if CODES == 2
    u32 codes;
    asm("{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, %2, %1; cvt.rn.satfinite.e4m3x2.f32 b, %4, %3; mov.b32 %0, {a, b}; }"
        : "=r"(codes) : "f"(v[0] * inverse), "f"(v[1] * inverse), "f"(v[2] * inverse), "f"(v[3] * inverse));
    return codes;
#else
    // Adding 1.5 * 2^23 rounds to nearest even and leaves the integer in the low byte.
    auto code = [&](int i) { return __float_as_uint(fmaf(v[i], inverse, 12582912.f)); };
    return __byte_perm(__byte_perm(code(0), code(1), 0x40), __byte_perm(code(2), code(3), 0x40), 0x5410);
#endif
}

#define EACH_SPAN _Pragma("unroll") for (int s = 0, column = first; s < SPANS; ++s, column += 256 * WARPS)
#define EACH_VALUE _Pragma("unroll") for (int i = 0; i < 8; ++i)

extern "C" __global__ void __launch_bounds__(32 * WARPS * TOKENS) w8a8_act_quant(const __grid_constant__ Params p) {
    const int token = blockIdx.x * TOKENS + (TOKENS > 1 ? threadIdx.x / 32 : 0), lane = threadIdx.x % 32;
    // Lanes are shuffled within a span so that the digits fall where Mixer wants them.
    const int first = threadIdx.x / 32 % WARPS * 256 + lane / 8 * 64 + lane % 4 * 16 + lane / 4 % 2 * 8;
    auto inside = [](int s, int column) { return (s + 1) * 256 * WARPS <= K || column < K; };
    grid_dependency_release();
    grid_dependency_wait();
    if (TOKENS > 1 && token >= p.tokens) return;

    uint4 raw[SPANS], second[SPANS];
    EACH_SPAN {
        raw[s] = second[s] = make_uint4(0, 0, 0, 0);
        const bool own = !HEAD || column >= HEAD;
        const u8* from = own ? p.x + 2 * (token * p.x_stride + column - HEAD) : p.head + 2 * (token * p.head_stride + column);
        if (inside(s, column)) raw[s] = *(const uint4*)from;
        if (GATED && own && inside(s, column)) second[s] = *(const uint4*)(from + 2 * OWN);
    }
    float v[SPANS][8];
    EACH_SPAN {
        float other[8];
        widen<IN>(raw[s], v[s]);
        widen<IN>(second[s], other);
        if (ACT && (!HEAD || column >= HEAD)) EACH_VALUE v[s][i] = activate(v[s][i], other[i]);
    }

    if (NORM == 1) {
        float sum = 0.f;
        EACH_SPAN EACH_VALUE sum += v[s][i];
        const float mean = reduce<false, 0>(sum) * (1.f / K);
        EACH_SPAN if (inside(s, column)) EACH_VALUE v[s][i] -= mean;
    }
    if (NORM) {
        float squares = 0.f;
        EACH_SPAN EACH_VALUE squares = fmaf(v[s][i], v[s][i], squares);
        const float factor = rsqrtf(reduce<false, 1>(squares) * (1.f / K) + p.eps);
        EACH_SPAN EACH_VALUE v[s][i] *= factor;
    }
    if (SCALE || SHIFT) {
        const i64 scale_row = SCALE ? token / p.tokens_per_scale * p.scale_stride : 0;
        const i64 shift_row = SHIFT ? token / p.tokens_per_shift * p.shift_stride : 0;
        EACH_SPAN if (inside(s, column)) {
            float scale[8], shift[8];
            if (SCALE) load8<MOD>(p.scale, scale_row + column, scale);
            if (SHIFT) load8<MOD>(p.shift, shift_row + column, shift);
            EACH_VALUE v[s][i] = fmaf(v[s][i], SCALE ? scale[i] + p.offset : 1.f, SHIFT ? shift[i] : 0.f);
        }
    }
    if (ROTATION) {
        const Mixer<(ROTATION >= 64)> inner;
        const Mixer<(ROTATION >= 256)> outer;
        EACH_SPAN {
            inner.step(v[s]);
            outer.step(v[s]);
        }
    }

    u8* const row = p.codes + (i64)token * K * (CODES ? 1 : 2);
    if (!CODES || STATIC_SCALE) EACH_SPAN EACH_VALUE v[s][i] *= GAIN;
    if (!CODES) {
        EACH_SPAN if (inside(s, column))
            *(uint4*)(row + 2 * column) = make_uint4(IN::pack(v[s][0], v[s][1]), IN::pack(v[s][2], v[s][3]),
                                                     IN::pack(v[s][4], v[s][5]), IN::pack(v[s][6], v[s][7]));
        return;
    }
    float scale;
    if (STATIC_SCALE) {
        scale = *p.static_scale;
    } else {
        float largest = 0.f;
        EACH_SPAN EACH_VALUE largest = max_nan(largest, fabsf(v[s][i]));
        scale = max_nan(reduce<true, 2>(largest) * (CODES == 2 ? 1.f / 448 : 1.f / 127), 1e-30f);
    }
    if (threadIdx.x % (32 * WARPS) == 0) p.scales[token] = STATIC_SCALE ? scale : scale * GAIN;
    const float inverse = __fdividef(1.f, scale);
    EACH_SPAN if (inside(s, column)) *(uint2*)(row + column) = make_uint2(four_codes(v[s], inverse), four_codes(v[s] + 4, inverse));
}
