// Shared by the GEMV and GEMM kernels: which input rows a block takes, and which stored weight rows make its outputs.
#pragma once

#include "cuda/linear.cuh"
#include "cuda/weight_rows.cuh"

namespace fi {

// The input rows that a block multiplies, and their part of the weight matrix. A dense layer has p.experts == 0.
struct Tile {
  int first = 0, tokens = 0;
  int first_output = 0, all_outputs = 0;

  // Each expert's rows form separate tiles. Which weights a tile needs is known only once the routing has finished.
  FI_DEVICE Tile(const GroupedParams& p, int size) {
    int index = blockIdx.x;
    if (!p.experts) {
      first = index * size, tokens = int(rows_in(p.step, p.rows)) - first, all_outputs = int(p.outputs);
      return;
    }
    await_inputs();
    all_outputs = int(p.experts * p.stride);
    // Each lane counts the tiles of a few experts, and the lane that finds this block's tile broadcasts it.
    const int experts = int(p.experts), experts_per_lane = ceil_div(experts, kWarp);
    const int from = least(int(threadIdx.x % kWarp) * experts_per_lane, experts);
    const int to = least(from + experts_per_lane, experts);
    const auto tiles_of = [&](int expert) { return ceil_div(p.offsets[expert + 1] - p.offsets[expert], size); };
    int lane_tiles = 0;
    for (int expert = from; expert < to; ++expert) lane_tiles += tiles_of(expert);
    index -= sum_of_earlier_lanes(lane_tiles);
    if (index >= 0 && index < lane_tiles) {
      int expert = from;
      for (; index >= tiles_of(expert); ++expert) index -= tiles_of(expert);
      first = p.offsets[expert] + index * size, tokens = p.offsets[expert + 1] - first;
      first_output = int(expert * p.stride);
    }
    first = reduce_lanes(first, Sum()), tokens = reduce_lanes(tokens, Sum());
    first_output = reduce_lanes(first_output, Sum());
  }

  static int64_t max_count(const GroupedParams& p, int size) {
    return p.experts ? std::min(p.rows, p.rows / size + p.experts) : ceil_div(p.rows, size);
  }

  // Returns the row of x for one of the tile's tokens. Tokens past the tile's end repeat the last row.
  FI_DEVICE int source(const GroupedParams& p, int token) const {
    const int row = first + least(token, tokens - 1);
    return p.sources ? p.sources[row] : row;
  }

  FI_DEVICE int stored_row(const LinearParams& p, int pair, int half) const {
    return first_output + (p.gated ? pair + half * all_outputs : least(2 * pair + half, int(p.outputs) - 1));
  }
};

// Stored rows are multiplied in pairs: a gate row and its up row, or two neighbours.
__host__ FI_DEVICE int pair_count(const LinearParams& p) { return int(p.gated ? p.outputs : ceil_div(p.outputs, 2)); }

// Launches the GEMV kernel of gemv.cu, which takes any number of rows, on any GPU.
template <class W>
void gemv(const GroupedParams& p, Context& context);

}  // namespace fi
