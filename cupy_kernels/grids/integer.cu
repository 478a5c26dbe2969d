// Quantizes to 2, 3, 4 or 8 bit integers and packs them, in one pass. integer.py is its reference:
// the _rn intrinsics keep the compiler from fusing operations that NumPy rounds one by one.

constexpr bool PER_CHANNEL = BLOCK == 0;
constexpr int OWNED = BLOCK == 16 ? 16 : GROUP;  // this thread's share of one block
constexpr int LANES = PER_CHANNEL ? LANES_PER_ROW : BLOCK / OWNED;
constexpr float TOP = (1 << BITS) - 1, MIDDLE = 1 << (BITS - 1);
constexpr float NOMINAL_REACH = ZERO_POINTS ? TOP : MIDDLE;
constexpr float ROUNDER = 0x1.8p23f;  // adding it rounds to an integer, which lands in the low bits

// Visits a block's weights. A block is already in registers. A whole row is swept to and fro,
// starting with the part that is in registers and going on with what the cache saw last.
template <class Visit>
__device__ __forceinline__ void each_group(Tile& tile, Visit visit) {
  if (!PER_CHANNEL) return visit();
  const int step = tile.left ? -TILE_COLUMNS : TILE_COLUMNS;
  while (true) {
    visit();
    const int next = tile.left + step;
    if (next < 0 || next >= tile.extent.columns) return;
    tile.move_to(next);
    tile.load();
  }
}

__device__ __forceinline__ float at_least(float value, float floor) {
  return copysignf(fmaxf(fabsf(value), floor), value);
}

__device__ __forceinline__ float zero_point(float low, float ratio, float reach) {
  if (!ZERO_POINTS) return MIDDLE;
  return fminf(fmaxf(rintf(__fsub_rn(__fmul_rn(-low, ratio), (reach - TOP) * 0.5f)), 0.f), TOP);
}

struct Step {
  float scale, zero;
};

// Rounds with each candidate, refits its scale by least squares, and keeps the one that explains most.
// Such a scale shrinks the block by what it leaves unexplained, so that is put back.
// At 8 bits the candidates differ by less than float32 resolves, so the sums are over what is left instead.
__device__ __forceinline__ Step search(Tile& tile, int first, float low, float per_extent, Step step) {
  constexpr bool BY_RESIDUAL = BITS == 8;
  constexpr float reaches[CANDIDATE_COUNT] = CANDIDATES;
  float overlap[CANDIDATE_COUNT] = {}, energy[CANDIDATE_COUNT] = {}, zeros[CANDIDATE_COUNT], own_energy = 0.f;
  each_group(tile, [&] {
#pragma unroll
    for (int i = first; i < first + OWNED && !BY_RESIDUAL; ++i)
      own_energy = fmaf(tile.w[i] * per_extent, tile.w[i] * per_extent, own_energy);
#pragma unroll
    for (int c = 0; c < CANDIDATE_COUNT; ++c) {
      const float ratio = __fmul_rn(per_extent, reaches[c]);
      zeros[c] = zero_point(low, ratio, reaches[c]);
#pragma unroll
      for (int i = first; i < first + OWNED; ++i) {
        // Saturating to [0, 1] is free, unlike a minimum and a maximum.
        const float fraction = __saturatef(fmaf(tile.w[i], ratio * (1 / TOP), zeros[c] * (1 / TOP)));
        const float steps = __fsub_rn(fmaf(fraction, TOP, ROUNDER), ROUNDER + zeros[c]);
        const float residual = fmaf(tile.w[i], ratio, -steps);
        overlap[c] = fmaf(steps, BY_RESIDUAL ? residual : tile.w[i], overlap[c]);
        energy[c] = BY_RESIDUAL ? fmaf(residual, residual, energy[c]) : fmaf(steps, steps, energy[c]);
        if (BY_RESIDUAL && c == 0) own_energy = fmaf(steps, steps, own_energy);
      }
    }
  });
  own_energy = across<LANES>(own_energy, Sum()) * (BY_RESIDUAL ? 1 / (reaches[0] * reaches[0]) : 1.f);
  float best = -__uint_as_float(INFINITY_BITS);
#pragma unroll
  for (int c = 0; c < CANDIDATE_COUNT; ++c) {
    const float total = across<LANES>(overlap[c], Sum()), squares = across<LANES>(energy[c], Sum());
    const float squared_reach = reaches[c] * reaches[c];
    float refit = __fdividef(total, BY_RESIDUAL ? own_energy * squared_reach : squares);
    const float merit = BY_RESIDUAL ? (total * refit - squares) * (1 / squared_reach)
                                    : (total * per_extent) * (refit * per_extent);
    if (BY_RESIDUAL) refit = __fdividef(1.f + refit, per_extent * reaches[c]);
    if (merit > best) best = merit, step = {refit, zeros[c]};
  }
  if (!BY_RESIDUAL && best > 0.f) step.scale *= __fdividef(own_energy, best);
  return step;
}

