// What the pre-pass and the attention kernels share. layout.py describes the tensors that pass between them.

#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

constexpr int TILE = 64, BLOCK = 128;
constexpr u32 EVERY_LANE = 0xffffffff;

// 1.5 * 2^23. Floats near it are 1 apart, so adding it rounds a value and leaves the integer in the low bits, and an
// integer below 2^22 that is added to its bits reads as that much more.
constexpr float MAGIC = 12582912.f;
constexpr u32 MAGIC_BITS = 0x4b400000;

DEVICE float infinity() { return __uint_as_float(0x7f800000); }
DEVICE int padded(int tokens) { return (tokens + BLOCK - 1) / BLOCK * BLOCK; }

// A group is the keys of a tile that share a scale. This is its nth, and the one four later is 16 tokens on.
constexpr int GROUP = 16;
DEVICE int token_of(u32 group, u32 n) { return group / 4 * TILE + group % 4 * 2 + n / 2 * 8 + n % 2; }

// threadIdx.x, read in such a way that no register holds what follows from it through a loop.
DEVICE u32 thread_again() {
    u32 thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    return thread & 1023;
}

// Four values times `factor`, rounded to a byte each. They must fit.
DEVICE u32 round_to_bytes(float a, float b, float c, float d, float factor) {
    auto rounded = [&](float x) { return __float_as_uint(fmaf(x, factor, MAGIC)); };
    return __byte_perm(__byte_perm(rounded(a), rounded(b), 0x40), __byte_perm(rounded(c), rounded(d), 0x40), 0x5410);
}
