// 2:4 INT8 GEMM on wgmma.sp, for Hopper. Layouts and the formula are in sparse_slab.cuh.
//
// Persistent blocks: one thread feeds a ring of STAGES stages by TMA, and each of CONSUMERS warpgroups computes 128
// features by BLOCK_TOKENS tokens. Sparse tensor cores use operands twice as fast as dense ones, so L2 sets the
// pace: the blocks of a CLUSTER_FEATURES x CLUSTER_TOKENS cluster each fetch a share of what they have in common.
// The low-rank term follows a tile's INT8 steps through the same ring, into the same registers.
//
// Macros: BLOCK_TOKENS, CONSUMERS, STAGES, CHUNKS, CLUSTER_FEATURES, CLUSTER_TOKENS.
// Generated: wgmma_sparse and wgmma_half for BLOCK_TOKENS.

constexpr int THREADS = 128 * (CONSUMERS + 1);
constexpr int BLOCK_FEATURES = 128 * CONSUMERS;
constexpr int CLUSTER = CLUSTER_FEATURES * CLUSTER_TOKENS;
constexpr int FEATURE_SHARE = BLOCK_FEATURES / CLUSTER_TOKENS;
constexpr int TOKEN_SHARE = BLOCK_TOKENS / CLUSTER_FEATURES;

constexpr int META_OFFSET = BLOCK_FEATURES * VALUE_ROW;
constexpr int X_OFFSET = META_OFFSET + BLOCK_FEATURES * META_ROW;
constexpr int STAGE_BYTES = X_OFFSET + BLOCK_TOKENS * STEP_K;
constexpr int SIDE_ROW = 2 * STEP_RANK;

// Each warp sends its output through a ring of CHUNKS buffers of its own, so that warps never wait for each other.
constexpr int CHUNK_ROW = SLAB * OUT::BYTES;
constexpr int CHUNK_BYTES = CHUNK_TOKENS * CHUNK_ROW;
constexpr int CHUNKS_OFFSET = STAGES * STAGE_BYTES;
constexpr int BARRIERS_OFFSET = CHUNKS_OFFSET + 4 * CONSUMERS * CHUNKS * CHUNK_BYTES;

static_assert(BLOCK_TOKENS % 16 == 0 && TOKEN_SHARE % 8 == 0 && FEATURE_SHARE % SLAB == 0, "unsupported tile");
static_assert(X_OFFSET % 1024 == 0 && STAGE_BYTES % 1024 == 0, "swizzled tiles start on a whole pattern");
static_assert(SIDE_ROW == VALUE_ROW, "`up` takes the place and the descriptor of the values");

// `values`, `meta` and `up` are viewed as [N/32][4][8][row], which reorders each slab's rows on the way in.
struct Params {
    TensorMap x, values, meta, t, up, out;
    Problem problem;
};

struct Ring {
    u32 base, index = 0, phase = 0;

    __device__ u32 stage() const { return base + index * STAGE_BYTES; }
    __device__ u32 full() const { return base + BARRIERS_OFFSET + 16 * index; }
    __device__ u32 empty() const { return full() + 8; }
    __device__ void advance() {
        if (++index == STAGES) index = 0, phase ^= 1;
    }
};

// This block's tiles, in order.
struct Schedule {
    int feature_rank, token_rank, feature_tiles, token_tiles, band;

    __device__ Schedule(const Problem& o)
        : feature_rank(blockIdx.x % CLUSTER % CLUSTER_FEATURES),
          token_rank(blockIdx.x % CLUSTER / CLUSTER_FEATURES),
          feature_tiles((o.features - 1) / (BLOCK_FEATURES * CLUSTER_FEATURES) + 1),
          token_tiles((o.tokens - 1) / (BLOCK_TOKENS * CLUSTER_TOKENS) + 1),
          band(o.band) {}

    template <typename Visit>
    __device__ void each(Visit visit) const {
#pragma unroll 1
        for (int index = blockIdx.x / CLUSTER; index < feature_tiles * token_tiles; index += gridDim.x / CLUSTER) {
            const TileIndex tile(index, feature_tiles, token_tiles, band);
            visit((tile.token * CLUSTER_TOKENS + token_rank) * BLOCK_TOKENS,
                  (tile.feature * CLUSTER_FEATURES + feature_rank) * BLOCK_FEATURES);
        }
    }
};

DEVICE void load_slabs(u32 shared, const TensorMap& map, u32 barrier, int column, int feature,
                                  u16 blocks) {
    if (CLUSTER_TOKENS == 1)
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
                     "[%0], [%1, {%3, 0, 0, %4}], [%2];" ::"r"(shared), "l"(&map), "r"(barrier), "r"(column),
                     "r"(feature / SLAB)
                     : "memory");
    else
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                     "[%0], [%1, {%3, 0, 0, %4}], [%2], %5;" ::"r"(shared), "l"(&map), "r"(barrier), "r"(column),
                     "r"(feature / SLAB), "h"(blocks)
                     : "memory");
}

