// Rows of a quantized weight as floats: any weight-only format (see packing.py), or FP8. A thread makes eight columns.
//
// Macros: OUT, BITS, GROUP (columns to a scale; 0 for the whole row), SPARSE, FP8, THREADS.

// The numbers that stored codes 8 * octet to 8 * octet + 7 of a row stand for. INT4's zero point is not taken off.
DEVICE void decode(const Params& p, const u8* row, int octet, float (&v)[8]) {
    if constexpr (BITS == 8) {
        // A 2:4 row is half as long, so it may start and end on any four bytes.
        const u32* const from = (const u32*)row + 2 * octet;
        const u32 words[2] = {from[0], !SPARSE || 8 * octet + 4 < p.row_bytes ? from[1] : 0};
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const u32 code = words[i / 4] >> i % 4 * 8 & 255;
            // E5M2 is the top of a float16. E4M3's fields fit one too, with another bias and one NaN.
            const u32 e4m3 = (code & 127) == 127 ? 0x7fff : (code & 128) << 8 | (code & 127) << 7;
            v[i] = !FP8 ? (float)(signed char)code : p.e5m2 ? f16::unpack(code << 8).x : f16::unpack(e4m3).x * 256.f;
        }
    } else {
        const int octets = p.row_bytes / BITS;
        const u32 nibbles = ((const u32*)row)[octet];
        const u32 signs = BITS > 4 ? row[4 * octets + octet] : 0, tops = BITS > 5 ? row[5 * octets + octet] : 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const u32 low = nibbles >> (i % 2 * 16 + i / 2 * 4) & 15;
            // A minifloat's fields go where a float has its own, which leaves only the exponent's bias to put right.
            const u32 fields = (signs >> i & 1) << 31 | ((tops >> i & 1) << 4 | low) << 21;
            v[i] = BITS == 4 ? (float)low : __uint_as_float(fields) * (BITS == 6 ? 0x1p124f : 0x1p126f);
        }
    }
}

DEVICE void dequantize(const Params& p, u32 index, u32 octets) {
    const u32 row = index / octets, octet = index % octets;
    const i64 channel = p.first + row, group = GROUP ? channel * ((p.k + GROUP - 1) / (GROUP ? GROUP : 1)) + 8 * octet / (GROUP ? GROUP : 1) : channel;
    const float scale = GROUP ? bf16::unpack(((const u16*)p.scale)[group]).x : ((const float*)p.scale)[p.per_channel ? channel : 0];
    const float zero = BITS != 4 ? 0.f : SPARSE ? 8.f : p.zero[group];

    float stored[8], w[8];
    decode(p, p.codes + channel * p.row_bytes, SPARSE ? octet / 2 : octet, stored);
#pragma unroll
    for (int i = 0; i < 8; ++i) w[i] = stored[i] = (stored[i] - zero) * scale;
    if (SPARSE) {
        const u32 meta = p.meta[channel * octets + octet];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            auto kept = [&](int which) { return octet % 2 ? stored[4 + i / 4 * 2 + which] : stored[i / 4 * 2 + which]; };
            const u32 positions = meta >> i / 4 * 4;
            w[i] = (positions & 3) == i % 4 ? kept(0) : (positions >> 2 & 3) == i % 4 ? kept(1) : 0.f;
        }
    }
    Octet<OUT>::of(w).store(p.out + 8 * (i64)index);
}

extern "C" __global__ void __launch_bounds__(THREADS) w8a8_dequantize(const __grid_constant__ Params p) {
    const u32 octets = p.k / 8;
    for (u32 index = blockIdx.x * THREADS + threadIdx.x; index < p.rows * octets; index += gridDim.x * THREADS) dequantize(p, index, octets);
}
