// Reads stored weights back, and compares them with their originals. layout.py's `decode` is its reference.
//
// It shares no code with the quantizing kernels, which it checks. Files set the pace, so it is plain: one thread
// block a row, and every grid in one kernel, which looks codes and one-byte scales up in tables.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef long long i64;

enum Layout { RAW, SM80, N_PACKED };
enum Type { F32, F16, BF16 };

constexpr int THREADS = 128;

// One strided original, and the rows of a stored matrix that it fills. Beyond its size it reads as zeros.
struct Piece {
  i64 address, row_stride, column_stride, rows, columns, matrix, first_row, row_step;
};

struct Stored {
  i64 codes, scales, zero_points, global_scales;  // addresses; 0 where there is none
  i64 code_values, scale_values;                  // addresses of float tables; the second is 0 for wider scales
  i64 rows, columns, piece_rows, bits, block, block_rows, zero_code, layout, scale_type, original_type;
};

__device__ float number(i64 address, i64 index, i64 type) {
  if (type == F32) return ((const float*)address)[index];
  const u16 bits = ((const u16*)address)[index];
  float value = __uint_as_float(u32(bits) << 16);
  if (type == F16) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Entry `index` of a little-endian stream of fields.
__device__ u32 field(const u8* bytes, i64 index, int bits) {
  const i64 first = index * bits;
  const int shift = first & 7;
  const u32 low = bytes[first >> 3], high = shift + bits > 8 ? bytes[(first >> 3) + 1] : 0;
  return (low | high << 8) >> shift & ((1 << bits) - 1);
}

// Where the code of a weight lies among those of its matrix.
__device__ i64 place(const Stored& stored, int row, int column) {
  if (stored.layout == RAW) return row * stored.columns + column;
  if (stored.layout == N_PACKED) return column * stored.rows + row;
  const int woven = 16 / int(stored.bits), run = 128 / int(stored.bits);
  const int within = column % run, eighth = within / 8, pair = within / 2 % 4, half = within % 2;
  const int shuffled = column % 64 / run * run + (pair * 2 + half) * (run / 8) + eighth;
  return i64(row / woven) * woven * stored.columns + (column / 64 * woven + row % woven) * 64 + shuffled;
}

__device__ float weight(const Stored& stored, i64 matrix, int row, int column) {
  const int bits = stored.bits, block = stored.block, block_rows = stored.block_rows;
  const u32 code = field((const u8*)stored.codes + matrix * stored.rows * stored.columns * bits / 8,
                         place(stored, row, column), bits);
  const int blocks = (int(stored.columns) + block - 1) / block;
  float value = ((const float*)stored.code_values)[code];
  const i64 line = matrix * ((int(stored.rows) + block_rows - 1) / block_rows) + row / block_rows;
  if (stored.zero_points) {
    value -= field((const u8*)stored.zero_points + line * ((blocks * bits + 7) / 8), column / block, bits);
  } else {
    value -= int(stored.zero_code);
  }
  const i64 scale = line * blocks + column / block;
  if (stored.scale_values) value *= ((const float*)stored.scale_values)[((const u8*)stored.scales)[scale]];
  else if (stored.scales) value *= number(stored.scales, scale, stored.scale_type);
  if (stored.global_scales) value *= number(stored.global_scales, matrix, F32);
  return value;
}

// `sums` gets three figures a row: the original's squares, the difference's squares, and their products.
extern "C" __global__ void compare(const Stored* description, const Piece* pieces, float* decoded, double* sums) {
  const Stored stored = *description;
  const Piece piece = pieces[blockIdx.y];
  const int row = piece.first_row + blockIdx.x * piece.row_step;
  const i64 line = piece.matrix * stored.rows + row, source = piece.address + blockIdx.x * piece.row_stride;
  double own[3] = {};
  for (int column = threadIdx.x; column < stored.columns; column += THREADS) {
    const bool is_real = blockIdx.x < piece.rows && column < piece.columns;
    const double wanted = is_real ? number(source + column * piece.column_stride, 0, stored.original_type) : 0;
    const float got = weight(stored, piece.matrix, row, column);
    const double difference = got - wanted;
    decoded[line * stored.columns + column] = got;
    own[0] += wanted * wanted, own[1] += difference * difference, own[2] += difference * wanted;
  }
  __shared__ double totals[3][THREADS];
  for (int figure = 0; figure < 3; ++figure) totals[figure][threadIdx.x] = own[figure];
  __syncthreads();
  if (threadIdx.x < 3) {
    double total = 0;
    for (int thread = 0; thread < THREADS; ++thread) total += totals[threadIdx.x][thread];
    sums[line * 3 + threadIdx.x] = total;
  }
}
