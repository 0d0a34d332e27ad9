// t = (a * a_scale) down^T for INT8 a [M, K] and 16-bit down [rank, K]: a LoRA's down-projection.
//
// The result is tiny and the work is reading `a`, so a block takes few tokens, for many blocks, and its warps share
// out K. A sum does not care for the order of its terms, so lanes load 16 adjacent features straight into MMA operands.
//
// Macros: TYPE (bf16 or f16), TOKENS (a multiple of 8), RANKS (a multiple of 16), WARPS.

constexpr int OCTETS = TOKENS / 8, SLABS = RANKS / 16, SUMS = 4 * OCTETS * SLABS;

// Two of a word's codes as floats, exactly. A code is its low seven bits less its top bit, and either part can be
// written into the mantissa of the float whose last place is worth 1.
DEVICE u32 widen(u32 codes, u32 which) {
    constexpr u32 UNIT = TYPE::ONES == bf16::ONES ? 0x43004300u : 0x64006400u;
    const u32 two = __byte_perm(codes, 0, which);
    return TYPE::fma2(two & 0x00800080u | UNIT, TYPE::ONES | 0x80008000u, two & 0x007f007fu | UNIT);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) w8a8_lora_down(const __grid_constant__ Params p) {
    __shared__ float partial[WARPS / 2][SUMS][32];
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, slices = (p.rank + RANKS - 1) / RANKS;
    const int first_token = blockIdx.x / slices * TOKENS, first_rank = blockIdx.x % slices * RANKS;
    const u8* const a = p.a + (i64)first_token * p.k;
    grid_dependency_release();
    grid_dependency_wait();

    u32 sums[SUMS] = {};
    for (int k = warp * 64 + lane % 4 * 16; k < p.k; k += WARPS * 64) {
        uint4 codes[OCTETS], factors[2 * SLABS][2];
#pragma unroll
        for (int o = 0; o < OCTETS; ++o)
            codes[o] = __ldcg((const uint4*)(a + (u32)(min(8 * o + lane / 4, p.m - 1 - first_token) * p.k + k)));
#pragma unroll
        for (int r = 0; r < 2 * SLABS; ++r) {
            const uint4* from = (const uint4*)(p.down + (u32)(min(first_rank + 8 * r + lane / 4, p.rank - 1) * p.k + k));
            factors[r][0] = from[0], factors[r][1] = from[1];
        }
#pragma unroll
        for (int j = 0; j < 4; ++j)
#pragma unroll
            for (int o = 0; o < OCTETS; ++o) {
                const u32 word = ((const u32*)&codes[o])[j], low = widen(word, 0x4140), high = widen(word, 0x4342);
#pragma unroll
                for (int s = 0; s < SLABS; ++s) {
                    const u32 *upper = (const u32*)factors[2 * s] + 2 * j, *lower = (const u32*)factors[2 * s + 1] + 2 * j;
                    mma_half<TYPE>(sums + 4 * (o * SLABS + s), {upper[0], lower[0], upper[1], lower[1]}, low, high);
                }
            }
    }

    // In a fixed order, so that the result never varies.
#pragma unroll
    for (int turn = 0; turn < 2; ++turn) {
        if (warp / (WARPS / 2) == turn)
#pragma unroll
            for (int i = 0; i < SUMS; ++i) {
                float& slot = partial[warp % (WARPS / 2)][i][lane];
                slot = (turn ? slot : 0.f) + __uint_as_float(sums[i]);
            }
        __syncthreads();
    }
    for (int i = warp; i < SUMS; i += WARPS) {
        const int token = first_token + i / (4 * SLABS) * 8 + lane % 4 * 2 + i % 2;
        const int rank = first_rank + i / 4 % SLABS * 16 + i / 2 % 2 * 8 + lane / 4;
        float total = 0.f;
#pragma unroll
        for (int w = 0; w < WARPS / 2; ++w) total += partial[w][i][lane];
        if (token < p.m && rank < p.rank) p.t[(i64)token * p.rank + rank] = TYPE::pack(total * p.a_scale[token], 0.f);
    }
}
