// 2:4 INT8 GEMM on wgmma.sp, for Hopper. Layouts and the formula are in slab.cuh.
//
// Persistent clusters of two blocks, which take neighbouring tokens and share the weights by multicast. In each block
// two warpgroups compute 256 features by BLOCK_TOKENS tokens, one warp loads and one stores. Everything goes through
// one ring of stages, which a tile uses in this order:
//
//   INT8 steps   values and x for 128 input features
//   side steps   `up` and `t` for 32 ranks, multiplied into the same registers once they are scaled
//   pieces       32 KiB of output: the residual is loaded into it, replaced by the result, and sent from there
//
// So the residual is there when it is needed, and results drain while the next tile is computed.
//
// Macros: BLOCK_TOKENS, STAGES, SHARED_BYTES. Generated: wgmma_sparse and wgmma_half for BLOCK_TOKENS.

// The maps `b`, `meta` and `up` view their matrix as [N/32][4][8][row], which reorders each slab's rows on the way in.
constexpr int WARPS = BLOCK_FEATURES / SLAB, LOAD_WARP = WARPS, STORE_WARP = WARPS + 1;
constexpr int CLUSTER = 2, SHARE = BLOCK_FEATURES / CLUSTER;

// Output moves in boxes of CHUNK_TOKENS rows of 128 bytes.
constexpr int BOX_BYTES = CHUNK_TOKENS * 128, CHUNK_BOXES = BLOCK_FEATURES * OUT::BYTES / 128;
constexpr int PIECE_BOXES = 16, PIECE_CHUNKS = PIECE_BOXES / CHUNK_BOXES, CHUNKS = BLOCK_TOKENS / CHUNK_TOKENS;
// With no residual to fetch, all but the last piece is stored from registers. That crosses shared memory once less
// and leaves more stages for the next tile's operands, which is worth 5% when K is 3072.
constexpr int DIRECT_CHUNKS = HAS_SINK || CHUNKS < PIECE_CHUNKS ? 0 : CHUNKS - PIECE_CHUNKS;
constexpr int TILE_BOXES = (CHUNKS - DIRECT_CHUNKS) * CHUNK_BOXES;

constexpr int X_OFFSET = BLOCK_FEATURES * VALUE_ROW, OPERAND_BYTES = X_OFFSET + BLOCK_TOKENS * STEP_K;
constexpr int STAGE_BYTES = OPERAND_BYTES > PIECE_BOXES * BOX_BYTES ? OPERAND_BYTES : PIECE_BOXES * BOX_BYTES;
constexpr int SIDE_ROW = 2 * STEP_RANK;

// TMA spends about as long on a short row as on a long one, so metadata comes for two steps at a time, on the barrier
// of the first. Its slots need no barriers of their own: the ring has turned before one is written again.
// That holds for an odd number of steps too, because every tile ends in at least one piece.
constexpr int SLOT_ROW = 2 * META_ROW, SLOT_BYTES = BLOCK_FEATURES * SLOT_ROW, SLOTS = STAGES / 2 + 1;
constexpr int SLOTS_OFFSET = STAGES * STAGE_BYTES, BARRIERS_OFFSET = SLOTS_OFFSET + SLOTS * SLOT_BYTES;

static_assert(BLOCK_TOKENS % CHUNK_TOKENS == 0 && BARRIERS_OFFSET + 24 * STAGES <= SHARED_BYTES, "unsupported tile");
static_assert(STAGE_BYTES % 1024 == 0, "swizzled tiles start on a whole pattern");
static_assert(SIDE_ROW == VALUE_ROW, "`up` takes the place and the descriptor of the values");

struct Ring {
    u32 base, index = 0, phase = 0, slot = 0;

