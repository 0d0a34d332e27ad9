// The parts of a running softmax that do not depend on the kind of MMA. Of a warp's 16 queries a thread has rows
// `lane / 4` and 8 below it, and its sum 4 j + e is in row e / 2 and column 8 j + 2 (lane % 4) + e % 2.
//
// Macros: OUT, WIDTH, MASKED.

constexpr float LOG2_255 = 7.99435344f;
constexpr float FLOOR = -1e38f;  // the peak of no keys at all. It is finite, so that differences are never NaN.
constexpr float LAG = 8;  // how far a tile's peak may pass the level of the sums before they are rescaled

DEVICE float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Four values from 0 to 255, rounded to a byte each.
DEVICE u32 pack_bytes(float a, float b, float c, float d) {
#if __CUDA_ARCH__ >= 860  // two instructions in all. On earlier cards they are six, and slow.
    u32 high, all;
    asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, 0;" : "=r"(high) : "r"(__float2int_rn(d)), "r"(__float2int_rn(c)));
    asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %3;" : "=r"(all) : "r"(__float2int_rn(b)), "r"(__float2int_rn(a)), "r"(high));
    return all;
#else
    return round_to_bytes(a, b, c, d, 1);
#endif
}

// Probabilities in the order of the sums, as the first operands of MMAs. That v is in `key_order` makes them right.
template <int COUNT> DEVICE void pack_probabilities(u32 (&packed)[COUNT / 4], const float (&x)[COUNT]) {
    UNROLLED(i, COUNT / 4) {
        const int first = i / 2 * 8 + i % 2 * 2;
        packed[i] = pack_bytes(x[first], x[first + 1], x[first + 4], x[first + 5]);
    }
}

DEVICE float row_max(float x) {
    x = fmaxf(x, __shfl_xor_sync(EVERY_LANE, x, 1));
    return fmaxf(x, __shfl_xor_sync(EVERY_LANE, x, 2));
}

// A block's share of the work: ROWS queries of one head. Neighbouring jobs read the same keys, and share them in L2.
template <int ROWS> struct Job {
    u32 item, head, kv_index, top;
    u32 q_row, k_row;  // of the head's first token, among all the codes

    DEVICE int count(const Params& p) { return p.batch * p.heads * ((p.queries + ROWS - 1) / ROWS); }

    __device__ Job(const Params& p, int index) {
        const u32 blocks = (p.queries + ROWS - 1) / ROWS, q_index = index / blocks;
        item = q_index / p.heads, head = q_index % p.heads, top = index % blocks * ROWS;
        kv_index = q_index / (p.heads / p.kv_heads);
        q_row = q_index * padded(p.queries), k_row = kv_index * padded(p.keys);
    }

    // Writes `query` and the one 8 below it. That v is in `channel_order` gives each thread whole octets.
    template <class Sum>
    __device__ void write(const Params& p, int query, const float (&totals)[2], const float* v_scale, const float* v_mean, Sum sum) const {
        const int first = thread_again() % 4 * 8;
        float factors[2];
        UNROLLED(r, 2) {
            const float total = sum_lanes<4>(totals[r]);
            factors[r] = total == 0 ? 0 : __fdividef(1, total);
        }
        UNROLLED(group, WIDTH / 32) {
            const int channel = 32 * group + first;
            float scales[8], means[8], y[8];
            Octet<f32>::at(v_scale + channel).widen(scales);
            Octet<f32>::at(v_mean + channel).widen(means);
            UNROLLED(r, 2) {
                UNROLLED(c, 8) y[c] = fmaf(sum(16 * group + c / 2 * 4 + 2 * r + c % 2, r) * factors[r], scales[c], means[c]);
                if (query + 8 * r < p.queries && channel < p.head_dim)
                    Octet<OUT>::of(y).store(p.out + (u64)((item * p.queries + query + 8 * r) * p.heads + head) * p.head_dim + channel);
            }
        }
    }
};
