// The inverse of a small matrix's lower Cholesky factor. `_inverse_factors` of feedback.py is its reference.
//
// Elimination turns [A | I] into [Lᵀ | L⁻¹]. A thread block takes one matrix, and a thread one of those columns.

typedef long long i64;

extern "C" __global__ void __launch_bounds__(2 * FACTORED_ROWS)
inverse_factors(const float* __restrict__ matrices, float* inverses, int size) {
  __shared__ float both[FACTORED_ROWS][2 * FACTORED_ROWS];
  const int column = threadIdx.x;
  const i64 first = i64(blockIdx.x) * size * size;
  for (int row = 0; row < size; ++row)
    both[row][column] = column < size ? matrices[first + row * size + column] : float(column - size == row);

  for (int pivot = 0; pivot < size; ++pivot) {
    __syncthreads();
    const float diagonal = both[pivot][pivot], own = both[pivot][column], share = own / diagonal;
    for (int row = pivot + 1; row < size; ++row) both[row][column] = fmaf(-both[pivot][row], share, both[row][column]);
    if (column >= size) inverses[first + pivot * size + column - size] = own / sqrtf(diagonal);
  }
}
