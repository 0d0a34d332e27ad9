// out = residual + gate * ((a b^T) * a_scale * b_scale + bias + t up^T), a [M, K] and b [N, K] in INT8 or E4M3.
//
// On mma.sync, for every NVIDIA card from Turing on. One persistent block on each multiprocessor computes tiles of
// ROWS x COLUMNS from a ring of stages, each DEPTH bytes of K. Results go from registers straight to memory, so the
// ring is free to fill with the next tile's operands meanwhile. For that, each 32 rows of b are reordered on the way
// in, which leaves every thread with eight neighbouring columns.
//
// Macros: OUT, FP8, ROWS, COLUMNS, WARP_ROWS, WARP_COLUMNS, DEPTH (64 or 128), STAGES, SPLITTABLE (whether K may
// be split among blocks), HAS_SIDE (the low-rank term) and HAS_SINK (gate and residual).

constexpr int WARPS_DOWN = ROWS / WARP_ROWS, THREADS = 32 * WARPS_DOWN * (COLUMNS / WARP_COLUMNS);
constexpr int DOWN = WARP_ROWS / 16, ACROSS = WARP_COLUMNS / 8;  // a warp's MMAs for one slice: 32 bytes of K
constexpr int SLICES = DEPTH / 32, CHUNKS = DEPTH / 16;
constexpr int PASS = THREADS / CHUNKS;  // rows that the block copies at once
constexpr int A_COPIES = ROWS / PASS, COPIES = (ROWS + COLUMNS) / PASS, STAGE_BYTES = (ROWS + COLUMNS) * DEPTH;

static_assert(ROWS % PASS == 0 && COLUMNS % PASS == 0 && PASS % 8 == 0 && WARP_COLUMNS % 32 == 0, "unsupported tile");
static_assert(STAGES >= 2 && (!TURING || STAGES == 2), "unsupported ring");
static_assert(OUT::BYTES == 2 || !(HAS_SIDE || HAS_SINK), "only 16-bit outputs have the fused terms");

typedef u32 Sums[DOWN][ACROSS][4];
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

// A stage holds the rows of a, then those of b. The 16-byte chunks of a row are permuted so that the eight rows of
// one ldmatrix fall into different banks.
DEVICE u32 place(int row, int chunk) { return row * DEPTH + 16 * (chunk ^ (DEPTH == 128 ? row & 7 : row >> 1 & 3)); }

// The column that a row of b in a stage stands for.
DEVICE int column_of(int row) { return (row & ~31) + (row & 6) * 4 + (row >> 3 & 3) * 2 + (row & 1); }

// A block's share of the work: a tile, and a range of K.
struct Job {
    int tile, top, left, from, to;

    __device__ Job(const Params& p, int index) {
        const int splits = SPLITTABLE ? p.splits : 1, share = ((p.k + DEPTH - 1) / DEPTH + splits - 1) / splits * DEPTH;
        tile = index / splits;
        const TileIndex at(tile, (p.m + ROWS - 1) / ROWS, (p.n + COLUMNS - 1) / COLUMNS, p.band);
        top = at.banded * ROWS, left = at.swept * COLUMNS;
        from = index % splits * share, to = SPLITTABLE ? min(from + share, p.k) : p.k;
    }
};

// One thread's share of the copies that fill the stages in turn. Rows past the edge repeat the last one, and their
// results are never stored.
struct Loader {
    const u8 *a, *b;  // the tile's first rows, at the depth of the stage that is being filled
    u32 offset[COPIES], to;
    int left;  // bytes of K from that depth on
#if TURING
    uint4 held[COPIES];  // Turing cannot copy without waiting, so a stage's bytes wait in registers
#endif

