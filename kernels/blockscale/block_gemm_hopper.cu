// out = residual + gate * (sum over K blocks j of (a_j b_j^T) * a_scale[j, row] * b_scale[column / 128, j]
//                          + bias + t up^T), a [M, K] and b [N, K] in INT8, in blocks of 128.
//
// The ring of hopper_ring.cuh, with 128 x 128 tiles, so that a stage is one block and has one weight scale. Each
// block's int32 sums cost a conversion and a multiply-add for every result, which take about as long as its MMAs.
// Two sets of sums let one be scaled while the tensor cores fill the other.
//
// Macros: OUT (bf16 or f16), and those of hopper_ring.cuh. Generated: wgmma_int8 and wgmma_half for WIDTH.

// Beside each stage is a slot: a scale for each row, the weight's scale, and in a tile's first stage the biases.
constexpr int WEIGHT_SCALE = 4 * ROWS, BIASES = WEIGHT_SCALE + 16, SLOT_BYTES = BIASES + 2 * WIDTH;
constexpr int SLOTS = STAGES * STAGE_BYTES, STAGING = SLOTS + STAGES * SLOT_BYTES;
constexpr int PITCH = 2 * WIDTH + 16;  // of a staged row, padded so that stmatrix meets no bank twice
constexpr int SUMS = WIDTH / 2;        // for each thread
// ptxas serializes MMAs that stay in flight around a loop, so the overlap starts afresh after this many blocks.
constexpr int RUN = 4;
static_assert(WIDTH == DEPTH && STAGING + ROWS * PITCH <= FULL, "the tile does not fit");

