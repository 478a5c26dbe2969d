// What every quantizing kernel shares: a thread owns 32 consecutive weights of one row.
//
// The launcher puts its constants above this text and one grid's source below it. No header is
// included, so NVRTC alone compiles it.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

enum FloatType { F32, F16, BF16 };

constexpr int LANES_PER_ROW = TILE_COLUMNS / GROUP;
constexpr int SOURCE_BYTES = SOURCE_TYPE == F32 ? 4 : 2;
constexpr int PER_VECTOR = 16 / SOURCE_BYTES;
constexpr u32 INFINITY_BITS = 0x7F800000u;
constexpr float SMALLEST_SCALE = 0x1p-100f;

// One strided source matrix, and the output rows that it fills. Beyond its size it reads as zeros.
struct Piece {
  i64 address, row_stride, column_stride;  // in bytes
  i64 rows, columns;
  i64 matrix, first_row, row_step;
};

// The padded output: every piece fills `piece_rows` of a matrix's `rows`.
struct Extent {
  int piece_rows, rows, columns;
};

template <int TYPE>
__device__ __forceinline__ float widen(u16 bits) {
  float value = __uint_as_float(u32(bits) << 16);
  if (TYPE == F16) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

template <int TYPE>
__device__ __forceinline__ u16 narrow(float value) {
  const u32 bits = __float_as_uint(value);
  u16 rounded = value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  if (TYPE == F16) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded) : "f"(value));
  return rounded;
}

__device__ __forceinline__ float read_weight(const u8* at) {
  return SOURCE_TYPE == F32 ? *(const float*)at : widen<SOURCE_TYPE>(*(const u16*)at);
}

// Combines a value over LANES neighbouring threads; each of them gets the result.
template <int LANES, class T, class Combine>
__device__ __forceinline__ T across(T value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2)
    value = combine(value, __shfl_xor_sync(0xFFFFFFFFu, value, distance));
  return value;
}

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const { return a + b; }
};

struct Largest {
  template <class T>
  __device__ T operator()(T a, T b) const { return a > b ? a : b; }
};

// 16 bytes to shared memory, or zeros. From sm_80 on the copy needs no registers, and it
// fetches the whole cache line, whose other half the next tile wants.
__device__ __forceinline__ void start_copy(uint4* to, const u8* from, bool real) {
#if __CUDA_ARCH__ >= 800
  asm volatile("{ .reg .u64 wide; .reg .u32 narrow; cvta.to.shared.u64 wide, %0; cvt.u32.u64 narrow, wide;"
               "cp.async.cg.shared.global.L2::128B [narrow], [%1], 16, %2; }"
               ::"l"(to), "l"(from), "r"(real ? 16 : 0) : "memory");
#else
  *to = real ? __ldg((const uint4*)from) : uint4{0, 0, 0, 0};
#endif
}

__device__ __forceinline__ void finish_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();
}

struct Tile {
  const Piece piece;
  const Extent extent;
  int top, left;    // the tile's corner in the piece
  int row, column;  // this thread's weights in the piece
  float w[GROUP];
  bool has_staged = false;

  // Neighbouring thread blocks take neighbouring bytes of the source.
  __device__ Tile(const Piece* pieces, Extent extent, bool whole_rows = false)
      : piece(pieces[blockIdx.y]), extent(extent) {
    const u32 down = (extent.piece_rows + TILE_ROWS - 1) / TILE_ROWS;
    const u32 wide = whole_rows ? 1 : (extent.columns + TILE_COLUMNS - 1) / TILE_COLUMNS;
    top = (TRANSPOSED ? blockIdx.x % down : blockIdx.x / wide) * TILE_ROWS;
    row = top + threadIdx.x / LANES_PER_ROW;
    move_to((TRANSPOSED ? blockIdx.x / down : blockIdx.x % wide) * TILE_COLUMNS);
  }

  __device__ void move_to(int first_column) {
    left = first_column;
    column = left + threadIdx.x % LANES_PER_ROW * GROUP;
  }

  __device__ bool in_output() const { return row < extent.piece_rows && column < extent.columns; }
  __device__ int row_in_matrix() const { return piece.first_row + row * piece.row_step; }
  __device__ i64 output_row() const { return piece.matrix * extent.rows + row_in_matrix(); }

  __device__ const u8* address_of(int r, int c) const {
    return (const u8*)piece.address + r * piece.row_stride + c * piece.column_stride;
  }

  __device__ __forceinline__ void load() {
    const i64 near = TRANSPOSED ? piece.row_stride : piece.column_stride;
    const i64 far = TRANSPOSED ? piece.column_stride : piece.row_stride;
    const bool vectors = near == SOURCE_BYTES && (piece.address | far) % 16 == 0;
    if (TRANSPOSED && vectors && piece.rows % PER_VECTOR == 0) {
      load_through_shared_memory();
    } else if (!TRANSPOSED && vectors && row < piece.rows && column + GROUP <= piece.columns) {
      load_vectors();
    } else {
#pragma unroll
      for (int i = 0; i < GROUP; ++i)
        w[i] = row < piece.rows && column + i < piece.columns ? read_weight(address_of(row, column + i)) : 0.f;
    }
  }

