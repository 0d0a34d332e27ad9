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

// The metadata words of one stage, as word[block][instruction]. `slab` is the shared address of the slab's first row.
struct Metadata {
    u32 word[2][2];

    __device__ void load(u32 slab) {
        const int lane = lane_id(), odd = lane & 1;
        const u32 row = slab + ((lane >> 2) + 16 * odd) * META_ROW + 2 * (lane & 2);
#pragma unroll
        for (int b = 0; b < 2; ++b) {
            // Rows 16 apart share their banks, so odd lanes read their two words in the other order.
            u32 first, second;
            asm volatile("ld.shared.b32 %0, [%1];" : "=r"(first) : "r"(row + 8 * b * META_ROW + 8 * odd));
            asm volatile("ld.shared.b32 %0, [%1];" : "=r"(second) : "r"(row + 8 * b * META_ROW + 8 * (1 - odd)));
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
        for (int i = 0; i < (TOKENS + 31) / 32; ++i) token[i] = o.x_scale[min(token0 + 32 * i + lane_id(), o.tokens - 1)];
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
// Applies `residual + gate * y` chunk by chunk. Each finished chunk frees the registers for two more of the residual.
template <int TOKENS>
struct Sink {
    static constexpr int COUNT = TOKENS / CHUNK_TOKENS;
    const Problem& o;
    const int first, column, remaining;  // this thread's first token, its byte in a row, and the rows left from there
    const char* row;
    Quad residual[COUNT][4], gate = {OUT::ONES, OUT::ONES};
    bool one_gate;

    __device__ Sink(const Problem& o, int token0, int feature0)
        : o(o),
          first(token0 + quad_token(0)),
          column((feature0 + quad_feature()) * OUT::BYTES),
          remaining(o.residual ? o.tokens - first : 0),
          row(o.residual + first * o.residual_stride + column),
          one_gate(item_of(token0) == item_of(token0 + TOKENS - 1)) {
        if (o.gate) gate = gate_of(token0);
        fetch(0);
    }

    __device__ u32 item_of(int token) const { return u32(min(token, o.tokens - 1)) / u32(o.tokens_per_gate); }
    __device__ Quad gate_of(int token) const { return *(const Quad*)(o.gate + item_of(token) * o.gate_stride + column); }

    __device__ void fetch(int chunk) {
        if (chunk >= COUNT) return;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            residual[chunk][i] = {0, 0};
            if (token_step(4 * chunk + i) < remaining) residual[chunk][i] = *(const Quad*)row;
            row += (token_step(i + 1) - token_step(i)) * o.residual_stride;
        }
    }

    __device__ void apply(Quad (&quads)[4], int chunk) {
        Quad gates[4] = {gate, gate, gate, gate};
        if (!one_gate) {
#pragma unroll
            for (int i = 0; i < 4; ++i) gates[i] = gate_of(first + token_step(4 * chunk + i));
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const Quad r = residual[chunk][i];
            quads[i] = {OUT::fma2(quads[i].x, gates[i].x, r.x), OUT::fma2(quads[i].y, gates[i].y, r.y)};
        }
        fetch(2 * chunk + 1);
        fetch(2 * chunk + 2);
    }
};
#else
template <int TOKENS>
struct Sink {
    __device__ Sink(const Problem&, int, int) {}
    __device__ void apply(Quad (&)[4], int) {}
};
#endif

// Starts the residual on its way to L2.
template <int TOKENS>
DEVICE void prefetch_residual(const Problem& o, int token0, int feature0) {
    if (!o.residual || feature0 >= o.features) return;
#pragma unroll 1
    for (int token = token0 + lane_id(); token < min(token0 + TOKENS, o.tokens); token += 32)
        prefetch_l2(o.residual + token * o.residual_stride + feature0 * OUT::BYTES);
}

// The whole epilogue. `add_side()` adds the low-rank term to the scaled slab. `emit(quads, token)` writes this thread's
// four quads of the CHUNK_TOKENS tokens from `token`. A warp with nothing to write still runs `add_side`.
template <int TOKENS, typename AddSide, typename Emit>
DEVICE void finish_slab(Slab<TOKENS>& slab, const Scales<TOKENS>& scales, const Problem& o, int token0, int feature0,
                        AddSide add_side, Emit emit) {
    if (HAS_SIDE) {
        scales.apply(slab, [](int) {});
        add_side();
    }
    if (feature0 >= o.features || token0 >= o.tokens) return;

    Sink<TOKENS> sink(o, token0, feature0);
    Quad quads[4];
    const auto pack = [&](int i) {
        quads[i % 4] = make_quad(slab.at(i, 0), slab.at(i, 1), slab.at(i, 2), slab.at(i, 3));
        if (i % 4 < 3) return;
        sink.apply(quads, i / 4);
        emit(quads, token0 + i / 4 * CHUNK_TOKENS);
    };
    if (HAS_SIDE) {
#pragma unroll
        for (int i = 0; i < TOKENS / 4; ++i) pack(i);
    } else {
        scales.apply(slab, pack);
    }
}

DEVICE void store_chunk(const Quad* quads, const Problem& o, int token0, int feature0) {
    const int first = token0 + quad_token(0);
    char* const row = o.out + first * o.out_stride + (feature0 + quad_feature()) * OUT::BYTES;
#pragma unroll
    for (int i = 0; i < 4; ++i)
        if (token_step(i) < o.tokens - first) *(Quad*)(row + token_step(i) * o.out_stride) = quads[i];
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
