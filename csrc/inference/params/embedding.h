#pragma once

#include "params/linear.h"

namespace fi {

// out[t] = scale * weight[id] + positions[position] + types[type]. With no token embeddings, or an id below zero,
// the first term is what out[t] already holds. The kernel's suffix is their format.
struct EmbeddingParams {
  const Step* step;
  const Token* tokens;
  int64_t rows, width;  // Of out.
  float* out;
  const void* weight;  // Stored as for LinearParams, so that a tied head shares it. May be null.
  const float* scales;
  const float* columns;
  const float* mean;
  float scale;
  const float* positions;  // [any, width] or null.
  const float* types;      // [any, width] or null.

  FI_FIELDS(step, tokens, rows, width, out, weight, scales, columns, mean, scale, positions, types)
};

}  // namespace fi