    __device__ u32 stage() const { return base + index * STAGE_BYTES; }
    __device__ u32 metadata() const { return base + SLOTS_OFFSET + slot * SLOT_BYTES; }
    __device__ u32 full() const { return base + BARRIERS_OFFSET + 24 * index; }
    __device__ u32 empty() const { return full() + 8; }
    __device__ u32 written() const { return full() + 16; }
    __device__ void advance() {
        if (++index == STAGES) index = 0, phase ^= 1;
    }
    __device__ void advance_slot() { slot = slot + 1 == SLOTS ? 0 : slot + 1; }
};

// Calls visit(first token, first feature) for this block's tiles, in order.
template <typename Visit>
DEVICE void each_tile(const Params& p, Visit visit) {
    const int across = (p.n - 1) / BLOCK_FEATURES + 1, down = (p.m - 1) / (CLUSTER * BLOCK_TOKENS) + 1;
#pragma unroll 1
    for (int index = blockIdx.x / CLUSTER; index < across * down; index += gridDim.x / CLUSTER) {
        const TileIndex tile(index, across, down, p.band);
        visit((tile.swept * CLUSTER + blockIdx.x % CLUSTER) * BLOCK_TOKENS, tile.banded * BLOCK_FEATURES);
    }
}

// Where box `box` of a tile lies: x in bytes, y in tokens.
DEVICE int2 box_origin(int box, int token0, int feature0) {
    const int chunk = DIRECT_CHUNKS + box / CHUNK_BOXES;
    return make_int2(feature0 * OUT::BYTES + box % CHUNK_BOXES * 128, token0 + chunk * CHUNK_TOKENS);
}

// ---- The loading thread ----

// This block's share of a tile's weight rows, each ROW bytes from `column`, sent to both blocks.
template <int ROW>
DEVICE void load_slabs(u32 to, const TensorMap& map, u32 barrier, int column, int feature0) {
    const int row = blockIdx.x % CLUSTER * SHARE;
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%3, 0, 0, %4}], [%2], %5;"
                 ::"r"(to + row * ROW), "l"(&map), "r"(barrier), "r"(column), "r"((feature0 + row) / SLAB),
                 "h"(u16(0b11)) : "memory");
}

DEVICE void load(Ring ring, const Params& p) {
    const auto claim = [&](u32 bytes) {
        mbarrier_wait(ring.empty(), ring.phase ^ 1);
        mbarrier_expect(ring.full(), bytes);
    };
    each_tile(p, [&](int token0, int feature0) {
#pragma unroll 1
        for (int step = 0; step < p.k / STEP_K; ++step, ring.advance()) {
            claim(OPERAND_BYTES + (step % 2 ? 0 : SLOT_BYTES));
            load_slabs<VALUE_ROW>(ring.stage(), p.b, ring.full(), step * VALUE_ROW, feature0);
            if (step % 2 == 0) {
                ring.advance_slot();
                load_slabs<SLOT_ROW>(ring.metadata(), p.meta, ring.full(), step * META_ROW, feature0);
            }
            tma_load(ring.stage() + X_OFFSET, p.a, ring.full(), step * STEP_K, token0);
        }
#pragma unroll 1
        for (int column = 0; HAS_SIDE && column < 2 * p.rank; column += SIDE_ROW, ring.advance()) {
            claim((BLOCK_FEATURES + BLOCK_TOKENS) * SIDE_ROW);
            load_slabs<SIDE_ROW>(ring.stage(), p.up, ring.full(), column, feature0);
            tma_load(ring.stage() + X_OFFSET, p.t, ring.full(), column, token0);
        }
#pragma unroll 1
        for (int first = 0; first < TILE_BOXES; first += PIECE_BOXES, ring.advance()) {
            const int boxes = HAS_SINK && p.residual ? min(PIECE_BOXES, TILE_BOXES - first) : 0;
            claim(boxes * BOX_BYTES);
#pragma unroll 1
            for (int box = 0; box < boxes; ++box) {
                const int2 origin = box_origin(first + box, token0, feature0);
                tma_load(ring.stage() + box * BOX_BYTES, p.residual_map, ring.full(), origin.x, origin.y);
            }
        }
    });
}

