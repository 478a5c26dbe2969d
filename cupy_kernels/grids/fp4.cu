// Quantizes to e2m1 codes. It follows minifloat.cu and one grid's `Scales`, and fp4.py is its reference.

__device__ __forceinline__ void quantize_fp4(const Tile& tile, const u32* peaks, Codes& packed, u8* scales,
                                             float* region_scales) {
  constexpr int OWNED = Scales::OWNED;
  constexpr float offsets[CANDIDATE_COUNT] = CANDIDATES;
  const float factor = Scales::global_scale(peaks[tile.piece.matrix]);
  const auto valid = [](int code) { return min(max(code, LOWEST_SCALE_CODE), HIGHEST_SCALE_CODE); };
  const auto value_of = [&](int code) { return Scales::value(code, factor); };
#pragma unroll
  for (int first = 0; first < GROUP; first += OWNED) {
    const u32 peak = tile.peak_key<OWNED>(first) >> 1;
    const int start = Scales::first_code(peak, factor);
    int chosen = valid(start);
    if (SEARCH) {
      const float per_unit = 1.f / value_of(chosen);
      float least = __uint_as_float(INFINITY_BITS);
#pragma unroll
      for (int c = 0; c < CANDIDATE_COUNT; ++c) {
        const int code = valid(start + int(offsets[c]));
        const float units = value_of(code) * per_unit;
        const float error = error_with<Fp4, OWNED>(tile, first, value_of(code)) * (units * units);
        if (error < least) least = error, chosen = code;
      }
    }
    const float ratio = 1.f / value_of(chosen);
#pragma unroll
    for (int i = first; i < first + OWNED; ++i) packed.put(i, Fp4::encode(__fmul_rn(tile.w[i], ratio)));
    const i64 block = (tile.output_row() * tile.extent.columns + tile.column + first) / OWNED;
    scales[block] = peak < INFINITY_BITS ? chosen : 255;
  }
  if (tile.row_in_matrix() == 0 && tile.column == 0) region_scales[tile.piece.matrix] = factor;
}

extern "C" __global__ void __launch_bounds__(THREADS)
quantize(const Piece* pieces, int piece_rows, int rows, int columns, const u32* peaks, u8* codes, u8* block_scales,
         float* region_scales) {
  Tile tile(pieces, {piece_rows, rows, columns});
  tile.load();
  if (!tile.in_output()) return;
  Codes packed;
  quantize_fp4(tile, peaks, packed, block_scales, region_scales);
  packed.store(codes, tile);
}

// [count, N, K/2] nibbles to [count, K, N/2].
extern "C" __global__ void pack_along_rows(const u8* k_packed, int rows, int columns, i64 total_bytes, u8* n_packed) {
  const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= total_bytes) return;
  const int row = index % (rows / 2) * 2, column = index / (rows / 2) % columns;
  const i64 matrix = index / (rows / 2) / columns;
  const u8* source = k_packed + ((matrix * rows + row) * columns + column) / 2;
  n_packed[index] = (source[0] >> column % 2 * 4 & 15) | (source[columns / 2] >> column % 2 * 4) << 4;
}
