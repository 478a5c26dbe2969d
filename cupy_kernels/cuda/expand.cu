// Decodes the matrices of a quantized checkpoint to float32, as `Coded.decoded` does.

typedef long long i64;

struct Coded {
  const unsigned char* codes;
  const float *values, *scales, *zeros;
  const int *row_tiles, *column_tiles;
  float* out;
  i64 row_stride, column_stride, rows, columns, tiles_a_row;
};

extern "C" __global__ void expand(const Coded* matrices) {
  const Coded m = matrices[blockIdx.y];
  for (i64 row = blockIdx.x; row < m.rows; row += gridDim.x) {
    for (i64 column = threadIdx.x; column < m.columns; column += blockDim.x) {
      const i64 tile = m.row_tiles[row] * m.tiles_a_row + m.column_tiles[column];
      const float value = m.values[m.codes[row * m.row_stride + column * m.column_stride]];
      m.out[row * m.columns + column] = (m.zeros ? value - m.zeros[tile] : value) * m.scales[tile];
    }
  }
}