    // Starts on a job, with a copy into every stage.
    __device__ void open(const Params& p, const Job& job, u32 ring) {
        const int row = threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS;
        a = p.a + (i64)job.top * p.k + job.from, b = p.b + (i64)job.left * p.k + job.from;
        left = job.to - job.from;
        UNROLLED(i, COPIES) {
            const int own = i < A_COPIES ? min(row + i * PASS, p.m - 1 - job.top)
                                         : min(column_of(row + (i - A_COPIES) * PASS), p.n - 1 - job.left);
            offset[i] = own * p.k + 16 * chunk;
        }
        UNROLLED(stage, STAGES) {
            fill(ring + stage * STAGE_BYTES);
            if (stage < STAGES - 1) land();
        }
    }

    // All of a stage's copies go together: spread among the MMAs they were slower. A stage's part past K gets zeros.
    __device__ void fill(u32 stage) {
        const bool inside = 16 * (int)(threadIdx.x % CHUNKS) < left;
        to = stage + place(threadIdx.x / CHUNKS, threadIdx.x % CHUNKS);
        UNROLLED(i, COPIES) {
            const u8* const from = (i < A_COPIES ? a : b) + offset[i];
#if TURING
            held[i] = inside ? __ldcg((const uint4*)from) : uint4{};
#else
            copy_async(to + i * PASS * DEPTH, from, left > 0, inside);
#endif
        }
        commit_copies();
        a += DEPTH, b += DEPTH, left -= DEPTH;
    }

    __device__ void land() const {
#if TURING
        UNROLLED(i, COPIES) store_shared(to + i * PASS * DEPTH, held[i]);
#endif
    }
};

// A warp's operands for one slice. Each of `b` serves two MMAs across.
struct Fragments {
    uint4 a[DOWN], b[ACROSS / 2];

    // Piece `piece` of ACROSS. All of `a` is needed first.
    __device__ void load(u32 a_at, u32 b_at, int slice, int piece) {
        constexpr int LOADS = DOWN + ACROSS / 2;
        UNROLLED(i, LOADS) if (i * ACROSS / LOADS == piece) {
            if (i < DOWN) a[i] = load_matrices((a_at ^ 32 * slice) + 16 * i * DEPTH);
            else b[i - DOWN] = load_matrices((b_at ^ 32 * slice) + 16 * (i - DOWN) * DEPTH);
        }
    }

    __device__ void multiply(Sums& sums, int j) const {
        const u32 b0 = j % 2 ? b[j / 2].z : b[j / 2].x, b1 = j % 2 ? b[j / 2].w : b[j / 2].y;
        UNROLLED(step, DOWN) {
            const int i = j % 2 ? DOWN - 1 - step : step;  // back and forth, so that one operand always stays
            if constexpr (FP8) mma_e4m3(sums[i][j], a[i], b0, b1);
            else mma_int8(sums[i][j], a[i], b0, b1);
        }
    }
};

// Each slice's operands are read while the slice before it is multiplied. So the barrier comes before a stage's last
// slice, and the tensor cores have work while the warps pass it and start to refill the stage.
DEVICE void multiply(Sums& sums, Loader& loader, u32 ring, int depth, int warp_row, int warp_column) {
    const int lane = threadIdx.x % 32;
    const u32 a_at = place(warp_row + lane % 16, lane / 16);
    const u32 b_at = place(ROWS + warp_column + lane / 16 * 8 + lane % 8, lane / 8 % 2);
    u32 stage = ring;
    Fragments fragments[2];
    await_copies<STAGES - 1>();
    __syncthreads();
    UNROLLED(piece, ACROSS) fragments[0].load(stage + a_at, stage + b_at, 0, piece);
#pragma unroll 1
    for (; depth > 0; depth -= DEPTH)
        UNROLLED(slice, SLICES) {
            const int next = (slice + 1) % SLICES;  // after the last stage, its operands are never used
            const u32 spent = stage;
            if (next == 0) {
                loader.land();
                await_copies<STAGES - 2>();
                __syncthreads();
                stage = stage == ring + (STAGES - 1) * STAGE_BYTES ? ring : stage + STAGE_BYTES;
            }
            UNROLLED(j, ACROSS) {
                fragments[next % 2].load(stage + a_at, stage + b_at, next, j);
                fragments[slice % 2].multiply(sums, j);
            }
            if (next == 0) loader.fill(spent);
        }
    __syncthreads();
}

