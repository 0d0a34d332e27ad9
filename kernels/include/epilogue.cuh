// What every GEMM does with its sums, `out = residual + gate * (a_scale * b_scale * sums + bias + t up^T)`, from the
// fields of `epilogue.FIELDS`. The product is rounded to OUT once before the gate and once after it.

// The row of the gate that serves a token.
DEVICE const OUT::Bits* gate_row(const Params& p, int token) {
    return p.gate + (p.gate_stride ? token / p.tokens_per_gate * p.gate_stride : 0);
}

// A gate that changes nothing.
template <class T> DEVICE uint4 open_gate() { return make_uint4(T::ONES, T::ONES, T::ONES, T::ONES); }

template <class T> DEVICE uint4 gated(uint4 y, uint4 gate, uint4 residual) {
    return make_uint4(T::fma2(y.x, gate.x, residual.x), T::fma2(y.y, gate.y, residual.y),
                      T::fma2(y.z, gate.z, residual.z), T::fma2(y.w, gate.w, residual.w));
}

// Tiles are visited in bands, each `band` tiles along one side of the output and all along the other, so that those
// in flight together share their operands in L2.
struct TileIndex {
    int banded, swept;

    __device__ TileIndex(int index, int banded_tiles, int swept_tiles, int band) {
        const int first = index / (band * swept_tiles) * band, within = index - first * swept_tiles;
        const int width = min(band, banded_tiles - first);
        banded = first + within % width;
        swept = within / width;
    }
};
