// What the two 2:4 kernels share: the layout of a warp's results, the metadata fragment and the epilogue.
//
//   out = residual + gate * (a_scale * b_scale * (x @ w^T) + bias + t @ up^T)
//
// Tensor cores take only their A operand sparse, so the kernels compute w @ x^T: features are the instruction's rows
// and tokens its columns. A warp owns "slabs" of 32 features. Row 8j + g of a slab in shared memory holds feature
// 4g + j, which leaves every thread with four consecutive features of each of its tokens (a "quad"). The output is
// then row-major with no transpose.
//
// Macros: OUT (bf16, f16 or f32), HALF_OUT (whether it has 16 bits), HAS_SIDE (the low-rank term), HAS_SINK (gate and
// residual).

static_assert(HALF_OUT == (OUT::BYTES == 2), "HALF_OUT describes OUT");
static_assert(HALF_OUT || !(HAS_SIDE || HAS_SINK), "only 16-bit outputs have the fused terms");

constexpr int BLOCK_FEATURES = 256;
constexpr int SLAB = 32;
constexpr int STEP_K = 128;  // input features a pipeline stage covers: two instructions deep
constexpr int VALUE_ROW = STEP_K / 2;
constexpr int META_ROW = STEP_K / 8;
constexpr int STEP_RANK = 32;
constexpr int CHUNK_TOKENS = 16;

// Two 16-row instruction blocks. They hold int32 sums first and the bits of floats once scaled. Block b takes the
// 8-row groups b and b + 2, since wgmma can only step through row groups at one fixed stride.
template <int TOKENS>
struct Slab {
    u32 acc[2][TOKENS / 2];

    // Feature j of the quad for this thread's i-th token.
    __device__ u32& at(int i, int j) { return acc[j & 1][4 * (i >> 1) + (j & 2) + (i & 1)]; }
};

DEVICE int lane_id() { return threadIdx.x & 31; }
DEVICE int quad_feature() { return lane_id() & ~3; }
DEVICE int token_step(int i) { return 8 * (i >> 1) + (i & 1); }  // from a thread's first token to its i-th
DEVICE int quad_token(int i) { return 2 * (lane_id() & 3) + token_step(i); }

// The metadata words of one step, as word[block][instruction].
struct Metadata {
    u32 word[2][2];

    // `slab` is the shared address of the step's bytes in the slab's first row; rows are PITCH bytes apart.
    template <int PITCH>
    __device__ void load(u32 slab) {
        const int lane = lane_id(), odd = lane & 1;
        const u32 row = slab + ((lane >> 2) + 16 * odd) * PITCH + 2 * (lane & 2);
#pragma unroll
        for (int b = 0; b < 2; ++b) {
            // Rows 16 apart share their banks, so odd lanes read their two words in the other order.
            u32 first, second;
            asm volatile("ld.shared.b32 %0, [%1];" : "=r"(first) : "r"(row + 8 * b * PITCH + 8 * odd));
            asm volatile("ld.shared.b32 %0, [%1];" : "=r"(second) : "r"(row + 8 * b * PITCH + 8 * (1 - odd)));
            word[b][0] = odd ? second : first;
            word[b][1] = odd ? first : second;
        }
    }
};

#if HALF_OUT
DEVICE float as_float(u16 bits) { return OUT::unpack(bits).x; }
#else
DEVICE float as_float(float value) { return value; }
#endif

// A slab's scales and bias, spread over the warp's lanes: few enough registers to load ahead of the main loop.
template <int TOKENS>
struct Scales {
    float token[(TOKENS + 31) / 32], weight, bias;

    __device__ Scales(const Params& p, int token0, int feature0) {
#pragma unroll
        for (int i = 0; i < (TOKENS + 31) / 32; ++i)
            token[i] = p.a_scale[min(token0 + 32 * i + lane_id(), p.m - 1)];
        const int feature = min(feature0 + lane_id(), p.n - 1);
        weight = p.b_scale[feature * p.b_scale_stride];
        bias = p.bias ? as_float(p.bias[feature]) : 0.0f;
    }

