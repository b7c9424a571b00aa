// MoE routing and combining, which run before and after the experts' GEMMs. A "pair" is a token and one of the experts
// that it is routed to.
#pragma once

#include "kernel.h"
#include "params/step.h"

namespace fi {

// Top-k routing: sends each token to the `active` experts with the largest softmax (ties go to the lowest index), and
// sorts the pairs by expert and then by token. A token gets `active` distinct experts whatever its logits are.
struct RouteParams {
  const Step* step;
  int64_t rows, experts, active;
  float* logits;  // [rows, width]: the first `experts` of each are overwritten.
  int64_t width;
  int64_t normalize;  // If set, a token's weights are renormalized to sum to 1.
  float* weights;     // [rows, active]
  int32_t* chosen;    // [rows, active]: the experts.
  int32_t* places;    // [rows, active]: each pair's index in sorted order.
  int32_t* sources;   // [rows * active]: the token at each sorted index.
  int32_t* offsets;   // [experts + 1]: each expert's first sorted index, then the number of pairs.

  FI_FIELDS(step, rows, experts, active, logits, width, normalize, weights, chosen, places, sources, offsets)
};

// out[t] = residual[t] + sigmoid(gate[t]) * shared[t] + the sum over j of weights[t, j] * results[places[t, j]].
struct CombineParams {
  const Step* step;
  int64_t rows, width, active;
  const float* results;  // [rows * active, width]
  const float* weights;
  const int32_t* places;
  const float* shared;  // [rows, width], or null for no shared expert.
  const float* gates;   // The shared expert's gate logits, `gate_stride` apart.
  int64_t gate_stride;
  const float* residual;  // [rows, width] or null.
  float* out;             // [rows, width]; may be the residual.

  FI_FIELDS(step, rows, width, active, results, weights, places, shared, gates, gate_stride, residual, out)
};

}  // namespace fi
