#pragma once

#include "params/linear.h"

namespace fi {

// LoRA's two matrices are stored in strips of this many outputs.
constexpr int64_t kLoraStrip = 16;

// One adapter's update of one packed matrix: x A' B', with the scaling folded into B. A stacked matrix, such as QKV,
// has the rows of all its parts in one A. Its B is then block-diagonal, so each strip stores only a window of columns.
// A strip is [inputs][16] in fp32. In bf16 it is [inputs / 2][16][2], the order that dot product instructions take.
struct LoraMatrix {
  const void* a;          // rank / 16 strips, whose inputs are zero-padded to a multiple of 16.
  const void* b;          // A strip of `window` inputs for each 16 stored rows of the packed matrix.
  const int32_t* starts;  // For each strip of `b`, where its window begins in x A'; or -1 if the strip is all zeros.
  int64_t rank;           // A multiple of 16, or 0 if the adapter leaves this matrix alone.
  int64_t window;         // A multiple of 4.

  FI_FIELDS(a, b, starts, rank, window)
};

// A step lists its tokens sorted by adapter, so that an adapter's weights are read once for all of its tokens.
struct LoraRow {
  const LoraMatrix* adapter;  // Has an entry for each matrix of the model. Null for a token without an adapter.
  int64_t row;

  FI_FIELDS(adapter, row)
};

// out = activation(sums + norm(x) A' B') + residual, with each row's own adapter. `sums` is the result of the linear
// kernel on the same x. The kernel's suffix is the dtype of A and B.
struct LoraParams {
  const Step* step;
  const LoraRow* sorted_rows;  // [step->count]
  int64_t matrix;              // The index into each adapter's entries.
  int64_t rows, inputs, outputs;
  const float* x;     // [rows, inputs]
  const float* sums;  // [rows, width], in the order of the stored rows. May be `out`, unless the product is gated.
  int64_t width;
  float* out;             // [rows, outputs]
  const float* residual;  // [rows, outputs] or null; may be `out`.

  int64_t norm;
  const float* gain;   // [inputs] or null.
  const float* shift;  // [inputs] or null.
  float epsilon;
  int64_t activation, gated;

  int64_t max_rank;  // No adapter of the step has more.
  float* low_rank;   // CUDA: [rows, max_rank], for x A'.

  // Whether a row that has no update is already complete.
  FI_SHARED bool only_adds() const { return sums == out && activation == kNone && !residual; }

  FI_FIELDS(step, sorted_rows, matrix, rows, inputs, outputs, x, sums, width, out, residual, norm, gain, shift, epsilon,
            activation, gated, max_rank, low_rank)
};

}  // namespace fi
