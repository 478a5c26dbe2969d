// What the grids of 4-bit and 8-bit floats share. minifloat.py is its reference.
//
// A region is what shares a float32 scale: a square tile of side REGION, or a whole matrix if that is 0.
// The kernels that go before `quantize` use integer atomics, so every run gives the same bytes.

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
