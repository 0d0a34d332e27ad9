// RMSNorm and RoPE on a thread's eight values. Every kernel that includes this must get the same bits, so no sum is
// left for the compiler to fuse with a product.
//
// Macros: NORM, ROTATE, and HALVES (a pair is one of the first four values and one of the last, not two neighbours).

#define EACH_VALUE _Pragma("unroll") for (int i = 0; i < 8; ++i)

template <class T> DEVICE float sum_squares(const Octet<T>& x) {
    float v[8], sum = 0;
    x.widen(v);
    EACH_VALUE sum = fmaf(v[i], v[i], sum);
    return sum;
}

template <int COUNT> DEVICE float norm_factor(float squares, float eps) { return rsqrtf(fmaf(squares, 1.f / COUNT, eps)); }

// `entries` are the matrices of the four pairs, row by row.
template <class T, class Weight, class Table>
DEVICE Octet<T> normed_and_turned(const Octet<T>& x, float factor, const Octet<Weight>& weight, const Octet<Table> (&entries)[2]) {
    float v[8], weights[8], matrices[2][8], turned[8];
    x.widen(v), weight.widen(weights), entries[0].widen(matrices[0]), entries[1].widen(matrices[1]);
    if (NORM) EACH_VALUE v[i] = v[i] * factor * weights[i];
    EACH_VALUE {
        const int pair = HALVES ? i % 4 : i / 2, side = HALVES ? i / 4 : i % 2;
        const float* const row = matrices[pair / 2] + pair % 2 * 4 + side * 2;
        turned[i] = ROTATE ? fmaf(row[0], v[HALVES ? pair : 2 * pair], row[1] * v[HALVES ? pair + 4 : 2 * pair + 1]) : v[i];
    }
    return Octet<T>::of(turned);
}
