// out = residual + gate * ((a b^T) * a_scale * b_scale + bias + t up^T), a [M, K] and b [N, K] in INT8.
//
// Persistent clusters of two blocks. Each block computes 128 x WIDTH; the two take neighbouring rows and share the
// weight tile by multicast. One warp feeds a ring of stages through TMA, and two warpgroups of 64 rows multiply.
//
// Every block ends its tile at the same moment, so writing results then would stall the tensor cores behind the
// whole chip's stores. A finished tile is only packed to 16 bits in registers, and leaves 32 columns at a time
// while the next tile's MMAs run.
//
// Macros: OUT (bf16 or f16), WIDTH, STAGES, RANK_STEPS (16 ranks each, in a stage; 0 for no low-rank term).
// Generated: wgmma_int8 and wgmma_half for WIDTH.

constexpr int CHUNKS = WIDTH / 32;
constexpr int STAGING_PITCH = 80;  // 64 bytes a row, padded so that stmatrix meets no bank twice
constexpr int STAGING = STAGES * STAGE_BYTES;
constexpr int COLUMNS = STAGING + ROWS * STAGING_PITCH;  // scale and bias of each column, once for each warpgroup
static_assert(WIDTH % 32 == 0 && WIDTH <= 256 && COLUMNS + 2 * WIDTH * 8 <= FULL, "the tile does not fit");

// A chunk is 32 columns of a warp's 16 rows. A lane writes 8 columns of two rows, 8 apart, and needs these for them.
struct Operands { uint4 residual[2], gate[2]; };

// Where this lane's part of a chunk starts, for a warp whose tile starts at `origin`.
DEVICE int2 lane_origin(int2 origin, int chunk) {
    return make_int2(origin.x + threadIdx.x % 32 / 4, origin.y + chunk * 32 + threadIdx.x % 4 * 8);
}

// Calls `take(i, address)` for the ith of the four Operands, if the layer has it.
template <class Take> DEVICE void each_operand(const Params& p, int2 at, Take take) {
    const int column = min(at.y, p.n - 8);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
        const int row = min(at.x + 8 * h, p.m - 1);
        if (p.residual) take(h, p.residual + row * p.residual_stride + column);
        if (p.gate) take(2 + h, gate_row(p, row) + column);
    }
}

// Shared memory turns accumulator order into rows.
DEVICE void write_chunk(const Params& p, const u32 (&packed)[WIDTH / 4], int chunk, int2 at, u32 staging, const Operands& with) {
    const int lane = threadIdx.x % 32;
    const u32 mine = staging + lane % 16 * STAGING_PITCH + lane / 16 * 16;
    __syncwarp();
#pragma unroll
    for (int c = 0; c < CHUNKS; ++c)  // registers cannot be indexed at run time
        if (c == chunk) {
            store_matrices(mine, packed[8 * c], packed[8 * c + 1], packed[8 * c + 2], packed[8 * c + 3]);
            store_matrices(mine + 32, packed[8 * c + 4], packed[8 * c + 5], packed[8 * c + 6], packed[8 * c + 7]);
        }
    __syncwarp();
#pragma unroll
    for (int h = 0; h < 2; ++h) {
        uint4 y = load_shared(staging + (8 * h + lane / 4) * STAGING_PITCH + lane % 4 * 16);
        if (p.gate || p.residual) y = gated<OUT>(y, with.gate[h], with.residual[h]);
        if (at.x + 8 * h < p.m && at.y < p.n) *(uint4*)(p.out + (at.x + 8 * h) * p.out_stride + at.y) = y;
    }
}

