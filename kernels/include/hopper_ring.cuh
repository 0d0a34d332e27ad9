// What the dense and the block-scaled Hopper GEMMs share: their order of tiles, and the ring of
// stages that TMA fills. The stages lie at the start of shared memory and their barriers at its end.
//
// Macros: WIDTH, STAGES, RANK_STEPS, SHARED_BYTES.

constexpr int ROWS = 128, DEPTH = 128;  // a stage holds DEPTH bytes of each row
constexpr int A_BYTES = ROWS * DEPTH, STAGE_BYTES = A_BYTES + WIDTH * DEPTH;
constexpr int FULL = SHARED_BYTES - 16 * STAGES, EMPTY = FULL + 8 * STAGES;

struct Ring {
    u32 stage = 0, parity = 0;
    __device__ void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
};

// This block's first row and column in the cluster's `index`th tile; x is -1 past the last.
DEVICE int2 tile_origin(const Params& p, int index) {
    const int down = (p.m + 2 * ROWS - 1) / (2 * ROWS), across = (p.n + WIDTH - 1) / WIDTH;
    if (index >= down * across) return make_int2(-1, 0);
    const int band = index / (p.band * across), within = index - band * p.band * across;
    const int height = min(p.band, down - band * p.band);
    const int column = within / height, row = band * p.band + within - column * height;
    // Odd bands run backwards, to start on the weights that are still cached.
    return make_int2((2 * row + cluster_rank()) * ROWS, (band & 1 ? across - 1 - column : column) * WIDTH);
}

DEVICE void produce(const Params& p, u32 base) {
    Ring ring;
    const u32 half = cluster_rank() * (WIDTH / 2);
    auto load = [&](const TensorMap& rows, const TensorMap& columns, int2 origin, int depth) {
        const u32 stage = base + ring.stage * STAGE_BYTES, full = base + FULL + 8 * ring.stage;
        mbarrier_wait(base + EMPTY + 8 * ring.stage, ring.parity ^ 1);
        mbarrier_expect(full, STAGE_BYTES);
        tma_load(stage, rows, full, depth, origin.x);
        tma_multicast(stage + A_BYTES + half * DEPTH, columns, full, depth, origin.y + half, 0b11);
        ring.advance();
    };
    for (int index = blockIdx.x / 2;; index += gridDim.x / 2) {
        const int2 origin = tile_origin(p, index);
        if (origin.x < 0) break;
        for (int k = 0; k < p.k; k += DEPTH) load(p.a, p.b, origin, k);
        if (RANK_STEPS)
            for (int r = 0; r < p.rank; r += DEPTH / 2) load(p.t, p.up, origin, r);
    }
    // The other block arrives on our barriers, so this one must outlive its last arrivals.
    for (int i = 0; i < STAGES; ++i, ring.advance()) mbarrier_wait(base + EMPTY + 8 * ring.stage, ring.parity ^ 1);
}

// Sets up the barriers for this many arrivals, and waits for the other block and for the kernel before this one.
DEVICE void open_ring(const Params& p, u32 base, int fillers, int readers) {
    if (threadIdx.x == 0) {
        tma_prefetch(p.a);
        tma_prefetch(p.b);
        for (int stage = 0; stage < STAGES; ++stage) {
            mbarrier_init(base + FULL + 8 * stage, fillers);
            mbarrier_init(base + EMPTY + 8 * stage, readers);
        }
        mbarrier_init_fence();
    }
    cluster_sync();
    grid_dependency_release();
    grid_dependency_wait();
}

// Adds the product of a stage's 16-bit tiles of `t` and `up` to sums that are floats.
DEVICE void add_low_rank(u32 (&sums)[WIDTH / 2], u32 t, u32 up) {
    pin_registers(sums);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < RANK_STEPS; ++step) wgmma_half(sums, matrix_descriptor(t) + 2 * step, matrix_descriptor(up) + 2 * step, true);
    wgmma_commit();
    wgmma_wait<0>();
    pin_registers(sums);
}
