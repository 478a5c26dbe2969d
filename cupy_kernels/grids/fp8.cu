// Quantizes to FP8. It follows minifloat.cu, and fp8.py is its reference.

extern "C" __global__ void __launch_bounds__(THREADS)
score_regions(const Piece* pieces, int piece_rows, int rows, int columns, const u32* peaks, u64* errors) {
  constexpr float factors[CANDIDATE_COUNT] = CANDIDATES;
  Tile tile(pieces, {piece_rows, rows, columns});
  tile.load();
  const i64 region = region_of(tile);
#pragma unroll
  for (int c = 0; c < CANDIDATE_COUNT; ++c) {
    const float own = error_with<Fp8, GROUP>(tile, 0, scale_for_peak(peaks[region], Fp8::largest) * factors[c]);
    const u64 error = across<LANES_PER_REGION>(own * factors[c] * factors[c], Sum()) * 0x1p20f;
    if (error && threadIdx.x % LANES_PER_REGION == 0) atomicAdd(errors + region * CANDIDATE_COUNT + c, error);
  }
}

__device__ __forceinline__ void quantize_fp8(const Tile& tile, const u32* peaks, const u64* errors, Codes& packed,
                                             float* region_scales) {
  constexpr float factors[CANDIDATE_COUNT] = CANDIDATES;
  const i64 region = region_of(tile);
  float factor = 1.f;
  u64 least = ~0ull;
#pragma unroll
  for (int c = 0; c < CANDIDATE_COUNT; ++c) {
    const u64 error = errors[region * CANDIDATE_COUNT + c];
    if (error < least) least = error, factor = factors[c];
  }
  const float scale = scale_for_peak(peaks[region], Fp8::largest) * factor, ratio = 1.f / scale;
#pragma unroll
  for (int i = 0; i < GROUP; ++i) packed.put(i, Fp8::encode(__fmul_rn(tile.w[i], ratio)));
  constexpr int SIDE = REGION ? REGION : 1 << 30;
  if (tile.row_in_matrix() % SIDE == 0 && tile.column % SIDE == 0) region_scales[region] = scale;
}

extern "C" __global__ void __launch_bounds__(THREADS)
quantize(const Piece* pieces, int piece_rows, int rows, int columns, const u32* peaks, const u64* errors, u8* codes,
         float* region_scales) {
  Tile tile(pieces, {piece_rows, rows, columns});
  tile.load();
  if (!tile.in_output()) return;
  Codes packed;
  quantize_fp8(tile, peaks, errors, packed, region_scales);
  packed.store(codes, tile);
}
