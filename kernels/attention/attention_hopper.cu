// Attention over the pre-pass's codes, as `attend_ref` with tiles of BLOCK keys, on wgmma.
//
// One persistent block on each multiprocessor. One thread feeds two rings through TMA, of queries and of keys with
// their values, and GROUPS warpgroups take 64 queries each. Tensor cores, exponentials and all other instructions each
// need about the same time, so they must overlap. Three warpgroups do that by drifting apart. Two have the registers
// to run a tile's softmax during the product with the values of the tile before.
//
// Macros: those of softmax.cuh, GROUPS, STAGES, SHARED_BYTES.
// Generated: wgmma_scores for BLOCK columns, and wgmma_values for WIDTH.

constexpr int ROWS = 64 * GROUPS, THREADS = 128 * (GROUPS + 1);
constexpr bool OVERLAP = GROUPS == 2;
constexpr int Q_BYTES = ROWS * WIDTH, K_BYTES = BLOCK * WIDTH;
constexpr int Q_START = STAGES * 2 * K_BYTES, BARRIERS = Q_START + 2 * Q_BYTES;
constexpr float STEEP = 0.125f;  // with larger steps, a rounded peak could be far from the logit that it stands for

static_assert(BARRIERS + 16 * (STAGES + 2) <= SHARED_BYTES && STAGES > OVERLAP, "unsupported ring");

// COUNT slots of BYTES from START, each with a barrier for being full and one for being empty, from FULL.
template <int START, int BYTES, int COUNT, int FULL> struct Ring {
    u32 base, index = 0, parity = 0;

    __device__ u32 slot() const { return base + START + index * BYTES; }
    __device__ u32 full() const { return base + FULL + 16 * index; }
    __device__ u32 empty() const { return full() + 8; }
    __device__ void advance() {
        if (++index == COUNT) index = 0, parity ^= 1;
    }
    __device__ void claim() const { mbarrier_wait(empty(), parity ^ 1), mbarrier_expect(full(), BYTES); }
    __device__ void await() const { mbarrier_wait(full(), parity); }
};
typedef Ring<0, 2 * K_BYTES, STAGES, BARRIERS> KeyRing;
typedef Ring<Q_START, Q_BYTES, 2, BARRIERS + 16 * STAGES> QueryRing;

DEVICE void release(u32 empty) {
    if (threadIdx.x % 32 == 0) mbarrier_arrive(empty);
}

DEVICE void produce(const Params& p, u32 base) {
    KeyRing keys{base};
    QueryRing queries{base};
    for (int index = blockIdx.x; index < Job<ROWS>::count(p); index += gridDim.x, queries.advance()) {
        const Job<ROWS> job(p, index);
        queries.claim();
        tma_load(queries.slot(), p.q, queries.full(), 0, job.q_row + job.top);  // rows past the head's are never written
        for (int key = 0; key < p.keys; key += BLOCK, keys.advance()) {
            const int row = job.k_row + key;
            keys.claim();
            tma_load(keys.slot(), p.k, keys.full(), 0, row);
            tma_load(keys.slot() + K_BYTES, p.v, keys.full(), 0, row / BLOCK * WIDTH);
        }
    }
}

// Whether any of this lane's four keys of a tile has one.
DEVICE bool has_bias(const Params& p, u32 item, int key) {
    if (!MASKED) return key + BLOCK > p.keys;
    const uint4 four = ((const uint4*)p.bias)[(item * padded(p.keys) + key) / 4 + threadIdx.x % 32];
    return four.x | four.y | four.z | four.w;
}

// One tile's scores, which turn into probabilities in place. Those of row r are `2^(logit - level[r])`.
struct Scores {
    u32 x[BLOCK / 2];
    float level[2], total[2];

    __device__ void start(u32 queries, u32 keys) {
        wgmma_fence();
        UNROLLED(i, WIDTH / 32) wgmma_scores(x, matrix_descriptor<WIDTH>(queries) + 2 * i, matrix_descriptor<WIDTH>(keys) + 2 * i, i);
        wgmma_commit();
    }

    // The nth of the 16 that row r has in half h, which share a scale.
    DEVICE int at(int r, int h, int n) { return h * (TILE / 2) + n / 2 * 4 + 2 * r + n % 2; }

    __device__ void exponentiate(const Params& p, u32 item, int key, bool biased, const float (&q_scale)[2], const float (&k_scale)[2]) {
        pin_registers(x);
        float step[2][2], peak[2] = {FLOOR, FLOOR};
        UNROLLED(r, 2) UNROLLED(h, 2) step[r][h] = q_scale[r] * k_scale[h];
        const bool steep = fmaxf(q_scale[0], q_scale[1]) * fmaxf(k_scale[0], k_scale[1]) > STEEP;
        if (__any_sync(EVERY_LANE, biased || steep)) {
            UNROLLED(j, BLOCK / 8) {
                const float2 bias = key_bias(p, item, key + 8 * j + threadIdx.x % 4 * 2);
                UNROLLED(e, 4) {
                    const float logit = fmaf((int)x[4 * j + e], step[e / 2][j / 8], e % 2 ? bias.y : bias.x);
                    x[4 * j + e] = __float_as_uint(logit), peak[e / 2] = fmaxf(peak[e / 2], logit);
                }
            }
            UNROLLED(r, 2) step[r][0] = step[r][1] = 1;
        } else {
            UNROLLED(r, 2) UNROLLED(h, 2) {
                int most = x[at(r, h, 0)];  // integers take the maximum of three in one instruction
                UNROLLED(n, 16) most = max(most, (int)x[at(r, h, n)]), x[at(r, h, n)] = __float_as_uint((int)x[at(r, h, n)]);
                peak[r] = fmaxf(peak[r], __fmul_ru(most, step[r][h]));
            }
        }
        UNROLLED(r, 2) {
            level[r] = __fadd_ru(row_max(peak[r]), -LOG2_255);  // rounded up, so that none passes 255
            UNROLLED(h, 2) UNROLLED(n, 16) {
                const float y = power_of_two(fmaf(__uint_as_float(x[at(r, h, n)]), step[r][h], -level[r]));
                x[at(r, h, n)] = __float_as_uint(y), total[r] = h || n ? total[r] + y : y;
            }
        }
    }
};