// With K split, every block leaves its sums in memory, and the last to finish adds them up in a fixed order.
DEVICE bool gather(Sums& sums, const Params& p, int index, int tile) {
    auto partial = [&](int job, int i) { return p.partials + ((i64)job * DOWN * ACROSS + i) * THREADS + threadIdx.x; };
    UNROLLED(i, DOWN * ACROSS) {
        const u32* own = sums[i / ACROSS][i % ACROSS];
        *partial(index, i) = make_uint4(own[0], own[1], own[2], own[3]);
    }
    __threadfence();
    __syncthreads();
    if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(p.finished + tile, 1) == p.splits - 1)) return false;
    __threadfence();
    for (int split = 0; split < p.splits; ++split)
        UNROLLED(i, DOWN * ACROSS) {
            const uint4 other = __ldcg(partial(tile * p.splits + split, i));
            UNROLLED(e, 4) {
                u32& sum = sums[i / ACROSS][i % ACROSS][e];
                const u32 before = split ? sum : 0, term = ((const u32*)&other)[e];
                sum = FP8 ? __float_as_uint(__uint_as_float(before) + __uint_as_float(term)) : before + term;
            }
        }
    return true;
}

// Of a warp's part of a tile, a thread has rows `row + 8 r`, and in each group of 32 the eight columns from `column`.
struct Share {
    const Params& p;
    Sums& sums;
    const int row, column;

    __device__ int near_row(int r) const { return min(row + 8 * r, p.m - 1); }
    __device__ int near_column(int group) const { return min(column + 32 * group, p.n - 8); }
    __device__ u32& at(int r, int group, int c) const { return sums[r / 2][4 * group + c / 2][r % 2 * 2 + c % 2]; }