// A column of scales is not aligned for TMA at most token counts, so one warp copies it a word at a time.
DEVICE void copy_word(u32 to, const void* from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

DEVICE void arrive_after_copies(u32 barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

DEVICE u32 load_word(u32 address) {
    u32 word;
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
    return word;
}

DEVICE void produce_slots(const Params& p, u32 base) {
    const int lane = threadIdx.x % 32, blocks = (p.k + DEPTH - 1) / DEPTH;
    const int stages = blocks + (RANK_STEPS ? (p.rank + DEPTH / 2 - 1) / (DEPTH / 2) : 0);
    Ring ring;
    for (int index = blockIdx.x / 2;; index += gridDim.x / 2) {
        const int2 origin = tile_origin(p, index);
        if (origin.x < 0) break;
        const float* tokens = p.a_scale + origin.x + lane;
#pragma unroll 1
        for (int block = 0; block < stages; ++block, tokens += p.m, ring.advance()) {
            const u32 slot = base + SLOTS + ring.stage * SLOT_BYTES + 4 * lane;
            mbarrier_wait(base + EMPTY + 8 * ring.stage, ring.parity ^ 1);
            if (block < blocks) {
#pragma unroll
                for (int row = 0; row < ROWS; row += 32)
                    if (origin.x + lane + row < p.m) copy_word(slot + 4 * row, tokens + row);
                if (lane == 0) copy_word(slot + WEIGHT_SCALE, p.b_scale + origin.y / WIDTH * blocks + block);
            }
            if (block == 0 && p.bias) {
#pragma unroll
                for (int column = 0; column < WIDTH; column += 64)
                    copy_word(slot + BIASES + 2 * column, p.bias + min(origin.y + column + 2 * lane, p.n - 2));
            }
            arrive_after_copies(base + FULL + 8 * ring.stage);
        }
    }
    commit_copies();
    await_copies<0>();
}

// Applies gate and residual to a warp's 16 staged rows, which start at `origin`.
DEVICE void gate_staged(const Params& p, int2 origin, u32 staging) {
    const int lane = threadIdx.x % 32, column = min(origin.y + lane % 16 * 8, p.n - 8);
    uint4 gates[8], residuals[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        const int row = min(origin.x + 2 * i + lane / 16, p.m - 1);
        gates[i] = open_gate<OUT>(), residuals[i] = make_uint4(0, 0, 0, 0);
        if (p.gate) gates[i] = *(const uint4*)(gate_row(p, row) + column);
        if (p.residual) residuals[i] = *(const uint4*)(p.residual + row * p.residual_stride + column);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        const u32 address = staging + (2 * i + lane / 16) * PITCH + lane % 16 * 16;
        store_shared(address, gated<OUT>(load_shared(address), gates[i], residuals[i]));
    }
}

// A warp's 16 rows go to shared memory, and the copy engine writes them out while the next tile is computed.
DEVICE void write_rows(const Params& p, const u32 (&y)[SUMS], int2 origin, u32 staging) {
    const int lane = threadIdx.x % 32;
    auto pair = [&](int i) { return OUT::pack(__uint_as_float(y[i]), __uint_as_float(y[i + 1])); };
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");  // the last tile has left
    __syncwarp();
#pragma unroll
    for (int i = 0; i < SUMS; i += 8)
        store_matrices(staging + lane % 16 * PITCH + lane / 16 * 16 + 4 * i, pair(i), pair(i + 2), pair(i + 4), pair(i + 6));
    if (p.gate || p.residual) gate_staged(p, origin, staging);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncwarp();
    if (lane < 16 && origin.x + lane < p.m)
        asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;"
                     ::"l"(p.out + (origin.x + lane) * p.out_stride + origin.y), "r"(staging + lane * PITCH),
                       "r"(2 * min(WIDTH, p.n - origin.y)) : "memory");
    __syncwarp();
}

// A block whose MMAs have been started: its stage, and the factors of this thread's two rows.
struct Started { u32 stage; float upper, lower; };

DEVICE void consume(const Params& p, u32 base, int warp) {
    const int lane = threadIdx.x % 32, warp_row = 16 * warp;
    const u32 own_rows = warp / 4 * (A_BYTES / 2);
    u32 y[SUMS], even[SUMS], odd[SUMS];  // y holds floats
    Ring ring;
    auto await_stage = [&] { mbarrier_wait(base + FULL + 8 * ring.stage, ring.parity); };
    auto slot = [&] { return base + SLOTS + ring.stage * SLOT_BYTES; };
    // Each warp releases for itself, as each reads the slot for itself.
    auto release = [&](u32 stage) {
        if (lane < 2) mbarrier_arrive_at(base + EMPTY + 8 * stage, lane);
    };
    auto start = [&](u32 (&sums)[SUMS]) {
        const u32 stage = base + ring.stage * STAGE_BYTES, scales = slot() + 4 * (warp_row + lane / 4);
        const u64 a = matrix_descriptor(stage + own_rows), b = matrix_descriptor(stage + A_BYTES);
        await_stage();
        pin_registers(sums);
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < DEPTH / 32; ++step) wgmma_int8(sums, a + 2 * step, b + 2 * step, step);
        wgmma_commit();
        const float weight = __uint_as_float(load_word(slot() + WEIGHT_SCALE));
        const Started block = {ring.stage, __uint_as_float(load_word(scales)) * weight, __uint_as_float(load_word(scales + 32)) * weight};
        ring.advance();
        return block;
    };
    auto add = [&](u32 (&sums)[SUMS], const Started& block) {
        pin_registers(sums);
        release(block.stage);
#pragma unroll
        for (int i = 0; i < SUMS; ++i)
            y[i] = __float_as_uint(fmaf((float)(int)sums[i], i & 2 ? block.lower : block.upper, __uint_as_float(y[i])));
    };

    for (int index = blockIdx.x / 2;; index += gridDim.x / 2) {
        int2 origin = tile_origin(p, index);
        if (origin.x < 0) break;
        origin.x += warp_row;
        if (p.residual)
            prefetch_l2(p.residual + min(origin.x + lane / 2, p.m - 1) * p.residual_stride + min(origin.y + lane % 2 * 64, p.n - 8));
        await_stage();
#pragma unroll
        for (int i = 0; i < SUMS; i += 4) {
            const float2 bias = OUT::unpack(p.bias ? load_word(slot() + BIASES + 4 * (i + lane % 4)) : 0);
            y[i] = y[i + 2] = __float_as_uint(bias.x), y[i + 1] = y[i + 3] = __float_as_uint(bias.y);
        }

        int left = (p.k + DEPTH - 1) / DEPTH;
#pragma unroll 1
        for (; left >= RUN; left -= RUN) {
            Started first = start(even);
#pragma unroll
            for (int done = 2; done <= RUN; done += 2) {
                const Started second = start(odd);
                wgmma_wait<1>();
                add(even, first);
                if (done < RUN) {
                    first = start(even);
                    wgmma_wait<1>();
                } else {
                    wgmma_wait<0>();
                }
                add(odd, second);
            }
        }
#pragma unroll 1
        for (; left; --left) {
            const Started block = start(even);
            wgmma_wait<0>();
            add(even, block);
        }
#if RANK_STEPS
        for (int r = 0; r < p.rank; r += DEPTH / 2, ring.advance()) {
            const u32 stage = base + ring.stage * STAGE_BYTES;
            await_stage();
            add_low_rank(y, stage + own_rows, stage + A_BYTES);
            release(ring.stage);
        }
#endif
        write_rows(p, y, origin, base + STAGING + warp_row * PITCH);
    }
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1) w8a8_gemm_block_hopper(const __grid_constant__ Params p) {
    extern __shared__ __align__(1024) u8 shared[];
    const u32 base = shared_address(shared);
    const int warp = __shfl_sync(0xffffffff, threadIdx.x / 32, 0);  // tells the compiler that it is uniform
    open_ring(p, base, 1 + 32, 2 * 8);  // filled by TMA and the slots' warp; emptied by eight warps in each block
    if (warp >= 8) {
        yield_registers<40>();
        if (warp == 9) produce_slots(p, base);
        else if (warp == 8 && elect_one()) produce(p, base);
    } else {
        claim_registers<232>();
        consume(p, base, warp);
    }
}
