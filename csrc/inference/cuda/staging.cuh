// The prologue of a tensor-core GEMM, ours or cuBLAS's. It is a separate kernel, which runs once for each row: inside
// the GEMM, each of a hundred blocks would read, normalise and rotate all the rows again.
#pragma once

#include "cuda/linear.cuh"
#include "cuda/weight_rows.cuh"

namespace fi {

// What the epilogue needs of each staged row.
struct RowTerms {
  float scale;  // The row was divided by this power of two.
  float mean;   // x . mean
};

struct StagedParams : GroupedParams {
  int64_t x_rows;   // `rows`, unless there are `sources`.
  void* staged;     // [x_rows, padded inputs] operands. For the epilogue, fp32 [rows, stored rows] sums.
  RowTerms* terms;  // [x_rows]

  FI_FIELDS(step, rows, inputs, outputs, x, out, residual, out_stride, norm, gain, shift, epsilon, weight, bias, scales,
            columns, mean, variant, order, activation, gated, swiglu_alpha, swiglu_limit, exact, experts, stride,
            offsets, sources, x_rows, staged, terms)
};

// In mma.cu, 4 lanes take 8 inputs each of a row, and a warp takes 8 rows. The staged rows are stored in chunks of this
// many inputs, so that a warp reads 512 adjacent bytes.
constexpr int kChunk = 32;

// Stages x row-major, or `in_chunks` for a kernel whose lanes take neighbouring packs of weights. See staging.cu.
template <class W>
void stage(const StagedParams& p, bool in_chunks, Context& context);

}  // namespace fi
