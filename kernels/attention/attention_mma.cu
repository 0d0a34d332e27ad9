// Attention over the pre-pass's codes, as `attend_ref`, on mma.sync.
//
// A block takes ROWS queries of one head, and passes its keys and values through a ring, TILE keys to a stage. The
// blocks on a multiprocessor drift apart, so that one's softmax runs beside another's MMAs.
//
// No integer is ever converted: the MMAs start from MAGIC_BITS, so their sums read as floats, MAGIC too large. From
// scores that goes with the subtraction of their maximum, exactly. In the output it is left to build up for SETTLE
// tiles, which costs far less precision than rounding v does, and then taken off at once.
//
// Macros: those of softmax.cuh, HALF_PV, WARPS, WARP_ROWS, STAGES, RESIDENT (blocks on a multiprocessor) and HOLD_Q
// (whether q stays in registers).

constexpr int THREADS = 32 * WARPS, ROWS = WARPS * WARP_ROWS, DOWN = WARP_ROWS / 16, SLICES = WIDTH / 32;
constexpr int V_BYTES = HALF_PV ? 2 : 1, V_PITCH = TILE * V_BYTES, V_SLICES = V_PITCH / 32;
constexpr int K_STAGE = TILE * WIDTH, SCALES = K_STAGE + WIDTH * V_PITCH;
constexpr int STAGE_BYTES = SCALES + 128;  // keys, values, and the keys' four scales
constexpr int START = STAGES * STAGE_BYTES, JOB = START + 16, Q_SCALES = JOB + 16, SPARE = Q_SCALES + 4 * ROWS;  // after the ring
constexpr int SETTLE = 8;
constexpr float HALF_TOP = 15 - LAG;  // float16 probabilities are 2^HALF_TOP at the level, so that small ones stay normal

static_assert(BLOCK % ROWS == 0 && BLOCK == 2 * TILE && STAGES >= 2, "unsupported tile");

DEVICE int first_row(u32 thread) { return thread / 32 * WARP_ROWS + thread % 32 / 4; }

// What is added to the logits of `key` and the key after it. With a mask, keys count through the batch.
DEVICE float2 key_bias(const Params& p, int key) {
    if (MASKED) return *(const float2*)(p.bias + key);
    return make_float2(key < p.keys ? 0 : -infinity(), key + 1 < p.keys ? 0 : -infinity());
}

// The 16-byte chunks of a row are permuted so that the eight rows of one ldmatrix fall into different banks.
template <int PITCH> DEVICE u32 place(int row, int chunk) { return row * PITCH + 16 * (chunk ^ (PITCH == 64 ? row >> 1 & 3 : row & 7)); }

// Where a lane points ldmatrix for two MMAs' second operands: 16 rows of slice 0. Slice s is at that ^ 32 s.
template <int PITCH> DEVICE u32 operand_place() { return place<PITCH>(threadIdx.x % 32 / 16 * 8 + threadIdx.x % 8, threadIdx.x / 8 % 2); }

// Copies COUNT rows of PITCH bytes, which are STRIDE apart in memory. Counting from `first` in chunks of 16 bytes lets
// one register hold a place in any tensor.
template <int COUNT, int PITCH, int STRIDE> DEVICE void copy_rows(u32 thread, u32 to, const u8* tensor, u32 first) {
    constexpr int CHUNKS = PITCH / 16, PASS = THREADS / CHUNKS;
    static_assert(PASS % 8 == 0 && COUNT % PASS == 0, "unsupported tile");
    const u32 row = thread / CHUNKS, chunk = thread % CHUNKS;
    const uint4* const from = (const uint4*)tensor + (first + row * (STRIDE / 16) + chunk);
    UNROLLED(i, COUNT / PASS) copy_async(to + place<PITCH>(row, chunk) + i * PASS * PITCH, from + i * PASS * STRIDE / 16, true);
}

// A thread's operands from q. If they do not fit in registers they wait in shared memory, where only it reads them.
struct Queries {
    uint4 held[DOWN][SLICES];
    u32 own;

    __device__ Queries(const u8* row, u32 spare) : own(spare + 16 * threadIdx.x) {
        UNROLLED(i, DOWN) UNROLLED(slice, SLICES) {
            const u32* const from = (const u32*)(row + 16 * i * WIDTH + 32 * slice) + threadIdx.x % 4;
            const uint4 operand = make_uint4(from[0], from[2 * WIDTH], from[4], from[2 * WIDTH + 4]);
            if constexpr (HOLD_Q) held[i][slice] = operand;
            else store_shared(own + (i * SLICES + slice) * 16 * THREADS, operand);
        }
    }

    __device__ uint4 at(int i, int slice) const {
        return HOLD_Q ? held[i][slice] : load_shared(own + (i * SLICES + slice) * 16 * THREADS);
    }
};

