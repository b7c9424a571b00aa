#pragma once

#include "params/linear.h"

namespace fi {

// out[t] = scale * weight[id] + positions[position] + types[type]. The kernel's suffix is the format of `weight`. If
// `weight` is null or the id is negative, the first term is what out[t] already holds. With a sharded vocabulary, the
// first term is 0 for an id that another rank holds, and negative ids belong to the first rank.
struct EmbeddingParams {
  const Step* step;
  const Token* tokens;
  int64_t rows, width;  // The shape of `out`.
  float* out;
  int64_t first_id, ids;  // `weight` has the rows of the ids in [first_id, first_id + ids).
  const void* weight;  // Stored as for LinearParams, so that a tied head shares it. May be null.
  const float* scales;
  const float* columns;
  const float* mean;
  int64_t variant;
  float scale;
  const float* positions;  // [any, width] or null.
  const float* types;      // [any, width] or null.

  FI_FIELDS(step, tokens, rows, width, out, first_id, ids, weight, scales, columns, mean, variant, scale, positions,
            types)

  FI_SHARED bool holds(int64_t id) const { return weight && id >= first_id && id - first_id < ids; }
  FI_SHARED bool keeps_out(int64_t id) const { return !weight || (id < 0 && first_id == 0); }
};

}  // namespace fi
