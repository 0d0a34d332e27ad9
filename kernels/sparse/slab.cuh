// What the two 2:4 kernels share: the layout of a warp's results, the metadata fragment and the epilogue.
//
//   out = residual + gate * (x_scale * w_scale * (x @ w^T) + bias + t @ up^T)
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

// Strides are in bytes. `bias`, `gate` and `residual` have the output's type, and each may be null.
struct Problem {
    char* out;
    const float* x_scale;
    const float* w_scale;
    const char* bias;
    const char* gate;
    const char* residual;
    i64 out_stride, gate_stride, residual_stride;
    int tokens_per_gate;
    int tokens, features, k, rank;
    int w_scale_stride;  // in elements: 0 for one scale a tensor
    int band;            // see TileIndex
};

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
DEVICE float load_as_float(const char* base, int index) { return OUT::unpack(((const u16*)base)[index]).x; }
#else
DEVICE float load_as_float(const char* base, int index) { return ((const float*)base)[index]; }
#endif

// A slab's scales and bias, spread over the warp's lanes: few enough registers to load ahead of the main loop.
template <int TOKENS>
struct Scales {
    float token[(TOKENS + 31) / 32], weight, bias;

    __device__ Scales(const Problem& o, int token0, int feature0) {
#pragma unroll
        for (int i = 0; i < (TOKENS + 31) / 32; ++i)
            token[i] = o.x_scale[min(token0 + 32 * i + lane_id(), o.tokens - 1)];
        const int feature = min(feature0 + lane_id(), o.features - 1);
        weight = o.w_scale[feature * o.w_scale_stride];
        bias = o.bias ? load_as_float(o.bias, feature) : 0.0f;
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
    const Problem& o;
    const int token0, column;
    const bool uniform;  // whether one row of the gate serves every token, as in all but a batch's few seams
    const Quad first;

    __device__ Gate(const Problem& o, int token0, int tokens, int feature0)
        : o(o),
          token0(token0),
          column((min(feature0, o.features - SLAB) + quad_feature()) * OUT::BYTES),
          uniform(item_of(token0) == item_of(token0 + tokens - 1)),
          first(o.gate ? gate_of(token0) : Quad{OUT::ONES, OUT::ONES}) {}

    __device__ u32 item_of(int token) const { return u32(min(token, o.tokens - 1)) / u32(o.tokens_per_gate); }
    __device__ Quad gate_of(int token) const {
        return *(const Quad*)(o.gate + item_of(token) * o.gate_stride + column);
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
            const Quad r = o.residual ? residual(i) : Quad{0, 0};
            quads[i] = {OUT::fma2(quads[i].x, gates[i].x, r.x), OUT::fma2(quads[i].y, gates[i].y, r.y)};
        }
    }
};
#else
struct Gate {
    __device__ Gate(const Problem&, int, int, int) {}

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
DEVICE void store_chunk(const Quad (&quads)[4], int chunk, const Problem& o, int token0, int feature0) {
    const int first = token0 + quad_token(4 * chunk), left = feature0 < o.features ? o.tokens - first : 0;
    char* const row = o.out + first * o.out_stride + (feature0 + quad_feature()) * OUT::BYTES;
#pragma unroll
    for (int i = 0; i < 4; ++i)
        if (token_step(i) < left) *(Quad*)(row + token_step(i) * o.out_stride) = quads[i];
}

// Tiles are visited in bands of `band` feature tiles, so that those in flight together share operands in L2.
struct TileIndex {
    int feature, token;

    __device__ TileIndex(int index, int feature_tiles, int token_tiles, int band) {
        const int first = index / (band * token_tiles) * band, within = index - first * token_tiles;
        const int width = min(band, feature_tiles - first);
        feature = first + within % width;
        token = within / width;
    }
};