// ---- The storing warp ----

DEVICE void store(Ring ring, const Params& p) {
    const int lane = lane_id(), steps = p.k / STEP_K + (p.rank + STEP_RANK - 1) / STEP_RANK;
    u32 phases = 0;  // a bit for each stage's `written` barrier, which turns only when the stage holds a piece
    each_tile(p, [&](int token0, int feature0) {
        ring.index = (ring.index + steps) % STAGES;
#pragma unroll 1
        for (int first = 0; first < TILE_BOXES; first += PIECE_BOXES, ring.advance()) {
            mbarrier_wait(ring.written(), phases >> ring.index & 1);
            phases ^= 1 << ring.index;
            if (lane < min(PIECE_BOXES, TILE_BOXES - first)) {
                const int2 origin = box_origin(first + lane, token0, feature0);
                asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
                             ::"l"(&p.out_map), "r"(ring.stage() + lane * BOX_BYTES), "r"(origin.x), "r"(origin.y)
                             : "memory");
            }
            asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
            __syncwarp();
            // It frees the stage in the name of every computing warp.
            if (lane < CLUSTER * WARPS) mbarrier_arrive_at(ring.empty(), lane % CLUSTER);
        }
    });
}

// ---- The computing warps ----

using Tile = Slab<BLOCK_TOKENS>;

DEVICE void pin(Tile& tile) {
    pin_registers(tile.acc[0]);
    pin_registers(tile.acc[1]);
}

// Block b of the four slabs of a warp's warpgroup: every other group of eight rows.
DEVICE u64 weight_descriptor(u32 stage, int warp, int b) {
    constexpr u64 SKIP_EIGHT_ROWS = u64(8 * VALUE_ROW / 16) << 32;
    return matrix_descriptor<VALUE_ROW>(stage + (warp / 4 * 4 * SLAB + 8 * b) * VALUE_ROW) + SKIP_EIGHT_ROWS;
}

// Either block may write into this one's stage, so both hear from every warp.
DEVICE void release(u32 empty) {
    if (lane_id() < CLUSTER) mbarrier_arrive_at(empty, lane_id());
}

DEVICE void multiply(Tile& tile, Ring& ring, int warp, int steps, bool in_range) {
    // TMA fills rows past the last feature with zeros, which is not a legal pair of positions.
    const u32 padding = in_range ? 0 : 0x44444444;
    Metadata next;
    const auto await_step = [&](int step) {
        mbarrier_wait(ring.full(), ring.phase);
        if (step % 2 == 0) ring.advance_slot();
        const int half = (step ^ lane_id() >> 4) & 1;  // the 32-byte swizzle swaps the halves of rows 4 to 7
        next.load<SLOT_ROW>(ring.metadata() + warp * SLAB * SLOT_ROW + half * META_ROW);
    };
    await_step(0);
    int step = 0;
#pragma unroll 1
    do {
        const u32 stage = ring.stage(), empty = ring.empty();
        const u64 x = matrix_descriptor<STEP_K>(stage + X_OFFSET);
        u32 meta[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) meta[i] = next.word[i & 1][i >> 1] | padding;
        pin_registers(meta);
        pin(tile);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int b = i & 1, half = i >> 1;
            const u64 values = weight_descriptor(stage, warp, b);
            wgmma_sparse(tile.acc[b], values + 2 * half, x + 4 * half, meta[i], step || half);
        }
        wgmma_commit();
        ring.advance();
        if (++step < steps) await_step(step);
        // The instructions read their metadata registers as they run. The other warpgroup fills the gap.
        wgmma_wait<0>();
        pin(tile);
        release(empty);
    } while (step < steps);
}