    // Turns the slab's sums into floats in token order, calling `done(i)` as soon as this thread's i-th token is ready.
    template <typename Done>
    __device__ void apply(Slab<TOKENS>& slab, Done done) const {
        float weights[4], biases[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            weights[j] = __shfl_sync(~0u, weight, quad_feature() + j);
            biases[j] = __shfl_sync(~0u, bias, quad_feature() + j);
        }
#pragma unroll
        for (int i = 0; i < TOKENS / 4; ++i) {
            const float scale = __shfl_sync(~0u, token[i / 8], quad_token(i % 8));
            // Volatile keeps the order. Left to itself, the compiler starts on every token at once and spills.
#pragma unroll
            for (int j = 0; j < 4; ++j)
                asm volatile("cvt.rn.f32.s32 %0, %0; mul.rn.f32 %0, %0, %1; fma.rn.f32 %0, %0, %2, %3;"
                             : "+r"(slab.at(i, j))
                             : "f"(scale), "f"(weights[j]), "f"(biases[j]));
            done(i);
        }
    }
};

#if HALF_OUT
using Quad = uint2;

DEVICE Quad make_quad(u32 a, u32 b, u32 c, u32 d) {
    return {OUT::pack(__uint_as_float(a), __uint_as_float(b)), OUT::pack(__uint_as_float(c), __uint_as_float(d))};
}
#else
using Quad = uint4;

DEVICE Quad make_quad(u32 a, u32 b, u32 c, u32 d) { return {a, b, c, d}; }
#endif

#if HAS_SINK
// Computes `residual + gate * y` for a slab of `tokens` tokens.
struct Gate {
    const Params& p;
    const int token0, column;
    const bool uniform;  // whether one row of the gate serves every token, as in all but a batch's few seams
    const Quad first;

    __device__ Gate(const Params& p, int token0, int tokens, int feature0)
        : p(p),
          token0(token0),
          column(min(feature0, p.n - SLAB) + quad_feature()),
          uniform(item_of(token0) == item_of(token0 + tokens - 1)),
          first(p.gate ? gate_of(token0) : Quad{OUT::ONES, OUT::ONES}) {}

    __device__ u32 item_of(int token) const { return u32(min(token, p.m - 1)) / u32(p.tokens_per_gate); }
    __device__ Quad gate_of(int token) const {
        return *(const Quad*)(p.gate + item_of(token) * p.gate_stride + column);
    }

    // `residual(i)` gives the i-th quad of this chunk's residual. It is called only if there is one.
    template <typename Residual>
    __device__ void apply(Quad (&quads)[4], int chunk, Residual residual) const {
        Quad gates[4] = {first, first, first, first};
        if (!uniform) {
#pragma unroll
            for (int i = 0; i < 4; ++i) gates[i] = gate_of(token0 + quad_token(4 * chunk + i));
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const Quad r = p.residual ? residual(i) : Quad{0, 0};
            quads[i] = {OUT::fma2(quads[i].x, gates[i].x, r.x), OUT::fma2(quads[i].y, gates[i].y, r.y)};
        }
    }
};
#else
struct Gate {
    __device__ Gate(const Params&, int, int, int) {}

    template <typename Residual>
    __device__ void apply(Quad (&)[4], int, Residual) const {}
};
#endif

// Scales a slab, lets `add_side()` add the low-rank term, and rounds. `emit(quads, chunk)` is given this thread's four
// quads of each CHUNK_TOKENS tokens in turn.
template <int TOKENS, typename AddSide, typename Emit>
DEVICE void finish_slab(Slab<TOKENS>& slab, const Scales<TOKENS>& scales, AddSide add_side, Emit emit) {
    Quad quads[4];
    const auto pack = [&](int i) {
        quads[i % 4] = make_quad(slab.at(i, 0), slab.at(i, 1), slab.at(i, 2), slab.at(i, 3));
        if (i % 4 == 3) emit(quads, i / 4);
    };
    if (HAS_SIDE) {
        scales.apply(slab, [](int) {});
        add_side();
#pragma unroll
        for (int i = 0; i < TOKENS / 4; ++i) pack(i);
    } else {
        scales.apply(slab, pack);
    }
}

// Writes this thread's quads of one chunk of a slab straight to the output.
DEVICE void store_chunk(const Quad (&quads)[4], int chunk, const Params& p, int token0, int feature0) {
    const int first = token0 + quad_token(4 * chunk), left = feature0 < p.n ? p.m - first : 0;
    OUT::Bits* const row = p.out + first * p.out_stride + feature0 + quad_feature();
#pragma unroll
    for (int i = 0; i < 4; ++i)
        if (token_step(i) < left) *(Quad*)(row + token_step(i) * p.out_stride) = quads[i];
}
