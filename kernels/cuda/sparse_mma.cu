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

DEVICE void copy_chunk(u32 shared, const char* global) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(shared), "l"(global) : "memory");
}

DEVICE void load_fragment(u32 (&r)[4], u32 shared) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared));
}

DEVICE void mma_sparse(u32* acc, const u32 (&a)[4], const u32 (&b)[4], u32 meta) {
    asm("mma.sp::ordered_metadata.sync.aligned.m16n8k64.row.col.s32.s8.s8.s32 "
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
    const char *values[VALUE_COPIES], *meta, *x[X_COPIES];

    __device__ Loader(const Params& p, int token0, int feature0) {
        const Problem& o = p.problem;
        const i64 k = o.k;
        const int thread = threadIdx.x;
        const auto feature = [&](int row) { return min(feature0 + feature_of_row(row), o.features - 1); };
#pragma unroll
        for (int i = 0; i < VALUE_COPIES; ++i)
            values[i] = p.values + feature(64 * i + thread / 4) * (k / 2) + 16 * (thread % 4);
        meta = p.meta + feature(thread) * (k / 8);
#pragma unroll
        for (int i = 0; i < X_COPIES; ++i)
            x[i] = p.x + min(token0 + 32 * i + thread / 8, o.tokens - 1) * k + 16 * (thread % 8);
    }

    __device__ void fill(u32 stage, int step) const {
        const int thread = threadIdx.x;
#pragma unroll
        for (int i = 0; i < VALUE_COPIES; ++i)
            copy_chunk(stage + value_chunk(64 * i + thread / 4, thread % 4), values[i] + step * VALUE_ROW);
        copy_chunk(stage + META_OFFSET + thread * META_ROW, meta + step * META_ROW);
#pragma unroll
        for (int i = 0; i < X_COPIES; ++i)
            copy_chunk(stage + x_chunk(32 * i + thread / 8, thread % 8), x[i] + step * STEP_K);
    }
};

DEVICE void multiply_stage(Slab<WARP_TOKENS> (&slabs)[2], u32 stage, int row0, int token0) {
    const int lane = lane_id();
    Metadata meta[2];
#pragma unroll
    for (int s = 0; s < 2; ++s) meta[s].load<META_ROW>(stage + META_OFFSET + (row0 + SLAB * s) * META_ROW);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        u32 a[4][4];
#pragma unroll
        for (int block = 0; block < 4; ++block) {
            const int row = row0 + SLAB * (block >> 1) + 8 * (block & 1) + 2 * (lane & 8) + (lane & 7);
            load_fragment(a[block], stage + value_chunk(row, 2 * half + (lane >> 4)));
        }
#pragma unroll
        for (int n = 0; n < WARP_TOKENS / 8; ++n) {
            u32 b[4];
            load_fragment(b, stage + x_chunk(token0 + 8 * n + (lane & 7), 4 * half + (lane >> 3)));
#pragma unroll
            for (int block = 0; block < 4; ++block)
                mma_sparse(slabs[block >> 1].acc[block & 1] + 4 * n, a[block], b, meta[block >> 1].word[block & 1][half]);
        }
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
#pragma unroll
            for (int i = 0; i < 4; ++i)
                if (const int token = token0 + quad_token(4 * chunk + i); token < o.tokens)
                    *(Quad*)(o.out + token * o.out_stride + column) = quads[i];
        });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) w8a8_sparse_mma(const __grid_constant__ Params p) {
    extern __shared__ __align__(128) u8 shared[];
    const u32 ring = shared_address(shared);
    const Problem& o = p.problem;
    const TileIndex tile(blockIdx.x, (o.features + BLOCK_FEATURES - 1) / BLOCK_FEATURES,
                         (o.tokens + BLOCK_TOKENS - 1) / BLOCK_TOKENS, o.band);
    const int warp = threadIdx.x / 32, warp_row = 2 * SLAB * (warp % 4), warp_token = WARP_TOKENS * (warp / 4);
    const int steps = o.k / STEP_K;

    const Loader loader(p, tile.token * BLOCK_TOKENS, tile.feature * BLOCK_FEATURES);
    // A group is committed even when it is empty, so that counting groups finds a given step.
    const auto prefetch = [&](int step) {
        if (step < steps) loader.fill(ring + step % STAGES * STAGE_BYTES, step);
        asm volatile("cp.async.commit_group;" ::: "memory");
    };
#pragma unroll
    for (int step = 0; step < STAGES - 1; ++step) prefetch(step);

    Slab<WARP_TOKENS> slabs[2] = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
        __syncthreads();
        prefetch(step + STAGES - 1);
        multiply_stage(slabs, ring + step % STAGES * STAGE_BYTES, warp_row, warp_token);
    }

    const int token0 = tile.token * BLOCK_TOKENS + warp_token;
#pragma unroll
    for (int s = 0; s < 2; ++s) {
        const int feature0 = tile.feature * BLOCK_FEATURES + warp_row + SLAB * s;
        if (feature0 >= o.features || token0 >= o.tokens) return;
        write_slab(slabs[s], p, token0, feature0);
    }
}