__device__ __forceinline__ Step choose_step(Tile& tile, int first) {
  u32 key = 0;
  float low = 0.f, high = 0.f;
  each_group(tile, [&] {
    key = max(key, tile.peak_key<OWNED>(first));
#pragma unroll
    for (int i = first; i < first + OWNED; ++i) low = fminf(low, tile.w[i]), high = fmaxf(high, tile.w[i]);
  });
  key = across<LANES>(key, Largest());
  float extent = __uint_as_float(__funnelshift_r(key, key, 1) ^ 0x80000000u);
  if (!SIGNED_SCALES) {
    low = -across<LANES>(-low, Largest()), high = across<LANES>(high, Largest());
    extent = fabsf(ZERO_POINTS ? high - low : fmaxf(-low, high * (MIDDLE / (MIDDLE - 1))));
  }
  extent = at_least(extent, SMALLEST_SCALE);
  const float per_extent = 1.f / extent;
  Step step = {extent * (1 / NOMINAL_REACH), zero_point(low, per_extent * NOMINAL_REACH, NOMINAL_REACH)};
  if (SEARCH) step = search(tile, first, low, per_extent, step);
  step.scale = at_least(step.scale, SCALE_TYPE == F16 ? 0x1p-24f : SMALLEST_SCALE);
  if (key >> 1 == 0) step.scale = 0.f;
  if (key >> 1 >= INFINITY_BITS) step.scale = __uint_as_float(0x7FC00000u);
  if (SCALE_TYPE != F32) step.scale = widen<SCALE_TYPE>(narrow<SCALE_TYPE>(step.scale));
  return step;
}

// Zero points come out as one byte each.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_TILES)
quantize(const Piece* pieces, int piece_rows, int rows, int columns, u8* codes, void* scales, u8* zero_points) {
  Tile tile(pieces, {piece_rows, rows, columns}, PER_CHANNEL);
  tile.load();
  Codes packed;
#pragma unroll
  for (int first = 0; first < GROUP; first += OWNED) {
    const Step step = choose_step(tile, first);
    const float ratio = step.scale == 0.f ? 0.f : 1.f / step.scale;
    each_group(tile, [&] {
      if (PER_CHANNEL) packed = Codes();
#pragma unroll
      for (int i = first; i < first + OWNED; ++i) {
        // Clamped as an integer: from sm_90 on, adding, min and max are one instruction.
        const int rounded = __float_as_int(__fadd_rn(__fmul_rn(tile.w[i], ratio), ROUNDER));
        packed.put(i, max(min(rounded + (int(step.zero) - __float_as_int(ROUNDER)), int(TOP)), 0));
      }
      if (first + OWNED == GROUP && tile.in_output()) packed.store(codes, tile);
    });
    if (PER_CHANNEL) tile.move_to(0);
    if (tile.in_output() && threadIdx.x % LANES == 0) {
      constexpr u64 DIVISOR = PER_CHANNEL ? 1 : BLOCK;
      const i64 block = PER_CHANNEL ? tile.output_row()
                                    : (tile.output_row() * tile.extent.columns + tile.column + first) / DIVISOR;
      if (SCALE_TYPE == F32) ((float*)scales)[block] = step.scale;
      else ((u16*)scales)[block] = narrow<SCALE_TYPE>(step.scale);
      if (ZERO_POINTS) zero_points[block] = step.zero;
    }
  }
}

// Joins each row's zero points into bytes, low bits first.
extern "C" __global__ void pack_zero_points(const u8* loose, int blocks, i64 total_bytes, u8* packed) {
  const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= total_bytes) return;
  const int row_bytes = (blocks * BITS + 7) / 8, first_bit = index % row_bytes * 8;
  u32 byte = 0;
  for (int bit = first_bit; bit < min(first_bit + 8, blocks * BITS); ++bit)
    byte |= (loose[index / row_bytes * blocks + bit / BITS] >> bit % BITS & 1) << (bit - first_bit);
  packed[index] = byte;
}