DEVICE void load_tokens(u32 shared, const TensorMap& map, u32 barrier, int column, int token,
                                   u16 blocks) {
    if (CLUSTER_FEATURES == 1)
        tma_load(shared, map, barrier, column, token);
    else
        tma_multicast(shared, map, barrier, column, token, blocks);
}

DEVICE void produce(Ring ring, const Schedule& schedule, const Params& p) {
    const int k = p.problem.k, rank = p.problem.rank;
    const int feature_row = schedule.token_rank * FEATURE_SHARE, token_row = schedule.feature_rank * TOKEN_SHARE;
    const u16 same_tokens = ((1 << CLUSTER_FEATURES) - 1) << (schedule.token_rank * CLUSTER_FEATURES);
    const u16 same_features = ((1 << CLUSTER) - 1) / ((1 << CLUSTER_FEATURES) - 1) << schedule.feature_rank;
    schedule.each([&](int token0, int feature0) {
        const int token = token0 + token_row, feature = feature0 + feature_row;
#pragma unroll 1
        for (int step = 0; step < k / STEP_K; ++step, ring.advance()) {
            const u32 stage = ring.stage(), full = ring.full();
            mbarrier_wait(ring.empty(), ring.phase ^ 1);
            if (PROBE & 8) { mbarrier_expect(full, 0); continue; }
            mbarrier_expect(full, STAGE_BYTES - (PROBE & 1 ? X_OFFSET - META_OFFSET : 0));
            load_slabs(stage + feature_row * VALUE_ROW, p.values, full, step * VALUE_ROW, feature, same_features);
            if (!(PROBE & 1))
            load_slabs(stage + META_OFFSET + feature_row * META_ROW, p.meta, full, step * META_ROW, feature,
                       same_features);
            load_tokens(stage + X_OFFSET + token_row * STEP_K, p.x, full, step * STEP_K, token, same_tokens);
        }
#pragma unroll 1
        for (int column = 0; HAS_SIDE && column < 2 * rank; column += SIDE_ROW, ring.advance()) {
            const u32 stage = ring.stage(), full = ring.full();
            mbarrier_wait(ring.empty(), ring.phase ^ 1);
            mbarrier_expect(full, (BLOCK_FEATURES + BLOCK_TOKENS) * SIDE_ROW);
            load_slabs(stage + feature_row * SIDE_ROW, p.up, full, column, feature, same_features);
            load_tokens(stage + X_OFFSET + token_row * SIDE_ROW, p.t, full, column, token, same_tokens);
        }
    });
}

using Tile = Slab<BLOCK_TOKENS>;

DEVICE void pin(Tile& tile) {
    pin_registers(tile.acc[0]);
    pin_registers(tile.acc[1]);
}

// Block b of every slab of the warpgroup that starts at row `row0`: every other group of eight rows.
DEVICE u64 weight_descriptor(u32 stage, int row0, int b) {
    constexpr u64 SKIP_EIGHT_ROWS = u64(8 * VALUE_ROW / 16) << 32;
    return matrix_descriptor<VALUE_ROW>(stage + (row0 + 8 * b) * VALUE_ROW) + SKIP_EIGHT_ROWS;
}

// Any block of the cluster may write into this one's stage, so each hears from every warp.
DEVICE void release(u32 empty) {
    if (lane_id() < CLUSTER) mbarrier_arrive_at(empty, lane_id());
}

DEVICE void multiply(Tile& tile, Ring& ring, int warp, int steps, bool in_range) {
    // TMA fills rows past the last feature with zeros, which is not a legal pair of positions.
    const u32 padding = in_range ? 0 : 0x44444444;
    Metadata next;
    const auto await_stage = [&] {
        mbarrier_wait(ring.full(), ring.phase);
        next.load(ring.stage() + META_OFFSET + warp * SLAB * META_ROW);
    };
    if (PREFETCH) await_stage();
#pragma unroll 1
    for (int step = 0; step == 0 || step < steps; ++step) {
        if (!PREFETCH) await_stage();
        const u32 stage = ring.stage(), empty = ring.empty();
        u32 meta[2][2];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            meta[i & 1][i >> 1] = PROBE & 1 ? 0x44444444 : next.word[i & 1][i >> 1] | padding;
            asm volatile("" : "+r"(meta[i & 1][i >> 1])::"memory");
        }
        const u64 x = matrix_descriptor<STEP_K>(stage + X_OFFSET);
        pin(tile);
        wgmma_fence();
#pragma unroll
        for (int half = 0; half < 2; ++half)
#pragma unroll
            for (int b = 0; b < 2; ++b)
                if (!(PROBE & 4))
                wgmma_sparse(tile.acc[b], weight_descriptor(stage, warp / 4 * 128, b) + 2 * half, x + 4 * half,
                             meta[b][half], step + half);
        wgmma_commit();
        ring.advance();
        if (PREFETCH && step + 1 < steps) await_stage();
        // The instructions read their metadata registers as they run. The other warpgroup fills the gap.
        wgmma_wait<0>();
        pin(tile);
        release(empty);
    }
}

