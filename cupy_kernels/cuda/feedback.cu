// GPTQ's inner loop. `round_panel` of feedback.py is its reference, and says what the arrays hold.
//
// Rows do not depend on each other, so a thread takes one row through a panel's columns, with their errors in registers.
// The launcher puts the grid's `nearest_step` above this text.

typedef long long i64;

extern "C" __global__ void __launch_bounds__(THREADS)
round_panel(float* targets, float* errors, const float* shares, const i64* blocks, const float* scales,
            const float* zeros, int columns, int rows, int block_count, int first) {
  __shared__ float panel[PANEL][PANEL];
  const i64 matrix = blockIdx.y, first_column = matrix * columns + first;
  for (int i = threadIdx.x; i < PANEL * PANEL; i += THREADS)
    panel[i / PANEL][i % PANEL] = shares[(first_column + i / PANEL) * columns + first + i % PANEL];
  __syncthreads();
  const int row = blockIdx.x * THREADS + threadIdx.x;
  if (row >= rows) return;

  float error[PANEL];
#pragma unroll
  for (int column = PANEL - 1; column >= 0; --column) {
    const i64 weight = (first_column + column) * rows + row;
    const i64 block = (matrix * block_count + blocks[first_column + column]) * rows + row;
    float target = targets[weight];
#pragma unroll
    for (int done = column + 1; done < PANEL; ++done) target = fmaf(panel[column][done], error[done], target);
    const float scale = scales[block], ratio = scale == 0.f ? 0.f : 1.f / scale;
    const float step = nearest_step(target * ratio, ZERO_POINTS ? zeros[block] : float(1 << (BITS - 1)));
    targets[weight] = step;
    errors[weight] = error[column] = errors[weight] - __fmul_rn(step, scale);
  }
}

// Gives a panel's targets their shares of the errors in the columns after it, up to `end`. It saves the launches of a
// small matrix product.
extern "C" __global__ void __launch_bounds__(THREADS)
take_errors(float* targets, const float* errors, const float* shares, int columns, int rows, int first, int end) {
  __shared__ float panel[PANEL][PANEL];
  const i64 first_of_matrix = i64(blockIdx.y) * columns;
  const int row = blockIdx.x * THREADS + threadIdx.x;
  float sums[PANEL] = {};
  for (int done = first + PANEL; done < end; done += PANEL) {
    __syncthreads();
    for (int i = threadIdx.x; i < PANEL * PANEL; i += THREADS)
      panel[i / PANEL][i % PANEL] = shares[(first_of_matrix + first + i / PANEL) * columns + done + i % PANEL];
    __syncthreads();
    for (int other = 0; other < PANEL && row < rows; ++other) {
      const float error = errors[(first_of_matrix + done + other) * rows + row];
#pragma unroll
      for (int column = 0; column < PANEL; ++column) sums[column] = fmaf(panel[column][other], error, sums[column]);
    }
  }
  if (row >= rows) return;
#pragma unroll
  for (int column = 0; column < PANEL; ++column) targets[(first_of_matrix + first + column) * rows + row] += sums[column];
}
