// 2:4 INT8 GEMM on mma.sp, for every card from Ampere on. Layouts and the formula are in sparse_slab.cuh.
//
// A block of eight warps computes 256 features by BLOCK_TOKENS tokens from a ring of STAGES stages filled by cp.async.
// Each warp takes two slabs and half of the tokens.
//
// Macros: BLOCK_TOKENS, STAGES, and HALF (the low-rank operands' PTX type, as a string).

struct Params {
    const char *x, *values, *meta, *t, *up;
    Problem problem;
};

constexpr int THREADS = 256;
constexpr int WARP_TOKENS = BLOCK_TOKENS / 2;

constexpr int META_OFFSET = BLOCK_FEATURES * VALUE_ROW;
constexpr int X_OFFSET = META_OFFSET + BLOCK_FEATURES * META_ROW;
constexpr int STAGE_BYTES = X_OFFSET + BLOCK_TOKENS * STEP_K;

static_assert(STAGES >= 2 && BLOCK_TOKENS % 32 == 0, "unsupported tile");

// The 16-byte chunks of a row are permuted so that the eight rows of one ldmatrix fall into different banks.
DEVICE u32 value_chunk(int row, int chunk) { return row * VALUE_ROW + 16 * (chunk ^ (row >> 1 & 3)); }
DEVICE u32 x_chunk(int row, int chunk) { return X_OFFSET + row * STEP_K + 16 * (chunk ^ (row & 7)); }

DEVICE int feature_of_row(int row) { return (row & ~31) + 4 * (row & 7) + (row >> 3 & 3); }

DEVICE void copy_chunk(u32 shared, const char* global, bool wanted) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16; }"
                 ::"r"(shared), "l"(global), "r"(u32(wanted)) : "memory");
}

// Waits until all but the last PENDING groups of every thread's copies have arrived.
template <int PENDING>
DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
    __syncthreads();
}

DEVICE void load_fragment(u32 (&r)[4], u32 shared) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared));
}

DEVICE void mma_sparse(u32* acc, const u32 (&a)[4], const u32 (&b)[4], u32 meta) {
    asm volatile("mma.sp::ordered_metadata.sync.aligned.m16n8k64.row.col.s32.s8.s8.s32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, 0;"
        : "+r"(acc[0]), "+r"(acc[1]), "+r"(acc[2]), "+r"(acc[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]), "r"(meta));
}

