#pragma once

#include "params/linear.h"

namespace fi {

// gate[t] *= scale * (norm(projected[t]) + table_scale * table[id]), which is one layer's input for each token. The
// kernel's suffix is the dtype of `table`. If the id is negative, given[t] stands for the whole second term.
struct LayerInputParams {
  const Step* step;
  const Token* tokens;
  int64_t rows, width;  // The shape of `gate`.
  float* gate;
  // These three point to the layer's `width` columns in wider matrices.
  const float* projected;
  const void* table;   // Null if there is no second term.
  const float* given;  // It has the table's stride.
  int64_t projected_stride, table_stride;
  int64_t norm;
  const float* gain;   // [width] or null.
  const float* shift;  // [width] or null.
  float epsilon, table_scale, scale;

  FI_FIELDS(step, tokens, rows, width, gate, projected, table, given, projected_stride, table_stride, norm, gain, shift,
            epsilon, table_scale, scale)
};

}  // namespace fi
