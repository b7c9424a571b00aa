// What the product kernels share: which rows a block takes, and which stored rows make its outputs.
#pragma once

#include "cuda/linear.cuh"
#include "cuda/weight_rows.cuh"

namespace fi {

// The rows that a block multiplies, and the part of the matrix that they meet. A product without experts has 0 of them.
struct Tile {
  int first = 0, tokens = 0;
  int first_output = 0, all_outputs = 0;

  // Each expert's rows make tiles of their own. Which weights these need is known only once the routing has ended.
  FI_DEVICE Tile(const GroupedParams& p, int size) {
    int index = blockIdx.x;
    if (!p.experts) {
      first = index * size, tokens = int(rows_in(p.step, p.rows)) - first, all_outputs = int(p.outputs);
      return;
    }
    await_inputs();
    all_outputs = int(p.experts * p.stride);
    for (int expert = 0, begin = 0; expert < p.experts && tokens <= 0; ++expert) {
      const int end = p.offsets[expert + 1];
      first = begin + index * size, tokens = end - first, first_output = int(expert * p.stride);
      index -= ceil_div(end - begin, size), begin = end;
    }
  }

  static int64_t most(const GroupedParams& p, int size) {
    return p.experts ? std::min(p.rows, p.rows / size + p.experts) : ceil_div(p.rows, size);
  }

  // The row of x for one of its tokens. Those past its end repeat the last.
  FI_DEVICE int source(const GroupedParams& p, int token) const {
    const int row = first + least(token, tokens - 1);
    return p.sources ? p.sources[row] : row;
  }

  FI_DEVICE int stored_row(const LinearParams& p, int pair, int half) const {
    return first_output + (p.gated ? pair + half * all_outputs : least(2 * pair + half, int(p.outputs) - 1));
  }
};

// Stored rows are multiplied in pairs: a gate and its partner, or two neighbours.
__host__ FI_DEVICE int pair_count(const LinearParams& p) { return int(p.gated ? p.outputs : ceil_div(p.outputs, 2)); }

// In gemv.cu. It takes any number of rows, on any GPU.
template <class W>
void gemv(const GroupedParams& p, Context& context);

}  // namespace fi
