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
    // Each lane counts the tiles of a few experts, and the one that has this block's tells the others.
    const int experts = int(p.experts), share = ceil_div(experts, kWarp);
    const int from = least(int(threadIdx.x % kWarp) * share, experts), to = least(from + share, experts);
    const auto tiles_of = [&](int expert) { return ceil_div(p.offsets[expert + 1] - p.offsets[expert], size); };
    int own = 0;
    for (int expert = from; expert < to; ++expert) own += tiles_of(expert);
    index -= sum_of_earlier_lanes(own);
    if (index >= 0 && index < own) {
      int expert = from;
      for (; index >= tiles_of(expert); ++expert) index -= tiles_of(expert);
      first = p.offsets[expert] + index * size, tokens = p.offsets[expert + 1] - first;
      first_output = int(expert * p.stride);
    }
    first = reduce_lanes(first, Sum()), tokens = reduce_lanes(tokens, Sum());
    first_output = reduce_lanes(first_output, Sum());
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
