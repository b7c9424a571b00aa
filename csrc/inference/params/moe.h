// MoE routing and combining, which run before and after the experts' GEMMs. A "pair" is a token and one of the experts
// that it is routed to.
#pragma once

#include "kernel.h"
#include "params/step.h"

namespace fi {

// The least that an expert can score, even with a bias that is not finite. One that cannot be chosen has -infinity.
constexpr float kLowestScore = -1e38f;

// Top-k routing: sends each token to the `active` experts with the best scores (ties go to the lowest index), and sorts
// the pairs by expert and then by token. A token gets `active` distinct experts whatever its logits are. Its weights
// are those experts' scores, times `scale` and `expert_scales`.
struct RouteParams {
  const Step* step;
  int64_t rows, experts, active;
  float* logits;  // [rows, width]: the first `experts` of each are overwritten.
  int64_t width;

  int64_t normalize;  // If set, the chosen scores are first divided by `epsilon` plus their sum.
  float scale;
  const float* expert_scales;  // [experts] or null.

  // If set, the scores are the logits' sigmoids, and not their softmax. The next four fields apply only then.
  int64_t sigmoid;
  const float* selection_bias;  // [experts] or null. It counts in choosing experts and groups, but not in the weights.
  // The experts form up to 32 equal runs. Only the `active_groups` whose two best scores sum highest are used.
  int64_t groups, active_groups;
  float epsilon;

  float* weights;     // [rows, active]
  int32_t* chosen;    // [rows, active]: the experts.
  int32_t* places;    // [rows, active]: each pair's index in sorted order.
  int32_t* sources;   // [rows * active]: the token at each sorted index.
  int32_t* offsets;   // [experts + 1]: each expert's first sorted index, then the number of pairs.

  FI_FIELDS(step, rows, experts, active, logits, width, normalize, scale, expert_scales, sigmoid, selection_bias,
            groups, active_groups, epsilon, weights, chosen, places, sources, offsets)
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