DEVICE void consume(const Params& p, u32 base, int group) {
    const int thread = threadIdx.x % 128, lane = thread % 32, warp_row = group * 64 + thread / 32 * 16;
    const u32 staging = base + STAGING + warp_row * STAGING_PITCH, columns = base + COLUMNS + group * WIDTH * 8;
    u32 sums[WIDTH / 2] = {}, packed[WIDTH / 4];  // CUDA 12 serializes wgmma on sums that start undefined
    int2 finished = make_int2(0, 0);
    int written = CHUNKS;  // chunks of the finished tile that have left
    // Stages between chunks. Spread over the tile, the epilogue's traffic leaves the operands' loads on time.
    const int pace = max(min(p.k / (DEPTH * (CHUNKS + 1)), 4), 1);
    Ring ring;
    auto release = [&](u32 stage) {
        if (lane == 0 && thread < 64) mbarrier_arrive_at(base + EMPTY + 8 * stage, thread / 32);
    };
    // A load from global memory takes longer than a stage's MMAs, so each chunk's operands are sent for a chunk early.
    // Every block reads the same gate, which must come through L1: from L2 it would cost a third of the GEMM.
    const uint4 zeros = make_uint4(0, 0, 0, 0), ones = open_gate<OUT>();
    uint4 ahead[2] = {zeros, zeros};
    auto send_for = [&](int chunk) {
        each_operand(p, lane_origin(finished, chunk), [&](int i, const u16* from) {
            if (i < 2) ahead[i] = __ldcg((const uint4*)from);
            else if (i == 2) asm volatile("prefetch.global.L1 [%0];" ::"l"(from));
        });
    };
    auto write_next = [&] {
        Operands with = {{ahead[0], ahead[1]}, {ones, ones}};
        each_operand(p, lane_origin(finished, written), [&](int i, const u16* from) {
            if (i >= 2) with.gate[i % 2] = __ldg((const uint4*)from);
        });
        write_chunk(p, packed, written, lane_origin(finished, written), staging, with);
        if (++written < CHUNKS) send_for(written);
    };

    for (int index = blockIdx.x / 2;; index += gridDim.x / 2) {
        int2 origin = tile_origin(p, index);
        if (origin.x < 0) break;
        origin.x += warp_row;
        if (written == 0) send_for(0);

        // Asked for now, needed after the loop. Indices past the edge are clamped: those results are never written.
        const int pair = min(origin.y + 2 * thread, p.n - 2);
        const float scale0 = p.b_scale[pair * p.b_scale_stride], scale1 = p.b_scale[(pair + 1) * p.b_scale_stride];
        const u32 biases = p.bias ? *(const u32*)(p.bias + pair) : 0;
        const float upper = p.a_scale[min(origin.x + lane / 4, p.m - 1)];
        const float lower = p.a_scale[min(origin.x + lane / 4 + 8, p.m - 1)];

        u32 previous = 0;
        int pause = pace;
        for (int k = 0; k < p.k; k += DEPTH) {
            const u32 stage = base + ring.stage * STAGE_BYTES;
            const u64 a = matrix_descriptor(stage + group * (A_BYTES / 2)), b = matrix_descriptor(stage + A_BYTES);
            mbarrier_wait(base + FULL + 8 * ring.stage, ring.parity);
            wgmma_fence();
#pragma unroll
            for (int step = 0; step < DEPTH / 32; ++step) wgmma_int8(sums, a + 2 * step, b + 2 * step, k || step);
            wgmma_commit();
            wgmma_wait<1>();
            if (k) release(previous);
            previous = ring.stage;
            ring.advance();
            if (written < CHUNKS && --pause == 0) write_next(), pause = pace;
        }
        while (written < CHUNKS) write_next();

        named_barrier(1 + group, 128);  // no warp still reads the last tile's columns
        if (2 * thread < WIDTH) {
            const float2 bias = OUT::unpack(biases);
            store_shared(columns + 16 * thread, make_uint4(__float_as_uint(scale0), __float_as_uint(scale1),
                                                           __float_as_uint(bias.x), __float_as_uint(bias.y)));
        }
        named_barrier(1 + group, 128);
        wgmma_wait<0>();
        pin_registers(sums);
        release(previous);

#pragma unroll
        for (int j = 0; j < WIDTH / 8; ++j) {
            const uint4 column = load_shared(columns + 64 * j + lane % 4 * 16);
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const float scale = __uint_as_float(i & 1 ? column.y : column.x), bias = __uint_as_float(i & 1 ? column.w : column.z);
                sums[4 * j + i] = __float_as_uint(fmaf((float)(int)sums[4 * j + i] * (i & 2 ? lower : upper), scale, bias));
            }
        }
#if RANK_STEPS
        // The sums are floats now, and the low-rank product comes through the same ring as 16-bit stages.
        for (int r = 0; r < p.rank; r += DEPTH / 2) {
            const u32 stage = base + ring.stage * STAGE_BYTES;
            mbarrier_wait(base + FULL + 8 * ring.stage, ring.parity);
            add_low_rank(sums, stage + group * (A_BYTES / 2), stage + A_BYTES);
            release(ring.stage);
            ring.advance();
        }
#endif
#pragma unroll
        for (int i = 0; i < WIDTH / 4; ++i) packed[i] = OUT::pack(__uint_as_float(sums[2 * i]), __uint_as_float(sums[2 * i + 1]));
        finished = origin;
        written = 0;
    }

    // The last tile has no MMAs to hide behind, but the accumulators' registers are free for all its operands at once.
    if (written) return;
    Operands with[CHUNKS];
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        with[chunk] = {{zeros, zeros}, {ones, ones}};
        each_operand(p, lane_origin(finished, chunk), [&](int i, const u16* from) {
            (i < 2 ? with[chunk].residual[i % 2] : with[chunk].gate[i % 2]) = *(const uint4*)from;
        });
    }
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) write_chunk(p, packed, chunk, lane_origin(finished, chunk), staging, with[chunk]);
}

extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1) w8a8_gemm_hopper(const __grid_constant__ Params p) {
    extern __shared__ __align__(1024) u8 shared[];
    const u32 base = shared_address(shared);
    const int group = __shfl_sync(0xffffffff, threadIdx.x / 128, 0);  // tells the compiler that it is uniform
    open_ring(p, base, 1, 4);  // read by both warpgroups of both blocks
    if (group == 2) {
        yield_registers<24>();
        if (threadIdx.x < 256 + 32 && elect_one()) produce(p, base);
    } else {
        claim_registers<240>();
        consume(p, base, group);
    }
}
