// Calibration's scale search for integers. `IntegerCodec.choose_scales` is its reference.
//
// A thread takes one block of one row. Neighbouring threads read neighbouring rows, and every pass after the first
// finds its weights in the cache.

typedef long long i64;

constexpr float TOP = (1 << BITS) - 1, MIDDLE = 1 << (BITS - 1), NOMINAL = ZERO_POINTS ? TOP : MIDDLE;

__device__ __forceinline__ float at_least(float value, float floor) {
  return copysignf(fmaxf(fabsf(value), floor), value);
}

__device__ __forceinline__ float zero_point(float low, float ratio, float reach) {
  return ZERO_POINTS ? fminf(fmaxf(rintf(-low * ratio - (reach - TOP) * 0.5f), 0.f), TOP) : MIDDLE;
}

// SCALE_TYPE counts float32, float16, bfloat16.
__device__ __forceinline__ float as_stored(float scale) {
  scale = at_least(scale, SCALE_TYPE == 1 ? 0x1p-24f : 0x1p-100f);
  if (SCALE_TYPE == 1) asm("{ .reg .b16 half; cvt.rn.f16.f32 half, %0; cvt.f32.f16 %0, half; }" : "+f"(scale));
  const unsigned bits = __float_as_uint(scale);
  return SCALE_TYPE == 2 ? __uint_as_float((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16) : scale;
}

// Searches one block, whose weights lie `rows` apart.
__device__ void search(const float* weights, int rows, const float* importance, int block, i64 place, float* scales,
                       float* zeros) {
  float low = 0.f, high = 0.f;
  bool is_finite = true;
  for (int i = 0; i < block; ++i) {
    const float weight = weights[i64(i) * rows];
    low = fminf(low, weight), high = fmaxf(high, weight), is_finite &= isfinite(weight);
  }
  const float peak = high > -low ? high : low;
  const float span = ZERO_POINTS ? high - low : SIGNED_SCALES ? -peak : fmaxf(-low, high * (MIDDLE / (MIDDLE - 1)));
  const float extent = at_least(span, 0x1p-100f), per_extent = 1.f / extent;

  float best = __int_as_float(0xFF800000), scale = extent * (1 / NOMINAL);
  float zero = zero_point(low, per_extent * NOMINAL, NOMINAL);
  constexpr float reaches[] = CANDIDATES;
#pragma unroll
  for (const float reach : reaches) {
    const float ratio = per_extent * reach, own_zero = zero_point(low, ratio, reach);
    float overlap = 0.f, energy = 0.f, lost = 0.f;  // of the residuals, which float32 resolves in any width
    for (int i = 0; i < block; ++i) {
      const float units = __fmul_rn(weights[i64(i) * rows], ratio);
      const float step = fminf(fmaxf(rintf(units), -own_zero), TOP - own_zero), residual = units - step;
      overlap = fmaf(importance[i] * step, residual, overlap);
      energy = fmaf(importance[i] * step, step, energy);
      lost = fmaf(importance[i] * residual, residual, lost);
    }
    const float correction = overlap / energy, merit = (overlap * correction - lost) / (reach * reach);
    if (merit > best) best = merit, scale = (1 + correction) / ratio, zero = own_zero;
  }
  scales[place] = !is_finite ? __int_as_float(0x7FC00000) : span == 0.f ? 0.f : as_stored(scale);
  if (ZERO_POINTS) zeros[place] = zero;
}

extern "C" __global__ void __launch_bounds__(THREADS)
search_scales(const float* blocks, const float* importance, float* scales, float* zeros, int block, int rows) {
  const i64 number = blockIdx.x;
  const int row = blockIdx.y * THREADS + threadIdx.x;
  if (row >= rows) return;
  search(blocks + number * block * rows + row, rows, importance + number * block, block, number * rows + row, scales, zeros);
}

// The same for the blocks of one panel of a sweep. `_PanelSearch` of feedback.py is its reference.
extern "C" __global__ void __launch_bounds__(THREADS)
search_panel(const float* targets, const float* errors, const float* inverses, const float* importance, const i64* blocks,
             float* scales, float* zeros, int columns, int rows, int block, int first) {
  __shared__ float inverse[PANEL][PANEL], best[PANEL][THREADS];
  const i64 matrix = blockIdx.y, first_column = matrix * columns + first;
  for (int i = threadIdx.x; i < PANEL * PANEL; i += THREADS)
    inverse[i / PANEL][i % PANEL] = inverses[matrix * PANEL * PANEL + i];
  __syncthreads();
  const int row = blockIdx.x * THREADS + threadIdx.x;
  if (row >= rows) return;

  float taken[PANEL];
#pragma unroll
  for (int column = PANEL - 1; column >= 0; --column) {
    const i64 weight = (first_column + column) * rows + row;
    float value = errors[weight];
    taken[column] = targets[weight] - value;
#pragma unroll
    for (int done = column; done < PANEL; ++done) value = fmaf(inverse[column][done], taken[done], value);
    best[column][threadIdx.x] = value;
  }
  for (int column = 0; column < PANEL; column += block) {
    const i64 place = (matrix * (columns / block) + blocks[first_column + column]) * rows + row;
    search(&best[column][threadIdx.x], THREADS, importance + matrix * PANEL + column, block, place, scales, zeros);
  }
}