    // Sends for what the epilogue will read, so that it is near by then.
    __device__ void prefetch() const {
        const int lane = threadIdx.x % 32;
        auto to_l1 = [](const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); };
        const int own = min(column - lane % 4 * 8 + lane * (WARP_COLUMNS / 32), p.n - 1);
        to_l1(p.a_scale + min(row - lane / 4 + lane * WARP_ROWS / 32, p.m - 1));
        to_l1(p.b_scale + own * p.b_scale_stride);
        if (p.bias) to_l1(p.bias + own);
        if (HAS_SINK && p.residual && lane % 4 < ACROSS / 4)
            UNROLLED(r, 2 * DOWN) prefetch_l2(p.residual + near_row(r) * p.residual_stride + near_column(lane % 4));
    }

    __device__ void scale() const {
        float tokens[2 * DOWN];
        UNROLLED(r, 2 * DOWN) tokens[r] = p.a_scale[near_row(r)];
        UNROLLED(group, ACROSS / 4) {
            float scales[8], biases[8];
            UNROLLED(c, 8) scales[c] = p.b_scale[(near_column(group) + c) * p.b_scale_stride];
            (p.bias ? Octet<OUT>::at(p.bias + near_column(group)) : Octet<OUT>{}).widen(biases);
            UNROLLED(r, 2 * DOWN) UNROLLED(c, 8) {
                u32& sum = at(r, group, c);
                sum = __float_as_uint(fmaf((FP8 ? __uint_as_float(sum) : (float)(int)sum) * tokens[r], scales[c], biases[c]));
            }
        }
    }

    // sums += t up^T, straight from memory. A sum may take its terms in any order, so each thread loads eight
    // neighbouring ranks of both operands in place of the scattered pairs that the instruction names.
    template <class T> __device__ void add_side() const {
        const int lane = threadIdx.x % 32;
#pragma unroll 1
        for (int first = 8 * (lane % 4); first - 8 * (lane % 4) < p.rank; first += 32) {
            auto ranks = [&](const u16* matrix, i64 line) { return first < p.rank ? *(const uint4*)(matrix + line * p.rank + first) : uint4{}; };
            uint4 t[2 * DOWN];
            UNROLLED(r, 2 * DOWN) t[r] = ranks(p.t, near_row(r));
            UNROLLED(j, ACROSS) {
                const uint4 up = ranks(p.up, min(column - lane % 4 * 8 + column_of(8 * j + lane / 4), p.n - 1));
                UNROLLED(i, DOWN) {
                    const uint4 upper = t[2 * i], lower = t[2 * i + 1];
                    mma_half<T>(sums[i][j], {upper.x, lower.x, upper.y, lower.y}, up.x, up.y);
                    mma_half<T>(sums[i][j], {upper.z, lower.z, upper.w, lower.w}, up.z, up.w);
                }
            }
        }
    }

    // All of a group's loads come before its stores, which may be to the same tensor and would make each wait its turn.
    template <class T> __device__ void write() const {
        const OUT::Bits* const first_gate = HAS_SINK ? gate_row(p, near_row(0)) : nullptr;
        const bool one_gate = !HAS_SINK || first_gate == gate_row(p, near_row(2 * DOWN - 1));  // all but a batch's seams
        Octet<T> packed[ACROSS / 4][2 * DOWN];  // all at once, which frees half of the registers for the loads
        UNROLLED(group, ACROSS / 4) UNROLLED(r, 2 * DOWN) {
            float values[8];
            UNROLLED(c, 8) values[c] = __uint_as_float(at(r, group, c));
            packed[group][r] = Octet<T>::of(values);
            if (HAS_SINK) pin_registers(*(u32(*)[4])packed[group][r].part);
        }
        UNROLLED(group, ACROSS / 4) {
            const int own = near_column(group);
            Octet<T>* const y = packed[group];
            if constexpr (HAS_SINK && T::BYTES == 2) {
                const uint4 gate = p.gate ? __ldg((const uint4*)(first_gate + own)) : open_gate<T>();
                uint4 residual[2 * DOWN] = {};
                if (p.residual) {
                    UNROLLED(r, 2 * DOWN) residual[r] = __ldcg((const uint4*)(p.residual + near_row(r) * p.residual_stride + own));
                }
                if (one_gate) {
                    UNROLLED(r, 2 * DOWN) y[r].part[0] = gated<T>(y[r].part[0], gate, residual[r]);
                } else {
                    UNROLLED(r, 2 * DOWN) y[r].part[0] = gated<T>(y[r].part[0], *(const uint4*)(gate_row(p, near_row(r)) + own), residual[r]);
                }
            }
            UNROLLED(r, 2 * DOWN) {
                if (row + 8 * r < p.m && column + 32 * group < p.n) y[r].store(p.out + (row + 8 * r) * p.out_stride + own);
            }
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) w8a8_gemm_mma(const __grid_constant__ Params p) {
    extern __shared__ __align__(128) u8 shared[];
    const u32 ring = shared_address(shared);
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int warp_row = warp % WARPS_DOWN * WARP_ROWS, warp_column = warp / WARPS_DOWN * WARP_COLUMNS;
    grid_dependency_release();
    grid_dependency_wait();

    Loader loader;
    if (!TURING) loader.open(p, Job(p, blockIdx.x), ring);
#pragma unroll 1
    for (int index = blockIdx.x; index < p.jobs; index += gridDim.x) {
        const Job job(p, index);
        Sums sums = {};
        const Share share{p, sums, job.top + warp_row + lane / 4, job.left + warp_column + lane % 4 * 8};
        if (TURING) loader.open(p, job, ring);  // it waits for its copies, so it gains nothing by starting early
        share.prefetch();
        multiply(sums, loader, ring, job.to - job.from, warp_row, warp_column);
        if (!TURING && index + gridDim.x < p.jobs) loader.open(p, Job(p, index + gridDim.x), ring);
        if (SPLITTABLE && p.splits > 1 && !gather(sums, p, index, job.tile)) continue;
        share.scale();
#if HAS_SIDE
        share.add_side<OUT>();
#endif
        share.write<OUT>();
    }
}
