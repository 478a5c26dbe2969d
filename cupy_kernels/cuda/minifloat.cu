// Quantizes to MXFP4, NVFP4 or FP8. cpu/minifloat.py is its oracle.
//
// A region is what shares a float32 scale: a square tile of fp8, or else a whole matrix. `find_peaks`
// and `score_regions` go before `quantize` and use integer atomics, so every run gives the same bytes.

enum Grid { MXFP4, NVFP4, FP8 };

constexpr int REGION = GRID == FP8 ? BLOCK : 0;
constexpr int LANES_PER_REGION = REGION ? REGION / GROUP : 32;

template <int WIDTH, int MANTISSA_BITS, int LOWEST_EXPONENT, int LARGEST>
struct Minifloat {
  static constexpr float largest = LARGEST;
  static constexpr u32 SMALLEST_NORMAL = (127 + LOWEST_EXPONENT) << 23, SHIFT = 23 - MANTISSA_BITS;

  __device__ static u32 exponent(float magnitude) {
    return max(__float_as_uint(magnitude), SMALLEST_NORMAL) & INFINITY_BITS;
  }

  // A float whose last bit is worth one step of this type at that magnitude: adding it rounds.
  __device__ static float shifter(float magnitude) { return __uint_as_float(exponent(magnitude) + (SHIFT << 23)); }

  __device__ static float squared_error(float magnitude) {
    const float clipped = fminf(magnitude, largest);
    const float error = magnitude - __fsub_rn(__fadd_rn(clipped, shifter(clipped)), shifter(clipped));
    return __fmul_rn(error, error);
  }

  __device__ static u32 encode(float value) {
    const float clipped = fminf(fabsf(value), largest);
    const u32 steps = __float_as_uint(__fadd_rn(clipped, shifter(clipped))) - __float_as_uint(shifter(clipped));
    const u32 code = steps + ((exponent(clipped) - SMALLEST_NORMAL) >> SHIFT);
    return code | (value < 0 && code) << (WIDTH - 1);
  }
};

using Fp4 = Minifloat<4, 1, 0, 6>;
using Fp8 = Minifloat<8, 3, -6, 448>;

__device__ __forceinline__ float scale_for_peak(u32 peak_bits, float largest) {
  if (peak_bits >= INFINITY_BITS) return __uint_as_float(0x7FC00000u);
  return fmaxf(__uint_as_float(peak_bits) * (1 / largest), SMALLEST_SCALE);
}

__device__ __forceinline__ i64 region_of(const Tile& tile) {
  constexpr int SIDE = REGION ? REGION : 1 << 30;
  if (!tile.in_output()) return REGION ? 0 : tile.piece.matrix;
  const int down = (tile.extent.rows + SIDE - 1) / SIDE, wide = (tile.extent.columns + SIDE - 1) / SIDE;
  return (tile.piece.matrix * down + tile.row_in_matrix() / SIDE) * wide + tile.column / SIDE;
}

template <class Type, int COUNT>
__device__ __forceinline__ float error_with(const Tile& tile, int first, float scale) {
  const float ratio = 1.f / scale;
  float error = 0.f;
#pragma unroll
  for (int i = first; i < first + COUNT; ++i) error += Type::squared_error(__fmul_rn(fabsf(tile.w[i]), ratio));
  return error;
}

extern "C" __global__ void __launch_bounds__(THREADS)
find_peaks(const Piece* pieces, int piece_rows, int rows, int columns, u32* peaks) {
  Tile tile(pieces, {piece_rows, rows, columns});
  tile.load();
  const u32 peak = across<LANES_PER_REGION>(tile.peak_key<GROUP>(0) >> 1, Largest());
  if (peak && threadIdx.x % LANES_PER_REGION == 0) atomicMax(peaks + region_of(tile), peak);
}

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

__device__ __forceinline__ void quantize_fp4(const Tile& tile, const u32* peaks, Codes& packed, u8* scales,
                                             float* region_scales) {
  constexpr int OWNED = GRID == MXFP4 ? 32 : 16;
  constexpr float offsets[CANDIDATE_COUNT] = CANDIDATES;
  const float factor = GRID == MXFP4 ? 1.f : scale_for_peak(peaks[tile.piece.matrix], Fp4::largest * Fp8::largest);
  const auto valid = [](int code) { return GRID == MXFP4 ? min(max(code, 27), 253) : min(max(code, 1), 126); };
  const auto value_of = [&](int code) {
    if (GRID == MXFP4) return __uint_as_float(code << 23);
    return (code < 8 ? code * 0x1p-9f : __uint_as_float((code + (120 << 3)) << 20)) * factor;
  };
#pragma unroll
  for (int first = 0; first < GROUP; first += OWNED) {
    const u32 peak = tile.peak_key<OWNED>(first) >> 1;
    // MXFP4 starts from the smallest power of two that does not clip: 6 is 1.5 * 2^2.
    const int start = GRID == MXFP4 ? int((peak + 0x3FFFFF) >> 23) - 2
                                    : Fp8::encode(__uint_as_float(peak) * (1 / Fp4::largest) * (1.f / factor));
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
quantize(const Piece* pieces, int piece_rows, int rows, int columns, const u32* peaks, const u64* errors, u8* codes,
         u8* block_scales, float* region_scales) {
  Tile tile(pieces, {piece_rows, rows, columns});
  tile.load();
  if (!tile.in_output()) return;
  Codes packed;
  if constexpr (GRID == FP8) quantize_fp8(tile, peaks, errors, packed, region_scales);
  else quantize_fp4(tile, peaks, packed, block_scales, region_scales);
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