  __device__ __forceinline__ void load_vectors() {
    const uint4* source = (const uint4*)address_of(row, column);
#pragma unroll
    for (int v = 0; v < GROUP / PER_VECTOR; ++v) {
      const uint4 vector = __ldg(source + v);
      const u32 words[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
      for (int i = 0; i < PER_VECTOR; ++i)
        w[v * PER_VECTOR + i] = SOURCE_TYPE == F32 ? __uint_as_float(words[i % 4])
                                                   : widen<SOURCE_TYPE>(words[i / 2] >> i % 2 * 16);
    }
  }

  // [K, N] sources are read along N and turned round. One spare vector a group spreads the banks.
  __device__ __forceinline__ void load_through_shared_memory() {
    constexpr int PER_COLUMN = TILE_ROWS / PER_VECTOR, PER_GROUP = GROUP * PER_COLUMN + 1;
    __shared__ uint4 staged[TRANSPOSED ? LANES_PER_ROW * PER_GROUP : 1];
    if (has_staged) __syncthreads();  // the last columns may still be being read
    has_staged = true;
    constexpr int COLUMNS_AT_ONCE = THREADS / PER_COLUMN;
    const int r = top + threadIdx.x % PER_COLUMN * PER_VECTOR, first = threadIdx.x / PER_COLUMN;
    const u8* source = address_of(r, left + first);
#pragma unroll
    for (int c = 0; c < TILE_COLUMNS; c += COLUMNS_AT_ONCE) {
      const bool inside = r < piece.rows && left + first + c < piece.columns;
      const u8* from = inside ? source + c * piece.column_stride : (const u8*)piece.address;
      start_copy(staged + c * PER_COLUMN + threadIdx.x + (first + c) / GROUP, from, inside);
    }
    finish_copies();
    const u8* mine = (const u8*)(staged + threadIdx.x % LANES_PER_ROW * PER_GROUP) + (row - top) * SOURCE_BYTES;
#pragma unroll
    for (int i = 0; i < GROUP; ++i) w[i] = read_weight(mine + i * TILE_ROWS * SOURCE_BYTES);
  }

  // The weight of largest magnitude as a key that orders by magnitude, then by being negative.
  // Unlike fmaxf, it lets no NaN slip through.
  template <int COUNT>
  __device__ __forceinline__ u32 peak_key(int first) const {
    int positive = 0;  // as a signed integer the largest positive weight wins, and unsigned the largest negative one
    u32 negative = 0;
#pragma unroll
    for (int i = first; i < first + COUNT; ++i)
      positive = max(positive, __float_as_int(w[i])), negative = max(negative, __float_as_uint(w[i]));
    return max(u32(positive) << 1, __funnelshift_l(negative, negative, 1));
  }
};

// A thread's 32 codes, in the order that the layout stores them.
struct Codes {
  u32 words[BITS] = {};

  __device__ static constexpr int position(int i) {
    if (!SM80) return i;
    return BITS == 4 ? i % 8 / 2 * 8 + i % 2 * 4 + i / 8 : i / 16 * 16 + i % 8 / 2 * 4 + i % 2 * 2 + i % 16 / 8;
  }

  __device__ __forceinline__ void put(int i, u32 code) {
    const int word = position(i) * BITS / 32, shift = position(i) * BITS % 32;
    words[word] += code << shift;
    if (shift + BITS > 32) words[word + 1] += code >> (32 - shift);
  }

  // Two neighbours own 64 consecutive bytes. They swap halves, so that each store fills whole 32-byte sectors.
  __device__ __forceinline__ void store_in_pairs(uint4* own) const {
    const bool odd = threadIdx.x & 1;
    u32 first[4], second[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 other = __shfl_xor_sync(3u << (threadIdx.x & 30), odd ? words[i] : words[i + 4], 1);
      first[i] = odd ? other : words[i], second[i] = odd ? words[i + 4] : other;
    }
    own[0 - odd] = {first[0], first[1], first[2], first[3]};
    own[2 - odd] = {second[0], second[1], second[2], second[3]};
  }

  __device__ __forceinline__ void store(u8* codes, const Tile& tile) const {
    constexpr int WOVEN = 16 / BITS;  // rows that the SM80 layout interleaves, 64 columns at a time
    const i64 row = tile.output_row(), columns = tile.extent.columns;
    const int column = tile.column;
    const i64 index = SM80 ? row / WOVEN * WOVEN * columns + (column / 64 * WOVEN + row % WOVEN) * 64 + column % 64
                           : row * columns + column;
    u32* out = (u32*)codes + index / GROUP * BITS;
    if constexpr (BITS == 8 && SM80) {
      store_in_pairs((uint4*)out);
    } else if constexpr (BITS % 4 == 0) {
#pragma unroll
      for (int i = 0; i < BITS; i += 4) *(uint4*)(out + i) = {words[i], words[i + 1], words[i + 2], words[i + 3]};
    } else {
#pragma unroll
      for (int i = 0; i < BITS; ++i) out[i] = words[i];
    }
  }
};