// The running state of 16 queries. The true sums are `(out - MAGIC * surplus) * 2^level` and `total * 2^level`.
struct Rows {
    u32 out[WIDTH / 2] = {};  // floats
    float level[2] = {FLOOR, FLOOR}, total[2] = {}, surplus[2] = {};

    __device__ void settle(const float (&peak)[2]) {
        UNROLLED(r, 2) {
            const float raised = fmaxf(level[r], peak[r]), factor = power_of_two(level[r] - raised), less = -MAGIC * surplus[r] * factor;
            UNROLLED(i, WIDTH / 4) {
                u32& sum = out[i / 2 * 4 + 2 * r + i % 2];
                sum = __float_as_uint(fmaf(__uint_as_float(sum), factor, less));
            }
            level[r] = raised, total[r] *= factor, surplus[r] = 0;
        }
    }
};

// What is needed of the job waits in shared memory, so that no register holds it through the loop.
struct Notes { u32 first_tile, first_bias, job; };

typedef u32 Scores[DOWN][TILE / 2];
typedef u32 Probabilities[DOWN][4 * V_SLICES];

// MAGIC_BITS comes from shared memory. Given a constant, the compiler spends an instruction on every sum to set it.
template <int COUNT> DEVICE void start_sums(u32 (&sums)[DOWN][COUNT], uint4 start) {
    UNROLLED(i, DOWN) UNROLLED(n, COUNT) sums[i][n] = ((const u32*)&start)[n % 4];
}

DEVICE void score(Scores& scores, const Queries& queries, u32 keys, uint4 start) {
    start_sums(scores, start);
    UNROLLED(slice, SLICES) {
        uint4 a[DOWN];
        UNROLLED(i, DOWN) a[i] = queries.at(i, slice);
        UNROLLED(j, TILE / 16) {
            const uint4 b = load_matrices(keys + (operand_place<WIDTH>() ^ 32 * slice) + 16 * j * WIDTH);
            UNROLLED(i, DOWN) mma_int8(scores[i] + 8 * j, a[i], b.x, b.y);
            UNROLLED(i, DOWN) mma_int8(scores[i] + 8 * j + 4, a[i], b.z, b.w);
        }
    }
}

