// RMSNorm and RoPE on queries and keys, in one pass. A block takes all heads of one token of q or of k, so that its
// rotations are read once. LANES threads share a head, four pairs of values to each. The result may replace the input.
//
// Macros: TYPE, WEIGHT and TABLE (types of q and k, the weights and the rotations), D, LANES (a power of 2),
// Q_HEADS, K_HEADS (0 for no k), NORM, ACROSS_HEADS (one norm for all heads), ROTATE, HALVES (a pair is one value of
// each half of the head), TABLE_BY_HEAD, THREADS.

constexpr int AT_ONCE = THREADS / LANES, PASSES = ((Q_HEADS > K_HEADS ? Q_HEADS : K_HEADS) + AT_ONCE - 1) / AT_ONCE;

#define EACH_HEAD _Pragma("unroll") for (int pass = 0, head = threadIdx.x / LANES; pass < PASSES; ++pass, head += AT_ONCE)

// A thread's eight values: neighbours, or with HALVES four from each half of the head.
template <class T> DEVICE Octet<T> take(const typename T::Bits* from) {
    Octet<T> values;
    if constexpr (!HALVES) {
        values = Octet<T>::at(from);
    } else if constexpr (T::BYTES == 4) {
        values.part[0] = *(const uint4*)from, values.part[1] = *(const uint4*)(from + D / 2);
    } else {
        const uint2 first = *(const uint2*)from, second = *(const uint2*)(from + D / 2);
        values.part[0] = uint4{first.x, first.y, second.x, second.y};
    }
    return values;
}

template <class T> DEVICE void put(const Octet<T> values, typename T::Bits* to) {
    if constexpr (!HALVES) {
        values.store(to);
    } else if constexpr (T::BYTES == 4) {
        *(uint4*)to = values.part[0], *(uint4*)(to + D / 2) = values.part[1];
    } else {
        const uint4 both = values.part[0];
        *(uint2*)to = make_uint2(both.x, both.y), *(uint2*)(to + D / 2) = make_uint2(both.z, both.w);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) w8a8_qk_rope(const __grid_constant__ Params p) {
    const bool keys = K_HEADS && blockIdx.x % 2;
    const u32 position = K_HEADS ? blockIdx.x / 2 : blockIdx.x, item = position / p.tokens, token = position % p.tokens;
    const int lane = threadIdx.x % LANES, column = lane * (HALVES ? 4 : 8), heads = lane * 8 >= D ? 0 : keys ? K_HEADS : Q_HEADS;
    const TYPE::Bits* const x = column + (keys ? p.k + item * p.k_item + token * p.k_token : p.q + item * p.q_item + token * p.q_token);
    TYPE::Bits* const out = column + (keys ? p.k_out + item * p.k_out_item + token * p.k_out_token
                                           : p.q_out + item * p.q_out_item + token * p.q_out_token);
    const i64 x_head = keys ? p.k_head : p.q_head, out_head = keys ? p.k_out_head : p.q_out_head;
    const WEIGHT::Bits* const weight = column + (keys ? p.k_weight : p.q_weight);
    const TABLE::Bits* const table = p.table + item * p.table_item + token * p.table_token + 16 * lane;
    grid_dependency_release();
    grid_dependency_wait();

    Octet<TYPE> raw[PASSES] = {};
    Octet<TABLE> entries[TABLE_BY_HEAD ? PASSES : 1][2] = {};  // the matrices of this thread's four pairs, row by row
    EACH_HEAD if (head < heads) {
        raw[pass] = take<TYPE>(x + head * x_head);
        if (ROTATE && (TABLE_BY_HEAD || !pass)) {
            const TABLE::Bits* const own = table + (TABLE_BY_HEAD ? head * 2 * D : 0);
            entries[TABLE_BY_HEAD ? pass : 0][0] = Octet<TABLE>::at(own);
            entries[TABLE_BY_HEAD ? pass : 0][1] = Octet<TABLE>::at(own + 8);
        }
    }

    float squares[PASSES] = {}, total = 0.f;
    if (NORM) EACH_HEAD total += squares[pass] = sum_squares(raw[pass]);
    if (ACROSS_HEADS) {
        __shared__ float partial[THREADS / 32];
        total = sum_lanes(total);
        if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = total;
        __syncthreads();
        total = sum_lanes<THREADS / 32>(partial[threadIdx.x % (THREADS / 32)]) / (keys ? K_HEADS : Q_HEADS);
    }

    EACH_HEAD {
        const float sum = !NORM || ACROSS_HEADS ? total : sum_lanes<LANES>(squares[pass]);
        if (head >= heads) continue;
        const Octet<WEIGHT> gains = NORM ? take<WEIGHT>(weight + (ACROSS_HEADS ? head * D : 0)) : Octet<WEIGHT>{};
        const float factor = norm_factor<D>(sum, keys ? p.k_eps : p.q_eps);
        put<TYPE>(normed_and_turned(raw[pass], factor, gains, entries[TABLE_BY_HEAD ? pass : 0]), out + head * out_head);
    }
}
