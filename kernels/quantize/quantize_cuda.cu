// The per-token quantizer: prologue, rotation, absmax and rounding in one pass. A token stays in
// registers; each warp takes SPANS spans of 256 features, 8 to a lane.
//
// Macros: IN and MOD (types of x and of scale and shift), K (features out), HEAD (how many of them come from `head`),
// WARPS (for a token), SPANS, TOKENS (in a block; 1 unless WARPS is), ACT and NORM (codes of prologue.py), GATED,
// SCALE, SHIFT, ROTATION, STATIC_SCALE, CODES (0: IN, divided by HEADROOM; 1: INT8; 2: E4M3), and EXACT (for
// weights: no step is approximate).

constexpr int OWN = K - HEAD;
// Rotating by shuffles is exact, and slower than by TF32 products, which Turing lacks.
constexpr bool SHUFFLES = TURING || EXACT || IN::BYTES == 4;
// The MMA cuts its inputs to 10 bits of mantissa, which loses 0.035% on average at each step; 16-bit input that
// nothing was done to passes the first step whole. The loss is made up in the scale.
constexpr float GAIN = !ROTATION || SHUFFLES ? 1.f : ACT || NORM || SCALE || SHIFT ? 1.0007f : 1.00035f;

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

// Of values that are not negative. Unlike fmaxf it keeps a NaN, which then reaches the token's scale and its output.
DEVICE float max_nan(float a, float b) {
#if TURING
    return __uint_as_float(max(__float_as_uint(a), __float_as_uint(b)));  // such floats order as their bits do
#else
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#endif
}

DEVICE float max_lanes(float v) {
#if TURING
#pragma unroll
    for (int distance = 16; distance; distance /= 2) v = max_nan(v, __shfl_xor_sync(0xffffffff, v, distance));
    return v;
#else
    return __uint_as_float(__reduce_max_sync(0xffffffff, __float_as_uint(v)));
#endif
}

// The block's sum, or its maximum of values that are not negative. Each SLOT serves one call.
template <bool MAX, int SLOT> DEVICE float reduce(float value) {
    __shared__ float partial[WARPS];
    auto across_warp = [](float v) { return MAX ? max_lanes(v) : sum_lanes(v); };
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

// The same for a warp whose lanes hold a span in order. The 4x4 matrix gives each value half the sum of its four,
// less the one opposite it.
DEVICE void rotate_by_shuffles(float (&v)[8]) {
    auto across = [](float value, int lanes) { return __shfl_xor_sync(0xffffffff, value, lanes); };
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
        const float a = v[i], b = v[i + 1], c = v[i + 2], d = v[i + 3], half = 0.5f * ((a + d) + (b + c));
        v[i] = half - d, v[i + 1] = half - c, v[i + 2] = half - b, v[i + 3] = half - a;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {  // the second digit is a bit of the register and a bit of the lane
        const float c = across(v[i], 1), d = across(v[i + 4], 1), half = 0.5f * ((v[i] + d) + (v[i + 4] + c));
        v[i] = half - d, v[i + 4] = half - c;
    }
#pragma unroll
    for (int low = 2; low * 32 <= ROTATION; low *= 4)
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const float opposite = across(v[i], 3 * low), pair = v[i] + opposite;
            v[i] = 0.5f * (pair + across(pair, low)) - opposite;
        }
}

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

extern "C" __global__ void __launch_bounds__(32 * WARPS * TOKENS) w8a8_quantize(const __grid_constant__ Params p) {
    const int token = blockIdx.x * TOKENS + (TOKENS > 1 ? threadIdx.x / 32 : 0), lane = threadIdx.x % 32;
    // Lanes are shuffled within a span so that the digits fall where Mixer wants them.
    const int first = threadIdx.x / 32 % WARPS * 256 + (SHUFFLES ? 8 * lane : lane / 8 * 64 + lane % 4 * 16 + lane / 4 % 2 * 8);
    auto inside = [](int s, int column) { return (s + 1) * 256 * WARPS <= K || column < K; };
    grid_dependency_release();
    grid_dependency_wait();
    if (TOKENS > 1 && token >= p.tokens) return;

    Octet<IN> raw[SPANS] = {}, second[SPANS] = {};
    EACH_SPAN {
        const bool own = !HEAD || column >= HEAD;
        const IN::Bits* from = own ? p.x + (token * p.x_stride + column - HEAD) : p.head + (token * p.head_stride + column);
        if (inside(s, column)) raw[s] = Octet<IN>::at(from);
        if (GATED && own && inside(s, column)) second[s] = Octet<IN>::at(from + OWN);
    }
    float v[SPANS][8];
    EACH_SPAN {
        float other[8];
        raw[s].widen(v[s]);
        second[s].widen(other);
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
            if (SCALE) Octet<MOD>::at(p.scale + scale_row + column).widen(scale);
            if (SHIFT) Octet<MOD>::at(p.shift + shift_row + column).widen(shift);
            EACH_VALUE v[s][i] = fmaf(v[s][i], SCALE ? scale[i] + p.offset : 1.f, SHIFT ? shift[i] : 0.f);
        }
    }
    if constexpr (ROTATION && SHUFFLES) {
        EACH_SPAN rotate_by_shuffles(v[s]);
    } else if constexpr (ROTATION != 0) {
        const Mixer<(ROTATION >= 64)> inner;
        const Mixer<(ROTATION >= 256)> outer;
        EACH_SPAN {
            inner.step(v[s]);
            outer.step(v[s]);
        }
    }

    u8* const row = p.codes + (i64)token * K * (CODES ? 1 : IN::BYTES);
    if (!CODES || STATIC_SCALE) EACH_SPAN EACH_VALUE v[s][i] *= GAIN / HEADROOM;
    if (!CODES) {
        EACH_SPAN if (inside(s, column)) Octet<IN>::of(v[s]).store((IN::Bits*)row + column);
        return;
    }
    float scale;
    if (STATIC_SCALE) {
        scale = *p.static_scale;
    } else {
        float largest = 0.f;
        EACH_SPAN EACH_VALUE largest = max_nan(largest, fabsf(v[s][i]));
        constexpr float LIMIT = CODES == 2 ? 448 : 127;
        largest = reduce<true, 2>(largest);
        scale = max_nan(EXACT ? largest / LIMIT : largest * (1 / LIMIT), 1e-30f);
    }
    if (threadIdx.x % (32 * WARPS) == 0) p.scales[token] = STATIC_SCALE ? scale : scale * GAIN;
    if (EXACT) EACH_SPAN EACH_VALUE v[s][i] /= scale;
    const float inverse = EXACT ? 1.f : __fdividef(1.f, scale);
    EACH_SPAN if (inside(s, column)) *(uint2*)(row + column) = make_uint2(four_codes(v[s], inverse), four_codes(v[s] + 4, inverse));
}