DEVICE void mma_half(u32* acc, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF ".f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(acc[0]), "+r"(acc[1]), "+r"(acc[2]), "+r"(acc[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// One thread's share of the copies that fill a stage. Rows past the edge repeat the last row and are never stored.
struct Loader {
    static constexpr int VALUE_COPIES = BLOCK_FEATURES * VALUE_ROW / 16 / THREADS;
    static constexpr int X_COPIES = BLOCK_TOKENS * STEP_K / 16 / THREADS;
    // Addresses are the tile's first row, which the block has in common, and 32-bit offsets from it.
    const char *values, *meta, *x;
    u32 value_offset[VALUE_COPIES], meta_offset, x_offset[X_COPIES];

    __device__ Loader(const Params& p, int token0, int feature0) {
        const Problem& o = p.problem;
        const int thread = threadIdx.x;
        const auto feature = [&](int row) { return min(feature_of_row(row), o.features - 1 - feature0); };
        values = p.values + i64(feature0) * (o.k / 2);
        meta = p.meta + i64(feature0) * (o.k / 8);
        x = p.x + i64(token0) * o.k;
#pragma unroll
        for (int i = 0; i < VALUE_COPIES; ++i)
            value_offset[i] = feature(64 * i + thread / 4) * (o.k / 2) + 16 * (thread % 4);
        meta_offset = feature(thread) * (o.k / 8);
#pragma unroll
        for (int i = 0; i < X_COPIES; ++i)
            x_offset[i] = min(32 * i + thread / 8, o.tokens - 1 - token0) * o.k + 16 * (thread % 8);
    }

    // Copy `i` of the COPIES that fill `stage` with step `step`.
    static constexpr int COPIES = VALUE_COPIES + X_COPIES + 1;
    __device__ void copy(int i, u32 stage, int step, bool wanted) const {
        const int thread = threadIdx.x;
        if (i < VALUE_COPIES) {
            const u32 to = stage + value_chunk(thread / 4, thread % 4) + 64 * i * VALUE_ROW;
            copy_chunk(to, values + (value_offset[i] + step * VALUE_ROW), wanted);
        } else if (const int j = i - VALUE_COPIES; j < X_COPIES) {
            const u32 to = stage + x_chunk(thread / 8, thread % 8) + 32 * j * STEP_K;
            copy_chunk(to, x + (x_offset[j] + step * STEP_K), wanted);
        } else {
            copy_chunk(stage + META_OFFSET + thread * META_ROW, meta + (meta_offset + step * META_ROW), wanted);
        }
    }
};

// A warp's operands for one instruction depth, which is half of a step.
struct Fragments {
    static constexpr int COLUMNS = WARP_TOKENS / 8;
    u32 a[4][4], b[COLUMNS][4];

    __device__ void load_weights(u32 stage, int row0, int half) {
        const int lane = lane_id();
        const u32 first = stage + value_chunk(row0 + 2 * (lane & 8) + (lane & 7), 2 * half + (lane >> 4));
#pragma unroll
        for (int block = 0; block < 4; ++block)
            load_fragment(a[block], first + (SLAB * (block >> 1) + 8 * (block & 1)) * VALUE_ROW);
    }

    __device__ void load_tokens(u32 stage, int token0, int half, int n) {
        const int lane = lane_id();
        load_fragment(b[n], stage + x_chunk(token0 + (lane & 7), 4 * half + (lane >> 3)) + 8 * n * STEP_K);
    }

    __device__ void multiply(Slab<WARP_TOKENS> (&slabs)[2], const Metadata (&meta)[2], int half, int n) const {
#pragma unroll
        for (int block = 0; block < 4; ++block) {
            const int s = block >> 1, own = block & 1;
            mma_sparse(slabs[s].acc[own] + 4 * n, a[block], b[n], meta[s].word[own][half]);
        }
    }
};

// The operands of each half step are read while the half before it is multiplied. So the barrier comes in the middle
// of a step, and the tensor cores have work while the warps pass it and start their copies.
DEVICE void multiply(Slab<WARP_TOKENS> (&slabs)[2], const Loader& loader, u32 ring, int steps, int row0, int token0) {
    constexpr int COLUMNS = Fragments::COLUMNS;
    // A group is committed even when it is empty, so that counting groups finds a given step.
    const auto commit = [] { asm volatile("cp.async.commit_group;" ::: "memory"); };
    const auto load_metadata = [&](Metadata(&meta)[2], u32 stage) {
#pragma unroll
        for (int s = 0; s < 2; ++s) meta[s].load<META_ROW>(stage + META_OFFSET + (row0 + SLAB * s) * META_ROW);
    };
#pragma unroll
    for (int step = 0; step < STAGES; ++step, commit())
#pragma unroll
        for (int i = 0; i < Loader::COPIES; ++i) loader.copy(i, ring + step * STAGE_BYTES, step, step < steps);
    await_copies<STAGES - 1>();

    Fragments first, second;
    Metadata meta[2];
    u32 stage = ring;
    first.load_weights(stage, row0, 0);
#pragma unroll
    for (int n = 0; n < COLUMNS; ++n) first.load_tokens(stage, token0, 0, n);
    load_metadata(meta, stage);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
#pragma unroll
        for (int n = 0; n < COLUMNS; ++n) {
            first.multiply(slabs, meta, 0, n);
            second.load_tokens(stage, token0, 1, n);
            if (n == 0) second.load_weights(stage, row0, 1);
        }
        await_copies<STAGES - 2>();
        const u32 spent = stage;
        stage = stage == ring + (STAGES - 1) * STAGE_BYTES ? ring : stage + STAGE_BYTES;
        // After the last step this reads operands that are never used.
#pragma unroll
        for (int n = 0; n < COLUMNS; ++n) {
            second.multiply(slabs, meta, 1, n);
#pragma unroll
            for (int i = n * Loader::COPIES / COLUMNS; i < (n + 1) * Loader::COPIES / COLUMNS; ++i)
                loader.copy(i, spent, step + STAGES, step + STAGES < steps);
            first.load_tokens(stage, token0, 0, n);
            if (n == COLUMNS / 2) first.load_weights(stage, row0, 0);
        }
        commit();
        load_metadata(meta, stage);
    }
}

