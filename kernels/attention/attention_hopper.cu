// Attention over the pre-pass's codes, as `attend_ref` with tiles of BLOCK keys, on wgmma.
//
// One persistent block on each multiprocessor. One thread feeds two rings through TMA, of queries and of keys with
// their values, and three warpgroups take 64 queries each. Tensor cores, exponentials and all other instructions each
// need about the same time, so they must overlap. The warpgroups take turns at the exponentials, which keeps them apart.
//
// v is unsigned here, 128 too large. A tile's sums then lie from 0 to 2^23, so their bits read as subnormal floats, and
// none is converted. The surplus is summed beside them, and taken off at the end.
//
// The jobs seldom fill the last round, so those of the last two are cut into equal shares of tiles. A block starts the
// job at the end of its share, and hands its state to the next block, which finishes that job last. No bit changes.
//
// Macros: those of softmax.cuh, GROUPS, STAGES, SHARED_BYTES.
// Generated: wgmma_scores for BLOCK columns, and wgmma_values for WIDTH.

constexpr int ROWS = 64 * GROUPS, CONSUMERS = 128 * GROUPS;
constexpr float STEEP = 0.125f;  // with larger steps, a rounded peak could be far from the logit that it stands for
constexpr float LIFT = 0x1p100f, UNIT = 0x1p-49f;  // a subnormal's last bit is 2^-149, and UNIT once it is lifted
constexpr int TURN = 12;  // of a thread's 16 registers of probabilities, after which the next warpgroup may start

// ---- Shared memory: two rings. A slot has codes, notes, and a barrier each for being full and being empty ----

struct __align__(16) KeyNotes {
    float scales[2][4], bias[MASKED ? BLOCK : 4];
    int count;  // keys from the tile's first on. Any others are padding.
};

struct __align__(16) QueryNotes {
    float scales[ROWS], v_scale[WIDTH], v_mean[WIDTH];
    int job, tiles;  // no tiles end the block's work
    int resumes, finishes;
};

template <class Notes, int START, int BYTES, int COUNT, int NOTES, int BARRIERS> struct Ring {
    u8* shared;
    u32 index = 0, parity = 0;

    __device__ u32 codes() const { return shared_address(shared) + START + index * BYTES; }
    __device__ Notes& notes() const { return ((Notes*)(shared + NOTES))[index]; }
    __device__ u32 full() const { return shared_address(shared) + BARRIERS + 16 * index; }
    __device__ u32 empty() const { return full() + 8; }
    __device__ void advance() {
        if (++index == COUNT) index = 0, parity ^= 1;
    }
    __device__ void claim() const { mbarrier_wait(empty(), parity ^ 1); }
    __device__ void copy(void* to, const void* from, u32 bytes) const { bulk_load(shared_address(to), from, bytes, full()); }
    __device__ void await() const { mbarrier_wait(full(), parity); }
    __device__ void release() {
        __syncwarp();
        if (threadIdx.x % 32 == 0) mbarrier_arrive(empty());
        advance();
    }
};

constexpr int Q_BYTES = ROWS * WIDTH, K_BYTES = BLOCK * WIDTH, Q_START = STAGES * 2 * K_BYTES, KEY_NOTES = Q_START + 2 * Q_BYTES;
constexpr int QUERY_NOTES = KEY_NOTES + STAGES * sizeof(KeyNotes), BARRIERS = QUERY_NOTES + 2 * sizeof(QueryNotes);
static_assert(BARRIERS + 16 * (STAGES + 2) <= SHARED_BYTES, "too little shared memory");
typedef Ring<KeyNotes, 0, 2 * K_BYTES, STAGES, KEY_NOTES, BARRIERS> KeyRing;
typedef Ring<QueryNotes, Q_START, Q_BYTES, 2, QUERY_NOTES, BARRIERS + 16 * STAGES> QueryRing;

// ---- The producer. It alone knows which tiles of keys a job has, so a list of them would change nothing else ----