// The running state of a warp's queries. The true sums are `out * 2^level` and `total * 2^level`.
struct Rows {
    float out[WIDTH / 2] = {}, level[2] = {FLOOR, FLOOR}, total[2] = {}, weight[2];
    u32 packed[BLOCK / 8];

    // Takes a tile's probabilities, once the tile before has been added.
    __device__ void take(const Scores& scores) {
        pack_probabilities(packed, (const float(&)[BLOCK / 2])scores.x);
        if (__any_sync(EVERY_LANE, scores.level[0] - level[0] > LAG || scores.level[1] - level[1] > LAG)) UNROLLED(r, 2) {
            const float raised = fmaxf(level[r], scores.level[r]), factor = power_of_two(level[r] - raised);
            UNROLLED(i, WIDTH / 4) out[i / 2 * 4 + 2 * r + i % 2] *= factor;
            level[r] = raised, total[r] *= factor;
        }
        UNROLLED(r, 2) weight[r] = power_of_two(scores.level[r] - level[r]), total[r] = fmaf(scores.total[r], weight[r], total[r]);
    }

    __device__ void start(u32 (&sums)[WIDTH / 2], u32 values) {
        pin_registers(packed);
        wgmma_fence();
        UNROLLED(i, BLOCK / 32) wgmma_values(sums, packed + 4 * i, matrix_descriptor(values) + 2 * i, i);
        wgmma_commit();
    }

    __device__ void add(u32 (&sums)[WIDTH / 2], u32 empty) {
        wgmma_wait<0>();
        pin_registers(sums);
        pin_registers(packed);  // wgmma has been reading them until now
        release(empty);
        UNROLLED(n, WIDTH / 2) out[n] = fmaf((int)sums[n], weight[n / 2 % 2], out[n]);
    }
};

DEVICE void consume(const Params& p, u32 base, int group) {
    KeyRing keys{base};
    QueryRing queries{base};
    // CUDA 12 serializes wgmma on sums that start undefined. Three warpgroups have no room for both products' sums.
    Scores scores = {};
    u32 own_sums[WIDTH / 2] = {};
    u32(&sums)[WIDTH / 2] = OVERLAP || WIDTH < BLOCK ? own_sums : (u32(&)[WIDTH / 2])scores.x;
    for (int index = blockIdx.x; index < Job<ROWS>::count(p); index += gridDim.x, queries.advance()) {
        const Job<ROWS> job(p, index);
        const int query = job.top + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
        float q_scale[2];
        UNROLLED(r, 2) q_scale[r] = p.q_scale[job.q_row + min(query + 8 * r, p.queries - 1)];
        Rows rows;
        u32 values, empty;  // of the tile whose probabilities `rows` holds
        queries.await();

        auto take = [&](int key, bool after_another) {
            const float* const k_scales = p.k_scale + ((job.k_row + key) / 16 + threadIdx.x % 4);
            const float k_scale[2] = {k_scales[0], k_scales[4]};
            const bool biased = has_bias(p, job.item, key);
            if (after_another && !OVERLAP) rows.start(sums, values), rows.add(sums, empty);
            keys.await();
            scores.start(queries.slot() + group * (Q_BYTES / GROUPS), keys.slot());
            if (after_another && OVERLAP) rows.start(sums, values), wgmma_wait<1>();
            else wgmma_wait<0>();
            scores.exponentiate(p, job.item, key, biased, q_scale, k_scale);
            if (after_another && OVERLAP) pin_registers(scores.x), rows.add(sums, empty);
            rows.take(scores);
            values = keys.slot() + K_BYTES, empty = keys.empty();
            keys.advance();
        };
        take(0, false);
#pragma unroll 1
        for (int key = BLOCK; key < p.keys; key += BLOCK) take(key, true);
        release(queries.empty());
        rows.start(sums, values), rows.add(sums, empty);
        job.write(p, query, rows.total, [&](int n, int) { return rows.out[n]; });
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) w8a8_attention_hopper(const __grid_constant__ Params p) {
    extern __shared__ __align__(1024) u8 shared[];
    const u32 base = shared_address(shared);
    const int group = __shfl_sync(EVERY_LANE, threadIdx.x / 128, 0);  // tells the compiler that it is uniform
    if (threadIdx.x == 0) {
        tma_prefetch(p.q), tma_prefetch(p.k), tma_prefetch(p.v);
        for (int slot = 0; slot < STAGES + 2; ++slot) {
            mbarrier_init(base + BARRIERS + 16 * slot, 1);
            mbarrier_init(base + BARRIERS + 16 * slot + 8, 4 * GROUPS);  // every warp that reads
        }
        mbarrier_init_fence();
    }
    __syncthreads();
    grid_dependency_release();
    grid_dependency_wait();
    if (group == GROUPS) {
        yield_registers<OVERLAP ? 24 : 32>();
        if (threadIdx.x < 128 * GROUPS + 32 && elect_one()) produce(p, base);
    } else {
        claim_registers<OVERLAP ? 240 : 160>();
        consume(p, base, group);
    }
}
