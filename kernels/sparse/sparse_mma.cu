// 2:4 INT8 GEMM on mma.sp, for every card from Ampere on. Layouts and the formula are in slab.cuh.
//
// A block of eight warps computes 256 features by BLOCK_TOKENS tokens from a ring of STAGES stages filled by cp.async.
// Each warp takes two slabs and half of the tokens.
//
// Macros: BLOCK_TOKENS, STAGES, and HALF (the type of the low-rank operands).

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

// One thread's share of the copies that fill a stage. Rows past the edge repeat the last row and are never stored.
struct Loader {
    static constexpr int VALUE_COPIES = BLOCK_FEATURES * VALUE_ROW / 16 / THREADS;
    static constexpr int X_COPIES = BLOCK_TOKENS * STEP_K / 16 / THREADS;
    // Addresses are the tile's first row, which the block has in common, and 32-bit offsets from it.
    const u8 *values, *meta, *x;
    u32 value_offset[VALUE_COPIES], meta_offset, x_offset[X_COPIES];

    __device__ Loader(const Params& p, int token0, int feature0) {
        const int thread = threadIdx.x;
        const auto feature = [&](int row) { return min(feature_of_row(row), p.n - 1 - feature0); };
        values = p.b + i64(feature0) * (p.k / 2);
        meta = p.meta + i64(feature0) * (p.k / 8);
        x = p.a + i64(token0) * p.k;
#pragma unroll
        for (int i = 0; i < VALUE_COPIES; ++i)
            value_offset[i] = feature(64 * i + thread / 4) * (p.k / 2) + 16 * (thread % 4);
        meta_offset = feature(thread) * (p.k / 8);
#pragma unroll
        for (int i = 0; i < X_COPIES; ++i)
            x_offset[i] = min(32 * i + thread / 8, p.m - 1 - token0) * p.k + 16 * (thread % 8);
    }

    // Copy `i` of the COPIES that fill `stage` with step `step`.
    static constexpr int COPIES = VALUE_COPIES + X_COPIES + 1;
    __device__ void copy(int i, u32 stage, int step, bool wanted) const {
        const int thread = threadIdx.x;
        if (i < VALUE_COPIES) {
            const u32 to = stage + value_chunk(thread / 4, thread % 4) + 64 * i * VALUE_ROW;
            copy_async(to, values + (value_offset[i] + step * VALUE_ROW), wanted);
        } else if (const int j = i - VALUE_COPIES; j < X_COPIES) {
            const u32 to = stage + x_chunk(thread / 8, thread % 8) + 32 * j * STEP_K;
            copy_async(to, x + (x_offset[j] + step * STEP_K), wanted);
        } else {
            copy_async(stage + META_OFFSET + thread * META_ROW, meta + (meta_offset + step * META_ROW), wanted);
        }
    }
};

// A warp's operands for one instruction depth, which is half of a step.
struct Fragments {
    static constexpr int COLUMNS = WARP_TOKENS / 8;
    uint4 a[4], b[COLUMNS];

    __device__ void load_weights(u32 stage, int row0, int half) {
        const int lane = lane_id();
        const u32 first = stage + value_chunk(row0 + 2 * (lane & 8) + (lane & 7), 2 * half + (lane >> 4));
#pragma unroll
        for (int block = 0; block < 4; ++block)
            a[block] = load_matrices(first + (SLAB * (block >> 1) + 8 * (block & 1)) * VALUE_ROW);
    }

    __device__ void load_tokens(u32 stage, int token0, int half, int n) {
        const int lane = lane_id();
        b[n] = load_matrices(stage + x_chunk(token0 + (lane & 7), 4 * half + (lane >> 3)) + 8 * n * STEP_K);
    }

    __device__ void multiply(Slab<WARP_TOKENS> (&slabs)[2], const Metadata (&meta)[2], int half, int n) const {
#pragma unroll
        for (int block = 0; block < 4; ++block) {
            const int s = block >> 1, own = block & 1;
            mma_sparse_int8(slabs[s].acc[own] + 4 * n, a[block], b[n], meta[s].word[own][half]);
        }
    }
};