DEVICE void produce(const Params& p, u8* shared) {
    KeyRing keys{shared};
    QueryRing queries{shared};
    const u32 tiles = padded(p.keys) / BLOCK;
    // After the whole jobs the others lie end to end, and this block has their tiles from `start` to `end`.
    u32 next = blockIdx.x;
    const int start = blockIdx.x * p.share + min(blockIdx.x, p.longer_shares);
    int end = start + p.share + (blockIdx.x < p.longer_shares);
    for (; next < p.whole_jobs || end > start; queries.advance()) {
        u32 index = next, first = 0, last = tiles;
        if (next < p.whole_jobs) {
            next += gridDim.x;
        } else {
            const int before = (end - 1) / tiles * tiles;
            index = p.whole_jobs + before / tiles, first = max(start - before, 0), last = end - before, end = before;
        }
        const Job<ROWS> job(p, index);
        const u32 scale_bytes = 4 * min(ROWS, padded(p.queries) - job.top);
        QueryNotes& notes = queries.notes();
        queries.claim();
        notes.job = index, notes.tiles = last - first, notes.resumes = first > 0, notes.finishes = last == tiles;
        mbarrier_expect(queries.full(), Q_BYTES + scale_bytes + 8 * WIDTH);
        tma_load(queries.codes(), p.q, queries.full(), 0, job.q_row + job.top);  // rows past the head's are never written
        queries.copy(notes.scales, p.q_scale + job.q_row + job.top, scale_bytes);
        queries.copy(notes.v_scale, p.v_scale + job.kv_index * WIDTH, 4 * WIDTH);
        queries.copy(notes.v_mean, p.v_mean + job.kv_index * WIDTH, 4 * WIDTH);
#pragma unroll 1
        for (u32 key = first * BLOCK; key < last * BLOCK; key += BLOCK, keys.advance()) {
            const u32 row = job.k_row + key;
            keys.claim();
            keys.notes().count = p.keys - key;
            mbarrier_expect(keys.full(), 2 * K_BYTES + 32 + MASKED * 4 * BLOCK);
            tma_load(keys.codes(), p.k, keys.full(), 0, row);
            tma_load(keys.codes() + K_BYTES, p.v, keys.full(), 0, row / BLOCK * WIDTH);
            keys.copy(keys.notes().scales, p.k_scale + row / 16, 32);
            if (MASKED) keys.copy(keys.notes().bias, p.bias + (job.item * padded(p.keys) + key), 4 * BLOCK);
        }
    }
    queries.claim();
    queries.notes().tiles = 0;
    mbarrier_arrive(queries.full());
}

// ---- The consumers ----

struct Turns {
    int group;
    u32 zero;  // which the compiler does not know

    __device__ void await() const { named_barrier(1 + group, 256); }
    // Without `after`, the compiler moves this ahead of the work that it should follow.
    __device__ void pass(u32 after = 0) const { named_arrive(1 + (group + 1) % GROUPS + (after & zero), 256); }
};

// Whether any of this lane's four keys of a tile has one.
DEVICE bool has_bias(const KeyNotes& notes) {
    if (!MASKED) return notes.count < BLOCK;
    const uint4 four = ((const uint4*)notes.bias)[threadIdx.x % 32];
    return four.x | four.y | four.z | four.w;
}

// A tile's scores. Sum n is in row `n / 2 % 2` and half `n / 32`, which have a step of their own.
struct Scores {
    u32 (&x)[BLOCK / 2];
    float step[2][2];

    __device__ void find_peaks(float (&peak)[2]) const {
        UNROLLED(r, 2) UNROLLED(h, 2) {
            int most = x[h * (TILE / 2) + 2 * r];  // integers take the maximum of three in one instruction
            UNROLLED(n, 16) most = max(most, (int)x[h * (TILE / 2) + n / 2 * 4 + 2 * r + n % 2]);
            peak[r] = fmaxf(peak[r], __fmul_ru(most, step[r][h]));
        }
    }

    __device__ void to_logits(float (&peak)[2], const KeyNotes& notes) {
        const int column = threadIdx.x % 4 * 2, left = notes.count - column;
        UNROLLED(n, BLOCK / 2) {
            const int key = n / 4 * 8 + n % 2;
            const float bias = MASKED ? notes.bias[column + key] : key < left ? 0 : -infinity();
            const float logit = fmaf((int)x[n], step[n / 2 % 2][n / 32], bias);
            x[n] = __float_as_uint(logit), peak[n / 2 % 2] = fmaxf(peak[n / 2 % 2], logit);
        }
    }

