// Tensor-core instructions. Sums are kept in untyped registers, so that integer ones can become floats in place.

// Four 8x16-byte matrices from shared memory; lane l gives the address of row l % 8 of matrix l / 8.
DEVICE uint4 load_matrices(u32 address) {
    uint4 r;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w) : "r"(address));
    return r;
}

#define MMA_SUMS "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
#define MMA_A "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w)
#define MMA_DENSE(shape, types) \
    asm volatile("mma.sync.aligned." shape ".row.col." types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : MMA_SUMS : MMA_A, "r"(b0), "r"(b1))
#define MMA_SPARSE(shape, types, selector) \
    asm volatile("mma.sp::ordered_metadata.sync.aligned." shape ".row.col." types \
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;" \
                 : MMA_SUMS : MMA_A, "r"(b.x), "r"(b.y), "r"(b.z), "r"(b.w), "r"(meta), "n"(selector))

#define MMA_QUARTER(types) \
    asm volatile("mma.sync.aligned.m8n8k16.row.col." types " {%0, %1}, {%2}, {%3}, {%0, %1};" \
                 : "+r"(d[i % 2 * 2]), "+r"(d[i % 2 * 2 + 1]) : "r"(parts[i]), "r"(i < 2 ? b0 : b1))

// d [16, 8] += a [16, 32] b [8, 32]^T in INT8. Turing takes the same registers a quarter at a time.
template <bool UNSIGNED_A = false> DEVICE void mma_int8(u32* d, uint4 a, u32 b0, u32 b1) {
#if TURING
    const u32 parts[4] = {a.x, a.y, a.z, a.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        if (UNSIGNED_A) MMA_QUARTER("s32.u8.s8.s32"); else MMA_QUARTER("s32.s8.s8.s32");
    }
#else
    if (UNSIGNED_A) MMA_DENSE("m16n8k32", "s32.u8.s8.s32"); else MMA_DENSE("m16n8k32", "s32.s8.s8.s32");
#endif
}

// The same in E4M3, with float sums. From Ada on.
DEVICE void mma_e4m3(u32* d, uint4 a, u32 b0, u32 b1) { MMA_DENSE("m16n8k32", "f32.e4m3.e4m3.f32"); }

// d [16, 8] += a [16, 16] b [8, 16]^T in a 16-bit type, with float sums. Turing has no bfloat16.
template <class T> DEVICE void mma_half(u32* d, uint4 a, u32 b0, u32 b1) {
    constexpr bool BRAIN = T::ONES == bf16::ONES;
#if TURING
    static_assert(!BRAIN, "Turing has no bfloat16 MMA");
#pragma unroll
    for (int i = 0; i < 2; ++i)
        asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                     : MMA_SUMS : "r"(i ? a.z : a.x), "r"(i ? a.w : a.y), "r"(i ? b1 : b0));
#else
    if (BRAIN) MMA_DENSE("m16n8k16", "f32.bf16.bf16.f32"); else MMA_DENSE("m16n8k16", "f32.f16.f16.f32");
#endif
}

// With a 2:4 `a`, and twice as deep. From Ampere on.
DEVICE void mma_sparse_int8(u32* d, uint4 a, uint4 b, u32 meta) { MMA_SPARSE("m16n8k64", "s32.s8.s8.s32", 0); }

template <class T, int SELECTOR> DEVICE void mma_sparse_half(u32* d, uint4 a, uint4 b, u32 meta) {
    if (T::ONES == bf16::ONES) MMA_SPARSE("m16n8k32", "f32.bf16.bf16.f32", SELECTOR);
    else MMA_SPARSE("m16n8k32", "f32.f16.f16.f32", SELECTOR);
}

// Stops the compiler from moving uses of the accumulators across a fence or a wait.
template <int COUNT> DEVICE void pin_registers(u32 (&values)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

#if __CUDA_ARCH__ == 900

// ---- Warpgroup MMA ----

// A K-major tile whose rows are SWIZZLE bytes long, as TMA writes it. Adding n to it moves 16 n bytes on.
template <int SWIZZLE = 128>
DEVICE u64 matrix_descriptor(u32 address) {
    constexpr u64 MODE = SWIZZLE == 128 ? 1 : SWIZZLE == 64 ? 2 : 3;
    constexpr u64 EIGHT_ROWS = 8 * SWIZZLE / 16;
    return (u64)((address & 0x3ffff) >> 4) | 1ull << 16 | EIGHT_ROWS << 32 | MODE << 62;
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

template <int COUNT> DEVICE void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void yield_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Four 8x8 matrices of 16-bit values in accumulator order; lane l gives the address of row l % 8 of matrix l / 8.
DEVICE void store_matrices(u32 address, u32 a, u32 b, u32 c, u32 d) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(address), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}

#endif
