// Wrappers for the PTX that our kernels use. NVRTC has no headers, so nothing here includes any.
// Shared-memory addresses are 32-bit offsets in the shared window throughout.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;

#define DEVICE static __device__ __forceinline__

struct __align__(64) TensorMap { u64 opaque[16]; };

// ---- 16-bit floats, two to a register, the first in the low half ----

struct bf16 {
    static constexpr int BYTES = 2;
    DEVICE u32 pack(float first, float second) {
        u32 pair;
        asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
        return pair;
    }
    DEVICE float2 unpack(u32 pair) { return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)); }
    DEVICE u32 fma2(u32 a, u32 b, u32 c) {
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
        return a;
    }
    static constexpr u32 ONES = 0x3f803f80u;
};

struct f16 {
    static constexpr int BYTES = 2;
    DEVICE u32 pack(float first, float second) {
        u32 pair;
        asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
        return pair;
    }
    DEVICE float2 unpack(u32 pair) {
        float2 both;
        asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
            : "=f"(both.x), "=f"(both.y) : "r"(pair));
        return both;
    }
    DEVICE u32 fma2(u32 a, u32 b, u32 c) {
        asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
        return a;
    }
    static constexpr u32 ONES = 0x3c003c00u;
};

struct f32 { static constexpr int BYTES = 4; };

// ---- Shared memory ----

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

DEVICE uint4 load_shared(u32 address) {
    uint4 v;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(address) : "memory");
    return v;
}

DEVICE void store_shared(u32 address, uint4 v) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}

// Waits until this thread's cp.async copies have landed.
DEVICE void copy_async_wait() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A barrier among `threads` threads of the block. Barrier 0 is __syncthreads().
DEVICE void named_barrier(u32 id, u32 threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

DEVICE void prefetch_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// ---- Overlapping launches. Before Hopper a kernel starts only when the one before it has ended ----

// Lets the next kernel begin its set-up; it still waits for all of this one before it reads or writes.
DEVICE void grid_dependency_release() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void grid_dependency_wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

#if __CUDA_ARCH__ == 900

// ---- Clusters and mbarriers ----

DEVICE u32 cluster_rank() {
    u32 rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}

DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory"); }

// True in one lane of a converged warp.
DEVICE bool elect_one() {
    u32 elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

DEVICE void mbarrier_init(u32 barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Makes initialised barriers visible to the copy engine and, after cluster_sync(), to the other blocks.
DEVICE void mbarrier_init_fence() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Arrives, and keeps the phase open until `bytes` more have been copied in.
DEVICE void mbarrier_expect(u32 barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Arrives on the barrier at this offset in block `rank` of the cluster.
DEVICE void mbarrier_arrive_at(u32 barrier, u32 rank) {
    asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [remote]; }"
                 ::"r"(barrier), "r"(rank) : "memory");
}

// Waits for the phase of this parity to end. With WATCHDOG defined, a pipeline that is stuck traps rather than hangs.
DEVICE void mbarrier_wait(u32 barrier, u32 parity) {
#ifdef WATCHDOG
    const i64 start = clock64();
#endif
    u32 done;
    do {
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
#ifdef WATCHDOG
        if (clock64() - start > 4000000000ll) asm volatile("trap;");
#endif
    } while (!done);
}

// ---- The tensor copy engine (TMA). `x` is the innermost coordinate, in elements ----

DEVICE void tma_prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

DEVICE void tma_load(u32 to, const TensorMap& map, u32 barrier, int x, int y) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
                 ::"r"(to), "l"(&map), "r"(barrier), "r"(x), "r"(y) : "memory");
}

// Writes the box at the same offset in every block of `blocks`, a bit mask, and signals each one's own barrier.
DEVICE void tma_multicast(u32 to, const TensorMap& map, u32 barrier, int x, int y, u16 blocks) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%3, %4}], [%2], %5;"
                 ::"r"(to), "l"(&map), "r"(barrier), "r"(x), "r"(y), "h"(blocks) : "memory");
}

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

// Stops the compiler from moving uses of the accumulators across a fence or a wait.
template <int COUNT> DEVICE void pin_registers(u32 (&values)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

template <int COUNT> DEVICE void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void yield_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Four 8x8 matrices of 16-bit values in accumulator order; lane l gives the address of row l % 8 of matrix l / 8.
DEVICE void store_matrices(u32 address, u32 a, u32 b, u32 c, u32 d) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(address), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}

#endif