    // Row r's probabilities are `2^(logit - level[r])`, packed as by `pack_probabilities`.
    template <bool LOGITS>
    __device__ void exponentiate(const float (&level)[2], u32 (&packed)[BLOCK / 8], float (&total)[2], const Turns& turns) const {
        UNROLLED(i, BLOCK / 8) {
            const int r = i % 2, first = i / 2 * 8 + 2 * r;
            float y[4];
            UNROLLED(e, 4) {
                const u32 bits = x[first + e / 2 * 4 + e % 2];
                y[e] = power_of_two(LOGITS ? __uint_as_float(bits) - level[r] : fmaf((int)bits, step[r][first / 32], -level[r]));
                total[r] = i < 2 && !e ? y[e] : total[r] + y[e];
            }
            packed[i] = pack_bytes(y[0], y[1], y[2], y[3]);
            if (i + 1 == TURN) turns.pass(__float_as_uint(total[0]) & __float_as_uint(total[1]));
        }
    }
};

// The running state of a warp's queries. The true sums are `(out - 128 * surplus) / UNIT * 2^level`, with the surplus
// of a row's four threads, and `total * 2^level`.
struct Rows {
    float out[WIDTH / 2], level[2], total[2], surplus[2];

    __device__ void begin() {
        UNROLLED(n, WIDTH / 2) out[n] = 0;
        UNROLLED(r, 2) level[r] = FLOOR, total[r] = surplus[r] = 0;
    }

    __device__ void make_room(const float (&tile_level)[2]) {
        if (__any_sync(EVERY_LANE, tile_level[0] - level[0] > LAG || tile_level[1] - level[1] > LAG)) UNROLLED(r, 2) {
            const float raised = fmaxf(level[r], tile_level[r]), factor = power_of_two(level[r] - raised);
            UNROLLED(i, WIDTH / 4) out[i / 2 * 4 + 2 * r + i % 2] *= factor;
            level[r] = raised, total[r] *= factor, surplus[r] *= factor;
        }
    }

    template <class Move> __device__ void each_pair(const Params& p, u32 block, Move move) {
        float2* const pairs = (float2*)p.handed + block * (WIDTH / 4 + 3) * CONSUMERS + threadIdx.x;
        UNROLLED(i, WIDTH / 4) move(pairs + i * CONSUMERS, out + 2 * i);
        UNROLLED(i, 3) move(pairs + (WIDTH / 4 + i) * CONSUMERS, i == 0 ? level : i == 1 ? total : surplus);
    }

    // One for each warp. The pre-pass has cleared them, and the taker clears each again.
    DEVICE u32* flag(const Params& p, u32 block) { return p.flags + block * (CONSUMERS / 32) + threadIdx.x / 32; }

    __device__ void hand_over(const Params& p) {
        each_pair(p, blockIdx.x, [](float2* to, float* from) { *to = make_float2(from[0], from[1]); });
        __syncwarp();
        if (threadIdx.x % 32 == 0) asm volatile("st.release.gpu.global.u32 [%0], 1;" ::"l"(flag(p, blockIdx.x)) : "memory");
    }

    // The block before has started earlier, and waits for nothing until it has handed over.
    __device__ void take_over(const Params& p) {
        u32 ready;
        do asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(ready) : "l"(flag(p, blockIdx.x - 1)) : "memory");
        while (!__all_sync(EVERY_LANE, ready));
        if (threadIdx.x % 32 == 0) *flag(p, blockIdx.x - 1) = 0;
        each_pair(p, blockIdx.x - 1, [](float2* from, float* to) {
            const float2 pair = __ldcg(from);
            to[0] = pair.x, to[1] = pair.y;
        });
    }
};

