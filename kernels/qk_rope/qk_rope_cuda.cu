// RMSNorm and RoPE on queries and keys, in place and in one pass. A block takes all heads of one token of q or of k,
// so that its rotations are read once. LANES threads share a head, eight values to each.
//
// Macros: TYPE, WEIGHT and TABLE (types of q and k, the weights and the rotations), D, LANES (a power of 2),
// Q_HEADS, K_HEADS (0 for no k), ACROSS_HEADS (one norm for all heads), ROTATE, THREADS.

constexpr int AT_ONCE = THREADS / LANES, PASSES = ((Q_HEADS > K_HEADS ? Q_HEADS : K_HEADS) + AT_ONCE - 1) / AT_ONCE;

#define EACH_HEAD _Pragma("unroll") for (int pass = 0, head = threadIdx.x / LANES; pass < PASSES; ++pass, head += AT_ONCE)
#define EACH_VALUE _Pragma("unroll") for (int i = 0; i < 8; ++i)

extern "C" __global__ void __launch_bounds__(THREADS) w8a8_qk_rope(const __grid_constant__ Params p) {
    const bool keys = K_HEADS && blockIdx.x % 2;
    const u32 position = K_HEADS ? blockIdx.x / 2 : blockIdx.x, item = position / p.tokens, token = position % p.tokens;
    const int column = threadIdx.x % LANES * 8, heads = column >= D ? 0 : keys ? K_HEADS : Q_HEADS;
    TYPE::Bits* const x = column + (keys ? p.k + item * p.k_item_stride + token * p.k_token_stride
                                         : p.q + item * p.q_item_stride + token * p.q_token_stride);
    const WEIGHT::Bits* const weight = column + (keys ? p.k_weight : p.q_weight);
    grid_dependency_release();
    grid_dependency_wait();

    Octet<TYPE> raw[PASSES] = {};
    EACH_HEAD if (head < heads) raw[pass] = Octet<TYPE>::at(x + head * D);
    float matrices[2][8] = {};  // of this thread's four pairs, row by row
    if (ROTATE && heads) {
        const TABLE::Bits* const table = p.table + item * p.table_item_stride + token * p.table_token_stride + 2 * column;
        Octet<TABLE>::at(table).widen(matrices[0]);
        Octet<TABLE>::at(table + 8).widen(matrices[1]);
    }

    float squares[PASSES] = {}, total = 0.f;
    EACH_HEAD {
        float v[8];
        raw[pass].widen(v);
        EACH_VALUE squares[pass] = fmaf(v[i], v[i], squares[pass]);
        total += squares[pass];
    }
    if (ACROSS_HEADS) {
        __shared__ float partial[THREADS / 32];
        total = sum_lanes(total);
        if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = total;
        __syncthreads();
        total = sum_lanes<THREADS / 32>(partial[threadIdx.x % (THREADS / 32)]) / (keys ? K_HEADS : Q_HEADS);
    }

    EACH_HEAD {
        const float factor = rsqrtf((ACROSS_HEADS ? total : sum_lanes<LANES>(squares[pass])) * (1.f / D) + (keys ? p.k_eps : p.q_eps));
        if (head >= heads) continue;
        float v[8], weights[8], turned[8];
        raw[pass].widen(v);
        Octet<WEIGHT>::at(weight + (ACROSS_HEADS ? head * D : 0)).widen(weights);
        EACH_VALUE v[i] = v[i] * factor * weights[i];
        EACH_VALUE {
            const float* const row = matrices[i / 4] + i % 4 * 2;
            turned[i] = ROTATE ? fmaf(row[0], v[i & 6], row[1] * v[i | 1]) : v[i];
        }
        Octet<TYPE>::of(turned).store(x + head * D);
    }
}
