#pragma once

#include "params/linear.h"

namespace fi {

// out = residual + scale * norm(x), on the step's rows. All three are [rows, width], and out may be the residual.
struct ResidualParams {
  const Step* step;
  int64_t rows, width;
  const float* x;
  const float* residual;
  float* out;
  int64_t norm;
  const float* gain;   // [width] or null.
  const float* shift;  // [width] or null.
  float epsilon, scale;

  FI_FIELDS(step, rows, width, x, residual, out, norm, gain, shift, epsilon, scale)
};

}  // namespace fi