DEVICE void add_values(Rows (&rows)[DOWN], const Probabilities& packed, const float (&weight)[DOWN][2], u32 values, uint4 start) {
    UNROLLED(j, WIDTH / 16) {
        u32 sums[DOWN][8];
        start_sums(sums, start);
        UNROLLED(slice, V_SLICES) {
            const uint4 b = load_matrices(values + (operand_place<V_PITCH>() ^ 32 * slice) + 16 * j * V_PITCH);
            UNROLLED(half, 2) UNROLLED(i, DOWN) {
                const u32* const a = packed[i] + 4 * slice;
                if constexpr (HALF_PV) mma_half<f16>(rows[i].out + 8 * j + 4 * half, {a[0], a[1], a[2], a[3]}, half ? b.z : b.x, half ? b.w : b.y);
                else mma_int8<true>(sums[i] + 4 * half, {a[0], a[1], a[2], a[3]}, half ? b.z : b.x, half ? b.w : b.y);
            }
        }
        if (!HALF_PV) UNROLLED(i, DOWN) UNROLLED(n, 8) {
            u32& sum = rows[i].out[8 * j + n];
            sum = __float_as_uint(fmaf(__uint_as_float(sums[i][n]), weight[i][n / 2 % 2], __uint_as_float(sum)));
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) w8a8_attention_mma(const __grid_constant__ Params p) {
    extern __shared__ __align__(128) u8 shared[];
    const u32 ring = shared_address(shared);
    grid_dependency_release();
    grid_dependency_wait();

    const Job<ROWS> job(p, blockIdx.x);
    const int last = (p.keys - 1) / TILE, query = job.top + first_row(threadIdx.x);
    auto fill = [&](u32 stage, u32 first, int tile) {
        if (tile >= 0) {
            const u32 index = first + tile, thread = thread_again();
            copy_rows<TILE, WIDTH, WIDTH>(thread, stage, p.k, index * (K_STAGE / 16));
            copy_rows<WIDTH, V_PITCH, 2 * V_PITCH>(thread, stage + K_STAGE, p.v, (index / 2 * 2 * WIDTH + index % 2) * (V_PITCH / 16));
            copy_async(stage + SCALES, (const uint4*)p.k_scale + index, thread == 0);
        }
        commit_copies();
    };
    UNROLLED(i, STAGES - 1) fill(ring + i * STAGE_BYTES, job.k_row / TILE, last - i);

    const Queries queries(p.q + (u64)(job.q_row + query) * WIDTH, ring + SPARE);
    if (threadIdx.x == 0) store_shared(ring + START, make_uint4(MAGIC_BITS, MAGIC_BITS, MAGIC_BITS, MAGIC_BITS));
    if (threadIdx.x == 0) store_shared(ring + JOB, make_uint4(job.k_row / TILE, job.item * padded(p.keys), blockIdx.x, 0));
    const volatile Notes& notes = *(const Notes*)(shared + JOB);
    Rows rows[DOWN];
    float* const q_scales = (float*)(shared + Q_SCALES);
    if (threadIdx.x % 4 < 2 * DOWN) q_scales[threadIdx.x / 4 * 2 * DOWN + threadIdx.x % 4] = p.q_scale[job.q_row + query + threadIdx.x % 4 * 8];
    u32 stage = ring;

    auto take = [&](int tile, bool biased) {
        await_copies<STAGES - 2>();
        __syncthreads();
        fill(stage == ring ? ring + (STAGES - 1) * STAGE_BYTES : stage - STAGE_BYTES, notes.first_tile, tile - (STAGES - 1));
        Scores scores;
        score(scores, queries, stage, load_shared(ring + START));

        // A logit is (x - zero) * step. Keys with a bias become logits here, and the others never do.
        float x[DOWN][TILE / 2], step[DOWN][2], zero = MAGIC;
        UNROLLED(i, DOWN) UNROLLED(n, TILE / 2) x[i][n] = __uint_as_float(scores[i][n]);
        const u32 thread = thread_again();
        const float k_scale = ((const float*)(shared + (stage - ring) + SCALES))[thread % 4];
        UNROLLED(i, DOWN) UNROLLED(r, 2) step[i][r] = q_scales[thread / 4 * 2 * DOWN + 2 * i + r] * k_scale;
        if (biased) {
            const int first = (MASKED ? notes.first_bias : 0) + tile * TILE + thread % 4 * 2;
            UNROLLED(j, TILE / 8) {
                const float2 bias = key_bias(p, first + 8 * j);
                UNROLLED(i, DOWN) UNROLLED(e, 4) x[i][4 * j + e] = fmaf(x[i][4 * j + e] - MAGIC, step[i][e / 2], e % 2 ? bias.y : bias.x);
            }
            UNROLLED(i, DOWN) step[i][0] = step[i][1] = 1;
            zero = 0;
        }

        float most[DOWN][2], own[DOWN][2], peak[DOWN][2];
        bool unsettled = !HALF_PV && tile % SETTLE == 0;
        UNROLLED(i, DOWN) UNROLLED(r, 2) {
            most[i][r] = FLOOR;
            UNROLLED(n, TILE / 4) most[i][r] = fmaxf(most[i][r], x[i][n / 2 * 4 + 2 * r + n % 2]);
            own[i][r] = __fmul_rn(most[i][r] - zero, step[i][r]);  // never fused, so that `own - peak` can be exactly 0
            peak[i][r] = row_max(own[i][r]);
            unsettled |= peak[i][r] - rows[i].level[r] > LAG;
        }
        if (__any_sync(EVERY_LANE, unsettled)) UNROLLED(i, DOWN) rows[i].settle(peak[i]);

        Probabilities packed;
        float weight[DOWN][2];
        UNROLLED(i, DOWN) {
            UNROLLED(r, 2) {
                const float offset = HALF_PV ? own[i][r] - rows[i].level[r] + HALF_TOP : own[i][r] - peak[i][r] + LOG2_255;
                float sum;
                UNROLLED(n, TILE / 4) {
                    float& y = x[i][n / 2 * 4 + 2 * r + n % 2];
                    y = power_of_two(fmaf(y - most[i][r], step[i][r], offset));
                    sum = n ? sum + y : y;
                }
                weight[i][r] = HALF_PV ? 1 : power_of_two(peak[i][r] - rows[i].level[r]);
                rows[i].total[r] = fmaf(sum, weight[i][r], rows[i].total[r]);
                if (!HALF_PV) rows[i].surplus[r] += weight[i][r];
            }
#if HALF_PV
            UNROLLED(n, TILE / 4) packed[i][n] = f16::pack(x[i][2 * n], x[i][2 * n + 1]);
#else
            pack_probabilities(packed[i], x[i]);
#endif
        }
        add_values(rows, packed, weight, stage + K_STAGE, load_shared(ring + START));
        stage = stage == ring + (STAGES - 1) * STAGE_BYTES ? ring : stage + STAGE_BYTES;
    };
    // Backwards, so that the tile with the padding comes while the sums need no registers yet.
    if (!MASKED) take(last, true);
#pragma unroll 1
    for (int tile = last - !MASKED; tile >= 0; --tile) {
        asm volatile("" : "+r"(tile));  // or the compiler counts the tiles in two registers
        take(tile, MASKED);
    }

    const Job<ROWS> done(p, notes.job);
    UNROLLED(i, DOWN) {
        done.write(p, done.top + first_row(thread_again()) + 16 * i, rows[i].total, p.v_scale + done.kv_index * WIDTH, p.v_mean + done.kv_index * WIDTH,
                   [&](int n, int r) { return fmaf(-MAGIC, rows[i].surplus[r], __uint_as_float(rows[i].out[n])); });
    }
}
