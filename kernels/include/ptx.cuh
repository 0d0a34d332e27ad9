// Wrappers for the PTX that our kernels use. NVRTC has no headers, so nothing here includes any.
// Shared-memory addresses are 32-bit offsets in the shared window throughout.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;

#define DEVICE static __device__ __forceinline__

struct __align__(64) TensorMap { u64 opaque[16]; };

// Turing's instructions. They also run on later cards, where the tests check them.
#ifndef TURING
#define TURING (__CUDA_ARCH__ < 800)
#endif

// ---- Floats. Those of 16 bits come two to a register, the first in the low half ----

struct bf16 {
    typedef u16 Bits;
    static constexpr int BYTES = 2;
    static constexpr u32 ONES = 0x3f803f80u;
    DEVICE float2 unpack(u32 pair) { return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)); }
#if TURING
    DEVICE u32 nearest(float x) { return x != x ? 0x7fff0000u : __float_as_uint(x) + 0x7fff + (__float_as_uint(x) >> 16 & 1); }
    DEVICE u32 pack(float first, float second) { return __byte_perm(nearest(first), nearest(second), 0x7632); }
    DEVICE u32 fma2(u32 a, u32 b, u32 c) {
        const float2 x = unpack(a), y = unpack(b), z = unpack(c);
        return pack(fmaf(x.x, y.x, z.x), fmaf(x.y, y.y, z.y));
    }
#else
    DEVICE u32 pack(float first, float second) {
        u32 pair;
        asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
        return pair;
    }
    DEVICE u32 fma2(u32 a, u32 b, u32 c) {
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
        return a;
    }
#endif
};

struct f16 {
    typedef u16 Bits;
    static constexpr int BYTES = 2;
    static constexpr u32 ONES = 0x3c003c00u;
    DEVICE float2 unpack(u32 pair) {
        float2 both;
        asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
            : "=f"(both.x), "=f"(both.y) : "r"(pair));
        return both;
    }
    DEVICE u32 pack(float first, float second) {
        u32 pair;
#if TURING
        asm("{ .reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }" : "=r"(pair) : "f"(first), "f"(second));
#else
        asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
#endif
        return pair;
    }
    DEVICE u32 fma2(u32 a, u32 b, u32 c) {
        asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
        return a;
    }
};

struct f32 {
    typedef float Bits;
    static constexpr int BYTES = 4;
};

// Eight neighbouring floats of type T, as they lie in memory.
template <class T> struct Octet {
    uint4 part[T::BYTES / 2];

    DEVICE Octet at(const typename T::Bits* from) { return *(const Octet*)from; }
    DEVICE Octet of(const float (&v)[8]) {
        Octet result;
        u32* const words = (u32*)result.part;
#pragma unroll
        for (int i = 0; i < 2 * T::BYTES; ++i) {
            if constexpr (T::BYTES == 2) words[i] = T::pack(v[2 * i], v[2 * i + 1]);
            else words[i] = __float_as_uint(v[i]);
        }
        return result;
    }
    __device__ void store(typename T::Bits* to) const { *(Octet*)to = *this; }
    __device__ void widen(float (&v)[8]) const {
        const u32* const words = (const u32*)part;
#pragma unroll
        for (int i = 0; i < 2 * T::BYTES; ++i) {
            if constexpr (T::BYTES == 2) {
                const float2 both = T::unpack(words[i]);
                v[2 * i] = both.x, v[2 * i + 1] = both.y;
            } else {
                v[i] = __uint_as_float(words[i]);
            }
        }
    }
};

// The sum over each run of RUN_OF lanes, in all of them.
template <int RUN_OF = 32> DEVICE float sum_lanes(float v) {
#pragma unroll
    for (int distance = RUN_OF / 2; distance; distance /= 2) v += __shfl_xor_sync(0xffffffff, v, distance);
    return v;
}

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

// Starts copying 16 bytes to shared memory if `wanted`: zeros unless `inside`. Turing has only the waiting kind.
DEVICE void copy_async(u32 to, const void* from, bool wanted, bool inside = true) {
#if TURING
    if (wanted) store_shared(to, inside ? *(const uint4*)from : uint4{});
#else
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %3; }"
                 ::"r"(to), "l"(from), "r"((u32)wanted), "r"(inside ? 16 : 0) : "memory");
#endif
}

// Ends a group of this thread's copies. An empty group counts too.
DEVICE void commit_copies() {
#if !TURING
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until all but the last PENDING groups of this thread's copies have landed.
template <int PENDING> DEVICE void await_copies() {
#if !TURING
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// A barrier among `threads` threads of the block. Barrier 0 is __syncthreads().
DEVICE void named_barrier(u32 id, u32 threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// Counts towards it without waiting.
DEVICE void named_arrive(u32 id, u32 threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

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

DEVICE void mbarrier_arrive(u32 barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory"); }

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

// Copies a run of bytes. Both addresses and the count are multiples of 16.
DEVICE void bulk_load(u32 to, const void* from, u32 bytes, u32 barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

// Writes the box at the same offset in every block of `blocks`, a bit mask, and signals each one's own barrier.
DEVICE void tma_multicast(u32 to, const TensorMap& map, u32 barrier, int x, int y, u16 blocks) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%3, %4}], [%2], %5;"
                 ::"r"(to), "l"(&map), "r"(barrier), "r"(x), "r"(y), "h"(blocks) : "memory");
}

#endif
