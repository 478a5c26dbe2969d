// Widens uploaded matrices into the float32 [B, K, N] stack that calibration fits.

typedef long long i64;

// A row of `piece_table`.
struct Piece {
  i64 address, row_stride, column_stride, rows, columns, matrix, first_row, row_step;
};

// `type` counts float32, float16, bfloat16.
__device__ __forceinline__ float widened(i64 address, int type) {
  if (type == 0) return *(const float*)address;
  const unsigned short bits = *(const unsigned short*)address;
  float value = __uint_as_float(unsigned(bits) << 16);
  if (type == 1) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

extern "C" __global__ void transpose(const Piece* pieces, float* stack, int columns, int rows, int type) {
  const Piece piece = pieces[blockIdx.y];
  float* out = stack + (piece.matrix * columns + blockIdx.x) * rows + piece.first_row;
  if (blockIdx.x >= piece.columns) return;
  for (i64 row = threadIdx.x; row < piece.rows; row += blockDim.x)
    out[row * piece.row_step] = widened(piece.address + row * piece.row_stride + blockIdx.x * piece.column_stride, type);
}