// slab += up @ t^T, straight from global memory. A sum may take its terms in any order, so each thread loads
// eight consecutive ranks of both operands in place of the scattered pairs that the instruction names.
DEVICE void add_side(Slab<WARP_TOKENS>& slab, const Params& p, int token0, int feature0) {
    const int lane = lane_id(), rank = p.problem.rank;
    for (int start = 0; start < rank; start += STEP_RANK) {
        const int first = start + 8 * (lane & 3);
        const auto ranks_of = [&](const char* matrix, i64 row) {
            return first < rank ? *reinterpret_cast<const uint4*>(matrix + 2 * (row * rank + first)) : uint4{};
        };
        uint4 u[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) u[j] = ranks_of(p.up, feature0 + quad_feature() + j);
#pragma unroll
        for (int n = 0; n < WARP_TOKENS / 8; ++n) {
            const uint4 h = ranks_of(p.t, min(token0 + 8 * n + (lane >> 2), p.problem.tokens - 1));
#pragma unroll
            for (int b = 0; b < 2; ++b) {
                mma_half(slab.acc[b] + 4 * n, u[b].x, u[b + 2].x, u[b].y, u[b + 2].y, h.x, h.y);
                mma_half(slab.acc[b] + 4 * n, u[b].z, u[b + 2].z, u[b].w, u[b + 2].w, h.z, h.w);
            }
        }
    }
}

DEVICE void write_slab(Slab<WARP_TOKENS>& slab, const Params& p, int token0, int feature0) {
    const Problem& o = p.problem;
    const int column = (feature0 + quad_feature()) * OUT::BYTES;
    // Loaded before any store, which might be to the same tensor and so would make each load wait its turn.
    Quad residual[WARP_TOKENS / 4] = {};
    if (HAS_SINK && o.residual) {
#pragma unroll
        for (int i = 0; i < WARP_TOKENS / 4; ++i)
            if (const int token = token0 + quad_token(i); token < o.tokens)
                residual[i] = *(const Quad*)(o.residual + token * o.residual_stride + column);
    }
    const Gate gate(o, token0, WARP_TOKENS, feature0);
    finish_slab(
        slab, Scales<WARP_TOKENS>(o, token0, feature0), [&] { add_side(slab, p, token0, feature0); },
        [&](Quad(&quads)[4], int chunk) {
            gate.apply(quads, chunk, [&](int i) { return residual[4 * chunk + i]; });
            store_chunk(quads, chunk, o, token0, feature0);
        });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) w8a8_sparse_mma(const __grid_constant__ Params p) {
    extern __shared__ __align__(128) u8 shared[];
    const Problem& o = p.problem;
    const TileIndex tile(blockIdx.x, (o.features + BLOCK_FEATURES - 1) / BLOCK_FEATURES,
                         (o.tokens + BLOCK_TOKENS - 1) / BLOCK_TOKENS, o.band);
    const int warp = threadIdx.x / 32, warp_row = 2 * SLAB * (warp % 4), warp_token = WARP_TOKENS * (warp / 4);

    Slab<WARP_TOKENS> slabs[2] = {};
    const Loader loader(p, tile.token * BLOCK_TOKENS, tile.feature * BLOCK_FEATURES);
    multiply(slabs, loader, shared_address(shared), o.k / STEP_K, warp_row, warp_token);

    const int token0 = tile.token * BLOCK_TOKENS + warp_token;
#pragma unroll
    for (int s = 0; s < 2; ++s) {
        const int feature0 = tile.feature * BLOCK_FEATURES + warp_row + SLAB * s;
        if (feature0 >= o.features || token0 >= o.tokens) return;
        write_slab(slabs[s], p, token0, feature0);
    }
}