DEVICE void add_side(Tile& tile, Ring& ring, int warp, int rank) {
#pragma unroll 1
    for (int first = 0; first < rank; first += STEP_RANK, ring.advance()) {
        mbarrier_wait(ring.full(), ring.phase);
        const u64 t = matrix_descriptor<SIDE_ROW>(ring.stage() + X_OFFSET);
        pin(tile);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int b = i & 1, half = i >> 1;
            wgmma_half(tile.acc[b], weight_descriptor(ring.stage(), warp, b) + 2 * half, t + 2 * half, true);
        }
        wgmma_commit();
        wgmma_wait<0>();
        pin(tile);
        release(ring.empty());
    }
}

// Puts this thread's quads of one chunk into the current piece, and hands the piece on when it is complete.
DEVICE void stage_chunk(Quad (&quads)[4], int chunk, const Gate& gate, Ring& ring, u8* shared, int warp) {
    const int box = (chunk - DIRECT_CHUNKS) % PIECE_CHUNKS * CHUNK_BOXES;
    const int column = (warp * SLAB + quad_feature()) * OUT::BYTES;
    if (box == 0) mbarrier_wait(ring.full(), ring.phase);
    u8* const first_box = shared + ring.index * STAGE_BYTES + (box + column / 128) * BOX_BYTES;
    const auto place = [&](int i) -> Quad& {
        return *(Quad*)(first_box + 128 * quad_token(i) + (column % 128 ^ 16 * quad_token(i % 2)));
    };
    gate.apply(quads, chunk, place);
#pragma unroll
    for (int i = 0; i < 4; ++i) place(i) = quads[i];
    if (box + CHUNK_BOXES < PIECE_BOXES && chunk + 1 < CHUNKS) return;
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncwarp();
    if (lane_id() == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(ring.written()) : "memory");
    ring.advance();
}

DEVICE void compute(Ring ring, const Params& p, u8* shared, int warp) {
    each_tile(p, [&](int token0, int block_feature0) {
        const int feature0 = block_feature0 + warp * SLAB;
        const Scales<BLOCK_TOKENS> scales(p, token0, feature0);
        const Gate gate(p, token0, BLOCK_TOKENS, feature0);
        Tile tile = {};  // CUDA 12 serializes wgmma on sums that start undefined
        multiply(tile, ring, warp, p.k / STEP_K, feature0 < p.n);
        finish_slab(
            tile, scales, [&] { add_side(tile, ring, warp, p.rank); },
            [&](Quad(&quads)[4], int chunk) {
                if (chunk < DIRECT_CHUNKS) store_chunk(quads, chunk, p, token0, feature0);
                else stage_chunk(quads, chunk, gate, ring, shared, warp);
            });
    });
}

extern "C" __global__ void __launch_bounds__(384, 1) __cluster_dims__(CLUSTER, 1, 1)
    w8a8_sparse_wgmma(const __grid_constant__ Params p) {
    extern __shared__ __align__(1024) u8 shared[];
    const Ring ring{shared_address(shared)};
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // tells the compiler that it is uniform
    if (threadIdx.x < STAGES) {
        const Ring own{ring.base, threadIdx.x};
        mbarrier_init(own.full(), 1);
        mbarrier_init(own.empty(), CLUSTER * WARPS);
        mbarrier_init(own.written(), WARPS);
        mbarrier_init_fence();
    } else if (threadIdx.x == 32) {
        tma_prefetch(p.a);
        tma_prefetch(p.b);
        tma_prefetch(p.meta);
        tma_prefetch(p.out_map);
    }
    cluster_sync();
    grid_dependency_release();
    grid_dependency_wait();

    if (warp >= WARPS) {
        yield_registers<24>();
        if (warp == LOAD_WARP && elect_one()) load(ring, p);
        if (warp == STORE_WARP) store(ring, p);
        __syncwarp();
    } else {
        claim_registers<240>();
        compute(ring, p, shared, warp);
    }
    cluster_sync();  // neither block may leave while the other can still signal its barriers
}
