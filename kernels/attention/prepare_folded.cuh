// Reading q and k before their norm and RoPE, for the folded pre-pass. The values have the bits that qk_rope would write.
//
// Macros: those of norm_rope.cuh, IN, WIDTH, THREADS, WEIGHT and TABLE.

// One stream's q or k. Params has four: q and k of the first stream, then of the second.
struct Source {
    const IN::Bits* x;
    const WEIGHT::Bits* weight;
    const TABLE::Bits* table;
    i64 item_stride, table_item_stride;
    u32 token_stride, head_stride, table_token_stride;
    float eps;
    int start;  // its first token, once the streams are joined
};
static_assert(sizeof(Source) == 64, "Params must have the same layout");

// One token of q or of k.
struct Token {
    const Source& source;
    u32 item, place;

    DEVICE Token of(const Params& p, bool of_k, u32 item, int token) {
        const Source& source = ((const Source*)&p.x0)[2 * (token >= p.start2) + of_k];
        return {source, item, (u32)(token - source.start)};
    }
    __device__ const IN::Bits* values(u32 head) const {
        return source.x + item * source.item_stride + (u64)place * source.token_stride + (u64)head * source.head_stride;
    }
    __device__ const TABLE::Bits* rotations() const { return source.table + item * source.table_item_stride + (u64)place * source.table_token_stride; }
    __device__ float factor(float squares) const { return norm_factor<WIDTH>(squares, source.eps); }
    __device__ Octet<IN> finish(const Octet<IN>& x, float factor, int channel, const Octet<TABLE> (&entries)[2]) const {
        return normed_and_turned(x, factor, Octet<WEIGHT>::at(source.weight + channel), entries);
    }
};

// An octet of a token's q and of its k, where every WIDTH / 8 neighbouring threads read one token.
DEVICE void read_both(const Params& p, u32 item, int token, u32 head, u32 kv_head, int channel, Octet<IN>& query, Octet<IN>& key) {
    const Token q = Token::of(p, false, item, token), k = Token::of(p, true, item, token);
    const Octet<TABLE> entries[2] = {Octet<TABLE>::at(q.rotations() + 2 * channel), Octet<TABLE>::at(q.rotations() + 2 * channel + 8)};
    query = Octet<IN>::at(q.values(head) + channel), key = Octet<IN>::at(k.values(kv_head) + channel);
    query = q.finish(query, q.factor(sum_lanes<WIDTH / 8>(sum_squares(query))), channel, entries);
    key = k.finish(key, k.factor(sum_lanes<WIDTH / 8>(sum_squares(key))), channel, entries);
}

// A warp's group of tokens of one head, held as `rotate_and_round` takes them. Tokens past the last are zeros.
//
// A token's rotations are up to four times its values, so a block's warps take the same tokens of different heads, and
// share the rotations. In shared memory the nth 16 bytes of every octet's matrices form a row, padded against conflicts.
struct Group {
    static constexpr int OCTETS = WIDTH / 64, PARTS = TABLE::BYTES, PITCH = WIDTH / 8 + 8 / PARTS, COPIERS = THREADS / GROUP;
    bool of_k;
    u32 item, index;
    uint4* room;
    Octet<IN> octets[4][OCTETS];

    __device__ int token(int i) const { return token_of(index, threadIdx.x % 32 / 8) + 16 * i; }

    // For every warp of the block, also one without a head. The branches on that, here and before `finish`, keep the
    // compiler from waiting for one load before it has started all.
    __device__ void load(const Params& p, u32 head, bool wanted) {
        const u32 n = threadIdx.x / COPIERS;
        const uint4* const rotations = (const uint4*)Token::of(p, false, item, min(token_of(index, n), p.keys - 1)).rotations();
        UNROLLED(i, WIDTH / 8 * PARTS / COPIERS) {
            const u32 chunk = i * COPIERS + threadIdx.x % COPIERS;
            copy_async(shared_address(room + (n * PARTS + chunk % PARTS) * PITCH + chunk / PARTS), rotations + chunk, true);
        }
        commit_copies();
        if (wanted) UNROLLED(i, 4) UNROLLED(o, OCTETS) {
            const uint4* const from = (const uint4*)Token::of(p, of_k, item, token(i)).values(head) + threadIdx.x % 8 + 8 * o;
            octets[i][o].part[0] = token(i) < p.keys ? __ldcg(from) : uint4{};
        }
        await_copies<0>();
        __syncthreads();
    }

    __device__ void finish(const Params& p) {
        UNROLLED(i, 4) {
            const Token own = Token::of(p, of_k, item, token(i));
            float squares = sum_squares(octets[i][0]);
            if (OCTETS > 1) squares += sum_squares(octets[i][OCTETS - 1]);  // as the first step of a sum over 16 lanes
            squares = sum_lanes<8>(squares);
            const float factor = token(i) < p.keys ? own.factor(squares) : 0;
            UNROLLED(o, OCTETS) {
                const u32 octet = 8 * o + threadIdx.x % 8, n = 4 * i + threadIdx.x % 32 / 8;
                Octet<TABLE> entries[2];
                UNROLLED(part, PARTS) entries[2 * part / PARTS].part[part % (PARTS / 2)] = room[(n * PARTS + part) * PITCH + octet];
                octets[i][o] = own.finish(octets[i][o], factor, 8 * octet, entries);
            }
        }
    }
};
