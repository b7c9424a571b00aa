// What comes before and after the experts' products. A pair is a token and one of the experts that it is sent to.
#pragma once

#include "kernel.h"
#include "params/step.h"

namespace fi {

// Sends each token to the `active` experts with the largest softmax, the first among equals, and sorts the pairs by
// expert and then by token. Whatever the logits hold, a token gets that many different experts.
struct RouteParams {
  const Step* step;
  int64_t rows, experts, active;
  float* logits;  // [rows, width]: the first `experts` of each are overwritten.
  int64_t width;
  int64_t normalize;  // A token's weights sum to 1.
  float* weights;     // [rows, active]
  int32_t* chosen;    // [rows, active]: the experts.
  int32_t* places;    // [rows, active]: where each pair stands once sorted.
  int32_t* sources;   // [rows * active]: the token at each place.
  int32_t* offsets;   // [experts + 1]: the first place of each expert, and the count of pairs.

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
  const float* gates;   // Its gate's logits, `gate_stride` apart.
  int64_t gate_stride;
  const float* residual;  // [rows, width] or null.
  float* out;             // [rows, width]; may be the residual.

  FI_FIELDS(step, rows, width, active, results, weights, places, shared, gates, gate_stride, residual, out)
};

}  // namespace fi