// The operands of each half step are read while the half before it is multiplied. So the barrier comes in the middle
// of a step, and the tensor cores have work while the warps pass it and start their copies.
DEVICE void multiply(Slab<WARP_TOKENS> (&slabs)[2], const Loader& loader, u32 ring, int steps, int row0, int token0) {
    constexpr int COLUMNS = Fragments::COLUMNS;
    const auto load_metadata = [&](Metadata(&meta)[2], u32 stage) {
#pragma unroll
        for (int s = 0; s < 2; ++s) meta[s].load<META_ROW>(stage + META_OFFSET + (row0 + SLAB * s) * META_ROW);
    };
#pragma unroll
    for (int step = 0; step < STAGES; ++step, commit_copies())
#pragma unroll
        for (int i = 0; i < Loader::COPIES; ++i) loader.copy(i, ring + step * STAGE_BYTES, step, step < steps);
    await_copies<STAGES - 1>();
    __syncthreads();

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
        __syncthreads();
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
        commit_copies();
        load_metadata(meta, stage);
    }
}

// slab += up @ t^T, straight from global memory. A sum may take its terms in any order, so each thread loads
// eight consecutive ranks of both operands in place of the scattered pairs that the instruction names.
DEVICE void add_side(Slab<WARP_TOKENS>& slab, const Params& p, int token0, int feature0) {
    const int lane = lane_id(), rank = p.rank;
    for (int start = 0; start < rank; start += STEP_RANK) {
        const int first = start + 8 * (lane & 3);
        const auto ranks_of = [&](const u16* matrix, i64 row) {
            return first < rank ? *reinterpret_cast<const uint4*>(matrix + row * rank + first) : uint4{};
        };
        uint4 u[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) u[j] = ranks_of(p.up, feature0 + quad_feature() + j);
#pragma unroll
        for (int n = 0; n < WARP_TOKENS / 8; ++n) {
            const uint4 h = ranks_of(p.t, min(token0 + 8 * n + (lane >> 2), p.m - 1));
#pragma unroll
            for (int b = 0; b < 2; ++b) {
                mma_half<HALF>(slab.acc[b] + 4 * n, {u[b].x, u[b + 2].x, u[b].y, u[b + 2].y}, h.x, h.y);
                mma_half<HALF>(slab.acc[b] + 4 * n, {u[b].z, u[b + 2].z, u[b].w, u[b + 2].w}, h.z, h.w);
            }
        }
    }
}

DEVICE void write_slab(Slab<WARP_TOKENS>& slab, const Params& p, int token0, int feature0) {
    const int column = feature0 + quad_feature();
    // Loaded before any store, which might be to the same tensor and so would make each load wait its turn.
    Quad residual[WARP_TOKENS / 4] = {};
    if (HAS_SINK && p.residual) {
#pragma unroll
        for (int i = 0; i < WARP_TOKENS / 4; ++i)
            if (const int token = token0 + quad_token(i); token < p.m)
                residual[i] = *(const Quad*)(p.residual + token * p.residual_stride + column);
    }
    const Gate gate(p, token0, WARP_TOKENS, feature0);
    finish_slab(
        slab, Scales<WARP_TOKENS>(p, token0, feature0), [&] { add_side(slab, p, token0, feature0); },
        [&](Quad(&quads)[4], int chunk) {
            gate.apply(quads, chunk, [&](int i) { return residual[4 * chunk + i]; });
            store_chunk(quads, chunk, p, token0, feature0);
        });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) w8a8_sparse_mma(const __grid_constant__ Params p) {
    extern __shared__ __align__(128) u8 shared[];
    const TileIndex tile(blockIdx.x, (p.n + BLOCK_FEATURES - 1) / BLOCK_FEATURES,
                         (p.m + BLOCK_TOKENS - 1) / BLOCK_TOKENS, p.band);
    const int warp = threadIdx.x / 32, warp_row = 2 * SLAB * (warp % 4), warp_token = WARP_TOKENS * (warp / 4);

    Slab<WARP_TOKENS> slabs[2] = {};
    const Loader loader(p, tile.swept * BLOCK_TOKENS, tile.banded * BLOCK_FEATURES);
    multiply(slabs, loader, shared_address(shared), p.k / STEP_K, warp_row, warp_token);

    const int token0 = tile.swept * BLOCK_TOKENS + warp_token;
#pragma unroll
    for (int s = 0; s < 2; ++s) {
        const int feature0 = tile.banded * BLOCK_FEATURES + warp_row + SLAB * s;
        if (feature0 >= p.n || token0 >= p.m) return;
        write_slab(slabs[s], p, token0, feature0);
    }
}