DEVICE void consume(const Params& p, u8* shared, int group) {
    KeyRing keys{shared};
    QueryRing queries{shared};
    const Turns turns{group, (u32)(p.batch >> 30)};
    // CUDA 12 serializes wgmma on sums that start undefined. There is no room for both products' sums.
    u32 scores[BLOCK / 2] = {}, own_sums[WIDTH / 2] = {};
    u32(&sums)[WIDTH / 2] = WIDTH < BLOCK ? own_sums : (u32(&)[WIDTH / 2])scores;
    if (group == GROUPS - 1) turns.pass();
    for (;; queries.release()) {
        queries.await();
        const QueryNotes& notes = queries.notes();
        int tiles = __shfl_sync(EVERY_LANE, notes.tiles, 0);
        if (!tiles) break;
        const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
        Rows rows;
        if (__any_sync(EVERY_LANE, notes.resumes)) rows.take_over(p);
        else rows.begin();
        const u64 q = matrix_descriptor<WIDTH>(queries.codes() + group * (Q_BYTES / GROUPS));
#pragma unroll 1
        do {
            keys.await();
            const u64 k = matrix_descriptor<WIDTH>(keys.codes()), v = matrix_descriptor(keys.codes() + K_BYTES);
            wgmma_fence();
            UNROLLED(i, WIDTH / 32) wgmma_scores(scores, q + 2 * i, k + 2 * i, i);
            wgmma_commit();
            Scores tile{scores};
            auto& step = tile.step;
            UNROLLED(r, 2) UNROLLED(h, 2) step[r][h] = notes.scales[row + 8 * r] * keys.notes().scales[h][threadIdx.x % 4];
            const bool steep = fmaxf(fmaxf(step[0][0], step[0][1]), fmaxf(step[1][0], step[1][1])) > STEEP;
            const bool as_logits = __any_sync(EVERY_LANE, has_bias(keys.notes()) | steep);
            wgmma_wait<0>();
            pin_registers(scores);

            float level[2] = {FLOOR, FLOOR}, total[2], weight[2];
            if (as_logits) tile.to_logits(level, keys.notes());
            else tile.find_peaks(level);
            UNROLLED(r, 2) level[r] = __fadd_ru(row_max(level[r]), -LOG2_255);  // rounded up, so that none passes 255
            rows.make_room(level);
            turns.await();
            u32 packed[BLOCK / 8];
            if (as_logits) tile.exponentiate<true>(level, packed, total, turns);
            else tile.exponentiate<false>(level, packed, total, turns);
            UNROLLED(r, 2) weight[r] = power_of_two(level[r] - rows.level[r]), rows.total[r] = fmaf(total[r], weight[r], rows.total[r]);

            pin_registers(packed);
            wgmma_fence();
            UNROLLED(i, BLOCK / 32) wgmma_values(sums, packed + 4 * i, v + 2 * i, i);
            wgmma_commit();
            UNROLLED(r, 2) {
                u32 sum = 0;
                UNROLLED(i, BLOCK / 16) asm("dp4a.u32.u32 %0, %1, 0x01010101, %0;" : "+r"(sum) : "r"(packed[2 * i + r]));
                weight[r] *= LIFT, rows.surplus[r] = fmaf(__uint_as_float(sum), weight[r], rows.surplus[r]);
            }
            wgmma_wait<0>();
            pin_registers(sums);
            pin_registers(packed);  // wgmma has been reading them until now
            keys.release();
            UNROLLED(n, WIDTH / 2) rows.out[n] = fmaf(__uint_as_float(sums[n]), weight[n / 2 % 2], rows.out[n]);
        } while (--tiles);
        if (__any_sync(EVERY_LANE, notes.finishes)) {
            const Job<ROWS> job(p, notes.job);
            UNROLLED(r, 2) rows.surplus[r] = 128 * sum_lanes<4>(rows.surplus[r]), rows.total[r] *= UNIT;
            job.write(p, job.top + row, rows.total, notes.v_scale, notes.v_mean, [&](int n, int r) { return rows.out[n] - rows.surplus[r]; });
        } else {
            rows.hand_over(p);
        }
    }
    if (group == 0) turns.await();  // so that no barrier is left half full
}

extern "C" __global__ void __launch_bounds__(CONSUMERS + 128, 1) w8a8_attention_hopper(const __grid_constant__ Params p) {
    extern __shared__ __align__(1024) u8 shared[];
    const int group = __shfl_sync(EVERY_LANE, threadIdx.x / 128, 0);  // tells the compiler that it is uniform
    if (threadIdx.x == 0) {
        tma_prefetch(p.q), tma_prefetch(p.k), tma_prefetch(p.v);
        for (int slot = 0; slot < STAGES + 2; ++slot) {
            mbarrier_init(shared_address(shared) + BARRIERS + 16 * slot, 1);
            mbarrier_init(shared_address(shared) + BARRIERS + 16 * slot + 8, CONSUMERS / 32);  // every warp that reads
        }
        mbarrier_init_fence();
    }
    // A head's last job may bring fewer scales than it has rows.
    if (threadIdx.x < 2 * ROWS) ((QueryNotes*)(shared + QUERY_NOTES))[threadIdx.x / ROWS].scales[threadIdx.x % ROWS] = 0;
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
    grid_dependency_release();
    grid_dependency_wait();
    if (group == GROUPS) {
        yield_registers<32>();
        if (threadIdx.x < CONSUMERS + 32 && elect_one()) produce(p, shared);
    } else {
        claim_registers<160>();
        consume(p, shared, group);
    }
}
