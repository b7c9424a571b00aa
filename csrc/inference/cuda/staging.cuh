// The prologue of a product on the tensor cores, ours or cuBLAS's. It is a kernel of its own, which runs once for each
// row: inside the product, each of a hundred blocks would read, norm and rotate all the rows again.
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

  FI_FIELDS(step, rows, inputs, outputs, x, out, residual, norm, gain, shift, epsilon, weight, bias, scales, columns,
            mean, activation, gated, exact, experts, stride, offsets, sources, x_rows, staged, terms)
};

// In our own product, 4 lanes take 8 inputs each of a row, and a warp takes 8 rows. So that it reads 512 adjacent
// bytes, the staged rows are stored a chunk of this many inputs at a time.
constexpr int kChunk = 32;

// Stages x in rows, or `in_chunks` for a kernel whose lanes take neighbouring packs of weights. In staging.cu.
template <class W>
void stage(const StagedParams& p, bool in_chunks, Context& context);

}  // namespace fi