DEVICE void add_side(Tile& tile, Ring& ring, int warp, int rank) {
#pragma unroll 1
    for (int first = 0; first < rank; first += STEP_RANK, ring.advance()) {
        mbarrier_wait(ring.full(), ring.phase);
        const u64 t = matrix_descriptor<SIDE_ROW>(ring.stage() + X_OFFSET);
        pin(tile);
        wgmma_fence();
#pragma unroll
        for (int half = 0; half < 2; ++half)
#pragma unroll
            for (int b = 0; b < 2; ++b)
                wgmma_half(tile.acc[b], weight_descriptor(ring.stage(), warp / 4 * 128, b) + 2 * half, t + 2 * half, true);
        wgmma_commit();
        wgmma_wait<0>();
        pin(tile);
        release(ring.empty());
    }
}

DEVICE void tma_store(u32 from, const TensorMap& map, int x, int y) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
                 "cp.async.bulk.commit_group;" ::"l"(&map), "r"(from), "r"(x), "r"(y)
                 : "memory");
}

// Waits until all but this thread's last PENDING stores have read their source.
template <int PENDING>
DEVICE void tma_store_wait() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Copies drain while the next tile is computed; direct stores would hold the warp until L2 had taken them.
DEVICE void send_chunk(const Quad* quads, const TensorMap& map, u32 buffer, int token0, int feature0) {
    // 64-byte swizzle. Lanes that would still share banks write their two tokens in the other order.
    const int lane = lane_id(), swap = lane >> 1 & 1;
    const u32 place = (2 * (lane & 3) + swap) * CHUNK_ROW + (8 * (lane >> 2) ^ 16 * (lane & 3));
    if (lane == 0) tma_store_wait<(CHUNKS ? CHUNKS - 1 : 0)>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const u32 x = swap ? quads[i ^ 1].x : quads[i].x, y = swap ? quads[i ^ 1].y : quads[i].y;
        const u32 address = buffer + (i >> 1) * 8 * CHUNK_ROW + (place ^ (i & 1) * CHUNK_ROW);
        asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address), "r"(x), "r"(y) : "memory");
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncwarp();
    if (lane == 0) tma_store(buffer, map, feature0 * OUT::BYTES, token0);
}

DEVICE void consume(Ring ring, const Schedule& schedule, const Params& p, int warp) {
    const Problem& o = p.problem;
    const u32 buffers = ring.base + CHUNKS_OFFSET + warp * CHUNKS * CHUNK_BYTES;
    int slot = 0;
    schedule.each([&](int token0, int block_feature0) {
        const int feature0 = block_feature0 + warp * SLAB;
        const Scales<BLOCK_TOKENS> scales(o, token0, feature0);
        if (HAS_SINK) prefetch_residual<BLOCK_TOKENS>(o, token0, feature0);
        Tile tile;
        multiply(tile, ring, warp, o.k / STEP_K, feature0 < o.features);
        if (PROBE & 2 && o.rank != 12345) return;
        finish_slab(
            tile, scales, o, token0, feature0, [&] { add_side(tile, ring, warp, o.rank); },
            [&](const Quad* quads, int token) {
                if (!CHUNKS) return store_chunk(quads, o, token, feature0);
                send_chunk(quads, p.out, buffers + slot * CHUNK_BYTES, token, feature0);
                slot = slot + 1 == CHUNKS ? 0 : slot + 1;
            });
    });
    if (CHUNKS && lane_id() == 0) tma_store_wait<0>();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER, 1, 1)
    w8a8_sparse_wgmma(const __grid_constant__ Params p) {
    extern __shared__ __align__(1024) u8 shared[];
    const Ring ring{shared_address(shared)};
    // The shuffle tells the compiler that the value is the same across the warp.
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (threadIdx.x < STAGES) {
        const Ring own{ring.base, threadIdx.x};
        mbarrier_init(own.full(), 1);
        mbarrier_init(own.empty(), 4 * CONSUMERS * CLUSTER);
        mbarrier_init_fence();
    }
    cluster_sync();
    grid_dependency_release();
    grid_dependency_wait();

    const Schedule schedule(p.problem);
    if (warp >= 4 * CONSUMERS) {
        yield_registers<24>();
        if (warp == 4 * CONSUMERS && elect_one()) produce(ring, schedule, p);
        __syncwarp();
    } else {
        claim_registers<CONSUMERS == 2 ? 240 : 160>();
        consume(ring, schedule, p, warp);
    }
    // No block may leave while another can still signal its barriers.
    if (CLUSTER > 1) cluster_sync();
}
