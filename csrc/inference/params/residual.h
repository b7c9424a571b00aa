#pragma once

#include "params/linear.h"

namespace fi {

// out = output_scale * (residual + scale * norm(x)), on the step's rows. All three are [rows, width], and out may be
// the residual.
struct ResidualParams {
  const Step* step;
  int64_t rows, width;
  const float* x;
  const float* residual;  // Null stands for zeros.
  float* out;
  int64_t norm;
  const float* gain;   // [width] or null.
  const float* shift;  // [width] or null.
  float epsilon, scale, output_scale;

  FI_FIELDS(step, rows, width, x, residual, out, norm, gain, shift, epsilon, scale, output_scale)
};

}  // namespace fi
